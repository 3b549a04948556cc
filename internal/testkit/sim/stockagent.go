package sim

import (
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/seat"
)

// agent drives holders and a sitter from the simulator's queue of events. Package stocktable drives the
// same ones from goroutines and timers, and every rule that the two share is in package part.
type agent struct {
	*process
	stocks *stockWorld
	escrow *stockEscrow
	// Until deafUntil its requests arrive, and the replies do not.
	deafUntil time.Duration

	// The rest is lost at each boot.
	terms       stockTerms
	held        []*stockEntry
	sitter      part.Sitter
	epochs      []coordinator.Epoch
	wantedUntil clock.Mono
	ticking     bool
}

type stockEntry struct {
	key          string
	holder       part.Holder
	duty         part.Duty
	wakeAt       clock.Mono
	leavingUntil clock.Mono
	queued       bool
	// lastStep and lastHolder tell a new step from a repeat.
	lastStep   int64
	lastHolder coordinator.HolderID
	// refunded has the calls whose refunds the next step may carry.
	refunded []*stockCall
	// lastCharged is what the ChargeForLaterCalls bug gives out again.
	lastCharged int64
}

func (a *agent) boot() {
	*a = agent{process: a.process, stocks: a.stocks, escrow: a.escrow, terms: a.stocks.terms}
	a.process.boot()
	a.wantSeat()
}

func (a *agent) entry(key string) *stockEntry {
	if index := slices.IndexFunc(a.held, func(e *stockEntry) bool { return e.key == key }); index >= 0 {
		return a.held[index]
	}
	a.held = append(a.held, &stockEntry{key: key, wakeAt: clock.Never})
	return a.held[len(a.held)-1]
}

// afterOwn waits by the process's own clock.
func (a *agent) afterOwn(delay time.Duration, do func()) {
	a.after(time.Duration(float64(delay)/a.rate)+time.Microsecond, do)
}

func (a *agent) env(e *stockEntry) *part.Env {
	p, now := a.terms.policy, a.now()
	env := &part.Env{
		Policy: p, Key: e.key, Size: p.Size(a.terms.limit), RefillUs: p.RefillUs(a.terms.limit), Now: now, Link: &a.link,
		EscrowAnswers: !a.escrowDown, Leaving: now < e.leavingUntil, Random: a.world.rand.Uint64,
	}
	if !env.Leaving {
		env.Allowance = a.sitter.Allowance(env, ledger.HashOf(e.key), env.Size)
	}
	return env
}

// step runs one operation on a holder, and carries out its plan.
func (a *agent) step(e *stockEntry, operation func(*part.Env)) {
	env, now := a.env(e), a.now()
	e.holder.CatchUp(env)
	operation(env)
	plan := e.holder.Plan(env)
	if plan.Trip && !e.queued {
		e.queued = true
		a.after(a.world.between(0, time.Millisecond), func() { a.trip(e) })
	}
	if plan.WakeAt < e.wakeAt {
		e.wakeAt = plan.WakeAt
		a.afterOwn(plan.WakeAt.Sub(now), func() {
			if e.wakeAt == plan.WakeAt {
				e.wakeAt = clock.Never
				a.step(e, func(*part.Env) {})
			}
		})
	}
	e.duty.Review(&e.holder, env)
	if e.holder.Finished(env) {
		e.holder = part.Holder{}
	}
}

// ask makes one trip to the coordinator. done gets nil if there was no reply.
func (a *agent) ask(request coordinator.StockRequest, done func(*coordinator.StockReply)) {
	a.send(coordinator.Batch{Stocks: []coordinator.StockRequest{request}}, func(result coordinator.Result, ok bool) {
		if !ok || a.world.now < a.deafUntil {
			done(nil)
			return
		}
		done(&result.Stocks[0])
	})
}

func (a *agent) trip(e *stockEntry) {
	a.step(e, func(env *part.Env) {
		e.queued = false
		request, due := e.holder.Request(env)
		if !due {
			return
		}
		if request.Step != e.lastStep || request.Holder != e.lastHolder {
			e.lastStep, e.lastHolder = request.Step, request.Holder
			a.dateRefunds(e, &request)
		}
		a.ask(request, func(reply *coordinator.StockReply) {
			if reply != nil {
				a.heed(e, reply)
			}
			a.step(e, func(env *part.Env) { e.holder.Accept(env, reply) })
		})
	})
}

func (a *agent) heed(e *stockEntry, reply *coordinator.StockReply) {
	switch a.stocks.planted {
	case PartPastLease:
		reply.LeaseMs *= 3
	case ChargeForLaterCalls:
		reply.Charged, e.lastCharged = max(reply.Charged, e.lastCharged), reply.Charged
	case IgnoreKeyPause:
		reply.PauseMs = 0
	default:
	}
	if reply.PauseMs > 0 {
		a.sitter.Pause(ledger.HashOf(e.key), a.now(), reply.PauseMs)
	}
}

func (a *agent) evict(length time.Duration) {
	for _, e := range a.held {
		e.leavingUntil = a.now().Add(length)
		a.step(e, func(*part.Env) {})
	}
}

func (a *agent) revise() {
	smaller := a.stocks.terms.limit < a.terms.limit
	a.terms = a.stocks.terms
	for _, e := range a.held {
		a.step(e, func(env *part.Env) { e.holder.Revise(env, smaller) })
	}
}

func (a *agent) wantSeat() {
	if a.wantedUntil = a.now().Add(a.stocks.chosen.SeatIdles); a.stocks.chosen.Seats && !a.ticking {
		a.beat()
	}
}

func (a *agent) beat() {
	if a.escrow != nil {
		a.visitEscrow(nil, func(drawReply, bool) {})
	}
	a.tick()
	if a.ticking = a.sitter.Seated() || a.now() < a.wantedUntil; a.ticking {
		a.afterOwn(part.PollEvery, a.beat)
	}
}

func (a *agent) seatEnv() *part.SeatEnv {
	return &part.SeatEnv{
		Policy: a.terms.policy, Now: a.now(), Wanted: a.now() < a.wantedUntil, Random: a.world.rand.Uint64,
		Counter: seat.Counter{Shared: a.escrow != nil, Epochs: a.epochs},
	}
}

func (a *agent) tick() {
	due, chore := a.sitter.Tick(a.seatEnv())
	if a.begin(chore); !due || a.link.Down {
		return
	}
	request, _ := a.sitter.Request(a.seatEnv())
	a.ask(request, func(reply *coordinator.StockReply) {
		switch {
		case reply == nil:
		case a.stocks.planted == IgnoreRecall:
			reply.Seat.Recalls = nil
		case a.stocks.planted == IgnoreSeatPause:
			reply.PauseMs = 0
		}
		if a.begin(a.sitter.Accept(a.seatEnv(), &request, reply)); reply != nil && reply.Outcome == coordinator.Served {
			a.tick()
		}
	})
}

func (a *agent) begin(chore *part.Chore) {
	if chore == nil {
		return
	}
	for _, e := range a.held {
		if chore.AllKeys || slices.Contains(chore.Keys, ledger.HashOf(e.key)) {
			a.step(e, func(env *part.Env) { e.duty.Join(chore, &e.holder, env) })
		}
	}
	chore.Visited()
}

func (a *agent) visitEscrow(requests []coordinator.StockRequest, done func(drawReply, bool)) {
	exchange(a.process, escrowRoundTrip, func() (drawReply, bool) { return a.escrow.draw(requests) }, func(reply drawReply, ok bool) {
		if a.escrowDown = !ok; ok {
			a.epochs = []coordinator.Epoch{reply.epoch}
		}
		done(reply, ok)
	})
}
