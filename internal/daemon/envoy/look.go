package envoy

import (
	"context"
	"math"
	"slices"
	"sync"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
)

// look learns where descriptors stand, and spends nothing.
func (s *Service) look(ctx context.Context, items []item, wanted func(*item) bool) error {
	chosen := choose(items, wanted)
	if len(chosen) == 0 {
		return nil
	}
	// Hits are looked at only once their request is denied, and then need no account.
	wait := s.accounts.freshen(ctx, slices.DeleteFunc(slices.Clone(chosen), func(c *charge) bool { return c.item.spends() }))
	decisions, err := federate.CheckBatch(ctx, looksAt(chosen))
	if wait(); err != nil {
		return err
	}
	var ties []*charge
	for i, c := range chosen {
		if c.record(decisions[i]); s.judge(c) {
			ties = append(ties, c)
		}
	}
	s.breakTies(ctx, ties)
	return nil
}

func looksAt(charges []*charge) []federate.Check {
	checks := make([]federate.Check, len(charges))
	for i, c := range charges {
		checks[i] = federate.Check{Limiter: c.limiter, Key: c.key}
	}
	return checks
}

// guardOwedCredit denies hits that would fit only by taking credit that a debt is waiting for.
// It leaves out cached-deny, whose purpose is to deny without a trip.
func (s *Service) guardOwedCredit(ctx context.Context, items []item) {
	var owing []*charge
	for i := range items {
		for j := range items[i].charges {
			if c := &items[i].charges[j]; c.item.spends() && !c.shadow && c.mode != policy.CachedDeny && s.inDebt(c) {
				owing = append(owing, c)
			}
		}
	}
	if len(owing) == 0 {
		return
	}
	wait := s.accounts.freshen(ctx, owing)
	looks := collect(ctx, looksAt(owing))
	wait()
	for i, c := range owing {
		if c.setDecision(looks[i].Decision); c.decision.Allowed {
			s.noteDebt(c)
			c.denied = c.left() < c.item.hits && c.item.hits <= c.decision.Remaining
		}
	}
}

// inDebt reports, without a trip, whether the charge's budget was last seen to owe anything.
func (s *Service) inDebt(c *charge) bool {
	r := s.accounts.last(c.account())
	return r != nil && r.owed > r.paid || s.debts.has(c.budget())
}

// noteDebt sets a decided charge's debt. The account has this agent's own too, unless it is out of reach.
func (s *Service) noteDebt(c *charge) (cutOff bool) {
	own, cutOff := s.debts.of(c)
	c.debt = max(own, s.accounts.last(c.account()).debtIn(c.decision.ResetAtMs))
	return cutOff
}

// left is negative for a budget that owes more than it has.
func (c *charge) left() int64 { return c.decision.Remaining - c.debt }

// judge decides a charge that has been looked at. It reports a tie for a zero-hit check
// that finds exactly nothing left, which may be at its limit or past it.
func (s *Service) judge(c *charge) (tie bool) {
	switch {
	case c.shadow:
	case c.decision.Reason == federate.ReasonDegraded && c.regionalOnly:
		// Remaining is now that of the regional limit.
		c.denied = c.decision.Remaining < max(c.item.hits, 1)
	case c.decision.Reason == federate.ReasonOK && c.stock.exists():
		s.noteDebt(c)
		c.denied = c.left() < max(c.item.hits, 1)
	case c.decision.Reason == federate.ReasonOK:
		// An allowance can answer a look in an outage, and be too small for any charge.
		cutOff := s.noteDebt(c)
		c.denied = c.left() < c.item.hits || cutOff && c.item.hits == 0
		tie = !c.denied && c.item.hits == 0 && c.left() == 0
	}
	c.denied = c.denied && !c.item.refund
	return tie
}

// breakTies asks the coordinator afresh, since the last credit may have just gone to a charge that did not fit.
func (s *Service) breakTies(ctx context.Context, ties []*charge) {
	ties = slices.DeleteFunc(ties, func(c *charge) bool {
		c.denied = s.flagged(c)
		return c.denied
	})
	if len(ties) == 0 {
		return
	}
	wanted := make([]account, len(ties))
	for i, c := range ties {
		wanted[i] = c.account()
	}
	var reads sync.WaitGroup
	reads.Go(func() { s.accounts.read(ctx, wanted) })
	reads.Go(func() { s.over.read(ctx, ties) })
	denyPastGivenLimits(ctx, ties)
	reads.Wait()
	for _, c := range ties {
		s.noteDebt(c)
		c.denied = c.denied || c.left() < 0 || s.flagged(c)
	}
}

// flagged ignores the flag of a budget that has had a debt, as paying that off reopens it.
func (s *Service) flagged(c *charge) bool {
	r := s.accounts.last(c.account())
	return (r == nil || r.resetAtMs != c.decision.ResetAtMs || r.owed == 0) && s.over.isKnown(c)
}

// denyPastGivenLimits finds the budgets that spent more, under a higher limit, than this request
// gives. A ledger reports nothing below 0, so it is asked what a limit of one more would leave.
func denyPastGivenLimits(ctx context.Context, ties []*charge) {
	var checks []federate.Check
	var given []*charge
	for _, c := range ties {
		if c.kind == policy.KindLimitInKey && c.decision.Limit < math.MaxUint32 {
			checks = append(checks, federate.Check{Limiter: c.limiter, Key: policy.KeyWithLimit(c.decision.Limit+1, c.budget().key)})
			given = append(given, c)
		}
	}
	for i, look := range collect(ctx, checks) {
		given[i].denied = look.Decision.Allowed && look.Decision.Remaining == 0
	}
}
