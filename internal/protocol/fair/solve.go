package fair

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
)

// A nested plan is made again once the member has spent the limit over this.
const nestedPlansPerLimit = 256

// division is a branch's part in the last plan.
type division struct {
	// active is the weight of the children that have a claim in this window.
	active float64
	// used is over all members, and room what the hard caps at and above the branch still allow.
	used, room float64

	// children are the ramps that divide the share, and asks is the branch's among its siblings.
	children []ramp
	asks     ramp
	// share is the most that the branch may have. Its children reach level, and leave idle.
	share, level, idle float64
	// evenLevel is the level if all that are active wanted more, and none had overspent.
	evenLevel float64
}

// bound lowers an amount to the hard cap, but not below what is already used.
func (c HardCap) bound(amount, used float64) float64 {
	if c.Set {
		return min(amount, max(float64(c.Limit), used))
	}
	return amount
}

// sumUp completes the branches' active weight and use, once every tenant's are in,
// and works out how far the hard caps let each tenant go.
func (b *table) sumUp(likely []ramp) {
	for _, br := range slices.Backward(b.branches) {
		if br.parent.used += br.used; br.active > 0 {
			br.parent.active += float64(br.weight)
		}
	}
	b.root.room = coordinator.MaxLimit
	for _, br := range b.branches {
		br.room = br.hardCap.bound(br.used+br.parent.room, br.used) - br.used
	}
	for i, t := range b.tenants {
		used := likely[i].low
		t.ceiling = int64(t.hardCap.bound(used+t.under.room, used))
	}
}

// solve divides a budget by max-min at each level of the tree, given a ramp for each
// tenant. A branch asks for the sum of what its children do, up to its hard cap.
// [tenant.shareOf] reads the result.
func (m *Member) solve(ramps []ramp, budget float64) {
	root, branches := m.table.root, m.table.branches
	root.children = root.children[:0]
	for _, b := range branches {
		b.children = b.children[:0]
	}
	for i, t := range m.table.tenants {
		t.under.children = append(t.under.children, t.bounded(ramps[i]))
	}
	for _, b := range slices.Backward(branches) {
		sum := ramp{slope: float64(b.weight)}
		for _, child := range b.children {
			sum.low, sum.high = sum.low+child.low, sum.high+child.high
		}
		b.asks = b.bounded(sum)
		b.parent.children = append(b.parent.children, b.asks)
	}

	root.share = budget
	root.level, root.idle = m.shares.filler.fill(root.children, budget)
	root.evenLevel = float64(m.limit) / max(root.active, 1)
	for _, b := range branches {
		b.share = b.parent.portion(&b.node, b.asks)
		b.level, b.idle = m.shares.filler.fill(b.children, b.share)
		b.evenLevel = b.hardCap.bound(b.asks.slope*b.parent.nextLevel(), 0) / max(b.active, 1)
	}
}

func (n *node) bounded(v ramp) ramp {
	v.high = n.hardCap.bound(v.high, v.low)
	return v
}

// portion is what a child may have: its part at the level, or all the idle credit.
func (b *branch) portion(child *node, v ramp) float64 {
	least := v.low
	if b.idle > 0 {
		least = v.high + b.idle
	}
	return min(child.hardCap.bound(max(v.slope*b.level, least), v.low), b.share)
}

// nextLevel guesses at the level in the next window, of which overspending in this one says nothing.
func (b *branch) nextLevel() float64 { return max(b.level, b.evenLevel) }

// shareOf is the tenant's share in the last solution, which had this ramp for it.
func (t *tenant) shareOf(v ramp) float64 { return t.under.portion(&t.node, t.bounded(v)) }

// arrival is where a tenant that is not in the plan meets it.
type arrival struct {
	// host is the nearest branch that has a share, and weight that of its new child.
	host   *branch
	weight float64
}

// arrive also sets the tenant's ceiling.
func (t *tenant) arrive() arrival {
	a, ceiling := arrival{t.under, t.slope}, t.hardCap.bound(coordinator.MaxLimit, 0)
	for a.nested() && a.host.active == 0 {
		a, ceiling = arrival{a.host.parent, float64(a.host.weight)}, a.host.hardCap.bound(ceiling, 0)
	}
	t.ceiling = int64(ceiling)
	return a
}

// nested reports whether the newcomer takes only from the share of an organisation.
func (a arrival) nested() bool { return a.host.parent != nil }

// share is a nested newcomer's until the next plan.
func (a arrival) share() float64 {
	b := a.host
	return max(min(max(b.share*a.weight/(b.active+a.weight), b.idle), b.share-b.used), 0)
}

// activate counts a newcomer in the branches up to its host, so that later ones divide the same share.
func (t *tenant) activate(a arrival, share float64) {
	weight := t.slope
	for b := t.under; b != a.host; b = b.parent {
		b.active, b.share, b.idle = weight, share, 0
		weight = float64(b.weight)
	}
	a.host.active += weight
}

// outspendsPlan reports whether a nested plan should be made again before a call. Caps
// overlap, as each tenant may surge into what the others are not expected to use, so
// many teams that surged at once would otherwise pass their organisation's share.
func (m *Member) outspendsPlan(t *tenant, ask check.Ask) bool {
	if len(m.table.branches) == 0 {
		return false
	}
	room := max(t.headroom(), m.shares.spareFor(t))
	if room == 0 || ask.Cost > room && !ask.Partial {
		return false // A denial must stay cheap.
	}
	m.recallCredit()
	a := m.credit.present
	spent := a.Spent + a.waiting - m.shares.spentAtPlan
	return (spent > 0 || m.shares.stale) && spent+min(ask.Cost, room) > m.limit/nestedPlansPerLimit
}

// planAgain plans between exchanges. It leaves the halfway marks where they are: if each plan
// moved them on, no call would reach one and make the member report early.
func (m *Member) planAgain(env Env, t *tenant) {
	if t.windows == 0 && m.spent() > 2*m.credit.present.spentAtExchange && m.gossip.failures == 0 {
		// The others know a new tenant only by its first calls, and may be giving out the same share.
		m.gossip.hurry(env)
	}
	m.shares.keepsMarks = true
	m.plan(env)
	m.shares.keepsMarks = false
}
