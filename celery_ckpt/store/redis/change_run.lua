-- Applies a write if its preconditions hold, and moves on the links that it releases or wakes.
-- ARGV[3] on are the values of `request.puts`. Returns the run, how many notices were not new, messages and a claim.
local ending = given(request.ending) or {}

local function notice_key(notice)
  return notice[1] .. '\0' .. notice[2] .. '\0' .. notice[3]
end

-- Whether the run has a signal for a wait with this digest, or the link has one of its own.
local function has_signal(awaited, name)
  return get('boundary:#signals\0' .. awaited) or (name and get('boundary:' .. name .. '\0#signal ' .. awaited))
end

local function may_change()
  for field, value in pairs(request.expect) do
    if (given(run[field]) or 0) ~= (given(value) or 0) then return false end
  end
  for _, guard in ipairs(request.guards) do
    local link = link_of(guard[1])
    if not link or (guard[1] == ending.link and ending.if_lapsed and (link.lease_until or 0) > now) then return false end
    for field, value in pairs(guard[2]) do
      if (link[field] or request.defaults[field]) ~= (value or request.defaults[field]) then return false end
    end
  end
  local due = {}
  for _, notice in ipairs(request.taken[1] and run.notices or {}) do due[notice_key(notice)] = notice[4] <= now end
  for _, notice in ipairs(request.taken) do
    if not due[notice_key(notice)] then return false end
  end
  local is_repeat = given(request.signal) and has_signal(request.signal, given(request.signal_link))
  return not (request.if_not_ended and has_ended()) and not is_repeat
end

local function queue(link, delay, not_before)
  set_state(link, 'QUEUED')
  link.sends, link.send_failures, link.queued_at, link.due_at = nil, nil, now, math.max(now + delay, not_before or 0)
  link.send_at = link.due_at > now and link.due_at or now + request.grace
end

