package redisescrow

import (
	"cmp"
	"context"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stockledger"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/regional"
)

// DrawStocks implements [regional.StockCounter]. These stocks have no seats, so on a
// Cluster their keys are spread over the partitions.
func (e *Escrow) DrawStocks(ctx context.Context, nowMs int64, requests []coordinator.StockRequest) ([]regional.StockDraw, error) {
	c := &call{kind: callDrawStocks, nowMs: nowMs}
	requests, err := stockledger.Draws(requests)
	if err = cmp.Or(err, c.validate()); err != nil {
		return nil, err
	}
	for i := range requests {
		requests[i].Terms.MaxKeys = e.store.KeyCap(requests[i].Terms.MaxKeys)
	}
	draws := make([]regional.StockDraw, len(requests))
	shares := e.store.Split(len(requests), func(i int) (policy, key string) { return requests[i].Stock.Policy, requests[i].Key })
	errs := e.store.Each(func(partition int) error {
		share := shares[partition]
		if len(share) == 0 {
			return nil
		}
		message, keys := redisledger.AppendStocks(e.begin(partition, c, len(share)), e.store.Partitions()[partition], requests, share)
		reply, epoch, err := e.exchange(ctx, partition, redisstore.Call{Keys: keys, Message: message})
		if err != nil {
			return err
		}
		clockMs := reply.Int()
		for _, i := range share {
			draws[i] = regional.StockDraw{StockReply: reply.StockReply(&requests[i], clockMs), Epoch: epoch}
		}
		return reply.Err()
	})
	if err := cmp.Or(errs...); err != nil {
		return nil, err
	}
	return draws, nil
}
