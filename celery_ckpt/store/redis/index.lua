-- Works out the indexes for an operator's pages, which follow from a run's hash. No worker reads them.
-- `index:<run>` sorts by its members, whose parts have NULs between them:
--   l, a link's listing, its position, its name       e, a link's name, the revision of one of its events
--   w for an effect, block or send and b for any other boundary, its link, its name
-- `failed` and `awaiting` have links of all runs, by the time at which they stopped.
local function kind_of(boundary)
  return boundary and boundary:match('"kind":%s*"([%a ]+)"')
end

local function listing_of(link)
  local state = link and (link:match('"state":"(%u+)"') or 'PENDING')
  return (state == 'FAILURE' or state == 'IGNORED') and link:find('"ended_member":"', 1, true) and 'TOLERATED' or state
end

-- Returns the entry that a field has in its run's index, if any. `read` gives the value of a field.
local function entry_of(field, read)
  local part, name = field:match('^(%a+):(.*)$')
  if part == 'link' and name:sub(1, 1) ~= '#' then
    local listing = listing_of(read(field))
    local position = listing and (read('plan:' .. name) or ''):match('"position":(%d+)')
    return position and 'l\0' .. listing .. '\0' .. string.format('%010d', position) .. '\0' .. name
  elseif part == 'boundary' then
    local kind = kind_of(read(field))
    return kind and ((kind == 'effect' or kind == 'atomic' or kind == 'send') and 'w\0' or 'b\0') .. name
  elseif part == 'event' and read(field) then
    local link = cjson.decode(read(field)).link
    return type(link) == 'string' and 'e\0' .. link .. '\0' .. string.format('%010d', name)
  end
end

-- Returns the index of stopped links that a field is in, if any, and its score.
local function stop_of(field, read)
  local name = field:match('^link:(.*)$')
  local listing = name and listing_of(read(field))
  if listing ~= 'FAILURE' and listing ~= 'WAITING' then return end
  local link = cjson.decode(read(field))
  local is_asking = link.awaits and kind_of(read('boundary:' .. name .. '\0' .. link.awaits)) == 'wait'
  return listing == 'FAILURE' and 'failed' or is_asking and 'awaiting',
    string.format('%.17g', math.max(link.finished_at or 0, link.queued_at or 0))
end

-- Adds to `commands` what keeps the indexes true when a field changes. `before` and `after` read the run's fields.
local function reindex_field(commands, prefix, id, field, before, after)
  local old, new = entry_of(field, before), entry_of(field, after)
  if old == new then return end
  if old then commands[#commands + 1] = {'ZREM', prefix .. 'index:' .. id, old} end
  if new then commands[#commands + 1] = {'ZADD', prefix .. 'index:' .. id, 0, new} end
  local member, was = id .. '\0' .. field:sub(6), stop_of(field, before)
  local stop, score = stop_of(field, after)
  if was then commands[#commands + 1] = {'ZREM', prefix .. was, member} end
  if stop then commands[#commands + 1] = {'ZADD', prefix .. stop, score, member} end
end

