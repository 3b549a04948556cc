// Package coordtest is the conformance suite that every back end runs. A back
// end of your own can run it too.
package coordtest

import (
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/tranche/tranche/coordinator"
)

// Run checks a whole back end. It calls open once; open returns a store that is
// ready to grant and has no fence, and arranges its own cleanup. The checks use
// policy names of their own, but set and lift store-wide fences, so do not point
// them at a store that is in use. A back end that is a [coordinator.Seating] or a
// [coordinator.Upgrader] is checked as one, and must be at the newest level. One that
// answers [coordinator.Batch.Stocks] has those checked too.
func Run(t *testing.T, open func(t *testing.T) coordinator.Backend) {
	t.Helper()
	backend := open(t)
	if hasStocks(t, backend) {
		freesIdleKeys := capsStockKeys(t, backend)
		defer t.Run("idle keys leave a stock", freesIdleKeys)
		runStockChecks(t, backend)
	}
	RunLeasing(t, backend)
	t.Run("board", func(t *testing.T) { checkBoard(t, backend) })
	for _, check := range adminChecks {
		t.Run(check.name, func(t *testing.T) { check.run(newCaller(t, backend), backend) })
	}
	if upgrader, ok := backend.(coordinator.Upgrader); ok {
		t.Run("a new store is at the newest level", func(t *testing.T) { staysAtNewestLevel(newCaller(t, backend), backend, upgrader) })
	}
	if seating, ok := backend.(seatingBackend); ok {
		for _, check := range seatChecks {
			t.Run(check.name, func(t *testing.T) { check.run(newCaller(t, backend), seating) })
		}
	}
}

// RunLeasing checks only [coordinator.GlobalCoordinator], and fences nothing.
func RunLeasing(t *testing.T, coord coordinator.GlobalCoordinator) {
	t.Helper()
	for _, check := range leaseChecks {
		t.Run(check.name, func(t *testing.T) { check.run(newCaller(t, coord)) })
	}
}

const (
	hourMs = 3_600_000
	limit  = 100
)

// caller leases one policy of its own, in a window that outlasts the test.
type caller struct {
	t      *testing.T
	coord  coordinator.GlobalCoordinator
	policy string
	window coordinator.Window
	region string
	seen   []coordinator.Epoch
}

func newCaller(t *testing.T, coord coordinator.GlobalCoordinator) *caller {
	t.Helper()
	c := &caller{t: t, coord: coord, region: "east", policy: "coordtest-" + strconv.FormatUint(rand.Uint64(), 36)}
	nowMs := c.send().NowMs
	c.window = coordinator.Window{StartMs: nowMs - hourMs, EndMs: nowMs + hourMs}
	return c
}

// need returns a request by which the holder needs a total.
func (c *caller) need(holder coordinator.HolderID, total int64) coordinator.Request {
	return coordinator.Request{
		Policy: c.policy, Key: "key", Window: c.window, Holder: holder, Need: total,
		Terms: coordinator.Terms{Limit: limit, HorizonMs: coordinator.BaseHorizonMs},
	}
}

func (c *caller) send(requests ...coordinator.Request) coordinator.Result {
	c.t.Helper()
	result, err := c.coord.Lease(c.t.Context(), coordinator.Batch{Region: c.region, Seen: c.seen, Requests: requests})
	if err != nil {
		c.t.Fatalf("Lease: %v", err)
	}
	if len(result.Replies) != len(requests) {
		c.t.Fatalf("%d requests got %d replies", len(requests), len(result.Replies))
	}
	return result
}

// served sends one request and checks the holder's total and the free credit.
func (c *caller) served(r coordinator.Request, granted, free int64) coordinator.Reply {
	c.t.Helper()
	reply := c.outcome(r, coordinator.Served)
	if reply.Granted != granted || reply.Free != free {
		c.t.Fatalf("granted %d with %d free, want %d with %d free, for %+v", reply.Granted, reply.Free, granted, free, r)
	}
	return reply
}

func (c *caller) outcome(r coordinator.Request, want coordinator.Outcome) coordinator.Reply {
	c.t.Helper()
	reply := c.send(r).Replies[0]
	if reply.Outcome != want {
		c.t.Fatalf("outcome is %q, want %q, for %+v", reply.Outcome, want, r)
	}
	return reply
}
