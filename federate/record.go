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

// record keeps a reservation's progress. A change is not made if there has been another since
// the last read. The caller then gives back what it took, and reads again. After an error the
// change may have been made, so what was taken for it stays spent.
type record interface {
	read() (progress, error)
	advance(ctx context.Context, debited int64) (made bool, err error)
	// settle also gives back what each budget held above the total. It calls conclude, with
	// the reservation locked, once it knows whether the change was made, which may be later.
	settle(ctx context.Context, total int64, conclude func(made bool)) (made bool, err error)
}

// localRecord is in this process alone, under its reservation's lock, so every change is made.
type localRecord struct {
	of      *reservation
	debited int64
	settled bool
}

func (l *localRecord) read() (progress, error) {
	return progress{debited: l.debited, settled: l.settled, settlement: l.of.settlement()}, nil
}

func (l *localRecord) advance(_ context.Context, debited int64) (bool, error) {
	l.debited = debited
	return true, nil
}

func (l *localRecord) settle(ctx context.Context, total int64, conclude func(bool)) (bool, error) {
	r := l.of
	l.settled = true
	for i := range r.budgets {
		if b := &r.budgets[i]; !b.Limiter.group.uplink.Stopped() {
			b.settlement.Refunded = b.undo(ctx, max(r.cost-total, 0))
			b.keepAllBut(max(r.cost-total, 0))
		}
	}
	conclude(true)
	r.limiter.estimator.observe(r.predicted, total)
	r.limiter.group.reservations.settle(r)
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
	now, err := r.record.read()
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
	if made, err = r.record.advance(ctx, min(now.debited+granted, maxDebited)); !made {
		if err == nil {
			withdrawAll(ctx, charges)
		}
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
	return r.settleLocked(ctx, cost)
}

func (r *reservation) settleLocked(ctx context.Context, cost int64) (Settlement, error) {
	for {
		now, err := r.record.read()
		if err != nil || now.settled {
			return now.settlement, err
		}
		total := max(cost, now.debited)
		made, err := r.trySettle(ctx, now.debited, total)
		if err != nil {
			return Settlement{}, err
		}
		if made {
			return r.settlement(), nil
		}
	}
}

// trySettle charges each budget as much as it can pay, whatever the others can, as the cost has been incurred.
func (r *reservation) trySettle(ctx context.Context, debited, total int64) (made bool, err error) {
	owed := total - max(r.cost, debited)
	if owed <= 0 {
		return r.record.settle(ctx, total, func(bool) {})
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
		b.pay(&charges[i])
	}
	return r.record.settle(ctx, total, func(made bool) {
		if !made {
			withdrawAll(ctx, charges)
			for i := range r.budgets {
				r.budgets[i] = budget{charge: r.budgets[i].charge}
			}
			return
		}
		for i, b := range payers {
			if charges[i].countPaid(); b.owed > 0 {
				g.debts.add(debt{b, r})
			}
		}
	})
}
