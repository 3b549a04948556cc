// Package stock holds what both halves of the protocol for token buckets, sliding windows
// and concurrency limits must agree on. Package stockledger is the coordinator's half, and
// package part the holder's.
//
// All three are a fixed stock of credit, cut into parts: the ledger's pool, a part for each
// holder, and one for each seat. Whoever has a part runs the algorithm on it alone, and
// never owes more than the part's size. Credit changes hands together with what is owed on
// it. So the parts' bounds add up to the bound of the whole.
package stock

import (
	"cmp"
	"math/bits"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/seat"
)

// Bounds and defaults of a [Rule].
const (
	DefaultTTL = 30 * time.Second
	MinTTL     = time.Second
	MaxTTL     = 24 * time.Hour
	// MaxRefill bounds the time that an empty bucket takes to fill.
	MaxRefill = 3660 * 24 * time.Hour
)

// Rule is a policy's algorithm and figures, with defaults filled in.
type Rule struct {
	Algorithm coordinator.Algorithm
	// Limit and Burst are those of a key with no override. Burst is Limit except in a bucket.
	Limit, Burst int64
	// Window is unused by Concurrency, and TTL by the others.
	Window, TTL, RideThrough time.Duration
}

// ID names the budget of the policy that has the rule.
func (r *Rule) ID(policy string) coordinator.StockID {
	id := coordinator.StockID{Policy: policy, Algorithm: r.Algorithm}
	if r.Algorithm != coordinator.Concurrency {
		id.WindowMs = r.Window.Milliseconds()
	}
	return id
}

// Size returns the whole stock of a key that has the given limit. A burst grows and
// shrinks with the limit, and rounds down, but not to 0.
func (r *Rule) Size(limit int64) int64 {
	if r.Burst == r.Limit || limit == 0 {
		return limit
	}
	size, _ := scale(limit, r.Burst, r.Limit, coordinator.MaxLimit)
	return max(size, 1)
}

// RefillUs is how long such a key takes to get all of its stock back, rounded up.
func (r *Rule) RefillUs(limit int64) int64 {
	if r.Algorithm == coordinator.Concurrency {
		return 0
	}
	if limit = cmp.Or(limit, r.Limit); limit == 0 {
		return r.Window.Microseconds()
	}
	refill, remainder := scale(r.Window.Microseconds(), r.Size(limit), limit, MaxRefill.Microseconds()+1)
	return refill + min(remainder, 1)
}

// Refill is RefillUs for a key with no override. It is over MaxRefill if the rule is not valid.
func (r *Rule) Refill() time.Duration { return time.Duration(r.RefillUs(r.Limit)) * time.Microsecond }

// scale returns a×b/c, or most if that is less.
func scale(a, b, c, most int64) (quotient, remainder int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	if hi >= uint64(c) {
		return most, 0
	}
	whole, left := bits.Div64(hi, lo, uint64(c))
	return int64(min(whole, uint64(most))), int64(left)
}

// LeaseMs is how long a part lasts unless it is renewed. A permit must fit inside the lease,
// which in turn must end within two ttls of its holder's death.
func (r *Rule) LeaseMs() int64 {
	if r.Algorithm == coordinator.Concurrency {
		return (r.TTL*7/4 + r.RideThrough).Milliseconds()
	}
	return coordinator.BaseHorizonMs + r.RideThrough.Milliseconds()
}

// SetAside is what a policy with allowances keeps for seats. It is that of a fixed window
// as long as a refill, since a killed holder's share is gone for as long.
func (r *Rule) SetAside() int64 {
	return seat.SetAside(coordinator.Every(r.Refill()), r.Burst)
}

// Digest adds the burst to a [seat.Digest], as an allowance depends on both.
func (r *Rule) Digest(limits uint64) uint64 { return max(limits*31+uint64(r.Burst), 1) }

// SlotMs is the step in which a sliding ledger dates its debts. It then has at most 60 of them.
func SlotMs(windowMs int64) int64 { return (windowMs + 57) / 58 }

// SlotEndMs rounds a time up to a whole slot.
func SlotEndMs(atMs, windowMs int64) int64 {
	slot := SlotMs(windowMs)
	return (atMs + slot - 1) / slot * slot
}
