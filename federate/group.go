package federate

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/fairmeter"
	"github.com/tranche/tranche/internal/engine/keytable"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/regional"
	"github.com/tranche/tranche/regionpool"
)

const (
	defaultTimeout     = 500 * time.Millisecond
	defaultMaxHeldKeys = 1_000_000
	// Close waits this long for credit to go back.
	closeWithin = 5 * time.Second
)

// GroupConfig describes a process. Every field is optional.
type GroupConfig struct {
	// Region labels this process's credit in the coordinator's reports.
	Region string
	// Escrow is shared with the region's other processes.
	Escrow regional.RegionalEscrow
	// MaxHeldKeys bounds the keys in memory, over all policies. Past it the coldest
	// give their credit back and leave. The default is 1,000,000.
	MaxHeldKeys int
	// Timeout is when a trip to the coordinator is overdue. The default is 500 ms, and it
	// is raised to four measured round trips. No call waits twice as long.
	Timeout time.Duration
	// Logger hears of outages. The default is silence.
	Logger *slog.Logger
}

// Group runs any number of policies, which share trips to one coordinator and
// one memory bound. It is safe for concurrent use.
type Group struct {
	log    *slog.Logger
	region string
	store  regionpool.Store
	uplink *uplink.Uplink
	keys   *keytable.Keys
	gossip *fairmeter.Gossip
	// timeout is the configured one, which the uplink may raise.
	timeout time.Duration

	reservations reservations
	permits      permits
	debts        debts
	// The next three are for reservations that the escrow keeps.
	duties    duties
	balances  balances
	adoptions adoptions
	holders   idleHolders
	// transactions counts the calls that may yet undo what they have taken.
	transactions atomic.Int64

	limiters *xsync.Map[string, *Limiter]
	// mu orders changes to limiters and to closed.
	mu     sync.Mutex
	closed atomic.Bool
}

// NewGroup returns a group with no policies. It does not wait for the coordinator.
func NewGroup(coord coordinator.GlobalCoordinator, config GroupConfig) (*Group, error) {
	switch {
	case coord == nil:
		return nil, fmt.Errorf("%w: the coordinator is nil", ErrInvalid)
	case len(config.Region) > coordinator.MaxRegionBytes:
		return nil, fmt.Errorf("%w: a region's name has at most %d bytes, not %d", ErrInvalid, coordinator.MaxRegionBytes, len(config.Region))
	case config.MaxHeldKeys < 0 || config.Timeout < 0:
		return nil, fmt.Errorf("%w: MaxHeldKeys and Timeout cannot be negative", ErrInvalid)
	}
	g := &Group{
		log: cmp.Or(config.Logger, slog.New(slog.DiscardHandler)), region: config.Region, store: poolStore(coord),
		limiters: xsync.NewMap[string, *Limiter](), timeout: cmp.Or(config.Timeout, defaultTimeout),
	}
	g.uplink = uplink.New(uplink.Config{
		Coordinator: coord, Escrow: config.Escrow, Region: config.Region,
		Timeout: g.timeout, Log: g.log, ShortestWindow: g.shortestWindow,
	})
	g.keys = keytable.NewKeys(g.uplink, int64(cmp.Or(config.MaxHeldKeys, defaultMaxHeldKeys)), g.log)
	g.gossip = fairmeter.NewGossip(g.uplink, g.store)
	g.uplink.Go(g.tendReservations)
	if g.uplink.KeepsReservations() {
		g.uplink.Go(g.tendShared)
	}
	return g, nil
}

func (g *Group) shortestWindow() time.Duration {
	shortest := time.Duration(math.MaxInt64)
	for _, l := range g.limiters.Range {
		shortest = min(shortest, l.state.Load().Period.Length())
	}
	return shortest
}

// Set adds a policy, or changes the one with that name and returns the same
// Limiter. A change keeps what was spent, unless the window changes. It forgets
// cached denials, and a lowered limit gives held credit back. A policy that changes
// between plain and fair is fenced for the rest of a window that it has spent in.
func (g *Group) Set(config Config) (*Limiter, error) {
	if config.Region != "" || config.Escrow != nil || config.MaxHeldKeys != 0 || config.Timeout != 0 || config.Logger != nil {
		return nil, fmt.Errorf("%w: in a group, Region, Escrow, MaxHeldKeys, Timeout and Logger belong to GroupConfig", ErrInvalid)
	}
	s, err := g.newSettings(&config)
	if err != nil {
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed.Load() {
		return nil, ErrClosed
	}
	if err := g.refuseCapsName(s); err != nil {
		return nil, err
	}
	l := g.Limiter(s.Name)
	if l == nil {
		l = &Limiter{group: g, name: s.Name}
	}
	l.apply(s)
	if s.OnOutage == RegionalOnly && !g.uplink.HasEscrow() {
		g.log.Warn("regional-only needs an escrow, so this policy fails closed here", "policy", s.Name)
	}
	g.limiters.Store(s.Name, l)
	return l, nil
}

// Remove closes the named policy, if there is one, and gives its credit back in
// the background.
func (g *Group) Remove(name string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if l, ok := g.limiters.LoadAndDelete(name); ok {
		l.shut()
	}
}

// Limiter returns the named policy's limiter, or nil.
func (g *Group) Limiter(name string) *Limiter {
	l, _ := g.limiters.Load(name)
	return l
}

// Limiters returns every policy's limiter, in order of name.
func (g *Group) Limiters() []*Limiter {
	limiters := make([]*Limiter, 0, g.limiters.Size())
	for _, l := range g.limiters.Range {
		limiters = append(limiters, l)
	}
	slices.SortFunc(limiters, func(a, b *Limiter) int { return strings.Compare(a.name, b.name) })
	return limiters
}

// Close refuses waiting calls, gives held credit back and stops the group. If the
// coordinator or the escrow is out of reach it keeps trying for 5 s. Credit that
// has not gone back by then is written off and logged, which is safe, so Close
// returns nil. It does not close the coordinator.
func (g *Group) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed.Swap(true) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeWithin)
	defer cancel()
	g.finishBusiness(ctx)
	g.uplink.Stop(ctx, func() {
		for _, l := range g.limiters.Range {
			l.shut()
		}
	})
	g.abandonDebts()
	return nil
}

// finishBusiness waits for what still needs the limiters: transactions that may
// have to undo, and settlements that are not yet charged or refunded. It leaves a
// second for the credit to go back.
func (g *Group) finishBusiness(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, closeWithin-time.Second)
	defer cancel()
	for ctx.Err() == nil && (g.transactions.Load() > 0 || g.debts.open.Load() > 0) {
		time.Sleep(5 * time.Millisecond)
	}
	g.leaveShared(ctx)
}
