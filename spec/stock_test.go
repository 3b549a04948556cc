package spec

import "slices"

const maxStockHolders = 2

// stocking is a world of Stock.tla, which explains the constants. Holder 1 there is 0 here.
type stocking struct {
	pace
	lessees, sitters, unreliable []int
	size, lease, setAside, share int8
	troubles                     stockTroubles
	fault                        string
	ledger                       stockLedger
}

type stockTroubles struct{ callers, calls, late, slow, refund, closes, overdue, loss bool }

// A stockLedger keeps its records in the state. A method that returns false refused the request.
type stockLedger interface {
	// number numbers a holder's next step.
	number(s *stockState, who int, r *stockStep)
	serve(s *stockState, who int, r stockStep) (stockReply, bool)
	// call charges one call of a holder that has no part.
	call(s *stockState) (charged int8, ok bool)
	// poll renews a seat, or asks for one. confirmed says that the ledger has all its debts.
	poll(s *stockState, who int, confirmed bool) (seatBrief, bool)
	close(s *stockState, who int) bool
	tick(s *stockState)
	lose(s *stockState)
}

type stockStep struct {
	// number is 0 when there is no step.
	number, hold, want, calls int8
	debts, refund             debt
	refundBy                  int8
	// serial is the number that the production ledger is given.
	serial int8
}

type stockReply struct {
	sent                                 bool
	kept, granted, charged, lease, pause int8
}

type seatBrief struct {
	retired, recalled           bool
	share, lease, pause, cursor int8
}

type stockHolder struct {
	// A sitter's part is its seat.
	part, lease, pause int8
	// read says that it has heard of the recall. cursor counts those of the production ledger.
	read   bool
	cursor int8
	debt   debt
	step   stockStep
	// judged says that the ideal limiter has the step's call.
	judged bool
}

type stockState struct {
	modelled modelledRecords
	built    builtRecords

	holders [maxStockHolders]stockHolder
	late    stockStep
	slow    stockReply
	// ideal is what a central limiter would owe for the admitted calls.
	ideal                   debt
	refundSent, refundTaken bool
}

type stockMoves = func(move, stockState)

func (w *stocking) model() model[stockState] {
	m := model[stockState]{next: w.next, admitted: func(s stockState) int { return int(w.used(s.ideal)) }}
	if _, built := w.ledger.(builtLedger); built {
		m.likeness = withoutBuilt
	}
	return m
}

func (w *stocking) next(s stockState, step stockMoves) {
	w.tick(s, step)
	for _, who := range w.lessees {
		w.admit(s, who, step)
		w.release(s, who, step)
		w.resize(s, who, step)
		w.deliver(s, who, step)
	}
	for _, who := range w.sitters {
		w.admit(s, who, step)
		w.poll(s, who, step)
		w.report(s, who, step)
		w.deliver(s, who, step)
		w.close(s, who, step)
	}
	w.call(s, step)
	w.refund(s, step)
	w.delay(s, step)
	if w.troubles.loss {
		w.ledger.lose(&s)
		step(by(everyone, "the ledger forgets"), s)
	}
}

func (w *stocking) judge(s *stockState, calls int8) { s.ideal = s.ideal.plus(w.spent(calls)) }

// arrive serves a step. A waiting call counts from when the ledger first charges it, a
// moment between its start and its end. A refund counts from when it first arrives.
func (w *stocking) arrive(s *stockState, who int, r stockStep) (stockReply, bool) {
	reply, ok := w.ledger.serve(s, who, r)
	me := &s.holders[who]
	if reply.charged > 0 && r.number == me.step.number && !me.judged && w.fault != "charge-for-later-call" {
		w.judge(s, 1)
		me.judged = true
	}
	if r.refundBy > 0 && !s.refundTaken {
		s.ideal, s.refundTaken = s.ideal.minus(r.refund), true
	}
	return reply, ok
}

