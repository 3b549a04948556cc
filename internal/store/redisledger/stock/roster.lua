-- The twin of internal/protocol/stockledger/roster.go.

local MAX_STOCK_SITTERS = 1024
local RECALL_SLACK_MS, RENEW_EVERY_MS, SILENT_AFTER_MS = 10000, 500, 1500
local NO_SEAT = '\0\0\0\0\0\0\0\0'

local function voids(s, fenceMs)
  return fenceMs < s.spentAtMs - s.longestLeaseMs - FENCE_MARGIN_MS or fenceMs > s.nowMs
end

local function listedUntilMs(r, position)
  return (unpackFrom('<i8', r.listed, position + 8))
end

local function catchUp(r, s)
  if r.idleAtMs <= s.nowMs or voids(s, r.fenceMs) then
    clearRoster(r)
    r.idleAtMs, r.fenceMs, r.setAside, r.pausedAtMs = s.nowMs + 1, s.lastFenceMs, s.setAside, s.spentAtMs
  end
  if r.fenceMs ~= s.lastFenceMs then
    r.fenceMs, r.changed = s.lastFenceMs, true
  end
  for i = #r.sitters, 1, -1 do
    if r.sitters[i].goneAtMs <= s.nowMs then
      remove(r.sitters, i)
    end
  end
  local first = 1
  while first <= #r.listed and listedUntilMs(r, first) <= s.nowMs do
    first = first + PAIR_BYTES
  end
  if first > 1 then
    r.listed = sub(r.listed, first)
  end
  if r.setAside ~= s.setAside and #r.sitters == 0 then
    r.setAside, r.pausedAtMs, r.changed = s.setAside, s.nowMs, true
  end
end

local function outlast(r, atMs)
  if r.idleAtMs < atMs then
    r.idleAtMs, r.changed = atMs + RECALL_SLACK_MS, true
  end
end

local function pausedUntilMs(r, s)
  if r.pausedAtMs == 0 or r.setAside == 0 then
    return 0
  end
  return r.pausedAtMs + s.settlingMs
end

local function partOf(s, share)
  return mulDiv(s.limit, share, WHOLE_LIMIT)
end

local function recallKey(r, s, k)
  if k.recallUntilMs >= s.nowMs + s.settlingMs then
    return
  end
  local untilMs = s.nowMs + s.settlingMs + max(divide(s.recoveryMs, 4), RECALL_SLACK_MS)
  if #r.listed == MAX_RECALLS * PAIR_BYTES then
    r.dropped, r.droppedUntilMs = r.length - MAX_RECALLS + 1, max(r.droppedUntilMs, listedUntilMs(r, 1))
    r.listed = sub(r.listed, 1 + PAIR_BYTES)
  end
  r.listed, r.length, r.changed = r.listed .. pack(LISTING, s.hash, untilMs), r.length + 1, true
  if k.recallUntilMs < s.nowMs + s.longestLeaseMs + 1 then
    k.firstRecall = r.length
  end
  k.recallUntilMs = untilMs
end

local function sharesOf(r, matches)
  local total, counted = 0, {}
  for _, t in ipairs(r.sitters) do
    if t.share > 0 and matches(t) and not counted[t.seat] then
      total, counted[t.seat] = total + t.share, true
    end
  end
  return total
end

local function withheldFrom(r, s, k)
  if k.recallUntilMs <= s.nowMs then
    local withheld = partOf(s, r.setAside)
    return withheld, withheld
  end
  local behind = sharesOf(r, function(t) return t.settled < k.firstRecall end)
  local silent = sharesOf(r, function(t)
    return t.settled < k.firstRecall and t.untilMs - s.horizonMs + SILENT_AFTER_MS <= s.nowMs
  end)
  local withheld = partOf(s, behind)
  return withheld, withheld - partOf(s, silent)
end

local function shareOfSeat(r, seat, asked)
  local share = sharesOf(r, function(t) return t.seat == seat end)
  if share > 0 then
    return share
  end
  return sharesOf(r, function() return true end) + asked > r.setAside and 0 or asked
end

local function renew(r, s, t)
  if t.share == 0 then
    t.share, t.settled = shareOfSeat(r, t.seat, s.share), r.length
  end
  if t.untilMs + RENEW_EVERY_MS <= s.nowMs + s.horizonMs or t.untilMs <= s.nowMs then
    t.untilMs = s.nowMs + s.horizonMs
  end
  t.goneAtMs = max(t.goneAtMs, t.untilMs)
  if t.share > 0 then
    t.goneAtMs = max(t.goneAtMs, t.untilMs + s.recoveryMs)
  end
end

local function brief(r, s, t, reply)
  local counted = {}
  for _, other in ipairs(r.sitters) do
    if other.untilMs > s.nowMs and not counted[other.seat] then
      reply.seats, counted[other.seat] = reply.seats + 1, true
    end
  end
  reply.share = t.share
  if t.share == 0 then
    return
  end
  local untilMs = pausedUntilMs(r, s)
  if s.read < r.dropped then
    untilMs = max(untilMs, r.droppedUntilMs)
  end
  reply.pauseMs, reply.length = max(untilMs - s.nowMs, 0), r.length
  local unread, recalls = min(r.length - s.read, #r.listed / PAIR_BYTES), {}
  for position = 1 + #r.listed - unread * PAIR_BYTES, #r.listed, PAIR_BYTES do
    local hash, endMs = unpackFrom(LISTING, r.listed, position)
    if endMs > s.nowMs then
      insert(recalls, pack(LISTING, hash, endMs - s.nowMs))
    end
  end
  reply.recalls = concat(recalls)
end

local function takeSeat(r, s, reply)
  local t = r.sitters[findHolder(r.sitters, s.holder)]
  if not t then
    if s.seated == 1 or s.close == 1 or #r.sitters >= MAX_STOCK_SITTERS then
      reply.outcome = RETIRED
      return
    elseif s.share == 0 or r.setAside == 0 then
      return
    end
    t = {holder = s.holder, seat = s.seat, share = 0, settled = 0, untilMs = 0, goneAtMs = 0}
    insert(r.sitters, t)
  end
  local seat, share, settled, untilMs, goneAtMs = t.seat, t.share, t.settled, t.untilMs, t.goneAtMs
  if t.seat == NO_SEAT or s.read > r.length and s.close == 0 then
    reply.outcome = RETIRED
  elseif s.close == 1 then
    t.seat, t.share, t.settled, t.untilMs, t.goneAtMs = NO_SEAT, 0, 0, 0, s.nowMs + BASE_HORIZON_MS
  else
    t.settled = max(t.settled, s.settled)
    if s.share > 0 and s.setAside > 0 then
      renew(r, s, t)
      reply.leaseMs = t.untilMs - s.nowMs
    end
    brief(r, s, t, reply)
  end
  if t.seat ~= seat or t.share ~= share or t.settled ~= settled or t.untilMs ~= untilMs or t.goneAtMs ~= goneAtMs then
    r.changed = true
    outlast(r, t.goneAtMs)
  end
end

