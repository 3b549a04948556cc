package fairmeter

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Pledge implements [meter.Pledger].
func (f *Meter) Pledge(receipt check.Receipt) []wallet.Request {
	env := f.lock()
	defer f.unlock(env)
	return f.member.Pledge(env, receipt)
}

// Redeem implements [meter.Pledger].
func (f *Meter) Redeem(key string, receipt check.Receipt, refunded int64, rebated bool) {
	env := f.lock()
	defer f.unlock(env)
	f.member.Redeem(env, key, receipt, refunded, rebated)
}

// Rebate implements [meter.Rebater].
func (f *Meter) Rebate(key string, window coordinator.Window, amount int64) {
	env := f.lock()
	defer f.unlock(env)
	f.member.Rebate(env, key, window, amount)
}
