package committest

import (
	"slices"
	"strconv"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const (
	// fixtureRecalls fills one page of a list, and leaves two entries in the roster.
	fixtureRecalls = 130
	fixtureShare   = coordinator.WholeLimit / 5
)

func needBesideSeats(key int, total int64) coordinator.Request {
	r := Need(strconv.Itoa(key), 2, total)
	r.Policy, r.Terms.SetAside = "seated", coordinator.WholeLimit/2
	return r
}

func fixtureSeat(cursors ...coordinator.Cursor) coordinator.SeatRequest {
	like := needBesideSeats(0, 0)
	return coordinator.SeatRequest{
		Policy: like.Policy, Window: like.Window, Holder: 1, Seat: 1, Share: fixtureShare, Cursors: cursors, Terms: like.Terms,
	}
}

func sit(t *testing.T, coord coordinator.GlobalCoordinator, cursors ...coordinator.Cursor) coordinator.SeatReply {
	t.Helper()
	result, err := coord.Lease(t.Context(), coordinator.Batch{Seats: []coordinator.SeatRequest{fixtureSeat(cursors...)}})
	fleettest.Must(t, err)
	return result.Seats[0]
}

// WriteSeats stores what every fixture of level 2 holds. The policy "seated" has one
// seat of a fifth, which has answered none of 130 recalls. Only the key "0" has credit out.
func WriteSeats(t *testing.T, coord coordinator.GlobalCoordinator) {
	t.Helper()
	sit(t, coord)
	requests := []coordinator.Request{needBesideSeats(0, Limit)}
	for key := 1; key < fixtureRecalls; key++ {
		r := needBesideSeats(key, Limit)
		r.Least = Limit
		requests = append(requests, r)
	}
	Send(t, coord, requests...)
}

// CheckSeats checks a coordinator whose store was loaded with what [WriteSeats] wrote.
func CheckSeats(t *testing.T, coord coordinator.Backend) {
	t.Helper()
	if level := Status(t, coord).Level; level != coordinator.SeatsLevel {
		t.Errorf("the store is at level %d", level)
	}
	usage, err := coord.Inspect(t.Context(), "seated", "0", century)
	if err != nil || usage.Out != 80 || !usage.Recalled || usage.SetAside != fixtureShare || usage.Seats != 1 {
		t.Errorf("Inspect gave %+v and %v", usage, err)
	}
	Order(t, coord, coordinator.LiftFence, "")
	want := make([]coordinator.KeyHash, fixtureRecalls)
	for key := range want {
		want[key] = ledger.HashOf(strconv.Itoa(key))
	}
	seat := sit(t, coord)
	if seat.Share != fixtureShare || !slices.Equal(seat.Lists[0].Keys, want) {
		t.Fatalf("the seat got %+v", seat)
	}
	last := needBesideSeats(fixtureRecalls-1, Limit)
	Granted(t, coord, last, 80)
	sit(t, coord, coordinator.Cursor{Epoch: seat.Lists[0].Epoch, Read: fixtureRecalls, Settled: fixtureRecalls})
	Granted(t, coord, last, Limit)
}
