package conservation

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/regional"
)

// fate is what becomes of one trip. The zero value is a trip that goes well.
type fate struct {
	// refused fails at once. A lost request or reply leaves the caller to time out.
	refused, requestLost, replyLost bool
	// delay holds the request back. It is served even if the caller has given up.
	delay time.Duration
}

var errRefused = errors.New("connection refused")

// link is one agent's line to one store.
type link struct {
	roundTrip time.Duration
	inFlight  *sync.WaitGroup
	// reset drops the requests that have yet to arrive.
	reset atomic.Bool

	mu sync.Mutex
	// Until these times trips vanish, fail at once, or are held back.
	cutUntil, refuseUntil, stallUntil time.Time
	// chance, if set, decides the fate of the other trips until chanceUntil.
	chance      func() fate
	chanceUntil time.Time
	// atOnce counts the trips at the instant of the last one.
	lastTrip time.Time
	atOnce   int
	spun     bool
	// failedAt is when a trip last went wrong.
	failedAt time.Time
}

const (
	forGood = 1000 * time.Hour
	// With no round trip, an agent that asks again after every reply would stop fake time.
	mostTripsAtOnce = 2000
)

func (l *link) set(until *time.Time, length time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	*until = time.Now().Add(length)
}

func (l *link) cut(length time.Duration)    { l.set(&l.cutUntil, length) }
func (l *link) refuse(length time.Duration) { l.set(&l.refuseUntil, length) }
func (l *link) stall(length time.Duration)  { l.set(&l.stallUntil, length) }

func (l *link) leaveTo(chance func() fate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.chance, l.chanceUntil = chance, time.Now().Add(forGood)
}

// healWithin brings forward the end of every fault.
func (l *link) healWithin(length time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	latest := time.Now().Add(length)
	for _, until := range []*time.Time{&l.cutUntil, &l.refuseUntil, &l.stallUntil, &l.chanceUntil} {
		if until.After(latest) {
			*until = latest
		}
	}
}

func (l *link) isCut() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Now().Before(l.cutUntil)
}

func (l *link) hasSpun() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.spun
}

// soundFor reports whether every trip has gone well for so long.
func (l *link) soundFor(length time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.failedAt) > length && time.Since(l.cutUntil) > length
}

func (l *link) waitOutStall() {
	l.mu.Lock()
	until := l.stallUntil
	l.mu.Unlock()
	time.Sleep(time.Until(until))
}

func (l *link) nextFate() fate {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if !now.Equal(l.lastTrip) {
		l.lastTrip, l.atOnce = now, 0
	}
	if l.atOnce++; l.atOnce > mostTripsAtOnce {
		l.spun = true
	}
	switch {
	case now.Before(l.cutUntil):
		return fate{requestLost: true}
	case now.Before(l.refuseUntil):
		return fate{refused: true}
	case now.Before(l.stallUntil):
		return fate{delay: l.stallUntil.Sub(now)}
	case l.spun:
		return fate{delay: 10 * time.Millisecond}
	case now.Before(l.chanceUntil):
		return l.chance()
	}
	return fate{}
}

// carry makes a trip. serve runs at the far end, perhaps after carry has returned.
func carry[Reply any](ctx context.Context, l *link, fate fate, serve func(context.Context) (Reply, error)) (Reply, error) {
	type answer struct {
		reply Reply
		err   error
	}
	if fate.refused || fate.requestLost || fate.replyLost || fate.delay > 0 {
		l.mu.Lock()
		l.failedAt = time.Now()
		l.mu.Unlock()
	}
	answered := make(chan answer, 1)
	switch {
	case ctx.Err() != nil, fate.requestLost:
	case fate.refused:
		time.AfterFunc(time.Millisecond, func() { answered <- answer{err: errRefused} })
	default:
		l.inFlight.Go(func() {
			time.Sleep(l.roundTrip/2 + fate.delay)
			if l.reset.Load() {
				return
			}
			reply, err := serve(context.WithoutCancel(ctx))
			time.Sleep(l.roundTrip / 2)
			if !fate.replyLost && !l.isCut() {
				answered <- answer{reply, err}
			}
		})
	}
	select {
	case a := <-answered:
		return a.reply, a.err
	case <-ctx.Done():
		var none Reply
		return none, ctx.Err()
	}
}

// coordinatorLink is the world's coordinator as one agent reaches it.
type coordinatorLink struct {
	link
	world    *world
	release1 bool
	via      *daemon
	// Each of these loses one kind of trip: watches of seats, reports of tabs, or watches of keys.
	losesWatches, losesReports, losesKeys atomic.Bool
	// nextReturn, if it holds a fate, gives it to the next trip that returns credit.
	nextReturn chan fate
}

func (c *coordinatorLink) upstream() seatingCoordinator {
	if c.via != nil {
		return c.via
	}
	return c.world.coordinator
}

func (c *coordinatorLink) loseNextReturn() {
	select {
	case c.nextReturn <- fate{requestLost: true}:
	default:
	}
}

