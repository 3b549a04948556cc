package fair

import (
	"github.com/tranche/tranche/internal/protocol/check"
)

// Refund undoes up to amount of a receipt, and says how much went back. A receipt
// from a window that is no longer the present one gets nothing.
func (m *Member) Refund(env Env, name string, receipt check.Receipt, amount int64) int64 {
	amount = min(amount, receipt.Taken)
	if m.leaving() {
		a := m.credit.wallet.At(receipt.Paid.EarliestMs)
		if a == nil || a.Window.EndMs <= env.span().EarliestMs {
			return 0
		}
		defer m.tidy(env)
		amount = a.Refund(amount)
		m.record(name, a.Window, -amount)
		return amount
	}
	if !m.advance(env) || !m.window.Contains(receipt.Paid.EarliestMs) {
		return 0
	}
	return m.refund(env, name, amount)
}

// RefundUsed undoes up to amount of what a tenant has used here in the present
// window, and says how much went back.
func (m *Member) RefundUsed(env Env, name string, amount int64) int64 {
	if m.leaving() || !m.advance(env) {
		return 0
	}
	if m.table.byName[name] == nil {
		amount = min(amount, m.table.overflowSpends[IDOf(name)])
	}
	return m.refund(env, name, amount)
}

func (m *Member) refund(env Env, name string, amount int64) int64 {
	t, a := m.table.serving(name), m.credit.present
	if t == nil {
		return 0
	}
	m.recallCredit()
	m.recallLoans(t)
	m.gossip.rouse(env)
	amount = a.Refund(min(amount, m.paidBy(t)))
	m.count(t, name, a, -amount)
	m.unuse(t, name, amount)
	m.giveBack(env, a, a.Held-a.waiting-a.atRisk-a.advance)
	m.credit.wallet.Tidy(m.books(env))
	return amount
}

// unuse takes an amount off a tenant's use.
func (m *Member) unuse(t *tenant, name string, amount int64) {
	t.used -= amount
	t.forgive(amount)
	m.table.noteSpend(t, name, -amount)
}
