package fair

import (
	"math"

	"github.com/tranche/tranche/coordinator"
)

const (
	// A tenant puts off its doubtful credit only as far as its later calls can make up for
	// it. patience is the part of them that it counts on; an erratic one takes its low estimate.
	patience = 0.5
	// A tenant whose demand is forecast at this many times its ideal share may yet turn out light.
	nearlyLight = 1.5
	// caution is the part of its doubtful credit that a heavy tenant leaves until the doubt is gone.
	caution = 0.2
	// A member with erratic tenants leaves this many typical calls of what it expects to use
	// in the ledger, so that the last of a window is not stranded at the wrong member.
	unheldCalls = 3
)

// A member takes from the others' parts of a share only while its lookahead is at most this
// part of the time left in the window. Later they would hear of it too late.
const widenUntil = 1.0 / 20

// forecastAllocator keeps for each tenant what it is expected to use, and lends the rest.
type forecastAllocator struct {
	*Member
	// unclaimed is this member's part of the credit that no forecast claims.
	unclaimed float64
	// erratic is true of some tenant here.
	erratic bool
}

func (*forecastAllocator) countsForecasts() bool                       { return true }
func (*forecastAllocator) followLedger()                               {}
func (*forecastAllocator) refresh(*tenant)                             {}
func (*forecastAllocator) awaitsReservations(Env, *tenant, int64) bool { return false }
func (*forecastAllocator) largestBatch(*account) int64                 { return coordinator.MaxLimit }
func (*forecastAllocator) ledgerWeight() int64                         { return 0 }

func (m *forecastAllocator) room(want expectedUse) float64 {
	room := want.rest + m.unclaimed + float64(m.shares.spare)
	if m.erratic {
		room -= unheldCalls * want.variance / max(want.soon, 1)
	}
	return room
}

// keepSurplus opens the credit to any tenant here.
func (m *forecastAllocator) keepSurplus(amount int64) {
	m.shares.spare, m.shares.open = max(m.shares.spare, amount), true
}

func (m *forecastAllocator) capNewcomer(t *tenant) {
	t.usedElsewhere = 0
	for i := range t.remote {
		t.usedElsewhere += int64(m.stake(&t.remote[i]).used)
	}
	if a := t.arrive(); a.nested() {
		t.share = a.share()
	} else {
		t.share = float64(m.limit) * a.weight / (m.shares.weight + a.weight)
	}
	t.share = min(t.share, float64(t.ceiling))
	t.part, t.elsewhere = max(t.share-float64(t.usedElsewhere), 0), t.usedElsewhere
	t.cap = whole(t.part)
}

func (m *forecastAllocator) join(t *tenant) {
	t.activate(t.arrive(), t.share)
	m.shares.weight = m.table.root.active
}

func (m *forecastAllocator) fit(t *tenant, cost int64) (borrowed int64, fits bool) {
	// A call may be larger than this member's part of a share that covers it.
	if t.over(cost) == 0 || float64(t.used)+0.5 <= t.part && t.used+t.usedElsewhere+cost <= whole(t.share) {
		return 0, true
	}
	return cost, cost <= m.shares.spareFor(t)
}

// sharesBy appends each tenant's share of a budget, given a ramp for each.
func (m *forecastAllocator) sharesBy(ramps []ramp, budget float64, shares []float64) []float64 {
	m.solve(ramps, budget)
	for i, t := range m.table.tenants {
		shares = append(shares, t.shareOf(ramps[i]))
	}
	return shares
}

// divide solves max-min for each of gather's ramps, and caps the local tenants.
func (m *forecastAllocator) divide(env Env) {
	budget := float64(max(m.limit-m.lost(env), 0))
	if m.shares.alone {
		budget = float64(m.credit.present.Spent + m.credit.present.Held)
	}
	m.shares.safe = m.sharesBy(m.shares.worst, budget, m.shares.safe[:0])
	m.shares.ideal = m.sharesBy(m.shares.demands, budget, m.shares.ideal[:0])
	m.solve(m.shares.likely, budget)
	m.unclaimed, m.erratic = m.table.root.idle/float64(1+len(m.gossip.peers)), false

	for i, t := range m.table.tenants {
		t.share = t.shareOf(m.shares.likely[i])
	}
	m.shares.spare = m.remainders()
	for i, t := range m.table.tenants {
		if t.local() {
			m.setCap(env, t, i)
		}
	}
}

