package spec

import "github.com/tranche/tranche/coordinator"

const (
	escrowAgents = 2
	// escrowRenewals is the most new ids that any world allows.
	escrowRenewals = 2
)

// escrowed is the twin of Escrow.tla: agents of one region draw on an escrow in
// one window, and refill it in its name. Any request or reply may be lost.
type escrowed struct {
	agents, limit int
	// maxTotal bounds running totals, and renewals the new ids of agents and balances together.
	maxTotal, renewals int

	// lateCalls: one draw, refill or upstream request may be held up, and then repeated.
	lateCalls bool
	givesBack bool
	// isLost: the escrow may lose its data, and agents may lease from the coordinator instead.
	isLost bool
	// fallsSilent: ten minutes may pass, after which the coordinator retires the balance.
	fallsSilent bool

	rules   *rules
	stores  *stores
	escrows *escrows
}

type escrowedState struct {
	store, escrow int32
	silent        bool
	accounts      [escrowAgents]account
	direct        [escrowAgents]bool
	// At most one of these is set.
	lateCall    escrowCall
	lateRequest message
	admitted    int8
}

func (e escrowed) with(rules *rules) model[escrowedState] {
	e.rules = rules
	e.stores = newStores(rules, coordinator.Terms{Limit: int64(e.limit)}, 2*silenceMs)
	e.escrows = newEscrows(rules, e.stores.book(0).Window)
	return model[escrowedState]{start: e.start(), next: e.next, admitted: e.admitted}
}

func (e *escrowed) start() escrowedState {
	s := escrowedState{store: e.stores.apply(visit{store: e.stores.empty()}).store}
	for who := range e.agents {
		s.accounts[who] = firstAccount(who)
	}
	return s
}

func (e *escrowed) admitted(s escrowedState) int { return int(s.admitted) }

func (e *escrowed) next(from escrowedState, step func(move, escrowedState)) {
	bounded := func(last move, s escrowedState) {
		balance := e.escrows.values[s.escrow].upstream
		renewals, total := int(balance.id), balance.granted
		for _, a := range s.accounts {
			renewals, total = renewals+a.renewals(), max(total, a.granted)
		}
		if renewals <= e.renewals && int(total) <= e.maxTotal {
			step(last, s)
		}
	}
	e.surroundings(from, bounded)
	for need := range int8(2) {
		e.refill(from, ask{need: need}, bounded)
		for who := range e.agents {
			e.draw(from, who, compose(from.accounts[who], ask{need: need}, 0), bounded)
		}
	}
	for who := range e.agents {
		e.tend(from, who, bounded)
	}
}

func (e *escrowed) upstream(s *escrowedState, m message) *coordinator.Reply {
	v := visit{store: s.store, message: m, seen: 1}
	if s.silent {
		v.readingMs = silenceMs
	}
	a := e.stores.apply(v)
	s.store = a.store
	return &a.reply
}

func (e *escrowed) call(s *escrowedState, call escrowCall) *escrowAnswer {
	a := e.escrows.apply(s.escrow, call)
	s.escrow = a.escrow
	return a
}

func (e *escrowed) surroundings(from escrowedState, step func(move, escrowedState)) {
	if s := from; s.lateCall.kind != noCall {
		e.call(&s, s.lateCall)
		step(by(everyone, "the late call reaches the escrow"), s)
	}
	if s := from; s.lateRequest != (message{}) {
		e.upstream(&s, s.lateRequest)
		step(by(everyone, "the late request reaches the coordinator"), s)
	}
	if s := from; e.isLost {
		e.call(&s, escrowCall{kind: lose})
		step(by(everyone, "the escrow is lost"), s)
	}
	if s := from; e.fallsSilent {
		s.silent = true
		step(by(everyone, "ten minutes pass"), s)
	}
	if s := from; e.givesBack {
		released := e.call(&s, escrowCall{kind: release}).released
		step(by(everyone, "the balance is released"), s)
		balance := e.balance(&s)
		balance.returned = released
		e.upstream(&s, compose(balance, ask{}, 0))
		step(by(everyone, "the balance is released and reported"), s)
	}
}

func (e *escrowed) balance(s *escrowedState) account {
	balance := e.escrows.values[s.escrow].upstream
	balance.id = e.rules.upstreamID(balance.id)
	return balance
}

// refill is the same whichever agent does it.
func (e *escrowed) refill(from escrowedState, what ask, step func(move, escrowedState)) {
	m := compose(e.balance(&from), what, 0)
	if s := from; e.lateCalls {
		s.lateCall, s.lateRequest = escrowCall{}, m
		step(by(everyone, "a request for the escrow is held up"), s)
	}
	s := from
	reply := e.upstream(&s, m)
	step(by(everyone, "an agent dies in mid-refill"), s)
	call := escrowCall{kind: refill, nth: e.escrows.values[s.escrow].upstream.id, outcome: reply.Outcome, total: int8(reply.Granted)}
	if late := s; e.lateCalls {
		late.lateCall, late.lateRequest = call, message{}
		step(by(everyone, "a refill is held up"), late)
	}
	e.call(&s, call)
	step(by(everyone, "the escrow is refilled"), s)
}

func (e *escrowed) draw(from escrowedState, who int, m message, step func(move, escrowedState)) {
	s, call := from, escrowCall{kind: draw, message: m}
	var reply *coordinator.Reply
	if s.direct[who] {
		reply = e.upstream(&s, m)
	} else {
		if late := s; e.lateCalls {
			late.lateCall, late.lateRequest = call, message{}
			step(by(who, m.verb()).and("the call is held up"), late)
		}
		reply = &e.call(&s, call).reply
	}
	step(by(who, m.verb()).and("the reply is lost"), s)
	s.accounts[who] = s.accounts[who].after(e.rules.accept(reply))
	step(by(who, m.verb()), s)
	if !e.rules.escrowStoresFirst {
		s.escrow = from.escrow
		step(by(who, m.verb()).and("the escrow silently loses the write"), s)
	}
}

func (e *escrowed) tend(from escrowedState, who int, step func(move, escrowedState)) {
	if s := from; s.accounts[who].held > 0 {
		s.accounts[who].held--
		s.admitted++
		step(by(who, "admits a call"), s)
	}
	if s := from; e.givesBack {
		s.accounts[who] = s.accounts[who].after(e.rules.giveBack)
		step(by(who, "gives a credit back"), s)
	}
	if s := from; e.isLost {
		s.accounts[who], s.direct[who] = s.accounts[who].after(retire), !s.direct[who]
		step(by(who, "changes between the escrow and the coordinator"), s)
	}
}
