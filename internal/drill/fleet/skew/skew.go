// Package skew runs a coordinator whose clock disagrees with this machine's.
// One process's wall clock cannot be set alone, so a fleet makes every agent's
// clock wrong by moving the coordinator's instead.
package skew

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
)

// StartCoordinator serves policies from memory in this process, until the fleet
// closes, on a clock that is ahead by whole milliseconds. It returns the URL.
func StartCoordinator(f *fleet.Fleet, policies string, ahead time.Duration) (string, error) {
	set, err := policyfile.Parse("policies.yaml", []byte(policies))
	if err != nil {
		return "", err
	}
	addr, err := f.Addr()
	if err != nil {
		return "", err
	}
	log := slog.New(slog.DiscardHandler)
	guard, err := access.NewGuard(access.Config{}, log)
	if err != nil {
		return "", err
	}
	server, err := coordinatord.New(coordinatord.Config{
		Listen: serve.Config{Address: addr}, Guard: guard, FixedPolicies: set, Log: log,
		Open: func(context.Context) (coordinator.Backend, error) {
			return shifted{memcoord.New(), ahead.Milliseconds()}, nil
		},
	})
	if err != nil {
		return "", err
	}
	ctx, stop := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- server.Run(ctx) }()
	f.OnClose(func() error {
		stop()
		return <-ended
	})
	return server.URL(), nil
}

// shifted translates the times in leases, seats and stocks. A store has no calendar, so it does
// not mind where its windows start. Operators' reports are not translated.
type shifted struct {
	*memcoord.Coordinator
	aheadMs int64
}

func (s shifted) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if batch.EstimateMs != 0 {
		batch.EstimateMs -= s.aheadMs
	}
	batch.Requests = slices.Clone(batch.Requests)
	for i := range batch.Requests {
		batch.Requests[i].Window.StartMs -= s.aheadMs
		batch.Requests[i].Window.EndMs -= s.aheadMs
	}
	batch.Seats, batch.Stocks = s.shift(batch.Seats), slices.Clone(batch.Stocks)
	for i := range batch.Stocks {
		r := &batch.Stocks[i]
		r.Debts, r.Refunds, r.RefundByMs = shiftDebts(r.Debts, -s.aheadMs), shiftDebts(r.Refunds, -s.aheadMs), shiftTime(r.RefundByMs, -s.aheadMs)
	}
	result, err := s.Coordinator.Lease(ctx, batch)
	result.NowMs += s.aheadMs
	for i := range result.Replies {
		result.Replies[i].NowMs += s.aheadMs
	}
	for i := range result.Stocks {
		r := &result.Stocks[i]
		r.NowMs, r.Debts = r.NowMs+s.aheadMs, shiftDebts(r.Debts, s.aheadMs)
	}
	return result, err
}

func (s shifted) WatchSeats(ctx context.Context, watch coordinator.SeatWatch) ([]coordinator.SeatReply, error) {
	watch.Seats = s.shift(watch.Seats)
	return s.Coordinator.WatchSeats(ctx, watch)
}

func (s shifted) shift(seats []coordinator.SeatRequest) []coordinator.SeatRequest {
	seats = slices.Clone(seats)
	for i := range seats {
		seats[i].Window.StartMs -= s.aheadMs
		seats[i].Window.EndMs -= s.aheadMs
	}
	return seats
}

func shiftDebts(debts []coordinator.Debt, byMs int64) []coordinator.Debt {
	debts = slices.Clone(debts)
	for i := range debts {
		debts[i].BackAtMs = shiftTime(debts[i].BackAtMs, byMs)
	}
	return debts
}

// shiftTime leaves a time that is not set alone.
func shiftTime(atMs, byMs int64) int64 {
	if atMs == 0 {
		return 0
	}
	return atMs + byMs
}
