package federate_test

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

func tenantNames(count int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("tenant:%05d", i)
	}
	return names
}

// teamNames returns tenants three levels deep.
func teamNames(count int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("org%02d/team%d/user%d", i/100, i/10%10, i%10)
	}
	return names
}

// BenchmarkFairCheck times admitted checks beside a plain leased check of one key. Each
// goroutine goes round all the tenants, and the time is over all goroutines' checks.
func BenchmarkFairCheck(b *testing.B) {
	for _, c := range []struct {
		name  string
		names []string
		fair  *federate.Fair
	}{
		{"plain", tenantNames(1), nil},
		{"forecast/10", tenantNames(10), &federate.Fair{}},
		{"forecast/10000", tenantNames(10_000), &federate.Fair{}},
		{"forecast/10000-nested", teamNames(10_000), &federate.Fair{Separator: "/"}},
		{"window/10", tenantNames(10), &federate.Fair{Reserve: federate.ReserveWindow}},
		{"window/10000-nested", teamNames(10_000), &federate.Fair{Separator: "/", Reserve: federate.ReserveWindow}},
	} {
		b.Run(c.name, func(b *testing.B) {
			limiter, err := federate.New(memcoord.New(), federate.Config{Limit: coordinator.MaxLimit, Window: time.Minute, Fair: c.fair})
			if err != nil {
				b.Fatal(err)
			}
			defer limiter.Close()
			checkRound(b, limiter, c.names, 1, 1_000_000)
			for _, goroutines := range []int{1, 2} {
				b.Run(fmt.Sprint("goroutines=", goroutines), func(b *testing.B) {
					b.ReportAllocs()
					checkRound(b, limiter, c.names, goroutines, b.N)
				})
			}
		})
	}
}

func checkRound(b *testing.B, limiter *federate.Limiter, names []string, goroutines, checks int) {
	var callers sync.WaitGroup
	for i := range goroutines {
		callers.Go(func() {
			ctx, next := b.Context(), i*len(names)/goroutines
			for range checks / goroutines {
				if decision, err := limiter.Check(ctx, names[next], 1); !decision.Allowed {
					b.Error(decision, err)
					return
				}
				if next++; next == len(names) {
					next = 0
				}
			}
		})
	}
	callers.Wait()
}

func TestFairCheckAllocatesNothing(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(federate.Config{Limit: 1_000_000, Window: time.Minute, Fair: &federate.Fair{Reserve: reserve, Separator: "/"}})
		names := teamNames(10_000)
		for range 4 {
			for _, name := range names {
				w.check(limiter, name, 1, federate.ReasonOK)
			}
		}
		// More than is left, so no forecast can lend it.
		const tooMuch = 990_000
		next := 0
		if allocations := testing.AllocsPerRun(5000, func() {
			next++
			allowed, _ := limiter.Check(w.Context(), names[next], 1)
			denied, _ := limiter.Check(w.Context(), names[0], tooMuch)
			if !allowed.Allowed || denied.Allowed {
				w.Fatal(allowed, denied)
			}
		}); allocations != 0 {
			w.Errorf("an admission and a denial allocate %v times", allocations)
		}
	})
}

func TestFairFloodOfNamesIsBounded(t *testing.T) {
	const limit, table, known = 100_000, 1000, 3
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	inFairWorld(t, 0, func(w fairWorld) {
		limiter := w.join(federate.Config{Limit: limit, Window: 10 * time.Second, Fair: &federate.Fair{
			Weights: map[string]int64{"known:0": 2}, MaxTenants: table,
		}})
		before, names := heap(), 0
		for window := range 2 {
			admitted := map[string]int64{}
			offer := func(tenant, countAs string, cost int64) {
				if decision, _ := limiter.Check(w.Context(), tenant, cost); decision.Allowed {
					admitted[countAs] += cost
				}
			}
			for range 500 {
				for i := range known {
					offer(fmt.Sprint("known:", i), fmt.Sprint("known:", i), 200)
				}
				for range 1000 {
					names++
					offer(fmt.Sprint("flood:", names), "flood", 1)
				}
				time.Sleep(19900 * time.Microsecond)
			}
			// The flood's names in the table called once, and the rest are one tenant
			// of weight 1, beside the known tenants' 2, 1 and 1.
			fifth := int64(limit-table+known) / 5
			if window > 0 {
				fifth = limit / 5
			}
			w.Log(admitted)
			for tenant, want := range map[string]int64{"known:0": 2 * fifth, "known:1": fifth, "known:2": fifth} {
				if got := admitted[tenant]; got < want-limit/100 || got > want+limit/100 {
					w.Errorf("window %d: %s got %d, want %d", window, tenant, got, want)
				}
			}
			sleepIntoNext(10 * time.Second)
		}
		if grown := heap() - before; grown > 8<<20 {
			w.Errorf("%d names grew the heap by %d bytes", names, grown)
		}
	})
}
