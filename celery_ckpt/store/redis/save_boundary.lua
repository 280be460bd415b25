-- Stores a running attempt's write, unless its token has lost the link or a later write has come first.
-- ARGV[3] is the boundary's data. Returns whether the run has halted, whether this was saved, and the mark.
local function save_boundary()
  local link, number, boundary = link_of(request.link), given(request.number), given(request.boundary)
  local writes = link and link.writes or 0
  if not link or link.token ~= request.token or writes < request.writes or (number and writes > number) then return end
  local stored_mark = redis.call('HGET', prefix .. 'meta', 'restored')
  local mark = cjson.decode(stored_mark or '{}')
  local saves = not given(request.marked_at) or writes == number
    or (not (is_halted() and boundary.state == 'open') and request.marked_at == (mark.is_set and mark.at or 0))
  if saves then
    for field, value in pairs(request.fields) do link[field] = given(value) or nil end
    if link.lease_until < now + request.lease * 0.75 then link.lease_until = now + request.lease end
    save_link(request.link, link)
  end
  if saves and boundary then
    boundary.at = given(boundary.at) or now
    boundary['until'] = given(request.duration) and now + request.duration or boundary['until']
    put('boundary:' .. boundary.link .. '\0' .. boundary.name, encode(boundary, ARGV[2]))
    put('kept:' .. boundary.link .. '\0' .. boundary.name, ARGV[3] or false)
  end
  return {is_halted() and 1 or 0, saves and 1 or 0, stored_mark}
end
