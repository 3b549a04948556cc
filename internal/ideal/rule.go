// Package ideal states what a token bucket, a sliding window and a concurrency limit may
// admit. A [Limiter] decides as one central process would, and [Rule.Judge] checks any
// limiter from its callers' side. Both are exact, and share no code with the engine.
package ideal

import (
	"math/bits"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// Rule is the bound on one key.
type Rule struct {
	// Algorithm is not FixedWindow, whose bound depends on a calendar.
	Algorithm coordinator.Algorithm
	Limit     int64
	// Burst is read only for a bucket, and Window for all but Concurrency.
	Burst  int64
	Window time.Duration
}

// Stock is the most that the rule admits at once.
func (r Rule) Stock() int64 {
	if r.Algorithm == coordinator.TokenBucket {
		return r.Burst
	}
	return r.Limit
}

// credit is an exact amount: whole + part/Window, with part from 0 to below Window.
type credit struct{ whole, part int64 }

func (c credit) less(other credit) bool {
	return c.whole < other.whole || c.whole == other.whole && c.part < other.part
}

// refill returns c plus what a bucket gains in a time, or c plus most if that is less.
func (r Rule) refill(c credit, elapsed time.Duration, most int64) credit {
	hi, lo := bits.Mul64(uint64(r.Limit), uint64(elapsed))
	lo, carry := bits.Add64(lo, uint64(c.part), 0)
	if hi += carry; hi < uint64(r.Window) {
		if whole, part := bits.Div64(hi, lo, uint64(r.Window)); whole <= uint64(most) {
			return credit{c.whole + int64(whole), int64(part)}
		}
	}
	return credit{c.whole + most, c.part}
}
