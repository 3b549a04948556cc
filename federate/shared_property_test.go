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

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/booking"
)

var sharedSeeds = flag.Int("shared-seeds", 12, "how many seeds the property of shared reservations runs")

const (
	openStreams = 6
	// The streams cost about 15,000 in all.
	ampleLimit, scarceLimit = 1_000_000, 4000
)

// slowRefill is the window of a bucket that regains less than one credit in a run.
const slowRefill = 3650 * 24 * time.Hour

// alsoKinds are the budgets that each reservation has beside a fair one.
var alsoKinds = []string{"plain", "strict", "cached-deny", "ride-through", "sliding", "bucket"}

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
	// short adds up the shortfalls. Each is one budget's, and the others may have paid it.
	short atomic.Int64
	// victims are the ids of the settled reservations that agent 0 issued.
	victims sync.Map
	// bucketLeased is what the agents had leased of the bucket when agent 0 died. Its part then counts as spent.
	bucketLeased atomic.Int64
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
	estimate := federate.Estimate{Key: "acme", Cost: cost, With: []federate.Check{{Limiter: issuer.Limiter("streams"), Key: "acme", Cost: 1}}}
	for _, name := range alsoKinds {
		estimate.Also = append(estimate.Also, federate.Budget{Limiter: issuer.Limiter(name), Key: "acme"})
	}
	held := valueOf(issuer.Limiter("fair").Reserve(s.Context(), estimate))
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
	s.short.Add(b.Shortfall)
	if issuer.dead.Load() {
		s.orphaned.Add(1)
	}
	if issuer == s.agents[0] {
		s.victims.Store(held.ID, true)
	}
}

// collected is what agent 0 took back of its settled reservations under a policy, and so may have died with.
func (s *scattered) collected(policy string) (sum int64) {
	for id := range s.victims.Range {
		b := s.booking(id.(string))
		if b.CollectedBy == booking.Issuer && slices.ContainsFunc(b.Credits, func(c booking.Credit) bool { return c.Policy == policy && c.IssuerFirst }) {
			sum += b.Unused()
		}
	}
	return sum
}

// kill ends agent 0: at rest, when it holds only reservations, or just after its next write to one.
func (s *scattered) kill(atRest bool, limit int64) (returnedBefore map[string]int64) {
	victim := s.agents[0]
	if atRest {
		s.pause.untilNs.Store(time.Now().Add(8 * time.Second).UnixNano())
		time.Sleep(7900 * time.Millisecond)
		victim.dead.Store(true)
		s.atRisk.Store(0)
		return nil
	}
	returnedBefore = map[string]int64{"fair": victim.Limiter("fair").Stats().Returned}
	for _, name := range alsoKinds {
		returnedBefore[name] = victim.Limiter(name).Stats().Returned
	}
	time.Sleep(100 * time.Millisecond)
	dies := func() bool {
		if !victim.dead.Swap(true) {
			// A step that it has just sent arrives first.
			time.AfterFunc(10*time.Millisecond, func() {
				_, leased := s.owed("bucket", "acme", coordinator.TokenBucket, limit, slowRefill)
				s.bucketLeased.Store(leased)
			})
		}
		return true
	}
	victim.losesReply.Store(&dies)
	return returnedBefore
}

func scatteredPolicies(seed uint64, limit int64) []federate.Config {
	fair := &federate.Fair{Caps: map[string]int64{"acme": limit}}
	if seed/2%2 == 1 {
		fair.Reserve = federate.ReserveWindow
	}
	policies := []federate.Config{
		{Name: "fair", Limit: 2 * limit, Window: 24 * time.Hour, Fair: fair},
		{Name: "streams", Limit: openStreams, Algorithm: federate.Concurrency},
	}
	for _, name := range alsoKinds {
		config := everyKind()[name]
		if config.Name, config.Limit = name, limit; name == "plain" {
			config.Allowance = sharedTokens.Allowance
		}
		if name == "bucket" {
			config.Window = slowRefill
		}
		policies = append(policies, config)
	}
	return policies
}

func TestStreamsScatteredOverAgentsThatLoseRepliesAndDie(t *testing.T) {
	var settled, orphaned, repeats, exact int64
	for seed := range uint64(*sharedSeeds) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			inWorld(t, time.Duration(seed%3*4)*time.Millisecond, func(w world) {
				atRest, limit := seed%2 == 0, []int64{ampleLimit, ampleLimit, scarceLimit}[seed/2%3]
				s := &scattered{region: w.region(scatteredPolicies(seed, limit)...)}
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
	returned := s.kill(atRest, limit)
	callers.Wait()
	time.Sleep(time.Minute)

	if s.granted.Load() > limit {
		s.Errorf("debits were granted %d, above the limit of %d", s.granted.Load(), limit)
	}
	if short := s.short.Load(); short > 0 && limit == ampleLimit {
		s.Errorf("settlements fell %d short of an ample budget", short)
	}
	ledgers := []booking.Budget{{Policy: "fair"}, {Policy: caps.PolicyName("fair"), Key: "acme"}}
	for _, name := range alsoKinds {
		ledgers = append(ledgers, booking.Budget{Policy: name, Key: "acme"})
	}
	for _, ledger := range ledgers {
		out, free := s.charged(ledger.Policy, ledger.Key)
		var mayLose, leased int64
		switch ledger.Policy {
		case "sliding":
			out, leased = s.owed(ledger.Policy, ledger.Key, coordinator.SlidingWindow, limit, sharedTokens.Window)
		case "bucket":
			out, _ = s.owed(ledger.Policy, ledger.Key, coordinator.TokenBucket, limit, slowRefill)
			leased = s.bucketLeased.Load()
		}
		switch victim := s.agents[0].Limiter(ledger.Policy); {
		case atRest:
		case victim == nil:
			mayLose = limit // The caps' meter has no counts, so what a busy agent held there is unknown.
		case ledger.Policy == "sliding" || ledger.Policy == "bucket":
			mayLose = s.atRisk.Load() + s.collected(ledger.Policy) + leased
		default:
			stats := victim.Stats()
			mayLose = s.atRisk.Load() + s.collected(ledger.Policy) + max(stats.Granted-returned[ledger.Policy]-stats.Admitted, 0)
		}
		mayLose += s.short.Load()
		if lost := out - free - s.total.Load(); lost < 0 || lost > mayLose {
			s.Errorf("%v has %d out, %d of it in the balance, for a cost of %d; at most %d may be lost", ledger, out, free, s.total.Load(), mayLose)
		}
	}
	for _, name := range []string{"fair", "plain", "strict", "cached-deny", "ride-through"} {
		if used := s.used(name, "acme"); atRest && (used < s.total.Load() || used > s.total.Load()+s.short.Load()) {
			s.Errorf("%s has a usage of %d, for a cost of %d", name, used, s.total.Load())
		}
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
