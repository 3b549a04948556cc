-- The twin of internal/protocol/ledger/step.go.

local SILENCE_MS = 10 * 60000
local SWEEP_EVERY_MS = 60000
local MAX_HOLDERS = 4096

-- The values of coordinator.Outcome.
local SERVED, WINDOW_OVER, TOO_EARLY, FENCED, RETIRED, TOO_MANY_KEYS = 1, 2, 3, 4, 5, 6

-- readRequest fills r from redisledger.AppendRequest's bytes, and returns the
-- position after them. Flags are 0 or 1. The caller sets r.spent, and may set r.adopts.
local function readRequest(message, position, r)
  r.key, r.holder, r.epoch, r.have, r.least, r.need, r.want, r.advance, r.returned, r.weight,
    r.limit, r.horizonMs, r.pastHorizonMs, r.maxKeys, r.onlyIfCurrent, r.close, r.resumeOnLoss, position =
    unpackFrom('<I2c0c8c8i8i8i8i8i8i8i8i8i8i8i8BBB', message, position)
  return position
end

-- Only a recalled key's reply has awaited.
local function packReply(outcome, granted, free, advanceShare, guarantee, awaited)
  return pack('<Bi8i8i8i8i8', outcome, granted or 0, free or 0, advanceShare or 0, guarantee or 0, awaited or -1)
end

local function foldSilent(record, t, nowMs)
  t.sweptMs = nowMs
  local kept, other = {}, {}
  for index = 0, holdersIn(record) - 1 do
    if nowMs - readAccount(record, index, other).seenMs < SILENCE_MS then
      kept[#kept + 1] = packAccount(other)
    else
      t.claims = t.claims - other.claim
    end
  end
  return packTotals(t) .. table.concat(kept)
end

local function foldStalest(record, t, keep)
  local other, stalest, seenMs, claim = {}, nil, nil, nil
  for index = 0, holdersIn(record) - 1 do
    readAccount(record, index, other)
    if other.holder ~= keep and (not stalest or other.seenMs < seenMs) then
      stalest, seenMs, claim = index, other.seenMs, other.claim
    end
  end
  t.claims = t.claims - claim
  return splice(record, t, stalest, stalest + 1, '')
end

local function store(record, t, a, index, found, closed)
  if not found and a.granted == 0 and (closed or a.weight == 0 and a.claim == 0) then
    return record
  end
  local to = found and index + 1 or index
  if closed then
    t.claims = t.claims - a.claim
    return splice(record, t, index, to, '')
  end
  record = splice(record, t, index, to, packAccount(a))
  if not found and holdersIn(record) > MAX_HOLDERS then
    return foldStalest(record, t, a.holder)
  end
  return record
end

-- Every step reuses these, because making a table costs more than the arithmetic.
local stepTotals, stepAccount = {}, {}

-- step applies one request, whose window is open, to one record. The moment has
-- nowMs, epoch, fenced and region. seats is recall.lua's claim, or nil if no seat can
-- cover the key. It returns the new record, then packReply's arguments.
local function step(record, r, at, seats)
  local t, a = stepTotals, stepAccount
  if record == '' then
    t.out, t.claims, t.sweptMs = 0, 0, at.nowMs
  else
    readTotals(record, t)
    if at.nowMs - t.sweptMs >= SWEEP_EVERY_MS then
      record = foldSilent(record, t, at.nowMs)
    end
  end
  local holders = holdersIn(record)
  local index, found = find(record, holders, r.holder)
  if found then
    readAccount(record, index, a)
  else
    a.holder, a.granted, a.returned, a.claim, holders = r.holder, 0, 0, 0, holders + 1
  end
  if not settle(t, a, r, at.epoch) then
    return record, RETIRED, 0, max(r.limit - t.out, 0)
  end
  a.seenMs, a.region, a.weight = at.nowMs, at.region, r.weight
  local advanceShare, closed = claimAdvance(t, a, r), r.close == 1
  local room, guarantee = max(r.limit - t.out, 0), 0
  local withheld = seats and seats:withheld() or 0
  if seats and t.out > r.limit - withheld then
    seats:recall()
    withheld = seats:withheld()
  end
  if at.fenced then
    return store(record, t, a, index, found, closed), FENCED, 0, room
  end
  if a.weight > 0 then
    room, guarantee = weightedRoom(record, a, r.limit, room)
  end
  if not closed then
    if withheld > 0 and presses(a, r, room, withheld, holders, advanceShare) then
      seats:recall()
      withheld = seats:withheld()
    end
    grant(t, a, r, room, withheld, holders, advanceShare)
  end
  return store(record, t, a, index, found, closed), SERVED, a.granted, max(r.limit - t.out, 0), advanceShare, guarantee
end

