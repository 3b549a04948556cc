package commit

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/level"
)

const (
	// A round's time-out starts short, so that a dead connection is soon
	// replaced, and grows to suit a store that is only slow.
	minTimeout = time.Second
	maxTimeout = 8 * time.Second
	// pauseAfterFailure keeps a busy process from redialling a dead store in a loop.
	pauseAfterFailure = 20 * time.Millisecond
	sweepEvery        = time.Second
)

// writer is the one goroutine that updates the store.
type writer struct {
	driver Driver
	queue  <-chan *job
	levels *level.Memory

	waiting []*job
	memory  memory
	timeout time.Duration
	sweepAt time.Time
	idle    sweeper
}

func (w *writer) run(ctx context.Context) {
	var searches sync.WaitGroup
	defer searches.Wait()
	for w.gather(ctx) {
		r := newRound(w.waiting, w.memory, w.levels, !time.Now().Before(w.sweepAt), &w.idle.due)
		lastTry := w.timeout == maxTimeout
		err := w.commit(ctx, r)
		if err != nil {
			w.idle.due = nil // A later search finds them again.
		} else if r.level >= coordinator.SeatsLevel {
			w.idle.look(ctx, w.driver, r.clockMs, searches.Go)
		}
		if errors.Is(err, ErrSlow) && !lastTry {
			continue // Jobs are safe to repeat, so those whose callers still wait go again.
		}
		w.waiting = append(r.finish(err), w.waiting[len(r.parts):]...)
		if err != nil {
			time.Sleep(pauseAfterFailure)
		}
	}
}

// gather waits for a job whose caller still waits, or for marks to sweep, and takes up to
// a round's worth. It returns false once ctx ends.
func (w *writer) gather(ctx context.Context) bool {
	for ctx.Err() == nil {
		if len(w.idle.found) > 0 {
			w.idle.take(<-w.idle.found)
		}
		w.takeQueued()
		w.waiting = slices.DeleteFunc(w.waiting, func(j *job) bool { return j.ctx.Err() != nil })
		if len(w.waiting) > 0 {
			return true
		}
		var sweep <-chan time.Time
		if len(w.idle.due) > 0 {
			sweep = time.After(sweepPause)
		}
		select {
		case <-sweep:
			return true
		case found := <-w.idle.found:
			w.idle.take(found)
		case j := <-w.queue:
			w.waiting = append(w.waiting, j)
		case <-ctx.Done():
		}
	}
	return false
}

func (w *writer) takeQueued() {
	weight := 0
	for _, j := range w.waiting {
		weight += j.weight()
	}
	for weight < maxRequests {
		if len(w.queue) == 0 {
			// Yield once, so that the callers that the last round answered can join this one.
			if runtime.Gosched(); len(w.queue) == 0 {
				return
			}
		}
		j := <-w.queue
		w.waiting, weight = append(w.waiting, j), weight+j.weight()
	}
}

func (w *writer) commit(ctx context.Context, r *round) error {
	began := time.Now()
	ctx, cancel := context.WithTimeoutCause(ctx, w.timeout, ErrSlow)
	defer cancel()
	backlog, err := w.driver.Update(ctx, r.view.ids, r.decide)
	switch {
	case err == nil:
		w.levels.Saw(r.level)
		w.memory, w.timeout = r.after, min(max(4*time.Since(began), minTimeout), maxTimeout)
		if r.sweep && !backlog {
			w.sweepAt = began.Add(sweepEvery)
		}
	case ctx.Err() != nil:
		w.timeout = min(2*w.timeout, maxTimeout)
		err = fmt.Errorf("%w: %w", context.Cause(ctx), err)
	}
	return err
}
