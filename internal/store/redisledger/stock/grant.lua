-- The twin of internal/protocol/stockledger/grant.go.

local CLAIM_LASTS_MS, SLACK_PARTS = 1000, 8

local function rivalsOf(k, nowMs)
  local sum = {count = 0, parts = 0, claimants = 0, claims = 0, unmet = 0, demand = 0, spare = 0}
  for _, a in ipairs(k.accounts) do
    sum.parts = min(sum.parts + a.part, MAX_LIMIT)
    local live = nowMs - a.seenMs < CLAIM_LASTS_MS
    if a.part > 0 or live and a.claim > 0 then
      sum.count = sum.count + 1
    end
    if live then
      sum.spare = min(sum.spare + a.spare, MAX_LIMIT)
    end
    if live and a.claim > 0 then
      sum.claims = min(sum.claims + a.claim, MAX_LIMIT)
      sum.claimants = sum.claimants + 1
      sum.unmet = min(sum.unmet + a.unmet, MAX_LIMIT)
      sum.demand = min(sum.demand + a.demand, MAX_LIMIT)
    end
  end
  return sum
end

local function askedFor(s)
  local total = 0
  for _, run in ipairs(s.calls) do
    total = min(total + min(run.count, divide(s.limit, run.cost)) * run.cost, s.limit)
  end
  return total
end

local function largestPart(s, part, shared, others)
  local most = s.want
  if s.want + others.claims > shared then
    local share = math.ceil(shared * s.demand / max(s.demand + others.demand, 1))
    most = max(shared - others.claims, share)
    if part > most and part <= share + divide(share, SLACK_PARTS) then
      most = part
    end
    most = min(most, s.want, shared - others.claimants)
  end
  return max(min(most, shared - others.parts), 0)
end

local function grantPart(s, k, a, others, asked)
  local shared = s.limit - k.withheld
  local free = max(shared - others.parts - a.part - k.owed.amount, 0)
  local served = 0
  for _, run in ipairs(s.calls) do
    served = served + min(run.count, divide(free - served, run.cost)) * run.cost
  end
  if s.algorithm == CONCURRENCY then
    a.granted = served
  elseif served > 0 then
    a.charged = served
    owe(s, k, served, 0, math.huge)
  end
  free, a.unmet = free - served, max(asked - served, 0)
  a.claim = min(max(s.want, a.part + a.granted + a.unmet), s.limit)
  a.most = min(largestPart(s, a.part, shared, others), a.part + a.granted + free - min(others.unmet, a.spare + free))
  local extra = max(min(a.most - a.part - a.granted, free), 0)
  a.granted = a.granted + extra
  a.part, a.spare = a.part + a.granted, a.spare + extra
  if extra > 0 then
    k.paidAtMs = max(k.paidAtMs, s.nowMs + s.recoveryMs)
  end
end

