// Package memcoord is a coordinator in one process's memory. A new one has a new
// epoch, so callers that knew its predecessor make it fence.
package memcoord

import (
	"context"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/board"
	"github.com/tranche/tranche/internal/store/shelf"
	"github.com/tranche/tranche/internal/store/stockmem"
)

// Coordinator implements [coordinator.Backend].
type Coordinator struct {
	shelfKeeper
	notes   board.Board
	shelved shelved

	mu     sync.Mutex
	meta   ledger.Meta
	books  ledger.Books
	stocks stockmem.Stocks
}

var (
	_ coordinator.Backend  = (*Coordinator)(nil)
	_ coordinator.Seating  = (*Coordinator)(nil)
	_ coordinator.Upgrader = (*Coordinator)(nil)
)

// New returns an empty coordinator on the process's clock.
func New() *Coordinator {
	c := &Coordinator{meta: ledger.Meta{Level: coordinator.NewestLevel}}
	c.shelfKeeper = shelf.Keep(c.openShelves)
	return c
}

// Lease implements [coordinator.GlobalCoordinator].
func (c *Coordinator) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if err := batch.Validate(); err != nil {
		return coordinator.Result{}, err
	}
	if err := ctx.Err(); err != nil {
		return coordinator.Result{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	result, err := ledger.Lease(&c.meta, &c.books, &batch, ledger.Read(time.Now(), ""))
	if err == nil {
		result.Stocks = c.stocks.Lease(&c.meta, &batch)
	}
	c.books.Expire(c.meta.ClockMs)
	c.stocks.Expire(c.meta.ClockMs)
	return result, err
}

// WatchSeats implements [coordinator.Seating]. It does not wait.
func (c *Coordinator) WatchSeats(_ context.Context, watch coordinator.SeatWatch) ([]coordinator.SeatReply, error) {
	if err := watch.Validate(); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return ledger.Watch(&c.meta, &c.books, watch.Seats, time.Now().UnixMilli()), nil
}

// Exchange implements [coordinator.Board].
func (c *Coordinator) Exchange(_ context.Context, exchange coordinator.Exchange) (coordinator.Notices, error) {
	if err := exchange.Validate(); err != nil {
		return coordinator.Notices{}, err
	}
	return c.notes.Exchange(&exchange, time.Now().UnixMilli()), nil
}

// Status implements [coordinator.Admin].
func (c *Coordinator) Status(context.Context) (coordinator.Status, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	reading := ledger.Read(time.Now(), "")
	if c.meta.Epoch == 0 {
		c.meta.Epoch = reading.Fresh
	}
	status := c.meta.Status()
	status.Backend, status.NowMs = "memory", max(status.NowMs, reading.NowMs)
	return status, nil
}

// Inspect implements [coordinator.Admin].
func (c *Coordinator) Inspect(_ context.Context, policy, key string, window coordinator.Window) (coordinator.Usage, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return ledger.Inspect(&c.meta, &c.books, ledger.BookID{Policy: policy, Window: window}, key), nil
}

// Fence implements [coordinator.Admin].
func (c *Coordinator) Fence(_ context.Context, order coordinator.FenceOrder) error {
	if err := order.Validate(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.meta.Fence(order, ledger.Read(time.Now(), ""))
	return nil
}

// Upgrade implements [coordinator.Upgrader].
func (c *Coordinator) Upgrade(context.Context) (coordinator.Level, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.meta.FeatureLevel()
	c.meta.Raise(coordinator.NewestLevel)
	return before, nil
}

// StartAt implements [coordinator.Upgrader].
func (c *Coordinator) StartAt(level coordinator.Level) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.meta.IsNew() && level > 0 {
		c.meta.Level = min(level, coordinator.NewestLevel)
	}
}

// Level implements [coordinator.Upgrader].
func (c *Coordinator) Level() coordinator.Level {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.meta.FeatureLevel()
}

// Close does nothing: the coordinator holds only memory.
func (c *Coordinator) Close() error { return nil }
