package fairsim

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/internal/store/board"
)

// Members start this long before the first window, to read the clock.
const warmUpMs = 300

// Config describes a run. Times are in windows from the start of the first, so
// 2.5 is the middle of the third.
type Config struct {
	Seed     uint64
	Workload Workload
	Traffic  Traffic
	// The zero values are Limit, 4 s, 50 ms and 8.
	Limit             int64
	Window, RoundTrip time.Duration
	Windows           int

	ReserveWindow bool
	RideThrough   time.Duration
	Batch         int64
	MaxTenants    int
	// Tills is how many each member has. Calls go to them in turn.
	Tills int
	// NoBoard leaves the members with the ledger alone.
	NoBoard bool

	// StopTenant makes no call from StopAt, and KillRegion vanishes at KillAt.
	StopTenant, KillRegion string
	StopAt, KillAt         float64
	// The coordinator answers nobody from OutageFrom to OutageTo.
	OutageFrom, OutageTo float64
	// NewWeights replace the workload's at ReweighAt.
	NewWeights map[string]int64
	ReweighAt  float64
	Faults     Faults

	// calls are those of a trace that are still to be made.
	calls []calllog.Call
}

// sim is one run. It moves in steps of a millisecond.
type sim struct {
	Config
	random            *rand.Rand
	startMs, windowMs int64
	nowMs             int64
	events            map[int64][]func()

	meta        ledger.Meta
	books       ledger.Books
	board       *board.Board
	incarnation string

	tenants []string
	weights map[string]int64
	regions []*region
	flows   []flow
	result  Result
}

type flow struct {
	Flow
	tenant int
	region *region
	// due holds the calls in each millisecond of the window.
	due []int32
}

// Run simulates a deployment.
func Run(c Config) Result {
	c.Limit, c.Windows = cmp.Or(c.Limit, Limit), cmp.Or(c.Windows, 8)
	c.Window, c.RoundTrip = cmp.Or(c.Window, 4*time.Second), cmp.Or(c.RoundTrip, 50*time.Millisecond)
	s := &sim{
		Config: c, random: rand.New(rand.NewPCG(c.Seed, 2)), windowMs: c.Window.Milliseconds(),
		events: map[int64][]func(){}, board: &board.Board{}, tenants: c.Workload.Tenants(), weights: c.Workload.Weights,
	}
	s.startMs = s.windowMs * (1_800_000_000_000 / s.windowMs)
	s.nowMs = s.startMs - warmUpMs - 2*c.RoundTrip.Milliseconds()
	s.result = newResult(&s.Config, s.tenants)
	names := c.Workload.Regions()
	for _, name := range names {
		r := &region{sim: s, name: name}
		r.start()
		s.regions = append(s.regions, r)
	}
	for _, f := range c.Workload.Flows {
		if c.calls != nil {
			break
		}
		s.flows = append(s.flows, flow{f, slices.Index(s.tenants, f.Tenant), s.regions[slices.Index(names, f.Region)], make([]int32, s.windowMs)})
	}
	s.script()

	// Traffic runs a little into one more window, so that the last one's calls finish.
	for endMs := s.msAt(float64(c.Windows)) + 4*c.RoundTrip.Milliseconds(); s.nowMs < endMs; s.nowMs++ {
		s.injectFaults()
		for i := 0; i < len(s.events[s.nowMs]); i++ {
			s.events[s.nowMs][i]()
		}
		delete(s.events, s.nowMs)
		if s.nowMs >= s.startMs && c.calls != nil {
			s.replay()
		} else if s.nowMs >= s.startMs {
			s.offer()
		}
		for _, r := range s.regions {
			r.step()
		}
	}
	s.result.finish()
	return s.result
}

func (s *sim) msAt(windows float64) int64 { return s.startMs + int64(windows*float64(s.windowMs)) }

func (s *sim) at(instantMs int64, event func()) {
	instantMs = max(instantMs, s.nowMs+1)
	s.events[instantMs] = append(s.events[instantMs], event)
}

