package federate_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/testkit/tier"
)

const (
	timeout = 500 * time.Millisecond

	roundRequests = 256
	roundTakes    = 40 * time.Millisecond
	requestTakes  = 250 * time.Microsecond
	// ceiling is the requests a second that full rounds come to.
	ceiling = float64(roundRequests*time.Second) / float64(roundTakes+roundRequests*requestTakes)
)

// slowStore commits in rounds, first come first served, as Postgres and etcd do.
type slowStore struct {
	store     *memcoord.Coordinator
	roundTrip time.Duration
	jobs      chan *storeJob
}

type storeJob struct {
	gone <-chan struct{}
	left int
	done chan struct{}
}

func startSlowStore(t *testing.T, roundTrip time.Duration) *slowStore {
	t.Helper()
	s := &slowStore{store: memcoord.New(), roundTrip: roundTrip, jobs: make(chan *storeJob, 1024)}
	var running sync.WaitGroup
	t.Cleanup(func() {
		close(s.jobs)
		running.Wait()
	})
	running.Go(func() {
		for first := range s.jobs {
			for job := first; job != nil; {
				job = s.round(job)
			}
		}
	})
	return s
}

// round returns the job that it had no room to finish, if any.
func (s *slowStore) round(job *storeJob) (unfinished *storeJob) {
	var finished []*storeJob
	room := roundRequests
	for job != nil && room > 0 {
		select {
		case <-job.gone:
			job.left = 0
		default:
		}
		count := min(job.left, room)
		if room, job.left = room-count, job.left-count; job.left == 0 {
			if finished, job = append(finished, job), nil; len(s.jobs) > 0 {
				job = <-s.jobs
			}
		}
	}
	time.Sleep(roundTakes + time.Duration(roundRequests-room)*requestTakes)
	for _, j := range finished {
		close(j.done)
	}
	return job
}

func (s *slowStore) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	time.Sleep(s.roundTrip / 2)
	job := &storeJob{gone: ctx.Done(), left: len(batch.Requests), done: make(chan struct{})}
	s.jobs <- job
	select {
	case <-job.done:
	case <-ctx.Done():
		return coordinator.Result{}, ctx.Err()
	}
	defer time.Sleep(s.roundTrip / 2)
	return s.store.Lease(ctx, batch)
}

func (s *slowStore) policies(t *testing.T, names ...string) (limiters []*federate.Limiter) {
	t.Helper()
	group, err := federate.NewGroup(s, federate.GroupConfig{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = group.Close() })
	for _, name := range names {
		limiter, err := group.Set(federate.Config{Name: name, Limit: 100, Window: time.Hour})
		if err != nil {
			t.Fatal(err)
		}
		limiters = append(limiters, limiter)
	}
	return limiters
}

// newKeys is the outcome of calls that each had a key of their own.
type newKeys struct {
	mu                               sync.Mutex
	offered, admitted, refusedAtOnce float64
	longest                          time.Duration
}

// offer makes calls at a rate a second, and returns when all are answered.
func (n *newKeys) offer(t *testing.T, limiter *federate.Limiter, rate float64, length time.Duration) {
	t.Helper()
	const every = 5 * time.Millisecond
	var calls sync.WaitGroup
	for began, made := time.Now(), 0; time.Since(began) < length; time.Sleep(every) {
		for ; float64(made) < rate*(time.Since(began)+every).Seconds(); made++ {
			key := fmt.Sprintf("%p/%d", limiter, made)
			calls.Go(func() { n.call(t, limiter, key) })
		}
	}
	calls.Wait()
}

func (n *newKeys) call(t *testing.T, limiter *federate.Limiter, key string) {
	t.Helper()
	began := time.Now()
	decision, err := limiter.Check(t.Context(), key, 1)
	if err != nil {
		t.Error(err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.offered, n.longest = n.offered+1, max(n.longest, time.Since(began))
	if decision.Allowed {
		n.admitted++
	} else if time.Since(began) == 0 {
		n.refusedAtOnce++
	}
}

func TestAFloodLevelsOffAndSparesOtherPolicies(t *testing.T) {
	for _, c := range []struct {
		name      string
		roundTrip time.Duration
		times     float64
		agents    int
		// The first second is the worst, and weighs heavily in so short a run.
		used, spared float64
	}{
		{"near", time.Millisecond, 3, 1, 0.8, 0.99},
		{"far", 80 * time.Millisecond, 3, 1, 0.7, 0.99},
		{"ten times the ceiling", time.Millisecond, 10, 1, 0.7, 0.95},
		{"four agents", 20 * time.Millisecond, 3, 4, 0.7, 0.85},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.name != "near" {
				tier.Long(t)
			}
			synctest.Test(t, func(t *testing.T) {
				const length = 6 * time.Second
				store := startSlowStore(t, c.roundTrip)
				var flood, neighbour newKeys
				var loads sync.WaitGroup
				var flooded []*federate.Limiter
				for range c.agents {
					limiters := store.policies(t, "flooded", "neighbour")
					flooded = append(flooded, limiters[0])
					loads.Go(func() { flood.offer(t, limiters[0], c.times*ceiling/float64(c.agents), length) })
					loads.Go(func() { neighbour.offer(t, limiters[1], 100/float64(c.agents), length) })
				}
				loads.Wait()
				var shed, outages int64
				for _, limiter := range flooded {
					shed, outages = shed+limiter.Stats().Shed, outages+limiter.Group().Stats().Outages
				}
				used, atOnce := flood.admitted/ceiling/length.Seconds(), flood.refusedAtOnce/(flood.offered-flood.admitted)
				t.Logf("%.2f of the ceiling; %.2f of refusals at once; waits up to %v and %v", used, atOnce, flood.longest, neighbour.longest)
				if used < c.used || atOnce < 0.7 || max(flood.longest, neighbour.longest) > 2*timeout {
					t.Error("the flood did not level off")
				}
				if neighbour.admitted < c.spared*neighbour.offered || outages > 0 && c.agents == 1 || outages == 0 && float64(shed) != flood.refusedAtOnce {
					t.Errorf("the neighbour got %v of %v; %d outages; %d counted as shed, of %v", neighbour.admitted, neighbour.offered, outages, shed, flood.refusedAtOnce)
				}
			})
		})
	}
}

