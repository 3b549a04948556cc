package part

import (
	"slices"
	"sync/atomic"

	"github.com/tranche/tranche/coordinator"
)

// Chore is a set of keys whose allowances have ended. The seat cannot answer a recall, or
// close, until the ledger has confirmed all that they spent.
//
// The driver makes a step for each of the keys, calls [Duty.Join] in it, and then calls
// [Chore.Visited]. It may do so under each key's own lock.
type Chore struct {
	Keys    []coordinator.KeyHash
	AllKeys bool
	// sitter is the id that the chore was made under, and length the recalls that it settles.
	sitter coordinator.HolderID
	length int64
	// last says that the seat closes after it.
	last bool
	// number puts a sitter's chores in order.
	number int64
	// left counts the keys that have yet to settle, plus one until all have been visited.
	left atomic.Int64
}

// Visited says that every key has had its step. It reports whether that ended the chore,
// in which case the sitter should tick.
func (c *Chore) Visited() (ended bool) { return c.finishOne() }

func (c *Chore) finishOne() (ended bool) { return c.left.Add(-1) == 0 }

// Duty is the chore that waits for one key. The zero value has none.
type Duty struct{ chore *Chore }

// Join makes a chore wait for the key, unless the key is settled. Chores count only in
// order, so a key need hold up only the earliest. It reports whether a later one has ended.
func (d *Duty) Join(c *Chore, h *Holder, env *Env) (ended bool) {
	later := d.chore
	if h.settled(env) || later != nil && later.number <= c.number {
		return false
	}
	c.left.Add(1)
	d.chore = c
	return later != nil && later.finishOne()
}

// Review follows each step of the key. It reports whether the step has ended a chore.
func (d *Duty) Review(h *Holder, env *Env) (ended bool) {
	c := d.chore
	if c == nil || !h.settled(env) {
		return false
	}
	d.chore = nil
	return c.finishOne()
}

// Pending reports whether a chore waits for the key.
func (d *Duty) Pending() bool { return d.chore != nil }

// chores are those of a sitter that are under way, oldest first.
type chores struct {
	open  []*Chore
	begun int64
}

func (s *Sitter) begin(c *Chore) *Chore {
	s.chores.begun++
	c.sitter, c.number = s.id, s.chores.begun
	c.left.Store(1)
	s.chores.open = append(s.chores.open, c)
	return c
}

// finishChores counts those that have ended. One that began while a seat was leaving may end
// after that seat has closed, and says nothing of the next.
func (s *Sitter) finishChores() {
	for len(s.chores.open) > 0 && s.chores.open[0].left.Load() == 0 {
		if c := s.chores.open[0]; c.sitter == s.id {
			s.settled, s.emptied = max(s.settled, c.length), s.emptied || c.last
		}
		s.chores.open = slices.Delete(s.chores.open, 0, 1)
	}
}
