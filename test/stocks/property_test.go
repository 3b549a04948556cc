package stocks

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/ideal"
	"github.com/tranche/tranche/internal/testkit/tier"
	"github.com/tranche/tranche/regional"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed to run")
	seeds     = flag.Uint64("seeds", 0, "how many seeds to run; by default as many as the tier has")
)

var propertyKeys = []string{"hot", "warm", "slow"}

func eachSeed(t *testing.T, test func(t *testing.T, seed uint64)) {
	count := *seeds
	if count == 0 {
		count = tier.Pick[uint64](12, 36)
	}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { test(t, seed) })
		})
	}
}

func seededWorld(t *testing.T, seed uint64, configs ...federate.Config) *world {
	config, variant := configs[seed%uint64(len(configs))], seed/uint64(len(configs))
	var escrows []regional.RegionalEscrow
	switch variant % 6 {
	case 1, 4:
		escrows = regions()
	case 2:
		config.RideThrough = 2 * time.Second
	case 5:
		config.Mode = federate.CachedDeny
	}
	t.Logf("%s, variant %d; replay with -seed %d -seeds 1", describe(config), variant%6, seed)
	return newWorld(t, seed, config, escrows...)
}

// callAtRandom makes one call of any kind.
func (w *world) callAtRandom(a *agent, key string) {
	ctx, size := w.t.Context(), w.rule().Stock()
	cost, kind := int64(1), w.float()
	if w.smallCosts {
		size /= 100
	}
	if w.float() < 0.15 {
		cost += int64(w.float() * w.float() * float64(size))
	}
	call := ideal.Call{Began: time.Now()}
	switch {
	case w.config.Algorithm == federate.Concurrency:
		w.work(a, key, cost, w.upTo(2*w.config.TTL), kind < 0.05)
	case kind < 0.1:
		call.Cost, _, _ = a.Debit(ctx, key, cost)
		call.Ended = time.Now()
	case kind < 0.2:
		reservation, err := a.Reserve(ctx, federate.Estimate{Key: key, Cost: cost})
		if err != nil || reservation.ID == "" {
			return
		}
		call.Cost, call.Ended = cost, time.Now()
		time.Sleep(w.upTo(2 * time.Second))
		refund := ideal.Refund{Began: time.Now()}
		settlement, _ := a.Settle(ctx, reservation.ID, int64(w.float()*float64(cost)))
		// A refund reaches the ledger in the background, once the link lets it.
		refund.Amount, refund.Ended = settlement.Refunded, time.Now().Add(3*time.Second)
		call.Refunds = append(call.Refunds, refund)
	case kind < 0.3:
		refuser := federate.Check{Limiter: a.refuser(w), Key: key, Cost: 1}
		if allowed, _, _ := federate.CheckAll(ctx, []federate.Check{{Limiter: a.Limiter, Key: key, Cost: cost}, refuser}); allowed {
			w.t.Error("a limit of 0 admitted a call")
		}
	case kind < 0.35:
		impatient, cancel := context.WithTimeout(ctx, w.upTo(2*roundTrip))
		defer cancel()
		if decision, _ := a.Check(impatient, key, cost); decision.Allowed {
			call.Cost, call.Ended = cost, time.Now()
		}
	default:
		w.check(a, key, cost)
	}
	if call.Cost > 0 {
		w.record(key, call)
	}
}

// refuser returns a limiter in the agent's group that denies every call, after a trip.
func (a *agent) refuser(w *world) *federate.Limiter {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l := a.Group().Limiter("refuser"); l != nil {
		return l
	}
	l, err := a.Group().Set(federate.Config{Name: "refuser", Window: time.Hour, Mode: federate.Strict})
	if err != nil {
		return nil // The agent has stopped, and CheckAll refuses the check.
	}
	return l
}

// storm makes calls in waves, while fault is called now and then.
func (w *world) storm(lasts time.Duration, perSecond float64, fault func(index int)) {
	end := time.Now().Add(lasts)
	for rank, key := range propertyKeys {
		w.running.Go(func() {
			for time.Now().Before(end) {
				rate, only := perSecond*6*w.float()/float64(1+8*rank), w.float()
				for waveEnd := time.Now().Add(w.upTo(3 * time.Second)); time.Now().Before(waveEnd) && time.Now().Before(end); {
					place := only
					if only > 0.5 {
						place = w.float()
					}
					a := w.agentAt(int(place * 2 * float64(len(w.agents))))
					w.running.Go(func() { w.callAtRandom(a, key) })
					time.Sleep(min(w.poisson(rate), time.Second))
				}
				time.Sleep(min(time.Duration(w.float()*float64(w.upTo(2*w.refill()))), 5*time.Second))
			}
		})
	}
	for time.Now().Before(end) {
		time.Sleep(w.upTo(3 * time.Second))
		fault(int(w.float() * float64(len(w.agents))))
	}
	for _, a := range w.agents {
		a.link.lossy.Store(false)
		a.link.cut.Store(false)
	}
	w.running.Wait()
}

