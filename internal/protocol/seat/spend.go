package seat

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Result says what became of a call.
type Result uint8

const (
	// Declined leaves the call to a lease.
	Declined Result = iota
	// Paid admits it.
	Paid
	// MustDraw says that it can be paid if the escrow agrees. The driver passes it to Wait.
	MustDraw
)

// Charge is a call that an allowance might pay.
type Charge struct {
	Key         string
	Limit, Cost int64
	// Passing is the temporary part of Limit, such as a grant, which adds nothing to
	// the allowance. Forgiven is what resets added on top of Limit.
	Passing, Forgiven int64
	// Limits is the digest of the policy that Limit came from, which a reload may have replaced since.
	Limits uint64
	// Leasing is for a key that has a holder. Any other key is declined once it is called
	// often, so that it gets one.
	Leasing bool
	// Remaining is what that holder takes to be left before the call, or 0 if it has not
	// heard. It beats the tab's figure, which counts the holder's unspent credit as gone.
	Remaining int64
}

// Payment is the tabs that a call went on: two if it may be in either of two windows.
type Payment struct {
	tabs [2]*tab
	// later says that it counts as usage in the second.
	later bool
}

func (c *Charge) allowance(s *seat) int64 { return allowance(c.Limit-c.Passing, s.share) }

func (c *Charge) remaining(t *tab) int64 { return min(t.remaining(c.Limit+c.Forgiven), c.Limit) }

func (p *Payment) counted() *tab {
	if p.later {
		return p.tabs[1]
	}
	return p.tabs[0]
}

func (p *Payment) all(yield func(*tab) bool) {
	for _, t := range p.tabs {
		if t != nil && !yield(t) {
			return
		}
	}
}

// Spend tries to pay for a call from the key's allowance.
func (k *Keeper) Spend(env *Env, c Charge) (verdict check.Verdict, payment Payment, result Result) {
	k.NoteCall(env)
	payment, covered := k.find(env, c)
	if !covered {
		return verdict, Payment{}, Declined
	}
	for t := range payment.all {
		if !c.Leasing && t.hot(env, c.allowance(t.seat)) {
			return verdict, Payment{}, Declined
		}
		t.noteCall(env.Now)
		if t.draw != nil && t.draw.Held-t.draw.wanted < c.Cost {
			result = MustDraw
		}
	}
	if result == MustDraw {
		if k.waiting.Full() {
			result = Declined
		}
		return verdict, payment, result
	}
	return k.pay(env, c, payment), payment, Paid
}

// Look answers a call of no cost from the key's tab, if its allowance has anything left.
func (k *Keeper) Look(env *Env, c Charge) (verdict check.Verdict, covered bool) {
	c.Cost = 1
	payment, covered := k.find(env, c)
	if !covered {
		return verdict, false
	}
	t := payment.tabs[0]
	return check.Verdict{Limit: c.Limit, Remaining: c.remaining(t), ResetAtMs: t.seat.window.EndMs}, true
}

// find returns the key's tab in every window that a call made now may be in, if each has room for it.
func (k *Keeper) find(env *Env, c Charge) (payment Payment, covered bool) {
	if len(k.seats) == 0 || c.Cost <= 0 || c.Limits != env.Policy.Limits {
		return payment, false
	}
	span, hash := env.span(), ledger.HashOf(c.Key)
	for i, atMs := 0, span.EarliestMs; atMs <= span.LatestMs; i++ {
		s := k.seatAt(atMs)
		if i == len(payment.tabs) || s == nil || !s.covers(env) {
			return payment, false
		}
		most := c.allowance(s)
		if c.Cost > most {
			return payment, false
		}
		t := s.tabFor(env, c.Key, hash)
		if t == nil || c.Cost > min(most-t.uncleared(), c.remaining(t)) {
			return payment, false
		}
		payment.tabs[i], atMs = t, s.window.EndMs
		payment.later = i > 0 && s.window.StartMs <= span.MiddleMs()
	}
	return payment, true
}

