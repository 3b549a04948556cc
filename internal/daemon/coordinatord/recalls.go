package coordinatord

import (
	"context"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

const (
	// A caller that knows nothing of recalls waits here for seats to answer, for well
	// under its default time-out of 500 ms.
	recallPatience = 300 * time.Millisecond
	recallPause    = 20 * time.Millisecond
)

// LeaseThroughRecalls is Lease for a caller of release 1, which would not ask again for awaited
// credit, and knows no caps.
func (s *Server) LeaseThroughRecalls(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if len(batch.Requests) > 0 {
		if err := s.load(ctx); err != nil {
			return coordinator.Result{}, err
		}
	}
	barred := s.barFromCapped(batch.Requests)
	requests := slices.Clone(batch.Requests)
	result, err := s.Lease(ctx, batch)
	if err != nil {
		return result, err
	}
	fenceBarred(barred, requests, result.Replies)
	batch.Seats, batch.Stocks = nil, nil
	for deadline := time.Now().Add(recallPatience); ; {
		var short []int
		batch.Requests = nil
		for i, reply := range result.Replies {
			if reply.Awaited > 0 && reply.Granted < requests[i].Need {
				short, batch.Requests = append(short, i), append(batch.Requests, requests[i])
			}
		}
		if len(short) == 0 {
			return result, nil
		}
		var again coordinator.Result
		if time.Now().Before(deadline) && pause.For(ctx, recallPause) {
			again, _ = s.Lease(ctx, batch) // After a failure the replies so far still stand.
		}
		for n, i := range short {
			reply := &result.Replies[i]
			if again.Replies != nil && again.Replies[n].Outcome == coordinator.Served && again.Replies[n].Epoch == reply.Epoch {
				*reply = again.Replies[n]
			} else {
				// The caller then denies the call as over the limit, and not as an outage.
				reply.Free, reply.Awaited = reply.Free-reply.Awaited, 0
			}
		}
	}
}

// WatchSeats implements [coordinator.Seating] under the policies in force. It changes the watch's slice.
func (s *Server) WatchSeats(ctx context.Context, watch coordinator.SeatWatch) ([]coordinator.SeatReply, error) {
	if err := watch.Validate(); err != nil {
		return nil, err
	}
	backend, err := s.backend()
	if err != nil {
		return nil, err
	}
	store, hasSeats := backend.(coordinator.Seating)
	if !hasSeats {
		return nil, nil
	}
	if err := s.receiveAgent(ctx, true); err != nil {
		return nil, err
	}
	rules, nowMs := s.rules.Load(), s.nowMs()
	for i := range watch.Seats {
		s.imposeSeat(rules, &watch.Seats[i], nowMs)
	}
	replies, err := readSeats(ctx, store, watch.Seats)
	if err != nil || hasNews(watch.Seats, replies) || watch.WaitMs == 0 {
		return replies, err
	}
	news, leave := s.recalls.await(store, watch.Seats)
	defer leave()
	select {
	case <-news:
		return readSeats(ctx, store, watch.Seats)
	case <-time.After(time.Duration(watch.WaitMs) * time.Millisecond):
	case <-s.stopping:
	case <-ctx.Done():
	}
	return replies, nil
}

func readSeats(ctx context.Context, store coordinator.Seating, seats []coordinator.SeatRequest) ([]coordinator.SeatReply, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	return store.WatchSeats(ctx, coordinator.SeatWatch{Seats: seats})
}

func hasNews(seats []coordinator.SeatRequest, replies []coordinator.SeatReply) bool {
	for i := range replies {
		if ledger.IsNews(&seats[i], &replies[i]) {
			return true
		}
	}
	return false
}