func (w *world) agentAt(index int) *agent {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.agents[index%len(w.agents)]
}

// replace starts an agent in another's place. The old one is killed, or stops gracefully.
func (w *world) replace(index int, killed bool) {
	old := w.agents[index]
	fresh := w.start(old.escrow)
	w.mu.Lock()
	w.agents[index] = fresh
	w.mu.Unlock()
	old.link.cut.Store(killed)
	w.running.Go(func() { _ = old.Close() })
}

func TestTheBoundHoldsThroughEveryFault(t *testing.T) {
	eachSeed(t, func(t *testing.T, seed uint64) {
		w := seededWorld(t, seed, bucket(10, 10), bucket(3, 24), bucket(20, 3), sliding(12, time.Second), sliding(36, 4*time.Second), permits(6, time.Second))
		w.weatherEveryFault()
	})
}

func (w *world) weatherEveryFault() {
	w.storm(25*time.Second, 12, func(index int) {
		switch a, fault := w.agents[index], w.float(); {
		case fault < 0.3:
			a.link.lossy.Store(!a.link.lossy.Load())
		case fault < 0.55:
			a.link.cut.Store(!a.link.cut.Load())
		case fault < 0.8:
			w.replace(index, fault < 0.7)
		case fault < 0.85:
			w.store.Store(memcoord.New())
		}
	})
	// All that any fault cost is back after a fence, a lease and a refill, and the seats' pause.
	time.Sleep(2*w.refill() + 20*time.Second)
	for _, key := range propertyKeys {
		w.wantWholeStock(key)
	}
	w.judge()
}

func (w *world) wantWholeStock(key string) {
	w.t.Helper()
	var decision federate.Decision
	if w.config.Algorithm == federate.Concurrency {
		_, decision = w.work(w.agents[0], key, w.rule().Stock(), 0, false)
	} else {
		decision = w.check(w.agents[0], key, w.rule().Stock())
	}
	if !decision.Allowed {
		w.missed("key %q: its whole stock got %+v", key, decision)
	}
}

// Nothing comes back within these tests, so every credit must be either admitted or still there.
func TestNoCreditIsLostThroughReloadsAndGracefulStops(t *testing.T) {
	const year = 365 * 24 * time.Hour
	eachSeed(t, func(t *testing.T, seed uint64) {
		w := seededWorld(t, seed, sliding(3000, 50*time.Minute), sliding(3000, 24*time.Hour), federate.Config{Algorithm: federate.Bucket, Limit: 3000, Window: year})
		w.accountForEveryCredit()
	})
}

func (w *world) accountForEveryCredit() {
	w.smallCosts = true
	w.storm(15*time.Second, 8, func(index int) {
		if a := w.agents[index]; w.float() < 0.5 {
			w.replace(index, false)
		} else if _, err := a.Group().Set(w.config); err != nil {
			w.t.Error(err)
		}
	})
	time.Sleep(3 * time.Second)
	for _, key := range propertyKeys {
		want := w.config.Limit - w.spent(key)
		slack := int64(0)
		if w.config.Algorithm == federate.Bucket {
			slack = 1 // It holds back a sliver of each call that it undoes, and the slivers round up.
		}
		if got, _, err := w.agents[0].Debit(w.t.Context(), key, w.config.Limit); err != nil || got > want || got < want-slack {
			w.missed("key %q: %d credits are left, want %d (error: %v)", key, got, want, err)
		}
	}
}

func TestThePropertiesCatchPlantedFaults(t *testing.T) {
	forgetDebts := func(r *coordinator.StockRequest) { r.Debts = nil }
	for name, c := range map[string]struct {
		config   federate.Config
		property func(*world)
		tamper   func(*coordinator.StockRequest)
		want     string
	}{
		"a part comes back without its debt": {bucket(10, 10), (*world).weatherEveryFault, forgetDebts, "where the bound is"},
		"a permit's part is taken back": {
			permits(6, time.Second), (*world).weatherEveryFault, func(r *coordinator.StockRequest) { r.Hold, r.Spare = 0, 0 }, "where the bound is",
		},
		"refunds are dropped": {
			sliding(3000, 24*time.Hour), (*world).accountForEveryCredit, func(r *coordinator.StockRequest) { r.Refunds = nil }, "credits are left",
		},
		"debts count twice": {
			sliding(3000, 24*time.Hour), (*world).accountForEveryCredit,
			func(r *coordinator.StockRequest) { r.Debts = slices.Concat(r.Debts, r.Debts) }, "credits are left",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caught := false
			for seed := uint64(1); seed <= 20 && !caught; seed++ {
				synctest.Test(t, func(t *testing.T) {
					w := newWorld(t, seed, c.config)
					w.missed = func(format string, args ...any) {
						caught = caught || strings.Contains(fmt.Sprintf(format, args...), c.want)
					}
					w.tamper.Store(&c.tamper)
					c.property(w)
				})
			}
			if !caught {
				t.Errorf("no seed reported %q", c.want)
			}
		})
	}
}
