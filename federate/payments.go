package federate

import "context"

// Payment answers one check of [DebitBatch] or [Collect].
type Payment struct {
	// Paid is the part of the cost that the limit paid. It leaves out what a shadow
	// or degraded decision allowed beyond it.
	Paid     int64
	Decision Decision
}

// DebitBatch charges costs that have already been incurred. Each takes as much as its
// window has left, whatever happens to the others, and they share a trip. In a regional-only
// outage, one that does not fit uses up the regional limit. After an error nothing is spent.
func DebitBatch(ctx context.Context, checks []Check) ([]Payment, error) {
	checks, err := readChecks(checks)
	if err != nil {
		return nil, err
	}
	return payAll(ctx, checks, func(c *charge) {
		if c.decide(ctx); c.decision.Reason == ReasonUnavailable && c.state.OnOutage == RegionalOnly {
			c.overdrawRest(ctx)
		}
		c.incurred = true
		c.record()
	})
}

// Collect is [DebitBatch] for the rest of costs that were decided earlier. It makes no
// new decisions: outage and shadow settings do not apply, the observer hears nothing, and
// only the cost paid is counted in [Stats].
func Collect(ctx context.Context, checks []Check) ([]Payment, error) {
	// The keys were read when the costs were decided.
	if err := validateChecks(checks); err != nil {
		return nil, err
	}
	return payAll(ctx, checks, func(c *charge) {
		c.decision = c.describe()
		c.cutCaps(c.taken.Receipt.Taken)
		c.countPaid()
	})
}

func payAll(ctx context.Context, checks []Check, conclude func(*charge)) ([]Payment, error) {
	defer beginTransaction(checks).end()
	charges, err := takeAll(ctx, checks, true)
	if err != nil {
		return nil, err
	}
	payments := make([]Payment, len(charges))
	for i := range charges {
		conclude(&charges[i])
		payments[i] = Payment{Paid: charges[i].taken.Receipt.Taken, Decision: charges[i].decision}
	}
	return payments, nil
}

// overdrawRest takes what the region's own limit has left, after an overdraft did not fit.
func (c *charge) overdrawRest(ctx context.Context) {
	// The escrow counts all of a cost or none, and another process may get in first.
	const tries = 3
	up := c.Limiter.group.uplink
	if _, counts := up.OverdraftWindow(c.period()); !counts {
		return
	}
	ctx, cancel := escrowContext(ctx)
	defer cancel()
	for range tries {
		left, _ := up.Overdraw(ctx, c.overdraft(0))
		if left == 0 {
			return
		}
		if _, taken := up.Overdraw(ctx, c.overdraft(min(left, c.Cost-c.taken.Receipt.Taken))); taken {
			return
		}
	}
}
