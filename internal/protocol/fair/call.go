package fair

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Call is a check that has to wait.
type Call struct {
	// The driver sets Waker. The verdict's Limit is the tenant's cap.
	check.Call

	name string
	// account is nil until the call has been charged to a tenant, for `cost`.
	account *account
	tenant  *tenant
	cost    int64
	// noted: the call is already part of its tenant's demand.
	noted bool
}

// Admit is a short cut for Try. It admits a known tenant's call that is within
// its forecast and cap and is covered by held credit, and otherwise changes nothing.
// It never leaves the driver anything to do.
func (m *Member) Admit(env Env, name string, cost int64) (limit, remaining, resetAtMs int64, admitted bool) {
	return m.admitKnown(env, m.table.byName[name], cost, 0)
}

func (m *Member) admitKnown(env Env, t *tenant, cost, capsEndMs int64) (limit, remaining, resetAtMs int64, admitted bool) {
	a := m.credit.present
	if t == nil || t.blocked || t.capped && capsEndMs != m.window.EndMs || cost <= 0 || m.leaving() || m.shares.stale && m.table.calls >= m.shares.replanAfter {
		return 0, 0, 0, false
	}
	m.shares.refresh(t)
	span := env.span()
	if cost > min(t.cap, t.halfway)-t.used-t.lent || cost > a.Held-max(a.waiting, a.lowWater) || t.now.sum+float64(cost+t.lent) > t.alarm ||
		span.EarliestMs < m.window.StartMs || span.LatestMs >= m.window.EndMs {
		return 0, 0, 0, false
	}
	m.table.calls, m.table.lastCall = m.table.calls+1, env.Now
	t.record(cost, m.position(span.LatestMs))
	t.used, t.unrecorded = t.used+cost, t.unrecorded+cost
	m.credit.pay(a, cost)
	return m.limitOf(t), t.headroom(), m.window.EndMs, true
}

// Try sets a call's verdict, or queues the call and returns it. It allocates only
// to queue a call or to enter a tenant.
func (m *Member) Try(env Env, name string, ask check.Ask, verdict *check.Verdict) *Call {
	call := Call{Call: check.Call{Ask: ask}, name: name}
	if m.place(env, &call) {
		*verdict = call.Verdict
		return nil
	}
	queued := call
	m.waiting.Add(&queued)
	return &queued
}

// Unsettled reports whether the driver may have something to do after a Try.
// It is cheaper than asking what.
func (m *Member) Unsettled(env Env) bool {
	for a := range m.credit.wallet.All {
		if !a.Settled() {
			return true
		}
	}
	return m.waiting.Len() > 0 || m.gossip.hastened || m.leaving() || m.credit.env.Tally != wallet.Tally{} || m.WantsTrip(env)
}

// place decides a call and returns true, or leaves it ready to wait.
func (m *Member) place(env Env, c *Call) bool {
	t := m.table.byName[c.name]
	m.recallLoans(t)
	if m.refuseBlocked(c, t) {
		return true
	}
	if t != nil && t.blocked {
		m.follow(env, t) // The block has just ended.
	}
	m.gossip.rouse(env)
	if m.leaving() || !m.gossip.informed || !env.Link.Clock.Known() {
		c.Verdict.Reason = check.Unavailable
		return m.leaving() || env.Link.Down && !env.Link.Clock.Known() || m.waiting.Full()
	}
	span := env.span()
	if span.LatestMs >= m.window.EndMs || span.LatestMs < m.window.StartMs {
		m.advance(env)
		t = m.table.byName[c.name]
	}
	cost := c.Cost
	if cost == 0 {
		m.look(env, c, t)
		return true
	}
	position := m.position(span.LatestMs)
	if t == nil {
		if t = m.table.enter(c.name, position); t.blocked && m.refuseBlocked(c, t) {
			return true
		}
		m.recallLoans(t) // Several spellings of a path share its entry.
	}
	if !c.noted {
		c.noted, m.table.lastCall = true, env.Now
		m.table.calls++
		t.record(cost, position)
		if t.now.sum > t.alarm {
			m.surge(env, t)
		}
	}
	if m.shares.stale && m.table.calls >= m.shares.replanAfter {
		m.plan(env)
	} else if m.outspendsPlan(t, c.Ask) {
		m.planAgain(env, t)
	}
	m.shares.refresh(t)
	return m.charge(env, c, t, span)
}

