-- Applies lists of commands, each only if the hash fields that it read are unchanged. Returns 1 or 0 for each.
-- ARGV[1] is JSON: a list of [guards, commands]. A guard is [key, field, its value's SHA-1, or '' if it was absent].
-- A command is [name, key, arguments...]. A key is its position in KEYS.
local applied = {}
for index, write in ipairs(cjson.decode(ARGV[1])) do
  local unchanged = true
  for _, guard in ipairs(write[1]) do
    local value = redis.call('HGET', KEYS[guard[1]], guard[2])
    unchanged = unchanged and guard[3] == (value and redis.sha1hex(value) or '')
  end
  for _, command in ipairs(unchanged and write[2] or {}) do
    redis.call(command[1], KEYS[command[2]], unpack(command, 3))
  end
  applied[index] = unchanged and 1 or 0
end
return applied
