package fair

import (
	"slices"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

const (
	// A tenant leaves the table after this many whole windows without a call.
	idleWindows = 3
	// At most this many of the tenants that share another's entry have their own spend recorded.
	maxOverflowSpends = 1 << 16
)

// table holds every tenant that calls here or that another member reports.
type table struct {
	policy *Policy
	byName map[string]*tenant
	byID   map[TenantID]*tenant
	// tenants gives the entries a fixed order, so that a simulation repeats.
	tenants  []*tenant
	overflow *tenant
	tree
	// overflowSpends bounds a refund that comes with no receipt.
	overflowSpends map[TenantID]int64
	// calls counts checks, and lastCall is when the latest came.
	calls    int64
	lastCall clock.Mono
}

// tenant is one entry of the table. The fields that a check touches come first.
type tenant struct {
	// used includes the tenant's waiting calls.
	used, cap int64
	// unrecorded is the part of used that the recorder has yet to hear of.
	unrecorded int64
	// lent is the part of cap that is out in loans, and tills the set of those that have one.
	lent    int64
	tills   uint16
	blocked bool
	// capped is the answer of Policy.Capped.
	capped bool
	// Using more than halfway is news for the other members that serve the tenant.
	halfway int64
	// Asking for more than alarm puts the last plan out of date.
	alarm float64
	// elsewhere is the part of the tenant's share that other members give out,
	// and usedElsewhere what they have admitted.
	elsewhere, usedElsewhere int64
	// demand has no habits unless the tenant calls here.
	demand

	// part is cap before rounding, and share the most that all members together
	// expect to admit.
	part, share float64
	// nextPart guesses at part in the next window, and lastPart was the guess at this one.
	nextPart, lastPart float64
	// weightHere is this member's part of the weight, under the weighted rule.
	weightHere float64
	// eager: the tenant has just arrived or surged, and may want any amount.
	eager    bool
	surgedAt clock.Mono
	// deferredIn is the pass over the queue in which a call of the tenant last had
	// to wait for news. Later calls in that pass wait behind it.
	deferredIn uint64
	// widened is the part of cap that was taken from the other members' parts.
	widened int64
	// paced: cap is held below the tenant's share for now.
	paced   bool
	outlook outlook

	node
	// The tenant divides the share of the branch under, with the weight slope.
	under *branch
	slope float64
	// active: the tenant has a claim in this window, at some member.
	active bool
	// ceiling is the most that hard caps let it use, as of the last plan.
	ceiling int64

	// rebate is use to take back, that a member which is gone reported.
	rebate int64
	// rebated has come off used, and also off this member's reports by another's rebate.
	rebated int64

	idle   int
	posted posting
	remote []remoteClaim
}

func (t *tenant) local() bool { return t.habits != nil }

// headroom is what the tenant has left everywhere, or 0 if it has nothing left here.
func (t *tenant) headroom() int64 {
	if t.used >= t.cap {
		return 0
	}
	return t.cap - t.used + max(t.elsewhere-t.usedElsewhere, 0)
}

func newTable(policy *Policy) table {
	return table{policy: policy, tree: newTree(), byName: map[string]*tenant{}, byID: map[TenantID]*tenant{}, overflowSpends: map[TenantID]int64{}}
}

func (b *table) reweigh() {
	b.reweighBranches()
	for _, t := range b.tenants {
		if t.local() {
			b.weigh(t)
		}
	}
}

// reweighBranches reports whether a weight has changed.
func (b *table) reweighBranches() (changed bool) {
	for _, br := range b.branches {
		if weight := br.weight; br.name != "" {
			b.weighBranch(br)
			changed = changed || br.weight != weight
		}
	}
	return changed
}

func (b *table) weighBranch(br *branch) { br.blocked = b.readTerms(&br.node) }

func (b *table) weigh(t *tenant) {
	blocked := b.readTerms(&t.node)
	if blocked && !t.blocked {
		t.block()
	}
	t.blocked, t.capped = blocked, b.policy.Capped != nil && b.policy.Capped(t.name)
	b.seat(t)
}

// readTerms sets a node's weight and hard cap. Those above it must be up to date.
func (b *table) readTerms(n *node) (blocked bool) {
	var terms keyterms.Terms
	if n.hardCap = (HardCap{}); n.id != Overflow {
		var found bool
		if terms, found = b.policy.termsOf(n.name); !found && b.policy.Weight != nil {
			terms.Weight = b.policy.Weight(n.name)
		}
		if b.policy.Cap != nil {
			n.hardCap.Limit, n.hardCap.Set = b.policy.Cap(n.name)
		}
	}
	if n.weight = min(terms.Weight, MaxWeight); n.weight < 1 {
		n.weight = b.defaultWeight()
	}
	return terms.Blocked || n.parent.blocked
}

func (b *table) defaultWeight() int64 { return min(max(b.policy.DefaultWeight, 1), MaxWeight) }

// enter returns the entry for a name that is not in the table.
func (b *table) enter(name string, position float64) *tenant {
	var t *tenant
	switch name, own := b.entryName(name); {
	case own:
		if t = b.byName[name]; t != nil {
			return t
		}
		if t = b.entry(IDOf(name)); t.local() {
			return t // Two names with one id share an entry.
		}
		t.name = strings.Clone(name)
		b.byName[t.name] = t
		b.countPath(t.name, 1)
		b.attach(t, true)
	case b.overflow != nil:
		return b.overflow
	default:
		t = b.entry(Overflow)
		b.overflow = t
	}
	t.demand = demand{habits: &habits{firstAt: position}}
	t.alarm, t.idle, t.halfway = 0, 0, coordinator.MaxTotal
	b.weigh(t)
	return t
}

func (b *table) entry(id TenantID) *tenant {
	t := b.byID[id]
	if t == nil {
		t = &tenant{node: node{id: id, parent: b.root}, under: b.root, ceiling: coordinator.MaxLimit}
		b.byID[id] = t
		b.tenants = append(b.tenants, t)
	}
	return t
}

// noteSpend records a change in what a name has spent, if it shares an entry that is not its own.
func (b *table) noteSpend(t *tenant, name string, change int64) {
	if t != b.overflow && t.name == name {
		return
	}
	id := IDOf(name)
	if spent, known := b.overflowSpends[id]; known || len(b.overflowSpends) < maxOverflowSpends {
		b.overflowSpends[id] = max(spent+change, 0)
	}
}

// endWindows closes this many windows. Only here does a tenant leave the table, so
// leaving never brings a fresh share.
func (b *table) endWindows(count int64) {
	clear(b.overflowSpends)
	b.tenants = slices.DeleteFunc(b.tenants, func(t *tenant) bool {
		for range count {
			b.endWindow(t)
		}
		if t.local() || len(t.remote) > 0 {
			return false
		}
		delete(b.byID, t.id)
		return true
	})
	b.prune()
}

func (b *table) endWindow(t *tenant) {
	if !t.local() {
		return
	}
	if t.idle++; t.now.calls > 0 {
		t.idle = 0
	}
	t.endWindow()
	t.lastPart = t.nextPart
	t.used, t.rebate, t.rebated, t.eager, t.posted.amount = 0, 0, 0, false, t.posted.next
	if t.idle < idleWindows {
		return
	}
	if t == b.overflow {
		b.overflow = nil
	} else {
		delete(b.byName, t.name)
		b.countPath(t.name, -1)
	}
	*t = tenant{node: node{id: t.id, parent: t.parent, hardCap: t.hardCap}, under: t.parent, remote: t.remote}
}
