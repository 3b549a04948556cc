package uplink

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/protocol/relay"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// After a failure the escrow is tried again this often, in the background.
const escrowRetryEvery = 500 * time.Millisecond

// escrowClient makes the trips to the region's escrow. A nil store is no escrow.
type escrowClient struct {
	uplink  *Uplink
	store   regional.RegionalEscrow
	down    atomic.Bool
	trips   atomic.Int64
	counter counterClient

	// mu guards what is known of the regional store's users and losses.
	mu       sync.Mutex
	peers    relay.Peers
	epochs   map[uint8]coordinator.Epoch
	lostAtMs int64
}

// call makes one trip to the escrow. It gets half the time-out, so that a call
// can still be served by the coordinator.
func (x *escrowClient) call(ctx context.Context, trip func(ctx context.Context, nowMs int64) error) error {
	ctx, cancel := context.WithTimeout(ctx, x.uplink.coordinator.baseTimeout/2)
	defer cancel()
	x.trips.Add(1)
	return trip(ctx, x.uplink.EarliestMs())
}

// lease serves requests from the escrow, which it refills and releases as needed.
// They are all lost if the escrow fails.
func (x *escrowClient) lease(ctx context.Context, requests []wallet.Request) []wallet.Reply {
	replies, err := x.relay(ctx, requests)
	return x.conclude(ctx, requests, replies, err)
}

// conclude ends a trip, and after a failure stops using the escrow until it is back.
func (x *escrowClient) conclude(ctx context.Context, requests []wallet.Request, replies []wallet.Reply, err error) []wallet.Reply {
	if err != nil && ctx.Err() == nil && !x.down.Swap(true) {
		x.uplink.log.Warn("the escrow is unreachable, so leases go straight to the coordinator", "error", err)
		look := lookLike(&requests[0])
		x.uplink.running.Go(func() { x.awaitRecovery(ctx, look) })
	}
	if err != nil {
		return wallet.Lost(len(requests))
	}
	return replies
}

// lookLike returns a request that changes nothing, for the part of the escrow that has r's key.
// A stock has no window, so its look names one that is long over.
func lookLike(r *wallet.Request) coordinator.Request {
	if r.Stock != nil {
		return coordinator.Request{Policy: r.Stock.Stock.Policy, Key: r.Stock.Key, Window: coordinator.Window{EndMs: 1}, Holder: 1}
	}
	return coordinator.Request{Policy: r.Policy, Key: r.Key, Window: r.Window, Holder: 1}
}

// awaitRecovery sends a look until the escrow answers.
func (x *escrowClient) awaitRecovery(ctx context.Context, look coordinator.Request) {
	for range pause.Every(ctx, escrowRetryEvery) {
		if _, err := x.draw(ctx, []coordinator.Request{look}); err == nil {
			x.uplink.log.Info("the escrow is reachable")
			x.down.Store(false)
			return
		}
	}
}

func (x *escrowClient) draw(ctx context.Context, requests []coordinator.Request) (grants []regional.Grant, err error) {
	err = x.call(ctx, func(ctx context.Context, nowMs int64) (err error) {
		grants, err = x.store.Lease(ctx, nowMs, requests)
		return err
	})
	if err == nil && len(grants) != len(requests) {
		err = fmt.Errorf("the escrow answered %d requests with %d grants", len(requests), len(grants))
	}
	if err != nil {
		return nil, err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	for i := range grants {
		x.noteEpoch(grants[i].Reply.Epoch)
	}
	return grants, nil
}

func (x *escrowClient) relay(ctx context.Context, requests []wallet.Request) ([]wallet.Reply, error) {
	grants, err := x.draw(ctx, wallet.Plain(requests))
	if err != nil {
		return nil, err
	}
	x.mu.Lock()
	exchange := relay.Plan(requests, grants, &x.peers, x.uplink.EarliestMs(), x.uplink.Link().Down)
	x.mu.Unlock()
	if ids := exchange.Releases(); len(ids) > 0 {
		if err := x.call(ctx, func(ctx context.Context, nowMs int64) error {
			balances, err := x.store.Release(ctx, nowMs, ids)
			exchange.Released(balances)
			return err
		}); err != nil {
			return nil, err
		}
	}
	if asks := exchange.Upstream(); len(asks) > 0 {
		if refills := exchange.Answered(x.uplink.coordinator.lease(ctx, asks)); len(refills) > 0 {
			if err := x.call(ctx, func(ctx context.Context, nowMs int64) error { return x.store.Refill(ctx, nowMs, refills) }); err != nil {
				return nil, err
			}
		}
	}
	if again := exchange.Redraws(); len(again) > 0 {
		if grants, err = x.draw(ctx, again); err != nil {
			return nil, err
		}
		exchange.Redrawn(grants)
	}
	return exchange.Replies(), nil
}

// noteEpoch records when the regional store was seen to have lost its state.
func (x *escrowClient) noteEpoch(epoch coordinator.Epoch) {
	before := x.epochs[epoch.Partition()]
	if epoch == 0 || epoch == before {
		return
	}
	if x.epochs == nil {
		x.epochs = map[uint8]coordinator.Epoch{}
	}
	if x.epochs[epoch.Partition()] = epoch; before != 0 {
		x.lostAtMs = x.uplink.Link().Clock.Span(x.uplink.Now()).LatestMs
	}
}

func (x *escrowClient) lostSince(epoch coordinator.Epoch, window coordinator.Window) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.noteEpoch(epoch)
	return window.StartMs <= x.lostAtMs
}
