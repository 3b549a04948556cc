package seat

import (
	"encoding/binary"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

const (
	// A shorter window would be over before a recall was answered.
	shortestWindow = time.Second
	// From this length, the share that a killed process strands is missed for a long time.
	longWindow = time.Hour
	// usualSeats is how many holders get a share before any has heard of more.
	usualSeats = 3

	shortSetAside = coordinator.WholeLimit / 2
	longSetAside  = coordinator.WholeLimit / 50
	longShare     = coordinator.WholeLimit / 1000
)

// SetAside returns the parts of each key's limit that a policy keeps for seats. limit
// is that of a key with no override.
func SetAside(period coordinator.Period, limit int64) int64 {
	switch {
	case period.Length() < shortestWindow:
		return 0
	case period.Length() < longWindow:
		return shortSetAside
	case roundsUp(period) && limit > 0:
		return min(max(longSetAside, usualSeats*oneCredit(limit)), shortSetAside)
	}
	return longSetAside
}

// roundsUp reports whether a share may grow past the usual one to be worth a credit. In a
// month it may not, so that a killed process never costs a key more than a thousandth.
// Nor in a few seconds: a tiny limit is soon recalled, and a call that waited for that
// would often land in the next window and use up its credit.
func roundsUp(period coordinator.Period) bool {
	return period.Length() >= 10*time.Second && period.Length() < coordinator.Month.Length()
}

func oneCredit(limit int64) int64 { return (coordinator.WholeLimit + limit - 1) / limit }

// ShareToAsk divides the set-aside among the seats last heard of, but not so finely that
// a share is worth nothing. It returns 0 if no key could get an allowance.
func ShareToAsk(p *Policy, seats int64) int64 {
	share := min(p.Terms.SetAside/max(seats, usualSeats), usualShare(p))
	for _, limit := range [...]int64{p.Terms.Limit, p.Largest} {
		if allowance(limit, share) > 0 {
			return share
		}
		if limit > 0 && oneCredit(limit) <= min(p.Terms.SetAside, largestShare(p)) {
			return oneCredit(limit)
		}
	}
	return 0
}

func usualShare(p *Policy) int64 {
	if p.Period.Length() >= longWindow {
		return longShare
	}
	return shortSetAside / usualSeats
}

// largestShare bounds rounding up. One credit of a small limit is many of a large
// override's, and a killed process would strand them all.
func largestShare(p *Policy) int64 {
	if p.Largest <= 0 || !roundsUp(p.Period) {
		return usualShare(p)
	}
	return max(oneCredit(p.Largest), usualShare(p), coordinator.WholeLimit/100)
}

func allowance(limit, share int64) int64 { return ledger.MulDiv(limit, share, coordinator.WholeLimit) }

// Digest stands for a policy's limits in a seat request. It is never 0.
// addressKeys counts too, as the same overrides then cover other keys.
func Digest(limit int64, overrides, plans map[string]int64, addressKeys bool) uint64 {
	// A sum does not depend on the map's order.
	sum := hashLimit("", limit) * 3
	for pattern, limit := range overrides {
		sum += hashLimit(pattern, limit)
	}
	for plan, limit := range plans {
		sum += hashLimit(plan, limit) * 5
	}
	if addressKeys {
		sum += hashLimit("address", -1)
	}
	return max(sum, 1)
}

func hashLimit(pattern string, limit int64) uint64 {
	return xxhash.Sum64(binary.LittleEndian.AppendUint64([]byte(pattern), uint64(limit)))
}

// RegionSeat is the id that every process on one escrow arrives at. A holder joins a seat
// at the share that it has, so a different bound on shares makes a different seat.
func RegionSeat(p *Policy, epochs []coordinator.Epoch) coordinator.HolderID {
	text := binary.LittleEndian.AppendUint64(nil, uint64(largestShare(p)))
	for _, epoch := range epochs {
		text = binary.LittleEndian.AppendUint64(text, uint64(epoch))
	}
	return coordinator.HolderID(max(xxhash.Sum64(text), 1))
}