local function store_parts()
  for offset, added in ipairs(request.added) do
    local name, position = added[1], run.size + offset - 1
    put('at:' .. position, name)
    put('plan:' .. name, '{"position":' .. position .. (added[2] == '{}' and '}' or ',' .. added[2]:sub(2)))
    if given(added[3]) then
      put('link:' .. name, added[3])
      if not given(request.event) then reindex(request.run .. '\0' .. name, {}, timers_of(link_of(name))) end
    end
  end
  for _, move in ipairs(request.moves) do
    local name, link = move[1], given(move[2])
    if link then link.blockers = (link_of(name).blockers or 0) + move[3] else put('plan:' .. name, false) end
    if name == ending.link then
      if ending.ran_body then link.finished_at = now end
      if link.state == 'QUEUED' then queue(link, ending.delay, given(ending.not_before)) end
    end
    save_link(name, link)
  end
  for _, field in ipairs(request.drops) do put(field, false) end
  for index, field in ipairs(request.puts) do put(field, ARGV[index + 2]) end
  if given(request.signal) then put(request.signal_field, '{"at":' .. exact(now) .. ',' .. request.signal_text:sub(2)) end
  if ending.token then put('ending:' .. ending.token, request.event.action) end
  if given(request.counter) then commands[#commands + 1] = {'HINCRBY', prefix .. 'counts', request.counter, 1} end
end

-- The run's hash lists its terms, each between two NULs, so that `close.lua` finds their indexes.
local function add_terms()
  local known, added = get('terms') or '\0', {}
  for _, pair in ipairs(request.terms) do
    local term = pair[1] .. ':' .. pair[2]
    if not known:find('\0' .. term .. '\0', 1, true) then
      added[#added + 1] = term .. '\0'
      reindex(request.run, {}, {['runs:' .. term] = run.created_at})
    end
  end
  if added[1] then put('terms', known .. table.concat(added)) end
end

local function change_record()
  for field, value in pairs(request.fields) do run[field] = value end
  for name, amount in pairs(request.counts) do
    local counts = run.tally[name] and run.tally or run
    counts[name] = (counts[name] or 0) + amount
  end
  run.size = run.size + request.positions
  for holder, name in pairs(run.fused) do
    if name == ending.link then run.fused[holder] = nil end
  end
  local taken, parts, left = {}, {}, {}
  for _, notice in ipairs(request.taken) do taken[notice_key(notice)] = true end
  for _, notice in ipairs(request.given) do parts[notice_key(notice)] = notice[4] end
  for _, notice in ipairs(run.notices) do
    local done = parts[notice_key(notice)] or 0
    if taken[notice_key(notice)] then notice[4] = now + request.grace end
    if done ~= null then notice[5], left[#left + 1] = math.max(notice[5] or 0, done), notice end
  end
  run.notices = left
end

-- Adds to `ready` the waiting links whose signal, renewal or check has come.
local function find_woken(ready, has_checked)
  local renewed, waiting = {}, {}
  for _, name in ipairs(request.renewed) do renewed[name] = true end
  if given(request.signal) or request.renewed[1] or has_checked then
    for position = 0, run.tally.WAITING > 0 and run.size - 1 or -1 do
      local name = get('at:' .. position)
      if not waiting[name] and (get('link:' .. name) or ''):find('"WAITING"', 1, true) then
        waiting[name], waiting[#waiting + 1] = true, name
      end
    end
  else -- the signal of a link that begins to wait may have come since its body looked, and woken nothing
    waiting[1] = ending.link
  end
  for _, name in ipairs(waiting) do
    local link = link_of(name)
    local wait = link.awaits and cjson.decode(get('boundary:' .. name .. '\0' .. link.awaits) or '{}') or {}
    local is_answered = wait.kind == 'wait' and has_signal(wait.digest, name)
    if is_answered or (link.needs and (has_checked or renewed[link.needs])) then ready[#ready + 1] = name end
  end
end

-- Queues the links that are ready, or holds them for a check. Returns those that are to be published.
local function move_on(ready, notices)
  local function unblock(committed)
    for _, name in ipairs(plan_of(committed).successors or {}) do
      local link = link_of(name)
      link.blockers = (link.blockers or 0) - 1
      if link.blockers == 0 then ready[#ready + 1] = name else save_link(name, link) end
    end
  end
  for _, name in ipairs(request.releases) do unblock(name) end
  local due = {}
  for _, name in ipairs(ready) do
    local link, plan = link_of(name), plan_of(name)
    local was = link.state or 'PENDING'
    if was == 'PENDING' and link.ended_member then
      unblock(name)
    elseif plan.kind == 'join' then
      link.state = 'SUCCESS'
      if plan.has_callbacks then notices[#notices + 1] = {'callbacks', name} end
      unblock(name)
    else
      if was == 'PENDING' and link.unmatched then
        link.state, link.parked_by, link.error = 'PARKED', 'unmatched', link.unmatched
      elseif was ~= 'QUEUED' then
        link.epoch, link.asked_at = (link.epoch or 0) + 1, link.asked_at or link.needs and now
        queue(link, was == 'PENDING' and plan.delay or 0, was == 'PENDING' and plan.not_before or link.needs and link.due_at)
      end
      if link.state == 'QUEUED' and run.checks > 0 and not link.revisit then
        set_state(link, 'WAITING')
        link.needs = '#checks'
      elseif link.state == 'QUEUED' and link.due_at <= now then
        if #due < request.max_messages then due[#due + 1] = name else link.send_at = now end
      end
      count(was, link.state)
    end
    save_link(name, link)
  end
  return due
end

local function change_run()
  if not may_change() then return end
  local was_checking, messages, claimed = run.checks > 0, {}, false
  store_parts()
  if request.terms[1] then add_terms() end
  change_record()
  find_woken(request.ready, was_checking and run.checks == 0)
  local due, known = move_on(request.ready, request.notices), #run.notices
  save_run(given(request.event), request.notices, request.grace)
  local changed, claim = record, given(request.claim)
  for _, name in ipairs(is_halted() and {} or due) do
    local started = claim and claim.ticket.link == name and claim.fused_at == run.size and claim_link()
    if type(started) == 'table' then
      claimed = started
    else
      local after = plan_of(name).after or {}
      local parent_id = after[1] and ((link_of(after[#after]) or {}).task_id or '') or false
      messages[#messages + 1] = {{name, get('plan:' .. name), get('link:' .. name)}, inputs_of(name, request.inline_limit), parent_id}
    end
  end
  return {changed, known, messages, claimed}
end
