-- Reads hash fields at one instant.
-- ARGV: a size limit or -1, then for each of KEYS a count and that many field names.
-- Returns the time, then each field: its value, nil, or 0 if it is over the limit.
-- A run whose key has been written over with another type is gone, and must not fail a read of others.
local limit, time = tonumber(ARGV[1]), redis.call('TIME')
local found = {string.format('%s.%06d', time[1], time[2])}
local at = 2
for _, key in ipairs(KEYS) do
  local last = at + tonumber(ARGV[at])
  local probe = redis.pcall('HEXISTS', key, 'run')
  local is_gone = type(probe) == 'table' and probe.err:find('^WRONGTYPE') and key:find('}:run:', 1, true)
  for field = at + 1, last do
    if is_gone then
      found[#found + 1] = false
    elseif limit >= 0 and redis.call('HSTRLEN', key, ARGV[field]) > limit then
      found[#found + 1] = 0
    else
      found[#found + 1] = redis.call('HGET', key, ARGV[field])
    end
  end
  at = last + 1
end
return found
