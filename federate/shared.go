package federate

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/regional"
)

var (
	errExpired   = fmt.Errorf("%w: it was never issued, was settled long ago, or expired after %v", ErrUnknownReservation, reservationLifetime)
	errOtherEra  = fmt.Errorf("%w: it is from another escrow, or this one has lost its state since, and it stays spent", ErrUnknownReservation)
	errNoKeeper  = fmt.Errorf("%w: it is kept in an escrow, and this process has none that keeps reservations", ErrUnknownReservation)
	errContested = fmt.Errorf("%w: too many calls are changing the reservation at once", ErrUnavailable)
)

// A call gives up after losing this many races for one reservation.
const mostRaces = 100

// stored is a reservation in the escrow, as last read or written. One goroutine uses it at a time.
type stored struct {
	group    *Group
	id       regional.RecordID
	revision int64
	booking.Booking
	races int
}

func (g *Group) readStored(ctx context.Context, id regional.RecordID) (*stored, error) {
	switch {
	case !g.uplink.KeepsReservations():
		return nil, errNoKeeper
	case g.uplink.Stopped():
		return nil, ErrClosed
	}
	s := &stored{group: g, id: id}
	return s, s.exchange(ctx, regional.Swap{RecordID: id})
}

// exchange sends a swap, and takes the answer. A swap can be repeated, so it gets a second try.
func (s *stored) exchange(ctx context.Context, swap regional.Swap) error {
	records, err := s.group.uplink.Swap(ctx, swap)
	if err != nil && ctx.Err() == nil {
		records, err = s.group.uplink.Swap(ctx, swap)
	}
	switch {
	case err == nil:
		return s.accept(&records[0])
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return fmt.Errorf("%w: the escrow that keeps the reservation did not answer: %w", ErrUnavailable, err)
}

func (s *stored) accept(record *regional.Record) error {
	switch {
	case record.Epoch != s.id.Epoch:
		return errOtherEra
	case record.Revision == 0:
		return errExpired
	case record.Revision == s.revision:
		return nil
	}
	b, err := booking.Decode(record.Data)
	if err == nil {
		s.revision, s.Booking = record.Revision, b
	}
	return err
}

// write stores next unless another write has come first, and either way brings s up to date. After
// an error it may have been stored. The first credit's refund is made in the write that makes it due.
func (s *stored) write(ctx context.Context, next *booking.Booking) (made bool, err error) {
	if s.races >= mostRaces {
		return false, errContested
	}
	swap, mark := regional.Swap{RecordID: s.id, Revision: s.revision}, rand.Uint32()|1
	if len(next.Credits) > 0 {
		if c := &next.Credits[0]; c.Way == booking.ToBalance && next.Due(c) {
			swap.Refund, swap.Policy, swap.Key, swap.Window, c.Done = next.Refund(c), c.Policy, c.Key, c.Window, true
			s.group.balances.watch(c, s.group.uplink.Now())
		}
	}
	next.Sign(swap.Revision+1, mark)
	swap.Data = next.Encode()
	if err := s.exchange(ctx, swap); err != nil {
		return false, err
	}
	if made = s.Signed(swap.Revision+1, mark); made {
		s.races = 0
	} else {
		s.races++
	}
	return made, nil
}

// update makes a change, again after each lost race, for as long as change says that one is needed.
func (s *stored) update(ctx context.Context, change func(next *booking.Booking) (needed bool)) (made bool, err error) {
	for !made && err == nil {
		next := s.Clone()
		if !change(&next) {
			break
		}
		made, err = s.write(ctx, &next)
	}
	return made, err
}

func (s *stored) expired() bool {
	return !s.Settled() && s.group.uplink.EarliestMs() >= s.OpenedMs+reservationLifetime.Milliseconds()
}
