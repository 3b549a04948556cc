package uplink

import (
	"context"
	"fmt"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// KeepsReservations reports whether there is an escrow that can, in reach or not.
func (u *Uplink) KeepsReservations() bool {
	_, able := u.escrow.store.(regional.ReservationKeeper)
	return able
}

// Swap makes one trip to an escrow that keeps reservations, even if that is thought to be down.
func (u *Uplink) Swap(ctx context.Context, swaps ...regional.Swap) (records []regional.Record, err error) {
	x := u.escrow
	err = x.call(ctx, func(ctx context.Context, nowMs int64) (err error) {
		records, err = x.store.(regional.ReservationKeeper).Swap(ctx, nowMs, swaps)
		return err
	})
	if err == nil && len(records) != len(swaps) {
		err = fmt.Errorf("the escrow answered %d swaps with %d records", len(swaps), len(records))
	}
	if err != nil && ctx.Err() == nil && !u.Stopping() {
		x.conclude(u.ctx, []wallet.Request{{Request: coordinator.Request{Policy: "probe", Window: coordinator.Window{EndMs: 1}}}}, nil, err)
	}
	return records, err
}

// ViaEscrow makes one trip through the escrow, for requests that belong to no wallet.
func (u *Uplink) ViaEscrow(requests []wallet.Request) []wallet.Reply {
	return u.escrow.lease(u.ctx, requests)
}

// Lease makes one trip to the coordinator, for holders that belong to no wallet. It returns nil if there was no answer.
func (u *Uplink) Lease(ctx context.Context, requests []coordinator.Request) []coordinator.Reply {
	return u.coordinator.lease(ctx, requests)
}

// StepStock makes one trip for a holder that belongs to no meter. It returns nil if there was no answer.
func (u *Uplink) StepStock(request coordinator.StockRequest) *coordinator.StockReply {
	if u.Link().Down {
		return nil
	}
	result, _ := u.coordinator.trip(u.ctx, coordinator.Batch{Stocks: []coordinator.StockRequest{request}})
	if len(result.Stocks) != 1 {
		return nil
	}
	return &result.Stocks[0]
}
