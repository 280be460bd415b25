-- What the guarded operations share. `server.py` puts this before each, after `index.lua`.
-- KEYS: the run's hash. ARGV: the namespace's prefix, a request as `store/requests.py` words it, and any values.
-- A script that fails is not rolled back, so every command waits in `commands` until all has been read and worked out.
local key, prefix, request, null = KEYS[1], ARGV[1], cjson.decode(ARGV[2]), cjson.null
local time = redis.call('TIME')
local now = tonumber(string.format('%s.%06d', time[1], time[2]))
local commands, written = {}, {}

local function given(value)
  return value ~= null and value
end

local function exact(number)
  return string.format('%.17g', number)
end

-- cjson rounds times, and cannot tell an empty list from an empty object. `like` is a text to ask about that.
local function encode(value, like, name)
  if type(value) == 'number' then return exact(value) end
  if type(value) ~= 'table' then return cjson.encode(value) end
  local parts, plain, type = {}, {}, type
  if value[1] ~= nil then
    for index, item in ipairs(value) do parts[index] = encode(item) end
    return '[' .. table.concat(parts, ',') .. ']'
  end
  for field, item in pairs(value) do
    local kind = type(item)
    if kind == 'table' or (kind == 'number' and (item % 1 ~= 0 or item * item >= 1e28)) then
      parts[#parts + 1] = cjson.encode(field) .. ':' .. encode(item, like, field)
    else
      plain[field] = item
    end
  end
  if next(plain) then
    if not parts[1] then return cjson.encode(plain) end
    parts[#parts + 1] = cjson.encode(plain):sub(2, -2)
  end
  local is_list = not (parts[1] or name == 'fused' or (like and like:find(cjson.encode(name) .. ':{}', 1, true)))
  return is_list and '[]' or '{' .. table.concat(parts, ',') .. '}'
end

local function stored(field)
  return redis.call('HGET', key, field)
end

local function get(field)
  if written[field] == nil then return stored(field) end
  return written[field]
end

local function put(field, value)
  written[field] = value
  commands[#commands + 1] = value and {'HSET', key, field, value} or {'HDEL', key, field}
end

local function reindex(member, before, after)
  for index in pairs(before) do
    if not after[index] then commands[#commands + 1] = {'ZREM', prefix .. index, member} end
  end
  for index, score in pairs(after) do
    if before[index] ~= score then commands[#commands + 1] = {'ZADD', prefix .. index, exact(score), member} end
  end
end

local function timers_of(link)
  local lane = link.lane and ':' .. link.lane or ''
  return {lease_until = link.lease_until, send_at = link.send_at, ['sent_at' .. lane] = link.sent_at,
    ['resend_at' .. lane] = link.resend_at}
end

-- A link's state leaves out the fields that have their defaults, so a missing one is 0, false, None or PENDING.
local links, plans, timers = {}, {}, {}
local function decode(text, name)
  if not text:find('^%s*{') then error('the link ' .. cjson.encode(name) .. ' has the wrong shape') end
  return cjson.decode(text)
end

local function link_of(name)
  if links[name] == nil then
    local text = get('link:' .. name)
    links[name] = text and decode(text, name)
    timers[name] = text and timers_of(links[name]) or {}
  end
  return links[name]
end

local function plan_of(name)
  plans[name] = plans[name] or decode(get('plan:' .. name) or '{}', name)
  return plans[name]
end

local function save_link(name, link)
  local after = link and timers_of(link) or {}
  put('link:' .. name, link and (next(link) and encode(link, get('link:' .. name)) or '{}'))
  reindex(request.run .. '\0' .. name, timers[name], after)
  links[name], timers[name] = link, after
end

local function set_state(link, state)
  link.state, link.token, link.holder, link.lease_until, link.awaits, link.needs = state
  link.send_at, link.sent_at, link.resend_at = nil
end

local record = redis.call('HGET', key, 'run')
local run, indexes

local function has_ended()
  return run.state == 'SUCCESS' or run.state == 'UNDONE' or (run.state == 'IGNORED' and run.tally.WAITING == 0)
end

local function is_halted()
  return run.cancelled or given(run.ended_by) and true
end

local function indexes_of()
  local pruned, notice_at = given(run.pruned)
  for _, notice in ipairs(run.notices) do notice_at = math.min(notice_at or notice[4], notice[4]) end
  local found = {['runs:all'] = not pruned and run.created_at or nil, notice_at = notice_at}
  found['runs:' .. (pruned and 'PRUNED' or run.state)] = run.created_at
  local minute = math.floor(run.updated_at / 60)
  if minute > math.floor(run.created_at / 60) and not pruned then found.changed_minute = minute end
  if pruned == 'begun' then
    found['shelf:own'] = run.updated_at + 60
  elseif not (pruned or notice_at) and has_ended() and run.tally.STARTED + run.doubts == 0 then
    local shelf = given(run.retention) and 'own' or given(run.delivery) and 'task' or 'run'
    found['shelf:' .. shelf] = run.updated_at + (given(run.retention) or 0)
  end
  return found
end

local function count(from, to)
  run.tally[from] = run.tally[from] - 1
  run.tally[to] = run.tally[to] + 1
end

local function state_of(tally)
  local going = tally.PENDING + tally.QUEUED + tally.STARTED + tally.WAITING
  if given(run.ended_by) or going + tally.PARKED + tally.FAILURE + tally.IGNORED == 0 then
    return given(run.undo) and 'UNDONE' or 'SUCCESS'
  end
  if tally.STARTED > 0 or (tally.QUEUED > 0 and not run.cancelled) then return 'STARTED' end
  if (run.blocked or 0) > 0 and run.checks == 0 and not run.cancelled then return 'WAITING' end
  if tally.PARKED > 0 then return 'PARKED' end
  return run.cancelled and 'REVOKED' or tally.FAILURE > 0 and 'FAILURE' or tally.IGNORED > 0 and 'IGNORED' or 'WAITING'
end

-- Writes the run's record, with new notices. With an event, this makes the next revision.
local function save_run(event, notices, grace)
  local was = run.state
  if event then
    run.revision, run.updated_at, run.state, event.at = run.revision + 1, now, state_of(run.tally), now
    run.told = run.tally.FAILURE == 0 and {} or was == 'FAILURE' and run.continuations or run.told or {}
    if given(run.watched) and run.tally.STARTED == 0 and (run.tally.QUEUED == 0 or is_halted()) then
      notices[#notices + 1] = {'idle', ''}
    end
    put('event:' .. run.revision, encode(event))
  end
  if run.state ~= was then
    if given(run.reply_to) then notices[#notices + 1] = {'state', ''} end
    if was == 'STARTED' and run.tally.FAILURE > 0 and run.shares_errbacks then
      notices[#notices + 1] = {'shared errbacks', tostring(run.state_revision)}
    end
    if was == 'SUCCESS' or was == 'UNDONE' then run.trusted_since = now end
    run.state_revision = run.revision
    local told = {}
    for _, name in ipairs(run.told) do told[name] = true end
    for _, name in ipairs(run.continuations) do
      if run.state == 'SUCCESS' or run.state == 'REVOKED' or (run.state == 'FAILURE' and not told[name]) then
        notices[#notices + 1] = {run.state == 'SUCCESS' and 'success' or 'stop', name}
      end
    end
    if run.state == 'SUCCESS' then run.continuations = {} end
  end
  for _, new in ipairs(notices) do run.notices[#run.notices + 1] = {new[1], run.revision, new[2], now + grace, 0} end
  local after = indexes_of()
  record = encode(run, record)
  put('run', record)
  reindex(request.run, indexes, after)
  indexes = after
end

-- Returns a link's arguments and then the results before them, or false if they come to more than `room` bytes.
local function inputs_of(name, room)
  local function value_of(field)
    local size = written[field] and #written[field] or redis.call('HSTRLEN', key, field)
    room = room - math.max(size, 64)
    return room >= 0 and get(field) or ''
  end
  local function has(field)
    return written[field] or (written[field] == nil and redis.call('HEXISTS', key, field) == 1)
  end
  local function add_results(found, names)
    for _, source in ipairs(names) do
      if room < 0 then break end
      while not has('result:' .. source) and (link_of(source) or {}).replaced_by do source = links[source].replaced_by end
      local plan = not has('result:' .. source) and plan_of(source) or {}
      found[#found + 1] = plan.kind == 'join' and add_results({}, not plan.immutable and plan.after or {})
        or value_of('result:' .. source)
    end
    return found
  end
  local kind = has('retry:' .. name) and 'retry:' or has('retry keywords:' .. name) and 'retry keywords:' or 'call:'
  local plan = plan_of(name)
  local found = add_results({value_of(kind .. name)}, kind ~= 'retry:' and not plan.immutable and plan.after or {})
  return room >= 0 and found
end

local function reindex_written()
  for field in pairs(written) do
    local name = field:match('^plan:(.*)$')
    -- A new plan may move a link whose state stays.
    if name and written['link:' .. name] == nil then field = 'link:' .. name end
    reindex_field(commands, prefix, request.run, field, stored, get)
  end
end

-- Applies an operation to the run. Returns the time and its reply, or for a refusal the time, nil and the record.
local function operate(operation)
  local went_well, reply = pcall(function()
    if given(request.new) then
      if record or redis.call('ZSCORE', prefix .. 'runs:all', request.run) then return end
      record, indexes = request.new, {}
      run = cjson.decode(record)
      if given(request.event) then run.created_at = now end
    elseif record then
      run = cjson.decode(record)
      local is_closed = given(run.pruned) or given(run.damage)
      if (run.format or 1) > request.format or (is_closed and (request.expect or {}).pruned == nil) then return end
      indexes = indexes_of()
    end
    local answer = run and operation()
    if answer then reindex_written() end
    return answer
  end)
  if not went_well then
    local problem = type(reply) == 'table' and reply.err or tostring(reply)
    return problem:find('^user_script') and {exact(now), false, record, problem} or redis.error_reply(problem)
  end
  if not reply then
    redis.call('HDEL', key, '') -- changes nothing, and fails on a replica, whose refusal may rest on old data
    return {exact(now), false, record}
  end
  -- A full server judges a script by its first write: it refuses one that adds, and lets one that deletes run on.
  if request.frees_room then
    redis.call('HDEL', key, '')
  elseif commands[1] and commands[1][1] ~= 'HSET' then
    redis.call('HSET', key, 'run', record)
  end
  for _, command in ipairs(commands) do redis.call(unpack(command)) end
  return {exact(now), reply}
end
