-- The twin of internal/protocol/stockledger/lease.go. A step is a request, with the times
-- that follow from its terms.

local function beginStep(s, at, fencesOf)
  s.nowMs, s.region, s.spentAtMs, s.lastFenceMs = at.nowMs, at.region, fencesOf(s)
  s.longestLeaseMs, s.recoveryMs = max(s.horizonMs, s.pastHorizonMs), 0
  if s.algorithm == BUCKET then
    s.recoveryMs = divide(s.refillUs, 1000) + 2
  elseif s.algorithm == SLIDING then
    s.recoveryMs = s.windowMs + slotMs(s.windowMs) + 1
  end
  s.settlingMs = s.recoveryMs + 2 * s.longestLeaseMs
end

local function fence(s)
  local reply, opensAtMs = newReply(SERVED), s.spentAtMs
  if opensAtMs > 0 and s.algorithm == SLIDING then
    opensAtMs = opensAtMs + s.windowMs
  end
  if s.nowMs < opensAtMs then
    reply.outcome, reply.pauseMs = FENCED, opensAtMs - s.nowMs
  end
  return reply
end

local function takeBack(s, k, a)
  local kept = s.hold > a.part and 0 or s.hold
  a.step, a.part, a.spare, a.demand, a.seenMs = s.step, kept, min(s.spare, kept), s.demand, s.nowMs
  a.granted, a.charged, a.most, a.claim, a.unmet = 0, 0, 0, 0, 0
  if s.algorithm == CONCURRENCY then
    return
  end
  for _, debt in ipairs(s.debts) do
    owe(s, k, debt.amount, debt.progress, debt.backAtMs)
  end
  if s.nowMs < s.refundByMs and s.refundByMs <= s.nowMs + min(s.horizonMs, EMPTY_ACCOUNT_MS) then
    for _, debt in ipairs(s.refunds) do
      refund(s, k, debt)
    end
  end
end

local function serveHolder(s, k, a, seats, reply)
  local fresh, unmet = s.step > a.step, 0
  if fresh then
    takeBack(s, k, a)
    unmet = askedFor(s)
  end
  local rivals = rivalsOf(k, s.nowMs)
  local aside, used = partOf(s, seats.setAside), rivals.parts + a.part + k.owed.amount
  if aside > 0 and used + unmet + max(s.want - a.part, 0) > s.limit - aside then
    recallKey(seats, s, k)
  end
  local withheld, awaited = withheldFrom(seats, s, k)
  k.withheld = withheld
  if fresh then
    grantPart(s, k, a, rivals, unmet)
  end
  a.untilMs, a.region = max(a.untilMs, s.nowMs + s.horizonMs), s.region

  reply.leaseMs, reply.pauseMs = s.horizonMs, max(k.recallUntilMs - s.nowMs, 0)
  reply.kept, reply.granted, reply.most, reply.charged = a.part - a.granted, a.granted, a.most, a.charged
  reply.pool, reply.debts = max(s.limit - withheld - rivals.parts - a.part, 0), packDebts(k)
  reply.elsewhere, reply.awaited, reply.rivals = rivals.parts, awaited + rivals.spare, rivals.count
end

local function leaseKey(s, book, seats, reply)
  local before = getRecord(book, s.key)
  local k = openKey(s, before, seats)
  local index = findHolder(k.accounts, s.holder)
  local a = index and remove(k.accounts, index) or newAccount(s.holder)
  local full = s.maxKeys > 0 and not isLive(before, s.nowMs)
    and hasLive(book, s.maxKeys + (isLive(seats.stored, s.nowMs) and 1 or 0), s.nowMs)
  if full and #s.debts == 0 then
    reply.outcome = TOO_MANY_KEYS
    return
  elseif s.step < a.step or #k.accounts >= MAX_ACCOUNTS then
    reply.outcome = UNAVAILABLE
    return
  end
  local firstRecall, recallUntilMs = k.firstRecall, k.recallUntilMs
  serveHolder(s, k, a, seats, reply)
  if a.part > 0 or a.charged > 0 or index or #s.debts + #s.refunds > 0 or a.claim > 0 and reply.elsewhere > 0 then
    insert(k.accounts, a)
  elseif k.firstRecall == firstRecall and k.recallUntilMs == recallUntilMs then
    return
  end
  k.idleAtMs, k.fenceMs = idleAtMs(s, k, seats), s.lastFenceMs
  outlast(seats, k.idleAtMs)
  putStock(book, s.key, before, encodeKey(k), k.idleAtMs, s.nowMs)
end

-- serve answers the requests in a message from a position to its end. The keys that
-- redisledger.AppendStocks gave follow KEYS[keysBefore]. The moment has nowMs and region.
-- fencesOf gives a request's spentAtMs and lastFenceMs.
local function serve(message, position, keysBefore, at, fencesOf)
  local replies, opened, s = {}, {}, {}
  while position <= #message do
    position = readStockRequest(message, position, s)
    beginStep(s, at, fencesOf)
    local reply = fence(s)
    if reply.outcome ~= FENCED then
      local book = openStock(KEYS[keysBefore + s.keyNumber])
      local seats = opened[book] or decodeRoster(getRecord(book, STOCK_ROSTER))
      opened[book] = seats
      catchUp(seats, s)
      if s.key == STOCK_ROSTER then
        takeSeat(seats, s, reply)
      else
        leaseKey(s, book, seats, reply)
      end
    end
    insert(replies, packStockReply(reply))
  end
  for book, seats in pairs(opened) do
    if seats.changed then
      putStock(book, STOCK_ROSTER, seats.stored, encodeRoster(seats), seats.idleAtMs, at.nowMs)
    end
  end
  return concat(replies)
end