// charge denies a call, or counts it against its tenant and admits it if it can.
func (m *Member) charge(env Env, c *Call, t *tenant, span clock.Span) bool {
	a, cost := m.credit.present, c.Cost
	shortage, obtainable := a.obtainable(env)
	if m.shares.alone != (shortage != check.OverLimit) {
		m.plan(env)
	}
	// A call over its cap recalls no credit, so a flood of them does not slow the other tenants.
	if _, fits := m.shares.fit(t, cost); fits || c.Partial || shortage != check.OverLimit {
		m.recallCredit()
	}
	available := obtainable + a.Held - a.waiting
	if c.Partial {
		cost = max(min(cost, max(t.cap-t.used, m.shares.spareFor(t)), available), 1)
	}
	borrowed, fits := m.shares.fit(t, cost)
	switch {
	case !fits && shortage == check.OverLimit:
		m.answer(c, t, a, m.overCap(t), 0)
		if t.paced && float64(t.used+t.usedElsewhere+cost) <= t.share {
			c.Verdict.RetryAfter = m.lookahead(env)
		}
		return true
	case !fits, cost > available:
		m.answer(c, t, a, shortage, 0)
		c.Verdict.Remaining = min(c.Verdict.Remaining, max(available, 0))
		return true
	case m.waiting.Full():
		m.answer(c, t, a, check.Unavailable, 0)
		return true
	case t.deferredIn == m.pass || m.needsNews(env, t, cost):
		t.deferredIn = m.pass
		// The pause keeps a call that still lacks its news from asking in a tight loop.
		m.gossip.hurryTo(max(env.Now, m.gossip.absorbedAt.Add(time.Millisecond)))
		return false
	}
	m.shares.spare -= borrowed
	if t.used += cost; t.used > t.halfway {
		t.halfway = coordinator.MaxTotal
		m.announce(env)
	}
	c.account, c.tenant, c.cost = a, t, cost
	if cost <= a.Held-a.waiting && (span.EarliestMs >= a.Window.StartMs || m.payBefore(a, span, cost)) {
		m.admit(env, c)
		return true
	}
	a.waiting += cost
	if a.waiting > a.Held {
		a.Due = true
		if a.Spent+a.waiting > 2*a.spentAtExchange && m.gossip.failures == 0 {
			// A member that doubles its spending first hears of the others, so a burst cannot take their shares.
			m.gossip.announced = false
			m.gossip.hurry(env)
		}
		m.quicken(env)
	}
	return false
}

// needsNews reports whether a call that fits should first wait for an exchange.
func (m *Member) needsNews(env Env, t *tenant, cost int64) bool {
	if m.shares.awaitsReservations(env, t, cost) {
		return true
	}
	// Going past this member's own part rests on what other members have admitted, which may be old news.
	return cost > t.cap-t.widened-t.used && len(t.remote) > 0 && env.Now.Sub(m.gossip.absorbedAt) > 2*m.tick()+env.Link.RoundTrip
}

// payBefore spares a call the wait for a boundary, by also paying the window
// that is ending out of credit that no call could use any more.
func (m *Member) payBefore(a *account, span clock.Span, cost int64) bool {
	for before := range m.credit.wallet.All {
		if before.Window.EndMs == a.Window.StartMs && before.Window.Contains(span.EarliestMs) && cost <= before.Held-before.waiting {
			before.Spend(cost)
			return true
		}
	}
	return false
}

// admit pays for a call that was charged to its tenant.
func (m *Member) admit(env Env, c *Call) {
	m.credit.pay(c.account, c.cost)
	m.count(c.tenant, c.name, c.account, c.cost)
	if c.account == m.credit.present {
		m.table.noteSpend(c.tenant, c.name, c.cost)
	}
	reason := check.Admitted
	if c.cost < c.Cost {
		if reason, _ = c.account.obtainable(env); reason == check.OverLimit && c.tenant.used >= c.tenant.cap {
			reason = m.overCap(c.tenant)
		}
	}
	m.answer(c, c.tenant, c.account, reason, c.cost)
}

// overCap is the reason for a call that does not fit its tenant's cap.
func (m *Member) overCap(t *tenant) check.Reason {
	if t.cap+t.elsewhere < min(m.limit, t.ceiling) {
		return check.OverShare
	}
	return check.OverLimit
}

// limitOf is a verdict's Limit: what the tenant may use at all members together.
func (m *Member) limitOf(t *tenant) int64 { return min(t.cap+t.elsewhere, m.limit) }

func (m *Member) answer(c *Call, t *tenant, a *account, reason check.Reason, taken int64) {
	v := &c.Verdict
	v.Reason, v.ResetAtMs = reason, a.Window.EndMs
	v.Receipt = check.Receipt{Taken: taken, Paid: clock.Span{EarliestMs: a.Window.StartMs, LatestMs: a.Window.StartMs}}
	v.Limit, v.Remaining = m.limitOf(t), t.headroom()
}

// look answers a cost of zero. It enters no tenant and reserves nothing.
func (m *Member) look(env Env, c *Call, t *tenant) {
	if t == nil {
		t = m.table.serving(c.name)
	}
	m.recallCredit()
	m.recallLoans(t)
	if t == nil || t.now.calls == 0 && !m.shares.countsForecasts() {
		name := tenantpath.Clean(c.name, m.policy.Separator)
		t = &tenant{node: node{id: IDOf(name), name: name}}
		m.table.attach(t, false)
		if known := m.table.byID[t.id]; known != nil {
			t.remote, t.used = known.remote, known.used
		}
		m.table.weigh(t)
		m.shares.capNewcomer(t)
	} else {
		m.shares.refresh(t)
	}
	a := m.credit.present
	shortage, obtainable := a.obtainable(env)
	m.answer(c, t, a, check.Admitted, 0)
	c.Verdict.Remaining = min(c.Verdict.Remaining, a.Held+obtainable)
	if shortage != check.OverLimit && a.Held == 0 {
		c.Verdict.Reason = shortage
	}
}
