package sim

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/sizing"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

const (
	faultsLast = 5 * time.Second
	// Long enough for pauses, late messages, outages and the horizon's fence to pass.
	recovery = 5500 * time.Millisecond
)

var keys = [...]string{"a", "b"}

// scenario is what a seed chooses before the run.
type scenario struct {
	Start, Window, RoundTrip, RideThrough time.Duration
	Limit, Batch, MaxCost                 int64
	Mode                                  holder.Mode
	Sizer                                 sizing.Sizer
	Allowances                            bool
	Processes, Escrows, Faults            int
	// Load is the demand on each key, in limits.
	Load               float64
	Loss, Repeat, Late float64
}

// calmAt is when the last fence has ended, counted from the start.
func (s *scenario) calmAt() time.Duration { return faultsLast + recovery + s.RideThrough + s.Window }

func (s *scenario) length() time.Duration { return s.calmAt() + 3*s.Window + 3*tripTimeout }

func (w *world) faulty() bool { return w.now < w.faultsUntil }

func (w *world) setUp() {
	s := &w.scenario
	*s = scenario{
		Start:     w.now,
		Window:    pick(w, 100*time.Millisecond, 300*time.Millisecond, 500*time.Millisecond, time.Second, 3*time.Second),
		RoundTrip: pick(w, time.Millisecond, 20*time.Millisecond, 60*time.Millisecond, 150*time.Millisecond),
		Mode:      pick(w, holder.Leased, holder.Leased, holder.Leased, holder.Leased, holder.CachedDeny, holder.Strict),
		Limit:     pick[int64](w, 1, 3, 10, 30), MaxCost: 1,
		Processes: 1 + w.rand.IntN(5), Escrows: pick(w, 0, 0, 1, 2), Faults: w.rand.IntN(8),
		Load: pick(w, 0.4, 0.7, 1.5, 3),
		Loss: pick(w, 0, 0.02, 0.2), Repeat: pick(w, 0, 0.1, 0.5), Late: pick(w, 0, 0.05, 0.3),
	}
	if s.Allowances = w.bug == NoBug && w.chance(0.4) || w.bug >= NoSetAside; s.Allowances {
		s.Mode, s.Limit = holder.Leased, pick[int64](w, 3, 6, 12, 30)
		s.Window = max(s.Window, time.Second)
	}
	if w.bug >= FreeSilentSeat {
		// These show only if a fault falls in a window that is then used up, so they get crowded runs.
		s.Window, s.Load, s.Processes, s.Faults, s.Loss = 3*time.Second, 3, 5, 7, 0
		s.Escrows = pick(w, 0, 2, 2)
	}
	if w.chance(0.3) {
		s.MaxCost = pick(w, 4, coordinator.MaxLimit/s.Limit)
		s.Limit *= s.MaxCost
	}
	if s.Mode == holder.Leased {
		s.Batch, s.Sizer = pick(w, 0, 0, 0, 4*s.MaxCost), pick(w, sizing.Auto, sizing.Auto, sizing.EOQ, sizing.Predictive)
		s.RideThrough = pick(w, 0, 0, 0, min(4*s.Window, 2*time.Second))
	}
	if s.Allowances && w.chance(0.7) {
		// A large batch recalls its key at once, which would leave the seats little to do.
		s.Batch, s.RideThrough = 1, 0
	}
	w.limit = s.Limit
	w.policy = holder.Policy{
		Budget: wallet.Budget{
			Name: "sim", Period: coordinator.Every(s.Window),
			Terms: coordinator.Terms{HorizonMs: coordinator.BaseHorizonMs + s.RideThrough.Milliseconds()},
		},
		Rules: sizing.Rules{
			RideThrough: s.RideThrough, Batch: s.Batch, Sizer: s.Sizer,
			PredictDemand: func(string) float64 { return w.hostilePrediction() },
		},
		Mode: s.Mode,
	}
	if s.Allowances {
		w.policy.Terms.SetAside = seat.SetAside(w.policy.Period, s.Limit)
	}
	w.store = store{world: w}
	w.faultsUntil, w.serve = w.now+faultsLast, w.store.lease
	for range s.Escrows {
		w.regions = append(w.regions, &region{escrow: regional.NewMemory()})
	}
	for i := range s.Processes {
		p := newProcess(w)
		if s.Escrows > 0 {
			p.region = w.regions[i%s.Escrows]
		}
		w.processes = append(w.processes, p)
		p.boot()
	}
	for range s.Faults {
		w.after(w.between(0, faultsLast), w.injectFault)
	}
	w.offer(w.processes[0])
}

