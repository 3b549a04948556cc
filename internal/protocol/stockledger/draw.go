package stockledger

import (
	"fmt"

	"github.com/tranche/tranche/coordinator"
)

// Draws reduces requests to what an escrow counts, and validates them. A draw has no lease,
// so its account is gone by the next request, and a repeat counts again.
func Draws(requests []coordinator.StockRequest) ([]coordinator.StockRequest, error) {
	draws := make([]coordinator.StockRequest, len(requests))
	for i := range requests {
		r := &requests[i]
		if r.Stock.Algorithm == coordinator.Concurrency {
			return nil, fmt.Errorf("%w: stock %d: a concurrency limit has no allowance to draw on", coordinator.ErrInvalid, i)
		}
		draws[i] = coordinator.StockRequest{
			Stock: r.Stock, Key: r.Key, Holder: 1, Step: 1, Calls: r.Calls,
			Terms: coordinator.Terms{Limit: r.Terms.Limit, MaxKeys: r.Terms.MaxKeys}, RefillUs: r.RefillUs,
		}
	}
	if err := (&coordinator.Batch{Stocks: draws}).Validate(); err != nil {
		return nil, err
	}
	return draws, nil
}
