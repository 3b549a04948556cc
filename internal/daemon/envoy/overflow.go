package envoy

import (
	"context"
	"sync"

	"github.com/tranche/tranche/federate"
)

// chargeLate charges every late descriptor to each of its budgets, whether or not it fits.
func (s *Service) chargeLate(ctx context.Context, items []item) error {
	charges := choose(items, (*item).isLateCharge)
	if len(charges) == 0 {
		return nil
	}
	// The cost counts even if Envoy has gone.
	ctx = context.WithoutCancel(ctx)
	payments, err := federate.DebitBatch(ctx, checksOfHits(charges))
	if err != nil {
		return err
	}
	var owing []*debt
	var over []*charge
	for i, c := range charges {
		// As with a settlement, what a blocked key could not pay is not owed.
		if c.record(payments[i].Decision); c.shadow || c.blocked() {
			continue
		}
		if unpaid := c.item.hits - payments[i].Paid; unpaid > 0 && c.decision.Reason != federate.ReasonTooManyKeys {
			if one := s.debts.add(c, unpaid); one != nil && c.didNotFit() {
				owing = append(owing, one)
			}
		}
		switch {
		case c.didNotFit() && c.stock.exists():
			s.noteDebt(c)
		case c.didNotFit():
			over = append(over, c)
		case c.decision.Reason == federate.ReasonOK:
			s.noteDebt(c)
			c.denied = c.left() < 0
		}
	}
	s.announce(ctx, owing, over)
	return nil
}

// closeBudgets makes each descriptor that did not fit use up its remainder, and owe the rest if
// it may be late. A budget whose last charge is always too large would otherwise never close.
func (s *Service) closeBudgets(ctx context.Context, items []item) error {
	var refused, withRemainder []*charge
	for i := range items {
		for j := range items[i].charges {
			c := &items[i].charges[j]
			switch {
			case !c.item.spends(), c.stock.exists():
			case c.didNotFit() || c.pastRegionalLimit():
				if refused = append(refused, c); c.item.hits > 1 && s.mayHaveRemainder(c) {
					withRemainder = append(withRemainder, c)
				}
			case c.mayOwe() && c.emptiedRegionalLimit():
				s.debts.add(c, 0)
			}
		}
	}
	if len(refused) == 0 {
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	payments, err := federate.DebitBatch(ctx, checksOfHits(withRemainder))
	if err != nil {
		return err
	}
	var owing []*debt
	var over []*charge
	for _, c := range refused {
		unpaid, noRoom := c.item.hits, false
		if len(withRemainder) > 0 && withRemainder[0] == c {
			unpaid, noRoom = unpaid-payments[0].Paid, payments[0].Decision.Reason == federate.ReasonTooManyKeys
			withRemainder, payments = withRemainder[1:], payments[1:]
		}
		switch c.decision.Remaining = 0; {
		case c.shadow:
		case noRoom:
			// A debt or a flag would take the room in the store that max_keys has refused.
		case c.pastRegionalLimit():
			if c.mayOwe() {
				// Requests that an outage denied must not be charged when it ends.
				s.debts.add(c, 0)
			}
		default:
			over = append(over, c)
			// A tenant is denied its share as a matter of course, and a flood of such debts would take others' credit.
			if first := !s.debts.has(c.budget()); c.mayOwe() && unpaid > 0 && (first || c.decision.Reason != federate.ReasonOverShare) {
				// Later debts wait for the collector, so that a flood of denials makes no trips.
				if one := s.debts.add(c, unpaid); one != nil && first {
					owing = append(owing, one)
				}
			}
		}
	}
	s.announce(ctx, owing, over)
	return nil
}

// mayHaveRemainder allows for denials that do not say how things stand. One in an outage hides
// what the regional limit has left, and one of hits above the limit hides a full table of keys.
func (s *Service) mayHaveRemainder(c *charge) bool {
	reason := c.decision.Reason
	return c.decision.Remaining > 0 || c.regionalOnly && reason != federate.ReasonOverLimit ||
		reason == federate.ReasonCostTooLarge && !s.over.isKnown(c)
}

// announce tells the other agents of debts and flags.
func (s *Service) announce(ctx context.Context, owing []*debt, over []*charge) {
	var writes sync.WaitGroup
	if flags := s.over.claim(over); len(flags) > 0 {
		writes.Go(func() { raise(ctx, flags) })
	}
	if len(owing) > 0 {
		s.debts.show(ctx, owing)
	}
	writes.Wait()
}

func (c *charge) mayOwe() bool { return c.item.timing == maybeLate && c.item.hits > 1 }

// didNotFit reports a denial for a spent budget, as opposed to an outage, a fence or a full table of keys.
func (c *charge) didNotFit() bool {
	reason := c.decision.Reason
	return reason == federate.ReasonOverLimit || reason == federate.ReasonCostTooLarge || reason == federate.ReasonOverShare ||
		reason == federate.ReasonShadow || reason == federate.ReasonOK && c.denied && c.debt > 0
}

func (c *charge) pastRegionalLimit() bool {
	reason := c.decision.Reason
	return c.regionalOnly && c.denied && (reason == federate.ReasonUnavailable || reason == federate.ReasonDegraded)
}

func (c *charge) emptiedRegionalLimit() bool {
	return c.regionalOnly && c.decision.Reason == federate.ReasonDegraded && c.decision.Remaining == 0
}
