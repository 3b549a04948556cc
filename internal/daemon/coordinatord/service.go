package coordinatord

import (
	"context"
	"time"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/internal/store/board"
)

const (
	maxWatchWaitMs = 10_000
	maxReadBytes   = 32 << 20
)

// coordinatorService implements CoordinatorService.
type coordinatorService struct{ *Server }

func (s coordinatorService) Lease(ctx context.Context, request *tranchev1.LeaseRequest) (*tranchev1.LeaseResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	batch := wire.DecodeBatch(request)
	if err := s.receiveAgent(ctx, len(batch.Requests)+len(batch.Seats)+len(batch.Stocks) > 0); err != nil {
		return nil, wire.EncodeError(err)
	}
	lease := s.Server.Lease
	if !request.FollowsRecalls {
		lease = s.LeaseThroughRecalls
	}
	result, err := lease(ctx, batch)
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	return wire.EncodeResult(&result), nil
}

func (s coordinatorService) WatchSeats(ctx context.Context, request *tranchev1.WatchSeatsRequest) (*tranchev1.WatchSeatsResponse, error) {
	watch := coordinator.SeatWatch{Seats: wire.DecodeSeats(request.Seats), WaitMs: min(max(request.WaitMs, 0), maxWatchWaitMs)}
	replies, err := s.Server.WatchSeats(ctx, watch)
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	return &tranchev1.WatchSeatsResponse{Seats: wire.EncodeSeatReplies(replies)}, nil
}

func (s coordinatorService) Exchange(ctx context.Context, request *tranchev1.ExchangeRequest) (*tranchev1.ExchangeResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	store, err := s.backend()
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	notices, err := store.Exchange(ctx, wire.DecodeExchange(request))
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	return wire.EncodeNotices(notices), nil
}

func (s coordinatorService) ExchangeAll(ctx context.Context, request *tranchev1.ExchangeAllRequest) (*tranchev1.ExchangeAllResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	exchanges := wire.DecodeExchanges(request)
	if err := coordinator.ValidateExchanges(exchanges); err != nil {
		return nil, wire.EncodeError(err)
	}
	store, err := s.backend()
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	answers, err := board.Each(ctx, store, exchanges)
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	dropExcess(answers)
	return wire.EncodeAnswers(answers), nil
}

// dropExcess fails the reads that come after maxReadBytes, or a batch that read one large
// topic many times would be encoded at many times the board's size. The reads that are
// kept need only news on their next visit, which leaves room for the others.
func dropExcess(answers []*coordinator.Notices) {
	bytes := 0
	for i, notices := range answers {
		switch {
		case notices == nil || len(notices.Notes) == 0:
		case bytes >= maxReadBytes:
			answers[i] = nil
		default:
			for _, note := range notices.Notes {
				bytes += len(note.Name) + len(note.Body)
			}
		}
	}
}

func (s coordinatorService) WatchPolicies(ctx context.Context, request *tranchev1.WatchPoliciesRequest) (*tranchev1.WatchPoliciesResponse, error) {
	if err := s.loadPolicies(ctx); err != nil {
		return nil, wire.EncodeError(err)
	}
	rules := s.rules.Load()
	if err := s.receiveAgent(ctx, request.Digest != "" && request.Digest != rules.set.Digest); err != nil {
		return nil, wire.EncodeError(err)
	}
	if rules.set.Digest == request.Digest {
		select {
		case <-rules.replaced:
		case <-time.After(time.Duration(min(max(request.WaitMs, 0), maxWatchWaitMs)) * time.Millisecond):
		case <-s.stopping:
		case <-ctx.Done():
		}
	}
	return &tranchev1.WatchPoliciesResponse{Digest: s.rules.Load().set.Digest}, nil
}

func (s coordinatorService) GetPolicies(ctx context.Context, _ *tranchev1.GetPoliciesRequest) (*tranchev1.GetPoliciesResponse, error) {
	if err := s.receiveAgent(ctx, false); err != nil {
		return nil, wire.EncodeError(err)
	}
	rules := s.rules.Load()
	return &tranchev1.GetPoliciesResponse{Digest: rules.set.Digest, Document: rules.document}, nil
}
