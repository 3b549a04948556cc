package coordtest

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// seatingBackend is a back end that gives out seats.
type seatingBackend interface {
	coordinator.Admin
	coordinator.Seating
}

var seatChecks = []struct {
	name string
	run  func(*caller, seatingBackend)
}{
	{"shares stop at the set-aside", capsShares},
	{"a recalled key waits for each seat", waitsForSeats},
	{"holders of one seat share it", sharesOneSeat},
	{"a closed holder is not seated again", ignoresLateTake},
	{"reports are charged once, and recall", chargesReports},
	{"adopted credit is returned once", returnsAdopted},
	{"a long list is read in parts", pagesRecalls},
	{"the cap on keys recalls every key", recallsEveryKey},
	{"a full batch of seats is answered in order", answersManySeats},
	{"only open windows give shares", seatsInOpenWindows},
	{"a watch changes nothing", watchesWithoutChange},
	{"bad seats are refused", refusesBadSeats},
}

func returnsAdopted(c *caller, _ seatingBackend) {
	c.served(c.need(1, 60), 60, 40)
	r := c.need(2, 0)
	r.Adopts, r.Spent = true, 25
	c.served(r, 25, 40)
	r.Epoch = c.served(r, 25, 40).Epoch
	r.Have, r.Returned = 25, 25
	c.served(r, 25, 65)
	c.served(r, 25, 65)

	// The ledger does not know this holder, as if it had folded it.
	forgotten := r
	forgotten.Holder, forgotten.Have = 3, 0
	c.served(forgotten, 0, 65)

	r.Spent = limit
	c.served(r, 60, 65)
	r.Have, r.Returned = 60, 60
	c.served(r, 60, limit)
	first := c.need(1, 0)
	first.Returned = 60
	c.served(first, 60, limit)
}

func capsShares(c *caller, _ seatingBackend) {
	first := c.seated(1, 2*sixth)
	c.wantShare(c.seat(2, 2*sixth), 0)
	c.seated(3, sixth)
	first.Share = sixth
	c.wantShare(first, 2*sixth)
	first.Close = true
	c.wantShare(first, 0)
	c.wantShare(c.seat(2, 2*sixth), 2*sixth)
}

func (c *caller) wantUsage(admin coordinator.Admin, setAside int64, seats int, recalled bool) {
	c.t.Helper()
	usage, err := admin.Inspect(c.t.Context(), c.policy, "key", c.window)
	if err != nil || usage.SetAside != setAside || usage.Seats != seats || usage.Recalled != recalled {
		c.t.Fatalf("Inspect gave %+v and %v, want %d set aside for %d seats and recalled = %t", usage, err, setAside, seats, recalled)
	}
}

func waitsForSeats(c *caller, backend seatingBackend) {
	first, second := c.seated(1, tenth), c.seated(2, 2*tenth)
	c.wantUsage(backend, half, 2, false)
	c.granted(c.beside(10, 50), 50, false)
	reply := c.served(c.beside(10, limit), 70, 30)
	if !reply.Recalled || reply.Awaited != 30 {
		c.t.Fatalf("got %+v, want a recall that awaits 30", reply)
	}
	c.wantUsage(backend, 3*tenth, 2, true)
	late := c.seated(3, tenth)
	if c.sit(first); !slices.Equal(first.read, []coordinator.KeyHash{ledger.HashOf("key")}) || !slices.Equal(late.read, first.read) {
		c.t.Fatalf("an old seat read %x and a new one %x, want the key's hash", first.read, late.read)
	}
	c.granted(c.beside(10, limit), 70, true)
	c.granted(c.report(11, 4), 4, true)
	c.settle(first)
	c.granted(c.beside(10, limit), 76, true)
	c.wantUsage(backend, 2*tenth, 1, true)
	second.Close = true
	c.sit(second)
	c.served(c.beside(10, limit), 96, 0)
}

func sharesOneSeat(c *caller, _ seatingBackend) {
	first, second := c.seated(1, half), c.seat(2, tenth)
	second.Seat = first.Seat
	c.wantShare(second, half)
	c.granted(c.beside(10, limit), 50, true)
	c.sit(first)
	c.settle(first)
	c.granted(c.beside(10, limit), 50, true)
	c.sit(second)
	c.settle(second)
	c.granted(c.beside(10, limit), limit, true)
}

func ignoresLateTake(c *caller, _ seatingBackend) {
	s := c.seat(1, half)
	s.Close = true
	c.sit(s)
	s.Close = false
	c.wantShare(s, 0)
	c.granted(c.beside(10, limit), limit, true)
}

func chargesReports(c *caller, _ seatingBackend) {
	c.seated(1, half)
	c.granted(c.report(10, 30), 30, false)
	c.served(c.report(10, 20), 30, 70)
	refund := c.report(10, 30)
	refund.Returned = 10
	c.served(refund, 30, 80)
	c.granted(c.report(10, 60), 60, false)
	c.granted(c.report(10, 61), 61, true)
}

