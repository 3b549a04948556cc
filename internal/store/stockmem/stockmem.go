// Package stockmem keeps stocks in memory, for the back ends that keep ledgers there.
//
// What a sweep deletes depends only on the records and the clock, and never on the order in
// which they were put. So a Raft node that loaded a snapshot counts the same keys as one
// that replayed the log.
package stockmem

import (
	"cmp"
	"iter"
	"math"
	"slices"
	"strings"

	"github.com/tidwall/btree"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

const (
	// sweepRecords bounds one call of Expire to a few milliseconds.
	sweepRecords = 2048
	// A request adds at most one key, so this keeps pace with any flood.
	sweepPerRequest = 2
)

// Stocks is empty as its zero value. It is not safe for concurrent use, but a snapshot is
// independent of its source. Its trees give memory back as they shrink, which a map would not.
type Stocks struct {
	// books is sorted by id, and none is empty.
	books []*book
	// firstIdleMs is no later than the idle time of any record.
	firstIdleMs int64
}

type book struct {
	id      coordinator.StockID
	records *btree.BTreeG[entry]
	// idle has each key of records, by its idle time.
	idle      *btree.BTreeG[idleKey]
	hasRoster bool
}

type entry struct {
	key    string
	record stockledger.Record
}

type idleKey struct {
	atMs int64
	key  string
}

func newBook(id coordinator.StockID) *book {
	id.Policy = strings.Clone(id.Policy)
	options := btree.Options{NoLocks: true}
	return &book{
		id:      id,
		records: btree.NewBTreeGOptions(func(a, b entry) bool { return a.key < b.key }, options),
		idle:    btree.NewBTreeGOptions(func(a, b idleKey) bool { return a.atMs < b.atMs || a.atMs == b.atMs && a.key < b.key }, options),
	}
}

func (s *Stocks) find(id coordinator.StockID) (index int, found bool) {
	return slices.BinarySearchFunc(s.books, id, func(b *book, id coordinator.StockID) int {
		return cmp.Or(strings.Compare(b.id.Policy, id.Policy), cmp.Compare(b.id.Algorithm, id.Algorithm), cmp.Compare(b.id.WindowMs, id.WindowMs))
	})
}

// Lease is [stockledger.Lease]. It first deletes a few idle keys of each request's stock, so
// that they do not count against the cap on keys.
func (s *Stocks) Lease(meta *ledger.Meta, batch *coordinator.Batch) []coordinator.StockReply {
	for i := 0; i < len(batch.Stocks) && s.firstIdleMs <= meta.ClockMs; i++ {
		if index, found := s.find(batch.Stocks[i].Stock); found {
			if _, spent := s.books[index].sweep(meta.ClockMs, sweepPerRequest); spent {
				s.books = slices.Delete(s.books, index, index+1)
			}
		}
	}
	return stockledger.Lease(meta, s, batch)
}

// Inspect is [stockledger.Inspect].
func (s *Stocks) Inspect(meta *ledger.Meta, r *coordinator.StockRequest, nowMs int64) stockledger.Usage {
	return stockledger.Inspect(meta, s.Stock(r.Stock, r.Key), s.Stock(r.Stock, stockledger.RosterKey), r, nowMs)
}

// Stock implements [stockledger.Records].
func (s *Stocks) Stock(id coordinator.StockID, key string) stockledger.Record {
	index, found := s.find(id)
	if !found {
		return ""
	}
	held, _ := s.books[index].records.Get(entry{key: key})
	return held.record
}

// CountStocks implements [stockledger.Records].
func (s *Stocks) CountStocks(id coordinator.StockID) int64 {
	index, found := s.find(id)
	if !found {
		return 0
	}
	count := int64(s.books[index].records.Len())
	if s.books[index].hasRoster {
		count--
	}
	return count
}

// PutStock implements [stockledger.Records].
func (s *Stocks) PutStock(id coordinator.StockID, key string, record stockledger.Record) {
	index, found := s.find(id)
	if !found {
		s.books = slices.Insert(s.books, index, newBook(id))
	}
	b, atMs := s.books[index], record.IdleAtMs()
	held, found := b.records.Get(entry{key: key})
	if !found {
		// The caller's key may be a slice of a large message.
		held.key = strings.Clone(key)
	}
	b.records.Set(entry{held.key, record})
	if wasMs := held.record.IdleAtMs(); !found || wasMs != atMs {
		b.idle.Delete(idleKey{wasMs, key})
		b.idle.Set(idleKey{atMs, held.key})
	}
	b.hasRoster = b.hasRoster || key == stockledger.RosterKey
	s.firstIdleMs = min(s.firstIdleMs, atMs)
}

// Expire deletes a bounded number of idle records, and every stock that has only idle ones.
func (s *Stocks) Expire(nowMs int64) {
	if nowMs < s.firstIdleMs {
		return
	}
	s.firstIdleMs = math.MaxInt64
	room := sweepRecords
	s.books = slices.DeleteFunc(s.books, func(b *book) bool {
		deleted, spent := b.sweep(nowMs, room)
		if room -= deleted; !spent {
			first, _ := b.idle.Min()
			s.firstIdleMs = min(s.firstIdleMs, first.atMs)
		}
		return spent
	})
}

// sweep deletes the records that have been idle longest. If all are idle it deletes none, as
// it is quicker to drop the spent book.
func (b *book) sweep(nowMs int64, most int) (deleted int, spent bool) {
	if last, _ := b.idle.Max(); last.atMs <= nowMs {
		return 0, true
	}
	for ; deleted < most; deleted++ {
		first, _ := b.idle.Min()
		if first.atMs > nowMs {
			break
		}
		b.idle.PopMin()
		b.records.Delete(entry{key: first.key})
		b.hasRoster = b.hasRoster && first.key != stockledger.RosterKey
	}
	return deleted, false
}

// Snapshot returns a copy, in time that does not depend on the number of keys.
func (s *Stocks) Snapshot() Stocks {
	snapshot := Stocks{firstIdleMs: s.firstIdleMs}
	for _, b := range s.books {
		snapshot.books = append(snapshot.books, &book{b.id, b.records.Copy(), b.idle.Copy(), b.hasRoster})
	}
	return snapshot
}

// All lists the stocks in order, each with its keys and records in order.
func (s *Stocks) All() iter.Seq2[coordinator.StockID, iter.Seq2[string, stockledger.Record]] {
	return func(yield func(coordinator.StockID, iter.Seq2[string, stockledger.Record]) bool) {
		for _, b := range s.books {
			if !yield(b.id, b.all) {
				return
			}
		}
	}
}

func (b *book) all(yield func(string, stockledger.Record) bool) {
	b.records.Scan(func(e entry) bool { return yield(e.key, e.record) })
}
