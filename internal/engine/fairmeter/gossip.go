package fairmeter

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const (
	// A visit may leave a quarter of its wait early, to share another's trip. Policies
	// with the same pace then stay together.
	earlyParts = 4
	// The least gap between trips grows by this much for each booked policy. With many
	// policies even urgent visits share a trip, and with one they never wait.
	gapPerBooking = 20 * time.Microsecond
	longestGap    = 10 * time.Millisecond
)

// Gossip takes all of a process's fair policies to the board, on one timer and in
// shared trips. A policy with no visit booked costs it nothing.
type Gossip struct {
	uplink *uplink.Uplink
	board  coordinator.Board
	// together is the most visits in one trip.
	together int
	// hurried tells run that a booking has come before wakeAt.
	hurried chan struct{}
	trips   sync.WaitGroup

	// mu guards the rest. A meter's lock comes before it.
	mu              sync.Mutex
	booked          map[*Meter]booking
	wakeAt, leaveAt clock.Mono
	// mostBooked is the recent peak of bookings, as those under way are not in booked.
	mostBooked int
}

// booking is when a meter's next visit may start, and when it should.
type booking struct{ from, by clock.Mono }

// NewGossip returns a Gossip that lasts as long as the uplink.
func NewGossip(u *uplink.Uplink, board coordinator.Board) *Gossip {
	g := &Gossip{uplink: u, board: board, together: 1, hurried: make(chan struct{}, 1), booked: map[*Meter]booking{}, wakeAt: clock.Never}
	if _, ok := board.(coordinator.BatchBoard); ok {
		g.together = coordinator.MaxExchanges
	}
	u.Go(g.run)
	return g
}

// book replaces a meter's booking, or cancels it if the time is [clock.Never].
func (g *Gossip) book(f *Meter, now, at clock.Mono) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if at == clock.Never {
		delete(g.booked, f)
		return
	}
	g.booked[f] = booking{from: at.Add(-max(at.Sub(now), 0) / earlyParts), by: at}
	if at = max(at, g.leaveAt); at < g.wakeAt {
		g.wakeAt = at
		select {
		case g.hurried <- struct{}{}:
		default:
		}
	}
}

func (g *Gossip) run(ctx context.Context) {
	for ctx.Err() == nil {
		now := g.uplink.Now()
		due, wakeAt := g.takeDue(now)
		g.send(ctx, due)
		var timer <-chan time.Time
		if wakeAt != clock.Never {
			timer = time.After(wakeAt.Sub(now))
		}
		select {
		case <-timer:
		case <-g.hurried:
		case <-ctx.Done():
		}
	}
	// Every meter is closed by now, and books its goodbye once its visit under way has ended.
	g.trips.Wait()
	due, _ := g.takeDue(clock.Never - clock.Mono(longestGap))
	g.send(ctx, due)
	g.trips.Wait()
}

// takeDue returns the meters whose visits start now, and when to look again.
func (g *Gossip) takeDue(now clock.Mono) (due []*Meter, wakeAt clock.Mono) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if now < g.wakeAt {
		return nil, g.wakeAt
	}
	g.mostBooked = max(len(g.booked), g.mostBooked*7/8)
	wakeAt = clock.Never
	for f, b := range g.booked {
		if b.from <= now {
			due = append(due, f)
			delete(g.booked, f)
		} else {
			wakeAt = min(wakeAt, b.by)
		}
	}
	g.leaveAt = now.Add(min(time.Duration(max(g.mostBooked-1, 0))*gapPerBooking, longestGap))
	g.wakeAt = max(wakeAt, g.leaveAt)
	return due, g.wakeAt
}

func (g *Gossip) send(ctx context.Context, due []*Meter) {
	for meters := range slices.Chunk(due, g.together) {
		g.trips.Go(func() { g.visit(ctx, meters) })
	}
}
