package part

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/stock"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Trips for one key leave at least this far apart, however near the store.
const shortestPace = 20 * time.Millisecond

// Policy is what holders read of a policy. It never changes.
type Policy struct {
	stock.Rule
	Mode holder.Mode
	// Seats has the policy's name, and terms for a key with no override.
	Seats seat.Policy
}

// Memory is how long this process must count a call: a window if it slides, and otherwise 0.
func (p *Policy) Memory() time.Duration {
	if p.Algorithm != coordinator.SlidingWindow {
		return 0
	}
	return clock.Stretch(p.Window)
}

func (p *Policy) request(key string, id coordinator.HolderID) coordinator.StockRequest {
	return coordinator.StockRequest{Stock: p.ID(p.Seats.Name), Key: key, Holder: id, Terms: p.Seats.Terms, RefillUs: p.RefillUs(p.Limit)}
}

// Request starts a holder's request for a key that has the given limit.
func (p *Policy) Request(key string, id coordinator.HolderID, limit int64) coordinator.StockRequest {
	r := p.request(key, id)
	r.Terms.Limit, r.RefillUs = p.Size(limit), p.RefillUs(limit)
	return r
}

// BackAtMs dates the refund of a sliding window's call: no later than its credit would come back.
func (p *Policy) BackAtMs(link *wallet.Link, spentAt clock.Mono) int64 {
	return link.Clock.Span(spentAt).EarliestMs + p.Window.Milliseconds()
}

// Allowance is what the process's seat gives one key.
type Allowance struct {
	Credits int64
	// Shared says that the escrow counts it. Lapsed says that it cannot be spent for
	// now, as the seat awaits renewal or that escrow is down.
	Shared, Lapsed bool
}

// Env is everything outside a holder, for the length of one step.
type Env struct {
	Policy *Policy
	Key    string
	// Size and RefillUs are the key's, from its limit.
	Size, RefillUs int64
	Allowance      Allowance
	// Leaving makes the holder give everything back, and ask for no part.
	Leaving bool
	Now     clock.Mono
	Link    *wallet.Link
	// EscrowAnswers says that the region has an escrow, and that it is in reach.
	EscrowAnswers bool
	Random        func() uint64
	// Tally is added to by each step.
	Tally wallet.Tally
}

func (e *Env) is(algorithm coordinator.Algorithm) bool { return e.Policy.Algorithm == algorithm }

// pace is how soon a trip may follow the last.
func (e *Env) pace() time.Duration { return max(e.Link.RoundTrip, shortestPace) }

// handover is how much later a debt may be dated by going to the ledger.
func (e *Env) handover() time.Duration {
	if e.is(coordinator.SlidingWindow) {
		return e.pace() + milliseconds(stock.SlotMs(e.Policy.Window.Milliseconds())+2)
	}
	return e.pace()
}

func (e *Env) refill() time.Duration { return microseconds(e.RefillUs) }

// perNs is the rate at which a part of a bucket refills, on this process's clock.
func (e *Env) perNs(part, refillUs int64) float64 {
	if !e.is(coordinator.TokenBucket) || part == 0 {
		return 0
	}
	return float64(part) / float64(clock.Stretch(microseconds(refillUs)))
}

func milliseconds(ms int64) time.Duration { return time.Duration(ms) * time.Millisecond }
func microseconds(us int64) time.Duration { return time.Duration(us) * time.Microsecond }

// UsableFor is how long after its request left a lease may be used. The margin covers
// drift, and a next store whose clock is a little ahead.
func UsableFor(leaseMs int64) time.Duration {
	lease := milliseconds(leaseMs)
	return clock.Shrink(lease) - min(lease/8, milliseconds(coordinator.FenceMarginMs))
}
