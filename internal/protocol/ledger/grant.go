package ledger

import (
	"math/bits"

	"github.com/tranche/tranche/coordinator"
)

const (
	// Advances are recorded as claims, in 2^-20 parts of the limit, so that
	// their sum stays exact in Lua.
	wholeClaim = 1 << 20
	// Advances together stop at four fifths of the limit.
	advanceFifths = 4
)

// totals are the sums over a ledger's holders.
type totals struct {
	// out is credit granted and not returned, folded holders included.
	out     int64
	claims  int64
	sweptMs int64
}

// account is one holder's part of a ledger.
type account struct {
	holder   coordinator.HolderID
	granted  int64
	returned int64
	seenMs   int64
	weight   int64
	claim    uint32
	region   uint32
}

func (a *account) net() int64 { return a.granted - a.returned }

// settle records what the holder says it has, has spent from a seat or adopts, and has given back.
// It returns false, changing nothing, if the holder must retire.
func settle(t *totals, a *account, r *coordinator.Request, epoch coordinator.Epoch) bool {
	granted := a.granted
	if r.Have > granted {
		if r.Epoch == epoch {
			return false
		}
		// The grant dates from before a loss of state, so the holder knows better.
		granted = r.Have
	}
	others := t.out - a.net()
	if !r.Adopts {
		granted = max(granted, r.Spent)
	} else if r.Returned <= granted {
		// A holder that returns more than its total was folded, and has adopted that credit before.
		adopted := max(min(r.Spent-granted, others), 0)
		granted, others = granted+adopted, others-adopted
	}
	returned := min(max(a.returned, r.Returned), granted)
	if granted-returned > coordinator.MaxTotal-others {
		return false
	}
	a.granted, a.returned = granted, returned
	// An account still counts what was adopted from it, so the sum could fall below zero.
	t.out = max(others+a.net(), 0)
	return true
}

// claimAdvance records the holder's advance and returns the part that it may keep.
func claimAdvance(t *totals, a *account, r *coordinator.Request) int64 {
	limit := r.Terms.Limit
	asked := min(max(r.Advance-a.returned, 0), limit)
	var claim int64
	if asked > 0 {
		claim = max(MulDiv(asked, wholeClaim, limit), 1)
	}
	t.claims += claim - int64(a.claim)
	a.claim = uint32(claim)
	if t.claims*5 <= wholeClaim*advanceFifths {
		return asked
	}
	return min(asked, MulDiv(advanceCeiling(limit), claim, t.claims))
}

func advanceCeiling(limit int64) int64 { return limit * advanceFifths / 5 }

// grant raises the holder's total by at most room, which is at most the free credit.
// It leaves the last withheld credits of that room.
func grant(t *totals, a *account, r *coordinator.Request, room, withheld, holders, advanceShare int64) {
	if r.Least-a.granted > max(room-withheld, 0) {
		return
	}
	take := func(amount int64) {
		amount = max(min(amount, room-withheld, coordinator.MaxTotal-a.granted), 0)
		a.granted += amount
		t.out += amount
		room -= amount
	}
	take(max(r.Least, r.Need) - a.granted)
	take(min(advanceShare-a.net(), advanceCeiling(r.Terms.Limit)-t.out))
	// The taper: the last credits go only to holders with a call waiting.
	take(min(r.Want-a.granted, room/(2*holders)))
}

// presses reports whether a request should recall its key: because it needs the
// withheld credit, or asks for so large a batch that it soon will.
func presses(a *account, r *coordinator.Request, room, withheld, holders, advanceShare int64) bool {
	if r.Least-a.granted > room {
		return false
	}
	need := max(r.Least-a.granted, r.Need-a.granted, advanceShare-a.net(), 0)
	batch := r.Want - a.granted - need
	rest := room - withheld - need
	return need > 0 && rest < 0 || batch > 0 && batch > max(rest, 0)/(2*holders)
}

// weightedRoom returns a weighted holder's guarantee, and how much of the free
// credit it may take: its own unmet guarantee, or all that no other weighted
// holder is still owed. It reads every account, so weights suit the few
// members of a fair pool.
func weightedRoom(record Record, a *account, limit, free int64) (room, guarantee int64) {
	weights := a.weight
	for other := range record.accounts() {
		if other.holder != a.holder {
			weights += other.weight
		}
	}
	var owed int64
	for other := range record.accounts() {
		if other.holder != a.holder {
			owed += max(MulDiv(limit, other.weight, weights)-other.net(), 0)
		}
	}
	guarantee = MulDiv(limit, a.weight, weights)
	return max(min(free, guarantee-a.net()), free-owed, 0), guarantee
}

// MulDiv returns floor(a × b / c) exactly. None may be negative, c is not zero,
// and the result must fit.
func MulDiv(a, b, c int64) int64 {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	quotient, _ := bits.Div64(hi, lo, uint64(c))
	return int64(quotient)
}
