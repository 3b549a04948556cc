-- The twin of internal/protocol/ledger/lease.go, and of pass.sit in sit.go.

-- rosterOf returns false if the window has no roster and may not start one.
local function rosterOf(book, setAside)
  return server.format >= SEATS_LEVEL and (book.roster or openRoster(book, setAside))
end

local function leaseOne(book, r, at)
  local aheadMs = book.startMs - at.nowMs
  if book.endMs <= at.nowMs then
    return packReply(WINDOW_OVER)
  elseif aheadMs > r.horizonMs or aheadMs > 0 and r.onlyIfCurrent == 1 then
    return packReply(TOO_EARLY)
  end
  at.fenced = book.startMs < fencedBeforeMs(book.policy, r)
  local before = getRecord(book, r.key)
  local place, plain = splitRecall(before)
  local roster, seats = r.key ~= '' and rosterOf(book, r.setAside), nil
  if roster then
    seats = seatsClaim
    seats.roster, seats.hash, seats.limit, seats.place, seats.nowMs = roster, r.hash, r.limit, place, at.nowMs
  elseif r.adopts == 0 or server.format < SEATS_LEVEL then
    r.spent = 0
  end
  if before == '' and r.maxKeys > 0 and countRecords(book) >= r.maxKeys then
    if roster then
      recallEveryKey(roster, at.nowMs)
    end
    if r.spent == 0 then
      return packReply(TOO_MANY_KEYS)
    end
  end
  local after, outcome, granted, free, advanceShare, guarantee = step(plain, r, at, seats)
  local awaited
  if seats then
    place, free, awaited = seats.place, seats:describe(free)
  end
  after = withRecall(after, place)
  if after ~= before then
    putRecord(book, r.key, after, before == '')
  end
  return packReply(outcome, granted, free, advanceShare, guarantee, awaited)
end

local function sitOne(book, s, at)
  local beyondHorizon = book.startMs - at.nowMs > s.horizonMs
  if book.endMs <= at.nowMs then
    return packSeatReply(WINDOW_OVER, s)
  elseif beyondHorizon and s.share > 0 then
    return packSeatReply(TOO_EARLY, s)
  end
  local outcome = book.startMs < fencedBeforeMs(book.policy, s) and FENCED or SERVED
  local roster = rosterOf(book, beyondHorizon and 0 or s.setAside)
  if roster then
    sit(roster, s, outcome == SERVED, at.nowMs)
  end
  return packSeatReply(outcome, s, roster)
end

