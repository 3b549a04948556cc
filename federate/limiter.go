package federate

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/fairmeter"
	"github.com/tranche/tranche/internal/engine/keytable"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/stocktable"
	"github.com/tranche/tranche/internal/protocol/check"
)

// Limiter decides calls for one policy. It is safe for concurrent use.
type Limiter struct {
	group *Group
	name  string
	// ownsGroup is set by New.
	ownsGroup bool
	state     atomic.Pointer[limiterState]
	closed    atomic.Bool
	counts    counts
	estimator estimator
}

// limiterState changes as a whole with the policy.
type limiterState struct {
	*settings
	meter meter.Meter
	// capped is the hidden plain policy that enforces a fair policy's hard caps, if it has any.
	capped *limiterState
}

// New returns a limiter with a group to itself. It does not wait for the coordinator.
func New(coord coordinator.GlobalCoordinator, config Config) (*Limiter, error) {
	g, err := NewGroup(coord, GroupConfig{
		Region: config.Region, Escrow: config.Escrow, MaxHeldKeys: config.MaxHeldKeys, Timeout: config.Timeout, Logger: config.Logger,
	})
	if err != nil {
		return nil, err
	}
	config.Region, config.Escrow, config.MaxHeldKeys, config.Timeout, config.Logger = "", nil, 0, 0, nil
	l, err := g.Set(config)
	if err != nil {
		_ = g.Close() // It never fails.
		return nil, err
	}
	l.ownsGroup = true
	return l, nil
}

func (l *Limiter) apply(s *settings) {
	old := l.state.Load()
	l.estimator.configure(s)
	next := &limiterState{settings: s, capped: l.applyCaps(old, s)}
	switch {
	case old != nil && old.meter.Revise(&s.engine):
		next.meter = old.meter
	case s.engine.Stock != nil:
		next.meter = stocktable.New(l.group.uplink, keytable.Room{Keys: l.group.keys}, &s.engine, &l.counts.meter)
	case s.Fair != nil:
		next.meter = fairmeter.New(l.group.gossip, &s.engine, &l.counts.meter)
	default:
		next.meter = l.group.keys.NewTable(&s.engine, &l.counts.meter)
	}
	l.state.Store(next)
	if old != nil {
		old.closeFor(next)
	}
}

// closeFor closes the meters that next, which may be nil, does not go on using.
func (s *limiterState) closeFor(next *limiterState) {
	next = cmp.Or(next, &limiterState{})
	if s.meter != next.meter {
		s.meter.Close()
	}
	if s.capped != nil {
		s.capped.closeFor(next.capped)
	}
}

func (l *Limiter) shut() {
	if !l.closed.Swap(true) {
		l.state.Load().closeFor(nil)
	}
}

// Name returns the policy's name.
func (l *Limiter) Name() string { return l.name }

// Group returns the group that the limiter belongs to.
func (l *Limiter) Group() *Group { return l.group }

// Close gives the limiter's credit back. For a limiter from [New] it is
// [Group.Close], and otherwise [Group.Remove].
func (l *Limiter) Close() error {
	if l.ownsGroup {
		return l.group.Close()
	}
	if !l.closed.Load() {
		l.group.Remove(l.name)
	}
	return nil
}

// Check decides whether a call of the given cost may go ahead, and spends the cost
// if so. A cost of 0 only looks. A key has 1 to 1,024 bytes of UTF-8.
//
// A key with credit in hand is decided without a lock or an allocation. Otherwise
// the call waits for the coordinator, up to the time-out or the end of ctx.
func (l *Limiter) Check(ctx context.Context, key string, cost int64) (Decision, error) {
	state := l.state.Load()
	key, err := state.readKey(key)
	if err != nil {
		return Decision{}, err
	}
	if limit, remaining, resetAtMs := state.meter.Admit(key, cost); limit > 0 {
		if state.Observer != nil {
			return state.admitted(key, cost, limit, remaining, resetAtMs), nil
		}
		// Built here, because copying a Decision out of a call costs a fifth of a check.
		return Decision{Allowed: true, Limit: limit, Remaining: remaining, ResetAtMs: resetAtMs}, nil
	}
	if state.caps != nil {
		if limit, remaining, resetAtMs := state.admitCapped(key, cost); limit > 0 {
			return state.admitted(key, cost, limit, remaining, resetAtMs), nil
		}
	}
	c, err := l.take(ctx, key, check.Ask{Cost: cost})
	if err != nil {
		return Decision{}, err
	}
	c.decide(ctx)
	c.record()
	return c.decision, nil
}

// admitted reports a warm admission to the observer, and returns its decision.
func (s *limiterState) admitted(key string, cost, limit, remaining, resetAtMs int64) Decision {
	decision := Decision{Allowed: true, Limit: limit, Remaining: remaining, ResetAtMs: resetAtMs}
	if s.Observer != nil {
		s.Observer(Event{Policy: s.Name, Key: key, Cost: cost, Decision: decision})
	}
	return decision
}

// take gets the meter's answer to one call. After an error nothing is spent.
func (l *Limiter) take(ctx context.Context, key string, ask check.Ask) (charge, error) {
	for waited := time.Duration(0); ; ask.Leased = true {
		if err := l.accepts(key, ask.Cost); err != nil {
			return charge{}, err
		}
		c := charge{Check: Check{l, key, ask.Cost}, state: l.state.Load()}
		if err := c.state.refusePermit(ask.Cost); err != nil {
			return charge{}, err
		}
		if c.state.hasCapOver(key) {
			charges := []charge{c}
			err := takeCharges(ctx, charges, ask.Partial)
			return charges[0], err
		}
		ask.SkipsAllowance = ctx.Err() != nil
		var waits *meter.WaitSet
		if c.taken, waits = c.state.meter.Take(key, ask, nil); waits == nil {
			return c, nil
		}
		var err error
		waited, err = await(ctx, waits, waited, l.group.uplink)
		if c.taken = waits.Outcome(0); err != nil {
			c.withdraw(ctx)
			return charge{}, err
		}
		if c.taken.Reason != check.NoAllowance {
			return c, nil
		}
	}
}

func (l *Limiter) accepts(key string, cost int64) error {
	if l.closed.Load() || l.group.closed.Load() {
		return ErrClosed
	}
	return validateCheck(key, cost)
}
