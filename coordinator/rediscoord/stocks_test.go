package rediscoord

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/internal/store/shelf"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/redisfixture"
)

var bucket = coordinator.StockID{Policy: "api", Algorithm: coordinator.TokenBucket, WindowMs: hourMs}

// spend is a holder's first step with a bucket that fills in an hour.
func spend(key string, holder coordinator.HolderID, calls int64) coordinator.StockRequest {
	return coordinator.StockRequest{
		Stock: bucket, Key: key, Holder: holder, Step: 1, Calls: []coordinator.Calls{{Cost: 1, Count: calls}},
		Terms: coordinator.Terms{Limit: limit, HorizonMs: coordinator.BaseHorizonMs}, RefillUs: 1000 * hourMs,
	}
}

// stockSeat asks for a tenth, of a bucket that sets half aside.
func stockSeat(holder coordinator.HolderID) coordinator.StockRequest {
	r := spend("", holder, 1)
	r.Calls, r.Seat, r.Terms.SetAside = nil, coordinator.StockSeat{ID: holder, Share: tenth}, half
	return r
}

func leaseStocks(t *testing.T, c *Coordinator, requests ...coordinator.StockRequest) []coordinator.StockReply {
	t.Helper()
	result, err := c.Lease(t.Context(), coordinator.Batch{Region: "east", Stocks: requests})
	fleettest.Must(t, err)
	return result.Stocks
}

func TestAStockLivesAndFailsWithOnePartition(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2)
	var requests []coordinator.StockRequest
	for i := range 24 {
		r := spend(strconv.Itoa(i), 1, 10)
		r.Stock.Policy, r.Terms.MaxKeys = "p"+strconv.Itoa(i/3), 2
		requests = append(requests, r)
	}
	shardOf := func(i int) int { return c.owners[c.coord.partitionOfStock(requests[i].Stock)] }
	expectAll := func(onSecondShard coordinator.Outcome) {
		t.Helper()
		replies := leaseStocks(t, c.coord, requests...)
		for i := range requests {
			want := []coordinator.Outcome{coordinator.Served, coordinator.Served, coordinator.TooManyKeys}[i%3]
			if shardOf(i) == 1 && onSecondShard != coordinator.Served {
				want = onSecondShard
			}
			if reply := replies[i]; reply.Outcome != want || (reply.Charged == 10) != (want == coordinator.Served) {
				t.Errorf("request %d, on shard %d, got %+v, want %v", i, shardOf(i), reply, want)
			}
		}
	}
	expectAll(coordinator.Served)
	do(t, c.Shards[1][0].Redis, "FLUSHALL")
	for i := range requests {
		// The fence must outlast the test.
		requests[i].Terms.PastHorizonMs = hourMs
	}
	expectAll(coordinator.Fenced)
	c.Shards[1][0].Kill()
	expectAll(coordinator.Unavailable)

	lost := slices.IndexFunc(requests, func(r coordinator.StockRequest) bool { return c.owners[c.coord.partitionOfStock(r.Stock)] == 1 })
	if replies := leaseStocks(t, c.coord, requests[lost]); len(replies) != 1 || replies[0].Outcome != coordinator.Unavailable {
		t.Errorf("a batch for the failed shard alone got %+v", replies)
	}
}

func TestAClusterAtLevel1IgnoresStocks(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	c.coord.StartAt(coordinator.FirstLevel)
	if replies := leaseStocks(t, c.coord, spend("k", 1, 1)); replies != nil {
		t.Errorf("the replies are %+v", replies)
	}
	if keys := do(t, c.Shards[0][0].Redis, "KEYS", "*stock*"); keys != "" {
		t.Errorf("the keys %q were written", keys)
	}
}

func TestPlainLeasesDoNotLoadTheLuaOfStocks(t *testing.T) {
	url := fleettest.New(t).Redis().URL()
	leaseStocks(t, open(t, url), spend("k", 1, limit))
	store, err := redisstore.Open(url, redisstore.NewScript("coord", int(coordinator.NewestLevel),
		redisledger.Lua(), redisledger.SeatsLua(), redisledger.StocksLua(), "loadStocks = nil", metaLua, leaseLua, callsLua))
	fleettest.Must(t, err)
	c, err := start(t.Context(), store)
	fleettest.Must(t, err)
	defer c.Close()
	expect(t, c, need("k", 1, 1), coordinator.Served, 1)
	if _, err := c.Lease(t.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{spend("k", 2, 1)}}); err == nil {
		t.Error("a stock was served without its Lua")
	}
}

func TestOpensStocksAndRefusesNewerOnes(t *testing.T) {
	server := fleettest.New(t).Redis()
	const foreverMs = 1 << 44
	ids := []coordinator.StockID{bucket, {Policy: "api", Algorithm: coordinator.SlidingWindow, WindowMs: hourMs}, {Policy: "api", Algorithm: coordinator.Concurrency}}
	lasting := func(r coordinator.StockRequest, id coordinator.StockID) coordinator.StockRequest {
		r.Stock, r.Terms.HorizonMs, r.Terms.ResumeOnLoss, r.Terms.SetAside = id, foreverMs, true, half
		return r
	}
	holding := spend("ключ", 1<<63+1, 5)
	holding.Want = 60
	redisfixture.Load(t, server.Addr, "testdata/format2-stocks.txt", func() {
		c := open(t, server.URL())
		for _, id := range ids {
			leaseStocks(t, c, lasting(stockSeat(2), id), lasting(holding, id))
		}
	})

	c := open(t, server.URL())
	for _, id := range ids {
		poll, repeat := lasting(stockSeat(2), id), lasting(holding, id)
		poll.Seat.Seated = true
		replies := leaseStocks(t, c, poll, repeat)
		if seat := replies[0].Seat; seat.Share != tenth || len(seat.Recalls) != 1 || seat.Recalls[0].Key != ledger.HashOf(holding.Key) {
			t.Errorf("%v: the stored seat got %+v", id.Algorithm, replies[0])
		}
		usage, err := shelf.InspectStock(t.Context(), c, &repeat)
		if err != nil || replies[1].Granted != 60 || usage.Regions["east"] != 60 || usage.Withheld != 10 || usage.Seats != 1 || !usage.Recalled {
			t.Errorf("%v: the stored holder got %+v, with usage %+v and error %v", id.Algorithm, replies[1], usage, err)
		}
	}

	for _, key := range []string{"k", ""} {
		for stored, message := range map[string]string{
			"\x02 a later layout": "stock record version 2, and this release reads up to 1", "\x01 cut short": "stock record is damaged",
		} {
			r := lasting(spend("k", 1, 1), bucket)
			hash := redisledger.StockKey(c.partitions[0].Partition, bucket)
			do(t, server, "HSET", hash, key, stored)
			before := do(t, server, "HGETALL", hash)
			_, leaseErr := c.Lease(t.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{lasting(spend("other", 1, 1), bucket), r}})
			_, inspectErr := shelf.InspectStock(t.Context(), c, &r)
			for _, err := range []error{leaseErr, inspectErr} {
				if err == nil || !strings.Contains(err.Error(), message) || errors.Is(err, coordinator.ErrNewerFormat) != (stored[0] == 2) {
					t.Errorf("%q under the key %q gave %v", stored, key, err)
				}
			}
			if do(t, server, "HGETALL", hash) != before {
				t.Error("a refused batch was written")
			}
			do(t, server, "HDEL", hash, key)
		}
	}
}
