package stockledger

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

const (
	maxSitters = 1024
	// Past this many recalls the oldest is dropped, and pauses every key for those who had not read it.
	maxRecalls = 1024
	// A recall lasts at least this much longer than it must, so that a busy key is seldom listed again.
	recallSlackMs = 10_000
	// A seat's lease is extended this often, so that most of its requests change nothing.
	renewEveryMs = 500
	// Nobody waits for a seat whose lease has not been extended for this long.
	silentAfterMs = 1500
)

// roster is a stock's seats and recalls. It outlasts all of the stock's other records, so
// a stock with no roster has no debts.
type roster struct {
	idleAtMs, fenceMs int64
	setAside          int64
	// pausedAtMs is the last time at which any key may have used the set-aside without a recall, or 0.
	pausedAtMs int64
	// length counts all recalls. listed has the last of them.
	length int64
	listed []listing
	// dropped is the number of the last recall that left the list while it was in force.
	dropped, droppedUntilMs int64
	sitters                 []sitter

	changed bool
}

type listing struct {
	key     coordinator.KeyHash
	untilMs int64
}

// sitter is one holder in a seat. One that has closed has the seat 0, and stays until a
// late repeat of its requests is unlikely.
type sitter struct {
	holder, seat      coordinator.HolderID
	share, settled    int64
	untilMs, goneAtMs int64
}

// recall is a key's. Seats that have settled the one numbered first owe nothing on the key.
type recall struct{ first, untilMs int64 }

func (r *roster) catchUp(s *step) {
	if r.idleAtMs <= s.nowMs || s.voids(r.fenceMs) {
		*r = roster{idleAtMs: s.nowMs + 1, fenceMs: s.lastFenceMs, setAside: s.Terms.SetAside, pausedAtMs: s.spentAtMs}
	}
	if r.fenceMs != s.lastFenceMs {
		r.fenceMs, r.changed = s.lastFenceMs, true
	}
	r.sitters = slices.DeleteFunc(r.sitters, func(t sitter) bool { return t.goneAtMs <= s.nowMs })
	for len(r.listed) > 0 && r.listed[0].untilMs <= s.nowMs {
		r.listed = r.listed[1:]
	}
	if r.setAside != s.Terms.SetAside && len(r.sitters) == 0 {
		r.setAside, r.pausedAtMs, r.changed = s.Terms.SetAside, s.nowMs, true
	}
}

func (r *roster) outlast(atMs int64) {
	if r.idleAtMs < atMs {
		r.idleAtMs, r.changed = atMs+recallSlackMs, true
	}
}

// pausedUntilMs ends a time in which every key counts as recalled.
func (r *roster) pausedUntilMs(s *step) int64 {
	if r.pausedAtMs == 0 || r.setAside == 0 {
		return 0
	}
	return r.pausedAtMs + s.settlingMs()
}

func (*roster) part(limit, share int64) int64 {
	return ledger.MulDiv(limit, share, coordinator.WholeLimit)
}

// recall keeps seats off the key until the credit that it takes now has come back. If the key's
// last recall outlasts every seat's lease, it is only extended, and seats need not answer again:
// none can go on without a renewal, whose reply has the new end.
func (r *roster) recall(s *step, was recall) recall {
	if was.untilMs >= s.nowMs+s.settlingMs() {
		return was
	}
	untilMs := s.nowMs + s.settlingMs() + max(s.recoveryMs/4, recallSlackMs)
	if len(r.listed) == maxRecalls {
		r.dropped, r.droppedUntilMs = r.length-maxRecalls+1, max(r.droppedUntilMs, r.listed[0].untilMs)
		r.listed = r.listed[1:]
	}
	r.listed, r.length, r.changed = append(r.listed, listing{ledger.HashOf(s.Key), untilMs}), r.length+1, true
	if was.untilMs < s.nowMs+s.longestLeaseMs+1 {
		was.first = r.length
	}
	return recall{first: was.first, untilMs: untilMs}
}

