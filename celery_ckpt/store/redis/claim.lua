-- Starts an attempt if the ticket is the link's newest and the link is queued.
-- Returns nil if not, or 'late', or the run, the link, its inputs, the mark, whether it is a repeat, and the next link.
local function claim_link()
  local claim, name = request.claim, request.claim.ticket.link
  local link = link_of(name)
  local is_repeat = link and link.token == claim.token
  if not is_repeat then
    if not link or link.state ~= 'QUEUED' or (link.epoch or 0) ~= claim.ticket.epoch
        or (link.task_id or '') ~= claim.ticket.task_id or (is_halted() and not claim.has_run) then
      return
    end
    local fresh_at = math.max(link.due_at or 0, run.checks == 0 and given(run.checked_at) or 0)
    if run.guarded and not (link.asked_at or link.revisit or claim.has_run)
        and now - fresh_at >= (given(claim.stale_after) or math.huge) then
      return 'late'
    end
    set_state(link, 'STARTED')
    link.token, link.holder, link.worker = claim.token, claim.holder, claim.worker
    link.crash_limit, link.lane = claim.crash_limit, claim.ticket.lane
    if link.revisit ~= 'check' then
      if link.spent == nil then link.spent = (link.attempts or 0) > 0 end
      if link.redelivered == nil then link.redelivered = (link.crashes or 0) > 0 end
      if claim.park_on_crash ~= null then link.park_on_crash = claim.park_on_crash or nil end
      link.attempts, link.started_at, link.finished_at = (link.attempts or 0) + 1, now, nil
    end
    count('QUEUED', 'STARTED')
    run.doubts = run.doubts - (link.doubt and 1 or 0)
    if given(claim.fused_at) then run.fused[claim.holder] = name end
    local action = link.revisit == 'check' and 'checking' or 'started'
    save_run({action = action, who = claim.worker, link = name, attempt = link.attempts or 0}, {}, 0)
  end
  link.lease_until = now + claim.lease
  save_link(name, link)

  local successors, next_link = plan_of(name).successors or {}, false
  local following = claim.ticket.fuse and #successors == 1 and successors[1]
  if following and following:sub(1, 1) ~= '#' and #plan_of(following).after == 1
      and (link_of(following).state or 'PENDING') == 'PENDING'
      and redis.call('HSTRLEN', key, 'call:' .. following) <= request.inline_limit then
    next_link = {following, get('plan:' .. following), get('link:' .. following), get('call:' .. following)}
  end
  return {record, {name, get('plan:' .. name), get('link:' .. name)}, inputs_of(name, request.claim_limit),
    redis.call('HGET', prefix .. 'meta', 'restored'), is_repeat and 1 or 0, next_link}
end
