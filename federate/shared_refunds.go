package federate

import (
	"context"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/regional"
)

// deliver sends the refunds and the release that are due, and notes those that arrived. Each
// can be repeated by any process, so a failure is left for the next one.
func (s *stored) deliver(ctx context.Context) {
	if !s.Undelivered() {
		return
	}
	// If the issuer has gone too, nobody would repeat a trip that Close cut off.
	defer s.group.uplink.DelayStop()()
	released := s.AwaitsRelease() && s.group.releaseHolds(s.Permit.Holds)
	arrived := slices.Concat(s.refundBalances(ctx), s.refundLedgers(ctx))
	var freedHolders bool
	made, _ := s.update(ctx, func(next *booking.Booking) (needed bool) {
		for _, i := range arrived {
			needed, next.Credits[i].Done = needed || !next.Credits[i].Done, true
		}
		if freedHolders = released && !next.Permit.Released; freedHolders {
			next.Permit.Released = true
		}
		return needed || freedHolders
	})
	if made && freedHolders {
		for _, h := range s.Permit.Holds {
			s.group.holders.put(h)
		}
	}
}

func (s *stored) refundBalances(ctx context.Context) (arrived []int) {
	var tickets []regional.Swap
	for i := range s.Credits {
		if c := &s.Credits[i]; c.Way == booking.ToBalance && s.Due(c) {
			tickets, arrived = append(tickets, booking.Ticket(s.id, i, c, s.Refund(c))), append(arrived, i)
			s.group.balances.watch(c, s.group.uplink.Now())
		}
	}
	if len(tickets) > 0 {
		if _, err := s.group.uplink.Swap(ctx, tickets...); err != nil {
			return nil
		}
	}
	return arrived
}

// refundLedgers fixes a deadline in the booking before it sends anything, as a ledger
// knows a repeat only for so long. A refund that has missed its deadline is lost.
func (s *stored) refundLedgers(ctx context.Context) (over []int) {
	up := s.group.uplink
	if up.Link().Down || !up.Link().Clock.Known() {
		return nil
	}
	_, err := s.update(ctx, func(next *booking.Booking) (needed bool) {
		for i := range next.Credits {
			if c := &next.Credits[i]; c.Way == booking.ToLedger && next.Due(c) && c.RefundByMs == 0 {
				c.RefundByMs, needed = up.EarliestMs()+coordinator.BaseHorizonMs, true
			}
		}
		return needed
	})
	for i := range s.Credits {
		c := &s.Credits[i]
		if err != nil || c.Way != booking.ToLedger || !s.Due(c) {
			continue
		}
		r, state := s.group.stockRequest(c.Policy, c.Key)
		if state == nil || r.Stock != c.Stock || min(c.RefundByMs, c.Window.EndMs) <= up.EarliestMs() {
			over = append(over, i)
			continue
		}
		r.Holder, r.Step, r.RefundByMs, r.Refunds = c.Holder, 1, c.RefundByMs, []coordinator.Debt{{Amount: s.Refund(c)}}
		if r.Stock.Algorithm == coordinator.SlidingWindow {
			r.Refunds[0].BackAtMs = c.Window.EndMs
		}
		if reply := up.StepStock(r); reply != nil && reply.Outcome != coordinator.Unavailable {
			over = append(over, i)
		}
	}
	return over
}

// stockRequest starts a request for a key of a policy as it is now. The state is nil if that has no stock.
func (g *Group) stockRequest(policy, key string) (coordinator.StockRequest, *limiterState) {
	state := g.limiterOrClosed(policy).state.Load()
	rule := state.engine.Stock
	if rule == nil {
		return coordinator.StockRequest{}, nil
	}
	return rule.Request(key, 0, state.engine.TermsOf(key).Limit), state
}

// recordRefunds takes the refunds that go one way off the keys' usage.
func (s *stored) recordRefunds(way booking.Way) {
	nowMs := s.group.uplink.EarliestMs()
	for i := range s.Credits {
		c := &s.Credits[i]
		if c.Way != way || c.Budget == 0 {
			continue
		}
		// A call that paid two windows may count in the one that has ended.
		laterIsOpen := slices.ContainsFunc(s.Credits, func(other booking.Credit) bool { return other.Budget == c.Budget && other.Window.EndMs > nowMs })
		if c.Window.EndMs > nowMs || c.Counted && laterIsOpen {
			recorder := s.group.limiterOrClosed(c.Policy).state.Load().engine.Recorder
			keyterms.RecordPaid(recorder, s.Budgets[c.Budget-1].Key, c.Window, -s.Refund(c), c.Counted)
		}
	}
}

// rebate takes refunds off tenants' use, in place of an issuer that is gone.
func (s *stored) rebate() {
	for i := range s.Credits {
		c := &s.Credits[i]
		if fair, able := s.group.limiterOrClosed(c.Policy).state.Load().meter.(meter.Rebater); able && c.Fair && c.Budget > 0 {
			fair.Rebate(s.Budgets[c.Budget-1].Key, c.Window, s.Refund(c))
		}
	}
}
