package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const (
	// In-process contenders work in runs this long, so that the race's own clock
	// reads do not count.
	runLength = 1000
	// A turn is long enough to include the upkeep of the keys it has warmed.
	warmTurn = 400 * time.Millisecond
)

// warmChecks times a warm in-process check beside its floor and its peers.
func warmChecks(ctx context.Context, l *lab.Lab) error {
	return withRedis(ctx, func(f *fleet.Fleet, server *fleet.Redis) error {
		client := redisClient(f, server, 0)
		limiter, err := roomyLimiter()
		if err != nil {
			return err
		}
		f.OnClose(limiter.Close)
		bucket, bucketErr := roomyBucket(f, time.Second)
		shallow, shallowErr := roomyBucket(f, time.Millisecond)
		if err := errors.Join(bucketErr, shallowErr); err != nil {
			return err
		}

		one := shuffledKeys(1)
		rates, err := lab.Race(ctx, warmTurn,
			checksOn(limiter, one, 1), floorOn(one), timeRateAllows(1), checksOn(limiter, one, 2), timeRateAllows(2), redisRateAllows(client),
			checksOn(bucket, one, 1), checksOn(bucket, one, 2), checksOn(shallow, one, 1))
		if err != nil {
			return err
		}
		many := shuffledKeys(100_000)
		if err := leaseAhead(ctx, limiter, many, 4*time.Second); err != nil {
			return err
		}
		spread, err := lab.Race(ctx, warmTurn, checksOn(limiter, many, 1), floorOn(many))
		if err != nil {
			return err
		}

		table := lab.Table{Header: []string{"Warm check", "ns", "Beside", "ns", "Ratio of times"}}
		row := func(name string, own float64, peer string, theirs float64) {
			table.Add(name, nanoseconds(own), peer, nanoseconds(theirs), fmt.Sprintf("%.2f", theirs/own))
		}
		row("1 key", rates[0], "the floor", rates[1])
		row("100,000 keys", spread[0], "the floor", spread[1])
		row("1 key", rates[0], "`x/time/rate`", rates[2])
		row("1 key, 2 goroutines", rates[3], "`x/time/rate`", rates[4])
		row("a bucket, 1 key", rates[6], "`x/time/rate`", rates[2])
		row("a bucket, 1 key, 2 goroutines", rates[7], "`x/time/rate`", rates[4])
		row("a bucket that fills in 1 ms, 1 key", rates[8], "`x/time/rate`", rates[2])
		table.Add("1 key", nanoseconds(rates[0]), "`redis_rate`, 64 callers", nanoseconds(rates[5]), fmt.Sprintf("1/%.0f", rates[0]/rates[5]))
		return l.Table("warm", table)
	})
}

func nanoseconds(perSecond float64) string { return fmt.Sprintf("%.0f", 1e9/perSecond) }

// roomyLimiter returns a limiter that never runs out, on a coordinator in memory.
func roomyLimiter() (*federate.Limiter, error) {
	return federate.New(memcoord.New(), federate.Config{Limit: coordinator.MaxLimit, Window: 24 * time.Hour, Timeout: 10 * time.Second})
}

// roomyBucket returns a bucket that never runs out, and whose burst is the given time's worth of its rate.
func roomyBucket(f *fleet.Fleet, refill time.Duration) (*federate.Limiter, error) {
	const perSecond = 1e12
	limiter, err := federate.New(memcoord.New(), federate.Config{
		Algorithm: federate.Bucket, Limit: perSecond, Window: time.Second, Burst: int64(perSecond * refill.Seconds()), Timeout: 10 * time.Second,
	})
	if err == nil {
		f.OnClose(limiter.Close)
	}
	return limiter, err
}

// shuffledKeys returns 16-byte keys, laid out in the order in which they are used
// and unrelated to the order of any table.
func shuffledKeys(count int) []string {
	keys := make([]string, count)
	for i, n := range rand.Perm(count) {
		keys[i] = numberedKey(n)
	}
	return keys
}

// leaseAhead creates the keys in another order than they are used in, and goes round
// them until their leases have grown.
func leaseAhead(ctx context.Context, limiter *federate.Limiter, keys []string, length time.Duration) error {
	checks := make([]federate.Check, len(keys))
	for i, n := range rand.Perm(len(keys)) {
		checks[i] = federate.Check{Limiter: limiter, Key: keys[n], Cost: 1}
	}
	for began := time.Now(); time.Since(began) < length; {
		for batch := range slices.Chunk(checks, federate.MaxChecks) {
			if _, err := federate.CheckBatch(ctx, batch); err != nil {
				return err
			}
		}
	}
	return nil
}

func checksOn(limiter *federate.Limiter, keys []string, callers int) lab.Contender {
	positions := make([]int, callers)
	for caller := range positions {
		positions[caller] = caller * len(keys) / callers
	}
	return lab.Contender{Name: "Check", Callers: callers, Call: func(ctx context.Context, caller int) (int, error) {
		at := positions[caller]
		for range runLength {
			if at++; at == len(keys) {
				at = 0
			}
			if decision, err := limiter.Check(ctx, keys[at], 1); !decision.Allowed {
				return 0, errors.Join(err, fmt.Errorf("a check was denied as %v", decision.Reason))
			}
		}
		positions[caller] = at
		return runLength, nil
	}}
}

// floorOn does the least that a check could: one monotonic clock read, one lookup
// in a plain map with no lock, and one compare-and-swap.
func floorOn(keys []string) lab.Contender {
	counters := make(map[string]*atomic.Int64, len(keys))
	for _, n := range rand.Perm(len(keys)) {
		counters[strings.Clone(keys[n])] = new(atomic.Int64)
	}
	origin, at := time.Now(), 0
	return lab.Contender{Name: "floor", Callers: 1, Call: func(context.Context, int) (int, error) {
		for range runLength {
			if at++; at == len(keys) {
				at = 0
			}
			counter := counters[keys[at]]
			if value := counter.Load(); time.Since(origin) < 0 || !counter.CompareAndSwap(value, value+1) {
				return 0, errors.New("an uncontended swap failed")
			}
		}
		return runLength, nil
	}}
}

func timeRateAllows(callers int) lab.Contender {
	limiter := rate.NewLimiter(1e12, 1e9)
	return lab.Contender{Name: "x/time/rate", Callers: callers, Call: func(context.Context, int) (int, error) {
		for range runLength {
			if !limiter.Allow() {
				return 0, errors.New("a call was denied")
			}
		}
		return runLength, nil
	}}
}

func redisRateAllows(client *redis.Client) lab.Contender {
	limiter := redis_rate.NewLimiter(client)
	return lab.Contender{Name: "redis_rate", Callers: 64, Call: func(ctx context.Context, _ int) (int, error) {
		_, err := limiter.Allow(ctx, "key", redis_rate.PerSecond(1_000_000))
		return 1, err
	}}
}
