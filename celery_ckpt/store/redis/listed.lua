-- Picks the runs that exist and are in one of some listings. KEYS: those. ARGV: the namespace's prefix, then the ids.
local found = {}
for at = 2, #ARGV do
  local score = false
  for _, listing in ipairs(KEYS) do score = score or redis.call('ZSCORE', listing, ARGV[at]) end
  if score and redis.call('EXISTS', ARGV[1] .. 'run:' .. ARGV[at]) == 1 then found[#found + 1] = ARGV[at] end
end
return found
