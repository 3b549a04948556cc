package uplink

import (
	"context"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// A watch is a series of short polls, so that a silent link does not hold one for long.
const watchWait = time.Second

// HasSeats reports whether the coordinator is of a kind that gives out seats.
func (u *Uplink) HasSeats() bool { return u.seating != nil }

// Sit makes a trip with seat requests. It has no replies if the coordinator ignored them.
func (u *Uplink) Sit(ctx context.Context, requests []coordinator.SeatRequest) (replies []coordinator.SeatReply, ok bool) {
	result, ok := u.coordinator.trip(ctx, coordinator.Batch{Seats: requests})
	return result.Seats, ok
}

// WatchSeats returns nil if it failed. That is no news of an outage, which leases find.
func (u *Uplink) WatchSeats(ctx context.Context, requests []coordinator.SeatRequest) []coordinator.SeatReply {
	ctx, cancel := context.WithTimeout(ctx, watchWait+u.Timeout())
	defer cancel()
	replies, err := u.seating.WatchSeats(ctx, coordinator.SeatWatch{Seats: requests, WaitMs: watchWait.Milliseconds()})
	if err != nil {
		return nil
	}
	return replies
}
