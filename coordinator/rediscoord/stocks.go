package rediscoord

import (
	"context"
	"encoding/binary"

	"github.com/redis/go-redis/v9"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stockledger"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/shelf"
)

var _ shelf.StockReader = shelves{}

// partitionOfStock holds a stock's roster and all its keys, since every step reads both.
func (c *Coordinator) partitionOfStock(id coordinator.StockID) int {
	return c.store.PartitionOf(id.Policy, stockledger.RosterKey)
}

// beginLease starts a lease's message, with the stock requests whose indexes are in stocks.
// It also returns their Redis keys.
func (p *partition) beginLease(batch *coordinator.Batch, stocks []int, size int) (message []byte, keys []string) {
	if len(stocks) == 0 {
		return p.begin(callLease, batch.Seen, size), nil
	}
	const usualStockBytes = 256
	message = append(p.begin(callStocks, batch.Seen, size+len(stocks)*usualStockBytes), 0, 0, 0, 0)
	stocksAt := len(message)
	message, keys = redisledger.AppendStocks(message, p.Partition, batch.Stocks, stocks)
	binary.LittleEndian.PutUint32(message[stocksAt-4:], uint32(len(message)-stocksAt))
	return message, keys
}

func (s shelves) InspectStock(ctx context.Context, r *coordinator.StockRequest) (stockledger.Usage, error) {
	p := s.c.partitions[s.c.partitionOfStock(r.Stock)]
	keys := [...]string{r.Key, stockledger.RosterKey}
	var records [len(keys)]stockledger.Record
	err := p.Do(ctx, func(ctx context.Context, primary *redis.Client) error {
		values, err := primary.HMGet(ctx, redisledger.StockKey(p.Partition, r.Stock), keys[:]...).Result()
		for i := 0; err == nil && i < min(len(values), len(keys)); i++ {
			if stored, found := values[i].(string); found {
				records[i], err = stockledger.Parse(keys[i], []byte(stored))
			}
		}
		return err
	})
	if err != nil {
		return stockledger.Usage{}, err
	}
	meta, err := p.meta(ctx)
	if err != nil {
		return stockledger.Usage{}, err
	}
	return stockledger.Inspect(&meta, records[0], records[1], r, meta.ClockMs), nil
}
