package conservation

import (
	"context"
	"errors"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/booking"
)

// caller calls one agent, and tells the oracle what it was answered.
type caller struct {
	ctx     context.Context
	process *process
	oracle  *oracle
	ending  <-chan struct{}
}

// sleep reports whether the agent is still running.
func (c caller) sleep(length time.Duration) bool {
	select {
	case <-time.After(length):
	case <-c.ending:
	case <-c.process.stopped:
	}
	return c.process.running()
}

func (c caller) within(patience time.Duration, call func(caller)) {
	ctx, cancel := context.WithTimeout(c.ctx, patience)
	defer cancel()
	c.ctx = ctx
	call(c)
}

// begin fails if the agent lacks one of the policies just now.
func (c caller) begin(asks ...ask) (calls []call, checks []federate.Check, ok bool) {
	for _, a := range asks {
		p, ok := c.process.policy(a.policy)
		if !ok {
			return nil, nil, false
		}
		calls = append(calls, call{policy: p, key: a.key, slot: c.process.slot, region: c.process.region, began: time.Now(), agent: c.process})
		checks = append(checks, federate.Check{Limiter: p.limiter, Key: a.key, Cost: a.cost})
	}
	return calls, checks, true
}

// failed reports an error, after which nothing may have been spent.
func (c caller) failed(err error) bool {
	expected := errors.Is(err, federate.ErrClosed) || errors.Is(err, federate.ErrUnknownReservation) || c.ctx.Err() != nil
	if err != nil && !expected {
		c.oracle.violated(ledger{}, "a call failed: %v", err)
	}
	return err != nil
}

func (c caller) check(a ask) { c.decide(a) }

// decide gives the reason as unavailable if the call could not be made.
func (c caller) decide(a ask) federate.Reason {
	if calls, checks, ok := c.begin(a); ok {
		if decision, err := checks[0].Limiter.Check(c.ctx, a.key, a.cost); !c.failed(err) {
			c.oracle.decided(calls[0], decision, a.cost)
			return decision.Reason
		}
	}
	return federate.ReasonUnavailable
}

func (c caller) checkBatch(asks []ask) {
	defer c.process.transact()()
	if calls, checks, ok := c.begin(asks...); ok {
		if decisions, err := federate.CheckBatch(c.ctx, checks); !c.failed(err) {
			for i, decision := range decisions {
				c.oracle.decided(calls[i], decision, asks[i].cost)
			}
		}
	}
}

func (c caller) checkAll(asks []ask) {
	defer c.process.transact()()
	if calls, checks, ok := c.begin(asks...); ok {
		if allowed, decisions, err := federate.CheckAll(c.ctx, checks); !c.failed(err) {
			for i, decision := range decisions {
				if c.oracle.saw(calls[i], decision); allowed {
					c.oracle.admitted(calls[i], decision, asks[i].cost)
				}
			}
		}
	}
}

func (c caller) debit(a ask) {
	if calls, checks, ok := c.begin(a); ok {
		if granted, decision, err := checks[0].Limiter.Debit(c.ctx, a.key, a.cost); !c.failed(err) {
			c.oracle.saw(calls[0], decision)
			c.oracle.debited(calls[0], decision, granted)
		}
	}
}

// refund may ask for more than was spent. It names no call, so during a transaction
// it could take back a spend that no caller has been told of, and is left out.
func (c caller) refund(a ask) {
	if calls, checks, ok := c.begin(a); ok && c.process.transactions.Load() == 0 {
		if refunded, err := checks[0].Limiter.Refund(a.key, a.cost); !c.failed(err) {
			c.oracle.refundedByKey(calls[0], refunded)
		}
	}
}

// held is an open reservation, as its caller knows it.
type held struct {
	federate.Reservation
	process *process
	call    call
	made    time.Time
	debited int64
	// doubtful adds up the debits that the escrow did not answer, and may have counted.
	doubtful int64
	// apart adds up the debits that may have been charged to the budget, and not to the reservation.
	apart int64
	// booked is what the oracle has allowed for the debits that were answered.
	booked int64
	// degraded is the part of apart that on_outage may have admitted, so that the budget paid nothing.
	degraded int64
}

// recovery is how long an agent may take to make up for an outage of its escrow.
const recovery = 2 * time.Second

// cutOff reports whether the issuer may have had to serve the reservation without its escrow.
// It then charges debits apart, and refunds when the escrow is back, if it is still running.
func (h *held) cutOff(o *oracle) bool {
	kind, _ := booking.ParseID(h.ID)
	return kind != "" && (o.stateLost.Load() || !h.process.toEscrow.soundFor(time.Since(h.made)+recovery))
}

// inOneLedger reports whether all the reservation's calls so far were charged to the same ledger.
func (h *held) inOneLedger() bool {
	now, _ := h.process.policy(h.call.policy.Name)
	return len(h.call.ledgers(time.Now(), doubt)) == 1 && now.since.Equal(h.call.policy.since)
}

func (c caller) reserve(plan reservationPlan) {
	calls, checks, ok := c.begin(append([]ask{plan.ask}, plan.with...)...)
	if !ok {
		return
	}
	end := c.process.transact()
	reservation, err := checks[0].Limiter.Reserve(c.ctx, federate.Estimate{Key: plan.key, Cost: plan.cost, With: checks[1:]})
	end()
	if c.failed(err) || reservation.ID == "" {
		return
	}
	c.oracle.decided(calls[0], reservation.Decision, reservation.Cost)
	for i, a := range plan.with {
		c.oracle.admittedUnseen(calls[i+1], a.cost)
	}
	h := &held{Reservation: reservation, process: c.process, call: calls[0].answeredAs(reservation.Decision), made: time.Now()}
	for _, cost := range plan.debits {
		if !c.sleep(plan.pause) {
			return
		}
		c.debitReservation(h, cost)
	}
	if !plan.abandoned && c.sleep(plan.lastPause) {
		c.settle(h, plan.trueCost)
	}
}

