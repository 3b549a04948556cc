package stockmem

import (
	"maps"
	"runtime"
	"strconv"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

var permits = coordinator.StockID{Policy: "api", Algorithm: coordinator.Concurrency}

// take takes a permit of a key, which is idle when the lease ends.
func take(s *Stocks, key string, nowMs, leaseMs int64) {
	s.Lease(&ledger.Meta{Level: coordinator.SeatsLevel, ClockMs: nowMs}, &coordinator.Batch{Stocks: []coordinator.StockRequest{{
		Stock: permits, Key: key, Holder: 1, Step: nowMs, Want: 1, Terms: coordinator.Terms{Limit: 1, HorizonMs: leaseMs},
	}}})
}

func filled(keys int) *Stocks {
	var s Stocks
	for key := range keys {
		take(&s, strconv.Itoa(key), 1, 1000+int64(key%7))
	}
	take(&s, "live", 1, 1_000_000)
	return &s
}

func contents(s *Stocks) map[string]stockledger.Record {
	all := map[string]stockledger.Record{}
	for _, records := range s.All() {
		maps.Insert(all, records)
	}
	return all
}

func TestASweepIsBoundedAndSparesLiveKeys(t *testing.T) {
	s := filled(sweepRecords + 100)
	take(s, "0", 500, 1_000_000)
	for _, step := range []struct{ nowMs, left int64 }{{1000, sweepRecords + 101}, {2000, 101}, {2000, 2}, {2000, 2}, {2_000_000, 0}} {
		if s.Expire(step.nowMs); s.CountStocks(permits) != step.left {
			t.Fatalf("at %d ms %d keys are left, want %d", step.nowMs, s.CountStocks(permits), step.left)
		}
	}
	if len(s.books) > 0 {
		t.Error("the stock outlived its records")
	}
}

func TestRequestsAloneKeepPaceWithAFlood(t *testing.T) {
	s := filled(0)
	for nowMs := int64(2); nowMs < 1000; nowMs++ {
		take(s, strconv.FormatInt(nowMs, 10), nowMs, 10)
	}
	if left := s.CountStocks(permits); left != 11 {
		t.Errorf("%d keys are left, want the 11 that are live", left)
	}
}

func TestACopyLoadedFromASnapshotSweepsTheSameKeys(t *testing.T) {
	source := filled(2 * sweepRecords)
	snapshot, before := source.Snapshot(), contents(source)
	var loaded Stocks
	for key, record := range before {
		loaded.PutStock(permits, key, record)
	}
	for _, s := range []*Stocks{source, &loaded} {
		take(s, "new", 2000, 1000)
		s.Expire(2000)
	}
	if !maps.Equal(contents(source), contents(&loaded)) || source.CountStocks(permits) != loaded.CountStocks(permits) {
		t.Error("the two copies differ")
	}
	if !maps.Equal(contents(&snapshot), before) {
		t.Error("the snapshot changed with its source")
	}
}

func TestSweptKeysGiveTheirMemoryBack(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	empty := heap()
	s := filled(20_000)
	full := heap()
	for range 10 {
		s.Expire(2000)
	}
	if kept := heap() - empty; s.CountStocks(permits) != 1 || kept > (full-empty)/20 {
		t.Errorf("%d keys keep %d of %d bytes", s.CountStocks(permits), kept, full-empty)
	}
}
