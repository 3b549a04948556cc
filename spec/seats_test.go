package spec

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

const maxSitters = 2

// seating is the twin of Seats.tla. Holders spend from seats while a lessee leases
// the same keys and admits all that it gets. Any request or reply may be lost.
type seating struct {
	holders, keys, partitions, windows, horizon int8
	// Each request may meet any of the limits and set-asides, and ask for any of the
	// shares. They are in rising order, and the last two are in quarters.
	limits, setAsides, shares []int8
	keyCap                    int64
	// maxTotal bounds a tab's spending, and renewals the new ids of all holders together.
	maxTotal, renewals int8

	// lateCopies: the network may keep one request, and deliver it again and again.
	lateCopies                      bool
	refunds, closes, kills, forgets bool
	// fallsSilent: ten minutes may pass inside the window.
	fallsSilent bool
	// isLost: the store may lose everything or, with one window, roll back to any backup.
	isLost bool
	// isFenced: an operator may set a fence, and lift it.
	isFenced bool
	// inEscrow: the holders share a seat, and draw from one counter.
	inEscrow, escrowIsLost bool

	rules  *rules
	store  *partitions
	counts *numbered[ledger.Record]
	terms  []seatTerms
}

type seatingState struct {
	stored, backup      [maxPartitions]int32
	counts              [maxKeys]int32
	tick, epoch, orders int8
	escrowEpoch         int8
	renewals            int8
	// highest is of the limits that a coordinator has applied.
	highest int8
	holders [maxSitters]sitter
	late    seatMessage
	// admitted is less refunds.
	leased, admitted [maxWindows][maxKeys]int8
}

type seatingStep = func(move, seatingState)

func (w *seating) with(rules *rules) model[seatingState] {
	w.rules, w.counts = rules, &numbered[ledger.Record]{}
	w.keys, w.partitions, w.windows = max(w.keys, 1), max(w.partitions, 1), max(w.windows, 1)
	w.store = &partitions{world: w, answers: map[seatVisit]*seatAnswer{}}
	for _, limit := range w.limits {
		for _, setAside := range w.setAsides {
			w.terms = append(w.terms, seatTerms{limit, setAside})
		}
	}
	// Number 0 is an empty partition, and an empty count.
	w.store.number(partition{})
	w.counts.number("")
	start := seatingState{epoch: 1, escrowEpoch: 1, highest: w.limits[0]}
	for who := range w.holders {
		id := idsApart * (who + 1)
		start.holders[who] = sitter{id: id, escrowEpoch: 1}
		for key := range w.keys {
			start.holders[who].tabs[key].id = id
		}
	}
	w.tellAll(&start, readClock)
	start.backup = start.stored
	return model[seatingState]{start: start, next: w.next, admitted: w.admitted}
}

func (w *seating) limit() int8 { return slices.Max(w.limits) }

// admitted counts a limit that no coordinator has applied yet as used up.
func (w *seating) admitted(s seatingState) int {
	var most int8
	for _, window := range s.admitted {
		most = max(most, slices.Max(window[:]))
	}
	return int(most + w.limit() - s.highest)
}

func (w *seating) tickMs() int64 {
	if w.fallsSilent {
		return silenceMs
	}
	return 1000
}

func (w *seating) ticksPerWindow() int8 {
	if w.fallsSilent {
		return 2
	}
	return 1
}

func (w *seating) now(s *seatingState) int8  { return s.tick / w.ticksPerWindow() }
func (w *seating) partitionOf(key int8) int8 { return min(key, w.partitions-1) }

// windowOf seats the first holder in the last window, and the second in the one before.
func (w *seating) windowOf(who int8) int8 { return max(w.windows-1-who, 0) }

func (w *seating) deliver(s *seatingState, part int8, m seatMessage, terms seatTerms) *seatAnswer {
	a := w.store.apply(seatVisit{stored: s.stored[part], part: part, tick: s.tick, epoch: s.epoch, message: m, terms: terms})
	s.stored[part], s.highest = a.stored, max(s.highest, terms.limit)
	return a
}

func (w *seating) tellAll(s *seatingState, what errand) {
	for part := range w.partitions {
		w.deliver(s, part, seatMessage{errand: what}, seatTerms{})
	}
}

