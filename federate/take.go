package federate

import (
	"context"
	"slices"
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
)

// takeAll gets the meters' answers to valid checks, none of which may need a permit.
// After an error nothing is spent.
func takeAll(ctx context.Context, checks []Check, partial bool) ([]charge, error) {
	charges := newCharges(checks)
	for i := range charges {
		if err := charges[i].state.refusePermit(charges[i].Cost); err != nil {
			return nil, err
		}
	}
	return charges, takeCharges(ctx, charges, partial)
}

// newCharges ties each check to its policy as it is now, for the rest of the call.
func newCharges(checks []Check) []charge {
	charges := make([]charge, len(checks))
	for i := range charges {
		charges[i].Check, charges[i].state = checks[i], checks[i].Limiter.state.Load()
	}
	return charges
}

func takeCharges(ctx context.Context, charges []charge, partial bool) error {
	_, err := takeCapped(ctx, charges, partial, 0, boundaryRetries)
	return err
}

// takeFromMeters asks each charge's own meter. After an error nothing is spent.
func takeFromMeters(ctx context.Context, charges []charge, partial bool, waited time.Duration) (time.Duration, error) {
	waited, err := takeRound(ctx, charges, check.Ask{Partial: partial}, waited)
	for err == nil && slices.ContainsFunc(charges, func(c charge) bool { return c.taken.Reason == check.NoAllowance }) {
		undoOvertakers(ctx, charges)
		waited, err = takeRound(ctx, charges, check.Ask{Partial: partial, Leased: true}, waited)
	}
	if err != nil {
		withdrawAll(ctx, charges)
	}
	return waited, err
}

func withdrawAll(ctx context.Context, charges []charge) {
	for i := range charges {
		charges[i].withdraw(ctx)
	}
}

// undoOvertakers puts back in line the checks that follow, on the same key, one that an
// allowance declined. They may have taken the credit that it is about to ask for.
func undoOvertakers(ctx context.Context, charges []charge) {
	var declined map[Check]bool
	for i := range charges {
		switch c := &charges[i]; {
		case declined[Check{Limiter: c.Limiter, Key: c.Key}]:
			c.withdraw(ctx)
			c.taken = meter.Taken{Verdict: check.Verdict{Reason: check.NoAllowance}}
		case c.taken.Reason == check.NoAllowance && len(charges) > 1:
			if declined == nil {
				declined = map[Check]bool{}
			}
			declined[Check{Limiter: c.Limiter, Key: c.Key}] = true
		}
	}
}

// takeRound asks for every charge, or with ask.Leased for those that an allowance declined.
// It adds its wait to the time already waited.
func takeRound(ctx context.Context, charges []charge, ask check.Ask, waited time.Duration) (time.Duration, error) {
	var waits *meter.WaitSet
	var waiting []*charge
	first := 0
	abandoned := ctx.Err() != nil
	if !ask.Leased && !abandoned && len(charges) > 0 && !charges[0].avoidsAllowance {
		first = takeRun(charges)
	}
	for i := first; i < len(charges); i++ {
		c := &charges[i]
		if ask.Leased && c.taken.Reason != check.NoAllowance {
			continue
		}
		var joined *meter.WaitSet
		ask.Cost, ask.SkipsAllowance = c.Cost, abandoned || c.avoidsAllowance
		if c.taken, joined = c.state.meter.Take(c.Key, ask, waits); joined != nil {
			waits, waiting = joined, append(waiting, c)
		}
	}
	if waits == nil {
		return waited, nil
	}
	var uplinks []*uplink.Uplink
	for _, c := range waiting {
		if u := c.Limiter.group.uplink; !slices.Contains(uplinks, u) {
			uplinks = append(uplinks, u)
		}
	}
	waited, err := await(ctx, waits, waited, uplinks...)
	for i, c := range waiting {
		c.taken = waits.Outcome(i)
	}
	return waited, err
}

// takeRun takes the leading charges of one policy together, if its meter can, and says how many.
func takeRun(charges []charge) int {
	const shortestRun = 4
	count := slices.IndexFunc(charges, func(c charge) bool { return c.state != charges[0].state })
	if count < 0 {
		count = len(charges)
	}
	if count < shortestRun {
		return 0
	}
	runner, able := charges[0].state.meter.(meter.Runner)
	if !able {
		return 0
	}
	return runner.TakeRun(count, func(i int) (string, int64, *meter.Taken) { return charges[i].Key, charges[i].Cost, &charges[i].taken })
}
