package sim

import (
	"slices"
	"strconv"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/seat"
)

// store is a coordinatord and its back end.
type store struct {
	world       *world
	meta        ledger.Meta
	books       ledger.Books
	incarnation int
	// lastEpoch is what coordinatord keeps on its own disk.
	lastEpoch coordinator.Epoch
	downUntil time.Duration
	// returns is the running sum that the ReturnsAsDeltas bug keeps.
	returns map[coordinator.HolderID]int64
}

// wipe loses everything, and leaves no sign in the store itself.
func (s *store) wipe() { s.meta, s.books = ledger.Meta{}, ledger.Books{} }

// rollBackAfter promotes, after a while, a replica that stopped following now.
func (s *store) rollBackAfter(lag time.Duration) {
	meta, books := s.meta.Clone(), s.books.Snapshot()
	s.world.after(lag, func() {
		s.meta, s.books = meta, *books
		s.incarnation++
	})
}

func (s *store) lease(batch coordinator.Batch) (coordinator.Result, bool) {
	w := s.world
	if w.now < s.downUntil {
		return coordinator.Result{}, false
	}
	batch.Seen = append(slices.Clone(batch.Seen), s.lastEpoch)
	batch.Requests = slices.Clone(batch.Requests)
	for i := range batch.Requests {
		batch.Requests[i].Terms.Limit = w.limit
		s.plantBug(&batch.Requests[i])
	}
	batch.Seats = s.imposeSeats(batch.Seats)
	if err := batch.Validate(); err != nil {
		w.report.Stuck = err.Error()
		return coordinator.Result{}, false
	}
	if w.bug == NoEpochs {
		batch.Seen = nil
	}
	s.meta.Raise(coordinator.NewestLevel)
	reading := ledger.Reading{NowMs: unixMs(w.now), Incarnation: strconv.Itoa(s.incarnation), Fresh: w.newEpoch()}
	if w.bug == ShortFence && s.meta.LostAtMs != 0 && s.meta.Epoch != 0 && s.meta.LostAtMs > unixMs(w.now)-w.policy.Terms.HorizonMs {
		s.meta.LostAtMs -= w.policy.Terms.HorizonMs + 500
	}
	var records ledger.Records = &s.books
	if w.bug == NoSetAside && len(batch.Requests) > 0 && batch.Requests[0].Spent == 0 {
		records = withoutRosters{&s.books}
	}
	result, err := ledger.Lease(&s.meta, records, &batch, reading)
	s.vetSeats(batch.Seats, result.Seats)
	s.books.Expire(s.meta.ClockMs)
	s.lastEpoch = s.meta.Epoch
	return result, err == nil
}

func (s *store) plantBug(r *coordinator.Request) {
	switch bug := s.world.bug; {
	case bug == NoFence:
		r.Terms.ResumeOnLoss = true
	case bug == NoSetAside && r.Spent == 0:
		r.Terms.SetAside = 0
	case bug == ReturnBeforeRemoving && r.Have > r.Returned:
		r.Returned++
	case bug == ReturnsAsDeltas:
		if s.returns == nil {
			s.returns = map[coordinator.HolderID]int64{}
		}
		r.Returned = min(r.Returned+s.returns[r.Holder], coordinator.MaxTotal)
		s.returns[r.Holder] = r.Returned
	}
}

// imposeSeats gives no share against a limit other than the coordinator's.
func (s *store) imposeSeats(seats []coordinator.SeatRequest) []coordinator.SeatRequest {
	seats = slices.Clone(seats)
	for i := range seats {
		r := &seats[i]
		if r.Terms.ResumeOnLoss = s.world.bug == NoFence || s.world.bug == SeatInFence; !s.knowsLimit(r) {
			r.Share = 0
		}
	}
	return seats
}

func (s *store) knowsLimit(r *coordinator.SeatRequest) bool {
	return r.Limits == seat.Digest(s.world.limit, nil, nil, false) || s.world.bug == StaleLimit
}

func (s *store) vetSeats(seats []coordinator.SeatRequest, replies []coordinator.SeatReply) {
	for i := range replies {
		if !s.knowsLimit(&seats[i]) && replies[i].Outcome == coordinator.Served {
			replies[i].Outcome, replies[i].Share = coordinator.WrongPolicy, 0
		}
	}
}

func (s *store) watch(seats []coordinator.SeatRequest) ([]coordinator.SeatReply, bool) {
	return ledger.Watch(&s.meta, &s.books, s.imposeSeats(seats), unixMs(s.world.now)), s.world.now >= s.downUntil
}

type withoutRosters struct{ *ledger.Books }

func (w withoutRosters) Get(book ledger.BookID, key string) ledger.Record {
	if book.Seats {
		return ""
	}
	return w.Books.Get(book, key)
}
