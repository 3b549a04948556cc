package sim

import (
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/relay"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// process is one agent: the driver that package federate is in production.
type process struct {
	world  *world
	region *region
	// rate is how fast its monotonic clock runs, and wallError how wrong its wall clock is.
	rate                  float64
	wallError             time.Duration
	pausedUntil, cutUntil time.Duration
	// firstID is the only id that the ReuseHolderID bug knows.
	firstID uint64
	// life counts boots. Everything below is lost at each.
	life       int
	bootedAt   time.Duration
	limit      int64
	link       wallet.Link
	escrowDown bool
	peers      relay.Peers
	entries    map[string]*entry
	// seats is nil without allowances.
	seats *seats
}

type entry struct {
	key    string
	holder holder.Holder
	loan   holder.Loan
	left   int64
	denied int64
	wake   clock.Mono
	queued bool
	// stopping makes an evicted entry close its ids, as it would in a process that stops.
	stopping bool
	// lastStampMs is what the StaleDating bug dates by.
	lastStampMs int64
}

func newProcess(w *world) *process {
	return &process{
		world: w, rate: 1 + pick(w, -499e-6, 0, 499e-6), firstID: w.rand.Uint64(),
		wallError: w.between(-time.Second, time.Second),
	}
}

func (p *process) now() clock.Mono { return clock.Mono(float64(p.world.now-p.bootedAt) * p.rate) }

// boot starts the process, or kills and restarts it.
func (p *process) boot() {
	p.life++
	p.bootedAt, p.pausedUntil, p.limit = p.world.now, 0, p.world.limit
	p.link, p.escrowDown, p.peers, p.entries = wallet.Link{}, false, relay.Peers{}, map[string]*entry{}
	p.probe()
	p.bootSeats()
}

// whenRunning does something now, or when a pause ends, unless the process dies first.
func (p *process) whenRunning(do func()) {
	if p.world.now < p.pausedUntil {
		p.after(p.pausedUntil-p.world.now, do)
	} else {
		do()
	}
}

func (p *process) after(delay time.Duration, do func()) { p.world.after(delay, p.whileAlive(do)) }

func (p *process) whileAlive(do func()) func() {
	life := p.life
	return func() {
		if p.life == life {
			p.whenRunning(do)
		}
	}
}

func (p *process) probe() {
	if p.link.Down || !p.link.Clock.Known() || p.now().Sub(p.link.RepliedAt) > 2*time.Second {
		p.lease(nil, func([]coordinator.Reply) {
			for _, key := range keys {
				if e := p.entries[key]; e != nil {
					p.step(e, e.holder.Tick)
				}
			}
		})
	}
	p.after(400*time.Millisecond, p.probe)
}

// step runs one operation on a holder, and carries out its plan.
func (p *process) step(e *entry, operation func(*holder.Env)) {
	env := &holder.Env{}
	env.Env.Env = wallet.Env{
		Key: e.key, Limit: p.limit, Now: p.now(), Link: &p.link, Escrow: p.region != nil && !p.escrowDown,
		Stopping: e.stopping, Random: p.world.rand.Uint64,
	}
	env.SetPolicy(&p.world.policy)
	if p.world.bug == ReuseHolderID {
		env.Random = func() uint64 { return p.firstID }
	}
	if e.loan.Amount > 0 {
		e.holder.Reclaim(env, e.loan.Amount, e.left)
	}
	e.holder.NoteDemand(env, e.denied)
	e.denied = 0
	operation(env)
	plan := e.holder.Plan(env)
	e.loan, e.left = plan.Loan, plan.Loan.Amount
	if plan.Trip && !e.queued {
		e.queued = true
		p.after(p.world.between(0, time.Millisecond), func() { p.trip(e) })
	}
	if (e.wake <= env.Now || plan.Wake < e.wake) && !plan.Finished {
		e.wake = plan.Wake
		p.after(time.Duration(float64(max(plan.Wake.Sub(env.Now), time.Millisecond))/p.rate)+time.Microsecond, func() {
			if e.wake == plan.Wake {
				p.step(e, e.holder.Tick)
			}
		})
	}
}

// trip sends each of a holder's requests by its route, and answers when all are back.
func (p *process) trip(e *entry) {
	var requests []wallet.Request
	p.step(e, func(env *holder.Env) {
		e.queued = false
		requests = e.holder.Requests(env, nil)
	})
	if p.seats != nil {
		p.seats.keeper.Mark(requests)
	}
	replies, left := make([]wallet.Reply, len(requests)), len(requests)
	for route, lease := range [...]func([]wallet.Request, func([]wallet.Reply)){wallet.Direct: e.leaseDirectly(p), wallet.ViaEscrow: p.leaseViaEscrow} {
		routed := slices.DeleteFunc(slices.Clone(requests), func(r wallet.Request) bool { return r.Route != wallet.Route(route) })
		if len(routed) == 0 {
			continue
		}
		lease(routed, func(answers []wallet.Reply) {
			for i := range requests {
				if requests[i].Route == wallet.Route(route) {
					replies[i], answers, left = answers[0], answers[1:], left-1
				}
			}
			if left == 0 {
				if p.seats != nil {
					p.seats.keeper.Discount(requests, replies)
				}
				p.step(e, func(env *holder.Env) { e.holder.Accept(env, requests, replies) })
			}
		})
	}
}

func (e *entry) leaseDirectly(p *process) func([]wallet.Request, func([]wallet.Reply)) {
	return func(requests []wallet.Request, done func([]wallet.Reply)) {
		p.lease(wallet.Plain(requests), func(replies []coordinator.Reply) {
			if replies != nil && p.world.bug == StaleDating {
				replies = e.dateByLastTrip(replies)
			}
			done(wallet.Answers(replies, len(requests)))
		})
	}
}

func (e *entry) dateByLastTrip(replies []coordinator.Reply) []coordinator.Reply {
	stale := slices.Clone(replies)
	for i := range stale {
		stale[i].NowMs = e.lastStampMs
	}
	e.lastStampMs = replies[0].NowMs
	return stale
}

// lease makes one trip to the coordinator. done gets nil if it timed out.
func (p *process) lease(requests []coordinator.Request, done func([]coordinator.Reply)) {
	p.send(coordinator.Batch{Requests: requests}, func(result coordinator.Result, _ bool) { done(result.Replies) })
}

func (p *process) send(batch coordinator.Batch, done func(result coordinator.Result, ok bool)) {
	w, sent := p.world, p.now()
	w.report.Trips++
	batch.Seen = p.link.Seen
	serve := func() (coordinator.Result, bool) {
		if w.now < p.cutUntil {
			return coordinator.Result{}, false
		}
		return w.serve(batch)
	}
	exchange(p, w.scenario.RoundTrip, serve, func(result coordinator.Result, ok bool) {
		if !ok {
			p.link = p.link.Failed(sent)
			done(coordinator.Result{}, false)
			return
		}
		switch w.bug {
		case TrustLocalClock:
			result.NowMs, sent = unixMs(w.now+p.wallError), p.now()
		case IgnoreRoundTrip:
			sent = p.now()
		}
		p.link = p.link.Replied(batch.Seen, &result, sent, p.now())
		done(result, true)
	})
}

// exchange sends a request that serve answers, perhaps more than once. done gets
// the first reply to arrive, or false after the time-out.
func exchange[Reply any](p *process, roundTrip time.Duration, serve func() (Reply, bool), done func(Reply, bool)) {
	w, life, finished := p.world, p.life, false
	finish := func(reply Reply, ok bool) func() {
		return func() {
			if p.life == life {
				p.whenRunning(func() {
					if !finished {
						finished = true
						done(reply, ok)
					}
				})
			}
		}
	}
	w.send(roundTrip, func() {
		if reply, ok := serve(); ok {
			w.send(roundTrip, finish(reply, true))
		}
	})
	var none Reply
	w.after(tripTimeout, finish(none, false))
}

func (p *process) evict(key string) {
	if e := p.entries[key]; e != nil {
		delete(p.entries, key)
		e.stopping = p.world.chance(0.5)
		p.step(e, e.holder.Leave)
	}
}

func (p *process) revise() {
	change := p.world.limit - p.limit
	p.limit += change
	if s := p.seats; s != nil {
		s.step(s.keeper.Revise)
	}
	for _, key := range keys {
		if e := p.entries[key]; e != nil {
			p.step(e, func(env *holder.Env) { e.holder.Revise(env, change) })
		}
	}
}
