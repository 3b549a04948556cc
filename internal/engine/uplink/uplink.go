// Package uplink is a process's line to its coordinator and its region's escrow.
// It keeps the clock, gathers the requests of many wallets into few trips, and
// sees their credit back before the process stops.
package uplink

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// Config describes an uplink. Only Region and Escrow are optional.
type Config struct {
	Coordinator coordinator.GlobalCoordinator
	Escrow      regional.RegionalEscrow
	Region      string
	Timeout     time.Duration
	Log         *slog.Logger
	// ShortestWindow is that of the policies in force. It sets how often the clock is read.
	ShortestWindow func() time.Duration
}

// Uplink is safe for concurrent use.
type Uplink struct {
	origin time.Time
	log    *slog.Logger

	coordinator *coordinatorClient
	// seating is nil if the coordinator has no seats.
	seating   coordinator.Seating
	escrow    *escrowClient
	trips     dispatcher
	leavers   leavers
	writeOffs writeOffs

	// running counts the goroutines that end with ctx.
	running  sync.WaitGroup
	ctx      context.Context //nolint:containedctx // Trips belong to the uplink, not to any caller.
	cancel   context.CancelFunc
	stopping atomic.Bool
	// beforeStop is the context of trips that began before Stop.
	beforeStop context.Context //nolint:containedctx // As above.
	cutShort   context.CancelFunc
}

// New starts an uplink. It does not wait for the coordinator.
func New(config Config) *Uplink {
	u := &Uplink{origin: time.Now(), log: config.Log}
	u.ctx, u.cancel = context.WithCancel(context.Background())
	u.beforeStop, u.cutShort = context.WithCancel(u.ctx)
	u.coordinator = newCoordinatorClient(u, &config)
	u.escrow = &escrowClient{uplink: u, store: config.Escrow}
	u.escrow.counter.store, _ = config.Escrow.(regional.SeatCounter)
	u.escrow.counter.stocks, _ = config.Escrow.(regional.StockCounter)
	u.seating, _ = config.Coordinator.(coordinator.Seating)
	u.trips.uplink, u.trips.flight = u, newFlight()
	u.Go(u.coordinator.watch)
	u.Go(u.logWriteOffs)
	return u
}

// Go runs a task whose context ends with the uplink. Stop waits for it.
func (u *Uplink) Go(task func(context.Context)) { u.running.Go(func() { task(u.ctx) }) }

// Now reads the monotonic clock.
func (u *Uplink) Now() clock.Mono { return clock.Mono(time.Since(u.origin)) }

// Link returns what is known of the coordinator.
func (u *Uplink) Link() *wallet.Link { return u.coordinator.link.Load() }

// EarliestMs is a lower bound on the coordinator's clock, or this machine's clock
// before the first reply. It is for reports and never admits a call.
func (u *Uplink) EarliestMs() int64 {
	if link := u.Link(); link.Clock.Known() {
		return link.Clock.Span(u.Now()).EarliestMs
	}
	return time.Now().UnixMilli()
}

// LatestMs is the other end of the span that [Uplink.EarliestMs] begins.
func (u *Uplink) LatestMs() int64 {
	if link := u.Link(); link.Clock.Known() {
		return link.Clock.Span(u.Now()).LatestMs
	}
	return time.Now().UnixMilli()
}

// HasEscrow reports whether the region has an escrow.
func (u *Uplink) HasEscrow() bool { return u.escrow.store != nil }

// EscrowAnswers reports whether there is an escrow and it is in reach.
func (u *Uplink) EscrowAnswers() bool { return u.HasEscrow() && !u.escrow.down.Load() }

// Stats counts an uplink's trips.
type Stats struct {
	Trips, FailedTrips, Outages, EscrowTrips int64
	// TripTime adds up the trips that succeeded.
	TripTime time.Duration
}

// Stats returns the counts so far.
func (u *Uplink) Stats() Stats {
	u.coordinator.mu.Lock()
	defer u.coordinator.mu.Unlock()
	stats := u.coordinator.stats
	stats.EscrowTrips = u.escrow.trips.Load()
	return stats
}
