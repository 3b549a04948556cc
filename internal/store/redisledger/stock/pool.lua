-- The twin of internal/protocol/stockledger/pool.go.

local CROWDED_ACCOUNTS, EMPTY_ACCOUNT_MS = 32, 5000

local function poolOf(s, k)
  local pool = s.limit - k.withheld
  for _, a in ipairs(k.accounts) do
    pool = max(pool - a.part, 0)
  end
  return max(pool, 0)
end

local function advance(s, k, toMs)
  if toMs <= k.atMs then
    return
  end
  if s.algorithm == BUCKET then
    drain(k.owed, regained(poolOf(s, k), min(toMs - k.atMs, s.recoveryMs) * 1000, max(s.refillUs, 1)))
    if k.paidAtMs <= toMs then
      k.owed.amount, k.owed.progress = 0, 0
    end
  end
  while k.slots[1] and k.slots[1].endMs <= toMs do
    k.owed.amount = k.owed.amount - remove(k.slots, 1).amount
  end
  k.atMs = toMs
end

local function firstSlot(k, atMs)
  local index = 1
  while index <= #k.slots and k.slots[index].endMs < atMs do
    index = index + 1
  end
  return index
end

local function owe(s, k, amount, progress, backAtMs)
  amount = min(amount, 2 * MAX_LIMIT - k.owed.amount)
  if amount == 0 then
    return
  elseif s.algorithm == BUCKET then
    if k.owed.amount - k.owed.progress < regained(s.limit, 1000, max(s.refillUs, 1)) and k.atMs == s.nowMs then
      k.atMs = k.atMs + 1
    end
    addDebt(k.owed, amount, progress)
    k.paidAtMs = max(k.paidAtMs, k.atMs + s.recoveryMs)
    return
  elseif backAtMs <= s.nowMs then
    return
  end
  local endMs = slotEndMs(min(backAtMs, s.nowMs + 1 + s.windowMs), s.windowMs)
  local index = firstSlot(k, endMs)
  if index > #k.slots or k.slots[index].endMs ~= endMs then
    insert(k.slots, index, {endMs = endMs, amount = 0})
  end
  k.slots[index].amount, k.owed.amount = k.slots[index].amount + amount, k.owed.amount + amount
end

local function refund(s, k, debt)
  if s.algorithm == BUCKET then
    removeDebt(k.owed, debt)
    return
  elseif debt.backAtMs <= s.nowMs then
    return
  end
  local index, left = firstSlot(k, debt.backAtMs), debt.amount
  while left > 0 and index <= #k.slots do
    local slot = k.slots[index]
    local taken = min(left, slot.amount)
    slot.amount, k.owed.amount, left = slot.amount - taken, k.owed.amount - taken, left - taken
    if slot.amount == 0 then
      remove(k.slots, index)
    end
  end
end

local function goneAtMs(s, a)
  if s.algorithm == SLIDING and a.part > 0 then
    return a.untilMs + s.windowMs
  end
  return a.untilMs
end

local function openKey(s, stored, seats)
  local k = decodeKey(stored)
  if k.idleAtMs <= s.nowMs or voids(s, k.fenceMs) or k.atMs > s.nowMs + 1 then
    k = newKey(s.nowMs)
    if s.algorithm == BUCKET and s.nowMs < s.spentAtMs + s.recoveryMs then
      k.owed.amount, k.atMs, k.paidAtMs = s.limit, s.spentAtMs, s.spentAtMs + s.recoveryMs
    end
  end
  local untilMs = pausedUntilMs(seats, s)
  if untilMs > max(k.recallUntilMs, s.nowMs) then
    k.firstRecall, k.recallUntilMs = 0, untilMs
  end
  if k.recallUntilMs <= s.nowMs then
    k.firstRecall, k.recallUntilMs, k.withheld = 0, 0, partOf(s, seats.setAside)
  end
  local i = 1
  while i <= #k.accounts do
    local a = k.accounts[i]
    if goneAtMs(s, a) <= s.nowMs then
      advance(s, k, a.untilMs)
      remove(k.accounts, i)
      if s.algorithm == BUCKET and a.part > 0 then
        owe(s, k, a.part, 0, 0)
      end
    elseif #k.accounts > CROWDED_ACCOUNTS and a.part == 0 and a.seenMs + EMPTY_ACCOUNT_MS <= s.nowMs then
      remove(k.accounts, i)
    else
      i = i + 1
    end
  end
  advance(s, k, s.nowMs)
  return k
end

local DEBT = '<i8di8'

local function packDebts(k)
  if #k.slots == 0 then
    return k.owed.amount > 0 and pack(DEBT, k.owed.amount, k.owed.progress, 0) or ''
  end
  local debts = {}
  for i, slot in ipairs(k.slots) do
    debts[i] = pack(DEBT, slot.amount, 0, slot.endMs)
  end
  return concat(debts)
end

local function idleAtMs(s, k, seats)
  local atMs = max(k.recallUntilMs, s.nowMs + 1)
  if #k.slots > 0 then
    atMs = max(atMs, k.slots[#k.slots].endMs)
  elseif k.owed.amount > 0 then
    local pool, paidAtMs = poolOf(s, k) - partOf(s, seats.setAside) + k.withheld, k.paidAtMs
    if k.owed.amount < pool then
      paidAtMs = min(paidAtMs, s.nowMs + floor(s.recoveryMs * k.owed.amount / pool) + 2)
    end
    atMs = max(atMs, paidAtMs)
  end
  for _, a in ipairs(k.accounts) do
    atMs = max(atMs, a.untilMs)
    if a.part > 0 then
      atMs = max(atMs, a.untilMs + s.recoveryMs)
    end
  end
  return atMs
end

