package sim

import (
	"encoding/binary"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/ideal"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/part"
)

// stockCall is one check or permit.
type stockCall struct {
	part.Call
	agent *agent
	entry *stockEntry
	// seen is all that the judge is told. Its cost is 0 unless the call was admitted.
	seen      ideal.Call
	expiresAt clock.Mono
	// seated says that the key had an allowance when the call began.
	seated, done bool
}

func (a *agent) call(key string, ask check.Ask) *stockCall {
	c := &stockCall{agent: a, entry: a.entry(key), seen: ideal.Call{Began: a.stocks.instant()}}
	a.stocks.made = append(a.stocks.made, c)
	a.whenRunning(func() {
		a.wantSeat()
		p := a.terms.policy
		c.seated = a.env(c.entry).Allowance.Credits > 0
		// Most calls try the warm path. The rest get a receipt, as in a transaction.
		if a.world.chance(0.7) {
			if _, _, ok := c.entry.holder.Admit(a.now(), ask.Cost, a.sitter.Until(p), p.Memory()); ok {
				c.finish(ask.Cost)
				return
			}
		}
		c.take(ask)
	})
	return c
}

func (c *stockCall) take(ask check.Ask) {
	a, h := c.agent, &c.entry.holder
	a.step(c.entry, func(env *part.Env) {
		if ask.Cost > env.Size && !ask.Partial {
			ask.Cost = 0
		}
		var outcome part.Outcome
		c.Call, outcome = h.Take(env, ask, false)
		switch c.Waker = c; outcome {
		case part.Decided:
			c.Wake()
		case part.MustDraw:
			c.draw(env)
		case part.MustWait:
			h.Wait(&c.Call)
			tenths := pick(a.world, 19, 19, 19, c.impatience())
			a.after(patience(a.link.RoundTrip)*time.Duration(tenths)/10, c.giveUp)
		}
	})
}

// impatience is the tenths of its patience after which a caller may leave. Nobody does once the faults are over.
func (c *stockCall) impatience() int64 {
	if w := c.agent.world; w.faulty() {
		return w.rand.Int64N(4)
	}
	return 19
}

func (c *stockCall) giveUp() {
	if !c.done {
		c.agent.step(c.entry, func(env *part.Env) { c.entry.holder.Cancel(env, &c.Call) })
		if !c.done {
			c.Wake()
		}
	}
}

func (c *stockCall) draw(env *part.Env) {
	a := c.agent
	draw := a.sitter.Draw(env, c.Cost)
	a.visitEscrow([]coordinator.StockRequest{draw.Request}, func(reply drawReply, ok bool) {
		a.step(c.entry, func(env *part.Env) {
			if ok && a.sitter.Honours(&draw, reply.epoch) && c.entry.holder.Drawn(env, &c.Call, &reply.stocks[0]) {
				c.Wake()
			}
		})
		if ask := c.Ask; !c.done {
			ask.Leased = true
			c.take(ask)
		}
	})
}

// Wake implements [check.Waker].
func (c *stockCall) Wake() {
	a, w := c.agent, c.agent.stocks
	switch taken := c.Verdict.Receipt.Taken; {
	case taken > 0 && w.chosen.Algorithm == coordinator.Concurrency:
		c.done = true
		a.after(0, c.issuePermit)
	case taken == 0 || !w.faulty() || !w.chance(w.chosen.Refunds):
		c.finish(taken)
	case w.chance(0.5):
		// Another check of its transaction was denied, so the caller never sees this admission.
		c.finish(0)
		c.Verdict.Receipt.Unseen = true
		a.after(w.between(0, pick(w.world, time.Millisecond, tripTimeout)), func() { c.undo(taken) })
	default:
		c.finish(taken)
		a.after(w.between(0, 2*time.Second), c.refund)
	}
}

func (c *stockCall) finish(taken int64) {
	w := c.agent.stocks
	c.seen.Cost, c.seen.Ended, c.done = taken, w.instant(), true
	if taken > 0 && c.seated && c.Verdict.Receipt.From != check.FromPool {
		w.report.OnAllowance++
	}
	_ = binary.Write(w.digest, binary.LittleEndian, []int64{taken, int64(w.now)}) // A hash never fails.
}

func (c *stockCall) undo(amount int64) {
	c.agent.step(c.entry, func(env *part.Env) { c.entry.holder.Undo(env, c.Verdict.Receipt, amount) })
}

func (c *stockCall) refund() {
	w, amount := c.agent.stocks, 1+c.agent.world.rand.Int64N(c.seen.Cost)
	c.seen.Refunds = []ideal.Refund{{Began: w.instant(), Ended: w.instant(), Amount: amount}}
	c.entry.refunded = append(c.entry.refunded, c)
	c.undo(amount)
}

// dateRefunds tells the judge that the refunds in a new step may reach the ledger until its deadline.
func (a *agent) dateRefunds(e *stockEntry, request *coordinator.StockRequest) {
	if left := time.Duration(request.RefundByMs-unixMs(a.world.now)) * time.Millisecond; len(request.Refunds) > 0 {
		for _, c := range e.refunded {
			c.seen.Refunds[0].Ended = a.stocks.instant().Add(max(left, 0))
		}
	}
	e.refunded = nil
}

func (c *stockCall) issuePermit() {
	a, w := c.agent, c.agent.stocks
	c.finish(c.Verdict.Receipt.Taken)
	c.extend()
	c.work(a.now().Add(w.between(0, 2*w.chosen.TTL)), w.chance(0.2))
}

// extend promises the permit for a ttl, or for as long as the lease covers it.
func (c *stockCall) extend() {
	a, w := c.agent, c.agent.stocks
	until := a.now().Add(a.terms.policy.TTL)
	if w.planted != PermitPastLease {
		until = min(until, c.entry.holder.CoveredUntil())
	}
	if until > c.expiresAt {
		c.expiresAt, c.seen.HeldUntil = until, w.instant().Add(time.Duration(float64(until.Sub(a.now()))/a.rate))
	}
}

// work renews the permit until its release. A caller that has died lets it expire.
func (c *stockCall) work(until clock.Mono, dead bool) {
	a, taken := c.agent, c.Verdict.Receipt.Taken
	next := c.expiresAt
	if !dead {
		next = min(next, until, a.now().Add(a.terms.policy.TTL/3))
	}
	a.afterOwn(next.Sub(a.now()), func() {
		switch now := a.now(); {
		case now >= c.expiresAt:
			c.undo(taken)
		case now >= until:
			c.seen.HeldUntil = a.stocks.instant()
			c.undo(taken)
		default:
			c.extend()
			c.work(until, dead)
		}
	})
}
