package federate

import (
	"context"
	"fmt"
	"slices"

	"github.com/tranche/tranche/internal/engine/meter"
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
	checks, err := readChecks(checks)
	if err != nil {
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
	if checks, err = readChecks(checks); err != nil {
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
