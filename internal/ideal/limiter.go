package ideal

import (
	"slices"
	"sort"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// Limiter is one key's ideal limiter. It starts with all of its stock, and charges nothing
// for a call that it denies. Calls must come in order of time, from one goroutine.
type Limiter struct {
	rule Rule
	free credit
	// refilled is when a bucket's free credit was worked out.
	refilled time.Time
	// out is the other algorithms' spent credit, the soonest back first.
	out []loan
}

type loan struct {
	back   time.Time
	amount int64
}

// NewLimiter returns a limiter that nobody has called.
func NewLimiter(rule Rule) *Limiter {
	return &Limiter{rule: rule, free: credit{whole: rule.Stock()}}
}

// Allow decides a call to a bucket or a sliding window.
func (l *Limiter) Allow(at time.Time, cost int64) bool {
	if l.rule.Algorithm != coordinator.TokenBucket {
		return l.Acquire(at, at.Add(l.rule.Window), cost)
	}
	l.free, l.refilled = l.rule.refill(l.free, max(0, at.Sub(l.refilled)), l.rule.Burst), at
	if l.free.whole >= l.rule.Burst {
		l.free = credit{whole: l.rule.Burst}
	}
	return l.take(cost)
}

// Acquire decides a call to a concurrency limit, whose permit would be held until a given time.
func (l *Limiter) Acquire(at, until time.Time, cost int64) bool {
	for len(l.out) > 0 && !l.out[0].back.After(at) {
		l.free.whole, l.out = l.free.whole+l.out[0].amount, l.out[1:]
	}
	if !l.take(cost) {
		return false
	}
	place := sort.Search(len(l.out), func(i int) bool { return l.out[i].back.After(until) })
	l.out = slices.Insert(l.out, place, loan{until, cost})
	return true
}

func (l *Limiter) take(cost int64) bool {
	if cost > l.free.whole {
		return false
	}
	l.free.whole -= cost
	return true
}
