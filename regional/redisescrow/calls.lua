-- The calls that send.go sends. Each has a kind, the caller's clock, a random
-- seed and the last epoch that the caller saw, then entries that each start with
-- the number of a key and a window. A reply is the epoch, then one part an entry.
-- A draw on stocks has stock requests instead, and their clock follows the epoch.
-- Swaps have entries of their own too; see records.lua.

local KEEP_FINISHED_MS = 10000
-- Allows for a caller's clock being a lower bound.
local LOSS_MARGIN_MS = 500

-- sinceMs is the first time that a caller gave in this epoch. lost says that an
-- earlier epoch is known, whose overdraft counts are gone.
local epoch, sinceMs, lost, stocksClockMs, stocksDueMs =
  unpack(call('HMGET', HEADER, 'epoch', 'since', 'lost', 'stocksClock', 'stocksDue'))
if server.changed or not epoch then
  dropBooks()
  epoch, sinceMs, lost = nil, nil, server.changed and '1'
end
sinceMs, lost = tonumber(sinceMs) or 0, lost == '1'
-- Callers' clocks differ, and the gap between two would refill a bucket. So stocks go by
-- Redis's clock, which stands still here if it runs back.
stocksClockMs = max(tonumber(stocksClockMs) or 0, server.nowMs)

-- Reports of what a seat spent are for the coordinator alone.
local request = {spent = 0}

local function serveLease(message, position, book, startMs, endMs, at)
  position = readRequest(message, position, request)
  if endMs <= at.nowMs then
    return position, packReply(WINDOW_OVER) .. pack('<i8', 0) .. packView(newBalance(NO_ID))
  end
  local reply, limit, b = lease(book, request, at)
  return position, reply .. pack('<i8', limit) .. packView(b)
end

-- findBalance reads a key and a holder id, and returns the balance only under that id.
local function findBalance(message, position, book)
  local key, holder, after = unpackFrom('<I2c0c8', message, position)
  local b = loadBalance(book, key)
  return b and b.holder == holder and b, key, after
end

local function serveRefill(message, position, book, startMs, endMs, at)
  local b, key, replyAt = findBalance(message, position, book)
  local outcome, granted, free, upstreamEpoch, after = unpackFrom('<Bi8i8c8', message, replyAt)
  if b then
    refill(b, outcome, granted, free, upstreamEpoch, at)
    saveBalance(book, key, b)
  end
  return after, ''
end

local function serveRelease(message, position, book)
  local b, key, after = findBalance(message, position, book)
  if b then
    release(b)
    saveBalance(book, key, b)
  end
  return after, packView(b or newBalance(NO_ID))
end

local function serveOverdraw(message, position, book, startMs, endMs, at)
  local key, cost, limit, after = unpackFrom('<I2c0i8i8', message, position)
  if endMs <= at.nowMs or lost and startMs <= sinceMs + LOSS_MARGIN_MS then
    return after, pack('<Bi8', 0, 0)
  end
  local count = tonumber(getRecord(book, key))
  local left = max(limit - (count or 0), 0)
  if cost < 0 or cost > left then
    return after, pack('<Bi8', 0, left)
  end
  putRecord(book, key, decimal((count or 0) + cost), not count)
  return after, pack('<Bi8', 1, left - cost)
end

local function serveRefundOverdraft(message, position, book)
  local key, cost, after = unpackFrom('<I2c0i8', message, position)
  local count = tonumber(getRecord(book, key))
  if count and cost > 0 then
    putRecord(book, key, decimal(max(count - cost, 0)), false)
  end
  return after, ''
end

-- The twin of regional/memory_seats.go.
local function serveDraw(message, position, book, startMs, endMs, at)
  position = readRequest(message, position, request)
  if endMs <= at.nowMs then
    return position, packReply(WINDOW_OVER)
  end
  local before = getRecord(book, request.key)
  if before == '' and request.maxKeys > 0 and countRecords(book) >= request.maxKeys then
    return position, packReply(TOO_MANY_KEYS)
  end
  request.epoch = at.epoch
  local after, outcome, granted, free = step(before, request, at)
  if after ~= before then
    putRecord(book, request.key, after, before == '')
  end
  return position, packReply(outcome, granted, free)
end

local DRAW_STOCKS, SWAP = 7, 8

local function neverFenced()
  return 0, 0
end

local serveEntry = {serveLease, serveRefill, serveRelease, serveOverdraw, serveRefundOverdraft, serveDraw}
local clockMs = 0

local replies = serveCalls(function(message, position, keysBefore)
  local at, kind, seen = {region = 0}, nil, nil
  kind, at.nowMs, at.seed, seen, position = unpackFrom('<Bi8c8c8', message, position)
  epoch = epoch or drawID(at.seed)
  at.epoch, clockMs = epoch, max(clockMs, at.nowMs)
  lost = lost or seen ~= NO_ID and seen ~= epoch
  if sinceMs == 0 then
    sinceMs = at.nowMs
  end
  if kind == DRAW_STOCKS then
    return epoch .. pack('<i8', stocksClockMs) .. serveStocks(message, position, keysBefore, {nowMs = stocksClockMs, region = 0}, neverFenced)
  elseif kind == SWAP then
    return epoch .. serveSwaps(message, position, keysBefore, at, KEEP_FINISHED_MS)
  end
  local parts = {epoch}
  while position <= #message do
    local number, startMs, endMs, entryAt = unpackFrom('<I2i8i8', message, position)
    local book, part = openBook(KEYS[keysBefore + number], endMs + KEEP_FINISHED_MS), nil
    position, part = serveEntry[kind](message, entryAt, book, startMs, endMs, at)
    parts[#parts + 1] = part
  end
  return table.concat(parts)
end)
local function commitEscrow(...)
  commit(clockMs, 'epoch', epoch, 'since', decimal(sinceMs), 'lost', lost and '1' or '0', ...)
end

stocksDueMs = sweepStocks(stocksClockMs, tonumber(stocksDueMs))
if stocksDueMs then
  commitEscrow('stocksClock', decimal(stocksClockMs), 'stocksDue', decimal(stocksDueMs))
  stocks.schedule()
else
  commitEscrow()
end
return replies
