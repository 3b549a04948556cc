package coordinatord_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const stockSample = `policies:
  - {name: api, algorithm: bucket, limit: 600, window: 1h, burst: 50, overrides: {acme: 1200}, ride_through: 3s, max_keys: 9}
  - {name: login, algorithm: sliding, limit: 5, window: 3650d, allowance: off, on_state_loss: resume}
  - {name: streams, algorithm: concurrency, limit: 20, ttl: 40s}
  - {name: fixed, limit: 5, window: 1h}
envoy:
  - {domain: b, defaults: {algorithm: bucket}, routes: [{descriptor: [k], policies: [api]}]}
  - {domain: s, defaults: {algorithm: sliding}, routes: [{descriptor: [k], policies: [api]}]}
`

// stockSpy keeps the last stock requests that reached the store.
type stockSpy struct {
	*memcoord.Coordinator
	mu   sync.Mutex
	last []coordinator.StockRequest
}

func (s *stockSpy) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if len(batch.Stocks) > 0 {
		s.mu.Lock()
		s.last = slices.Clone(batch.Stocks)
		s.mu.Unlock()
	}
	return s.Coordinator.Lease(ctx, batch)
}

type stockRig struct {
	*testing.T
	server *coordinatordtest.Server
	spy    *stockSpy
}

func startStocks(t *testing.T) stockRig {
	spy := &stockSpy{Coordinator: memcoord.New()}
	return stockRig{t, coordinatordtest.Start(t, stockSample, coordinatord.Config{Open: coordinatordtest.On(spy)}), spy}
}

// greedy asks for a key on terms of its own.
func (r stockRig) greedy(policy, key string) coordinator.StockRequest {
	p, _ := r.server.Policies().Find(policy)
	rule := p.StockRule()
	return coordinator.StockRequest{
		Stock: rule.ID(policy), Key: key, Holder: 7, Step: 1, Calls: []coordinator.Calls{{Cost: 1, Count: 1e6}},
		Terms: coordinator.Terms{Limit: 1e6, HorizonMs: 1e9, SetAside: 1}, RefillUs: 1,
	}
}

// send returns the replies, and the requests as the store saw them.
func (r stockRig) send(stocks ...coordinator.StockRequest) ([]coordinator.StockReply, []coordinator.StockRequest) {
	r.Helper()
	result, err := r.server.Lease(r.Context(), coordinator.Batch{Region: "east", Stocks: stocks})
	fleettest.Must(r, err)
	r.spy.mu.Lock()
	defer r.spy.mu.Unlock()
	seen := r.spy.last
	r.spy.last = nil
	return result.Stocks, seen
}

func TestThePolicyFileSetsAStocksTerms(t *testing.T) {
	r := startStocks(t)
	api, _ := r.server.Policies().Find("api")
	rule := api.StockRule()
	const keys, fiveMinutes = 5_000_000, 5 * time.Minute
	for _, c := range []struct {
		policy, key, stored string
		terms               coordinator.Terms
		refill              time.Duration
	}{
		{"api", "k", "k", coordinator.Terms{Limit: 50, HorizonMs: 5000, MaxKeys: 9, SetAside: rule.SetAside()}, fiveMinutes},
		{"api", "acme", "acme", coordinator.Terms{Limit: 100, HorizonMs: 5000, MaxKeys: 9, SetAside: rule.SetAside()}, fiveMinutes},
		{"login", "k", "k", coordinator.Terms{Limit: 5, HorizonMs: 2000, MaxKeys: keys, ResumeOnLoss: true}, decade.Length()},
		{"streams", "k", "k", coordinator.Terms{Limit: 20, HorizonMs: 70_000, MaxKeys: keys}, 0},
		{"envoy:s@hour", "3:k", "k", coordinator.Terms{Limit: 3, HorizonMs: 2000, MaxKeys: keys}, time.Hour},
		{"envoy:b@hour", "3:k", "3:k", coordinator.Terms{Limit: 3, HorizonMs: 2000, MaxKeys: keys}, time.Hour},
	} {
		replies, seen := r.send(r.greedy(c.policy, c.key))
		if got := seen[0]; got.Key != c.stored || got.Terms != c.terms || got.RefillUs != c.refill.Microseconds() {
			t.Errorf("%s %s reached the store as %+v", c.policy, c.key, got)
		}
		if got := replies[0].Charged + replies[0].Granted; got != c.terms.Limit {
			t.Errorf("%s %s got %d, want %d", c.policy, c.key, got, c.terms.Limit)
		}
	}
}

