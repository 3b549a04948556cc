package stockledger_test

import (
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

// records holds one stock, and deletes nothing.
type records map[string]stockledger.Record

func (r records) Stock(_ coordinator.StockID, key string) stockledger.Record { return r[key] }
func (r records) CountStocks(coordinator.StockID) int64                      { return int64(len(r)) }

func (r records) PutStock(_ coordinator.StockID, key string, record stockledger.Record) {
	r[key] = record
}

func TestRecordsFromAWrongClockCountForNothingAfterItIsReset(t *testing.T) {
	const trueMs, yearMs, leaseMs, windowMs, limit = 1_800_000_000_000, 365 * 24 * 3600_000, 2000, 10_000, 12
	for _, id := range []coordinator.StockID{
		{Algorithm: coordinator.TokenBucket, WindowMs: windowMs}, {Algorithm: coordinator.SlidingWindow, WindowMs: windowMs}, {Algorithm: coordinator.Concurrency},
	} {
		for _, lostBefore := range []bool{false, true} {
			var meta ledger.Meta
			meta.Raise(coordinator.NewestLevel)
			stored, holder := records{}, coordinator.HolderID(0)
			send := func(nowMs int64, r coordinator.StockRequest) coordinator.StockReply {
				holder++
				r.Stock, r.Holder, r.Step, r.RefillUs = id, holder, 1, id.WindowMs*1000
				r.Stock.Policy, r.Terms = "api", coordinator.Terms{Limit: limit, HorizonMs: leaseMs, SetAside: coordinator.WholeLimit / 2}
				batch := coordinator.Batch{Stocks: []coordinator.StockRequest{r}}
				if _, err := ledger.Lease(&meta, &ledger.Books{}, &batch, ledger.Reading{NowMs: nowMs, Fresh: coordinator.NewEpoch(0, 1)}); err != nil {
					t.Fatal(err)
				}
				return stockledger.Lease(&meta, stored, &batch)[0]
			}
			take := func(nowMs int64) int64 {
				reply := send(nowMs, coordinator.StockRequest{Key: "key", Calls: []coordinator.Calls{{Cost: 1, Count: limit}}})
				return reply.Charged + reply.Granted
			}
			sit := func(nowMs int64) int64 {
				return send(nowMs, coordinator.StockRequest{Seat: coordinator.StockSeat{ID: holder + 1, Share: coordinator.WholeLimit / 2}}).Seat.Share
			}

			if lostBefore {
				meta.Fence(coordinator.FenceOrder{Action: coordinator.DeclareLoss}, ledger.Reading{NowMs: trueMs + yearMs/2, Fresh: coordinator.NewEpoch(0, 2)})
			}
			if share, taken := sit(trueMs+yearMs), take(trueMs+yearMs); share == 0 || taken != limit/2 {
				t.Fatalf("%v: on the wrong clock, the share is %d and %d was taken", id.Algorithm, share, taken)
			}
			meta.Fence(coordinator.FenceOrder{Action: coordinator.ResetClock}, ledger.Reading{NowMs: trueMs})
			if taken := take(trueMs + leaseMs); taken != 0 {
				t.Errorf("%v: %d was taken while the old leases may last", id.Algorithm, taken)
			}
			if taken := take(trueMs + leaseMs + coordinator.FenceMarginMs + id.WindowMs + 10); taken != limit {
				t.Errorf("%v: %d was taken once the fence and a refill had passed, want %d", id.Algorithm, taken, limit)
			}
			if taken, share := take(trueMs+10*windowMs), sit(trueMs+10*windowMs); taken != limit || share == 0 {
				t.Errorf("%v: much later %d was taken, and a new seat got the share %d", id.Algorithm, taken, share)
			}
		}
	}
}
