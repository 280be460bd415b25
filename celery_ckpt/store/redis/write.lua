-- Applies transactions, each only if the hash fields that it read are unchanged. Returns 1 or 0 for each.
-- ARGV, for each: a count of guards, then (key, field, SHA-1 of its value, or '' if it was absent) for each guard;
-- a count of commands, then (name, key, a count of arguments, the arguments) for each command.
-- A key is its position in KEYS.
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
  for _ = 1, tonumber(take()) do
    local name, key, count = take(), KEYS[tonumber(take())], tonumber(take())
    if unchanged then
      redis.call(name, key, unpack(ARGV, at + 1, at + count))
    end
    at = at + count
  end
  applied[#applied + 1] = unchanged and 1 or 0
end
return applied
