-- Applies transactions, each only if the hash fields that it read are unchanged.
-- ARGV[1] is JSON: a time, how far from it the server's may be (0 for any), and a list of [guards, commands].
-- A guard is [key, field, SHA-1 of its value, or '' if it was absent]. A command is [name, key, arguments...].
-- A key is its position in KEYS, and an argument that is a number is its position in ARGV.
-- The command 'copy' copies one field of a hash to another.
-- Returns the time in seconds and microseconds, then 1 or 0 for each transaction.
local expected, tolerance, transactions = unpack(cjson.decode(ARGV[1]))
local answer = redis.call('TIME')
local on_time = tolerance == 0 or math.abs(answer[1] + answer[2] / 1e6 - expected) < tolerance

local function holds(guards)
  for _, guard in ipairs(guards) do
    local value = redis.call('HGET', KEYS[guard[1]], guard[2])
    if guard[3] ~= (value and redis.sha1hex(value) or '') then
      return false
    end
  end
  return true
end

for _, transaction in ipairs(transactions) do
  local unchanged = on_time and holds(transaction[1])
  local commands = unchanged and transaction[2] or {}
  -- A script that fails is not rolled back, so see first that everything to be copied is there.
  for _, command in ipairs(commands) do
    if command[1] == 'copy' and redis.call('HEXISTS', KEYS[command[2]], command[3]) == 0 then
      return redis.error_reply('a value that was uploaded ahead is gone')
    end
  end
  for _, command in ipairs(commands) do
    command[2] = KEYS[command[2]]
    for at = 3, #command do
      if type(command[at]) == 'number' then
        command[at] = ARGV[command[at]]
      end
    end
    if command[1] == 'copy' then
      redis.call('HSET', command[2], command[4], redis.call('HGET', command[2], command[3]))
    else
      redis.call(unpack(command))
    end
  end
  answer[#answer + 1] = unchanged and 1 or 0
end
return answer
