-- Takes a run and its links out of every index, and replaces its record. It decodes no link, since one may be damaged.
-- KEYS: the run's hash, then every index of runs. ARGV: the namespace's prefix, the run's id, the record as it must
-- still be, its new one or '', 'erase' to remove all else, and then each index and score that the new one has.
local key, prefix, id = KEYS[1], ARGV[1], ARGV[2]
if redis.call('HGET', key, 'run') ~= ARGV[3] then return 0 end
local timers = {'lease_until', 'send_at', 'failed', 'awaiting'}
for _, lane in ipairs(redis.call('HKEYS', prefix .. 'lanes')) do
  timers[#timers + 1], timers[#timers + 2] = 'sent_at:' .. lane, 'resend_at:' .. lane
end
-- A full server lets a script run whose first write deletes.
for at = 2, #KEYS do redis.call('ZREM', KEYS[at], id) end
for position = 0, math.huge do
  local name = redis.call('HGET', key, 'at:' .. position)
  if not name then break end
  if not (redis.call('HGET', key, 'link:' .. name) or ''):find('"state":"SUCCESS"', 1, true) then
    for _, timer in ipairs(timers) do redis.call('ZREM', prefix .. timer, id .. '\0' .. name) end
  end
end
if ARGV[5] == 'erase' then
  for term in (redis.call('HGET', key, 'terms') or ''):gmatch('%Z+') do redis.call('ZREM', prefix .. 'runs:' .. term, id) end
  redis.call('DEL', key, prefix .. 'index:' .. id)
end
if ARGV[4] ~= '' then redis.call('HSET', key, 'run', ARGV[4]) end
for at = 6, #ARGV, 2 do redis.call('ZADD', ARGV[at], ARGV[at + 1], id) end
return 1