func (w *stocking) admit(s stockState, who int, step stockMoves) {
	me := &s.holders[who]
	owed, needs := me.debt, int8(1)
	if slices.Contains(w.sitters, who) && w.fault != "report-clears-at-once" {
		owed = owed.plus(me.step.debts)
	}
	if w.fault == "part-past-lease" {
		needs = 0
	} else if w.permits() && w.fault != "permit-past-lease" {
		needs = w.refill
	}
	if me.lease >= needs && w.used(owed) < me.part && (me.pause == 0 || w.fault == "seat-ignores-recall") {
		me.debt = me.debt.plus(w.spent(1))
		w.judge(&s, 1)
		step(by(who, "admits a call"), s)
	}
}

func (w *stocking) release(from stockState, who int, step stockMoves) {
	for i, permits := range from.holders[who].debt {
		if w.permits() && permits > 0 {
			s := from
			s.holders[who].debt[i]--
			s.ideal[i]--
			step(by(who, "releases a permit"), s)
		}
	}
}

func (w *stocking) accept(s stockState, who int, reply stockReply) stockState {
	me := &s.holders[who]
	me.step, me.judged = stockStep{}, false
	if w.fault == "charge-for-later-call" {
		w.judge(&s, reply.charged)
	}
	if who == 0 && w.fault != "grant-taken-again" {
		s.slow = stockReply{}
	}
	if !slices.Contains(w.sitters, who) {
		me.lease = reply.lease
		me.resize(reply.kept+reply.granted, w.within(me.debt, reply.kept))
	} else if w.fault != "report-ignores-recall" {
		me.pause = max(me.pause, reply.pause)
	}
	return s
}

func (h *stockHolder) resize(part int8, owed debt) {
	if h.part, h.debt = part, owed; part == 0 {
		h.lease = 0
	}
}

func (w *stocking) send(s stockState, who int, r stockStep, how move, step stockMoves) {
	if s.holders[who].step.number > 0 {
		return
	}
	w.ledger.number(&s, who, &r)
	if s.holders[who].step = r; slices.Contains(w.unreliable, who) {
		step(how, s)
	} else if reply, ok := w.arrive(&s, who, r); ok {
		step(how.and("is answered"), w.accept(s, who, reply))
	}
}

// resizes is indexed by what a step holds and wants.
var resizes = [...][3]string{
	{"holds none", "holds none and wants 1", "holds none and wants 2"},
	{1: "holds 1", 2: "holds 1 and wants 2"},
	{2: "holds 2"},
}

// resize keeps some of a part, and returns the rest with its debt.
func (w *stocking) resize(from stockState, who int, step stockMoves) {
	me := from.holders[who]
	for hold := range me.part + 1 {
		s, stays := from, w.within(me.debt, hold)
		r := stockStep{hold: hold, debts: me.debt.minus(stays)}
		if w.fault == "return-without-debt" {
			r.debts = debt{}
		}
		if w.permits() && r.debts != (debt{}) {
			continue
		}
		s.holders[who].resize(hold, stays)
		for r.want = hold; r.want <= w.size; r.want++ {
			how := by(who, resizes[hold][r.want])
			if w.send(s, who, r, how, step); w.troubles.calls {
				waiting := r
				waiting.calls = 1
				w.send(s, who, waiting, how.and("has a call waiting"), step)
			}
		}
	}
}

// refund undoes a call that was admitted in this tick, and that only the ledger still counts.
func (w *stocking) refund(s stockState, step stockMoves) {
	if me := s.holders[0]; w.troubles.refund && !s.refundSent && me.debt == (debt{}) && s.ideal[w.refill-1] >= w.credit() {
		s.refundSent = true
		w.send(s, 0, stockStep{hold: me.part, want: me.part, refund: w.spent(1), refundBy: w.lease}, by(0, "refunds a call"), step)
	}
}

func (w *stocking) call(s stockState, step stockMoves) {
	if !w.troubles.callers {
		return
	}
	if charged, ok := w.ledger.call(&s); ok {
		w.judge(&s, charged)
		step(by(everyone, [...]string{"the pool refuses a call", "the pool admits a call"}[charged]), s)
	}
}

