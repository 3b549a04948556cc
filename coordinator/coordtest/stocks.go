package coordtest

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/shelf"
)

var stockChecks = []struct {
	name string
	run  func(*stocker, coordinator.Backend)
}{
	{"grants stop at the limit, and a repeat adds nothing", boundsStock},
	{"a lease that ran out is not kept", expiresLeases},
	{"a declared loss fences", fencesStock},
	{"a batch of every kind is answered in order", answersMixedBatch},
	{"bad requests are refused", refusesBadStocks},
}

func runStockChecks(t *testing.T, backend coordinator.Backend) {
	for _, algorithm := range []coordinator.Algorithm{coordinator.TokenBucket, coordinator.SlidingWindow, coordinator.Concurrency} {
		run := func(name string, check func(*stocker, coordinator.Backend)) {
			t.Run(algorithm.String()+": "+name, func(t *testing.T) { check(&stocker{newCaller(t, backend), algorithm}, backend) })
		}
		// A concurrency limit has no seats.
		if algorithm != coordinator.Concurrency {
			run("a recalled key waits for its seat", recallsFromSeat)
		}
		for _, check := range stockChecks {
			run(check.name, check.run)
		}
	}
}

// hasStocks reports whether a back end answers for stocks. One that can inspect them must.
func hasStocks(t *testing.T, backend coordinator.Backend) bool {
	_, inspects := shelf.Of(backend).(shelf.StockReader)
	return inspects || (&stocker{newCaller(t, backend), coordinator.TokenBucket}).answered()
}

// stocker is a caller of one algorithm. Its leases outlast the test, and nothing that it spends comes back.
type stocker struct {
	*caller
	algorithm coordinator.Algorithm
}

// ask returns a holder's step with calls of cost 1.
func (s *stocker) ask(holder coordinator.HolderID, step, calls int64) coordinator.StockRequest {
	const yearMs = 365 * 24 * hourMs
	r := coordinator.StockRequest{
		Stock: coordinator.StockID{Policy: s.policy, Algorithm: s.algorithm}, Key: "key", Holder: holder, Step: step,
		Terms: coordinator.Terms{Limit: limit, HorizonMs: hourMs},
	}
	if s.algorithm != coordinator.Concurrency {
		r.Stock.WindowMs, r.RefillUs = yearMs, 1000*yearMs
	}
	if calls > 0 {
		r.Calls = []coordinator.Calls{{Cost: 1, Count: calls}}
	}
	return r
}

func (s *stocker) lease(batch coordinator.Batch) coordinator.Result {
	s.t.Helper()
	batch.Region = s.region
	result, err := s.coord.Lease(s.t.Context(), batch)
	if err != nil {
		s.t.Fatalf("Lease: %v", err)
	}
	return result
}

// answered asks for nothing, and reports whether there was a reply.
func (s *stocker) answered() bool {
	s.t.Helper()
	return len(s.lease(coordinator.Batch{Stocks: []coordinator.StockRequest{s.ask(1, 1, 0)}}).Stocks) > 0
}

func (s *stocker) steps(requests ...coordinator.StockRequest) []coordinator.StockReply {
	s.t.Helper()
	replies := s.lease(coordinator.Batch{Stocks: requests}).Stocks
	if len(replies) != len(requests) {
		s.t.Fatalf("%d stock requests got %d replies", len(requests), len(replies))
	}
	return replies
}

// gets checks the credit that a step adds, as a part or as charged calls.
func (s *stocker) gets(r coordinator.StockRequest, want int64) coordinator.StockReply {
	s.t.Helper()
	reply := s.steps(r)[0]
	if reply.Outcome != coordinator.Served || reply.Granted+reply.Charged != want {
		s.t.Fatalf("got %+v, want %d served, for %+v", reply, want, r)
	}
	return reply
}

