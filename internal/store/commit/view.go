package commit

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// A book's ids are "<end>/<length>/<bytes in the policy>:<policy>", then "#" for
// its count of keys or "/<key>" for a record. From level 2, "@/<key>" is a key in its
// book of seats. The end is padded so that ids sort by it. The version of this layout
// is the Postgres schema's, or in etcd's header.
func bookPrefix(id ledger.BookID) string {
	prefix := fmt.Sprintf("%016d/%d/%d:%s", id.Window.EndMs, id.Window.EndMs-id.Window.StartMs, len(id.Policy), id.Policy)
	if id.Seats {
		return prefix + "@"
	}
	return prefix
}

func recordID(bookPrefix, key string) string { return bookPrefix + "/" + key }

// expiredBefore sorts after the ids of every window that has ended, and before the rest.
func expiredBefore(clockMs int64) string { return fmt.Sprintf("%016d", clockMs+1) }

// view is the entries that a round needs. It implements [ledger.Records] and [stockledger.Records].
type view struct {
	// withSeats is false for a store at level 1, which has no rosters to read.
	withSeats bool
	books     map[ledger.BookID]*book
	stocks    map[coordinator.StockID]*stock
	ids       []string
	// unread counts the entries that may change without being read: marks, and a page in each book of seats.
	unread int
	// idBytes is what the ids add to a request.
	idBytes int
}

type book struct {
	tally
	entries map[string]*entry
	// seats is the book of seats that goes with a book of ledgers, once it is included.
	seats *book
}

// tally is the count of keys in a book or a stock.
type tally struct {
	prefix           string
	keys, storedKeys int64
	err              error
}

type entry struct {
	id             string
	record, stored ledger.Record
	err            error
	// charged is set once the record counts against the round's size.
	charged bool
}

func (t *tally) countID() string { return t.prefix + "#" }

func (t *tally) loadCount(values map[string][]byte) {
	t.storedKeys, t.err = parseCount(values[t.countID()])
	t.keys = t.storedKeys
}

// full reports whether the view has no room for another request or seat.
func (v *view) full() bool {
	return v.idBytes >= maxIDBytes || len(v.ids)+v.unread >= MaxEntries-spareEntries
}

// includeRequests adds what the first requests read to what will be loaded, and returns those that fit.
func (v *view) includeRequests(requests []coordinator.Request) []coordinator.Request {
	for i := range requests {
		if v.full() {
			return requests[:i]
		}
		v.includeKey(v.includeBook(ledger.BookOf(&requests[i])), requests[i].Key)
	}
	return requests
}

// includeSeats is includeRequests for seats.
func (v *view) includeSeats(seats []coordinator.SeatRequest) []coordinator.SeatRequest {
	for i := 0; v.withSeats && i < len(seats); i++ {
		if v.full() {
			return seats[:i]
		}
		b := v.includeBook(ledgersOf(&seats[i]))
		for _, key := range ledger.SeatReads(&seats[i]) {
			v.includeKey(b.seats, key)
		}
	}
	return seats
}

func ledgersOf(s *coordinator.SeatRequest) ledger.BookID {
	return ledger.BookID{Policy: s.Policy, Window: s.Window}
}

// includeBook adds the count of a book of ledgers, and its roster.
func (v *view) includeBook(id ledger.BookID) *book {
	if b := v.books[id]; b != nil {
		return b
	}
	b := v.addBook(id)
	v.addID(b.countID())
	if v.withSeats {
		id.Seats = true
		b.seats = v.addBook(id)
		v.includeKey(b.seats, ledger.RosterKey)
		v.unread++
	}
	return b
}

func (v *view) addBook(id ledger.BookID) *book {
	if v.books == nil {
		v.books = map[ledger.BookID]*book{}
	}
	b := &book{tally: tally{prefix: bookPrefix(id)}, entries: map[string]*entry{}}
	v.books[id] = b
	return b
}

