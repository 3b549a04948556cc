package federate_test

import (
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/booking"
)

var sharedSeeds = flag.Int("shared-seeds", 12, "how many seeds the property of shared reservations runs")

const openStreams = 6

// scattered is streams whose every call goes to a random agent. Agent 0 is killed.
type scattered struct {
	*region
	// pause is held by each call, and taken whole to let the agents give back what they hold.
	pause    gate
	open     atomic.Int64
	granted  atomic.Int64
	settled  atomic.Int64
	orphaned atomic.Int64
	repeats  atomic.Int64
	// total is what the settled reservations cost. atRisk is what agent 0 may have held outside reservations.
	total, atRisk atomic.Int64
}

// gate holds calls back until a time.
type gate struct{ untilNs atomic.Int64 }

func (g *gate) pass() { time.Sleep(time.Until(time.Unix(0, g.untilNs.Load()))) }

// call tries random agents until one answers. A dead one's answer is lost, and so are some others.
func (s *scattered) call(random *rand.Rand, cost int64, try func(*sharer) error) {
	for {
		s.pause.pass()
		a := s.agents[random.IntN(3)]
		if a.dead.Load() {
			continue
		}
		err := try(a)
		switch {
		case a.dead.Load():
			s.atRisk.Add(cost)
		case err == nil && random.IntN(8) > 0:
			return
		case err != nil && !errors.Is(err, federate.ErrUnavailable):
			s.Error(err)
			return
		}
		s.repeats.Add(1)
	}
}

func (s *scattered) stream(random *rand.Rand) {
	s.pause.pass()
	issuer, cost := s.agents[random.IntN(3)], 1+random.Int64N(200)
	if issuer.dead.Load() {
		return
	}
	held := valueOf(issuer.Limiter("fair").Reserve(s.Context(), federate.Estimate{
		Key: "acme", Cost: cost, Also: []federate.Budget{{Limiter: issuer.Limiter("plain"), Key: "acme"}},
		With: []federate.Check{{Limiter: issuer.Limiter("streams"), Key: "acme", Cost: 1}},
	}))
	switch kind, _ := booking.ParseID(held.ID); {
	case issuer.dead.Load():
		s.atRisk.Add(cost)
		return
	case held.ID == "":
		return
	case kind == "":
		// A reply from the escrow was lost, so this one is the issuer's alone.
		valueOf(issuer.Settle(s.Context(), held.ID, 0))
		if issuer == s.agents[0] {
			s.atRisk.Add(cost)
		}
		return
	}
	if s.open.Add(1) > openStreams {
		s.Errorf("over %d streams are open", openStreams)
	}
	var produced int64
	for range random.IntN(5) {
		time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
		chunk, last := 1+random.Int64N(60), int64(0)
		s.call(random, chunk, func(a *sharer) (err error) {
			last, _, err = a.DebitReservation(s.Context(), held.ID, chunk)
			s.granted.Add(last)
			return err
		})
		produced += last
	}
	s.open.Add(-1)
	s.settleTwiceAtOnce(random, held, issuer)
	if got := s.booking(held.ID).Used; got < produced {
		s.Errorf("a stream was granted %d, and cost %d", produced, got)
	}
}

func (s *scattered) settleTwiceAtOnce(random *rand.Rand, held federate.Reservation, issuer *sharer) {
	var racers sync.WaitGroup
	answers := make(chan federate.Settlement, 1000)
	for range 2 {
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		cost := own.Int64N(held.Cost + 20)
		racers.Go(func() {
			s.call(own, 20, func(a *sharer) error {
				answer, err := a.Settle(s.Context(), held.ID, cost)
				if err == nil && !a.dead.Load() {
					answers <- answer
				}
				return err
			})
		})
	}
	racers.Wait()
	close(answers)
	b := s.booking(held.ID)
	for answer := range answers {
		if answer != (federate.Settlement{Refunded: b.Unused(), Charged: b.Charged, Shortfall: b.Shortfall}) {
			s.Errorf("a settlement of %+v was answered with %+v", b, answer)
		}
	}
	s.settled.Add(1)
	s.total.Add(b.Used - b.Shortfall)
	if issuer.dead.Load() {
		s.orphaned.Add(1)
	} else if issuer == s.agents[0] && slices.ContainsFunc(b.Credits, func(c booking.Credit) bool { return c.IssuerFirst }) {
		s.atRisk.Add(b.Unused())
	}
}