func (s *sim) script() {
	for _, r := range s.regions {
		if r.name == s.KillRegion {
			s.at(s.msAt(s.KillAt), func() { r.process = nil })
		}
	}
	if s.NewWeights != nil {
		s.at(s.msAt(s.ReweighAt), func() { s.reweigh(s.NewWeights) })
	}
}

// reweigh reloads the policy. Members hear of it at different times.
func (s *sim) reweigh(weights map[string]int64) {
	s.weights = weights
	for _, r := range s.regions {
		s.at(s.nowMs+s.random.Int64N(s.RoundTrip.Milliseconds()+1), func() {
			if p := r.process; p != nil {
				p.member.Revise(p.env(), r.policy())
			}
		})
	}
}

// offer makes this millisecond's calls, a flow at a time in turn.
func (s *sim) offer() {
	offset := (s.nowMs - s.startMs) % s.windowMs
	if offset == 0 {
		s.drawWindow()
	}
	for first, more := s.random.IntN(len(s.flows)), true; more; {
		more = false
		for i := range s.flows {
			f := &s.flows[(first+i)%len(s.flows)]
			if f.due[offset] == 0 {
				continue
			}
			f.due[offset]--
			more = more || f.due[offset] > 0
			if f.region.process == nil || f.Tenant == s.StopTenant && s.nowMs >= s.msAt(s.StopAt) {
				continue
			}
			cost := int64(1)
			if s.Traffic == HeavyTailed {
				cost = paretoCost(s.random, s.Limit/20)
			}
			f.region.process.check(f.tenant, cost)
		}
	}
}

func (s *sim) drawWindow() {
	meanCost := 1.0
	if s.Traffic == HeavyTailed {
		meanCost = paretoMean(s.Limit / 20)
	}
	for i := range s.flows {
		f := &s.flows[i]
		calls := f.Calls
		if s.Traffic != Repeating {
			calls = poisson(s.random, float64(calls)/meanCost)
		}
		from, length := f.From*float64(s.windowMs), (f.To-f.From)*float64(s.windowMs)
		for range calls {
			f.due[min(int64(from+length*s.random.Float64()), s.windowMs-1)]++
		}
	}
}

// region runs one member at a time.
type region struct {
	*sim
	name    string
	process *process
	// Faults cut the region off until cutUntilMs, and stop it until pausedUntilMs.
	cutUntilMs, pausedUntilMs int64
}

func (r *region) policy() fair.Policy {
	weights := r.weights
	terms := coordinator.Terms{Limit: r.Limit, HorizonMs: coordinator.BaseHorizonMs + r.RideThrough.Milliseconds()}
	return fair.Policy{
		Budget: wallet.Budget{Name: "sim", Period: coordinator.Every(r.Window), Terms: terms}, Region: r.name,
		Weight: func(tenant string) int64 { return weights[tenant] }, DefaultWeight: 1, MaxTenants: cmp.Or(r.MaxTenants, 10_000),
		Separator: r.Workload.Separator, Cap: r.Workload.capOf,
		ReserveWindow: r.ReserveWindow, RideThrough: r.RideThrough, Batch: r.Batch,
	}
}

func (r *region) start() {
	r.process = &process{region: r, member: fair.NewMember(r.policy(), r.random.Uint64), bornMs: r.nowMs, nsPerMs: int64(time.Millisecond)}
	for range r.Tills {
		till := &fair.Till{}
		r.process.member.OpenTill(till, &sync.Mutex{})
		r.process.tills = append(r.process.tills, till)
	}
	if r.Faults.Drift {
		r.process.nsPerMs += r.random.Int64N(901) - 450
	}
}

func (r *region) step() {
	if r.process != nil && r.nowMs >= r.pausedUntilMs {
		r.process.step()
	}
}

// process is a member and its driver.
type process struct {
	*region
	member          *fair.Member
	tills           []*fair.Till
	checks          int
	link            wallet.Link
	bornMs, nsPerMs int64
	probing         bool
	probeAtMs       int64
}

func (p *process) env() fair.Env {
	return fair.Env{Now: clock.Mono((p.nowMs - p.bornMs + 1) * p.nsPerMs), Link: &p.link}
}

// waiter records a queued call's verdict.
type waiter struct {
	process *process
	call    *fair.Call
	offer   offer
}

