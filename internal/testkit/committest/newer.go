package committest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func refuseNewerRecords(t *testing.T, store Store) {
	writer, bucket := store.Open(), Step(coordinator.TokenBucket, "key", 1, 1)
	Granted(t, writer, Need("key", 1, 1), 1)
	Steps(t, writer, bucket)
	sit(t, writer)
	store.SetVersions(9)

	reader := store.Open()
	for format, batch := range map[string]coordinator.Batch{
		"ledger record": {Requests: []coordinator.Request{Need("key", 1, 2)}},
		"seat roster":   {Seats: []coordinator.SeatRequest{fixtureSeat()}},
		"stock record":  {Stocks: []coordinator.StockRequest{bucket}},
	} {
		fleettest.Eventually(t, Patience, func(ctx context.Context) error {
			if _, err := reader.Lease(ctx, batch); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), format+" version 9") {
				return fmt.Errorf("a newer %s gave: %w", format, err)
			}
			return nil
		})
	}
}
