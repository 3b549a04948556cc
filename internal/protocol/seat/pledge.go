package seat

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

func (t *tab) refundable() int64 { return t.spent - t.refunded - t.seat.pledged[t] }

// Pledge keeps any refund here from giving back an amount of a payment, as another process may.
// It returns a look at each window that paid, or nil if some has been refunded already.
func (k *Keeper) Pledge(env *Env, payment Payment, amount int64) (looks []wallet.Request) {
	for t := range payment.all {
		if t.refundable() < amount {
			return nil
		}
	}
	for t := range payment.all {
		if t.seat.pledged == nil {
			t.seat.pledged = map[*tab]int64{}
		}
		t.seat.pledged[t] += amount
		look := coordinator.Request{Policy: env.Policy.Name, Key: t.key, Window: t.seat.window, Terms: env.Policy.Terms}
		look.Terms.Limit = env.Policy.LimitOf(t.key)
		looks = append(looks, wallet.Request{Request: look})
	}
	return looks
}

// Redeem undoes an amount of a Pledge.
func (k *Keeper) Redeem(payment Payment, amount int64) {
	for t := range payment.all {
		if t.seat.pledged[t] -= amount; t.seat.pledged[t] == 0 {
			delete(t.seat.pledged, t)
		}
	}
}
