package spec

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
)

const maxHolders = 3

// leasing is the twin of Leasing.tla and FairPool.tla. Its fields size a world and
// choose what may go wrong in it. Any request or reply may be lost.
//
// A trip is one move. That hides nothing, because a holder has one trip in flight
// and discards a reply that comes after it gave up; a request that outlives its
// trip is the late copy.
type leasing struct {
	holders, limit int
	asks           []ask
	// maxTotal bounds running totals, and renewals the new ids of all holders together.
	maxTotal, renewals int

	ticks, ticksPerWindow int
	tickMs, horizonMs     int64

	// lateCopies: the network may keep one request, and deliver it again and again.
	lateCopies bool
	givesBack  bool
	restarts   bool
	// vagueClocks: holders know the time within a tick, replies date calls, and
	// the store's clock may step back.
	vagueClocks bool
	// losses is how often the store may be emptied or failed over, and moves how
	// often coordinatord may change between two stores.
	losses, moves int

	rules  *rules
	stores *stores
}

type leasingState struct {
	store, otherStore int32
	tick, seen        int8
	losses, moves     int8
	accounts          [maxHolders][maxWindows]account
	// stamps is, plus one, the window of each holder's last reply. Only a fault keeps it.
	stamps   [maxHolders]int8
	late     message
	admitted [maxWindows]int8
}

// A replacement store's clock may be behind by just under the 500 ms that the guarantee allows.
const behindMs = 499

func (l leasing) with(rules *rules) model[leasingState] {
	l.rules = rules
	terms := coordinator.Terms{Limit: int64(l.limit), HorizonMs: l.horizonMs}
	l.stores = newStores(rules, terms, l.tickMs*int64(l.ticksPerWindow))
	return model[leasingState]{start: l.start(), next: l.next, admitted: l.admitted}
}

func (l *leasing) start() leasingState {
	s := leasingState{store: l.stores.empty(), otherStore: l.stores.empty()}
	for who := range l.holders {
		for window := range l.windows() {
			s.accounts[who][window] = firstAccount(who)
		}
	}
	l.deliver(&s, message{}, 0)
	return s
}

func (l *leasing) admitted(s leasingState) int { return int(slices.Max(s.admitted[:])) }
func (l *leasing) windows() int                { return l.ticks / l.ticksPerWindow }

func (l *leasing) windowAt(tick int8) int {
	return min(max(int(tick), 0), l.ticks-1) / l.ticksPerWindow
}

// doubt is by how many ticks a holder may misjudge the time.
func (l *leasing) doubt() int8 {
	if l.vagueClocks {
		return 1
	}
	return 0
}

// forgetFinished merges states that differ only in windows that nobody can still use.
func (l *leasing) forgetFinished(s *leasingState) {
	for window := range l.windowAt(s.tick - l.doubt()) {
		s.admitted[window] = 0
		for who := range l.holders {
			s.accounts[who][window] = account{}
		}
	}
}

func (l *leasing) next(from leasingState, step func(move, leasingState)) {
	bounded := func(last move, s leasingState) {
		if l.fits(&s) {
			step(last, s)
		}
	}
	l.surroundings(from, bounded)
	for who := range l.holders {
		l.spend(from, who, bounded)
		for window := l.windowAt(from.tick - l.doubt()); window < l.windows(); window++ {
			l.tend(from, who, window, bounded)
			for _, what := range l.asks {
				l.trip(from, who, compose(from.accounts[who][window], what, window), bounded)
			}
		}
	}
}

func (l *leasing) fits(s *leasingState) bool {
	renewals := 0
	for who := range l.holders {
		for _, a := range s.accounts[who][:l.windows()] {
			if renewals += a.renewals(); int(a.granted) > l.maxTotal || renewals > l.renewals {
				return false
			}
		}
	}
	return true
}

// deliver applies a message at a store whose clock is behind by so much.
func (l *leasing) deliver(s *leasingState, m message, slowMs int64) *answer {
	a := l.stores.apply(visit{store: s.store, message: m, readingMs: int32(int64(s.tick)*l.tickMs - slowMs), seen: s.seen})
	s.store, s.seen = a.store, a.epoch
	return a
}

