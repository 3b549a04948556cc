package federate

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
)

// MaxChecks bounds the checks in one call.
const MaxChecks = 1000

// Check is one of several checks in a call. The limiters may differ, and so may
// their groups.
type Check struct {
	Limiter *Limiter
	Key     string
	Cost    int64
}

// CheckBatch makes independent decisions, in order. The checks that need the
// coordinator share a trip. After an error nothing is spent.
func CheckBatch(ctx context.Context, checks []Check) ([]Decision, error) {
	if err := validateChecks(checks); err != nil {
		return nil, err
	}
	for _, c := range checks {
		if err := c.Limiter.state.Load().refusePermit(c.Cost); err != nil {
			return nil, err
		}
	}
	decisions := make([]Decision, len(checks))
	// The warm path serves only the checks before the first cold one, which a later
	// check must not overtake.
	warm := 0
	for ; warm < len(checks); warm++ {
		c := &checks[warm]
		state := c.Limiter.state.Load()
		if state.Algorithm != Fixed {
			break // Its warm path gives no receipt.
		}
		limit, remaining, resetAtMs := state.meter.Admit(c.Key, c.Cost)
		if limit == 0 {
			break
		}
		decisions[warm] = state.admitted(c.Key, c.Cost, limit, remaining, resetAtMs)
	}
	if warm == len(checks) {
		return decisions, nil
	}
	defer beginTransaction(checks).end()
	admitted := make([]meter.Taken, warm)
	for i, c := range checks[:warm] {
		admitted[i] = c.Limiter.state.Load().meter.Receipt(c.Key, c.Cost, decisions[i].ResetAtMs)
	}
	charges, err := takeAll(ctx, checks[warm:], false)
	if err != nil {
		for i := range admitted {
			c := charge{Check: checks[i], state: checks[i].Limiter.state.Load(), taken: admitted[i]}
			c.withdraw(ctx)
		}
		return nil, err
	}
	for i := range charges {
		charges[i].decide(ctx)
		charges[i].record()
		decisions[warm+i] = charges[i].decision
	}
	return decisions, nil
}

// CheckAll spends every check's cost or none. Each decision says whether its own
// check fitted, so a denied call may have some that are allowed. A key that
// appears twice pays twice.
func CheckAll(ctx context.Context, checks []Check) (allowed bool, decisions []Decision, err error) {
	if err := validateChecks(checks); err != nil {
		return false, nil, err
	}
	defer beginTransaction(checks).end()
	charges, err := takeAll(ctx, checks, false)
	if err != nil {
		return false, nil, err
	}
	allowed = decideAll(ctx, charges)
	return allowed, decisionsOf(charges), nil
}

func decisionsOf(charges []charge) []Decision {
	decisions := make([]Decision, len(charges))
	for i := range charges {
		decisions[i] = charges[i].decision
	}
	return decisions
}

// decideAll decides and records charges that stand or fall together.
func decideAll(ctx context.Context, charges []charge) (allowed bool) {
	// Not every escrow can undo an overdraft, so none is taken before all are seen to fit.
	allowed = true
	for i := 0; i < len(charges) && len(charges) > 1; i++ {
		charges[i].preview(ctx)
		allowed = allowed && charges[i].decision.Allowed
	}
	for i := 0; i < len(charges) && allowed; i++ {
		charges[i].decide(ctx)
		allowed = charges[i].decision.Allowed
	}
	for i := range charges {
		c := &charges[i]
		if !allowed {
			c.decision.Remaining = min(c.decision.Remaining+c.withdraw(ctx), c.decision.Limit)
		}
		c.record()
	}
	return allowed
}

// transaction is the groups that must not stop before a call has had its chance to undo.
type transaction []*Group

func beginTransaction(checks []Check) (groups transaction) {
	for _, c := range checks {
		if g := c.Limiter.group; !slices.Contains(groups, g) {
			g.transactions.Add(1)
			groups = append(groups, g)
		}
	}
	return groups
}

func (t transaction) end() {
	for _, g := range t {
		g.transactions.Add(-1)
	}
}

func validateChecks(checks []Check) error {
	if len(checks) > MaxChecks {
		return fmt.Errorf("%w: a call has at most %d checks, not %d", ErrInvalid, MaxChecks, len(checks))
	}
	for i, c := range checks {
		if c.Limiter == nil {
			return fmt.Errorf("%w: check %d has no limiter", ErrInvalid, i)
		}
		if err := c.Limiter.accepts(c.Key, c.Cost); err != nil {
			return fmt.Errorf("check %d: %w", i, err)
		}
	}
	return nil
}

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
