-- Reads a run's record and its links at one instant. KEYS: the run's hash. ARGV: a text that a link's state must hold.
-- Returns the time, the record, and then for each link its name, plan and state.
local time = redis.call('TIME')
local found, seen = {string.format('%s.%06d', time[1], time[2]), redis.call('HGET', KEYS[1], 'run')}, {}
for position = 0, math.huge do
  local name = redis.call('HGET', KEYS[1], 'at:' .. position)
  if not name then return found end
  local state = not seen[name] and redis.call('HGET', KEYS[1], 'link:' .. name)
  if state and state:find(ARGV[1], 1, true) then
    found[#found + 1] = {name, redis.call('HGET', KEYS[1], 'plan:' .. name), state}
  end
  seen[name] = true
end