// withheld is the part of a key's stock that seats may have spent, and awaited the part of
// that which may soon be freed.
func (r *roster) withheld(s *step, recalled recall) (withheld, awaited int64) {
	if recalled.untilMs <= s.nowMs {
		withheld = r.part(s.Terms.Limit, r.setAside)
		return withheld, withheld
	}
	behind := r.shares(func(t *sitter) bool { return t.settled < recalled.first })
	silent := r.shares(func(t *sitter) bool {
		return t.settled < recalled.first && t.untilMs-s.Terms.HorizonMs+silentAfterMs <= s.nowMs
	})
	withheld = r.part(s.Terms.Limit, behind)
	return withheld, withheld - r.part(s.Terms.Limit, silent)
}

// shares adds up the seats that have a matching sitter.
func (r *roster) shares(matches func(*sitter) bool) (total int64) {
	var counted []coordinator.HolderID
	for i := range r.sitters {
		if t := &r.sitters[i]; t.share > 0 && matches(t) && !slices.Contains(counted, t.seat) {
			total, counted = total+t.share, append(counted, t.seat)
		}
	}
	return total
}

// sit serves a seat's request.
func (r *roster) sit(s *step, reply *coordinator.StockReply) {
	index := slices.IndexFunc(r.sitters, func(t sitter) bool { return t.holder == s.Holder })
	if index < 0 {
		if s.Seat.Seated || s.Seat.Close || len(r.sitters) >= maxSitters {
			reply.Outcome = coordinator.Retired
			return
		}
		if s.Seat.Share == 0 || r.setAside == 0 {
			return
		}
		index, r.sitters = len(r.sitters), append(r.sitters, sitter{holder: s.Holder, seat: s.Seat.ID})
	}
	t := &r.sitters[index]
	before := *t
	switch {
	case t.seat == 0 || s.Seat.Read > r.length && !s.Seat.Close:
		reply.Outcome = coordinator.Retired
	case s.Seat.Close:
		*t = sitter{holder: s.Holder, goneAtMs: s.nowMs + coordinator.BaseHorizonMs}
	default:
		t.settled = max(t.settled, s.Seat.Settled)
		if s.Seat.Share > 0 && s.Terms.SetAside > 0 {
			r.renew(s, t)
			reply.LeaseMs = t.untilMs - s.nowMs
		}
		r.brief(s, t, reply)
	}
	if *t != before {
		r.changed = true
		r.outlast(t.goneAtMs)
	}
}

func (r *roster) renew(s *step, t *sitter) {
	if t.share == 0 {
		t.share, t.settled = r.shareFor(t.seat, s.Seat.Share), r.length
	}
	if t.untilMs+renewEveryMs <= s.nowMs+s.Terms.HorizonMs || t.untilMs <= s.nowMs {
		t.untilMs = s.nowMs + s.Terms.HorizonMs
	}
	if t.goneAtMs = max(t.goneAtMs, t.untilMs); t.share > 0 {
		t.goneAtMs = max(t.goneAtMs, t.untilMs+s.recoveryMs)
	}
}

// shareFor returns the share that a seat has, or the one asked for if it fits, or 0.
func (r *roster) shareFor(seat coordinator.HolderID, asked int64) int64 {
	if share := r.shares(func(t *sitter) bool { return t.seat == seat }); share > 0 {
		return share
	}
	if r.shares(func(*sitter) bool { return true })+asked > r.setAside {
		return 0
	}
	return asked
}

// brief tells a sitter its share, and all that it must know before it uses it.
func (r *roster) brief(s *step, t *sitter, reply *coordinator.StockReply) {
	var seats []coordinator.HolderID
	for _, other := range r.sitters {
		if other.untilMs > s.nowMs && !slices.Contains(seats, other.seat) {
			seats = append(seats, other.seat)
		}
	}
	if reply.Seat.Share, reply.Seat.Seats = t.share, int64(len(seats)); t.share == 0 {
		return
	}
	untilMs := r.pausedUntilMs(s)
	if s.Seat.Read < r.dropped {
		untilMs = max(untilMs, r.droppedUntilMs)
	}
	reply.PauseMs, reply.Seat.Length = max(untilMs-s.nowMs, 0), r.length
	unread := min(r.length-s.Seat.Read, int64(len(r.listed)))
	for _, entry := range r.listed[int64(len(r.listed))-unread:] {
		if entry.untilMs > s.nowMs {
			reply.Seat.Recalls = append(reply.Seat.Recalls, coordinator.StockRecall{Key: entry.key, PauseMs: entry.untilMs - s.nowMs})
		}
	}
}
