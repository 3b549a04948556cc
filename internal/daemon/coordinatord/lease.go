package coordinatord

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// callTimeout bounds a call to the store, whatever its caller's deadline.
const callTimeout = 10 * time.Second

// Lease serves a batch under the policies in force. It changes the batch's slices.
func (s *Server) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if err := batch.Validate(); err != nil {
		return coordinator.Result{}, err
	}
	needsTerms := len(batch.Requests)+len(batch.Seats)+len(batch.Stocks) > 0
	if needsTerms {
		if err := s.load(ctx); err != nil {
			return coordinator.Result{}, err
		}
	}
	rules, nowMs := s.rules.Load(), s.nowMs()
	// misfits maps each request that fits no policy to the total that its holder claims.
	misfits := map[int]int64{}
	for i := range batch.Requests {
		if have := batch.Requests[i].Have; !s.impose(rules, &batch.Requests[i], nowMs) {
			misfits[i] = have
		}
	}
	var unseated []int
	for i := range batch.Seats {
		if !s.imposeSeat(rules, &batch.Seats[i], nowMs) {
			unseated = append(unseated, i)
		}
	}
	stocks := len(batch.Stocks)
	var places []int
	batch.Stocks, places = s.imposeStocks(rules, batch.Stocks, nowMs)
	result, err := s.kinds.Lease(ctx, batch, s.leaseWitnessed)
	if err != nil {
		return coordinator.Result{}, err
	}
	result.Stocks = withMisfits(&result, places, stocks)
	if needsTerms {
		s.registry.Leased()
	}
	if slices.ContainsFunc(result.Replies, func(r coordinator.Reply) bool { return r.Awaited > 0 }) {
		s.recalls.lookNow()
	}
	for _, i := range unseated {
		if i < len(result.Seats) && result.Seats[i].Outcome == coordinator.Served {
			result.Seats[i].Outcome, result.Seats[i].Share = coordinator.WrongPolicy, 0
		}
	}
	for i, have := range misfits {
		switch reply := &result.Replies[i]; {
		case reply.Outcome == coordinator.Served && reply.Granted < have:
			reply.Outcome = coordinator.Retired
		case ledger.Applied(reply):
			// The total and the epoch stay in the reply, and show that the returns were taken.
			reply.Outcome = coordinator.WrongPolicy
		}
	}
	return result, nil
}

// leaseWitnessed shows the store the epochs on disk, and returns no grant before its epoch is there too.
func (s *Server) leaseWitnessed(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	const attempts = 3
	store, err := s.backend()
	if err != nil {
		return coordinator.Result{}, err
	}
	if s.config.TrustClock {
		batch.EstimateMs = 0
	} else if batch.EstimateMs == 0 {
		// A store keeps any reading that no estimate contradicts, so a new caller
		// or a probe must not come without one.
		batch.EstimateMs = s.health.estimateMs()
	}
	for range attempts {
		shown := s.witness.epochs()
		for _, epoch := range shown {
			if !slices.Contains(batch.Seen, epoch) {
				batch.Seen = append(batch.Seen, epoch)
			}
		}
		result, err := s.measured.Lease(ctx, store, batch, s.rules.Load().has)
		if err == nil {
			err = s.witnessLevel(store)
		}
		if err != nil {
			return coordinator.Result{}, err
		}
		recorded, err := s.witness.record(shown, result.Epochs)
		if err != nil {
			return coordinator.Result{}, err
		}
		if recorded {
			s.health.answered(result.NowMs)
			return result, nil
		}
	}
	return coordinator.Result{}, errors.New("the store's epoch keeps changing")
}
