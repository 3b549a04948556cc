package envoy

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
)

// Past this many budgets in debt, a further one gets only its flag.
const maxDebts = 100_000

// debts are the hits that this agent took and their budgets could not pay. It shows them
// in the shared accounts, and pays them from refunds and from credit that comes free.
type debts struct {
	group    *federate.Group
	accounts *accounts
	log      *slog.Logger
	full     sampler
	// count is len(open), for calls that need not lock when it is 0.
	count atomic.Int64

	// mu guards the rest, and every debt.
	mu    sync.Mutex
	open  map[budget]*debt
	rules map[string]*keyRule
	// stop ends the collector, and is nil while there is none.
	stop      context.CancelFunc
	collector sync.WaitGroup
	closed    bool
}

// debt is one budget's, in one window.
type debt struct {
	account
	overPolicy string
	stock      stockTerms
	// resetAtMs is 0 for a stock.
	resetAtMs int64
	// limitedKey is the budget's key as its limiter takes it, and limit was that key's.
	limitedKey string
	limit      int64
	// fair says that limit is the whole policy's, since a tenant's cap moves all the time.
	fair bool
	// limitInKey says that the next request may give any other limit.
	limitInKey bool

	unpaid int64
	// doubtful is the part of unpaid that may have been an ordinary denied request. A raised limit cancels it.
	doubtful int64
	// shown is how much of unpaid the account has, and showing is set while that changes.
	shown   int64
	showing bool
	// shownUntilMs is when the account forgets what was shown, or 0.
	shownUntilMs int64
	// stamp is the last change to keys that the era is known to reflect.
	stamp uint64
	// cutOff says that an outage has left this agent nothing to charge the budget's hits to, and has not ended.
	cutOff bool

	opened, due time.Time
	// lapses is when a stock's debt ends, paid or not.
	lapses time.Time
	// collected is when credit last paid some of it.
	collected time.Time
}

// add records hits that a charge did not pay. It returns nil if there is no room.
func (d *debts) add(c *charge, unpaid int64) *debt {
	d.mu.Lock()
	defer d.mu.Unlock()
	b, window := c.budget(), c.stock.windowOf(c.decision)
	one := d.current(b)
	switch {
	case d.closed, one != nil && one.resetAtMs > window:
		return nil
	case one == nil && len(d.open) >= maxDebts:
		if d.full.due() {
			d.log.Warn("some Envoy hits that did not fit go uncounted: this agent is at its limit of 100,000 budgets in debt")
		}
		return nil
	case one == nil || one.resetAtMs < window:
		one = &debt{account: c.account(), overPolicy: c.overPolicy, stock: c.stock, resetAtMs: window}
		d.open[b] = one
		d.count.Store(int64(len(d.open)))
	}
	switch one.fair = c.kind == policy.KindFair; c.kind {
	case policy.KindPerKey:
		one.followLimit(c.decision.Limit)
	case policy.KindFair:
		one.followLimit(c.wholeLimit)
	case policy.KindLimitInKey:
		// Another request may give the lower limit again.
		one.limit, one.limitInKey = c.decision.Limit, true
	}
	one.limitedKey, one.opened, one.due = c.key, time.Now(), time.Time{}
	one.unpaid = min(one.unpaid+unpaid, policy.MaxLimit)
	if c.item.timing != late {
		one.doubtful = min(one.doubtful+unpaid, one.unpaid)
	}
	if c.stock.exists() {
		one.lapses = time.Now().Add(c.stock.span())
	} else {
		one.cutOff = one.cutOff || c.decision.Reason == federate.ReasonUnavailable || c.emptiedRegionalLimit()
	}
	d.startCollector()
	return one
}

func (one *debt) lapsed() bool { return one.stock.exists() && !time.Now().Before(one.lapses) }

func (one *debt) followLimit(limit int64) {
	if limit > one.limit {
		one.cancelDoubtful()
	}
	one.limit = limit
}

func (one *debt) cancelDoubtful() {
	one.reduce(one.doubtful)
	one.doubtful = 0
}

