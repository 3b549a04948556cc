package regional

import (
	"context"

	"github.com/tranche/tranche/coordinator"
)

// StockCounter is a [SeatCounter] that also counts for token buckets and sliding windows.
// Without it, each process takes a seat of its own under those.
type StockCounter interface {
	SeatCounter
	// DrawStocks serves requests as a coordinator would, on the escrow's own clock, from stocks
	// of their own. Terms.Limit is the key's allowance. Only Calls count, and a repeat counts again.
	DrawStocks(ctx context.Context, nowMs int64, requests []coordinator.StockRequest) ([]StockDraw, error)
}

// StockDraw answers one request of [StockCounter.DrawStocks].
type StockDraw struct {
	coordinator.StockReply
	// Epoch is that of the key's partition.
	Epoch coordinator.Epoch
}
