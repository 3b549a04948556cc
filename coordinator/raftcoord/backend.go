package raftcoord

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/raft"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

var (
	_ coordinator.Backend  = (*Coordinator)(nil)
	_ coordinator.Seating  = (*Coordinator)(nil)
	_ coordinator.Upgrader = (*Coordinator)(nil)
)

var (
	leaseCall    = procedure[coordinator.Batch, coordinator.Result]{name: "lease", run: (*Coordinator).lease}
	fenceCall    = procedure[coordinator.FenceOrder, none]{name: "fence", run: (*Coordinator).fence}
	statusCall   = procedure[none, coordinator.Status]{name: "status", run: (*Coordinator).status}
	inspectCall  = procedure[ledgerName, coordinator.Usage]{name: "inspect", run: (*Coordinator).inspect}
	exchangeCall = procedure[coordinator.Exchange, coordinator.Notices]{name: "exchange", run: (*Coordinator).exchange}
)

// Lease implements [coordinator.GlobalCoordinator]. It answers once a majority
// has the batch on disk.
func (c *Coordinator) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if len(batch.Seats)+len(batch.Stocks) == 0 {
		return leaseCall.onLeader(ctx, c, batch)
	}
	// A leader of release 1 neither checks seats and stocks nor answers them.
	if err := batch.Validate(); err != nil {
		return coordinator.Result{}, err
	}
	result, err := leaseCall.onLeader(ctx, c, batch)
	if err == nil && len(result.Seats) < len(batch.Seats) {
		result.Seats = c.machine.unseated(batch.Seats, &result)
	}
	return result, err
}

func (c *Coordinator) lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if err := batch.Validate(); err != nil {
		return coordinator.Result{}, err
	}
	level, err := c.writingLevel(ctx)
	if err != nil {
		return coordinator.Result{}, err
	}
	command := encodeLease(&batch, level)
	if len(command) > maxCommandBytes {
		return c.leaseInTwo(ctx, batch)
	}
	result, err := c.commit(ctx, command)
	if errors.Is(err, errLevelRose) {
		return c.lease(ctx, batch)
	}
	return result, err
}

// leaseInTwo logs a batch's requests and stocks, and then its seats. Each part fits an entry.
func (c *Coordinator) leaseInTwo(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	requests, seats := batch, batch
	requests.Seats, seats.Requests, seats.Stocks = nil, nil, nil
	first, err := c.lease(ctx, requests)
	if err != nil {
		return coordinator.Result{}, err
	}
	result, err := c.lease(ctx, seats)
	result.Replies, result.Stocks = first.Replies, first.Stocks
	return result, err
}

// WatchSeats implements [coordinator.Seating]. It does not wait, and reads this node's
// copy of the ledgers, which may trail the leader's. Without a leader it fails, so that
// its caller tries a node that still hears news.
func (c *Coordinator) WatchSeats(ctx context.Context, watch coordinator.SeatWatch) ([]coordinator.SeatReply, error) {
	if err := cmp.Or(watch.Validate(), c.usable(ctx)); err != nil {
		return nil, err
	}
	if c.leadership.Load().leader.Instance == "" {
		return nil, errNoLeader
	}
	return c.machine.watch(watch.Seats, time.Now().UnixMilli()), nil
}

// Fence implements [coordinator.Admin].
func (c *Coordinator) Fence(ctx context.Context, order coordinator.FenceOrder) error {
	_, err := fenceCall.onLeader(ctx, c, order)
	return err
}

func (c *Coordinator) fence(ctx context.Context, order coordinator.FenceOrder) (none, error) {
	if err := order.Validate(); err != nil {
		return false, err
	}
	if _, err := c.writingLevel(ctx); err != nil {
		return false, err
	}
	_, err := c.commit(ctx, encodeFence(order))
	return false, err
}

// Status implements [coordinator.Admin]. It fails without a majority.
func (c *Coordinator) Status(ctx context.Context) (coordinator.Status, error) {
	status, err := statusCall.onLeader(ctx, c, false)
	if err == nil {
		// A leader of release 1 reports no level.
		status.Level = max(status.Level, coordinator.FirstLevel)
		c.machine.levels.Saw(status.Level)
	}
	return status, err
}

func (c *Coordinator) status(ctx context.Context, _ none) (coordinator.Status, error) {
	if _, err := c.barrier(ctx, false); err != nil {
		return coordinator.Status{}, err
	}
	status := c.machine.status()
	if status.Epochs[0] == 0 {
		// A new store draws its epoch with its first batch.
		if _, err := c.lease(ctx, coordinator.Batch{}); err != nil {
			return coordinator.Status{}, err
		}
		status = c.machine.status()
	}
	status.Backend, status.Leader, status.NowMs = "raft", c.self.ID, max(status.NowMs, time.Now().UnixMilli())
	if voters := countVoters(c.memberships()); voters%2 == 0 {
		status.Warnings = append(status.Warnings, fmt.Sprintf("%d voting nodes survive no more failures than %d; run an odd number", voters, voters-1))
	}
	return status, nil
}

type ledgerName struct {
	Book ledger.BookID
	Key  string
}

// Inspect implements [coordinator.Admin].
func (c *Coordinator) Inspect(ctx context.Context, policy, key string, window coordinator.Window) (coordinator.Usage, error) {
	return inspectCall.onLeader(ctx, c, ledgerName{ledger.BookID{Policy: policy, Window: window}, key})
}

func (c *Coordinator) inspect(ctx context.Context, name ledgerName) (coordinator.Usage, error) {
	if _, err := c.barrier(ctx, false); err != nil {
		return coordinator.Usage{}, err
	}
	return c.machine.usage(name.Book, name.Key), nil
}

// Exchange implements [coordinator.Board]. Notes live in the leader's memory, so
// a new leader starts without them.
func (c *Coordinator) Exchange(ctx context.Context, exchange coordinator.Exchange) (coordinator.Notices, error) {
	if err := exchange.Validate(); err != nil {
		return coordinator.Notices{}, err
	}
	return exchangeCall.onLeader(ctx, c, exchange)
}

func (c *Coordinator) exchange(_ context.Context, exchange coordinator.Exchange) (coordinator.Notices, error) {
	if err := exchange.Validate(); err != nil {
		return coordinator.Notices{}, err
	}
	if c.raft.State() != raft.Leader {
		return coordinator.Notices{}, raft.ErrNotLeader
	}
	return c.notes.Exchange(&exchange, time.Now().UnixMilli()), nil
}