func (c *coordinatorLink) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	batch.Seen, batch.Requests, batch.Seats = slices.Clone(batch.Seen), slices.Clone(batch.Requests), slices.Clone(batch.Seats)
	fate := c.nextFate()
	if slices.ContainsFunc(batch.Requests, func(r coordinator.Request) bool { return r.Returned > 0 }) {
		select {
		case fate = <-c.nextReturn:
		default:
		}
	}
	if c.losesReports.Load() && slices.ContainsFunc(batch.Requests, func(r coordinator.Request) bool { return r.Spent > 0 }) {
		fate.requestLost = true
	}
	sent := time.Now()
	return carry(ctx, &c.link, fate, func(ctx context.Context) (coordinator.Result, error) {
		lease := c.upstream().Lease
		if c.release1 {
			lease = c.world.daemon.leaseForRelease1
		}
		result, err := lease(ctx, batch)
		if err == nil && c.world.onLease != nil {
			c.world.onLease(sent, fate, batch, result)
		}
		return result, err
	})
}

func (c *coordinatorLink) WatchSeats(ctx context.Context, watch coordinator.SeatWatch) ([]coordinator.SeatReply, error) {
	watch.Seats = slices.Clone(watch.Seats)
	return carry(ctx, &c.link, c.nextFate(), func(ctx context.Context) ([]coordinator.SeatReply, error) {
		// A watch stays at the coordinator for a while, so a stall that begins meanwhile holds back its reply.
		defer c.waitOutStall()
		replies, err := c.upstream().WatchSeats(ctx, watch)
		if c.losesWatches.Load() {
			return nil, errRefused
		}
		return replies, err
	})
}

func (c *coordinatorLink) Exchange(ctx context.Context, exchange coordinator.Exchange) (coordinator.Notices, error) {
	exchange.Post = slices.Clone(exchange.Post)
	return carry(ctx, &c.link, c.nextFate(), func(ctx context.Context) (coordinator.Notices, error) {
		return c.world.store.Exchange(ctx, exchange)
	})
}

// escrowLink is a region's escrow as one agent reaches it.
type escrowLink struct {
	link
	escrow *atomic.Pointer[regional.Memory]
	// overdrawn is what the agent knows the escrow to have counted, less what it has tried to refund.
	overdrawn atomic.Int64
	// unanswered has when a write to each reservation last failed, by the record's name.
	unanswered sync.Map
}

func (e *escrowLink) Lease(ctx context.Context, nowMs int64, requests []coordinator.Request) ([]regional.Grant, error) {
	requests = slices.Clone(requests)
	return carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) ([]regional.Grant, error) {
		return e.escrow.Load().Lease(ctx, nowMs, requests)
	})
}

func (e *escrowLink) Epochs(ctx context.Context, nowMs int64) ([]coordinator.Epoch, error) {
	return carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) ([]coordinator.Epoch, error) {
		return e.escrow.Load().Epochs(ctx, nowMs)
	})
}

func (e *escrowLink) Draw(ctx context.Context, nowMs int64, requests []coordinator.Request) ([]coordinator.Reply, error) {
	requests = slices.Clone(requests)
	return carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) ([]coordinator.Reply, error) {
		return e.escrow.Load().Draw(ctx, nowMs, requests)
	})
}

func (e *escrowLink) Swap(ctx context.Context, nowMs int64, swaps []regional.Swap) ([]regional.Record, error) {
	swaps = slices.Clone(swaps)
	records, err := carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) ([]regional.Record, error) {
		return e.escrow.Load().Swap(ctx, nowMs, swaps)
	})
	if err != nil && swaps[0].Data != "" {
		e.unanswered.Store(swaps[0].Name, time.Now())
	}
	return records, err
}

// lostWrite reports whether a write to a reservation has failed since a time.
func (e *escrowLink) lostWrite(reservation string, since time.Time) bool {
	_, id := booking.ParseID(reservation)
	at, found := e.unanswered.Load(id.Name)
	return found && !at.(time.Time).Before(since)
}

func (e *escrowLink) Refill(ctx context.Context, nowMs int64, refills []regional.Refill) error {
	refills = slices.Clone(refills)
	_, err := carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) (struct{}, error) {
		return struct{}{}, e.escrow.Load().Refill(ctx, nowMs, refills)
	})
	return err
}

func (e *escrowLink) Release(ctx context.Context, nowMs int64, balances []regional.BalanceID) ([]regional.Balance, error) {
	balances = slices.Clone(balances)
	return carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) ([]regional.Balance, error) {
		return e.escrow.Load().Release(ctx, nowMs, balances)
	})
}

func (e *escrowLink) Overdraw(ctx context.Context, nowMs int64, overdraft regional.Overdraft) (regional.Overdrawn, error) {
	answer, err := carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) (regional.Overdrawn, error) {
		return e.escrow.Load().Overdraw(ctx, nowMs, overdraft)
	})
	if answer.Allowed {
		e.overdrawn.Add(overdraft.Cost)
	}
	return answer, err
}

func (e *escrowLink) RefundOverdraft(ctx context.Context, nowMs int64, overdraft regional.Overdraft) error {
	e.overdrawn.Add(-overdraft.Cost)
	_, err := carry(ctx, &e.link, e.nextFate(), func(ctx context.Context) (struct{}, error) {
		return struct{}{}, e.escrow.Load().RefundOverdraft(ctx, nowMs, overdraft)
	})
	return err
}
