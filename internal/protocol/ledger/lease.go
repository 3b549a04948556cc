package ledger

import "github.com/tranche/tranche/coordinator"

// BookID names one policy's ledgers in one window, or with Seats, the roster and
// the recalls that go with them.
type BookID struct {
	Policy string
	Window coordinator.Window
	Seats  bool
}

// BookOf returns the book that holds the request's ledger.
func BookOf(r *coordinator.Request) BookID { return BookID{Policy: r.Policy, Window: r.Window} }

// Parse checks the stored bytes of a key in either kind of book.
func Parse(book BookID, key string, stored []byte) (Record, error) {
	if book.Seats {
		return ParseSeats(key, stored)
	}
	return ParseRecord(stored)
}

// Records is a store's ledgers, as seen inside one atomic step.
type Records interface {
	// Get returns the empty Record for a key that has none. A batch reads its
	// requests' ledgers and their windows' [RosterKey], and what [SeatReads] lists.
	Get(book BookID, key string) Record
	// Put may add a key to a book of seats that was not read first.
	Put(book BookID, key string, record Record)
	// Count is the number of keys with a record in a book of ledgers.
	Count(book BookID) int64
}

// Lease applies a valid batch. After an error nothing has changed.
func Lease(meta *Meta, records Records, batch *coordinator.Batch, reading Reading) (coordinator.Result, error) {
	if err := meta.Observe(reading, batch.Seen, batch.EstimateMs); err != nil {
		return coordinator.Result{}, err
	}
	p := newPass(meta, records, Moment{NowMs: meta.ClockMs, Epoch: meta.Epoch, Region: meta.contact(batch.Region)})
	result := coordinator.Result{
		NowMs:   p.at.NowMs,
		Epochs:  []coordinator.Epoch{p.at.Epoch},
		Replies: make([]coordinator.Reply, len(batch.Requests)),
	}
	for i := range batch.Requests {
		result.Replies[i] = p.lease(&batch.Requests[i])
	}
	for i := range batch.Seats {
		result.Seats = append(result.Seats, p.sit(&batch.Seats[i]))
	}
	p.saveRosters()
	return result, nil
}

// pass is one batch on its way through the records.
type pass struct {
	records  Records
	at       Moment
	fences   coordinator.Status
	hasSeats bool
	rosters  []*roster
}

func newPass(meta *Meta, records Records, at Moment) pass {
	return pass{records: records, at: at, hasSeats: meta.HasSeats(), fences: coordinator.Status{LostAtMs: meta.LostAtMs, Orders: meta.Orders}}
}

func (p *pass) fenced(book BookID, terms coordinator.Terms) bool {
	return book.Window.StartMs < p.fences.FencedBeforeMs(book.Policy, terms)
}

func (p *pass) lease(r *coordinator.Request) coordinator.Reply {
	at := p.at
	refuse := func(outcome coordinator.Outcome) coordinator.Reply {
		return coordinator.Reply{Outcome: outcome, Limit: r.Terms.Limit, NowMs: at.NowMs, Epoch: at.Epoch}
	}
	switch aheadMs := r.Window.StartMs - at.NowMs; {
	case r.Window.EndMs <= at.NowMs:
		return refuse(coordinator.WindowOver)
	case aheadMs > r.Terms.HorizonMs, aheadMs > 0 && r.OnlyIfCurrent:
		return refuse(coordinator.TooEarly)
	}
	book := BookOf(r)
	at.Fenced = p.fenced(book, r.Terms)
	before := p.records.Get(book, r.Key)
	place, plain := before.splitRecall()
	// No seat covers a fair policy's budget.
	var seats *seatsClaim
	if r.Key != "" {
		if roster := p.openRoster(book, r.Terms); roster != nil {
			seats = &seatsClaim{roster: roster, key: r.Key, limit: r.Terms.Limit, place: place, nowMs: at.NowMs}
		}
	}
	if seats == nil && r.Spent > 0 && (!r.Adopts || !p.hasSeats) {
		unreported := *r
		r, unreported.Spent = &unreported, 0
	}
	if before == "" && r.Terms.MaxKeys > 0 && p.records.Count(book) >= r.Terms.MaxKeys {
		if seats != nil {
			seats.roster.recallEveryKey(at.NowMs)
		}
		if r.Spent == 0 {
			return refuse(coordinator.TooManyKeys)
		}
	}
	after, reply := step(plain, r, at, seats)
	if seats != nil {
		seats.describe(&reply)
		place = seats.place
	}
	if after = after.withRecall(place); after != before {
		p.records.Put(book, r.Key, after)
	}
	return reply
}