func TestAStockThatIsNotThePolicysNeverReachesTheStore(t *testing.T) {
	r := startStocks(t)
	window, algorithm, gone, fixed := r.greedy("api", "k"), r.greedy("api", "k"), r.greedy("api", "k"), r.greedy("api", "k")
	window.Stock.WindowMs, algorithm.Stock.Algorithm, gone.Stock.Policy, fixed.Stock.Policy = 1000, coordinator.SlidingWindow, "gone", "fixed"
	replies, seen := r.send(window, algorithm, r.greedy("login", "k"), gone, fixed)
	if len(seen) != 1 || len(replies) != 5 {
		t.Fatalf("the store saw %+v, and the replies are %+v", seen, replies)
	}
	for i, reply := range replies {
		if fits := i == 2; (reply.Outcome == coordinator.WrongPolicy) == fits || (reply.Charged == 5) != fits {
			t.Errorf("reply %d is %+v", i, reply)
		}
	}
	if replies, seen = r.send(gone); len(seen) > 0 || replies[0].Outcome != coordinator.WrongPolicy {
		t.Errorf("alone, the store saw %+v, and the replies are %+v", seen, replies)
	}
}

func TestAnOldAgentGetsNoFixedWindowOfAStock(t *testing.T) {
	r := startStocks(t)
	request := need("login", "k", 5)
	result, err := r.server.Lease(t.Context(), coordinator.Batch{Requests: requests{request}, Seats: []coordinator.SeatRequest{{
		Policy: "api", Window: coordinator.Every(time.Hour).At(time.Now().UnixMilli()), Holder: 1, Seat: 1, Share: 1000,
	}}})
	fleettest.Must(t, err)
	if reply := result.Replies[0]; reply.Outcome != coordinator.WrongPolicy || reply.Granted != 0 || result.Seats[0].Share != 0 {
		t.Errorf("the old agent got %+v", result)
	}
}

func TestAStocksSeatNeedsThePolicysLimits(t *testing.T) {
	r := startStocks(t)
	api, _ := r.server.Policies().Find("api")
	rule, limits := api.StockRule(), seat.Digest(api.Limit, api.Overrides, api.Plans, api.AddressKeys)
	for _, c := range []struct {
		policy string
		seat   coordinator.StockSeat
		seated bool
	}{
		{"api", coordinator.StockSeat{Limits: rule.Digest(limits)}, true},
		{"api", coordinator.StockSeat{Limits: limits}, false},
		{"api", coordinator.StockSeat{Limits: rule.Digest(limits), Changes: 99}, false},
		{"login", coordinator.StockSeat{}, false},
		{"streams", coordinator.StockSeat{}, false},
	} {
		request := r.greedy(c.policy, "")
		request.Calls, request.Seat = nil, c.seat
		request.Seat.ID, request.Seat.Share = 7, 1000
		if _, seen := r.send(request); (seen[0].Seat.Share > 0) != c.seated || c.seated && seen[0].Terms.Limit != 50 {
			t.Errorf("%+v reached the store as %+v", c, seen[0])
		}
	}
}

func TestAFenceCoversTheLongestLeaseGivenBeforeARestart(t *testing.T) {
	dir := t.TempDir()
	coordinatordtest.Start(t, stockSample, coordinatord.Config{DataDir: dir}).Stop()
	shorter, err := policyfile.Parse("p.yaml", []byte(`policies:
  - {name: api, algorithm: bucket, limit: 600, window: 1h}
  - {name: streams, algorithm: concurrency, limit: 20, ttl: 1s}`))
	fleettest.Must(t, err)
	spy := &stockSpy{Coordinator: memcoord.New()}
	r := stockRig{t, coordinatordtest.Start(t, coordinatordtest.Stored, coordinatord.Config{DataDir: dir, FixedPolicies: shorter, Open: coordinatordtest.On(spy)}), spy}
	replies, seen := r.send(r.greedy("api", "k"), r.greedy("streams", "k"))
	if seen[0].Terms.PastHorizonMs != 5000 || seen[1].Terms.PastHorizonMs != 70_000 || seen[1].Terms.HorizonMs != 1750 {
		t.Errorf("the store saw %+v", seen)
	}
	if replies[1].Outcome != coordinator.Fenced {
		t.Errorf("the empty store answered %+v", replies[1])
	}
}
