package fair

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// maxLoans bounds a till's tenants. Later ones are admitted by the member itself.
const maxLoans = 1 << 16

// Guard is the driver's lock on one [Till].
type Guard interface {
	Lock()
	Unlock()
}

// Till admits calls without its member, so that each core can have its own. The member
// lends it some credit, which any tenant may use, and a little of each tenant's cap.
// The driver holds the guard around [Till.Admit], and never while it calls the member.
type Till struct {
	// credit is what is left to spend, in this slice of the window and on at most this many calls.
	credit, callsLeft int64
	window            coordinator.Window
	slicesPerMs       float64
	slice             int
	// A loan from another generation is void.
	generation uint32
	lastCall   clock.Mono

	byName map[string]int32
	loans  []loan
	// used lists the loans with calls that the member has yet to count.
	used []int32

	guard Guard
	// bit stands for the till in a set. creditLent and callsLent are credit and callsLeft
	// as the member last saw them. Only the member touches these three.
	bit                   uint16
	creditLent, callsLent int64
}

// loan is a part of one tenant's cap, and the calls that were admitted from it.
type loan struct {
	left int64
	// limit and remaining are for the next verdict.
	limit, remaining int64
	costs            costs
	lastAt           float64
	generation       uint32
	listed, capped   bool

	lent   int64
	tenant *tenant
}

// Admit is [Member.Admit] for a call that fits what the till was lent. A tenant with hard caps
// is admitted only if those have paid, in the window that ends at capsEndMs.
func (till *Till) Admit(env Env, name string, cost, capsEndMs int64) (limit, remaining, resetAtMs int64, admitted bool) {
	if cost <= 0 || cost > till.credit || till.callsLeft <= 0 {
		return 0, 0, 0, false
	}
	index, found := till.byName[name]
	if !found {
		return 0, 0, 0, false
	}
	l, span := &till.loans[index], env.span()
	position := float64(span.LatestMs-till.window.StartMs) * till.slicesPerMs
	if cost > l.left || l.generation != till.generation || int(position) != till.slice || l.capped && capsEndMs != till.window.EndMs ||
		span.EarliestMs < till.window.StartMs || span.LatestMs >= till.window.EndMs {
		return 0, 0, 0, false
	}
	till.credit, till.callsLeft, till.lastCall = till.credit-cost, till.callsLeft-1, env.Now
	l.left, l.remaining, l.lastAt = l.left-cost, l.remaining-cost, position
	l.costs.add(costOf(cost))
	if !l.listed {
		l.listed, till.used = true, append(till.used, index)
	}
	return l.limit, l.remaining, till.window.EndMs, true
}

// Capped reports whether the tenant is known to have hard caps, so that its member too would want them paid.
func (till *Till) Capped(name string) bool {
	index, found := till.byName[name]
	return found && till.loans[index].capped
}

// loanOf returns a tenant's loan, which it may add, or nil if the till is full.
func (till *Till) loanOf(t *tenant) *loan {
	index, found := till.byName[t.name]
	if !found {
		if len(till.loans) == maxLoans {
			return nil
		}
		if till.byName == nil {
			till.byName = map[string]int32{}
		}
		index = int32(len(till.loans))
		till.byName[t.name], till.loans = index, append(till.loans, loan{tenant: t})
		till.used = slices.Grow(till.used, len(till.loans)-len(till.used))
	}
	return &till.loans[index]
}

// count moves the loan's calls to its tenant.
func (l *loan) count() {
	if l.costs.calls == 0 {
		return
	}
	t, spent := l.tenant, l.lent-l.left
	t.recordAll(l.costs, max(l.lastAt, t.lastAt))
	t.used, t.unrecorded, t.lent = t.used+spent, t.unrecorded+spent, t.lent-spent
	l.costs, l.lent = costs{}, l.left
}

// end counts the loan's calls and gives the rest of it back.
func (l *loan) end(till *Till) {
	l.count()
	l.tenant.lent, l.tenant.tills = l.tenant.lent-l.lent, l.tenant.tills&^till.bit
	l.lent, l.left = 0, 0
}

func (till *Till) endLoans() {
	for i := range till.loans {
		till.loans[i].end(till)
	}
	clear(till.byName)
	clear(till.loans)
	till.loans, till.used = till.loans[:0], till.used[:0]
}