// followPolicies applies a new set to the debts, as far as they cannot learn it from a look.
func (d *debts) followPolicies(set *policy.Set, rules map[string]*keyRule) {
	limits, stocks := map[string]int64{}, map[string]stockTerms{}
	for i := range set.Policies {
		if p := &set.Policies[i]; p.Kind() == policy.KindFair {
			limits[p.Name] = p.Limit
		} else if p.HasStock() {
			stocks[p.Name] = stockTermsOf(p)
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.rules = rules
	for _, one := range d.open {
		if one.stock.id != stocks[one.policy].id {
			d.drop(one)
			continue
		}
		one.stamp, one.stock = 0, stocks[one.policy]
		if limit, found := limits[one.policy]; found && one.fair {
			one.followLimit(limit)
			one.due = time.Time{}
		}
	}
}

// reduce takes up to amount off the debt, the certain part first, and says how much.
func (one *debt) reduce(amount int64) int64 {
	amount = min(amount, one.unpaid)
	one.unpaid -= amount
	one.doubtful = min(one.doubtful, one.unpaid)
	return amount
}

// has reports whether the budget has a debt here, which may be of a window that has just ended.
func (d *debts) has(b budget) bool {
	if d.count.Load() == 0 {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.open[b] != nil
}

// of returns how a decided charge's budget stands at this agent.
func (d *debts) of(c *charge) (unpaid int64, cutOff bool) {
	if d.count.Load() == 0 {
		return 0, false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if one := d.current(c.budget()); one != nil && one.resetAtMs == c.stock.windowOf(c.decision) {
		return one.unpaid, one.cutOff
	}
	return 0, false
}

// refund takes a refund's hits off its budget's debt, and returns the hits that are left.
func (d *debts) refund(ctx context.Context, c *charge) int64 {
	if !d.has(c.budget()) {
		return c.item.hits
	}
	// Only the limiter knows which window is open.
	present := collect(ctx, []federate.Check{{Limiter: c.limiter, Key: c.key}})[0].Decision
	d.mu.Lock()
	one := d.current(c.budget())
	if one == nil || one.resetAtMs != c.stock.windowOf(present) {
		d.mu.Unlock()
		return c.item.hits
	}
	rest := c.item.hits - one.reduce(c.item.hits)
	one.due, one.collected = time.Time{}, time.Time{}
	d.mu.Unlock()
	d.show(ctx, []*debt{one})
	return rest
}

// toShow is what the account should have. Of doubtful hits that is only enough to close the budget
// whatever comes free: if this agent stops, nobody can cancel them when the limit is raised.
func (one *debt) toShow() int64 {
	if one.limitInKey {
		return one.unpaid
	}
	return one.unpaid - max(one.doubtful-one.limit-1, 0)
}

// unshown is how far the account should move now. Credit that paid a debt is shown
// late, or an agent that still takes it to be free would count it twice and reopen the budget.
func (one *debt) unshown() int64 {
	change := one.toShow() - one.shown
	if change < 0 && time.Since(one.collected) < readingTrusted {
		return 0
	}
	return change
}

// show brings the debts' accounts up to date. The collector tries again where it fails.
func (d *debts) show(ctx context.Context, some []*debt) {
	var checks []federate.Check
	var showing []*debt
	var rising []bool
	var shownIn []account
	d.mu.Lock()
	for _, one := range some {
		change, limiter := one.unshown(), d.group.Limiter(one.debtPolicy)
		if limiter == nil {
			one.shown = one.toShow()
		}
		if limiter == nil || change == 0 || one.showing {
			continue
		}
		check := federate.Check{Limiter: limiter, Key: one.owedKey(), Cost: change}
		if change < 0 {
			check.Key, check.Cost = one.paidKey(), -change
		}
		one.showing = true
		checks, showing, rising = append(checks, check), append(showing, one), append(rising, change > 0)
		shownIn = append(shownIn, one.account)
	}
	d.mu.Unlock()

	payments := collect(ctx, checks)
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, one := range showing {
		one.showing = false
		if shownIn[i] != one.account || !one.keepShown(checks[i], payments[i]) || payments[i].Decision.Reason == federate.ReasonUnavailable {
			continue
		}
		// A count that is full or fenced would refuse again, so the change is done with either way.
		if rising[i] {
			one.shown += checks[i].Cost
		} else {
			one.shown -= checks[i].Cost
		}
		if payments[i].Decision.Allowed {
			d.accounts.note(one.account, payments[i].Decision, rising[i])
		}
	}
}

// keepShown is keep for a change to the account, which may have been emptied inside a key's own window.
func (one *debt) keepShown(check federate.Check, payment federate.Payment) bool {
	if one.cycleEndMs == 0 || payment.Paid == 0 {
		return one.keep(check, payment)
	}
	if !one.followAccount(payment.Decision.ResetAtMs) {
		return true
	}
	_, _ = check.Limiter.Refund(check.Key, payment.Paid) // It fails only for a policy that has gone.
	return false
}

// followAccount notes when the account will be emptied, and reports whether it has been since the debt was shown.
func (one *debt) followAccount(untilMs int64) (emptied bool) {
	if emptied = one.shownUntilMs != 0 && untilMs > one.shownUntilMs; emptied {
		one.shown, one.due = 0, time.Time{}
	}
	one.shownUntilMs = max(one.shownUntilMs, untilMs)
	return emptied
}

// keep undoes a payment that the window's end overtook, and reports whether it stands.
func (one *debt) keep(check federate.Check, payment federate.Payment) bool {
	if payment.Paid == 0 || one.stock.windowOf(payment.Decision) == one.resetAtMs {
		return true
	}
	_, _ = check.Limiter.Refund(check.Key, payment.Paid) // It fails only for a policy that has gone.
	return false
}
