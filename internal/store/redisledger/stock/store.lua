-- A stock is a book that never ends, with a sorted set of its keys by when they are idle.
-- One more sorted set has the stocks, each no later than its first idle key. Nothing has a
-- TTL, for the reason in books.lua. All are in the index of books, so that dropBooks takes
-- them, in release 1 too.

local NEVER_MS = 2 ^ 53
-- One run deletes at most this many records beyond those that it writes, from this many stocks.
local SWEEP_SLACK, STOCKS_PER_SWEEP = 1000, 16

local PREFIX = sub(HEADER, 1, -1 - #'header')
local STOCK_INDEX = PREFIX .. 'stocks'

local written, writes = {}, 0

local function idleKeyOf(stockKey)
  return PREFIX .. 'idle:' .. sub(stockKey, 1 + #PREFIX + #'stock:')
end

local function openStock(stockKey)
  return openBook(stockKey, NEVER_MS)
end

-- hasLive reports whether so many records are not idle. An idle one may yet be stored.
local function hasLive(book, count, nowMs)
  if countRecords(book) < count then
    return false
  end
  book.idle = book.idle or call('ZCOUNT', idleKeyOf(book.key), 0, decimal(nowMs))
  return countRecords(book) - book.idle + (book.revived or 0) >= count
end

local function putStock(book, key, before, record, idleMs, nowMs)
  putRecord(book, key, record, before == '')
  if before ~= '' and not isLive(before, nowMs) then
    book.revived = (book.revived or 0) + 1
  end
  local noted = written[book] or {firstMs = idleMs, idleMs = {}}
  written[book], writes = noted, writes + 1
  noted.firstMs, noted.idleMs[key] = min(noted.firstMs, idleMs), idleMs
end

local function callInParts(command, redisKey, arguments)
  for first = 1, #arguments, FIELDS_PER_WRITE do
    call(command, redisKey, unpack(arguments, first, min(first + FIELDS_PER_WRITE - 1, #arguments)))
  end
end

local function scoreAt(setKey, rank)
  return tonumber(call('ZRANGE', setKey, rank, rank, 'WITHSCORES')[2]) or NEVER_MS
end

-- sweepStock returns how many records it deleted one by one.
local function sweepStock(stockKey, clockMs, most)
  local idleKey = idleKeyOf(stockKey)
  -- This fails while the slot moves, and its next owner will sweep.
  if type(redis.pcall('EXISTS', stockKey, idleKey, STOCK_INDEX, BOOK_INDEX)) ~= 'number' then
    return 0
  end
  if scoreAt(idleKey, -1) <= clockMs then
    call('UNLINK', stockKey, idleKey)
    call('ZREM', STOCK_INDEX, stockKey)
    call('ZREM', BOOK_INDEX, stockKey, idleKey)
    return 0
  end
  local keys = call('ZRANGEBYSCORE', idleKey, 0, decimal(clockMs), 'LIMIT', 0, most)
  -- Even a deletion of nothing lets a full Redis take the write that follows.
  call('ZREMRANGEBYRANK', idleKey, #keys > 0 and 0 or 1, max(#keys - 1, 0))
  callInParts('HDEL', stockKey, keys)
  -- A stock with more to delete goes behind the others that are due.
  call('ZADD', STOCK_INDEX, decimal(max(scoreAt(idleKey, 0), clockMs)), stockKey)
  return #keys
end

-- sweep comes before commit, which writes over what it deletes. It returns when it is next due.
local function sweep(clockMs, dueMs)
  dueMs = dueMs or NEVER_MS
  if dueMs <= clockMs then
    local most = writes + SWEEP_SLACK
    for _, stockKey in ipairs(redis.pcall('ZRANGEBYSCORE', STOCK_INDEX, 0, decimal(clockMs), 'LIMIT', 0, STOCKS_PER_SWEEP)) do
      if most > 0 then
        most = most - sweepStock(stockKey, clockMs, most)
      end
    end
    local first = redis.pcall('ZRANGE', STOCK_INDEX, 0, 0, 'WITHSCORES')
    dueMs = first.err and dueMs or tonumber(first[2]) or NEVER_MS
    if dueMs == NEVER_MS then
      redis.pcall('ZREM', BOOK_INDEX, STOCK_INDEX)
    end
  end
  for _, noted in pairs(written) do
    dueMs = min(dueMs, noted.firstMs)
  end
  return dueMs
end

-- schedule comes after commit, whose deletions may have made room for it.
local function schedule()
  local never = decimal(NEVER_MS)
  for book, noted in pairs(written) do
    local idleKey, members = idleKeyOf(book.key), {}
    for key, idleMs in pairs(noted.idleMs) do
      insert(members, decimal(idleMs))
      insert(members, key)
    end
    callInParts('ZADD', idleKey, members)
    if call('ZADD', STOCK_INDEX, 'LT', decimal(noted.firstMs), book.key) > 0 then
      call('ZADD', BOOK_INDEX, never, book.key, never, idleKey, never, STOCK_INDEX)
    end
  end
end

