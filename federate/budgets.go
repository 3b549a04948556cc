package federate

import (
	"cmp"
	"context"
	"fmt"
	"slices"
)

const maxAlso = 32

// Budget is one key of one policy, of any algorithm but [Concurrency].
type Budget struct {
	Limiter *Limiter
	Key     string
}

// budget is a reservation's part in one [Budget]. The reservation's lock guards it.
type budget struct {
	// charge is what was reserved. It has no receipt if it was shadow or degraded.
	charge
	// owed is cost above the reservation that waits for the coordinator.
	owed       int64
	settlement Settlement
	// gone says that its policy was removed before it was settled.
	gone bool
}

// limiterNow is the policy that has the budget's name now, which after a
// removal may be a new one. If there is none it is the closed one.
func (b *budget) limiterNow() *Limiter {
	return cmp.Or(b.Limiter.group.Limiter(b.Limiter.name), b.Limiter)
}

// chargeable is false for a policy that was removed, or has become a concurrency limit.
func (l *Limiter) chargeable() bool {
	return !l.closed.Load() && l.state.Load().Algorithm != Concurrency
}

// budgetsOf returns a check for each distinct budget of an estimate, the limiter's own first.
func (l *Limiter) budgetsOf(estimate *Estimate) ([]Check, error) {
	if len(estimate.Also) > maxAlso {
		return nil, fmt.Errorf("%w: a reservation has at most %d more budgets, not %d", ErrInvalid, maxAlso, len(estimate.Also))
	}
	key, err := l.state.Load().readKey(estimate.Key)
	if err != nil {
		return nil, err
	}
	checks := append(make([]Check, 0, 1+len(estimate.Also)+len(estimate.With)), Check{l, key, estimate.Cost})
	for i, also := range estimate.Also {
		if also.Limiter == nil {
			return nil, fmt.Errorf("%w: budget %d has no limiter", ErrInvalid, i)
		}
		key, err := also.Limiter.state.Load().readKey(also.Key)
		if err := cmp.Or(also.Limiter.accepts(also.Key, 0), err); err != nil {
			return nil, fmt.Errorf("budget %d: %w", i, err)
		}
		next := Check{also.Limiter, key, estimate.Cost}
		if slices.Contains(checks, next) {
			continue
		}
		if also.Limiter.state.Load().Fair != nil && slices.ContainsFunc(checks, func(c Check) bool { return c.Limiter == also.Limiter }) {
			return nil, fmt.Errorf("%w: budget %d is a second tenant of the fair policy %q, which would pay twice", ErrInvalid, i, also.Limiter.name)
		}
		checks = append(checks, next)
	}
	if estimate.Cost == 0 {
		cost := l.learnedCost(checks, estimate.PredictedCost)
		for i := range checks {
			checks[i].Cost = cost
		}
	}
	return checks, nil
}

// learnedCost is small enough for every budget. A shadow one must not change what the others hold.
func (l *Limiter) learnedCost(budgets []Check, predicted int64) int64 {
	cost := l.estimator.estimate(predicted)
	for i, b := range budgets {
		if state := b.Limiter.state.Load(); i == 0 || !state.Shadow {
			cost = min(cost, state.largestCost(b.Key))
		}
	}
	return max(cost, 1)
}

// decideDebit decides partial charges of one cost, and cuts each to what the tightest could pay.
// It returns that amount, and that charge's decision.
func decideDebit(ctx context.Context, charges []charge) (granted int64, decision Decision) {
	granted = charges[0].Cost
	tightest := &charges[0]
	consider := func(c *charge) {
		if paid := c.taken.Receipt.Taken; !c.decision.Allowed && paid < granted {
			granted, tightest = paid, c
		}
	}
	for i := range charges {
		charges[i].preview(ctx)
		consider(&charges[i])
	}
	for i := range charges {
		// An overdraft is taken last, and only for what the other budgets have paid.
		if c := &charges[i]; c.decision.Reason == ReasonDegraded && granted > c.taken.Receipt.Taken {
			c.Cost = granted
			c.decide(ctx)
			consider(c)
		}
	}
	for i := range charges {
		c := &charges[i]
		c.decision.Remaining = min(c.decision.Remaining+c.cutTo(ctx, granted), c.decision.Limit)
	}
	return granted, tightest.decision
}

// settlement sums up the budgets' own. A shadow budget is left out if there is another kind.
func (r *reservation) settlement() (sum Settlement) {
	enforced := slices.ContainsFunc(r.budgets, func(b budget) bool { return !b.gone && !b.state.Shadow })
	first := true
	for i := range r.budgets {
		if b := &r.budgets[i]; !b.gone && (!enforced || !b.state.Shadow) {
			if first || b.settlement.Charged < sum.Charged {
				sum.Charged, first = b.settlement.Charged, false
			}
			sum.Refunded, sum.Shortfall = max(sum.Refunded, b.settlement.Refunded), max(sum.Shortfall, b.settlement.Shortfall)
		}
	}
	return sum
}