func (k *Keeper) pay(env *Env, c Charge, payment Payment) check.Verdict {
	span := env.span()
	verdict := check.Verdict{Limit: c.Limit, Receipt: check.Receipt{Taken: c.Cost, Paid: span}}
	for t := range payment.all {
		most := c.allowance(t.seat)
		t.spent += c.Cost
		env.Tally.Granted += c.Cost
		env.record(t, c.Cost, t == payment.counted())
		left := most - t.uncleared()
		if t.draw != nil {
			t.draw.Held -= c.Cost
			left = min(left, t.draw.free+t.draw.Held)
		}
		if 2*left <= most {
			k.reports.add(t, true)
		} else {
			t.seat.reportInTime(env, t)
		}
		if t.seat.window.StartMs <= span.MiddleMs() {
			verdict.Remaining, verdict.ResetAtMs = c.remaining(t), t.seat.window.EndMs
		}
	}
	if c.Remaining > 0 {
		verdict.Remaining = c.Remaining - c.Cost
	}
	return verdict
}

// Refund returns up to amount of a payment to the windows that are still open, and says how much.
func (k *Keeper) Refund(env *Env, payment Payment, amount int64) (refunded int64) {
	for t := range payment.all {
		if t.seat.window.EndMs <= env.span().EarliestMs {
			continue
		}
		back := t.refund(min(amount, t.refundable()))
		refunded, env.Tally.Returned = max(refunded, back), env.Tally.Returned+back
		env.record(t, -back, t == payment.counted())
		if t.refunded > t.refundReported {
			k.reports.add(t, true)
		}
		k.draws.addIfUneven(t)
		t.seat.settle()
	}
	if t := payment.counted(); refunded > 0 && t.seat.window.EndMs <= env.span().EarliestMs {
		// The call paid two windows, and counts in the one that has ended.
		env.record(t, -refunded, true)
	}
	return refunded
}

// Spent returns the key's tab in the present window, as a payment that can be refunded.
func (k *Keeper) Spent(env *Env, key string) (payment Payment) {
	if len(k.seats) > 0 {
		payment.tabs[0] = k.tabAt(key, env.span().MiddleMs())
	}
	return payment
}

// Used is what the key's tabs in a window have admitted, less refunds.
func (k *Keeper) Used(key string, window coordinator.Window) (used int64) {
	for _, s := range k.seats {
		if t := s.tabs[ledger.HashOf(key)]; t != nil && t.key == key && s.window == window {
			used += t.spent - t.refunded
		}
	}
	return used
}

// Flush has the key's tabs reported now, so that the ledger's next word on the key counts them.
func (k *Keeper) Flush(key string) {
	hash := ledger.HashOf(key)
	for _, s := range k.seats {
		if t := s.tabs[hash]; t != nil && t.spent > t.sent {
			k.reports.add(t, true)
		}
	}
}

// Mark prepares lease requests for Discount, as they leave.
func (k *Keeper) Mark(requests []wallet.Request) {
	for i := range requests {
		if t := k.tabAt(requests[i].Key, requests[i].Window.StartMs); t != nil {
			requests[i].TabRefunds, t.flags = t.refundReported, t.flags|leasing
		}
	}
}

// Discount tells the replies to leases what their keys' tabs have spent. A report and a
// lease can pass each other, so Free errs high: a call then asks again, and is not denied.
// Only spending that was never sent comes off it, and every refund that the reply may lack is added.
func (k *Keeper) Discount(requests []wallet.Request, replies []wallet.Reply) {
	for i := range requests {
		if t := k.tabAt(requests[i].Key, requests[i].Window.StartMs); t != nil {
			t.flags &^= leasing
			reply, lacking := &replies[i], t.refunded-min(t.refundReported, requests[i].TabRefunds)
			reply.Free, reply.OnTab = max(reply.Free-(t.spent-t.sent)+lacking, 0), t.spent-t.refunded
		}
	}
}

func (k *Keeper) tabAt(key string, instantMs int64) *tab {
	if s := k.seatAt(instantMs); s != nil {
		if t := s.tabs[ledger.HashOf(key)]; t != nil && t.key == key {
			return t
		}
	}
	return nil
}