func TestABurstThatTheStoreCanTakeIsNotRefused(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour})
		var burst newKeys
		// A new process gets about 5,000 through within its time-out, by an order that varies from run to run.
		if burst.offer(w.T, limiter, 600_000, time.Millisecond); burst.admitted != 3000 {
			w.Errorf("admitted %v of %v", burst.admitted, burst.offered)
		}
	})
}

func TestWorkWhoseCallerHasGoneIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := startSlowStore(t, time.Millisecond).policies(t, "default")[0]
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		const callers = 5000
		var calls sync.WaitGroup
		for i := range callers {
			calls.Go(func() { _, _ = limiter.Check(ctx, fmt.Sprint(i), 1) })
		}
		calls.Wait()
		time.Sleep(time.Minute)
		if granted := limiter.Stats().Granted; granted > callers/3 {
			t.Errorf("%d keys were leased for callers who had left", granted)
		}
	})
}

func TestOneLateTripIsNoOutage(t *testing.T) {
	for _, rate := range []float64{1, 250} {
		inWorld(t, 100*time.Millisecond, func(w world) {
			limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour})
			time.AfterFunc(1500*time.Millisecond, func() { w.dropNext.Store(true) })
			var calls newKeys
			calls.offer(w.T, limiter, rate, 4*time.Second)
			stats := limiter.Group().Stats()
			if calls.admitted != calls.offered || calls.longest > 2*timeout || stats.FailedTrips != 1 || stats.Outages != 0 {
				w.Errorf("admitted %v of %v, with waits up to %v; %+v", calls.admitted, calls.offered, calls.longest, stats)
			}
		})
	}
}

func TestAStoreThatFailsOnlyLeasesIsNamedAndNotHammered(t *testing.T) {
	inWorld(t, 200*time.Microsecond, func(w world) {
		var log strings.Builder
		limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		w.expect(limiter, "first", 1, federate.ReasonOK)
		w.storeFull.Store(true)
		before := w.trips.Load()
		w.expect(limiter, "second", 1, federate.ReasonUnavailable)
		if trips := w.trips.Load() - before; trips > 100 {
			w.Errorf("one call made %d trips", trips)
		}
		w.storeFull.Store(false)
		w.expect(limiter, "second", 1, federate.ReasonOK)
		if _ = limiter.Close(); strings.Count(log.String(), "the store is full") != 1 {
			w.Errorf("want one warning with the cause, got %q", log.String())
		}
	})
}

func TestAShortStallRefusesNothing(t *testing.T) {
	for _, c := range []struct {
		roundTrip, stall time.Duration
		rate             float64
	}{
		{time.Millisecond, 300 * time.Millisecond, 2000},
		{100 * time.Millisecond, 300 * time.Millisecond, 2000},
		{100 * time.Millisecond, 600 * time.Millisecond, 100},
	} {
		inWorld(t, c.roundTrip, func(w world) {
			limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour})
			time.AfterFunc(time.Second, func() { w.stalledUntilNs.Store(time.Now().Add(c.stall).UnixNano()) })
			var calls newKeys
			if calls.offer(w.T, limiter, c.rate, 3*time.Second); calls.admitted != calls.offered || limiter.Group().Stats().FailedTrips > 0 {
				w.Errorf("%+v: admitted %v of %v; %+v", c, calls.admitted, calls.offered, limiter.Group().Stats())
			}
		})
	}
}

func TestACutThatHealsWithinTheTimeOutIsNoOutage(t *testing.T) {
	inWorld(t, time.Millisecond, func(w world) {
		limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour})
		time.AfterFunc(time.Second, func() { w.cut.Store(true) })
		time.AfterFunc(1400*time.Millisecond, func() { w.cut.Store(false) })
		var calls newKeys
		calls.offer(w.T, limiter, 100, 3*time.Second)
		if stats := limiter.Group().Stats(); stats.Outages != 0 || calls.offered-calls.admitted > 5 {
			w.Errorf("admitted %v of %v; %+v", calls.admitted, calls.offered, stats)
		}
	})
}

func TestOneLateHeartbeatIsNoOutage(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour})
		time.Sleep(time.Second)
		w.dropNext.Store(true)
		time.Sleep(time.Minute)
		if stats := limiter.Group().Stats(); stats.FailedTrips != 1 || stats.Outages != 0 {
			w.Errorf("%+v", stats)
		}
	})
}

func TestASilentCoordinatorIsWaitedForOnlyUntilItsProbeFails(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		limiter := w.limiter(federate.Config{Limit: 100, Window: time.Hour})
		w.expect(limiter, "key", 1, federate.ReasonOK)
		w.cut.Store(true)
		var calls newKeys
		calls.offer(w.T, limiter, 100, 2*time.Second)
		if calls.admitted > 0 || calls.longest > timeout*13/8 || calls.refusedAtOnce < 120 {
			w.Errorf("admitted %v, refused %v at once, and waited up to %v", calls.admitted, calls.refusedAtOnce, calls.longest)
		}
	})
}
