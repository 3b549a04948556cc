package part_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/stock"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

const start = clock.Mono(time.Hour)

func newPolicy(algorithm coordinator.Algorithm, limit int64, window time.Duration) *part.Policy {
	p := &part.Policy{Rule: stock.Rule{Algorithm: algorithm, Limit: limit, Burst: limit, Window: window}}
	p.Seats.Name, p.Seats.Period = "api", coordinator.Every(window)
	p.Seats.Terms = coordinator.Terms{Limit: limit, HorizonMs: p.LeaseMs(), SetAside: p.SetAside()}
	return p
}

func newEnv(p *part.Policy, allowance part.Allowance) *part.Env {
	link := &wallet.Link{}
	link.Clock.Observe(1_800_000_000_000, start, start)
	return &part.Env{Policy: p, Key: "key", Size: p.Burst, RefillUs: p.RefillUs(p.Limit), Allowance: allowance, Now: start, Link: link, Random: rand.Uint64}
}

// The ledger may have had no room for the reported debt, and then nothing pays it off.
func TestASeatsCreditDoesNotRefillWhileItsReportIsUnanswered(t *testing.T) {
	var h part.Holder
	env := newEnv(newPolicy(coordinator.TokenBucket, 12, time.Second), part.Allowance{Credits: 2})
	admits := func() bool {
		h.CatchUp(env)
		call, outcome := h.Take(env, check.Ask{Cost: 1}, false)
		h.Plan(env)
		return outcome == part.Decided && call.Verdict.Reason == check.Admitted
	}
	admits()
	if report, due := h.Request(env); !due || len(report.Debts) != 1 || report.Debts[0].Amount != 1 {
		t.Fatalf("half of the allowance was spent, and the report is %+v", report)
	}
	admitted := 0
	for ; env.Now < start.Add(1900*time.Millisecond); env.Now = env.Now.Add(10 * time.Millisecond) {
		if admits() {
			admitted++
		}
	}
	if admitted != 2 {
		t.Errorf("the one credit that was not reported paid for %d calls in under two refills, want 2", admitted)
	}
}

func TestADrawAllowsForAnEscrowWhoseClockIsFast(t *testing.T) {
	for _, algorithm := range []coordinator.Algorithm{coordinator.TokenBucket, coordinator.SlidingWindow} {
		var s part.Sitter
		draw := s.Draw(newEnv(newPolicy(algorithm, 600, 2000*time.Second), part.Allowance{Credits: 10, Shared: true}), 1).Request
		takes := time.Duration(draw.RefillUs) * time.Microsecond
		if algorithm == coordinator.SlidingWindow {
			takes = time.Duration(draw.Stock.WindowMs) * time.Millisecond
		}
		if takes < 2001*time.Second || takes > 2002*time.Second {
			t.Errorf("%v: the escrow gives credit back in %v, want 500 ppm more than 2000 s", algorithm, takes)
		}
	}
}

// poll has the sitter send a request and take a reply to it.
func poll(t *testing.T, s *part.Sitter, env *part.SeatEnv, reply coordinator.StockReply) *part.Chore {
	t.Helper()
	request, due := s.Request(env)
	if err := (&coordinator.Batch{Stocks: []coordinator.StockRequest{request}}).Validate(); !due || err != nil {
		t.Fatalf("the request %+v: due %v, error %v", request, due, err)
	}
	return s.Accept(env, &request, &reply)
}

func seated(leaseMs, recalls int64) coordinator.StockReply {
	return coordinator.StockReply{
		Outcome: coordinator.Served, LeaseMs: leaseMs, Seat: coordinator.StockSeatReply{Share: coordinator.WholeLimit / 6, Seats: 1, Length: recalls},
	}
}

func TestAChoreThatOutlivesItsSeatSettlesNothingOfTheNext(t *testing.T) {
	var s part.Sitter
	env := &part.SeatEnv{Policy: newPolicy(coordinator.TokenBucket, 600, time.Minute), Now: start, Wanted: true, Random: rand.Uint64}
	s.Tick(env)
	poll(t, &s, env, seated(2000, 0))
	env.Wanted = false
	_, leave := s.Tick(env)
	late := poll(t, &s, env, seated(0, 5))
	leave.Visited()
	s.Tick(env)
	poll(t, &s, env, coordinator.StockReply{Outcome: coordinator.Served})

	env.Wanted = true
	s.Tick(env)
	late.Visited()
	s.Tick(env)
	if request, _ := s.Request(env); request.Seat.Settled != 0 || request.Seat.Close {
		t.Errorf("a new seat begins with %+v", request.Seat)
	}
}

// The coordinator's ride_through may be longer than the one that the process has heard of.
func TestASeatEndsEarlyByTheDriftOfTheLeaseThatItWasGiven(t *testing.T) {
	var s part.Sitter
	env := &part.SeatEnv{Policy: newPolicy(coordinator.TokenBucket, 600, time.Minute), Now: start, Wanted: true, Random: rand.Uint64}
	s.Tick(env)
	poll(t, &s, env, seated(2_000_000, 0))
	if lasts := s.Until(env.Policy).Sub(start); lasts > 1999*time.Second || lasts < 1998*time.Second {
		t.Errorf("a lease of 2000 s is used for %v", lasts)
	}
}

