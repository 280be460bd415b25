-- Reads a run's record, a link, and the links that follow it in single file, at one instant.
-- KEYS: the run's hash. ARGV: the link's name, how many links to read after it, and a size limit for values.
-- Returns the time in seconds and microseconds, the record, then for each link its name, plan, progress and call,
-- and for the first also the result before it. A value is nil if it is missing, and 0 if it is over the limit.
local run, name, limit = KEYS[1], ARGV[1], tonumber(ARGV[3])
local found = redis.call('TIME')
local function add(value)
  found[#found + 1] = value
end
local function small(field)
  return redis.call('HSTRLEN', run, field) > limit and 0 or redis.call('HGET', run, field)
end

add(redis.call('HGET', run, 'run'))
for depth = 0, tonumber(ARGV[2]) do
  local link = redis.call('HMGET', run, 'plan:' .. name, 'link:' .. name)
  if not link[1] then
    break
  end
  local plan = cjson.decode(link[1])
  local after, successors = plan.after or {}, plan.successors or {}
  add({name, link[1], link[2], small('call:' .. name), depth == 0 and #after > 0 and small('result:' .. after[1])})
  name = successors[1]
  if #successors ~= 1 or string.sub(name, 1, 1) == '#' then
    break
  end
end
return found
