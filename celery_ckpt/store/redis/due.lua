-- For each sorted set in KEYS, up to ARGV[1] members whose score is a time that has come, earliest first.
-- It passes over the first ARGV[2] of them.
local time = redis.call('TIME')
local now = string.format('%s.%06d', time[1], time[2])
local due = {}
for index, key in ipairs(KEYS) do
  due[index] = redis.call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', ARGV[2], ARGV[1])
end
return due
