-- The twin of internal/protocol/stock. Floats are combined in the same order as there, so
-- both get the same bits. A debt has amount, progress and backAtMs.

local MAX_LIMIT, WHOLE_LIMIT, BASE_HORIZON_MS, FENCE_MARGIN_MS = 1e15, 720720000, 2000, 500
-- The values of coordinator.Algorithm, and an outcome that no window has.
local BUCKET, SLIDING, CONCURRENCY = 1, 2, 3
local UNAVAILABLE = 0
local SLOWER_BY, ALMOST_ONE = 0.999999999999, 0.999999999999999

local insert, remove, concat = table.insert, table.remove, table.concat

local function regained(part, elapsedUs, refillUs)
  return part * elapsedUs / refillUs * SLOWER_BY
end

local function drain(owed, credits)
  local total = owed.progress + credits
  if total >= owed.amount then
    owed.amount, owed.progress = 0, 0
    return
  end
  local whole = floor(total)
  owed.amount, owed.progress = owed.amount - whole, total - whole
end

local function addDebt(owed, amount, progress)
  owed.amount = owed.amount + amount
  drain(owed, progress)
end

local function removeDebt(owed, debt)
  owed.amount, owed.progress = owed.amount - debt.amount, owed.progress - debt.progress
  if owed.progress < 0 then
    owed.amount, owed.progress = owed.amount + 1, min(owed.progress + 1, ALMOST_ONE)
  end
  if owed.amount <= 0 then
    owed.amount, owed.progress = 0, 0
  end
end

local function slotMs(windowMs)
  return divide(windowMs + 57, 58)
end

local function slotEndMs(atMs, windowMs)
  local slot = slotMs(windowMs)
  return divide(atMs + slot - 1, slot) * slot
end

