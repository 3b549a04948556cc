package committest

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// Step returns a holder's first step, with calls of cost 1. Its lease lasts for centuries,
// so that a fixture stays live.
func Step(algorithm coordinator.Algorithm, key string, holder coordinator.HolderID, calls int64) coordinator.StockRequest {
	r := coordinator.StockRequest{
		Stock: coordinator.StockID{Policy: "a/1:b", Algorithm: algorithm}, Key: key, Holder: holder, Step: 1,
		Calls: []coordinator.Calls{{Cost: 1, Count: calls}}, Terms: coordinator.Terms{Limit: Limit, HorizonMs: 1 << 44},
	}
	if algorithm != coordinator.Concurrency {
		r.Stock.WindowMs, r.RefillUs = 1<<38, 1<<48
	}
	return r
}

// Permit returns a step that takes one permit, and whose key is idle once the lease has ended.
func Permit(key string, leaseMs int64) coordinator.StockRequest {
	r := Step(coordinator.Concurrency, key, 1, 1)
	r.Terms.HorizonMs = leaseMs
	return r
}

// Steps repeats a batch of stock requests until the store answers.
func Steps(t *testing.T, coord coordinator.GlobalCoordinator, requests ...coordinator.StockRequest) (replies []coordinator.StockReply) {
	t.Helper()
	fleettest.Eventually(t, Patience, func(ctx context.Context) error {
		result, err := coord.Lease(ctx, coordinator.Batch{Region: "east", Stocks: requests})
		replies = result.Stocks
		return err
	})
	if len(replies) != len(requests) {
		t.Fatalf("%d stock requests got %d replies", len(requests), len(replies))
	}
	return replies
}

// fixtureSteps are a seat of a fifth, and 90 calls on each algorithm's key. In the bucket
// they recall the key, and get 80.
func fixtureSteps() []coordinator.StockRequest {
	seat, bucket := Step(coordinator.TokenBucket, "", 1, 1), Step(coordinator.TokenBucket, "key", 2, 90)
	seat.Calls, seat.Seat = nil, coordinator.StockSeat{ID: 1, Share: fixtureShare}
	seat.Terms.SetAside, bucket.Terms.SetAside = coordinator.WholeLimit/2, coordinator.WholeLimit/2
	return []coordinator.StockRequest{seat, bucket, Step(coordinator.SlidingWindow, "key", 2, 90), Step(coordinator.Concurrency, "key", 2, 90)}
}

// WriteStocks stores what every fixture of stocks holds: fixtureSteps, and a key that is idle at once.
func WriteStocks(t *testing.T, coord coordinator.GlobalCoordinator) {
	t.Helper()
	Steps(t, coord, append(fixtureSteps(), Permit("idle", 1))...)
}

// CheckStocks checks a coordinator whose store was loaded with what [WriteStocks] wrote.
func CheckStocks(t *testing.T, coord coordinator.Backend) {
	t.Helper()
	Order(t, coord, coordinator.LiftFence, "")
	// Only a stored account can answer a repeat that has lost its calls.
	repeats := fixtureSteps()
	for i := range repeats {
		repeats[i].Calls = nil
	}
	repeats[0].Seat.Seated = true
	replies := Steps(t, coord, repeats...)
	recalled := slices.ContainsFunc(replies[0].Seat.Recalls, func(r coordinator.StockRecall) bool { return r.Key == ledger.HashOf("key") })
	if replies[0].Seat.Share != fixtureShare || !recalled || replies[1].Charged != 80 || replies[2].Charged != 90 || replies[3].Granted != 90 {
		t.Fatalf("the stored steps are answered with %+v", replies)
	}
	second, third := Step(coordinator.Concurrency, "second", 1, 1), Step(coordinator.Concurrency, "third", 1, 1)
	second.Terms.MaxKeys, third.Terms.MaxKeys = 2, 2
	fleettest.Eventually(t, Patience, func(context.Context) error {
		if replies := Steps(t, coord, second, third); replies[0].Granted != 1 || replies[1].Outcome != coordinator.TooManyKeys {
			return fmt.Errorf("with one live key under a cap of two, two more got %+v", replies)
		}
		return nil
	})
}

// The keys fill several rounds with the longest ids, and only empty batches follow them.
func deleteIdleStocks(t *testing.T, store Store) {
	coord := store.Open()
	requests := make([]coordinator.StockRequest, 120)
	policy := incompressible(coordinator.MaxKeyBytes)
	for i := range requests {
		requests[i] = Permit(incompressible(coordinator.MaxKeyBytes), 1)
		requests[i].Stock.Policy = policy
	}
	Steps(t, coord, append(requests, Step(coordinator.Concurrency, "live", 1, Limit))...)
	// A roster stays for ten seconds after its last key.
	const most = 3 + 2 + 2
	fleettest.Eventually(t, Patience, func(context.Context) error {
		Send(t, coord)
		if left := store.Entries(); left > most {
			return fmt.Errorf("%d entries are left, want the live key with its mark and count, and two rosters with theirs", left)
		}
		return nil
	})
	if reply := Steps(t, coord, Step(coordinator.Concurrency, "live", 2, 1))[0]; reply.Granted != 0 {
		t.Errorf("the live key was forgotten: %+v", reply)
	}
}
