package fair

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// serve decides the waiting calls that can be decided, and wakes them.
func (m *Member) serve(env Env) {
	if m.pass++; m.waiting.Len() > 0 {
		m.recallCredit()
	}
	for a := range m.credit.wallet.All {
		a.waiting = 0
	}
	m.waiting.Serve(func(c *Call) bool { return m.settle(env, c) })
}

func (m *Member) settle(env Env, c *Call) bool {
	a := c.account
	if a == nil {
		return m.place(env, c)
	}
	m.recallLoans(c.tenant)
	if m.refuseBlocked(c, c.tenant) {
		m.uncharge(c, c.cost)
		return true
	}
	shortage, obtainable := a.obtainable(env)
	if c.Partial && !m.leaving() {
		m.uncharge(c, c.cost-min(c.cost, max(a.Held-a.waiting+obtainable, 1)))
	}
	switch lacking := c.cost - (a.Held - a.waiting); {
	case m.leaving():
	case lacking <= 0 && m.gossip.announced && env.span().EarliestMs >= a.Window.StartMs:
		m.admit(env, c)
		return true
	case lacking <= 0 || lacking <= obtainable && a.Outcome != coordinator.WindowOver:
		a.waiting += c.cost
		a.Due = a.Due || lacking > 0
		return false
	case a == m.credit.present && a.Outcome != coordinator.WindowOver:
		m.uncharge(c, c.cost)
		m.answer(c, c.tenant, a, shortage, 0)
		c.Verdict.Remaining = min(c.Verdict.Remaining, max(a.Held-a.waiting+obtainable, 0))
		return true
	}
	// The call's window is over, so it tries the present one.
	m.uncharge(c, c.cost)
	c.account, c.noted = nil, false
	return m.place(env, c)
}

func (m *Member) uncharge(c *Call, amount int64) {
	if c.cost -= amount; c.account == m.credit.present {
		c.tenant.used -= amount
	}
}

// Cancel gives a waiting call the verdict Unavailable without waking it. It
// returns false if the call already has a verdict.
func (m *Member) Cancel(c *Call) bool {
	if !c.Cancel() {
		return false
	}
	c.Verdict = check.Verdict{Reason: check.Unavailable}
	if a := c.account; a != nil {
		m.recallLoans(c.tenant)
		a.waiting -= c.cost
		m.uncharge(c, c.cost)
		m.answer(c, c.tenant, a, check.Unavailable, 0)
	}
	// An outage setting must not admit a tenant that was blocked while it waited.
	m.refuseBlocked(c, nil)
	return true
}

// Tick serves the calls that were waiting for a window to start.
func (m *Member) Tick(env Env) {
	if !m.leaving() {
		m.advance(env)
		m.serve(env)
	} else if env.Link.Clock.Known() {
		m.tidy(env)
	}
}

// TickAt returns when Tick is next needed, or [clock.Never].
func (m *Member) TickAt(env Env) clock.Mono {
	_, at := m.credit.wallet.NextReport(m.books(env))
	for a := range m.credit.wallet.All {
		if a.waiting > 0 && env.span().EarliestMs < a.Window.StartMs {
			at = min(at, env.Link.Clock.HasReached(a.Window.StartMs))
		} else if a.waiting > 0 && a.waiting <= a.Held && m.gossip.announced {
			return env.Now
		}
	}
	return at
}
