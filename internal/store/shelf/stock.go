package shelf

import (
	"context"
	"errors"
	"fmt"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

// ErrNoStocks says that a back end cannot report a stock.
var ErrNoStocks = errors.New("this back end does not report buckets, sliding windows or concurrency limits")

// StockReader is a [Store] whose back end serves stocks.
type StockReader interface {
	// InspectStock is [stockledger.Inspect] on the store's records and clock. The request is valid.
	InspectStock(ctx context.Context, r *coordinator.StockRequest) (stockledger.Usage, error)
}

// InspectStock reports one key as a request would find it, and changes nothing. It reads only
// the request's Stock, Key, Terms and RefillUs. Below feature level 2 every key is unused.
func InspectStock(ctx context.Context, backend coordinator.GlobalCoordinator, r *coordinator.StockRequest) (stockledger.Usage, error) {
	reader, ok := Of(backend).(StockReader)
	if !ok {
		return stockledger.Usage{}, ErrNoStocks
	}
	if r.Key == stockledger.RosterKey {
		return stockledger.Usage{}, fmt.Errorf("%w: the key is empty", coordinator.ErrInvalid)
	}
	batch := coordinator.Batch{Stocks: []coordinator.StockRequest{{Stock: r.Stock, Key: r.Key, Holder: 1, Terms: r.Terms, RefillUs: r.RefillUs}}}
	if err := batch.Validate(); err != nil {
		return stockledger.Usage{}, err
	}
	return reader.InspectStock(ctx, &batch.Stocks[0])
}