// kill ends agent 0: at rest, when it holds only reservations, or just after its next write to one.
func (s *scattered) kill(atRest bool) (returnedBefore [2]int64) {
	victim := s.agents[0]
	if atRest {
		s.pause.untilNs.Store(time.Now().Add(8 * time.Second).UnixNano())
		time.Sleep(7900 * time.Millisecond)
		victim.dead.Store(true)
		s.atRisk.Store(0)
		return returnedBefore
	}
	returnedBefore = [2]int64{victim.Limiter("fair").Stats().Returned, victim.Limiter("plain").Stats().Returned}
	time.Sleep(100 * time.Millisecond)
	dies := func() bool { victim.dead.Store(true); return true }
	victim.losesReply.Store(&dies)
	return returnedBefore
}

func TestStreamsScatteredOverAgentsThatLoseRepliesAndDie(t *testing.T) {
	var settled, orphaned, repeats, exact int64
	for seed := range uint64(*sharedSeeds) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			inWorld(t, time.Duration(seed%3*4)*time.Millisecond, func(w world) {
				atRest, limit := seed%2 == 0, []int64{1_000_000, 1_000_000, 4000}[seed/2%3]
				s := &scattered{region: w.region(
					federate.Config{Name: "fair", Limit: 2 * limit, Window: 24 * time.Hour, Fair: &federate.Fair{Caps: map[string]int64{"acme": limit}}},
					federate.Config{Name: "plain", Limit: limit, Window: 24 * time.Hour},
					federate.Config{Name: "streams", Limit: openStreams, Algorithm: federate.Concurrency},
				)}
				s.run(seed, atRest, limit)
				settled, orphaned, repeats = settled+s.settled.Load(), orphaned+s.orphaned.Load(), repeats+s.repeats.Load()
				if atRest {
					exact++
				}
			})
		})
	}
	t.Logf("%d reservations settled, %d after their agent died; %d calls repeated; %d runs exact", settled, orphaned, repeats, exact)
	if !t.Failed() && orphaned == 0 && !strings.Contains(flag.Lookup("test.run").Value.String(), "/") {
		t.Error("no reservation outlived its agent")
	}
}

func (s *scattered) run(seed uint64, atRest bool, limit int64) {
	var writes atomic.Uint64
	// Each loss that is followed by another makes a call fail.
	loses := func() bool { n := (writes.Add(1) + seed*7) % 97; return n < 2 || n == 50 }
	for _, a := range s.agents {
		a.losesReply.Store(&loses)
	}
	var callers sync.WaitGroup
	for caller := range uint64(8) {
		callers.Go(func() {
			for random, left := rand.New(rand.NewPCG(seed, caller)), 16; left > 0; left-- {
				time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
				s.stream(random)
			}
		})
	}
	time.Sleep(time.Duration(2000+seed*137%2000) * time.Millisecond)
	returned := s.kill(atRest)
	callers.Wait()
	time.Sleep(time.Minute)

	if s.granted.Load() > limit {
		s.Errorf("debits were granted %d, above the limit of %d", s.granted.Load(), limit)
	}
	for i, ledger := range []booking.Budget{{Policy: "fair"}, {Policy: "plain", Key: "acme"}, {Policy: caps.PolicyName("fair"), Key: "acme"}} {
		out, free := s.charged(ledger.Policy, ledger.Key)
		var mayLose int64
		if stats := s.agents[0].Limiter([]string{"fair", "plain"}[i%2]).Stats(); !atRest {
			mayLose = s.atRisk.Load() + max(stats.Granted-returned[i%2]-stats.Admitted, 0)
		}
		if limit < 1_000_000 {
			// A cost above a reservation is charged to each budget that can pay, and may be short of only one.
			mayLose += 20 * s.settled.Load() / 8
		}
		// The caps' meter has no counts, so what a busy agent held there is unknown.
		if lost := out - free - s.total.Load(); lost < 0 || lost > mayLose && (atRest || i < 2) {
			s.Errorf("%v has %d out, %d of it in the balance, for a cost of %d; at most %d may be lost", ledger, out, free, s.total.Load(), mayLose)
		}
	}
	if used := s.used("plain", "acme"); atRest && limit == 1_000_000 && (used != s.total.Load() || s.used("fair", "acme") != used) {
		s.Errorf("usage is %d and %d, for a cost of %d", used, s.used("fair", "acme"), s.total.Load())
	}
	for _, a := range s.agents[1:] {
		if open, permits := a.Limiter("fair").Stats().OpenReservations, a.Limiter("streams").Stats().OpenPermits; open+permits != 0 {
			s.Errorf("an agent still counts %d reservations and %d permits", open, permits)
		}
	}
	if permit, decision, _ := s.agents[1].Limiter("streams").Acquire(s.Context(), "acme", openStreams); permit.ID == "" {
		s.Errorf("some permits were never freed: %+v", decision)
	}
}
