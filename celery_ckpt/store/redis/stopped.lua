-- Reads the latest links of an index of stopped links, and picks those whose runs are in some states.
-- KEYS: that index, then the listing of each state. ARGV: the last rank to read, then those states.
-- Returns how many it read, and as one JSON text, which a client parses fastest, each pick's run, name, time and state.
local page, found, states = redis.call('ZREVRANGE', KEYS[1], 0, ARGV[1], 'WITHSCORES'), {}, {}
for at = 1, #page, 2 do
  local id, name = page[at]:match('^(%Z*)%z(.*)$')
  for index = 2, states[id] == nil and #KEYS or 0 do
    states[id] = states[id] or redis.call('ZSCORE', KEYS[index], id) and ARGV[index]
  end
  if states[id] then found[#found + 1] = {id, name, page[at + 1], states[id]} end
end
return {#page / 2, found[1] and cjson.encode(found) or '[]'}
