package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"
)

const (
	maxCallsInFlight = 256 // to one target
	maxChecksPerCall = 1000
	defaultTick      = 20 * time.Millisecond
	defaultTimeout   = 5 * time.Second
)

var errBacklog = fmt.Errorf("not sent: %d calls were already waiting", maxCallsInFlight)

// A Limiter is what a load calls: an agent, or a limiter in this process.
type Limiter interface {
	// Decide makes the same check a number of times, and returns a decision for each.
	Decide(ctx context.Context, check Check, times int) ([]Decision, error)
}

// A Target is one limiter and its part of a load.
type Target struct {
	// Region groups targets in the report.
	Region  string
	Limiter Limiter
	// Rate is in checks a second.
	Rate float64
	// Due, if set, replaces Rate. It yields times since the load's start, in order, and how
	// many checks fall due at each.
	Due iter.Seq2[time.Duration, int]
}

func (t Target) loaded() bool { return t.Rate > 0 || t.Due != nil }

// A Load is an open loop on one key: checks fall due at a fixed rate, however
// slowly earlier ones are answered.
type Load struct {
	Policy, Key string
	// Cost is each check's. Zero means 1.
	Cost int64
	// NextCost, if set, replaces Cost. It is called for each call, concurrently.
	NextCost func() int64
	Targets  []Target
	// Work, if set, makes each check an Acquire, and says what is done under its permit. It is
	// called concurrently. Each target's limiter must be a [Client]. Work ends with the load.
	Work func() Work
	// Align, if set, delays the start to the next boundary of windows this long.
	Align time.Duration
	// For, if set, ends the load that long after its start.
	For time.Duration
	// Tick is the least time between calls to a target; the checks that fall due
	// meanwhile go in one batch. Zero means 20 ms.
	Tick time.Duration
	// Stagger spreads the targets' checks out, where equal rates would coincide.
	Stagger bool
	// Timeout bounds each call. Zero means 5 s.
	Timeout time.Duration
}

// A Traffic is a load under way.
type Traffic struct {
	load  Load
	began time.Time
	stop  context.CancelFunc
	done  chan struct{}

	mu    sync.Mutex
	calls []Call
	ended time.Time
}

// Run offers the load for its whole length, which must be set, or until ctx ends.
func (l Load) Run(ctx context.Context) Trace { return l.Start(ctx).Wait() }

// Start offers the load in the background until it ends, ctx ends or Stop is
// called. With Align, it returns at the boundary.
func (l Load) Start(ctx context.Context) *Traffic {
	l.Tick, l.Timeout = cmp.Or(l.Tick, defaultTick), cmp.Or(l.Timeout, defaultTimeout)
	if l.NextCost == nil {
		l.NextCost = func() int64 { return cmp.Or(l.Cost, 1) }
	}
	t := &Traffic{load: l, began: time.Now(), done: make(chan struct{})}
	if l.Align > 0 {
		t.began = t.began.Add(l.Align - time.Duration(t.began.UnixNano())%l.Align)
		_ = Sleep(ctx, time.Until(t.began))
	}
	ctx, t.stop = context.WithCancel(ctx)
	working, endWork := context.WithCancel(ctx)
	var offers sync.WaitGroup
	for i, target := range l.Targets {
		phase := 0.5
		if l.Stagger {
			phase = (float64(i) + 0.5) / float64(len(l.Targets))
		}
		if target.loaded() {
			offers.Go(func() { t.offer(ctx, working, target, phase) })
		}
	}
	go func() {
		defer close(t.done)
		var end <-chan time.Time
		if l.For > 0 {
			end = time.After(time.Until(t.began.Add(l.For)))
		}
		var ended time.Time
		select {
		case <-ctx.Done():
			ended = time.Now()
		case <-end:
			ended = t.began.Add(l.For)
		}
		t.mu.Lock()
		t.ended = ended
		t.mu.Unlock()
		endWork()
		offers.Wait()
		t.stop()
	}()
	return t
}

// Stop ends the load and waits for the calls in flight.
func (t *Traffic) Stop() Trace {
	t.stop()
	return t.Wait()
}

// Wait waits for the load to end by itself.
func (t *Traffic) Wait() Trace {
	<-t.done
	return t.Trace()
}

// Trace returns the calls that have ended so far.
func (t *Traffic) Trace() Trace {
	t.mu.Lock()
	defer t.mu.Unlock()
	trace := Trace{Began: t.began, Ended: t.ended, Calls: slices.Clip(t.calls)}
	if trace.Ended.IsZero() {
		trace.Ended = time.Now()
	}
	return trace
}

// AwaitGrants waits until every region under load has been granted a check, by
// a call that began after AwaitGrants did.
func (t *Traffic) AwaitGrants(ctx context.Context, within time.Duration) error {
	return t.AwaitGrantsSince(ctx, time.Now(), within)
}

