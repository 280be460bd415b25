-- Indexes some of format 1's runs by their tasks and their last change, and their parts as `index.lua` does.
-- It passes over what is damaged.
-- KEYS: the index of all runs. ARGV: the namespace's prefix, and the first and last rank. Returns how many runs it met.
local prefix, runs = ARGV[1], redis.call('ZRANGE', KEYS[1], ARGV[2], ARGV[3], 'WITHSCORES')

local function index(id, created_at)
  local key, terms = prefix .. 'run:' .. id, {}
  local minute = math.floor(cjson.decode(redis.call('HGET', key, 'run')).updated_at / 60)
  if minute > math.floor(created_at / 60) then redis.call('ZADD', prefix .. 'changed_minute', minute, id) end
  if redis.call('HEXISTS', key, 'terms') == 1 then return end
  for position = 0, math.huge do
    local name = redis.call('HGET', key, 'at:' .. position)
    if not name then break end
    local task = cjson.decode(redis.call('HGET', key, 'plan:' .. name) or '{}').task
    if task and not terms[task] then terms[task], terms[#terms + 1] = true, 'task:' .. task end
  end
  redis.call('HSET', key, 'terms', '\0' .. table.concat(terms, '\0') .. '\0')
  for _, term in ipairs(terms) do redis.call('ZADD', prefix .. 'runs:' .. term, created_at, id) end
  local commands = {}
  for _, field in ipairs(redis.call('HKEYS', key)) do
    reindex_field(commands, prefix, id, field, function() end, function(name) return redis.call('HGET', key, name) end)
  end
  for _, command in ipairs(commands) do redis.call(unpack(command)) end
end

for at = 1, #runs, 2 do
  local went_well, problem = pcall(index, runs[at], runs[at + 1])
  problem = type(problem) == 'table' and problem.err or tostring(problem)
  if not (went_well or problem:find('^user_script') or problem:find('^WRONGTYPE')) then return redis.error_reply(problem) end
end
return #runs / 2
