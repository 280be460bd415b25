-- Reads a run's record and its running links at one instant. KEYS: the run's hash, and the index of leases.
-- ARGV: the run's id. Returns the record, and then for each link its name and state.
local start, found = ARGV[1] .. '\0', {redis.call('HGET', KEYS[1], 'run')}
for _, member in ipairs(redis.call('ZRANGE', KEYS[2], 0, -1)) do
  local name = member:sub(1, #start) == start and member:sub(#start + 1)
  local state = name and redis.call('HGET', KEYS[1], 'link:' .. name)
  if state then found[#found + 1] = {name, state} end
end
return found