func (w *seating) next(from seatingState, step seatingStep) {
	w.surroundings(from, step)
	for window := w.now(&from); window < min(w.windows, w.now(&from)+w.horizon+1); window++ {
		for key := range w.keys {
			for _, terms := range w.terms {
				for amount := range w.limit() {
					s := from
					if w.lease(&s, window, key, amount+1, terms) {
						step(by(everyone, leasesAdmit[amount]), s)
					} else {
						step(by(everyone, "a lease is refused"), s)
					}
				}
			}
		}
	}
	for who := range w.holders {
		if from.holders[who].id != 0 {
			w.holderMoves(from, who, step)
		}
	}
}

var leasesAdmit = [...]string{"a lease admits 1", "a lease admits 2", "a lease admits 3", "a lease admits 4"}

func (w *seating) lease(s *seatingState, window, key, amount int8, terms seatTerms) bool {
	m := seatMessage{errand: leaseKey, window: window, key: key, id: lesseeID, need: s.leased[window][key] + amount}
	reply := &w.deliver(s, w.partitionOf(key), m, terms).reply
	waits := reply.Outcome == coordinator.Served && reply.Awaited > 0 && reply.Free >= int64(amount)
	admits := reply.Granted >= int64(m.need) || waits && w.rules.lapse == recallFailsOpen
	if admits {
		s.leased[window][key] += amount
		s.admitted[window][key] += amount
	}
	return admits
}

func (w *seating) surroundings(from seatingState, step seatingStep) {
	if s := from; s.tick+1 < w.windows*w.ticksPerWindow() {
		s.tick++
		w.tellAll(&s, readClock)
		for window := range w.now(&s) {
			s.leased[window], s.admitted[window] = [maxKeys]int8{}, [maxKeys]int8{}
		}
		step(by(everyone, "time passes"), s)
	}
	if s := from; w.isLost && s.epoch == 1 {
		// The leasing worlds check that a loss is noticed. Here it is noticed at once.
		s.stored, s.backup, s.epoch = s.backup, [maxPartitions]int32{}, 2
		w.tellAll(&s, readClock)
		step(by(everyone, "the store rolls back"), s)
	}
	if s := from; w.isLost && s.epoch == 1 && w.windows == 1 {
		s.backup = s.stored
		step(by(everyone, "the store is backed up"), s)
	}
	if s := from; w.isFenced && s.orders < 2 {
		w.tellAll(&s, setFence+errand(s.orders))
		s.orders++
		step(by(everyone, [...]string{"a fence is set", "the fence is lifted"}[from.orders]), s)
	}
	if s := from; w.escrowIsLost && s.escrowEpoch == 1 {
		s.escrowEpoch, s.counts = 2, [maxKeys]int32{}
		step(by(everyone, "the escrow forgets"), s)
	}
	switch late := by(everyone, "the late copy arrives"); from.late.errand {
	case reportTab:
		w.reportTrips(from, from.late, late, step)
	case holdSeat:
		w.seatArrivals(from, from.late, late, step)
	}
}

// keepsAllCredit reports whether nothing in the world can strand credit or refuse a key.
func (w *seating) keepsAllCredit() bool {
	return !w.kills && !w.isLost && !w.fallsSilent && w.keyCap == 0
}

// reachesLimit reports whether a key gets the rest of its limit once every holder answers:
// they report, a lease recalls the key, and they read the list and acknowledge it.
func (w *seating) reachesLimit(s seatingState, key int8) bool {
	terms, now := w.terms[len(w.terms)-1], w.now(&s)
	answers := func(who int8) bool { return s.holders[who].id != 0 && w.windowOf(who) == now }
	for who := range w.holders {
		for tabKey := range w.keys {
			if answers(who) && !s.holders[who].tabs[tabKey].isConfirmed() {
				m := w.report(&s, who, tabKey)
				w.hearReport(&s, m, &w.deliver(&s, w.partitionOf(tabKey), m, terms).reply)
			}
		}
	}
	w.lease(&s, now, key, terms.limit-s.admitted[now][key], terms)
	for who := range w.holders {
		if answers(who) {
			w.seatTrip(&s, who, w.shares[0], terms)
			w.seatTrip(&s, who, w.shares[0], terms)
		}
	}
	w.lease(&s, now, key, terms.limit-s.admitted[now][key], terms)
	return s.admitted[now][key] == terms.limit
}
