package sim

import (
	"context"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

const seatsTickEvery = 100 * time.Millisecond

// seats drives one keeper, as package seating does in production.
type seats struct {
	*process
	keeper seat.Keeper
	epochs []coordinator.Epoch
	// queued says that trips are about to be made.
	queued bool
	// asked is the last request for each seat, for the bugs that meddle with them.
	asked []coordinator.SeatRequest
}

func (p *process) bootSeats() {
	if !p.world.scenario.Allowances {
		return
	}
	if old := p.seats; old != nil && p.world.bug == FreeSilentSeat {
		for i := range old.asked {
			old.asked[i].Close = true
		}
		p.world.store.lease(coordinator.Batch{Seats: old.asked})
	}
	p.seats = &seats{process: p}
	p.seats.tick()
}

// changeSeats closes the process's seats and takes others, as a graceful restart would.
func (p *process) changeSeats() {
	old := p.seats
	old.step(old.keeper.Leave)
	p.seats = &seats{process: p}
	p.seats.tick()
}

// Take implements [seat.Room], which has no bound here.
func (*seats) Take() bool { return true }

// Release implements [seat.Room].
func (*seats) Release(int) {}

// Excess implements [seat.Room]. It has tabs forgotten at random moments.
func (s *seats) Excess() int { return pick(s.world, 0, 0, 0, 0, 0, 1) }

func (s *seats) keyLimit() int64 {
	if s.world.bug == StaleLimit {
		return min(2*s.limit, coordinator.MaxLimit)
	}
	return s.limit
}

func (s *seats) step(operation func(*seat.Env)) {
	limit := s.keyLimit()
	policy := seat.Policy{
		Budget: s.world.policy.Budget, RideThrough: s.world.scenario.RideThrough,
		LimitOf: func(string) int64 { return limit }, Limits: seat.Digest(limit, nil, nil, false), Largest: limit,
	}
	policy.Terms.Limit = limit
	env := &seat.Env{
		Policy: &policy, Now: s.now(), Link: &s.link, Room: s, Random: s.world.rand.Uint64,
		Counter: seat.Counter{Shared: s.region != nil, Answers: !s.escrowDown, Epochs: s.epochs},
	}
	operation(env)
	if plan := s.keeper.Plan(env); (plan.Ask || plan.Report || plan.Draw) && !s.queued {
		s.queued = true
		s.after(s.world.between(0, time.Millisecond), func() {
			s.step(func(env *seat.Env) {
				s.queued = false
				s.ask(s.keeper.Asks(env, coordinator.MaxBatchSeats))
				s.report(s.keeper.Reports(env, nil, false))
				s.draw(s.keeper.Draws(env, nil))
			})
		})
	}
}

func (s *seats) tick() {
	if r := s.region; r != nil && (s.epochs == nil || s.world.bug != IgnoreCounterEpoch && s.world.chance(0.05)) {
		s.epochs, _ = r.escrow.Epochs(context.Background(), 0) // A memory escrow never fails.
	}
	s.step(func(env *seat.Env) {
		s.keeper.Tick(env)
		s.watch(s.keeper.Watched(env))
	})
	s.after(seatsTickEvery, s.tick)
}

func (s *seats) ask(requests []coordinator.SeatRequest) {
	if len(requests) == 0 {
		return
	}
	for _, request := range requests {
		s.asked = append(slices.DeleteFunc(s.asked, func(r coordinator.SeatRequest) bool { return r.Holder == request.Holder }), request)
	}
	s.send(coordinator.Batch{Seats: requests}, func(result coordinator.Result, ok bool) {
		s.step(func(env *seat.Env) { s.keeper.Answered(env, requests, s.misread(result.Seats, true), !ok) })
	})
}

func (s *seats) watch(requests []coordinator.SeatRequest) {
	if len(requests) == 0 {
		return
	}
	exchange(s.process, s.world.scenario.RoundTrip, func() ([]coordinator.SeatReply, bool) {
		replies, up := s.world.store.watch(requests)
		if s.world.bug == AnswerBeforeReport && up {
			s.answerAtOnce(requests, replies)
		}
		return replies, up && s.world.now >= s.cutUntil
	}, func(replies []coordinator.SeatReply, ok bool) {
		if ok {
			s.step(func(env *seat.Env) { s.keeper.Heard(env, requests, s.misread(replies, false)) })
		}
	})
}

func (s *seats) answerAtOnce(requests []coordinator.SeatRequest, replies []coordinator.SeatReply) {
	answers := slices.Clone(requests)
	for i := range answers {
		list := replies[i].Lists[0]
		answers[i].Cursors = []coordinator.Cursor{{Epoch: list.Epoch, Read: list.Length, Settled: list.Length}}
	}
	s.world.after(s.world.scenario.RoundTrip, func() { s.world.store.lease(coordinator.Batch{Seats: answers}) })
}

// misread plants the bugs that lie in what a holder makes of a reply.
func (s *seats) misread(replies []coordinator.SeatReply, asked bool) []coordinator.SeatReply {
	for i := range replies {
		reply := &replies[i]
		switch bug := s.world.bug; {
		case bug == LargeShares && reply.Outcome == coordinator.Served:
			// Every holder takes a sixth, however many there are.
			reply.Share = coordinator.WholeLimit / 6
		case bug == SpendAfterRecall, bug == NewSeatSkipsList && asked:
			for j := range reply.Lists[0].Keys {
				reply.Lists[0].Keys[j] = 1
			}
		}
	}
	return replies
}

func (s *seats) report(requests []wallet.Request) {
	if len(requests) == 0 {
		return
	}
	sent := wallet.Plain(requests)
	for i := range sent {
		if s.world.bug == ForgetTabs {
			sent[i].Have, sent[i].Spent, sent[i].Returned = 0, 0, 0
		}
	}
	s.lease(sent, func(answers []coordinator.Reply) {
		replies := wallet.Answers(answers, len(requests))
		for i := range replies {
			replies[i].Recalled = replies[i].Recalled && s.world.bug != ClearPastTheLine
			if s.world.bug == ForgetTabs {
				replies[i].Granted = requests[i].Spent
			}
		}
		s.step(func(env *seat.Env) { s.keeper.Reported(env, requests, replies) })
	})
}

func (s *seats) draw(requests []wallet.Request) {
	if len(requests) == 0 {
		return
	}
	nowMs := s.link.Clock.Span(s.now()).EarliestMs
	exchange(s.process, escrowRoundTrip, func() ([]coordinator.Reply, bool) {
		replies, err := s.region.escrow.Draw(context.Background(), nowMs, wallet.Plain(requests))
		return replies, err == nil && s.world.now >= s.region.downUntil
	}, func(replies []coordinator.Reply, ok bool) {
		if !ok {
			s.escrowDown = true
			s.after(tripTimeout, func() { s.escrowDown = false })
		}
		for i := range replies {
			if s.world.bug == IgnoreCounterEpoch {
				replies[i].Epoch = s.epochs[0]
			} else if !slices.Contains(s.epochs, replies[i].Epoch) {
				s.epochs = nil
			}
		}
		s.step(func(env *seat.Env) { s.keeper.Drawn(env, requests, wallet.Answers(replies, len(requests))) })
	})
}

// take offers a call to its key's allowance, and returns false if that declines it at once.
func (s *seats) take(c *call) bool {
	drawn := &allowanceCall{seats: s, outer: c}
	drawn.Ask, drawn.Waker = check.Ask{Cost: c.Cost}, drawn
	var result seat.Result
	s.step(func(env *seat.Env) {
		drawn.Charge = seat.Charge{Key: c.key, Limit: s.keyLimit(), Limits: env.Policy.Limits, Cost: c.Cost, Leasing: true}
		switch drawn.Verdict, drawn.Payment, result = s.keeper.Spend(env, drawn.Charge); result {
		case seat.Paid:
			drawn.Wake()
		case seat.MustDraw:
			s.keeper.Wait(&drawn.Call)
		case seat.Declined:
		}
	})
	return result != seat.Declined
}

// allowanceCall is a call that an allowance has paid, or may yet.
type allowanceCall struct {
	seat.Call
	seats *seats
	outer *call
}

// Wake implements [check.Waker].
func (a *allowanceCall) Wake() {
	s, c, w := a.seats, a.outer, a.seats.world
	if a.Verdict.Reason == check.NoAllowance {
		s.after(0, c.lease)
		return
	}
	w.report.OnAllowance++
	if c.finish(a.Cost); w.chance(0.15) {
		s.after(w.between(0, w.scenario.Window), func() {
			amount := 1 + w.rand.Int64N(c.kept)
			s.step(func(env *seat.Env) { s.keeper.Refund(env, a.Payment, amount) })
			c.kept -= amount
		})
	}
}
