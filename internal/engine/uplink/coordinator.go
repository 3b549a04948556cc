package uplink

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/kindguard"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

const (
	mostDoublings = 3
	// A store that is full may answer probes and fail every lease at once. Its calls
	// would then ask again as fast as it can answer.
	shortestFailedTrip = 50 * time.Millisecond
)

// coordinatorClient makes the trips to the coordinator, and keeps the link up to date.
type coordinatorClient struct {
	uplink         *Uplink
	guard          *kindguard.Guard
	shortestWindow func() time.Duration
	coord          coordinator.GlobalCoordinator
	region         string
	baseTimeout    time.Duration
	link           atomic.Pointer[wallet.Link]
	quiet          quietTrip
	// doubted wakes the watcher to send the probe that closes probed.
	doubted chan struct{}
	// doublings stretches the next trip's time-out after one that ran out. A store
	// that answers probes at once and leases slowly would otherwise never be heard.
	doublings atomic.Int32

	// mu orders changes to link, and guards the rest.
	mu sync.Mutex
	// wallOffsetMs is the coordinator's clock less this machine's, at the last reply.
	wallOffsetMs int64
	stats        Stats
	// newestAnswered is when the newest of the trips that succeeded was sent.
	newestAnswered clock.Mono
	// probed is set while a probe is to say whether there is an outage.
	probed             chan struct{}
	failures, noStocks warning
}

func newCoordinatorClient(u *Uplink, config *Config) *coordinatorClient {
	// Only a back end takes the guard's claims. coordinatord makes its own.
	_, isStore := config.Coordinator.(coordinator.Backend)
	c := &coordinatorClient{
		uplink: u, coord: config.Coordinator, guard: kindguard.New(u.log, isStore), region: config.Region,
		baseTimeout: config.Timeout, shortestWindow: config.ShortestWindow, doubted: make(chan struct{}, 1),
	}
	c.link.Store(&wallet.Link{})
	return c
}

func (c *coordinatorClient) leaseFor(ctx context.Context, requests []wallet.Request) []wallet.Reply {
	plain, stocks := splitStocks(requests)
	result, ok := c.trip(ctx, coordinator.Batch{Requests: plain, Stocks: stocks})
	if !ok {
		return wallet.Lost(len(requests))
	}
	if len(result.Stocks) != len(stocks) {
		if result.Stocks = make([]coordinator.StockReply, len(stocks)); c.noStocks.due(c.uplink.Now()) {
			c.uplink.log.Warn("the coordinator keeps only fixed windows, so this policy follows on_outage; it needs a newer release and `tranche upgrade`",
				"policy", stocks[0].Stock.Policy, "algorithm", stocks[0].Stock.Algorithm.String())
		}
	}
	return joinStocks(requests, result.Replies, func(i int) wallet.Reply { return wallet.Reply{Stock: &result.Stocks[i]} })
}

// lease makes one trip, and returns nil if it failed.
func (c *coordinatorClient) lease(ctx context.Context, requests []coordinator.Request) []coordinator.Reply {
	result, _ := c.trip(ctx, coordinator.Batch{Requests: requests})
	return result.Replies
}

// trip returns from a failure only once it is known whether there is an outage. The
// leasers then refuse their calls if so, and ask again if not.
func (c *coordinatorClient) trip(ctx context.Context, batch coordinator.Batch) (result coordinator.Result, ok bool) {
	u := c.uplink
	doublings, sent, patience := c.doublings.Load(), u.Now(), u.Patience()
	timeout := u.Timeout() << doublings
	tripCtx, cancel := u.tripContext(2 * timeout)
	late := time.AfterFunc(patience/2, func() {
		// The probe leaves early, so that its reply comes before the trip's calls give up.
		c.doubt(sent.Add(patience / 4))
		c.awaitLoss(tripCtx, sent, timeout)
		cancel()
	})
	result, err := c.send(tripCtx, batch)
	late.Stop()
	cancel()
	if err == nil {
		c.doublings.Store(0)
		return result, true
	}
	if u.Now().Sub(sent) >= timeout {
		c.doublings.CompareAndSwap(doublings, min(doublings+1, mostDoublings))
	}
	if probed := c.doubt(sent.Add(u.Link().RoundTrip)); probed != nil {
		select {
		case <-probed:
		case <-ctx.Done():
		}
	}
	if !u.Link().Down && !u.Stopping() {
		if c.failures.due(u.Now()) {
			u.log.Warn("a trip for leases failed, or was too late, although the coordinator is answering", "error", err)
		}
		time.Sleep(sent.Add(shortestFailedTrip).Sub(u.Now()))
	}
	return coordinator.Result{}, false
}

// awaitLoss returns when a trip has ended, or is past its time-out and seems lost. While nothing
// sent later has been answered it is only held up, as by a change of leader, and would gain
// nothing by going again.
func (c *coordinatorClient) awaitLoss(tripCtx context.Context, sent clock.Mono, timeout time.Duration) {
	// A reply may pass another by a little, so being overtaken counts only at the next look.
	every, overtaken := timeout/8, false
	for pause := sent.Add(timeout - every).Sub(c.uplink.Now()); ; pause = every {
		select {
		case <-tripCtx.Done():
			return
		case <-time.After(pause):
		}
		if overtaken || c.link.Load().Down {
			return
		}
		c.mu.Lock()
		overtaken = c.newestAnswered > sent
		c.mu.Unlock()
	}
}

func (c *coordinatorClient) send(tripCtx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	link, requests := c.link.Load(), batch.Requests
	batch.Region, batch.Seen, batch.EstimateMs = c.region, link.Seen, c.estimateMs(link)
	light, sent := c.uplink.trips.isLight(), c.uplink.Now()
	result, err := c.guard.Lease(tripCtx, batch, c.coord.Lease)
	received := c.uplink.Now()
	if err == nil && (len(result.Replies) != len(requests) || result.NowMs <= 0) {
		err = fmt.Errorf("the coordinator answered %d requests with %d replies and the time %d", len(requests), len(result.Replies), result.NowMs)
	}
	c.changeLink(err, func(link wallet.Link) wallet.Link {
		if c.stats.Trips++; err != nil {
			c.stats.FailedTrips++
			return link
		}
		c.newestAnswered = max(c.newestAnswered, sent)
		c.stats.TripTime += received.Sub(sent)
		c.quiet.note(received.Sub(sent), light, received)
		c.wallOffsetMs = result.NowMs - time.Now().UnixMilli()
		return link.Replied(batch.Seen, &result, sent, received)
	})
	return result, err
}

// changeLink calls change under the lock, and announces what came of it.
func (c *coordinatorClient) changeLink(cause error, change func(wallet.Link) wallet.Link) {
	c.mu.Lock()
	before := c.link.Load()
	after := change(*before)
	if after.Down && !before.Down {
		c.stats.Outages++
	}
	c.link.Store(&after)
	c.mu.Unlock()

	if c.uplink.Stopped() {
		return
	}
	switch {
	case after.Down && !before.Down:
		c.uplink.log.Warn("the coordinator is unreachable", "error", cause)
	case before.Down && !after.Down:
		c.uplink.log.Info("the coordinator is reachable")
	}
	if !before.Clock.Known() {
		c.uplink.Kick()
	}
}

// estimateMs lets the store refuse a wild clock reading. The monotonic clock stops
// while a machine sleeps, so the wall clock's advance counts too.
func (c *coordinatorClient) estimateMs(link *wallet.Link) int64 {
	if !link.Clock.Known() {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return max(link.Clock.Span(c.uplink.Now()).LatestMs, time.Now().UnixMilli()+c.wallOffsetMs)
}
