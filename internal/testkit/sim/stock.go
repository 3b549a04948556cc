package sim

import (
	"cmp"
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/ideal"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// StockBug is a [Bug] for buckets, sliding windows and concurrency limits.
type StockBug uint8

// The bugs.
const (
	NoStockBug StockBug = iota
	// PartPastLease tells a holder that its lease is longer than it is.
	PartPastLease
	// PartWithoutDebt takes a part back and forgets what was spent of it.
	PartWithoutDebt
	// RepeatAppliedTwice takes every copy of a request for a new step.
	RepeatAppliedTwice
	// ChargeForLaterCalls gives one step's charge to the next step's calls as well.
	ChargeForLaterCalls
	// ShortStockFence does not wait for the old leases to end after a loss of state.
	ShortStockFence
	// BucketRestartsFull forgets the loss once the fence has ended.
	BucketRestartsFull
	// PermitPastLease gives a permit its whole ttl, whatever the lease.
	PermitPastLease
	// ForgetLongerLeases fences only for the present lease, after a longer one was given.
	ForgetLongerLeases
	// IgnoreRecall counts recalls as read, and goes on spending. It and the bugs after it always run with seats.
	IgnoreRecall
	// IgnoreKeyPause goes on using the seat on a key whose reply said not to.
	IgnoreKeyPause
	// IgnoreSeatPause uses a seat whose reply paused every key.
	IgnoreSeatPause
	// SettleEarly answers a recall before the ledger has the key's debt.
	SettleEarly
	// OutliveEscrowEpoch keeps a shared seat after its escrow has forgotten what was drawn.
	OutliveEscrowEpoch
)

const (
	stockFaultsLast = 10 * time.Second
	// A copy of a request can arrive this late, which is after its lease has ended.
	latestCopy         = 8 * time.Second
	longestRideThrough = 3 * time.Second
	longestTTL         = 4 * time.Second
)

// stockScenario is what a seed chooses besides the network's part of [scenario].
type stockScenario struct {
	stock.Rule
	Mode  holder.Mode
	Seats bool
	// Unit is the cost of most calls, and the stock is a small multiple of it.
	Unit int64
	// SeatIdles is how long after its last call a process gives its seat up.
	SeatIdles time.Duration
	// Refunds is the share of admissions that are refunded or undone.
	Refunds float64
}

// stockWorld is one run of a policy that has no fixed window.
type stockWorld struct {
	*world
	planted StockBug
	chosen  stockScenario
	// terms are the coordinator's. Each agent hears of a change later.
	terms   stockTerms
	ledger  stockStore
	agents  []*agent
	escrows []*stockEscrow
	keys    []string
	made    []*stockCall
}

// stockTerms is a revision of the policy, and the limit that it gives every key.
type stockTerms struct {
	policy *part.Policy
	limit  int64
}

// RunStock plays the seed's scenario.
func RunStock(seed uint64, bug StockBug) Report {
	w := &stockWorld{world: newWorld(seed), planted: bug}
	w.choose()
	w.setUp()
	// What the faults cost is back after the last late copy, a fence, and the seats' pause.
	longest := w.chosen.Rule
	longest.RideThrough, longest.TTL = longestRideThrough, longestTTL
	rest := 2*longest.Refill() + time.Duration(longest.LeaseMs())*time.Millisecond
	w.runUntil(w.faultsUntil + latestCopy + 2*rest + 2*longestTTL)
	w.wantWholeStocks()
	w.runUntil(w.now + rest + w.chosen.SeatIdles)
	w.wantRest()

	s := &w.scenario
	w.report.Scenario = fmt.Sprintf("%+v, %d processes, %d escrows, round trip %v", w.chosen, s.Processes, s.Escrows, s.RoundTrip)
	w.report.Digest = w.digest.Sum64()
	w.judge()
	return w.report
}

func (w *stockWorld) choose() {
	b, c := w.world, &w.chosen
	w.scenario = scenario{
		Start: w.now, RoundTrip: pick(b, time.Millisecond, 20*time.Millisecond, 60*time.Millisecond, 150*time.Millisecond),
		Processes: 1 + w.rand.IntN(4), Escrows: pick(b, 0, 0, 1, 2), Faults: w.rand.IntN(12), Load: pick(b, 0.4, 0.9, 2, 5),
		Loss: pick(b, 0, 0.02, 0.2), Repeat: pick(b, 0, 0.1, 0.5), Late: pick(b, 0, 0.05, 0.3),
	}
	*c = stockScenario{
		Mode:  pick(b, holder.Leased, holder.Leased, holder.Leased, holder.Leased, holder.Leased, holder.CachedDeny, holder.Strict),
		Seats: w.chance(0.7), Unit: 1, SeatIdles: pick(b, time.Second, 12*time.Second), Refunds: pick(b, 0, 0, 0.1, 0.4),
	}
	c.Algorithm = pick(b, coordinator.TokenBucket, coordinator.TokenBucket, coordinator.SlidingWindow, coordinator.SlidingWindow, coordinator.Concurrency)
	c.Window = pick(b, 300*time.Millisecond, time.Second, time.Second, 3*time.Second, 8*time.Second)
	c.Limit, c.RideThrough = pick[int64](b, 1, 4, 6, 12, 24), pick(b, 0, 0, 0, longestRideThrough)
	// Sound runs try the narrowed scenarios too, so that an overshoot there is the bug's doing.
	w.narrowFor(cmp.Or(w.planted, pick(b, NoStockBug, StockBug(w.rand.IntN(int(OutliveEscrowEpoch)+1)))))
	if c.Burst = c.Limit; c.Algorithm == coordinator.TokenBucket && w.chance(0.3) {
		c.Burst = pick(b, max(c.Limit/2, 1), 2*c.Limit)
	}
	if w.chance(0.2) {
		c.Unit = pick(b, 1000, coordinator.MaxLimit/max(c.Limit, c.Burst))
		c.Limit, c.Burst = c.Limit*c.Unit, c.Burst*c.Unit
	}
	if c.Algorithm == coordinator.Concurrency {
		c.Window, c.TTL = 0, pick(b, time.Second, longestTTL)
	}
	c.Seats = c.Seats && c.Mode == holder.Leased && c.SetAside() > 0
}

// narrowFor leaves out the scenarios in which the bug could not show.
func (w *stockWorld) narrowFor(bug StockBug) {
	s, c := &w.scenario, &w.chosen
	if bug == NoStockBug {
		return
	}
	s.Processes, s.Faults, c.Mode = max(s.Processes, 3), 11, holder.Leased
	switch {
	case bug == PermitPastLease || bug == ForgetLongerLeases:
		c.Algorithm = coordinator.Concurrency
	case bug == BucketRestartsFull:
		c.Algorithm, c.Window = coordinator.TokenBucket, 8*time.Second
	case bug >= IgnoreRecall:
		s.Faults, c.Algorithm = 2, pick(w.world, coordinator.TokenBucket, coordinator.SlidingWindow)
		c.Seats, c.SeatIdles, c.Limit, c.Window, c.RideThrough, s.Escrows = true, 12*time.Second, 12, max(c.Window, time.Second), 0, 0
	}
	if bug == IgnoreSeatPause {
		// Every key is paused after a loss, which must leave time for the fence to end.
		s.Faults = 0
		w.after(w.between(0, time.Second), func() { w.ledger.loseAfter(0) })
	}
	if bug == OutliveEscrowEpoch {
		s.Escrows = 2
	}
}

func (w *stockWorld) setUp() {
	w.ledger.world = w
	w.faultsUntil, w.serve = w.now+stockFaultsLast, w.ledger.lease
	w.revise(w.chosen.Rule, w.chosen.Limit)
	for range w.scenario.Escrows {
		w.escrows = append(w.escrows, newStockEscrow(w))
	}
	for i := range w.scenario.Processes {
		a := &agent{process: newProcess(w.world), stocks: w}
		if len(w.escrows) > 0 {
			a.escrow = w.escrows[i%len(w.escrows)]
		}
		w.agents = append(w.agents, a)
		a.boot()
	}
	for range w.scenario.Faults {
		w.after(w.between(0, stockFaultsLast), w.injectFault)
	}
	w.after(w.between(0, stockFaultsLast/2), func() { w.wave(w.newKey(), w.faultsUntil+4*time.Second) })
	// A busy key is soon recalled for the rest of the run, so seats need new keys.
	for range 4 {
		w.after(w.between(time.Second, stockFaultsLast+4*time.Second), w.race)
	}
}

// revise changes the policy at the coordinator.
func (w *stockWorld) revise(rule stock.Rule, limit int64) {
	p := &part.Policy{Rule: rule, Mode: w.chosen.Mode}
	p.Seats.Name, p.Seats.Limits, p.Seats.Largest = "sim", rule.Digest(uint64(limit)), rule.Burst
	p.Seats.Terms = coordinator.Terms{Limit: rule.Burst, HorizonMs: rule.LeaseMs()}
	if w.chosen.Seats {
		p.Seats.Period, p.Seats.Terms.SetAside = coordinator.Every(rule.Refill()), rule.SetAside()
	}
	w.terms, w.ledger.longestLeaseMs = stockTerms{p, limit}, max(w.ledger.longestLeaseMs, rule.LeaseMs())
	for _, a := range w.agents {
		a.after(w.between(0, 2*time.Second), a.revise)
	}
}

func (w *stockWorld) newKey() string {
	w.keys = append(w.keys, fmt.Sprint("key ", len(w.keys)))
	return w.keys[len(w.keys)-1]
}

// race has one process spend a new key slowly, as its seat allows, until another rushes for the
// whole stock. The first often loses touch meanwhile, and may then be killed or lose its escrow.
func (w *stockWorld) race() {
	b, c, key := w.world, &w.chosen, w.newKey()
	slow, rival, lasts := pick(b, w.agents...), pick(b, w.agents...), w.between(0, min(2*(c.Refill()+c.TTL), 4*time.Second))
	for range 2 + w.rand.IntN(10) {
		w.after(w.between(0, lasts), func() { slow.call(key, check.Ask{Cost: c.Unit}) })
	}
	for range 3 {
		w.after(w.between(lasts/2, lasts+time.Second), func() {
			rival.call(key, check.Ask{Cost: c.Burst, Partial: c.Algorithm != coordinator.Concurrency})
		})
	}
	if !w.faulty() {
		return
	}
	mishaps := []func(){
		func() {}, slow.boot,
		func() { slow.cutUntil = max(slow.cutUntil, w.now+lasts) },
		func() { slow.deafUntil = max(slow.deafUntil, w.now+lasts) },
	}
	if slow.escrow != nil {
		mishaps = append(mishaps, slow.escrow.forget, slow.escrow.forget)
	}
	for range 2 {
		w.after(w.between(0, lasts/2), pick(b, mishaps...))
	}
}

// wave makes calls on a key for a while, at one rate, and is followed by a silence and another wave.
func (w *stockWorld) wave(key string, until time.Duration) {
	b, c := w.world, &w.chosen
	const fastest = 60
	perSecond := min(w.scenario.Load*pick(b, 0.3, 1, 1, 4)*float64(c.Limit/c.Unit)/(c.Window+c.TTL).Seconds(), fastest)
	favourite, strays, lasts := pick(b, w.agents...), pick(b, 0, 0.3, 1), w.between(0, 3*time.Second)
	offer := func() {
		a := favourite
		if w.chance(strays) {
			a = pick(b, w.agents...)
		}
		ask := check.Ask{Cost: c.Unit, Partial: c.Algorithm != coordinator.Concurrency && w.chance(0.1)}
		if w.chance(0.15) {
			ask.Cost = w.rand.Int64N(min(4*c.Unit, c.Burst) + 1)
		}
		a.call(key, ask)
	}
	for at := time.Duration(0); at < lasts; at += time.Duration(w.rand.ExpFloat64() / perSecond * float64(time.Second)) {
		w.after(at, offer)
	}
	if w.chance(0.3) {
		// Only a rush for the whole stock shows that there is one credit too many.
		at, spread := w.between(0, lasts), pick(b, time.Millisecond, 300*time.Millisecond)
		for range c.Burst/c.Unit + 2 {
			w.after(at+w.between(0, spread), offer)
		}
	}
	if next := lasts + pick(b, 0, w.between(0, 2*time.Second)); w.now+next < until {
		w.after(next, func() { w.wave(key, until) })
	}
}

func (w *stockWorld) injectFault() {
	b := w.world
	a, length := pick(b, w.agents...), w.between(0, pick(b, time.Second, 6*time.Second))
	cut := func() { a.cutUntil = max(a.cutUntil, w.now+length) }
	faults := []func(){
		a.boot, cut, cut,
		func() { a.pausedUntil = max(a.pausedUntil, w.now+length) },
		func() { a.deafUntil = max(a.deafUntil, w.now+length) },
		func() { a.whenRunning(func() { a.evict(length) }) },
		func() { w.ledger.downUntil = max(w.ledger.downUntil, w.now+length/2) },
		func() { w.ledger.loseAfter(min(length, w.faultsUntil-w.now)) },
		w.changeLease,
		func() { w.lowerLimit(length) },
	}
	if e := a.escrow; e != nil {
		faults = append(faults, e.forget, e.forget, func() { e.downUntil = max(e.downUntil, w.now+length) })
	}
	pick(b, faults...)()
}

func (w *stockWorld) changeLease() {
	rule := w.terms.policy.Rule
	if rule.RideThrough = pick(w.world, 0, 0, longestRideThrough); rule.Algorithm == coordinator.Concurrency {
		rule.TTL = pick(w.world, time.Second, longestTTL)
	}
	w.revise(rule, w.terms.limit)
}

// lowerLimit halves the limit for a while, if that leaves the time of a refill as it is.
func (w *stockWorld) lowerLimit(length time.Duration) {
	if c := &w.chosen; c.Limit%2 == 0 && c.Burst%2 == 0 {
		w.revise(w.terms.policy.Rule, c.Limit/2)
		w.after(length, func() { w.revise(w.terms.policy.Rule, c.Limit) })
	}
}

// wantWholeStocks checks that the faults have cost no credit for good.
func (w *stockWorld) wantWholeStocks() {
	var calls []*stockCall
	for _, key := range w.keys {
		calls = append(calls, w.agents[0].call(key, check.Ask{Cost: w.chosen.Burst}))
	}
	w.runUntil(w.now + 3*longestTTL)
	for _, c := range calls {
		if c.seen.Cost == 0 {
			w.report.Stuck = fmt.Sprintf("long after the faults, the whole stock of %q got %+v", c.entry.key, c.Verdict)
		}
	}
}

func (w *stockWorld) wantRest() {
	for i, a := range w.agents {
		for _, e := range a.held {
			if a.step(e, func(*part.Env) {}); !e.holder.Empty() {
				w.report.Stuck = fmt.Sprintf("process %d never let go of %q", i, e.key)
			}
		}
		if a.sitter.Seated() {
			w.report.Stuck = fmt.Sprintf("process %d never gave up its seat", i)
		}
	}
}

func (w *stockWorld) judge() {
	c, admitted := &w.chosen, map[string][]ideal.Call{}
	for _, call := range w.made {
		if w.report.Offered++; call.seen.Cost > 0 {
			w.report.Admitted++
			admitted[call.entry.key] = append(admitted[call.entry.key], call.seen)
		}
	}
	for _, key := range w.keys {
		verdict := ideal.Rule{Algorithm: c.Algorithm, Limit: c.Limit, Burst: c.Burst, Window: c.Window}.Judge(admitted[key])
		if verdict.Overshoot() > w.report.Overshoot {
			w.report.Overshoot, w.report.Worst = verdict.Overshoot(), fmt.Sprintf("%q: %v", key, verdict)
		}
	}
}

// instant is the present, for the judge. A run starts at midnight.
func (w *stockWorld) instant() time.Time { return time.Time{}.Add(w.now - w.scenario.Start) }