// again begins another call on a reservation's key, under the policy as it is now.
func (c caller) again(h *held) call {
	next := h.call
	next.began = time.Now()
	if p, ok := c.process.policy(next.policy.Name); ok {
		next.policy = p
	}
	return next
}

func (c caller) debitReservation(h *held, cost int64) {
	call := c.again(h)
	granted, decision, err := c.process.group.DebitReservation(c.ctx, h.ID, cost)
	if errors.Is(err, federate.ErrUnavailable) {
		h.doubtful += cost
		c.oracle.mayHaveSpent(call, cost)
		return
	}
	if c.failed(err) {
		return
	}
	prepaid := max(h.Cost-h.debited, 0)
	// What was charged apart in another ledger is still in the reservation, and may pay for this debit.
	if h.apart > 0 && !h.inOneLedger() {
		prepaid = max(h.Cost+h.apart-h.debited, 0)
	}
	if h.cutOff(c.oracle) {
		h.apart, h.booked = h.apart+granted, h.booked+min(granted, prepaid)
		c.oracle.mayHaveSpent(call, min(granted, prepaid))
		if decision.Reason == federate.ReasonDegraded {
			h.degraded += min(granted, prepaid)
			c.oracle.mayBeDegraded.Add(min(granted, prepaid))
		}
		if c.process.toEscrow.lostWrite(h.ID, call.began) {
			// The escrow may have counted it as well as the issuer.
			h.doubtful += cost
			c.oracle.mayHaveSpent(call, cost)
		}
	}
	if granted > prepaid || cost > prepaid && !h.cutOff(c.oracle) {
		c.oracle.saw(call, decision)
		c.oracle.debited(call, decision, granted-prepaid)
		h.booked += granted - prepaid
	}
	h.debited += granted
}

// settle tries again after an error, as a caller that owes more than it reserved would.
func (c caller) settle(h *held, cost int64) {
	const attempts = 30
	unanswered := false
	for range attempts {
		call := c.again(h)
		settlement, err := c.process.group.Settle(c.ctx, h.ID, cost)
		if over := cost - max(h.Cost, h.debited); over > 0 && c.process.toEscrow.lostWrite(h.ID, call.began) {
			// The cost above the reservation may have been charged for that write, and again without it.
			c.oracle.mayHaveSpent(call, over)
		}
		if err == nil {
			later := c.oracle.settled(h, call, cost, settlement)
			c.followDebt(h, call, cost, settlement)
			c.awaitRefund(h, later)
			return
		}
		unanswered = unanswered || errors.Is(err, federate.ErrUnavailable)
		over := errors.Is(err, federate.ErrClosed) || errors.Is(err, federate.ErrUnknownReservation)
		if !over {
			time.Sleep(time.Second)
		}
		if over || !c.process.running() {
			if unanswered {
				// The escrow may have taken the settlement all the same.
				c.oracle.mayBeRefunded(h.call, h.made, max(h.Cost-max(cost, h.debited), 0))
			}
			return
		}
	}
	c.oracle.violated(ledgerOf(h.call.policy.Policy, h.call.key, h.made), "a reservation could not be settled in %d attempts", attempts)
}

// awaitRefund holds an agent to a refund that had to wait for its escrow. It is let off only
// if it stops first, or the reservation expires.
func (c caller) awaitRefund(h *held, amount int64) {
	const lifetime = 10 * time.Minute
	for amount > 0 && c.process.running() && time.Since(h.made) < lifetime {
		if time.Sleep(recovery); c.process.running() && c.process.toEscrow.soundFor(recovery) {
			c.oracle.mustBeRefunded(h.call, h.made, amount)
			return
		}
	}
}

// followDebt settles again until all the cost above the reservation is accounted
// for. An outage puts off the charge, which goes to the policy then in force.
func (c caller) followDebt(h *held, before call, cost int64, last federate.Settlement) {
	owed, began := cost-max(h.Cost, h.debited+h.doubtful)-h.apart, time.Now()
	for last.Charged+last.Shortfall < owed {
		call := c.again(h)
		time.Sleep(50 * time.Millisecond)
		now, err := c.process.group.Settle(c.ctx, h.ID, cost)
		if errors.Is(err, federate.ErrUnavailable) && time.Since(began) <= longInterval {
			continue
		}
		if errors.Is(err, federate.ErrClosed) && !c.process.running() {
			// The answer is in the escrow, which a stopped agent cannot read.
			c.oracle.mayHaveSpent(call, owed-last.Charged)
			return
		}
		if err != nil || time.Since(began) > longInterval {
			c.oracle.violated(ledgerOf(call.policy.Policy, call.key, time.Now()), "cost above a reservation was never charged: %+v, %v", now, err)
			return
		}
		if more, after := now.Charged-last.Charged, c.again(h); before.policy.since.Equal(after.policy.since) {
			c.oracle.spent(call, more)
		} else {
			c.oracle.mayHaveSpent(call, more)
			c.oracle.mayHaveSpent(after, more)
		}
		before, last = call, now
	}
}
