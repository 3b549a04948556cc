package federate

import (
	"context"
	"slices"
)

// progress is the part of a reservation that changes.
type progress struct {
	debited int64
	settled bool
	// settlement is the answer to a repeated Settle.
	settlement Settlement
}

// record keeps a reservation's progress. A change names the debited amount that it was worked
// out from, and is not made if that has moved or the reservation is settled. The caller then
// gives back what it took, and reads again.
type record interface {
	read(ctx context.Context) (progress, error)
	advance(ctx context.Context, from, to int64) (made bool, err error)
	// settle also gives unused back to each budget.
	settle(ctx context.Context, from, unused int64) (made bool, err error)
}

// localRecord is in this process alone, under its reservation's lock, so every change is made.
type localRecord struct {
	of      *reservation
	debited int64
	settled bool
}

func (l *localRecord) read(context.Context) (progress, error) {
	return progress{debited: l.debited, settled: l.settled, settlement: l.of.settlement()}, nil
}

func (l *localRecord) advance(_ context.Context, _, to int64) (bool, error) {
	l.debited = to
	return true, nil
}

func (l *localRecord) settle(ctx context.Context, _, unused int64) (bool, error) {
	l.settled = true
	for i := range l.of.budgets {
		if b := &l.of.budgets[i]; !b.Limiter.group.uplink.Stopped() {
			b.settlement.Refunded = b.undo(ctx, unused)
		}
	}
	return true, nil
}

func (r *reservation) debit(ctx context.Context, cost int64) (granted int64, decision Decision, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for made := false; !made; {
		if granted, decision, made, err = r.tryDebit(ctx, cost); err != nil {
			return 0, Decision{}, err
		}
	}
	return granted, decision, nil
}

func (r *reservation) tryDebit(ctx context.Context, cost int64) (granted int64, decision Decision, made bool, err error) {
	now, err := r.record.read(ctx)
	if err != nil {
		return 0, Decision{}, false, err
	}
	if now.settled {
		return 0, Decision{}, false, errSettled
	}
	granted, decision = min(cost, max(r.cost-now.debited, 0)), r.decision
	var charges []charge
	if granted < cost {
		checks := r.checksFor(cost - granted)
		if err := checks[0].Limiter.accepts(checks[0].Key, cost); err != nil {
			return 0, Decision{}, false, err
		}
		defer beginTransaction(checks).end()
		if charges, err = takeAll(ctx, checks, true); err != nil {
			return 0, Decision{}, false, err
		}
		var more int64
		more, decision = decideDebit(ctx, charges)
		granted += more
	}
	if made, err = r.record.advance(ctx, now.debited, min(now.debited+granted, maxDebited)); !made {
		withdrawAll(ctx, charges)
		return 0, Decision{}, false, err
	}
	for i := range charges {
		charges[i].record()
	}
	return granted, decision, true, nil
}

// checksFor charges cost to the reservation's own policy, and to each other one that still has a budget.
func (r *reservation) checksFor(cost int64) []Check {
	checks := make([]Check, 0, len(r.budgets))
	for i := range r.budgets {
		if l := r.budgets[i].limiterNow(); i == 0 || l.chargeable() {
			checks = append(checks, Check{l, r.budgets[i].Key, cost})
		}
	}
	return checks
}

func (r *reservation) settle(ctx context.Context, cost int64) (Settlement, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		now, err := r.record.read(ctx)
		if err != nil || now.settled {
			return now.settlement, err
		}
		total := max(cost, now.debited)
		made, err := r.trySettle(ctx, now.debited, total)
		if err != nil {
			return Settlement{}, err
		}
		if made {
			r.limiter.estimator.observe(r.predicted, total)
			r.limiter.group.reservations.settle(r)
			return r.settlement(), nil
		}
	}
}

// trySettle charges each budget as much as it can pay, whatever the others can, as the cost has been incurred.
func (r *reservation) trySettle(ctx context.Context, debited, total int64) (made bool, err error) {
	owed := total - max(r.cost, debited)
	if owed <= 0 {
		return r.record.settle(ctx, debited, r.cost-total)
	}
	var checks []Check
	var payers []*budget
	for i := range r.budgets {
		b := &r.budgets[i]
		if l := b.limiterNow(); l.chargeable() {
			checks, payers = append(checks, Check{l, b.Key, owed}), append(payers, b)
		}
	}
	g := r.limiter.group
	if g.closed.Load() || len(checks) == 0 && r.budgets[0].limiterNow().closed.Load() {
		return false, ErrClosed
	}
	defer beginTransaction(checks).end()
	charges, err := takeAll(ctx, checks, true)
	if err != nil {
		return false, err
	}
	if made, err = r.record.settle(ctx, debited, 0); !made {
		withdrawAll(ctx, charges)
		return false, err
	}
	for i := range r.budgets {
		// A budget that is gone limits nothing, unless it is the reservation's own.
		switch b := &r.budgets[i]; {
		case slices.Contains(payers, b):
		case i == 0:
			b.settlement.Shortfall = owed
		default:
			b.gone = true
		}
	}
	for i, b := range payers {
		if b.pay(&charges[i]) {
			g.debts.add(debt{b, r})
		}
	}
	return true, nil
}