func (v *view) includeKey(b *book, key string) {
	if b.entries[key] == nil {
		v.addID(b.addEntry(key).id)
	}
}

func (b *book) addEntry(key string) *entry {
	e := &entry{id: recordID(b.prefix, key)}
	b.entries[key] = e
	return e
}

func (v *view) addID(id string) {
	v.ids = append(v.ids, id)
	v.idBytes += len(id) + idOverheadBytes
}

// load replaces the view's contents. An unreadable entry keeps its error, so
// that it fails only the batches that name it.
func (v *view) load(values map[string][]byte) {
	for _, s := range v.stocks {
		s.load(values)
	}
	for id, b := range v.books {
		b.loadCount(values)
		for key, e := range b.entries {
			*e = entry{id: e.id}
			if value, found := values[e.id]; found {
				e.stored, e.err = ledger.Parse(id, key, value)
				e.record = e.stored
			}
		}
	}
}

func parseCount(stored []byte) (int64, error) {
	if stored == nil {
		return 0, nil
	}
	count, err := strconv.ParseInt(string(stored), 10, 64)
	if err != nil {
		return 0, errors.New("a stored count of keys is damaged")
	}
	return count, nil
}

// chargeRequest returns at most how many bytes of values a request adds to the round,
// or why it cannot be served.
func (v *view) chargeRequest(r *coordinator.Request) (int, error) {
	const growthBytes = 96 // a first account, its record's header and a count
	b := v.books[ledger.BookOf(r)]
	e := b.entries[r.Key]
	rosterBytes, rosterErr := b.chargeRoster()
	return growthBytes + e.charge(0) + rosterBytes, errors.Join(b.err, e.err, rosterErr)
}

// chargeSeat is chargeRequest for a seat.
func (v *view) chargeSeat(s *coordinator.SeatRequest) (int, error) {
	if !v.withSeats {
		return 0, nil
	}
	b := v.books[ledgersOf(s)]
	bytes, err := b.chargeRoster()
	for _, key := range ledger.SeatReads(s) {
		err = cmp.Or(err, b.seats.entries[key].err)
	}
	return bytes, errors.Join(b.err, err)
}

func (b *book) chargeRoster() (int, error) {
	const growthBytes = 48 // a sitter, or two recalls
	if b.seats == nil {
		return 0, nil
	}
	e := b.seats.entries[ledger.RosterKey]
	// The end of the list may move to a page, which has an id of its own.
	return growthBytes + e.charge(len(e.id)+idOverheadBytes), e.err
}

// charge returns the entry's size and extraBytes the first time, and then 0.
func (e *entry) charge(extraBytes int) int {
	if e.charged {
		return 0
	}
	e.charged = true
	return len(e.stored) + extraBytes
}

// Get implements [ledger.Records].
func (v *view) Get(id ledger.BookID, key string) ledger.Record {
	return v.books[id].entries[key].record
}

// Count implements [ledger.Records].
func (v *view) Count(id ledger.BookID) int64 { return v.books[id].keys }

// Put implements [ledger.Records].
func (v *view) Put(id ledger.BookID, key string, record ledger.Record) {
	b := v.books[id]
	e := b.entries[key]
	if e == nil {
		e = b.addEntry(key)
	}
	if e.record == "" && !id.Seats {
		b.keys++
	}
	e.record = record
}

// changed returns the entries that differ from what was loaded.
func (v *view) changed() Change {
	change := Change{IDs: make([]string, 0, len(v.ids)), Values: make([][]byte, 0, len(v.ids))}
	for _, b := range v.books {
		if b.keys != b.storedKeys {
			change.put(b.countID(), strconv.AppendInt(nil, b.keys, 10))
		}
		for _, e := range b.entries {
			if e.record != e.stored {
				change.put(e.id, []byte(e.record))
			}
		}
	}
	for _, s := range v.stocks {
		s.addChanges(&change)
	}
	return change
}