// remainders is this member's part of the ends of shares that are too small for any call of
// their own tenants.
func (m *forecastAllocator) remainders() int64 {
	var everywhere, here, largestGrain float64
	for i, t := range m.table.tenants {
		likely, grain := m.shares.likely[i], t.smallestGrain()
		if room := t.share - likely.low; room > 0 && room < grain && likely.high > t.share {
			everywhere += room
			if t.local() {
				here += room / float64(1+len(t.remote))
				largestGrain = max(largestGrain, grain)
			}
		}
	}
	if m.shares.open && here == 0 {
		return whole(everywhere / float64(1+len(m.gossip.peers)))
	}
	return whole(max(here, min(everywhere, largestGrain)))
}

// setCap caps the table's i-th tenant. The credit between its likely share and its safe one
// is doubtful: others may yet need it. An admission cannot be undone, so the tenant gets that
// credit only when its remaining demand leaves it no time to wait.
func (m *forecastAllocator) setCap(env Env, t *tenant, i int) {
	safeShare := min(m.shares.safe[i], t.share)
	if t.erratic() {
		m.erratic = true
		t.share, safeShare = favorLight(t.share, safeShare, m.shares.ideal[i], m.shares.demands[i].high)
	}
	part := m.split(t, t.share, 0)
	safe := part
	if safeShare < t.share {
		safe = min(m.split(t, safeShare, 0), part)
	}
	t.part = max(safe, part-t.later(m.lookaheadPart(env)))
	if t.nextPart = part; t.under.idle == 0 && t.share > 0 {
		// What was overspent in this window says nothing of the next.
		t.nextPart *= t.hardCap.bound(t.slope*t.under.nextLevel(), 0) / t.share
	}
	t.paced = t.part < part
	t.cap, t.elsewhere = whole(t.part), max(whole(t.share)-whole(part), 0)
	m.widen(env, t, safeShare)
}

// favorLight adjusts the likely and safe shares of an erratic tenant. A light one gets its
// ideal share, a nearly light one does not wait for doubtful credit, and a heavy one leaves some.
func favorLight(share, safe, ideal, demand float64) (float64, float64) {
	if demand <= ideal {
		share = max(share, ideal)
	}
	if demand <= nearlyLight*ideal {
		return share, share
	}
	return share - caution*(share-safe), safe
}

// later is the demand after the lookahead that the tenant can count on.
func (t *tenant) later(lookaheadPart float64) float64 {
	o := &t.outlook
	soon := max(o.soon, o.rest*lookaheadPart)
	if t.erratic() {
		return max(o.low-soon, 0)
	}
	return patience * (o.rest - soon)
}

// smallestGrain is the least that the tenant asks for in a call, at any member.
func (t *tenant) smallestGrain() float64 {
	grain := int64(math.MaxInt64)
	if t.local() {
		grain = t.grain()
	}
	for i := range t.remote {
		grain = min(grain, t.remote[i].grain)
	}
	return float64(grain)
}

// widen lets a tenant use here the part of its safe share that other members will
// not use before they hear of it. A split follows forecasts, and in a long window one
// short burst elsewhere would otherwise claim the whole share.
func (m *forecastAllocator) widen(env Env, t *tenant, safeShare float64) {
	if t.widened = 0; m.lookaheadPart(env) > widenUntil {
		return
	}
	loose := min(safeShare-t.part, float64(t.elsewhere)) - float64(t.usedElsewhere)
	for i := range t.remote {
		if c := &t.remote[i]; m.gossip.boardMs-c.movedMs <= m.lookahead(env).Milliseconds() {
			// A member waits for an exchange before it doubles what it has spent.
			s := m.stake(c)
			loose -= min((s.reach-s.used)*m.lookaheadPart(env), s.used)
		}
	}
	if more := whole(loose); more > 0 {
		t.part, t.cap, t.elsewhere, t.widened = t.part+float64(more), t.cap+more, t.elsewhere-more, more
	}
}
