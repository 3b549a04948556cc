package stocks

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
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

// storm makes calls in waves, while fault is called now and then.
func (w *world) storm(lasts time.Duration, perSecond float64, fault func(index int)) {
	end := time.Now().Add(lasts)
	for rank, key := range propertyKeys {
		mix := callMix{large: 0.15, most: w.rule().Stock(), odd: 0.35, kinds: w.someKinds(0.4)}
		if w.smallCosts {
			mix.most, mix.kinds = mix.most/100, w.someKinds(0.8)
		}
		w.running.Go(func() {
			for time.Now().Before(end) {
				rate, only := perSecond*6*w.float()/float64(1+8*rank), w.float()
				for waveEnd := time.Now().Add(w.upTo(3 * time.Second)); time.Now().Before(waveEnd) && time.Now().Before(end); {
					place := only
					if only > 0.5 {
						place = w.float()
					}
					a := w.agentAt(int(place * 2 * float64(len(w.agents))))
					w.running.Go(func() { w.callAtRandom(a, key, mix) })
					time.Sleep(min(w.poisson(rate), time.Second))
				}
				time.Sleep(min(time.Duration(w.float()*float64(w.upTo(2*w.refill()))), 5*time.Second))
			}
		})
	}
	w.disturb(end, fault)
}

// disturb calls fault now and then until a time, mends the links, and waits for the callers.
func (w *world) disturb(end time.Time, fault func(index int)) {
	for time.Now().Before(end) {
		pause := w.upTo(3 * time.Second)
		for _, a := range w.agents {
			if a.link.cut.Load() || a.link.lossy.Load() {
				w.troubles = append(w.troubles, trouble{a, time.Now(), time.Now().Add(pause)})
			}
		}
		time.Sleep(pause)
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

func (w *world) anyAgent() *agent { return w.agentAt(int(w.float() * 600)) }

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

func (w *world) anyFault(index int) {
	switch a, fault := w.agents[index], w.float(); {
	case fault < 0.3:
		a.link.lossy.Store(!a.link.lossy.Load())
	case fault < 0.55:
		a.link.cut.Store(!a.link.cut.Load())
	case fault < 0.8:
		w.replace(index, fault < 0.7)
	case fault < 0.85:
		w.loseStore()
	}
}

func (w *world) weatherEveryFault() {
	w.storm(20*time.Second, 12, w.anyFault)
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

// A refund that takes off the wrong call's debt leaves the right total, until one of the two comes back.
// So each key here has a short life: calls of every kind, and then a caller that takes all credit as it returns.
func TestARefundFreesOnlyItsOwnCredit(t *testing.T) {
	eachSeed(t, func(t *testing.T, seed uint64) {
		w := seededWorld(t, seed, sliding(60, 2*time.Second), sliding(120, 3*time.Second), sliding(24, 2*time.Second), bucket(30, 60))
		if seed%5 == 0 {
			w.drainKeys(w.anyFault)
		} else {
			w.drainKeysWithNoFault()
		}
	})
}

func (w *world) drainKeysWithNoFault() { w.drainKeys(func(int) {}) }

func (w *world) drainKeys(fault func(index int)) {
	const keys, apart = 10, 500 * time.Millisecond
	w.seat()
	for i := range keys {
		w.running.Go(func() {
			time.Sleep(time.Duration(i) * apart)
			w.mixCalls(fmt.Sprint("key ", i))
			w.takeAllThatReturns(fmt.Sprint("key ", i))
		})
	}
	w.disturb(time.Now().Add(keys*apart), fault)
	w.judge()
}

// mixCalls is quiet and shorter than a refill, so that allowances pay, or keeps the key at its
// limit, or undoes large debits. Most of its calls are at one agent.
func (w *world) mixCalls(key string) {
	size, favourite := w.rule().Stock(), w.anyAgent()
	limit := float64(size) / w.refill().Seconds()
	mix := callMix{large: 0.6 * w.float(), most: size / 3, odd: 0.3 + 0.6*w.float(), kinds: w.someKinds(0.25)}
	rate, lasts := 3+10*w.float(), w.refill()*3/4
	elsewhere := 0.4
	switch shape := w.float(); {
	case shape < 0.3:
		mix.large, mix.odd = 0.05*w.float(), 0.15*w.float()
		rate, lasts = limit*(0.7+2*w.float()), w.refill()/2+w.upTo(2*w.refill())
	case shape < 0.6:
		// A debit that the pool cannot finish is finished by credit that comes back to the agent meanwhile.
		mix = callMix{odd: 0.3, kinds: []func(*agent, string, int64){w.refund, w.refund, w.refund, w.checkWithARefusal, w.debitAndGiveUp}}
		rate, lasts, elsewhere = 15+limit*w.float()/2, w.refill()+w.upTo(w.refill()), 0.1
	}
	for end := time.Now().Add(lasts); time.Now().Before(end); time.Sleep(w.poisson(rate)) {
		a := favourite
		if w.float() < elsewhere {
			a = w.anyAgent()
		}
		w.running.Go(func() { w.callAtRandom(a, key, mix) })
	}
}

func (w *world) takeAllThatReturns(key string) {
	a := w.anyAgent()
	for end := time.Now().Add(w.refill() * 5 / 4); time.Now().Before(end); time.Sleep(roundTrip / 2) {
		w.debit(a, key, w.rule().Stock())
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
	time.Sleep(8 * time.Second)
	w.assignRefunds()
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
	postdateRefunds := func(r *coordinator.StockRequest) {
		r.Refunds = slices.Clone(r.Refunds)
		for i := range r.Refunds {
			r.Refunds[i].BackAtMs += 500
		}
	}
	for name, c := range map[string]struct {
		config   federate.Config
		property func(*world)
		tamper   func(*coordinator.StockRequest)
		want     string
	}{
		"a part comes back without its debt": {bucket(30, 60), (*world).drainKeysWithNoFault, forgetDebts, "where the bound is"},
		"a refund takes a later call's debt": {sliding(60, 2*time.Second), (*world).drainKeysWithNoFault, postdateRefunds, "where the bound is"},
		"a refund comes without its debt":    {sliding(60, 2*time.Second), (*world).drainKeysWithNoFault, forgetDebts, "owes the ledger"},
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
			var caught atomic.Bool
			for seed := uint64(1); seed <= 20 && !caught.Load(); seed++ {
				synctest.Test(t, func(t *testing.T) {
					w := newWorld(t, seed, c.config)
					w.missed = func(format string, args ...any) {
						if strings.Contains(fmt.Sprintf(format, args...), c.want) {
							caught.Store(true)
						}
					}
					w.tamper.Store(&c.tamper)
					c.property(w)
				})
			}
			if !caught.Load() {
				t.Errorf("no seed reported %q", c.want)
			}
		})
	}
}
