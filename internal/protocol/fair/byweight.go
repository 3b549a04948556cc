package fair

import (
	"math"

	"github.com/tranche/tranche/coordinator"
)

// The first lease of a window is at most the limit over this.
const firstBatchParts = 32

// weightAllocator serves `reserve: window`, and any member that cannot reach a
// board. The ledger guarantees each member a part of the limit by its weight,
// and the member divides that among the tenants that have called in the window.
type weightAllocator struct {
	*Member
	// level is a share per unit of weight.
	level float64
	// everyone is the weight of the tenants that have called at any member.
	everyone float64
	// ramps asks for everything, for each of them.
	ramps []ramp
}

func (*weightAllocator) countsForecasts() bool { return false }
func (*weightAllocator) keepSurplus(int64)     {}

// divide turns each tenant's share into a weight at the top of the tree, and decides
// how much of that counts here, so that a tenant in several places counts once.
func (m *weightAllocator) divide(env Env) {
	limit := float64(max(m.limit, 1))
	budget := max(limit-m.shares.withdrawn, 1)
	// Blocked tenants keep just the weight that covers what they used, so the others' caps add up to the rest.
	m.everyone = m.shares.weight * (limit / budget)
	m.ramps = m.ramps[:0]
	for i, t := range m.table.tenants {
		v := m.shares.likely[i]
		if t.under == m.table.root {
			v.low = 0 // The ledger answers for what is overspent here.
		}
		if v.high = v.low; t.active {
			v.high = max(v.low, budget)
		}
		m.ramps = append(m.ramps, v)
	}
	m.solve(m.ramps, budget)

	m.shares.weight = 0
	for i, t := range m.table.tenants {
		t.weightHere, t.elsewhere, t.widened, t.paced = 0, 0, 0, false
		if !t.local() || t.now.calls == 0 {
			m.shares.weight += float64(t.used) * m.everyone / limit
			continue
		}
		t.share = t.shareOf(m.ramps[i])
		if t.weightHere = t.share * m.everyone / limit; t.share > 0 && len(t.remote) > 0 {
			part := min(m.split(t, t.share, m.splitEvenly(env, t)), t.share)
			t.weightHere *= part / t.share
			t.elsewhere = whole(t.share) - whole(part)
		}
		m.shares.weight += t.weightHere
		t.nextPart = t.weightHere * float64(m.limit) / m.everyone
	}
	m.followLedger()
}

// splitEvenly is how much of a share its members divide equally. In a long window a short
// burst at one member forecasts the whole share, and would leave nothing for a call at another.
func (m *weightAllocator) splitEvenly(env Env, t *tenant) float64 {
	const unusedParts = 4
	if m.lookaheadPart(env) >= widenUntil {
		return 0
	}
	return math.Floor(max(t.share-float64(t.used+t.usedElsewhere), 0) / unusedParts)
}

// followLedger sets the level from the ledger's last word.
//
// The ledger rounds a guarantee G down, so the exact level is below (G+1) over
// the member's weight. Tenants' caps stay strictly below their part of G+1: each
// is then at least its flat guarantee, and together they are at most G.
func (m *weightAllocator) followLedger() {
	a, limit := m.credit.present, float64(m.limit+1)
	held, budget := a.Spent+a.Held, int64(0)
	switch confirmed := float64(a.confirmedWeight) / WeightScale; {
	case m.shares.weight == 0:
		m.level = limit / m.everyone
	case m.shares.alone:
		m.level, budget = float64(held+1)/m.shares.weight, held
	case a.confirmedWeight == 0:
		m.level = limit / m.everyone
	case a.confirmedWeight == m.ledgerWeight():
		budget = min(max(a.guarantee, held), a.guarantee+1, m.limit)
		m.level = float64(min(a.guarantee, m.limit)+1) / m.shares.weight
	default:
		others := max(limit*confirmed/float64(a.guarantee+1)-confirmed, 0)
		m.level = limit / (others + m.shares.weight)
	}
	// The board may already show tenants that the ledger had not heard of.
	m.level = min(m.level, limit/m.everyone)
	for _, t := range m.table.tenants {
		if t.local() {
			m.refresh(t)
			budget -= min(max(t.cap, t.used), budget)
		}
	}
	m.shares.spare = budget
}

func (m *weightAllocator) refresh(t *tenant) {
	t.part = 0
	if t.weightHere > 0 {
		t.part = t.weightHere * m.level
	}
	t.cap = min(below(t.part), m.limit)
}

func (m *weightAllocator) capNewcomer(t *tenant) {
	limit, a := float64(m.limit+1), t.arrive()
	level := m.level
	if a.nested() {
		t.part = a.share() * limit / max(limit-1, 1)
	} else {
		level = limit / (limit/m.level + a.weight)
		t.part = a.weight * level
	}
	// A cap is the whole number below part, hence the half.
	t.part = min(t.part, float64(t.ceiling)+0.5)
	t.weightHere, t.usedElsewhere = t.part/level, 0
	t.cap = min(below(t.part), m.limit)
}

func (m *weightAllocator) join(t *tenant) {
	a := t.arrive()
	if t.activate(a, float64(t.cap)); !a.nested() {
		m.level, m.shares.spare, m.everyone = t.part/t.weightHere, 0, m.everyone+a.weight
		m.shares.weight += t.weightHere
	}
	m.credit.present.Due = true
}

func (m *weightAllocator) fit(t *tenant, cost int64) (borrowed int64, fits bool) {
	over := t.over(cost)
	return over, over == 0 || over <= m.shares.spareFor(t)
}

// awaitsReservations holds back a tenant that would pass its last window's part in
// the first two round trips, when other members' reservations are not yet known.
func (m *weightAllocator) awaitsReservations(env Env, t *tenant, cost int64) bool {
	roundTrip := env.Link.RoundTrip
	return t.lastPart > 0 && float64(t.used+cost) > t.lastPart && m.gossip.failures == 0 && len(m.gossip.peers) > 0 &&
		4*roundTrip < m.policy.Period.Length() && env.span().LatestMs-m.window.StartMs < 2*roundTrip.Milliseconds()
}

func (m *weightAllocator) room(want expectedUse) float64 {
	if m.shares.weight == 0 {
		return want.soon
	}
	// One more than the guarantee picks up what the ledger's rounding left over.
	a := m.credit.present
	return float64(below(min(m.level*m.shares.weight, float64(m.limit+1))) + 1 - a.Spent - a.waiting)
}

// largestBatch starts small, as the ledger reserves nothing for a member until it calls.
func (m *weightAllocator) largestBatch(a *account) int64 {
	return max(a.Spent, m.limit/firstBatchParts+1)
}

func (m *weightAllocator) ledgerWeight() int64 {
	if m.shares.weight == 0 {
		return 0
	}
	return int64(min(max(math.Round(m.shares.weight*WeightScale), 1), coordinator.MaxWeight))
}

// below returns the largest whole number under an amount, or 0.
func below(amount float64) int64 {
	return max(int64(math.Ceil(amount-min(amount*1e-12, 0.01)))-1, 0)
}