// AwaitGrantsSince is AwaitGrants for calls that began at or after a moment.
func (t *Traffic) AwaitGrantsSince(ctx context.Context, since time.Time, within time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	return Poll(ctx, func(context.Context) error {
		recent := t.Trace().Since(since)
		var err error
		for _, target := range t.load.Targets {
			if seen := recent.In(target.Region); target.loaded() && seen.Count(OK) == 0 {
				err = errors.Join(err, fmt.Errorf("no grant in %s, only %v", target.Region, seen.Reasons()))
			}
		}
		return err
	})
}

// offer makes a target's calls until ctx ends. Their permits are held until working does, at most.
func (t *Traffic) offer(ctx, working context.Context, target Target, phase float64) {
	var calls sync.WaitGroup
	defer calls.Wait()
	slots, perCall := make(chan struct{}, maxCallsInFlight), maxChecksPerCall
	if t.load.Work != nil {
		perCall = 1
	}
	schedule := target.Due
	if schedule == nil {
		schedule = t.steady(ctx, target.Rate, phase)
	}
	for at, due := range schedule {
		if t.load.For > 0 && at > t.load.For || Sleep(ctx, time.Until(t.began.Add(at))) != nil {
			return
		}
		for ; due > 0; due -= perCall {
			times := min(due, perCall)
			select {
			case slots <- struct{}{}:
				calls.Go(func() {
					t.call(working, target, times)
					<-slots
				})
			default:
				now := time.Now()
				t.record(Call{Region: target.Region, Began: now, Ended: now, Cost: t.load.NextCost(), Reasons: map[Reason]int{Failed: times}, Err: errBacklog})
			}
		}
	}
}

// steady places check i at (i + phase)/rate, so that a load of whole windows puts none on
// a boundary. It does its own waiting, to gather all that fell due meanwhile.
func (t *Traffic) steady(ctx context.Context, rate, phase float64) iter.Seq2[time.Duration, int] {
	dueBy := func(elapsed time.Duration) int {
		if t.load.For > 0 {
			elapsed = min(elapsed, t.load.For)
		}
		return int(elapsed.Seconds()*rate + 1 - phase)
	}
	return func(yield func(time.Duration, int) bool) {
		var elapsed time.Duration
		for sent := 0; t.load.For == 0 || sent < dueBy(t.load.For); {
			next := time.Duration((float64(sent) + phase) / rate * float64(time.Second))
			if sent > 0 {
				next = max(next, elapsed+t.load.Tick)
			}
			if Sleep(ctx, time.Until(t.began.Add(next))) != nil {
				return
			}
			elapsed = time.Since(t.began)
			due := max(dueBy(elapsed)-sent, 1)
			if sent += due; !yield(0, due) {
				return
			}
		}
	}
}

// call is not cancelled with the load: the limiter could admit a cancelled call, and
// the trace would miss it.
func (t *Traffic) call(working context.Context, target Target, times int) {
	check := Check{Policy: t.load.Policy, Key: t.load.Key, Cost: t.load.NextCost()}
	if t.load.Work != nil {
		t.record(target.Hold(working, check, t.load.Work(), t.load.Timeout))
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(working), t.load.Timeout)
	defer cancel()
	t.record(target.Call(ctx, check, times))
}

// Call makes the same check a number of times in one call, and records it for the judge.
func (t Target) Call(ctx context.Context, check Check, times int) Call {
	began := time.Now()
	decisions, err := t.Limiter.Decide(ctx, check, times)
	return t.answered(began, check, times, decisions, err)
}

func (t Target) answered(began time.Time, check Check, times int, decisions []Decision, err error) Call {
	if err == nil && len(decisions) != times {
		err = fmt.Errorf("%d decisions for %d checks", len(decisions), times)
	}
	call := Call{Region: t.Region, Began: began, Ended: time.Now(), Cost: check.Cost, Err: err, Reasons: map[Reason]int{}}
	if err != nil {
		call.Reasons[Failed] = times
		decisions = nil
	}
	for _, decision := range decisions {
		call.Reasons[countAs(decision)]++
		call.Last = decision
	}
	return call
}

// countAs trusts Allowed when it disagrees with the reason, as callers do. Anything
// allowed counts against the limit unless it is marked Degraded or Shadow.
func countAs(d Decision) Reason {
	switch {
	case d.Allowed && d.Reason != Degraded && d.Reason != Shadow:
		return OK
	case !d.Allowed && (d.Reason == OK || d.Reason == Degraded || d.Reason == Shadow):
		return OverLimit
	}
	return d.Reason
}

func (t *Traffic) record(call Call) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls = append(t.calls, call)
}
