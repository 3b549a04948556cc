package meter

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Pledger is a payer whose credit another process can refund, to the escrow's balance or the ledger.
type Pledger interface {
	// Pledge gives up the payer's own right to refund a receipt, or returns nil. It returns a
	// look at each window that paid, by the route that the window's credit came.
	Pledge(receipt check.Receipt) []wallet.Request
	// Redeem takes that right back, for all but what was refunded elsewhere. rebated says
	// that another process has passed the refund to its [Rebater].
	Redeem(key string, receipt check.Receipt, refunded int64, rebated bool)
}

// Rebater is a meter that counts a key's use apart from its credit.
type Rebater interface {
	// Rebate takes a refund off use that a process which is gone had counted.
	Rebate(key string, window coordinator.Window, amount int64)
}

// StockPayer is the payer of a bucket or a sliding window, whose ledger takes a refund from any process.
type StockPayer interface {
	// HandOver sends the ledger all that this process has spent of a key by itself. The channel is
	// closed once the ledger has it, which may be never.
	HandOver(key string) <-chan struct{}
	// Keep says that an amount of a receipt will never be undone. Only then can [Meter.Refund] give it back.
	Keep(key string, receipt check.Receipt, amount int64)
}