func pagesRecalls(c *caller, _ seatingBackend) {
	s := c.seated(1, half)
	var want []coordinator.KeyHash
	for _, count := range []int{100, coordinator.MaxBatchRequests} {
		requests := make([]coordinator.Request, count)
		for i := range requests {
			requests[i] = c.beside(10, limit)
			requests[i].Key = strings.Repeat("k", 200) + strconv.Itoa(len(want))
			want = append(want, ledger.HashOf(requests[i].Key))
		}
		var length int64
		for _, list := range c.sit(s, requests...).Lists {
			length += list.Length
		}
		if length != int64(len(want)) {
			c.t.Fatalf("a seat sent with the recalls saw %d of %d", length, len(want))
		}
	}
	late := c.seat(2, half)
	late.Seat = s.Seat
	slices.Sort(want)
	for _, reader := range []*sitter{s, late} {
		for before := -1; before < len(reader.read); c.sit(reader) {
			before = len(reader.read)
		}
		if slices.Sort(reader.read); !slices.Equal(reader.read, want) {
			c.t.Errorf("holder %d read %d entries, which are not the %d recalled", reader.Holder, len(reader.read), len(want))
		}
	}
}

func recallsEveryKey(c *caller, _ seatingBackend) {
	s := c.seated(1, half)
	// A partitioned store may count the keys of each partition apart.
	requests := make([]coordinator.Request, 200)
	for i := range requests {
		requests[i] = c.beside(10, 1)
		requests[i].Key, requests[i].Terms.MaxKeys = strconv.Itoa(i), 1
	}
	refused := slices.IndexFunc(c.send(requests...).Replies, func(r coordinator.Reply) bool { return r.Outcome == coordinator.TooManyKeys })
	if c.sit(s); refused < 0 || !slices.Contains(s.read, coordinator.EveryKey) {
		c.t.Fatalf("request %d was refused, and the seat read %x", refused, s.read)
	}
	report := c.report(11, 3)
	report.Key, report.Terms.MaxKeys = requests[refused].Key, 1
	c.granted(report, 3, true)
}

func answersManySeats(c *caller, backend seatingBackend) {
	seats := make([]coordinator.SeatRequest, coordinator.MaxBatchSeats)
	for i := range seats {
		seats[i] = c.seat(1, int64(i+1)).SeatRequest
		seats[i].Policy += strings.Repeat("p", 900) + strconv.Itoa(i)
	}
	result, err := c.coord.Lease(c.t.Context(), coordinator.Batch{Seats: seats})
	if err != nil || len(result.Seats) != len(seats) {
		c.t.Fatalf("%d seats got %d replies; error %v", len(seats), len(result.Seats), err)
	}
	watched := c.watchUntil(backend, seats, func(replies []coordinator.SeatReply) bool { return replies[len(seats)-1].Seated })
	for i := range seats {
		if result.Seats[i].Share != seats[i].Share || watched[i].Share != seats[i].Share {
			c.t.Fatalf("seat %d got %+v, and from a watch %+v", i, result.Seats[i], watched[i])
		}
	}
}

func seatsInOpenWindows(c *caller, backend seatingBackend) {
	past, future := c.seat(1, sixth), c.seat(1, sixth)
	past.Window.EndMs = c.window.StartMs + 1
	future.Window = coordinator.Window{StartMs: c.window.EndMs, EndMs: c.window.EndMs + hourMs}
	held := c.seated(2, sixth)
	c.order(backend, coordinator.SetFence, c.policy)
	for s, want := range map[*sitter]coordinator.Outcome{
		past: coordinator.WindowOver, future: coordinator.TooEarly, held: coordinator.Fenced, c.seat(3, sixth): coordinator.Fenced,
	} {
		if reply := c.sit(s); reply.Outcome != want || reply.Share != 0 || reply.Seated != (s == held) {
			c.t.Errorf("holder %d got %+v, want %q and no share", s.Holder, reply, want)
		}
	}
	c.order(backend, coordinator.LiftFence, c.policy)
}

// watchUntil repeats a watch, which a replica may answer from an earlier state.
func (c *caller) watchUntil(store coordinator.Seating, seats []coordinator.SeatRequest, done func([]coordinator.SeatReply) bool) []coordinator.SeatReply {
	c.t.Helper()
	for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		replies, err := store.WatchSeats(c.t.Context(), coordinator.SeatWatch{Seats: seats})
		if err != nil || len(replies) != len(seats) {
			c.t.Fatalf("a watch of %d seats got %d replies; error %v", len(seats), len(replies), err)
		}
		if done(replies) {
			return replies
		}
		if time.Since(began) > 10*time.Second {
			c.t.Fatalf("a watch still gives %+v", replies[0])
		}
	}
}

func watchesWithoutChange(c *caller, backend seatingBackend) {
	s := c.seated(1, 3*tenth)
	c.granted(c.beside(10, limit), 70, true)
	s.Close = true
	replies := c.watchUntil(backend, []coordinator.SeatRequest{s.SeatRequest, c.seat(2, tenth).SeatRequest}, func(replies []coordinator.SeatReply) bool {
		return slices.ContainsFunc(replies[0].Lists, func(list coordinator.Recalls) bool { return slices.Contains(list.Keys, ledger.HashOf("key")) })
	})
	if replies[1].Seated {
		c.t.Errorf("a watch gave a seat: %+v", replies[1])
	}
	c.granted(c.beside(10, limit), 70, true)
	c.seated(3, 2*tenth)
}

func refusesBadSeats(c *caller, backend seatingBackend) {
	seats := []coordinator.SeatRequest{c.seat(1, coordinator.WholeLimit+1).SeatRequest}
	_, leaseErr := c.coord.Lease(c.t.Context(), coordinator.Batch{Seats: seats})
	_, watchErr := backend.WatchSeats(c.t.Context(), coordinator.SeatWatch{Seats: seats})
	if !errors.Is(leaseErr, coordinator.ErrInvalid) || !errors.Is(watchErr, coordinator.ErrInvalid) {
		c.t.Errorf("a share above the whole gave %v, and in a watch %v", leaseErr, watchErr)
	}
}
