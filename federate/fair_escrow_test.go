package federate_test

import (
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regional"
)

// flow is a tenant's evenly spaced calls of cost 1 to one limiter.
type flow struct {
	caller
	perSecond int
}

// run makes the flows' calls without waiting for answers, and returns what each tenant got.
func (w fairWorld) run(length time.Duration, flows []flow) map[string]int64 {
	return w.runIn(0, length, flows)
}

// runIn is run, but counts only the calls that return before endMs unless that is 0. One that waits
// past the boundary may be paid by the next window.
func (w fairWorld) runIn(endMs int64, length time.Duration, flows []flow) map[string]int64 {
	var (
		mu       sync.Mutex
		calls    sync.WaitGroup
		admitted = map[string]int64{}
	)
	for i, f := range flows {
		gap := time.Second / time.Duration(f.perSecond)
		calls.Go(func() {
			time.Sleep(gap * time.Duration(i) / time.Duration(len(flows)))
			for range length / gap {
				calls.Go(func() {
					decision, _ := f.limiter.Check(w.Context(), f.tenant, 1)
					if decision.Reason == federate.ReasonOK && (endMs == 0 || time.Now().UnixMilli() < endMs) {
						mu.Lock()
						defer mu.Unlock()
						admitted[f.tenant]++
					}
				})
				time.Sleep(gap)
			}
		})
	}
	calls.Wait()
	return admitted
}

// region starts agents that share an escrow, which may be nil, and gives each a flow of every tenant.
func (w fairWorld) region(config federate.Config, escrow regional.RegionalEscrow, agents int, perSecond map[string]int) (flows []flow) {
	config.Escrow = escrow
	for range agents {
		limiter := w.join(config)
		for tenant, rate := range perSecond {
			flows = append(flows, flow{caller{limiter, tenant}, rate})
		}
	}
	return flows
}

// unspent is what the ledger has out and the flows' limiters have not admitted. Each must have one flow.
func (w fairWorld) unspent(window time.Duration, flows []flow) int64 {
	w.Helper()
	usage, err := w.Inspect(w.Context(), "default", "", coordinator.Every(window).At(time.Now().UnixMilli()))
	if err != nil {
		w.Fatal(err)
	}
	for _, f := range flows {
		usage.Out -= f.limiter.Stats().Admitted
	}
	return usage.Out
}

func TestTenFairAgentsOnAnEscrowStrandAboutOneBatch(t *testing.T) {
	const agents, perSecond, moments = 10, 60, 20
	// By itself an agent leases 1.5 s of its calls.
	for fixed, batch := range map[int64]int64{0: perSecond * 3 / 2, 40: 40} {
		var stranded [2]int64
		for i, escrow := range []regional.RegionalEscrow{nil, regional.NewMemory()} {
			inFairWorld(t, 20*time.Millisecond, func(w fairWorld) {
				config := federate.Config{Limit: 1_000_000, Window: time.Minute, Batch: fixed, Fair: &federate.Fair{}}
				flows := w.region(config, escrow, agents, map[string]int{"a": perSecond})
				var load sync.WaitGroup
				load.Go(func() {
					if got := w.run(8*time.Second, flows)["a"]; got != 8*agents*perSecond {
						w.Errorf("admitted %d of %d", got, 8*agents*perSecond)
					}
				})
				time.Sleep(4 * time.Second)
				for range moments {
					time.Sleep(193 * time.Millisecond)
					stranded[i] += w.unspent(time.Minute, flows)
				}
				stranded[i] /= moments
				load.Wait()
				time.Sleep(8 * time.Second)
				if left := w.unspent(time.Minute, flows); left != 0 {
					w.Errorf("a quiet region still has %d", left)
				}
			})
		}
		t.Logf("with a batch of %d, the region's death strands %d with no escrow and %d with one", batch, stranded[0], stranded[1])
		if stranded[0] < 5*batch || stranded[1] > 2*batch {
			t.Errorf("want over five batches of %d with no escrow, and under two with one", batch)
		}
	}
}

