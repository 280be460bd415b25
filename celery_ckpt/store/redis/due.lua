-- Returns the members of an index up to a time, earliest first, and those that it has dropped because they are gone.
-- KEYS: the index, and perhaps a second in which a member must be due too. ARGV: the namespace's prefix, the time as
-- ZCOUNT takes it or '' for now, a limit, the newest format that may be given, and then the ids of runs to skip.
local time = redis.call('TIME')
local now = string.format('%s.%06d', time[1], time[2])
local total, limit = redis.call('ZCOUNT', KEYS[1], '-inf', ARGV[2] == '' and now or ARGV[2]), tonumber(ARGV[3])
local skipped, due, gone = {}, {}, {}
for at = 5, #ARGV do skipped[ARGV[at]] = true end

local function is_newer(run)
  local went_well, newer = pcall(function() return cjson.decode(redis.call('HGET', run, 'run')).format > tonumber(ARGV[4]) end)
  return went_well and newer
end

for start = 0, total - 1, 200 do
  for _, member in ipairs(#due < limit and redis.call('ZRANGE', KEYS[1], start, math.min(start + 200, total) - 1) or {}) do
    local cut = member:find('\0', 1, true)
    local id = cut and member:sub(1, cut - 1) or member
    if not skipped[id] and #due < limit then
      local run = ARGV[1] .. 'run:' .. id
      if skipped[id] == nil then skipped[id] = is_newer(run) end
      local found = redis.pcall('HEXISTS', run, cut and 'link:' .. member:sub(cut + 1) or 'run')
      if found == 0 or (type(found) == 'table' and found.err:find('^WRONGTYPE')) then
        gone[#gone + 1] = member
      elseif not skipped[id] and (not KEYS[2] or tonumber(redis.call('ZSCORE', KEYS[2], member) or 0) <= tonumber(now)) then
        due[#due + 1] = member
      end
    end
  end
end
for _, member in ipairs(gone) do redis.call('ZREM', KEYS[1], member) end
return {due, gone}