func (w *waiter) Wake() { w.process.record(w.offer, &w.call.Verdict) }

func (p *process) check(tenant int, cost int64) {
	if p.nowMs < p.pausedUntilMs {
		return
	}
	o := offer{tenant: tenant, cost: cost, beganMs: p.nowMs}
	var verdict check.Verdict
	var admitted bool
	if verdict.ResetAtMs, admitted = p.admit(p.tenants[tenant], cost); admitted {
		verdict.Receipt.Taken = cost
		p.record(o, &verdict)
		return
	}
	call := p.member.Try(p.env(), p.tenants[tenant], check.Ask{Cost: cost}, &verdict)
	if call == nil {
		p.record(o, &verdict)
		return
	}
	p.result.Waited++
	call.Waker = &waiter{p, call, o}
}

func (p *process) admit(name string, cost int64) (resetAtMs int64, admitted bool) {
	if len(p.tills) == 0 {
		_, _, resetAtMs, admitted = p.member.Admit(p.env(), name, cost)
		return resetAtMs, admitted
	}
	p.checks++
	till := p.tills[p.checks%len(p.tills)]
	if _, _, resetAtMs, admitted = till.Admit(p.env(), name, cost, 0); admitted {
		p.result.FromTills++
	} else {
		_, _, resetAtMs, admitted = p.member.AdmitAt(p.env(), till, name, cost, 0)
	}
	return resetAtMs, admitted
}

func (p *process) step() {
	env := p.env()
	if env.Now >= p.member.TickAt(env) {
		p.member.Tick(env)
	}
	if env.Now >= p.member.ExchangeAt() {
		p.exchange(p.member.Exchange(env))
	}
	if requests := p.member.Requests(env, nil); len(requests) > 0 {
		p.lease(requests)
	} else if !p.probing && p.nowMs >= p.probeAtMs {
		p.probing = true
		p.lease(nil)
	}
}

func (p *process) lease(requests []wallet.Request) {
	const idleProbeMs, downProbeMs = 2000, 100
	sent := p.env().Now
	batch := coordinator.Batch{Region: p.name, Seen: p.link.Seen, Requests: wallet.Plain(requests)}
	p.result.Trips++
	send(p, func() coordinator.Result {
		reading := ledger.Reading{NowMs: p.nowMs, Incarnation: p.incarnation, Fresh: coordinator.NewEpoch(0, p.random.Uint64())}
		result, _ := ledger.Lease(&p.meta, &p.books, &batch, reading) // With no estimate, no reading is refused.
		if err := batch.Validate(); err != nil {
			p.result.Invalid = err
		}
		p.books.Expire(p.meta.ClockMs)
		return result
	}, func(result *coordinator.Result) {
		p.probing = p.probing && requests != nil
		if result == nil {
			p.link, p.probeAtMs = p.link.Failed(sent), p.nowMs+downProbeMs
		} else {
			p.link, p.probeAtMs = p.link.Replied(batch.Seen, result, sent, p.env().Now), p.nowMs+idleProbeMs
		}
		switch {
		case requests == nil:
			p.member.Tick(p.env())
		case result == nil:
			p.member.Accept(p.env(), requests, wallet.Lost(len(requests)))
		default:
			for i, reply := range result.Replies {
				p.result.LargestLease = max(p.result.LargestLease, reply.Granted-requests[i].Have)
			}
			p.member.Accept(p.env(), requests, wallet.Answers(result.Replies, len(requests)))
		}
	})
}

func (p *process) exchange(exchange coordinator.Exchange) {
	if p.NoBoard {
		p.member.Absorb(p.env(), nil)
		return
	}
	exchange.Topic = "sim"
	if err := exchange.Validate(); err != nil {
		p.result.Invalid = err
	}
	p.lie(&exchange)
	send(p, func() coordinator.Notices {
		notices := p.board.Exchange(&exchange, p.nowMs)
		slices.SortFunc(notices.Notes, func(a, b coordinator.Note) int { return cmp.Compare(a.Name, b.Name) })
		return notices
	}, func(notices *coordinator.Notices) { p.member.Absorb(p.env(), fair.ParseNews(notices)) })
}
