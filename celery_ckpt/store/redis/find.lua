-- Reads a page of one index of runs, and picks the runs that are in some others too.
-- KEYS: that index, then the others, of which the first is a listing. ARGV: the command that reads the page, its two
-- bounds, and its size. Returns how many runs it had, its last score, and then each pick's id and age.
local page = redis.call(ARGV[1], KEYS[1], ARGV[2], ARGV[3], 'WITHSCORES', 'LIMIT', 0, ARGV[4])
local found = {#page / 2, page[#page] or false}
for at = 1, #page, 2 do
  local score = true
  for index = #KEYS, 2, -1 do score = score and redis.call('ZSCORE', KEYS[index], page[at]) end
  if score then found[#found + 1] = {page[at], score} end
end
return found
