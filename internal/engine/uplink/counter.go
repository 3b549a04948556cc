package uplink

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// The escrow's epochs are read this often, so that a process with no calls still
// leaves a seat that the escrow has forgotten.
const counterEpochsEvery = 5 * time.Second

// counterClient is what is known of the escrow as a counter of seats' spending.
type counterClient struct {
	// Each is nil unless the escrow is one.
	store   regional.SeatCounter
	stocks  regional.StockCounter
	epochs  atomic.Pointer[[]coordinator.Epoch]
	readAt  atomic.Int64
	reading atomic.Bool
}

// HasCounter reports whether the region shares its seats.
func (u *Uplink) HasCounter() bool { return u.escrow.counter.store != nil }

// HasStockCounter reports whether it shares those of buckets and sliding windows too.
func (u *Uplink) HasStockCounter() bool { return u.escrow.counter.stocks != nil }

// CounterEpochs returns the escrow's epochs in order, or nil if they are not known.
func (u *Uplink) CounterEpochs() []coordinator.Epoch {
	if epochs := u.escrow.counter.epochs.Load(); epochs != nil {
		return *epochs
	}
	return nil
}

// LearnCounter reads the escrow's epochs in the background, if that is due, and then calls learned.
func (u *Uplink) LearnCounter(learned func()) {
	c := &u.escrow.counter
	// An escrow drops the windows that its callers say are over, so it must never get this machine's own clock.
	if c.store == nil || !u.Link().Clock.Known() || u.Now() < clock.Mono(c.readAt.Load()) || c.reading.Swap(true) {
		return
	}
	u.Go(func(ctx context.Context) {
		defer c.reading.Store(false)
		var epochs []coordinator.Epoch
		if err := u.escrow.call(ctx, func(ctx context.Context, nowMs int64) (err error) {
			epochs, err = c.store.Epochs(ctx, nowMs)
			return err
		}); err != nil || len(epochs) == 0 {
			c.readAt.Store(int64(u.Now().Add(escrowRetryEvery)))
			return
		}
		epochs = slices.Sorted(slices.Values(epochs))
		c.epochs.Store(&epochs)
		c.readAt.Store(int64(u.Now().Add(counterEpochsEvery)))
		learned()
	})
}

// count puts draws to the counter. They are all lost if the escrow fails.
func (x *escrowClient) count(ctx context.Context, requests []wallet.Request) []wallet.Reply {
	plain, stocks := splitStocks(requests)
	var counted []coordinator.Reply
	var drawn []regional.StockDraw
	err := x.call(ctx, func(ctx context.Context, nowMs int64) (err error) {
		if len(plain) > 0 {
			counted, err = x.counter.store.Draw(ctx, nowMs, plain)
		}
		if len(stocks) > 0 && err == nil {
			drawn, err = x.counter.stocks.DrawStocks(ctx, nowMs, stocks)
		}
		return err
	})
	if err == nil && (len(counted) != len(plain) || len(drawn) != len(stocks)) {
		err = fmt.Errorf("the escrow answered %d draws with %d replies", len(requests), len(counted)+len(drawn))
	}
	if err != nil {
		return x.conclude(ctx, requests, nil, err)
	}
	replies := joinStocks(requests, counted, func(i int) wallet.Reply {
		return wallet.Reply{Reply: coordinator.Reply{Epoch: drawn[i].Epoch}, Stock: &drawn[i].StockReply}
	})
	known := x.uplink.CounterEpochs()
	if slices.ContainsFunc(replies, func(r wallet.Reply) bool { return !slices.Contains(known, r.Epoch) }) {
		x.counter.epochs.Store(nil)
		x.counter.readAt.Store(0)
	}
	return replies
}
