package fair

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Refund leaves alone what is pledged.
func (a *account) Refund(amount int64) int64 { return a.Account.Refund(min(amount, a.Spent-a.pledged)) }

// Pledge keeps any refund here from giving a receipt back, as another process may. It stays
// in the member's reports. The result is a look at the window, or nil if that cannot be done.
func (m *Member) Pledge(env Env, receipt check.Receipt) []wallet.Request {
	m.recallCredit()
	a := m.credit.wallet.At(receipt.Paid.EarliestMs)
	if a == nil || a.Spent-a.pledged < receipt.Taken {
		return nil
	}
	a.pledged += receipt.Taken
	return []wallet.Request{a.Look(m.books(env))}
}

// Redeem undoes Pledge. It takes what was refunded elsewhere off the tenant's
// use. If another member has been given that as a rebate, this one goes on reporting it.
func (m *Member) Redeem(env Env, name string, receipt check.Receipt, refunded int64, rebated bool) {
	m.recallCredit()
	present := !m.leaving() && m.advance(env) && m.window.Contains(receipt.Paid.EarliestMs)
	a := m.credit.wallet.At(receipt.Paid.EarliestMs)
	if a == nil {
		return
	}
	a.pledged, a.Spent = a.pledged-receipt.Taken, a.Spent-refunded
	if t := m.table.serving(name); t != nil && present && refunded > 0 {
		m.recallLoans(t)
		m.gossip.rouse(env)
		back := min(refunded, m.paidBy(t))
		if m.unuse(t, name, back); rebated {
			t.rebated += back
		}
		a.balance, a.refused = a.balance+refunded, 0
	}
}

// Rebate takes a refund off a tenant's use when the member that reported the use is gone.
// It goes in this member's reports until the window ends.
func (m *Member) Rebate(env Env, name string, window coordinator.Window, amount int64) {
	if m.leaving() || !m.advance(env) || m.window != window {
		return
	}
	t := m.table.byName[name]
	if t == nil {
		t = m.table.enter(name, m.position(env.span().LatestMs))
	}
	t.rebate, t.posted.made, m.table.lastCall = min(t.rebate+amount, coordinator.MaxLimit), false, env.Now
	m.gossip.rouse(env)
	m.plan(env)
}

// applyRebates sets all members' rebates on a tenant against what the others report of it, the silent ones first.
func (m *Member) applyRebates(t *tenant) {
	left := float64(t.rebate - t.rebated)
	for i := range t.remote {
		if c := &t.remote[i]; c.windowMs == m.window.StartMs {
			left, c.refunded = left+c.rebate, 0
		}
	}
	for _, silent := range [...]bool{true, false} {
		for i := 0; i < len(t.remote) && left > 0; i++ {
			if c := &t.remote[i]; c.windowMs == m.window.StartMs && c.peer.silent == silent {
				c.refunded = min(left, c.used)
				left -= c.refunded
			}
		}
	}
}