func (w *stocking) report(s stockState, who int, step stockMoves) {
	if owed := s.holders[who].debt; owed != (debt{}) {
		s.holders[who].debt = debt{}
		w.send(s, who, stockStep{debts: owed}, by(who, "reports"), step)
	}
}

// confirmed says that the ledger has all of a seat's debts, or that the named fault takes it so.
func (w *stocking) confirmed(me *stockHolder, fault string) bool {
	return me.debt == (debt{}) && (me.step.number == 0 || w.fault == fault)
}

func (w *stocking) poll(s stockState, who int, step stockMoves) {
	me := &s.holders[who]
	switch brief, ok := w.ledger.poll(&s, who, w.confirmed(me, "settle-unconfirmed")); {
	case !ok:
	case brief.retired:
		*me = stockHolder{step: me.step}
		step(by(who, "polls").and("is retired"), s)
	default:
		if slices.Contains(w.unreliable, who) {
			step(by(who, "polls").and("the reply is lost"), s)
		}
		me.part, me.lease, me.pause = brief.share, brief.lease, max(me.pause, brief.pause)
		me.read, me.cursor = brief.recalled, brief.cursor
		step(by(who, "polls"), s)
	}
}

func (w *stocking) close(s stockState, who int, step stockMoves) {
	if me := &s.holders[who]; w.troubles.closes && me.part > 0 && w.confirmed(me, "close-unconfirmed") && w.ledger.close(&s, who) {
		*me = stockHolder{step: me.step}
		step(by(who, "closes"), s)
	}
}

// deliver is one try at a step. The request has just left, so the lease counts from now.
func (w *stocking) deliver(s stockState, who int, step stockMoves) {
	r := s.holders[who].step
	if r.number == 0 {
		return
	}
	reply, ok := w.arrive(&s, who, r)
	if !ok {
		return
	}
	how := by(who, "reaches the ledger")
	step(how.and("the reply is lost"), s)
	step(how.and("is answered"), w.accept(s, who, reply))
	if w.troubles.slow && who == 0 {
		s.slow = reply
		step(how.and("the reply is held up"), s)
	}
}

func (w *stocking) delay(s stockState, step stockMoves) {
	if r := s.holders[0].step; w.troubles.late && r.number > 0 {
		copied := s
		copied.late = r
		step(by(everyone, "the network keeps a copy"), copied)
	}
	if s.slow.sent {
		step(by(0, "gets the slow reply"), w.accept(s, 0, s.slow))
	}
	if s.late.number > 0 {
		if _, ok := w.arrive(&s, 0, s.late); ok {
			step(by(everyone, "the copy arrives"), s)
		}
	}
}

// rate is the part that refills. Credit under an unanswered report does not, and nor does a
// recalled seat: the pool may be counting on that rate to pay what was reported.
func (w *stocking) rate(who int, me *stockHolder) int8 {
	switch {
	case w.fault == "part-at-whole-rate":
		return w.size
	case me.pause > 0:
		return 0
	case slices.Contains(w.sitters, who) && w.fault != "reported-refills":
		return max(me.part-w.used(me.step.debts), 0)
	}
	return me.part
}

func (w *stocking) tick(s stockState, step stockMoves) {
	w.ledger.tick(&s)
	// A debt in transit is in no part, so a bucket regains none of it.
	age := func(r *stockStep) {
		r.debts, r.refund = w.aged(r.debts, 0), w.aged(r.refund, 0)
		countDown(&r.refundBy)
	}
	for who := range s.holders {
		me := &s.holders[who]
		me.debt = w.aged(me.debt, w.rate(who, me))
		countDown(&me.lease)
		countDown(&me.pause)
		age(&me.step)
	}
	age(&s.late)
	if countDown(&s.slow.pause); w.fault != "lease-from-reply" {
		countDown(&s.slow.lease)
	}
	s.ideal = w.aged(s.ideal, w.size)
	step(by(everyone, "a tick passes"), s)
}
