package fairmeter

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/tranche/tranche/internal/protocol/fair"
)

// A meter starts with one till, whose verdicts are exact. These two count from one visit to the next.
const (
	// It opens a till for each core once this many callers have found the first one locked.
	spreadAtCollisions = 64
	// It goes back to one after fewer calls than this.
	busyAtCalls = 1024
)

// till is padded so that two cores never write to one cache line.
type till struct {
	_  [64]byte
	mu sync.Mutex
	fair.Till
	stripe uint8
	// calls counts the checks since the last visit.
	calls int64
	_     [64]byte
}

// tills are a meter's open tills. Its lock orders the changes.
type tills struct {
	first till
	// spread starts with first, and is nil while that is the only one.
	spread     atomic.Pointer[[]*till]
	collisions atomic.Int32
}

// A sync.Pool keeps what a core put back for that core, so tickets tells each core
// which till it used last.
var (
	tickets       = sync.Pool{New: func() any { return &ticketNumbers[0] }}
	ticketNumbers = func() (numbers [fair.MaxTills]int) {
		for i := range numbers {
			numbers[i] = i
		}
		return numbers
	}()
)

// lockOne returns a till, locked.
func (s *tills) lockOne() *till {
	spread := s.spread.Load()
	if spread == nil {
		if !s.first.mu.TryLock() {
			s.collisions.Add(1)
			s.first.mu.Lock()
		}
		return &s.first
	}
	open := *spread
	ticket, _ := tickets.Get().(*int)
	if *ticket >= len(open) {
		ticket = &ticketNumbers[0]
	}
	t := open[*ticket]
	if !t.mu.TryLock() {
		ticket = &ticketNumbers[(*ticket+1)%len(open)]
		t = open[*ticket]
		t.mu.Lock()
	}
	tickets.Put(ticket)
	return t
}

func (s *tills) isOpen(t *till) bool {
	spread := s.spread.Load()
	return t == &s.first || spread != nil && int(t.stripe) < len(*spread) && (*spread)[t.stripe] == t
}

func (s *tills) crowded() bool {
	return s.spread.Load() == nil && s.collisions.Load() >= spreadAtCollisions
}

// Admit implements [meter.Meter]. It admits only a tenant in the table, under its cap.
func (f *Meter) Admit(key string, cost int64) (limit, remaining, resetAtMs int64) {
	return f.admit(key, cost, 0)
}

// AdmitCapped is Admit for a call whose hard caps have paid, in the window that ends at
// capsEndMs. Admit refuses a tenant that has any.
func (f *Meter) AdmitCapped(key string, cost, capsEndMs int64) (limit, remaining int64) {
	limit, remaining, _ = f.admit(key, cost, capsEndMs)
	return limit, remaining
}

func (f *Meter) admit(key string, cost, capsEndMs int64) (limit, remaining, resetAtMs int64) {
	env := fair.Env{Link: f.uplink.Link(), Now: f.uplink.Now()}
	t := f.tills.lockOne()
	t.calls++
	limit, remaining, resetAtMs, admitted := t.Admit(env, key, cost, capsEndMs)
	unpaid := !admitted && capsEndMs == 0 && t.Capped(key)
	t.mu.Unlock()
	if unpaid {
		return 0, 0, 0
	}
	if !admitted {
		if limit, remaining, resetAtMs, admitted = f.admitAt(t, key, cost, capsEndMs); !admitted {
			return 0, 0, 0
		}
	}
	if f.tills.crowded() {
		f.spreadTills()
	}
	f.counts.AdmitWarm(t.stripe, cost)
	return limit, min(remaining, limit), resetAtMs
}

func (f *Meter) admitAt(t *till, key string, cost, capsEndMs int64) (limit, remaining, resetAtMs int64, admitted bool) {
	env := f.lock()
	defer f.mu.Unlock()
	if !f.tills.isOpen(t) {
		t = &f.tills.first
	}
	return f.member.AdmitAt(env, &t.Till, key, cost, capsEndMs)
}

func (f *Meter) spreadTills() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.tills.crowded() {
		return
	}
	open := []*till{&f.tills.first}
	for len(open) < min(runtime.GOMAXPROCS(0), fair.MaxTills) {
		t := &till{stripe: uint8(len(open))}
		f.member.OpenTill(&t.Till, &t.mu)
		open = append(open, t)
	}
	f.tills.spread.Store(&open)
}

// reviewTills goes back to one till once the meter is no longer busy. The caller holds the lock.
func (f *Meter) reviewTills() {
	f.tills.collisions.Store(0)
	spread := f.tills.spread.Load()
	if spread == nil {
		return
	}
	var calls int64
	for _, t := range *spread {
		t.mu.Lock()
		calls, t.calls = calls+t.calls, 0
		t.mu.Unlock()
	}
	if calls < busyAtCalls {
		f.tills.spread.Store(nil)
		f.member.CloseTills(1)
	}
}
