package envoy

import (
	"context"
	"slices"

	"github.com/tranche/tranche/federate"
)

// decide fills in the items' charges. Late hits are charged whatever the answer. Other hits of a
// denied request are not, except that a descriptor which is itself over uses up its window's remainder.
func (s *Service) decide(ctx context.Context, items []item) error {
	s.passes.settleTiming(items)
	if err := s.giveBack(ctx, items); err != nil {
		return err
	}
	if err := s.chargeLate(ctx, items); err != nil {
		return err
	}
	// Descriptors that spend nothing are checked first, as one of them can deny the request.
	if err := s.look(ctx, items, func(it *item) bool { return it.hits == 0 || it.refund }); err != nil {
		return err
	}
	s.guardOwedCredit(ctx, items)
	var err error
	if denied(items) {
		err = s.look(ctx, items, func(it *item) bool { return it.spends() && !it.over() })
	} else {
		err = spend(ctx, items)
	}
	if err != nil {
		return err
	}
	if !denied(items) {
		s.passes.issue(items)
	}
	return s.closeBudgets(ctx, items)
}

// spends reports whether the item has hits that are taken only if the request is allowed.
func (it *item) spends() bool { return it.hits > 0 && !it.refund && it.timing != late }

func (it *item) isLateCharge() bool { return it.hits > 0 && !it.refund && it.timing == late }

func (it *item) over() bool {
	return slices.ContainsFunc(it.charges, func(c charge) bool { return c.denied })
}

// denied reports whether an ordinary descriptor is over, or every quota_mode one is.
func denied(items []item) bool {
	quotas, quotasOver := 0, 0
	for i := range items {
		it := &items[i]
		switch {
		case len(it.charges) == 0:
		case it.target.rule.Quota:
			if quotas++; it.over() {
				quotasOver++
			}
		case it.over():
			return true
		}
	}
	return quotas > 0 && quotasOver == quotas
}

// giveBack lets a refund pay off this agent's debt before it frees any credit.
func (s *Service) giveBack(ctx context.Context, items []item) error {
	for _, c := range choose(items, func(it *item) bool { return it.refund }) {
		if _, err := c.limiter.Refund(c.key, s.debts.refund(context.WithoutCancel(ctx), c)); err != nil {
			return err
		}
	}
	return nil
}

// spend takes the hits of all descriptors together. A quota_mode descriptor that
// is over need not deny the request, and then the others try again without it.
func spend(ctx context.Context, items []item) error {
	for {
		chosen := choose(items, func(it *item) bool { return it.spends() && !it.over() })
		for _, c := range chosen {
			c.checked = true
		}
		switch len(chosen) {
		case 0:
			return nil
		case 1:
			c := chosen[0]
			decision, err := c.limiter.Check(ctx, c.key, c.item.hits)
			c.record(decision)
			return err
		}
		allowed, decisions, err := federate.CheckAll(ctx, checksOfHits(chosen))
		if err != nil {
			return err
		}
		for i, c := range chosen {
			c.record(decisions[i])
		}
		if allowed || denied(items) {
			return nil
		}
	}
}

func checksOfHits(charges []*charge) []federate.Check {
	checks := make([]federate.Check, len(charges))
	for i, c := range charges {
		checks[i] = federate.Check{Limiter: c.limiter, Key: c.key, Cost: c.item.hits}
	}
	return checks
}

func choose(items []item, wanted func(*item) bool) []*charge {
	var chosen []*charge
	for i := range items {
		if it := &items[i]; len(it.charges) > 0 && wanted(it) {
			for j := range it.charges {
				chosen = append(chosen, &it.charges[j])
			}
		}
	}
	return chosen
}

func (c *charge) record(decision federate.Decision) {
	c.setDecision(decision)
	c.denied = !decision.Allowed
}

// setDecision also corrects the key's window, which was first read from this machine's clock.
func (c *charge) setDecision(decision federate.Decision) {
	if c.decision = decision; c.standing.cycleEndMs != 0 {
		c.standing.cycleEndMs = decision.ResetAtMs
	}
}

func (c *charge) blocked() bool { return c.decision.Reason == federate.ReasonBlocked }
