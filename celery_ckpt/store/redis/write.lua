-- Applies transactions, each only if the hash fields that it read are unchanged. Returns 1 or 0 for each.
-- ARGV, for each: a count of guards, then (key, field, SHA-1 of its value, or '' if it was absent) for each guard;
-- a count of commands, then (name, key, a count of arguments, the arguments) for each command.
-- A key is its position in KEYS. The command 'copy' copies one field of a hash to another.
local at = 0
local function take()
  at = at + 1
  return ARGV[at]
end

local applied = {}
while at < #ARGV do
  local unchanged = true
  for _ = 1, tonumber(take()) do
    local key, field, digest = KEYS[tonumber(take())], take(), take()
    local value = redis.call('HGET', key, field)
    unchanged = unchanged and digest == (value and redis.sha1hex(value) or '')
  end
  local commands = tonumber(take())
  -- A script that fails is not rolled back, so see first that everything to be copied is there.
  local ahead = at
  for _ = 1, commands do
    if unchanged and ARGV[ahead + 1] == 'copy' and redis.call('HEXISTS', KEYS[tonumber(ARGV[ahead + 2])], ARGV[ahead + 4]) == 0 then
      return redis.error_reply('a value that was uploaded ahead is gone')
    end
    ahead = ahead + 3 + tonumber(ARGV[ahead + 3])
  end
  for _ = 1, commands do
    local name, key, count = take(), KEYS[tonumber(take())], tonumber(take())
    if unchanged and name == 'copy' then
      redis.call('HSET', key, ARGV[at + 2], redis.call('HGET', key, ARGV[at + 1]))
    elseif unchanged then
      redis.call(name, key, unpack(ARGV, at + 1, at + count))
    end
    at = at + count
  end
  applied[#applied + 1] = unchanged and 1 or 0
end
return applied
