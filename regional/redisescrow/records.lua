-- The twin of regional/memory_reservations.go. A stored record is its version and
-- revision, then the callers' data.

local RESERVATION_VERSION = 1
local RESERVATION = '<Bi8'
local MOST_CARRIED = 2 ^ 52

local function loadReservation(book, name)
  local stored = getRecord(book, name)
  if stored == '' then
    return 0, ''
  elseif string.byte(stored) > RESERVATION_VERSION then
    refuseNewer('escrow reservation', string.byte(stored), RESERVATION_VERSION)
  end
  local _, revision, position = unpackFrom(RESERVATION, stored)
  return revision, sub(stored, position)
end

local function refundBalance(book, key, amount, at)
  local stored = loadBalance(book, key)
  local b = stored or newBalance(drawID(at.seed))
  b.carried, b.movedMs = max(b.carried, min(b.carried + amount, MOST_CARRIED)), at.nowMs
  saveBalance(book, key, b, not stored)
end

-- swapReservation returns the record's revision and data, and whether it wrote them.
local function swapReservation(book, name, expected, data, most)
  local revision, stored = loadReservation(book, name)
  if revision ~= expected then
    return revision, stored, false
  elseif data == '' or revision == 0 and countRecords(book) >= most then
    return revision, '', false
  end
  putRecord(book, name, pack(RESERVATION, RESERVATION_VERSION, revision + 1) .. data, revision == 0)
  return revision + 1, data, true
end

-- serveSwaps reads what reservations.go writes. Books are kept for keepMs after they end.
local function serveSwaps(message, position, keysBefore, at, keepMs)
  local parts, most = {}, nil
  most, position = unpackFrom('<i8', message, position)
  while position <= #message do
    local number, epoch, endMs, expected, refund, name, data
    number, epoch, endMs, expected, refund, name, position = unpackFrom('<I2c8i8i8i8I2c0', message, position)
    data, position = unpackFrom('<I2c0', message, position)
    local revision, written = 0, false
    if endMs > at.nowMs and (epoch == NO_ID or epoch == at.epoch) then
      revision, data, written = swapReservation(openBook(KEYS[keysBefore + number], endMs + keepMs), name, expected, data, most)
    else
      data = ''
    end
    if refund > 0 then
      local windowEndMs, key
      number, windowEndMs, key, position = unpackFrom('<I2i8I2c0', message, position)
      if written and windowEndMs > at.nowMs then
        refundBalance(openBook(KEYS[keysBefore + number], windowEndMs + keepMs), key, refund, at)
      end
    end
    parts[#parts + 1] = pack('<i8I2', revision, #data) .. data
  end
  return table.concat(parts)
end