// The ledger counts a part until the end of the longest lease that it gave, and a permit may rely on that.
func TestAPermitsPartIsKeptWhenAShorterLeaseLapses(t *testing.T) {
	var h part.Holder
	p := newPolicy(coordinator.Concurrency, 5, 0)
	p.TTL = 30 * time.Second
	env := newEnv(p, part.Allowance{})
	step := func(after time.Duration, reply coordinator.StockReply) coordinator.StockRequest {
		env.Now = env.Now.Add(after)
		h.CatchUp(env)
		request, due := h.Request(env)
		if !due {
			t.Fatalf("no trip is due after %v", after)
		}
		reply.Outcome, reply.Most = coordinator.Served, 1
		h.Accept(env, &reply)
		return request
	}
	h.CatchUp(env)
	call, _ := h.Take(env, check.Ask{Cost: 1}, false)
	call.Waker = sleeper{}
	h.Wait(&call)
	step(0, coordinator.StockReply{Granted: 1, LeaseMs: p.LeaseMs()})
	if call.Verdict.Receipt.Taken != 1 || h.CoveredUntil() < env.Now.Add(p.TTL) {
		t.Fatalf("the permit got %+v", call.Verdict)
	}
	p.TTL = time.Second
	step(time.Second, coordinator.StockReply{Kept: 1, LeaseMs: p.LeaseMs()})
	if request := step(5*time.Second, coordinator.StockReply{Kept: 1, LeaseMs: p.LeaseMs()}); request.Hold != 1 {
		t.Errorf("after a pause it holds %d, and the permit has 24 s left", request.Hold)
	}
}

type sleeper struct{}

func (sleeper) Wake() {}

// A ledger that lacks some of a refunded call's debt takes a later call's instead, and so
// frees credit that was spent less than a window ago.
func TestASlidingRefundGoesToTheLedgerWithAllOfItsCallsDebt(t *testing.T) {
	var h part.Holder
	env := newEnv(newPolicy(coordinator.SlidingWindow, 10, 10*time.Second), part.Allowance{})
	h.CatchUp(env)
	var debit *part.Call
	for _, ask := range []check.Ask{{Cost: 1}, {Cost: 1}, {Cost: 8, Partial: true}} {
		call, _ := h.Take(env, ask, false)
		call.Waker, debit = sleeper{}, &call
		h.Wait(debit)
	}
	h.Request(env)
	nowMs := env.Link.Clock.Span(env.Now).LatestMs
	h.Accept(env, &coordinator.StockReply{
		Outcome: coordinator.Served, NowMs: nowMs, LeaseMs: env.Policy.LeaseMs(), Charged: 8, Granted: 2, Most: 2,
		Pool: 8, Debts: []coordinator.Debt{{Amount: 8, BackAtMs: nowMs + 10_000}},
	})
	if undone := h.Undo(env, debit.Verdict.Receipt, 8); undone != 8 {
		t.Fatalf("the pool paid 6 of the debit and the holder's part 2, and %d were undone", undone)
	}
	request, _ := h.Request(env)
	if len(request.Refunds) != 1 || request.Refunds[0].Amount != 8 || len(request.Debts) != 1 || request.Debts[0].Amount != 2 {
		t.Errorf("the refunds %+v go with the debts %+v, want 8 with the 2 that the ledger lacks", request.Refunds, request.Debts)
	}
}

// The ledger has no debt for a call that the escrow counted, so it would take a later call's.
func TestASlidingRefundOfADrawnCallStaysOutOfTheLedger(t *testing.T) {
	var h part.Holder
	env := newEnv(newPolicy(coordinator.SlidingWindow, 60, time.Minute), part.Allowance{Credits: 10, Shared: true})
	h.CatchUp(env)
	call, outcome := h.Take(env, check.Ask{Cost: 3}, false)
	if outcome != part.MustDraw {
		t.Fatalf("the call's outcome is %v, want a draw", outcome)
	}
	h.Drawn(env, &call, &coordinator.StockReply{Charged: 3, Pool: 10, Debts: []coordinator.Debt{{Amount: 3}}})
	h.Keep(call.Verdict.Receipt, 3, env.Policy.Memory())
	if refunded := h.Refund(env, 2); refunded != 2 {
		t.Fatalf("%d of 2 were refunded", refunded)
	}
	env.Allowance = part.Allowance{}
	h.CatchUp(env)
	h.Plan(env)
	if request, _ := h.Request(env); len(request.Refunds) > 0 || len(request.Debts) != 1 || request.Debts[0].Amount != 1 {
		t.Errorf("a recall hands over the debts %+v and the refunds %+v, want only a debt of 1", request.Debts, request.Refunds)
	}
}
