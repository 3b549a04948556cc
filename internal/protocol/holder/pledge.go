package holder

import (
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Pledge counts a receipt as another holder's spending, so that no refund here can give it
// back. It returns a look at each window that paid, or nil if some has been refunded already.
func (h *Holder) Pledge(env *Env, receipt check.Receipt) (looks []wallet.Request) {
	for a := range h.wallet.All {
		if touches(a, receipt.Paid) && a.Spent < receipt.Taken {
			return nil
		}
	}
	for a := range h.wallet.All {
		if touches(a, receipt.Paid) {
			a.Spent -= receipt.Taken
			looks = append(looks, a.Look(env.books()))
		}
	}
	return looks
}

// Redeem undoes Pledge, for all but what has been refunded elsewhere.
func (h *Holder) Redeem(receipt check.Receipt, refunded int64) {
	for a := range h.wallet.All {
		if touches(a, receipt.Paid) {
			a.Spent, a.Free = a.Spent+receipt.Taken-refunded, a.Free+refunded
		}
	}
}
