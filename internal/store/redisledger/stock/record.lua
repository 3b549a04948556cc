-- The twin of internal/protocol/stockledger/record.go. Ids and hashes stay strings of 8 bytes.
-- A roster's recalls stay packed, as few requests read them.

local STOCK_VERSION, STOCK_ROSTER = 1, ''
local KEY_HEADER, KEY_HEADER_BYTES = '<Bi8i8i8di8i8i8i8i8i8', 81
local ROSTER_HEADER, ROSTER_HEADER_BYTES = '<Bi8i8i8i8i8i8i8i8', 65
local SLOT, LISTING, PAIR_BYTES = '<i8i8', '<c8i8', 16
local KEY_ROW, KEY_ROW_BYTES = '<c8i8i8i8i8i8i8i8i8i8i8i8i8', 104
local ROSTER_ROW, ROSTER_ROW_BYTES = '<c8c8i8i8i8i8', 48
local MAX_ACCOUNTS, MAX_RECALLS = 1024, 1024

local function checkRecord(stored, headerBytes, rowBytes)
  local version = string.byte(stored)
  if version > STOCK_VERSION then
    refuseNewer('stock record', version, STOCK_VERSION)
  end
  if version == STOCK_VERSION and #stored >= headerBytes then
    local count = unpackFrom('<i8', stored, headerBytes - 7)
    local left = #stored - headerBytes - count * PAIR_BYTES
    if count >= 0 and count <= MAX_RECALLS and left >= 0 and left % rowBytes == 0 then
      return
    end
  end
  error({err = 'ERR a stored stock record is damaged'})
end

-- isLive takes a record that has been checked.
local function isLive(stored, nowMs)
  return stored ~= '' and unpackFrom('<i8', stored, 2) > nowMs
end

local function newKey(atMs)
  return {
    idleAtMs = 0, atMs = atMs, fenceMs = 0, owed = {amount = 0, progress = 0}, slots = {},
    withheld = 0, firstRecall = 0, recallUntilMs = 0, paidAtMs = 0, accounts = {},
  }
end

local function newAccount(holder)
  return {
    holder = holder, step = 0, untilMs = 0, seenMs = 0, part = 0, spare = 0,
    granted = 0, charged = 0, most = 0, claim = 0, unmet = 0, demand = 0, region = 0,
  }
end

local function decodeKey(stored)
  local k = newKey(0)
  if stored == '' then
    return k
  end
  checkRecord(stored, KEY_HEADER_BYTES, KEY_ROW_BYTES)
  local _, count, position
  _, k.idleAtMs, k.atMs, k.owed.amount, k.owed.progress, k.withheld, k.firstRecall, k.recallUntilMs, k.paidAtMs, k.fenceMs, count, position =
    unpackFrom(KEY_HEADER, stored)
  for i = 1, count do
    local endMs, amount
    endMs, amount, position = unpackFrom(SLOT, stored, position)
    k.slots[i] = {endMs = endMs, amount = amount}
  end
  while position <= #stored do
    local a = newAccount('')
    a.holder, a.step, a.untilMs, a.seenMs, a.part, a.spare, a.granted, a.charged, a.most, a.claim, a.unmet, a.demand, a.region, position =
      unpackFrom(KEY_ROW, stored, position)
    insert(k.accounts, a)
  end
  return k
end

local function encodeKey(k)
  local parts = {
    pack(KEY_HEADER, STOCK_VERSION,
      k.idleAtMs, k.atMs, k.owed.amount, k.owed.progress, k.withheld, k.firstRecall, k.recallUntilMs, k.paidAtMs, k.fenceMs, #k.slots),
  }
  for _, slot in ipairs(k.slots) do
    insert(parts, pack(SLOT, slot.endMs, slot.amount))
  end
  for _, a in ipairs(k.accounts) do
    insert(parts, pack(KEY_ROW,
      a.holder, a.step, a.untilMs, a.seenMs, a.part, a.spare, a.granted, a.charged, a.most, a.claim, a.unmet, a.demand, a.region))
  end
  return concat(parts)
end

local function clearRoster(r)
  r.idleAtMs, r.fenceMs, r.setAside, r.pausedAtMs, r.length, r.dropped, r.droppedUntilMs = 0, 0, 0, 0, 0, 0, 0
  r.listed, r.sitters, r.changed = '', {}, false
  return r
end

local function decodeRoster(stored)
  local r = clearRoster({stored = stored})
  if stored == '' then
    return r
  end
  checkRecord(stored, ROSTER_HEADER_BYTES, ROSTER_ROW_BYTES)
  local _, count, listedAt
  _, r.idleAtMs, r.fenceMs, r.setAside, r.pausedAtMs, r.length, r.dropped, r.droppedUntilMs, count, listedAt =
    unpackFrom(ROSTER_HEADER, stored)
  local sittersAt = listedAt + count * PAIR_BYTES
  r.listed = sub(stored, listedAt, sittersAt - 1)
  for position = sittersAt, #stored, ROSTER_ROW_BYTES do
    local holder, seat, share, settled, untilMs, goneAtMs = unpackFrom(ROSTER_ROW, stored, position)
    insert(r.sitters, {holder = holder, seat = seat, share = share, settled = settled, untilMs = untilMs, goneAtMs = goneAtMs})
  end
  return r
end

local function encodeRoster(r)
  local parts = {
    pack(ROSTER_HEADER, STOCK_VERSION,
      r.idleAtMs, r.fenceMs, r.setAside, r.pausedAtMs, r.length, r.dropped, r.droppedUntilMs, #r.listed / PAIR_BYTES),
    r.listed,
  }
  for _, t in ipairs(r.sitters) do
    insert(parts, pack(ROSTER_ROW, t.holder, t.seat, t.share, t.settled, t.untilMs, t.goneAtMs))
  end
  return concat(parts)
end

local function findHolder(rows, holder)
  for i, row in ipairs(rows) do
    if row.holder == holder then
      return i
    end
  end
end

