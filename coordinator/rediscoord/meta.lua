-- The twin of internal/protocol/ledger/meta.go, kept in fields of the header.

-- A partition's feature level is its header's format.
local SEATS_LEVEL = 2
local MAX_CLOCK_JUMP_MS = 60000
local MAX_KNOWN_EPOCHS = 512
local MAX_REGIONS = 256
local FENCE_MARGIN_MS = 500
local NO_EPOCH = '\0\0\0\0\0\0\0\0'
local REGION_FIELD = 'region:'

-- The values of coordinator.FenceAction.
local LIFT_FENCE, DECLARE_LOSS, RESET_CLOCK = 2, 3, 4

local meta = {orders = {}, contacts = {}}
do
  local clockMs, epoch, lostAtMs, unconfirmed, orders, stocksDueMs =
    unpack(call('HMGET', HEADER, 'clock', 'epoch', 'lostAt', 'unconfirmed', 'orders', 'stocksDue'))
  meta.clockMs, meta.epoch, meta.lostAtMs = tonumber(clockMs) or 0, epoch or NO_EPOCH, tonumber(lostAtMs) or 0
  meta.unconfirmed, meta.stocksDueMs = unconfirmed == '1', tonumber(stocksDueMs)
  local position = 1
  while orders and position <= #orders do
    local policy, atMs
    policy, atMs, position = unpackFrom('<I2c0i8', orders, position)
    meta.orders[policy] = atMs
  end
end

local function packOrders()
  local packed = {}
  for policy, atMs in pairs(meta.orders) do
    packed[#packed + 1] = pack('<I2c0i8', #policy, policy, atMs)
  end
  return table.concat(packed), #packed
end

-- The known epochs are read only when a caller shows an old one.
local function knownEpochs()
  meta.known = meta.known or call('HGET', HEADER, 'known') or ''
  return meta.known
end

local function isKnown(epoch)
  local known, position = knownEpochs(), 0
  repeat
    position = string.find(known, epoch, position + 1, true)
  until not position or position % 8 == 1
  return position ~= nil
end

local function remember(epoch)
  meta.known, meta.knownChanged = sub(knownEpochs() .. epoch, -8 * MAX_KNOWN_EPOCHS), true
end

local function lose(seed)
  local fresh = drawID(seed)
  if meta.epoch ~= NO_EPOCH and meta.epoch ~= fresh then
    remember(meta.epoch)
  end
  meta.epoch, meta.lostAtMs, meta.unconfirmed = fresh, meta.clockMs, waitsForMajority
  for policy, atMs in pairs(meta.orders) do
    if atMs == 0 then
      meta.orders[policy] = nil
    end
  end
end

-- observe takes the packed epochs that the caller has seen of this partition. A
-- passive call, which only reads the status, advances the stored clock only when a
-- fence needs the time.
local function observe(seen, seed, passive)
  local lost, confirmed = server.changed, false
  server.changed, meta.observed = false, true
  for position = 1, #seen, 8 do
    local epoch = sub(seen, position, position + 7)
    if epoch == meta.epoch then
      confirmed = true
    elseif not isKnown(epoch) then
      remember(epoch)
      lost = true
    end
  end
  if lost or meta.unconfirmed or not passive then
    meta.clockMs = max(meta.clockMs, server.nowMs)
  end
  if lost then
    lose(seed)
  elseif meta.epoch == NO_EPOCH then
    meta.epoch = drawID(seed)
  elseif meta.unconfirmed then
    -- The old primary may have gone on granting until this epoch's first confirmed write.
    -- So the time of the loss keeps moving to the present until a caller sends this epoch
    -- back, which proves that such a write was confirmed.
    meta.lostAtMs, meta.unconfirmed = meta.clockMs, not confirmed
  end
end

local function applyOrder(action, policy, seen, seed)
  if action == RESET_CLOCK then
    meta.clockMs, meta.lostAtMs = server.nowMs, 0
  end
  observe(seen, seed)
  if action == DECLARE_LOSS then
    lose(seed)
  elseif action == LIFT_FENCE and policy == '' then
    meta.orders, meta.lostAtMs, meta.unconfirmed = {}, 0, false
  elseif action == LIFT_FENCE then
    meta.orders[policy] = 0
  elseif policy == '' then
    meta.orders = {[''] = meta.clockMs}
  else
    meta.orders[policy] = meta.clockMs
  end
end

-- The twin of coordinator.Status.FencedBeforeMs.
local function fencedBeforeMs(policy, r)
  local atMs = meta.orders[policy]
  if atMs == 0 then
    return 0
  end
  atMs = atMs or meta.orders[''] or 0
  if r.resumeOnLoss == 0 and meta.lostAtMs > atMs then
    atMs = meta.lostAtMs
  end
  return atMs == 0 and 0 or atMs + max(r.horizonMs, r.pastHorizonMs) + FENCE_MARGIN_MS
end

-- contact notes a call from the region and returns its number, or 0.
local function contact(region)
  local found = meta.contacts[region]
  if not found and region ~= '' then
    local stored = call('HGET', HEADER, REGION_FIELD .. region)
    if stored then
      found = {number = (unpackFrom('<i8', stored))}
    else
      meta.regions = meta.regions or tonumber(call('HGET', HEADER, 'regions')) or 0
      if meta.regions < MAX_REGIONS then
        meta.regions = meta.regions + 1
        found = {number = meta.regions}
      end
    end
    meta.contacts[region] = found
  end
  if not found then
    return 0
  end
  found.seenMs = meta.clockMs
  return found.number
end

local function commitMeta()
  local fields = {
    'clock', decimal(meta.clockMs), 'epoch', meta.epoch, 'lostAt', decimal(meta.lostAtMs),
    'unconfirmed', meta.unconfirmed and '1' or '0', 'orders', (packOrders()),
  }
  local function add(field, value)
    fields[#fields + 1] = field
    fields[#fields + 1] = value
  end
  if meta.knownChanged then
    add('known', meta.known)
  end
  if meta.regions then
    add('regions', meta.regions)
  end
  for region, found in pairs(meta.contacts) do
    add(REGION_FIELD .. region, pack('<i8i8', found.number, found.seenMs))
  end
  local stocksDueMs = sweepStocks(meta.clockMs, meta.stocksDueMs)
  if stocksDueMs then
    add('stocksDue', decimal(stocksDueMs))
  end
  commit(meta.clockMs, unpack(fields))
  if stocksDueMs then
    stocks.schedule()
  end
end

