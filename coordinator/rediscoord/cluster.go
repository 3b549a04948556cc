package rediscoord

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// A shard that is silent for this long may be hung.
const suspectAfter = 100 * time.Millisecond

// clusterLease is one batch on its way through a Cluster's partitions.
type clusterLease struct {
	*Coordinator
	batch  *coordinator.Batch
	shares []share

	result   coordinator.Result
	seats    [][]coordinator.SeatReply
	clocks   []int64
	failure  error
	outcomes chan outcome
	// pending counts the unanswered calls to partitions that hold the batch's keys or seats,
	// and probes counts those to the other partitions.
	pending, probes int
	// keyed counts those of pending that carry requests.
	keyed int
	// These say whether any partition has served stock requests, and any was at too low a level.
	stocksServed, stocksIgnored bool
}

type outcome struct {
	answer
	partition int
	probe     bool
	err       error
}

// leaseAcross keeps one shard's failure from looking like the whole store's. If the
// partitions that hold the batch's keys fail or hang, it probes the others with an
// empty batch, to read the clock and to show that the store is up.
func (c *Coordinator) leaseAcross(ctx context.Context, batch *coordinator.Batch, shares []share) (coordinator.Result, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s := &clusterLease{Coordinator: c, batch: batch, shares: shares, outcomes: make(chan outcome, len(shares))}
	s.result = emptyResult(batch)
	s.seats = make([][]coordinator.SeatReply, len(shares))
	s.pending = s.call(ctx, false)

	suspect := time.NewTimer(suspectAfter)
	defer suspect.Stop()
	began, probed := time.Now(), false
	for s.pending > 0 || s.probes > 0 && len(s.clocks) == 0 {
		var suspicious bool
		select {
		case <-suspect.C:
			suspicious = true
		case o := <-s.outcomes:
			s.take(o)
			suspicious = s.pending == 0
			if grace, ok := s.grace(ctx, o, began); ok {
				defer time.AfterFunc(grace, cancel).Stop()
			}
		}
		if suspicious && !probed && len(s.clocks) == 0 {
			s.probes, probed = s.call(ctx, true), true
		}
	}
	if len(s.clocks) == 0 || errors.Is(s.failure, coordinator.ErrNewerFormat) {
		return coordinator.Result{}, s.failure
	}
	// The median, so that one shard with a wrong clock cannot set everyone's.
	slices.Sort(s.clocks)
	slices.Sort(s.result.Epochs)
	s.result.NowMs = s.clocks[len(s.clocks)/2]
	s.result.Seats = mergeSeats(len(batch.Seats), s.seats)
	if s.stocksIgnored && !s.stocksServed {
		s.result.Stocks = nil
	}
	return s.result, nil
}

// call starts a call to each partition that holds one of the batch's keys or, with
// probe, to each of the others. It returns how many it started. An empty batch, or one
// with seats, goes to every partition. A probe may outlive Lease, so it uses none of the caller's slices.
func (s *clusterLease) call(ctx context.Context, probe bool) (started int) {
	batch := s.batch
	if probe {
		batch = &coordinator.Batch{Region: batch.Region, Seen: slices.Clone(batch.Seen), EstimateMs: batch.EstimateMs}
	}
	replies, stocks := s.result.Replies, s.result.Stocks
	for i, share := range s.shares {
		if own := share.keyed() || len(replies)+len(stocks) == 0 || len(s.batch.Seats) > 0; own != probe {
			started++
			if share.keyed() {
				s.keyed++
			}
			go func() {
				a, err := s.leaseFrom(ctx, s.partitions[i], batch, share, replies, stocks)
				s.outcomes <- outcome{a, i, probe, err}
			}()
		}
	}
	return started
}

func (s *clusterLease) take(o outcome) {
	if o.probe {
		s.probes--
	} else {
		s.pending--
	}
	own := s.shares[o.partition]
	if own.keyed() {
		s.keyed--
	}
	if o.err == nil {
		s.seats[o.partition] = o.seats
		if len(own.stocks) > 0 {
			served := o.level >= coordinator.SeatsLevel
			s.stocksServed, s.stocksIgnored = s.stocksServed || served, s.stocksIgnored || !served
		}
		s.clocks, s.result.Epochs = append(s.clocks, o.nowMs), append(s.result.Epochs, o.epoch)
	} else {
		s.failure = graver(s.failure, o.err)
	}
}

// graver keeps the first error, unless a later one fails the whole store.
func graver(first, next error) error {
	if first == nil || errors.Is(next, coordinator.ErrNewerFormat) {
		return next
	}
	return first
}

// grace is how long the other partitions have after o, so that a hung shard does not use
// up the caller's time. An empty batch loses little by leaving one out. Requests that have
// all been answered wait only briefly for the seats that came with them.
func (s *clusterLease) grace(ctx context.Context, o outcome, began time.Time) (time.Duration, bool) {
	deadline, ok := ctx.Deadline()
	if !ok || o.err != nil {
		return 0, false
	}
	first := len(s.clocks) == 1
	empty := len(s.batch.Requests)+len(s.batch.Seats)+len(s.batch.Stocks) == 0
	if first && empty || s.keyed == 0 && s.shares[o.partition].keyed() {
		return shortGrace(began, deadline), true
	}
	return time.Until(deadline) / 2, first
}

func shortGrace(began, deadline time.Time) time.Duration {
	return min(time.Until(deadline)/2, time.Since(began)+suspectAfter)
}
