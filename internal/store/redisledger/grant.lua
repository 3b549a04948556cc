-- The twin of internal/protocol/ledger/grant.go. Lua's numbers are doubles, so every
-- value here is a whole number below 2^53.

local MAX_TOTAL = 2 ^ 53 - 1
local WHOLE_CLAIM = 2 ^ 20
local ADVANCE_FIFTHS = 4

local fmod = math.fmod

local function divide(a, b)
  return (a - fmod(a, b)) / b
end

-- mulDiv returns floor(a * b / c) exactly. A product too large for a double is
-- built from b's bits, highest first, as a quotient and a remainder below c.
local function mulDiv(a, b, c)
  if a * b <= MAX_TOTAL then
    return divide(a * b, c)
  end
  local quotient, remainder = 0, 0
  local function add(moreQuotient, moreRemainder)
    if remainder >= c - moreRemainder then
      quotient, remainder = quotient + moreQuotient + 1, remainder - (c - moreRemainder)
    else
      quotient, remainder = quotient + moreQuotient, remainder + moreRemainder
    end
  end
  local aQuotient, aRemainder = divide(a, c), fmod(a, c)
  local _, bits = math.frexp(b)
  for place = bits - 1, 0, -1 do
    add(quotient, remainder)
    if b >= 2 ^ place then
      b = b - 2 ^ place
      add(aQuotient, aRemainder)
    end
  end
  return quotient
end

-- settle returns false, changing nothing, if the holder must retire.
local function settle(t, a, r, epoch)
  local granted = a.granted
  if r.have > granted then
    if r.epoch == epoch then
      return false
    end
    granted = r.have
  end
  local others = t.out - (a.granted - a.returned)
  if r.adopts ~= 1 then
    granted = max(granted, r.spent)
  elseif r.returned <= granted then
    local adopted = max(min(r.spent - granted, others), 0)
    granted, others = granted + adopted, others - adopted
  end
  local returned = min(max(a.returned, r.returned), granted)
  if granted - returned > MAX_TOTAL - others then
    return false
  end
  a.granted, a.returned, t.out = granted, returned, max(others + (granted - returned), 0)
  return true
end

local function advanceCeiling(limit)
  return divide(limit * ADVANCE_FIFTHS, 5)
end

local function claimAdvance(t, a, r)
  local asked, claim = 0, 0
  if r.advance > a.returned and r.limit > 0 then
    asked = min(r.advance - a.returned, r.limit)
    claim = max(mulDiv(asked, WHOLE_CLAIM, r.limit), 1)
  end
  t.claims, a.claim = t.claims + claim - a.claim, claim
  if t.claims * 5 <= WHOLE_CLAIM * ADVANCE_FIFTHS then
    return asked
  end
  return min(asked, mulDiv(advanceCeiling(r.limit), claim, t.claims))
end

-- take grants up to amount, leaving what is withheld, and returns the room that is left.
local function take(t, a, amount, room, withheld)
  if amount <= 0 or room <= withheld then
    return room
  end
  amount = min(amount, room - withheld, MAX_TOTAL - a.granted)
  a.granted, t.out = a.granted + amount, t.out + amount
  return room - amount
end

local function grant(t, a, r, room, withheld, holders, advanceShare)
  if r.least > a.granted and r.least - a.granted > room - withheld then
    return
  end
  room = take(t, a, max(r.least, r.need) - a.granted, room, withheld)
  if advanceShare > 0 then
    room = take(t, a, min(advanceShare - (a.granted - a.returned), advanceCeiling(r.limit) - t.out), room, withheld)
  end
  if r.want > a.granted then
    take(t, a, min(r.want - a.granted, divide(room, 2 * holders)), room, withheld)
  end
end

local function presses(a, r, room, withheld, holders, advanceShare)
  if r.least - a.granted > room then
    return false
  end
  local need = max(r.least - a.granted, r.need - a.granted, advanceShare - (a.granted - a.returned), 0)
  local batch, rest = r.want - a.granted - need, room - withheld - need
  return need > 0 and rest < 0 or batch > 0 and batch > divide(max(rest, 0), 2 * holders)
end

local function weightedRoom(record, a, limit, free)
  local others, weights = {}, a.weight
  for index = 0, holdersIn(record) - 1 do
    local other = readAccount(record, index, {})
    if other.holder ~= a.holder then
      others[#others + 1], weights = other, weights + other.weight
    end
  end
  local owed = 0
  for _, other in ipairs(others) do
    owed = owed + max(mulDiv(limit, other.weight, weights) - (other.granted - other.returned), 0)
  end
  local guarantee = mulDiv(limit, a.weight, weights)
  return max(min(free, guarantee - (a.granted - a.returned)), free - owed, 0), guarantee
end

