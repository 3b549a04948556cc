package uplink

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// A slow link can stretch a trip's time-out past the time that a stop has. While
// stopping, a trip gets only this long, so that there is time for another.
const stoppingTimeout = 1500 * time.Millisecond

func (u *Uplink) tripContext(timeout time.Duration) (context.Context, context.CancelFunc) {
	if u.Stopping() {
		return context.WithTimeout(u.ctx, min(timeout, stoppingTimeout))
	}
	return context.WithTimeout(u.beforeStop, timeout)
}

// Leaver is a wallet's driver that takes no more calls and has credit to see back.
type Leaver interface {
	// Tick makes it look at its surroundings again.
	Tick()
	// WriteOff makes it give up.
	WriteOff()
}

// leavers are those that have not finished. The zero value is empty.
type leavers struct {
	mu  sync.Mutex
	set map[Leaver]struct{}
	// emptied is closed, if set, when the last one finishes.
	emptied chan struct{}
}

// SetLeaving adds a leaver to those that Stop waits for, or removes it.
func (u *Uplink) SetLeaving(leaver Leaver, unfinished bool) {
	l := &u.leavers
	l.mu.Lock()
	defer l.mu.Unlock()
	if unfinished {
		if l.set == nil {
			l.set = map[Leaver]struct{}{}
		}
		l.set[leaver] = struct{}{}
		return
	}
	if delete(l.set, leaver); len(l.set) == 0 {
		if l.set = nil; l.emptied != nil {
			close(l.emptied)
			l.emptied = nil
		}
	}
}

// DelayStop makes Stop wait, as it does for a leaver, until done is called.
func (u *Uplink) DelayStop() (done func()) {
	e := &errand{}
	u.SetLeaving(e, true)
	return func() { u.SetLeaving(e, false) }
}

// errand is a leaver that drives itself. It has a size, so that each has its own address.
type errand struct{ _ byte }

func (*errand) Tick()     {}
func (*errand) WriteOff() {}

func (l *leavers) list() []Leaver {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.set))
}

func (l *leavers) await(ctx context.Context) {
	emptied := make(chan struct{})
	l.mu.Lock()
	if len(l.set) == 0 {
		close(emptied)
	} else {
		l.emptied = emptied
	}
	l.mu.Unlock()
	select {
	case <-emptied:
	case <-ctx.Done():
	}
}

// Stopping reports whether Stop has been called.
func (u *Uplink) Stopping() bool { return u.stopping.Load() }

// Stopped reports whether the uplink makes no more trips.
func (u *Uplink) Stopped() bool { return u.ctx.Err() != nil }

// Stop calls closeMeters, and then goes on making trips until all credit is back
// or ctx ends. What is left is written off.
func (u *Uplink) Stop(ctx context.Context, closeMeters func()) {
	u.stopping.Store(true)
	defer time.AfterFunc(stoppingTimeout, u.cutShort).Stop()
	for _, leaver := range u.leavers.list() {
		leaver.Tick()
	}
	closeMeters()
	u.Kick()
	u.leavers.await(ctx)
	u.trips.stop()
	u.cancel()
	u.running.Wait()
	for _, leaver := range u.leavers.list() {
		leaver.WriteOff()
	}
	u.flushWriteOffs()
}
