-- The calls that partition.go sends. Each starts with its kind, a seed for a new
-- epoch, the level for an empty partition, the least level for any, and the epochs
-- seen. Each reply starts with a verdict, the level, the clock and the epoch.

local LEASE, ORDER, UPGRADE, PROBE, STOCKS = 1, 2, 4, 5, 6
local DONE, UNCONFIRMED, CLOCK_JUMP = 0, 1, 2
-- UNDECIDED is the canary of a partition that has no level yet.
local UNDECIDED = 0

local function packVerdict()
  local level = server.canary == UNDECIDED and 0 or server.format
  return pack('<BBi8c8', meta.unconfirmed and UNCONFIRMED or DONE, level, max(meta.clockMs, server.nowMs), meta.epoch)
end

local request, moment = {}, {}

-- begin applies all of a batch but its requests and seats, and returns its verdict and
-- books. Each book has two keys: its ledgers' and its seats'.
local function begin(heading, keysBefore, seen, seed)
  local estimateMs, region, position = unpackFrom('<i8I2c0', heading)
  local aheadMs = server.nowMs - max(estimateMs, meta.clockMs)
  if estimateMs > 0 and aheadMs > MAX_CLOCK_JUMP_MS then
    return pack('<BBi8c8', CLOCK_JUMP, 0, aheadMs, NO_EPOCH)
  end
  observe(seen, seed)
  moment.nowMs, moment.epoch, moment.region = meta.clockMs, meta.epoch, contact(region)
  local named = {}
  while position <= #heading do
    local startMs, endMs, policy
    startMs, endMs, policy, position = unpackFrom('<i8i8I2c0', heading, position)
    local keyAt = keysBefore + 2 * #named + 1
    local book = openBook(KEYS[keyAt], endMs)
    book.startMs, book.policy, book.seatsKey, named[#named + 1] = startMs, policy, KEYS[keyAt + 1], book
  end
  return packVerdict(), named
end

-- A second call of begin with the same heading and epochs would change nothing, so a
-- batch that matches the last one reuses its result.
local last, leaseReplies = {}, {}

local function lease(message, position, keysBefore, seen, seed)
  local heading, requests
  heading, requests, position = unpackFrom('<I4c0I2', message, position)
  if heading ~= last.heading or seen ~= last.seen or server.format ~= last.format then
    last.heading, last.seen, last.format = heading, seen, server.format
    last.verdict, last.books = begin(heading, keysBefore, seen, seed)
  end
  local named, count = last.books, 1
  leaseReplies[1] = last.verdict
  while named and position <= #message do
    local number, seat
    if count <= requests then
      number, request.hash, request.spent, request.setAside, request.adopts, position = unpackFrom('<I2c8i8i8B', message, position)
      position = readRequest(message, position, request)
      leaseReplies[count + 1] = leaseOne(named[number], request, moment)
    else
      number, position = unpackFrom('<I2', message, position)
      seat, position = readSeat(message, position, moment.epoch)
      leaseReplies[count + 1] = sitOne(named[number], seat, moment)
    end
    count = count + 1
  end
  return table.concat(leaseReplies, '', 1, count)
end

local function fencesOfStock(r)
  return fencedBeforeMs(r.policy, r), max(meta.lostAtMs, meta.orders[''] or 0, meta.orders[r.policy] or 0)
end

-- leaseWithStocks takes the stock requests, and then what lease does. Their keys and replies come last.
local function leaseWithStocks(message, position, keysBefore, seen, seed)
  local requests, leaseAt = unpackFrom('<I4c0', message, position)
  local reply = lease(message, leaseAt, keysBefore, seen, seed)
  if not last.books or server.format < SEATS_LEVEL then
    return reply
  end
  return reply .. serveStocks(requests, 1, keysBefore + 2 * #last.books, moment, fencesOfStock)
end

local function status(seen, seed)
  observe(seen, seed, true)
  local orders, orderCount = packOrders()
  local reply = {packVerdict(), pack('<i8i8', meta.lostAtMs, orderCount), orders}
  local header = call('HGETALL', HEADER)
  for i = 1, #header, 2 do
    if sub(header[i], 1, #REGION_FIELD) == REGION_FIELD then
      local region = sub(header[i], #REGION_FIELD + 1)
      reply[#reply + 1] = pack('<I2c0', #region, region) .. header[i + 1]
    end
  end
  return table.concat(reply)
end

-- upgrade raises the level if the caller's canary is still there.
local function upgrade(canary, seen, seed)
  observe(seen, seed, true)
  if server.canary == canary then
    server.format = NEWEST_FORMAT
  end
  -- A canary that is already there may belong to another upgrade, which must not lose it.
  server.canary = server.format < NEWEST_FORMAT and (server.canary or server.nowMs) or nil
  return packVerdict() .. pack('<i8', server.canary or 0)
end

-- chooseLevel runs before each call. A probe comes before its caller has said at what level
-- a new store starts, but must leave a header, so that a return to this state is noticed.
-- It leaves one in format 1 that is marked as undecided. Release 1 erases the mark.
local function chooseLevel(kind, levelIfEmpty, leastLevel)
  if server.format and server.canary ~= UNDECIDED then
    server.format = max(server.format, leastLevel)
  elseif kind == PROBE then
    server.format, server.canary = 1, UNDECIDED
  else
    server.format, server.canary = levelIfEmpty, nil
  end
end

local replies = serveCalls(function(message, position, keysBefore)
  local kind, seed, levelIfEmpty, leastLevel, seen
  kind, seed, levelIfEmpty, leastLevel, seen, position = unpackFrom('<Bc8BBI2c0', message, position)
  chooseLevel(kind, levelIfEmpty, leastLevel)
  if kind == LEASE then
    return lease(message, position, keysBefore, seen, seed)
  elseif kind == STOCKS then
    return leaseWithStocks(message, position, keysBefore, seen, seed)
  end
  last.heading = nil
  if kind == ORDER then
    local action, policy = unpackFrom('<BI2c0', message, position)
    applyOrder(action, policy, seen, seed)
    return packVerdict()
  elseif kind == UPGRADE then
    return upgrade(unpackFrom('<i8', message, position), seen, seed)
  end
  return status(seen, seed)
end)
if meta.observed then
  saveRosters()
  commitMeta()
end
return replies
