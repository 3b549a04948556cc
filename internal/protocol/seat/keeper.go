package seat

import (
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const (
	// A seat is taken this long before its window, or four round trips, but within the horizon.
	leastAhead, mostAhead = 500 * time.Millisecond, 1500 * time.Millisecond
	// A policy gives up its seats after this many windows with no call, or an hour.
	idleWindows = 64
	// A window under this many round trips could end while a call waits for a recall.
	leastRoundTrips = 5
)

// Keeper holds one policy's seats in one process. The zero value is ready.
type Keeper struct {
	// seats are in order of window. A window may have stopped seats beside an open one.
	seats []*seat
	// peers is how many seats the present window was last heard to have.
	peers    int64
	lastCall clock.Mono
	called   bool
	leaving  bool
	asking   bool

	reports reports
	draws   draws
	waiting check.Queue[*Call]
}

// Plan is what the driver should do for a keeper.
type Plan struct {
	// Ask, Report and Draw each call for that trip. Urgent says that calls may soon depend on the reports.
	Ask, Report, Urgent, Draw bool
	// Watch says that there is a seat that Watched has yet to list.
	Watch bool
	// Dormant says that the keeper needs no ticks until its next call or refund.
	Dormant bool
}

// Plan says what to do next.
func (k *Keeper) Plan(env *Env) Plan {
	plan := k.Trips(env)
	for _, s := range k.seats {
		plan.Ask = plan.Ask || k.mayAsk(env) && s.due(env)
		plan.Watch = plan.Watch || s.seated && !s.stopped && !s.watched
	}
	plan.Dormant = len(k.seats) == 0 && !k.wanted(env) && !k.asking && k.reports.idle() &&
		k.draws.inFlight() == 0 && !plan.Draw
	return plan
}

// Trips is the part of Plan that a call can change, and is quicker.
func (k *Keeper) Trips(env *Env) Plan {
	urgent := len(k.reports.urgent) > 0 && !env.Link.Down
	return Plan{Urgent: urgent, Report: urgent || len(k.reports.later) > 0 && !env.Link.Down, Draw: len(k.draws.due) > 0 && env.Counter.Answers}
}

// NoteCall keeps the seats of a policy whose calls are all served from leases.
func (k *Keeper) NoteCall(env *Env) { k.lastCall, k.called = env.Now, true }

// IdleAfter is how long a policy keeps its seats with no call, given its window or its time to refill.
func IdleAfter(window time.Duration) time.Duration {
	return min(window, time.Hour/idleWindows) * idleWindows
}

// wanted reports whether the policy should have seats. An outage does not count as
// idleness, since seats given up in one could not be taken again.
func (k *Keeper) wanted(env *Env) bool {
	return k.called && !k.leaving && env.Policy.Terms.SetAside > 0 && (env.Link.Down || env.Now.Sub(k.lastCall) < IdleAfter(env.Policy.Period.Length()))
}

// Tick does what the passing of time, or a change of policy, calls for.
func (k *Keeper) Tick(env *Env) {
	if !env.Link.Clock.Known() {
		return
	}
	span, wanted := env.span(), k.wanted(env)
	// Windows this far ahead are left over from before a clock was set back.
	farMs := span.LatestMs + env.Policy.Terms.HorizonMs + coordinator.MaxClockJumpMs
	for _, s := range k.seats {
		recounted := s.counterEpochs != nil && env.Counter.Epochs != nil && !slices.Equal(s.counterEpochs, env.Counter.Epochs)
		if !wanted || recounted || s.share > largestShare(env.Policy) || s.window.StartMs > farMs {
			k.stop(s)
		}
		k.age(env, s)
	}
	k.seats = slices.DeleteFunc(k.seats, func(s *seat) bool {
		gone := s.closed || s.window.EndMs <= span.EarliestMs
		if gone {
			env.Room.Release(len(s.tabs))
			s.stopped, s.tabs, s.recalled, s.byAge, s.owing, s.answers = true, nil, nil, nil, nil, nil
		}
		return gone
	})
	k.retry(env)
	k.serve(env)
	if wanted {
		k.open(env, span)
	}
}

// open adds a seat, still to be asked for, in each window that will soon need one.
func (k *Keeper) open(env *Env, span clock.Span) {
	p := env.Policy
	if env.Link.Down || env.Counter.Shared && env.Counter.Epochs == nil ||
		p.Period.Length() < leastRoundTrips*env.Link.Width(env.Now) || ShareToAsk(p, k.peers) == 0 {
		return
	}
	ahead := min(max(4*env.Link.RoundTrip, leastAhead), mostAhead) + p.RideThrough
	for atMs := span.EarliestMs; atMs <= span.EarliestMs+ahead.Milliseconds(); {
		window := p.Period.At(atMs)
		if atMs = window.EndMs; k.seatAt(window.StartMs) != nil {
			continue
		}
		s := &seat{window: window, holder: env.newID()}
		if s.id = s.holder; env.Counter.Shared {
			s.id, s.counterEpochs = RegionSeat(p, env.Counter.Epochs), env.Counter.Epochs
		}
		later := slices.IndexFunc(k.seats, func(other *seat) bool { return other.window.StartMs > window.StartMs })
		if later < 0 {
			later = len(k.seats)
		}
		k.seats = slices.Insert(k.seats, later, s)
	}
}

// seatAt returns the open seat whose window holds the instant, or nil.
func (k *Keeper) seatAt(instantMs int64) *seat {
	for _, s := range k.seats {
		if !s.stopped && s.window.Contains(instantMs) {
			return s
		}
	}
	return nil
}

// stop ends a seat's spending, and starts to close it.
func (k *Keeper) stop(s *seat) {
	if s.stopped {
		return
	}
	s.stopped, s.closed, s.pause = true, !s.sent, 0
	s.answers = append(s.answers, answer{tabs: k.reportAll(s)})
	s.settle()
}

// Revise follows a change of policy. The ledger hears of all spending, so that a new
// limit is measured against it.
func (k *Keeper) Revise(env *Env) {
	for _, s := range k.seats {
		if s.pause = 0; s.limits != env.Policy.Limits {
			k.reportAll(s)
		}
	}
	k.Tick(env)
}

// Leave declines the waiting calls and starts closing every seat. The driver keeps the
// keeper until it is dormant.
func (k *Keeper) Leave(env *Env) {
	k.leaving = true
	for _, s := range k.seats {
		k.stop(s)
	}
	k.serve(env)
	k.Tick(env)
}

// WriteOff gives up on all that the ledger has yet to hear, and returns how many
// seats keep their shares as a result.
func (k *Keeper) WriteOff(env *Env) (seats int) {
	for _, s := range k.seats {
		if !s.closed && s.seated {
			seats++
		}
		env.Room.Release(len(s.tabs))
		s.tabs = nil
	}
	env.Tally.WrittenOff += k.reports.abandon()
	k.seats, k.draws.due = nil, nil
	return seats
}
