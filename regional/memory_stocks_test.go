package regional

import (
	"errors"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// tenASecond asks for all of an allowance of 10.
func tenASecond(algorithm coordinator.Algorithm, key string) coordinator.StockRequest {
	return coordinator.StockRequest{
		Stock: coordinator.StockID{Policy: "p", Algorithm: algorithm, WindowMs: 1000}, Key: key,
		Calls: []coordinator.Calls{{Cost: 1, Count: 10}}, Terms: coordinator.Terms{Limit: 10}, RefillUs: 1_000_000,
	}
}

func drawStock(t *testing.T, m *Memory, r coordinator.StockRequest) StockDraw {
	t.Helper()
	draws, err := m.DrawStocks(t.Context(), 0, []coordinator.StockRequest{r})
	if err != nil {
		t.Fatal(err)
	}
	return draws[0]
}

func TestAnAllowanceComesBackByItsAlgorithm(t *testing.T) {
	for algorithm, charges := range map[coordinator.Algorithm][]int64{coordinator.TokenBucket: {10, 5, 5}, coordinator.SlidingWindow: {10, 0, 10}} {
		synctest.Test(t, func(t *testing.T) {
			m, r := NewMemory(), tenASecond(algorithm, "k")
			// None of these count.
			r.Holder, r.Step, r.Want, r.Terms.HorizonMs, r.Terms.SetAside = 7, 3, 10, 2000, coordinator.WholeLimit/2
			for i, want := range charges {
				first, repeat := drawStock(t, m, r), drawStock(t, m, r)
				if first.Charged != want || first.Granted != 0 || first.Epoch != m.epoch || repeat.Charged != 0 {
					t.Errorf("%v, draw %d: %+v and then %+v, want %d charged once", algorithm, i, first, repeat, want)
				}
				time.Sleep(520 * time.Millisecond)
			}
		})
	}
}

func TestIdleStocksLeaveMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const keys = 3 * sweepSlack
		m := NewMemory()
		capped := func(key int) coordinator.Outcome {
			r := tenASecond(coordinator.TokenBucket, strconv.Itoa(key))
			r.Terms.MaxKeys = keys
			return drawStock(t, m, r).Outcome
		}
		for key := range keys + 1 {
			if outcome := capped(key); (outcome == coordinator.TooManyKeys) != (key == keys) {
				t.Fatalf("key %d was %v", key, outcome)
			}
		}
		time.Sleep(2 * time.Second)
		capped(0)
		if outcome, left := capped(keys), len(m.stocks.idle); outcome != coordinator.Served || left < sweepSlack/2 || left > 2*sweepSlack {
			t.Errorf("after two sweeps a new key was %v, and %d records are left", outcome, left)
		}
		for second := range int64(2) {
			time.Sleep(time.Minute)
			if _, err := m.Overdraw(t.Context(), 1000*(second+1), Overdraft{Policy: "p", Window: coordinator.Window{EndMs: 9000}}); err != nil {
				t.Fatal(err)
			}
		}
		if len(m.stocks.idle)+len(m.stocks.stocks) > 0 {
			t.Errorf("%d records of %d stocks are left", len(m.stocks.idle), len(m.stocks.stocks))
		}
	})
}

func TestBadDrawsChangeNothing(t *testing.T) {
	m, permits := NewMemory(), tenASecond(coordinator.Concurrency, "k")
	permits.Stock.WindowMs = 0
	for _, bad := range []coordinator.StockRequest{permits, tenASecond(coordinator.FixedWindow, "k"), tenASecond(coordinator.TokenBucket, "")} {
		_, err := m.DrawStocks(t.Context(), 0, []coordinator.StockRequest{tenASecond(coordinator.TokenBucket, "k"), bad})
		if !errors.Is(err, coordinator.ErrInvalid) || len(m.stocks.idle) > 0 {
			t.Errorf("%+v gave %v and left %d records", bad, err, len(m.stocks.idle))
		}
	}
}