// until repeats a try for as long as a loaded machine could need.
func (c *caller) until(what string, try func() bool) {
	c.t.Helper()
	for began := time.Now(); !try(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			c.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func boundsStock(s *stocker, backend coordinator.Backend) {
	first := s.ask(1, 1, 0)
	first.Want = 30
	for range 2 {
		s.gets(first, 30)
		s.gets(s.ask(2, 1, limit), 70)
	}
	nowMs := s.gets(s.ask(3, 1, 1), 0).NowMs

	wantOwed, wantHeld := int64(70), map[string]int64{s.region: 30}
	if s.algorithm == coordinator.Concurrency {
		wantOwed, wantHeld[s.region] = 0, limit
	}
	usage, err := shelf.InspectStock(s.t.Context(), backend, &first)
	if !errors.Is(err, shelf.ErrNoStocks) && (err != nil || usage.Owed != wantOwed || usage.Free != 0 || !maps.Equal(usage.Regions, wantHeld)) {
		s.t.Errorf("the key's usage is %+v, want %d owed and %v held; error %v", usage, wantOwed, wantHeld, err)
	}

	back, free := s.ask(1, 2, 0), int64(30)
	if s.algorithm != coordinator.Concurrency {
		back.Debts, free = []coordinator.Debt{{Amount: 10, Progress: 0.25, BackAtMs: nowMs + back.Stock.WindowMs}}, 20
	}
	s.gets(back, 0)
	s.gets(back, 0)
	if reply := s.steps(first)[0]; reply.Outcome == coordinator.Served {
		s.t.Errorf("a step that came after its successor got %+v", reply)
	}
	s.gets(s.ask(3, 2, limit), free)
}

func expiresLeases(s *stocker, _ coordinator.Backend) {
	brief := s.ask(1, 1, 0)
	brief.Want, brief.Terms.HorizonMs = 60, 20
	lease := s.gets(brief, 60)
	s.until("the lease has ended", func() bool { return s.steps(s.ask(9, 1, 0))[0].NowMs > lease.NowMs+lease.LeaseMs })
	// Permits end with the lease. Any other part may have been spent.
	free := int64(40)
	if s.algorithm == coordinator.Concurrency {
		free = limit
	}
	s.gets(s.ask(2, 1, limit), free)
	// A sliding window keeps the account, so that its holder can say what it spent.
	if brief.Step, brief.Hold = 2, 60; s.algorithm != coordinator.SlidingWindow && s.gets(brief, 0).Kept != 0 {
		s.t.Error("the holder kept its part")
	}
}

func recallsFromSeat(s *stocker, _ coordinator.Backend) {
	beside := func(step, calls int64) coordinator.StockRequest {
		r := s.ask(10, step, calls)
		r.Terms.SetAside = half
		return r
	}
	seat := beside(1, 0)
	seat.Key, seat.Holder, seat.Seat = "", 1, coordinator.StockSeat{ID: 1, Share: tenth}
	if reply := s.gets(seat, 0); reply.Seat.Share != tenth || reply.Seat.Seats != 1 || reply.LeaseMs <= 0 {
		s.t.Fatalf("the seat got %+v", reply)
	}
	seat.Seat.Seated = true
	s.gets(beside(1, 50), 50)
	if reply := s.gets(beside(2, 50), 40); reply.PauseMs <= 0 {
		s.t.Errorf("the key is not recalled: %+v", reply)
	}
	heard := s.gets(seat, 0).Seat
	if !slices.ContainsFunc(heard.Recalls, func(r coordinator.StockRecall) bool { return r.Key == ledger.HashOf("key") && r.PauseMs > 0 }) {
		s.t.Fatalf("the seat heard %+v", heard)
	}
	seat.Seat.Read = heard.Length
	s.gets(seat, 0)
	s.gets(beside(3, 50), 0)
	seat.Seat.Settled = heard.Length
	s.gets(seat, 0)
	s.gets(beside(4, 50), 10)
}

func fencesStock(s *stocker, backend coordinator.Backend) {
	s.gets(s.ask(1, 1, 10), 10)
	s.order(backend, coordinator.DeclareLoss, "")
	defer s.order(backend, coordinator.LiftFence, "")
	next := s.ask(2, 1, limit)
	if reply := s.steps(next)[0]; reply.Outcome != coordinator.Fenced || reply.PauseMs <= 0 || reply.Granted+reply.Charged != 0 {
		s.t.Errorf("after a loss a step got %+v", reply)
	}
	next.Terms.ResumeOnLoss = true
	s.gets(next, limit-10)
}

func (s *stocker) manyStocks(prefix string, count int) []coordinator.StockRequest {
	requests := make([]coordinator.StockRequest, count)
	for i := range requests {
		requests[i] = s.ask(1, 1, int64(i%limit)+1)
		requests[i].Key = prefix + strconv.Itoa(i)
	}
	return requests
}

func answersMixedBatch(s *stocker, _ coordinator.Backend) {
	// One algorithm is enough to fill a batch.
	count := 3
	if s.algorithm == coordinator.TokenBucket {
		count = coordinator.MaxBatchRequests - 1
	}
	batch := coordinator.Batch{Requests: []coordinator.Request{s.need(1, 7)}, Stocks: s.manyStocks("", count)}
	result := s.lease(batch)
	if len(result.Replies) != 1 || result.Replies[0].Granted != 7 || len(result.Stocks) != count {
		s.t.Fatalf("got %+v and %d of %d replies for stocks", result.Replies, len(result.Stocks), count)
	}
	for i, reply := range result.Stocks {
		if want := batch.Stocks[i].Calls[0].Count; reply.Granted+reply.Charged != want {
			s.t.Fatalf("key %d got %+v, want %d", i, reply, want)
		}
	}
}

func refusesBadStocks(s *stocker, _ coordinator.Backend) {
	bad := s.ask(2, 1, 1)
	bad.Hold = -1
	if _, err := s.coord.Lease(s.t.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{s.ask(1, 1, 1), bad}}); !errors.Is(err, coordinator.ErrInvalid) {
		s.t.Errorf("a negative part gave %v", err)
	}
	s.gets(s.ask(3, 1, limit), limit)
}

// capsStockKeys fills a cap on keys and lets them go idle. It returns the check that their places
// come free, which may take a store seconds. As in capsKeys, both allow for partitions.
func capsStockKeys(t *testing.T, backend coordinator.Backend) (freesIdleKeys func(*testing.T)) {
	const maxKeys, offered = 64, 256
	s := &stocker{newCaller(t, backend), coordinator.Concurrency}
	offer := func(prefix string) (served []coordinator.StockRequest) {
		requests := s.manyStocks(prefix, offered)
		for i := range requests {
			requests[i].Terms.MaxKeys, requests[i].Terms.HorizonMs = maxKeys, 1000
		}
		for i, reply := range s.steps(requests...) {
			if reply.Outcome == coordinator.Served {
				served = append(served, requests[i])
			} else if reply.Outcome != coordinator.TooManyKeys {
				s.t.Fatalf("key %d: outcome is %q", i, reply.Outcome)
			}
		}
		if len(served) > maxKeys {
			s.t.Fatalf("served %d keys under a cap of %d", len(served), maxKeys)
		}
		return served
	}
	served := offer("old")
	if len(served) < maxKeys*3/4 {
		t.Fatalf("served %d keys under a cap of %d", len(served), maxKeys)
	}
	return func(t *testing.T) {
		s.t = t
		s.until("idle keys have left", func() bool { return len(offer("new")) >= maxKeys*3/4 })
	}
}