func (l *leasing) surroundings(from leasingState, step func(move, leasingState)) {
	if s := from; int(s.tick)+1 < l.ticks {
		if s.tick++; l.vagueClocks {
			// Time is the coordinator's clock, which moves only when it is read.
			l.deliver(&s, message{}, 0)
		}
		l.forgetFinished(&s)
		step(by(everyone, "time passes"), s)
	}
	if s := from; s.late != (message{}) {
		l.deliver(&s, s.late, 0)
		step(by(everyone, "the late copy arrives"), s)
	}
	if s := from; int(s.moves) < l.moves {
		s.store, s.otherStore, s.moves = s.otherStore, s.store, s.moves+1
		step(by(everyone, "coordinatord changes store"), s)
	}
	if int(from.losses) < l.losses {
		lose := func(what string, store int32) {
			s := from
			s.store, s.losses = store, s.losses+1
			step(by(everyone, what), s)
			l.deliver(&s, message{}, behindMs)
			step(by(everyone, what+" and reads a slow clock"), s)
		}
		lose("the store is emptied", l.stores.empty())
		lose("the store fails over", l.stores.failOver(from.store))
	}
}

// tend makes the moves that change one account without a trip.
func (l *leasing) tend(from leasingState, who, window int, step func(move, leasingState)) {
	before := from.accounts[who][window]
	if s := from; l.givesBack {
		s.accounts[who][window] = before.after(l.rules.giveBack)
		step(by(who, "gives a credit back"), s)
	}
	if s := from; l.restarts {
		s.accounts[who][window] = before.after(l.rules.restart)
		step(by(who, "restarts"), s)
	}
}

func (l *leasing) trip(from leasingState, who int, m message, step func(move, leasingState)) {
	l.travel(from, who, m, 0, step)
	if l.vagueClocks && from.tick > 0 {
		l.travel(from, who, m, l.tickMs, step)
	}
	if s := from; l.lateCopies {
		s.late = m
		step(by(who, m.verb()).and("a copy is held up"), s)
	}
}

func (l *leasing) travel(from leasingState, who int, m message, slowMs int64, step func(move, leasingState)) {
	s := from
	answer := l.deliver(&s, m, slowMs)
	step(by(who, m.verb()).and("the reply is lost"), s)

	a := &s.accounts[who][m.window]
	if *a = a.after(l.rules.accept(&answer.reply)); m.closing && a.id == m.from.id {
		*a = a.after(retire)
	}
	stamped := l.windowAt(int8(answer.nowMs / l.tickMs))
	if !l.rules.datesOnlyEarlierCalls {
		s.stamps[who] = int8(stamped + 1)
	}
	step(by(who, m.verb()), s)
	if l.vagueClocks {
		l.admit(s, by(who, m.verb()).and("the reply dates a call"), stamped, stamped, step)
	}
	if !l.rules.storesFirst {
		s.store = from.store
		step(by(who, m.verb()).and("the write is lost"), s)
	}
}

func (l *leasing) spend(from leasingState, who int, step func(move, leasingState)) {
	doubt := l.doubt()
	for earliest := from.tick - doubt; earliest <= from.tick; earliest++ {
		for latest := from.tick; latest <= from.tick+doubt; latest++ {
			first, last := l.rules.pays(l.windowAt(earliest), l.windowAt(latest))
			l.admit(from, by(who, "admits a call"), first, last, step)
		}
	}
	if stamped := int(from.stamps[who]) - 1; stamped >= 0 {
		l.admit(from, by(who, "dates a call by an older reply"), stamped, stamped, step)
	}
}

// admit pays the windows, if it can, and counts the call where it truly falls.
func (l *leasing) admit(s leasingState, call move, first, last int, step func(move, leasingState)) {
	for window := first; window <= last; window++ {
		if s.accounts[call.who][window].held--; s.accounts[call.who][window].held < 0 {
			return
		}
	}
	s.admitted[l.windowAt(s.tick)]++
	step(call, s)
}