func TestFairSharesHoldWithSeveralAgentsOnEachEscrow(t *testing.T) {
	const limit, window = 1200, 4 * time.Second
	for reserve, want := range map[federate.Reserve]map[string]int64{
		federate.ReserveForecast: {"gold": 810, "free": 270, "light": 120},
		federate.ReserveWindow:   {"gold": 720, "free": 240, "light": 120},
	} {
		inFairWorld(t, 50*time.Millisecond, func(w fairWorld) {
			config := federate.Config{Limit: limit, Window: window, Fair: &federate.Fair{Weights: map[string]int64{"gold": 3}, Reserve: reserve}}
			flows := append(
				w.region(config, regional.NewMemory(), 3, map[string]int{"gold": 50, "free": 100}),
				w.region(config, regional.NewMemory(), 3, map[string]int{"gold": 50, "light": 10})...)
			slack := int64(limit / 100)
			if reserve == federate.ReserveWindow {
				slack *= 2 // The first calls of a window come before the other agents' reservations.
			}
			start := time.Now().Truncate(window).Add(window)
			for i := range 4 {
				time.Sleep(time.Until(start.Add(time.Duration(i)*window + 10*time.Millisecond)))
				got := w.runIn(start.Add(time.Duration(i+1)*window).UnixMilli(), window-100*time.Millisecond, flows)
				var total int64
				for tenant, admitted := range got {
					if total += admitted; i >= 2 && max(admitted-want[tenant], want[tenant]-admitted) > slack {
						w.Errorf("reserve %d, window %d: admitted %v, want %v", reserve, i, got, want)
					}
				}
				if total > limit {
					w.Errorf("window %d admitted %d", i, total)
				}
			}
			if trips := flows[0].limiter.Group().Stats().EscrowTrips; (trips > 0) != (reserve == federate.ReserveForecast) {
				w.Errorf("reserve %d made %d trips to the escrow", reserve, trips)
			}
		})
	}
}

// An agent of release 1 leases a fair budget directly, as one with no escrow does.
func TestAFairBudgetIsUsedUpByAgentsOnAndOffTheEscrow(t *testing.T) {
	inFairWorld(t, 20*time.Millisecond, func(w fairWorld) {
		config := federate.Config{Limit: 2000, Window: time.Minute, Fair: &federate.Fair{}}
		flows := append(
			w.region(config, regional.NewMemory(), 3, map[string]int{"a": 100}),
			w.region(config, nil, 1, map[string]int{"b": 200})...)
		if got := w.run(8*time.Second, flows); got["a"]+got["b"] > 2000 || min(got["a"], got["b"]) < 990 {
			w.Errorf("admitted %v, want 1000 each", got)
		}
	})
}

func TestAFairPolicyBypassesABrokenEscrow(t *testing.T) {
	inFairWorld(t, 5*time.Millisecond, func(w fairWorld) {
		escrow := newBreakableEscrow()
		flows := w.region(federate.Config{Limit: 100_000, Window: time.Hour, Fair: &federate.Fair{}}, escrow, 4, map[string]int{"a": 50})
		for i, fault := range []func(){func() {}, escrow.wipe, func() { escrow.stopped.Store(true) }, func() { escrow.stopped.Store(false) }} {
			fault()
			if got := w.run(2*time.Second, flows); !maps.Equal(got, map[string]int64{"a": 400}) {
				w.Errorf("after fault %d, admitted %v of 400", i, got)
			}
			if down := flows[0].limiter.Group().Stats().EscrowDown; down != escrow.stopped.Load() {
				w.Errorf("after fault %d, EscrowDown is %v", i, down)
			}
		}
	})
}

func TestAFairRegionSpendsItsBalanceInAnOutage(t *testing.T) {
	for _, rideThrough := range []time.Duration{0, 5 * time.Second} {
		t.Run(fmt.Sprint("ride through ", rideThrough), func(t *testing.T) {
			inFairWorld(t, 10*time.Millisecond, func(w fairWorld) {
				config := federate.Config{Limit: 100_000, Window: time.Minute, RideThrough: rideThrough, Fair: &federate.Fair{}}
				flows := w.region(config, regional.NewMemory(), 3, map[string]int{"a": 100})
				w.run(4*time.Second, flows)
				w.cut.Store(true)
				got, left := w.run(4*time.Second, flows)["a"], w.unspent(time.Minute, flows)
				if rideThrough > 0 && got != 1200 || rideThrough == 0 && (got == 0 || left != 0) {
					w.Errorf("admitted %d of 1200, and left %d unspent", got, left)
				}
				w.cut.Store(false)
				time.Sleep(time.Second)
				if got := w.run(time.Second, flows)["a"]; got != 300 {
					w.Errorf("admitted %d of 300 after the outage", got)
				}
			})
		})
	}
}

func TestAFencedFairRegionSpendsItsBalanceAndNoMore(t *testing.T) {
	inFairWorld(t, 10*time.Millisecond, func(w fairWorld) {
		config := federate.Config{Limit: 100_000, Window: time.Minute, Fair: &federate.Fair{}}
		flows := w.region(config, regional.NewMemory(), 3, map[string]int{"a": 100})
		w.run(3*time.Second, flows)
		time.Sleep(50 * time.Millisecond)
		held := w.unspent(time.Minute, flows)
		if err := w.Fence(w.Context(), coordinator.FenceOrder{Action: coordinator.SetFence}); err != nil {
			w.Fatal(err)
		}
		if got := w.run(3*time.Second, flows)["a"]; got != held || held == 0 {
			w.Errorf("admitted %d of the %d that the region had", got, held)
		}
		w.check(flows[0].limiter, "a", 1, federate.ReasonFenced)
		sleepIntoNext(time.Minute)
		w.check(flows[0].limiter, "a", 1, federate.ReasonOK)
	})
}
