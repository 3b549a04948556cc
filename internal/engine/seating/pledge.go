package seating

import (
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Pledge implements [meter.Pledger].
func (p *payer) Pledge(receipt check.Receipt) []wallet.Request {
	defer p.allowances.unlock()
	return p.allowances.keeper.Pledge(p.allowances.lock(), p.payment, receipt.Taken)
}

// Redeem implements [meter.Pledger].
func (p *payer) Redeem(_ string, receipt check.Receipt, refunded int64, _ bool) {
	p.allowances.mu.Lock()
	defer p.allowances.mu.Unlock()
	p.allowances.keeper.Redeem(p.payment, receipt.Taken-refunded)
}

// Pledge implements [meter.Pledger].
func (c *drawnCall) Pledge(receipt check.Receipt) []wallet.Request {
	return (&payer{c.allowances, c.Payment}).Pledge(receipt)
}

// Redeem implements [meter.Pledger].
func (c *drawnCall) Redeem(key string, receipt check.Receipt, refunded int64, rebated bool) {
	(&payer{c.allowances, c.Payment}).Redeem(key, receipt, refunded, rebated)
}