func (w *world) hostilePrediction() float64 {
	zero := 0.0
	return pick(w, zero/zero, 1/zero, -1/zero, 0, 1, 1e300, float64(w.scenario.Limit))
}

// offer makes one call and schedules the next. Traffic drifts between processes,
// so that credit goes idle and is given back.
func (w *world) offer(favourite *process) {
	s := &w.scenario
	callsPerWindow := float64(len(keys)) * s.Load * float64(s.Limit/s.MaxCost)
	gap := float64(s.Window) / callsPerWindow
	if w.chance(gap / float64(time.Second)) {
		favourite = pick(w, w.processes...)
	}
	// Nothing goes wrong while the faults wear off, so few calls are needed then.
	if sinceStart := w.now - s.Start; sinceStart < faultsLast+3*time.Second || sinceStart > s.calmAt()-s.Window || w.chance(0.1) {
		p := favourite
		if w.chance(0.3) {
			p = pick(w, w.processes...)
		}
		p.call(pick(w, keys[:]...), check.Ask{Cost: 1 + w.rand.Int64N(s.MaxCost), Partial: w.chance(0.1)})
	}
	w.after(time.Duration(w.rand.ExpFloat64()*gap), func() { w.offer(favourite) })
}

func (w *world) injectFault() {
	p, length := pick(w, w.processes...), w.between(0, 2*time.Second)
	faults := []func(){
		p.boot,
		func() { p.pausedUntil = max(p.pausedUntil, w.now+length) },
		func() { p.cutUntil = max(p.cutUntil, w.now+length) },
		func() { p.whenRunning(func() { p.evict(pick(w, keys[:]...)) }) },
		func() { w.store.downUntil = max(w.store.downUntil, w.now+length) },
		w.store.wipe,
		func() { w.store.rollBackAfter(min(length, w.scenario.Start+faultsLast-w.now)) },
		func() { w.setLimit(w.scenario.Limit / 2); w.after(length, func() { w.setLimit(w.scenario.Limit) }) },
	}
	if w.scenario.Allowances && w.chance(0.5) {
		pick(w, func() { p.whenRunning(p.changeSeats) }, func() { w.strand(p, length) })()
		return
	}
	if r := p.region; r != nil {
		wipe := func() { r.escrow = regional.NewMemory() }
		faults = append(faults, wipe, wipe, func() { r.downUntil = max(r.downUntil, w.now+length) })
	}
	pick(w, faults...)()
}

// strand cuts a region off, so that its seats spend what the ledger cannot hear of. Half-way
// through, one of its processes is killed or its escrow forgets.
func (w *world) strand(p *process, length time.Duration) {
	for _, other := range w.processes {
		if other == p || p.region != nil && other.region == p.region {
			other.cutUntil = max(other.cutUntil, w.now+length)
		}
	}
	w.after(length/2, func() {
		if p.region != nil && w.chance(0.7) {
			p.region.escrow = regional.NewMemory()
		} else {
			p.boot()
		}
	})
}

// setLimit changes the policy at the coordinator. Each process hears of it later.
func (w *world) setLimit(limit int64) {
	w.limit = limit
	for _, p := range w.processes {
		w.after(w.between(0, tripTimeout), func() { p.whenRunning(p.revise) })
	}
}
