package federate

import "sync"

// turn is a lock that may be held while waiting for a trip. Unlike a mutex, waiting for it lets
// the fake time of testing/synctest move on. The zero value is free.
type turn struct {
	mu    sync.Mutex
	freed sync.Cond
	taken bool
}

func (t *turn) Lock() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.freed.L == nil {
		t.freed.L = &t.mu
	}
	for t.taken {
		t.freed.Wait()
	}
	t.taken = true
}

func (t *turn) Unlock() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.taken = false
	t.freed.Signal()
}
