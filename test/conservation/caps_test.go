package conservation

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
)

var (
	capsInForce = map[string]int64{"trial:*": 300, "big": 1500, "big/batch": 400}
	// capsOver is written out, so that the judge shares no code with what it judges.
	capsOver = map[string]map[string]int64{
		"trial:a/x": {"trial:a": 300}, "trial:a/y": {"trial:a": 300}, "trial:b": {"trial:b": 300},
		"big/batch": {"big": 1500, "big/batch": 400}, "big//batch/": {"big": 1500, "big/batch": 400}, "big/search": {"big": 1500}, "free": nil,
	}
	cappedTenants = []string{"trial:a/x", "trial:a/y", "trial:b", "big/batch", "big//batch/", "big/search", "free"}
)

func withCaps(caps map[string]int64) setting {
	return fairWith(func(f *policy.Fair) { f.Separator, f.Caps = "/", caps })
}

// capUse is what callers were allowed to use under each cap.
type capUse struct {
	period coordinator.Period
	mu     sync.Mutex
	used   map[cappedWindow]int64
}

type cappedWindow struct {
	node         string
	limit, endMs int64
}

func (u *capUse) add(tenant string, cost, windowEndMs int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for node, limit := range capsOver[tenant] {
		u.used[cappedWindow{node, limit, windowEndMs}] += cost
	}
}

// spend makes one call of a kind from 0 to 5.
func (u *capUse) spend(ctx context.Context, l *federate.Limiter, kind int, tenant string, cost int64) {
	checks := []federate.Check{{Limiter: l, Key: tenant, Cost: cost}, {Limiter: l, Key: "big/batch", Cost: 7}}
	switch kind {
	case 0:
		if d, err := l.Check(ctx, tenant, cost); err == nil && d.Allowed {
			u.add(tenant, cost, d.ResetAtMs)
		}
	case 1:
		granted, d, _ := l.Debit(ctx, tenant, cost)
		u.add(tenant, granted, d.ResetAtMs)
	case 2:
		allowed, decisions, _ := federate.CheckAll(ctx, checks)
		for i := 0; allowed && i < len(decisions); i++ {
			u.add(checks[i].Key, checks[i].Cost, decisions[i].ResetAtMs)
		}
	case 3:
		decisions, _ := federate.CheckBatch(ctx, checks)
		for i, d := range decisions {
			if d.Allowed {
				u.add(checks[i].Key, checks[i].Cost, d.ResetAtMs)
			}
		}
	case 4:
		payments, _ := federate.DebitBatch(ctx, checks)
		for i, p := range payments {
			u.add(checks[i].Key, p.Paid, p.Decision.ResetAtMs)
		}
	default:
		u.stream(ctx, l, tenant, cost)
	}
}

func (u *capUse) stream(ctx context.Context, l *federate.Limiter, tenant string, cost int64) {
	const reserved = 40
	r, _ := l.Reserve(ctx, federate.Estimate{Key: tenant, Cost: reserved})
	if r.ID == "" {
		return
	}
	time.Sleep(time.Duration(cost) * time.Millisecond)
	granted, d, _ := l.DebitReservation(ctx, r.ID, cost)
	u.add(tenant, max(granted-reserved, 0), d.ResetAtMs)
	total, window := granted+cost%20, u.period.At(time.Now().UnixMilli())
	u.add(tenant, min(total, reserved), r.Decision.ResetAtMs)
	// A settlement names no window, so one that a boundary interrupts is left out.
	if s, _ := l.Settle(ctx, r.ID, total); window.Contains(time.Now().UnixMilli()) && window.Contains(time.Now().UnixMilli()+100) {
		u.add(tenant, s.Charged, window.EndMs)
	}
}

