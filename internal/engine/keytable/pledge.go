package keytable

import (
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Pledge implements [meter.Pledger].
func (e *entry) Pledge(receipt check.Receipt) []wallet.Request {
	env := e.lock()
	defer e.unlock(env)
	return e.holder.Pledge(env, receipt)
}

// Redeem implements [meter.Pledger].
func (e *entry) Redeem(_ string, receipt check.Receipt, refunded int64, _ bool) {
	env := e.lock()
	defer e.unlock(env)
	e.holder.Redeem(receipt, refunded)
}
