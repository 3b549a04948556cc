package gatetest

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

// TTL is that of [Concurrent].
const TTL = 10 * time.Second

// Flaky is a concurrency limiter whose permits can be put out of reach.
type Flaky struct {
	*federate.Limiter
	// Down fails renewals and releases, as an agent that does not answer would.
	Down atomic.Bool
	// Blocked answers renewals as for a blocked key.
	Blocked atomic.Bool
	// Delay holds back the answer to Acquire.
	Delay time.Duration
	// Checks and Acquires count those calls.
	Checks, Acquires atomic.Int64
}

// Concurrent returns the concurrency limit "streams".
func Concurrent(t *testing.T, limit int64) *Flaky {
	t.Helper()
	return &Flaky{Limiter: Open(t, memcoord.New(), federate.Config{Name: "streams", Algorithm: federate.Concurrency, Limit: limit, TTL: TTL})}
}

// Check counts the call.
func (f *Flaky) Check(ctx context.Context, key string, cost int64) (federate.Decision, error) {
	f.Checks.Add(1)
	return f.Limiter.Check(ctx, key, cost)
}

// Acquire counts the call, and answers after Delay.
func (f *Flaky) Acquire(ctx context.Context, key string, cost int64) (federate.Permit, federate.Decision, error) {
	f.Acquires.Add(1)
	defer time.Sleep(f.Delay)
	return f.Limiter.Acquire(ctx, key, cost)
}

// Renew follows Down and Blocked.
func (f *Flaky) Renew(id string) (federate.Permit, error) {
	switch {
	case f.Down.Load():
		return federate.Permit{}, client.ErrUnavailable
	case f.Blocked.Load():
		return federate.Permit{ID: id, Reason: federate.ReasonBlocked}, nil
	}
	return f.Limiter.Renew(id)
}

// Release follows Down.
func (f *Flaky) Release(id string) error {
	if f.Down.Load() {
		return client.ErrUnavailable
	}
	return f.Limiter.Release(id)
}

// ExpectOpen fails the test unless this many permits are open.
func (f *Flaky) ExpectOpen(t *testing.T, want int64) {
	t.Helper()
	if got := f.Stats().OpenPermits; got != want {
		t.Errorf("%d permits are open, want %d", got, want)
	}
}

// ExpectPanic runs a call whose handler panics, and fails the test unless that gets through.
func ExpectPanic(t *testing.T, call func()) {
	t.Helper()
	defer func() {
		if recover() == nil {
			t.Error("the handler's panic was swallowed")
		}
	}()
	call()
}