// playCaps returns the caps that a seed passed, and how many it reached. With forgetful, the
// first agent runs without caps, as one of release 1 always does.
func playCaps(t *testing.T, seed uint64, forgetful bool) (passed []string, reached int) {
	s := &script{seed: seed, features: featuresOf(seed).without(longIdleness, slowCalling, longOutage)}
	d := s.dice("caps")
	p := quota(pick[int64](d, 2500, 100_000), pick(d, coordinator.Every(2*time.Second), coordinator.Every(5*time.Second), daily), withCaps(capsInForce))
	p.Fair.Reserve, p.Fair.MaxTenants = pick(d, policy.ReserveForecast, policy.ReserveWindow), pick[int64](d, 2, 100, 100)
	if s.features.has(rideThroughs) {
		rideThrough(2 * time.Second)(&p)
	}
	use := &capUse{period: p.Window, used: map[cappedWindow]int64{}}
	s.addPlaces()
	for range 12 {
		// Calls come in clumps, half of them across a boundary.
		clump := s.moment(d)
		if d.chance(0.5) {
			clump = clump.Truncate(10*time.Second) + 10*time.Second - 300*time.Millisecond
		}
		for range 25 {
			slot, kind, tenant, cost := d.IntN(len(s.places)), d.IntN(6), pick(d, cappedTenants...), 1+d.Int64N(pick[int64](d, 20, 250))
			s.add(clump+d.between(0, 600*time.Millisecond), func(r *run) {
				a := r.slots[slot]
				if inForce, _ := a.policy(p.Name); a.running() && inForce.HasCaps() && (a.release1 || forgetful && slot == 0) {
					must(t, a.reload([]policy.Policy{with(p, withCaps(nil))}))
				}
				r.call(slot, func(c caller) { use.spend(c.ctx, a.limiter(), kind, tenant, cost) })
			})
		}
	}
	s.addFaults()
	slices.SortStableFunc(s.steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	inWorld(t, []policy.Policy{p}, func(w *world) {
		r := &run{script: s, trace: &trace{start: time.Now()}, world: w, slots: make([]*process, len(s.places))}
		if r.oracle = newOracle(r.trace); s.features.has(noDaemon) {
			w.coordinator = w.store
		}
		for slot := range s.places {
			r.startAgent(slot)
		}
		for _, step := range s.steps {
			time.Sleep(time.Until(r.start.Add(step.at)))
			step.do(r)
		}
		r.calls.Wait()
		r.stops.Wait()
	})
	for at, used := range use.used {
		if used > at.limit {
			passed = append(passed, fmt.Sprintf("%s used %d of %d in the window that ends at %d", at.node, used, at.limit, at.endMs))
		} else if used > at.limit*9/10 {
			reached++
		}
	}
	return passed, reached
}

func TestNoCapIsEverPassed(t *testing.T) {
	var ran, reached atomic.Int64
	for seed := *firstSeed; seed < *firstSeed+max(*seeds/16, 1); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			passed, nearly := playCaps(t, seed, false)
			ran.Add(1)
			if reached.Add(int64(nearly)); len(passed) > 0 {
				t.Errorf("%s\nreplay: go test ./test/conservation -run NoCap -seed %d -seeds 1", strings.Join(passed, "\n"), seed)
			}
		})
	}
	t.Cleanup(func() {
		if ran.Load() >= 10 && reached.Load() < ran.Load() {
			t.Errorf("%d seeds came near a cap only %d times, which proves nothing", ran.Load(), reached.Load())
		}
	})
}

func TestAnAgentThatSkipsCapsIsCaught(t *testing.T) {
	for seed := range uint64(5) {
		if passed, _ := playCaps(t, seed+1, true); len(passed) > 0 {
			return
		}
	}
	t.Error("no seed noticed")
}

func TestWhatACappedTenantLeavesIsUsedByTheOthers(t *testing.T) {
	const limit, most, window = 9000, 600, 4 * time.Second
	inWorld(t, []policy.Policy{quota(limit, coordinator.Every(window), withCaps(map[string]int64{"trial": most}))}, func(w *world) {
		var calls sync.WaitGroup
		var capped, all atomic.Int64
		scoredEndMs := time.Now().Add(3 * window).UnixMilli()
		for region := range 3 {
			a := w.start(place{region: fmt.Sprint("r", region), roundTrip: 20 * time.Millisecond})
			for _, tenant := range []string{"trial", "acme", "globex"} {
				calls.Go(func() {
					for ; time.Now().UnixMilli() < scoredEndMs; time.Sleep(20 * time.Millisecond) {
						if d := a.check(tenant, 20); d.Allowed && d.ResetAtMs == scoredEndMs {
							if all.Add(20); tenant == "trial" {
								capped.Add(20)
							}
						}
					}
				})
			}
		}
		if calls.Wait(); capped.Load() > most || capped.Load() < most*9/10 || all.Load() < limit*98/100 {
			w.Errorf("the capped tenant used %d of %d, and all used %d of %d", capped.Load(), most, all.Load(), limit)
		}
	})
}

func TestAnAgentOfRelease1IsFencedUnderCapsEvenIfItFailsOpen(t *testing.T) {
	inWorld(t, []policy.Policy{quota(1000, hourly, withCaps(map[string]int64{key: 10}), failOpen)}, func(w *world) {
		a := w.start(place{region: "old", release1: true})
		must(w.T, a.reload([]policy.Policy{quota(1000, hourly, fair, failOpen)}))
		if d := a.check(key, 50); d.Reason != federate.ReasonFenced {
			w.Errorf("the decision is %+v", d)
		}
	})
}

func TestTheCoordinatorImposesItsOwnCap(t *testing.T) {
	inWorld(t, []policy.Policy{quota(1000, hourly, withCaps(map[string]int64{key: 10}))}, func(w *world) {
		a := w.start(place{region: "stale"})
		must(w.T, a.reload([]policy.Policy{quota(1000, hourly, withCaps(map[string]int64{key: 500}))}))
		if admitted := a.spend(50, time.Millisecond); admitted != 10 {
			w.Errorf("%d were admitted under a cap of 10", admitted)
		}
	})
}
