-- The other side of redisledger.AppendStocks and Reader.StockReply. Flags are 0 or 1.

local function readDebts(message, position, count)
  local debts = {}
  for i = 1, count do
    local amount, progress, backAtMs
    amount, progress, backAtMs, position = unpackFrom(DEBT, message, position)
    debts[i] = {amount = amount, progress = progress, backAtMs = backAtMs}
  end
  return debts, position
end

local function readStockRequest(message, position, s)
  local calls, debts, refunds
  s.keyNumber, s.policy, s.key, s.hash, s.holder, s.seat, s.windowMs, s.refillUs, position =
    unpackFrom('<I2I2c0I2c0c8c8c8i8i8', message, position)
  s.step, s.hold, s.spare, s.want, s.demand, s.refundByMs, s.share, s.read, s.settled, position =
    unpackFrom('<i8i8i8i8i8i8i8i8i8', message, position)
  s.limit, s.horizonMs, s.pastHorizonMs, s.maxKeys, s.setAside, s.resumeOnLoss, s.seated, s.close, s.algorithm, calls, debts, refunds, position =
    unpackFrom('<i8i8i8i8i8BBBBBBB', message, position)
  s.calls = {}
  for i = 1, calls do
    local cost, count
    cost, count, position = unpackFrom('<i8i8', message, position)
    s.calls[i] = {cost = cost, count = count}
  end
  s.debts, position = readDebts(message, position, debts)
  s.refunds, position = readDebts(message, position, refunds)
  return position
end

local function newReply(outcome)
  return {
    outcome = outcome, leaseMs = 0, pauseMs = 0, kept = 0, granted = 0, most = 0, charged = 0, pool = 0,
    elsewhere = 0, awaited = 0, rivals = 0, share = 0, seats = 0, length = 0, debts = '', recalls = '',
  }
end

local function packStockReply(r)
  return pack('<Bi8i8i8i8i8i8i8i8i8i8i8i8i8I2', r.outcome, r.leaseMs, r.pauseMs, r.kept, r.granted, r.most, r.charged, r.pool,
    r.elsewhere, r.awaited, r.rivals, r.share, r.seats, r.length, #r.debts) .. r.debts .. pack('<I2', #r.recalls) .. r.recalls
end

