package stockledger

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// Record is one key's stock, or a roster, in its stored form. It is immutable, so a
// snapshot can share it. The empty Record is one that does not exist.
//
// Format 1 is a version byte and then words of 8 bytes, little-endian. A header comes
// first, then the number of pairs, the pairs, and the rows.
//
//	key header     idleAtMs atMs owed progress withheld firstRecall recallUntilMs paidAtMs fenceMs
//	key pair       endMs amount
//	key row        holder step untilMs seenMs part spare granted charged most claim unmet demand region
//	roster header  idleAtMs fenceMs setAside pausedAtMs length dropped droppedUntilMs
//	roster pair    key untilMs
//	roster row     holder seat share settled untilMs goneAtMs
//
// progress is an IEEE 754 double.
type Record string

const (
	recordVersion = 1
	keyWords      = 10
	rosterWords   = 8
	accountWords  = 13
	sitterWords   = 6
	maxAccounts   = 1024
)

// key is a Record, opened.
type key struct {
	idleAtMs, atMs int64
	// fenceMs is the last fence before the record was written.
	fenceMs int64
	// owed is the pool's debt as of atMs. In a sliding window it is the sum of the slots.
	owed  stock.Owed
	slots []slot
	// paidAtMs is when a bucket's pool owes nothing, even if a lowered limit has slowed it.
	paidAtMs int64
	// withheld is what seats had at the last step, and so does not refill the pool.
	withheld int64
	recall   recall
	// accounts are in order of their last request.
	accounts []account
}

type slot struct{ endMs, amount int64 }

type account struct {
	holder                coordinator.HolderID
	step, untilMs, seenMs int64
	part, spare           int64
	// These answered the last step, and answer a repeat of it.
	granted, charged, most int64
	// claim is the part that it would like, and unmet the cost of its calls that did not fit.
	claim, unmet, demand int64
	region               uint32
}

// Parse checks the stored bytes of a key, or of a roster.
func Parse(key string, stored []byte) (Record, error) {
	if len(stored) > 0 && stored[0] > recordVersion {
		return "", fmt.Errorf("%w: stock record version %d, and this release reads up to %d", coordinator.ErrNewerFormat, stored[0], recordVersion)
	}
	record, headerWords, rowWords := Record(stored), int64(keyWords), int64(accountWords)
	if key == RosterKey {
		headerWords, rowWords = rosterWords, sitterWords
	}
	if words := int64(len(stored) / 8); len(stored)%8 == 1 && stored[0] == recordVersion && words >= headerWords {
		pairs := record.word(int(headerWords) - 1)
		if left := words - headerWords - 2*pairs; pairs >= 0 && pairs <= maxRecalls && left >= 0 && left%rowWords == 0 {
			return record, nil
		}
	}
	return "", errors.New("a stored stock record is damaged")
}

// IdleAtMs is the time from which the record says nothing, and may be deleted.
func (r Record) IdleAtMs() int64 {
	if r == "" {
		return 0
	}
	return r.word(0)
}

func (r Record) word(index int) int64 {
	return int64(binary.LittleEndian.Uint64([]byte(r[1+8*index : 9+8*index])))
}

// reader reads a record's words in order.
type reader struct {
	record Record
	index  int
}

func (r *reader) next() int64 {
	r.index++
	return r.record.word(r.index - 1)
}

func (r *reader) id() coordinator.HolderID { return coordinator.HolderID(r.next()) }
func (r *reader) more() bool               { return r.index < len(r.record)/8 }

func newRecord(rowWords int) []byte {
	return append(make([]byte, 0, 1+8*(keyWords+rowWords)), recordVersion)
}

func appendWords(out []byte, words ...int64) []byte {
	for _, word := range words {
		out = binary.LittleEndian.AppendUint64(out, uint64(word))
	}
	return out
}

func decodeKey(record Record) (k key) {
	if record == "" {
		return k
	}
	r := reader{record: record}
	k.idleAtMs, k.atMs, k.owed.Amount, k.owed.Progress = r.next(), r.next(), r.next(), math.Float64frombits(uint64(r.next()))
	k.withheld, k.recall, k.paidAtMs, k.fenceMs = r.next(), recall{r.next(), r.next()}, r.next(), r.next()
	for range r.next() {
		k.slots = append(k.slots, slot{r.next(), r.next()})
	}
	for r.more() {
		k.accounts = append(k.accounts, account{
			holder: r.id(), step: r.next(), untilMs: r.next(), seenMs: r.next(), part: r.next(), spare: r.next(), granted: r.next(),
			charged: r.next(), most: r.next(), claim: r.next(), unmet: r.next(), demand: r.next(), region: uint32(r.next()),
		})
	}
	return k
}

func (k *key) encode() Record {
	out := appendWords(newRecord(2*len(k.slots)+accountWords*len(k.accounts)),
		k.idleAtMs, k.atMs, k.owed.Amount, int64(math.Float64bits(k.owed.Progress)), k.withheld, k.recall.first, k.recall.untilMs, k.paidAtMs, k.fenceMs, int64(len(k.slots)))
	for _, s := range k.slots {
		out = appendWords(out, s.endMs, s.amount)
	}
	for _, a := range k.accounts {
		out = appendWords(out, int64(a.holder), a.step, a.untilMs, a.seenMs, a.part, a.spare, a.granted, a.charged, a.most, a.claim, a.unmet, a.demand, int64(a.region))
	}
	return Record(out)
}

func decodeRoster(record Record) *roster {
	if record == "" {
		return &roster{}
	}
	r := reader{record: record}
	seats := &roster{
		idleAtMs: r.next(), fenceMs: r.next(), setAside: r.next(), pausedAtMs: r.next(), length: r.next(), dropped: r.next(), droppedUntilMs: r.next(),
	}
	for range r.next() {
		seats.listed = append(seats.listed, listing{coordinator.KeyHash(r.next()), r.next()})
	}
	for r.more() {
		seats.sitters = append(seats.sitters, sitter{holder: r.id(), seat: r.id(), share: r.next(), settled: r.next(), untilMs: r.next(), goneAtMs: r.next()})
	}
	return seats
}

func (r *roster) encode() Record {
	out := appendWords(newRecord(2*len(r.listed)+sitterWords*len(r.sitters)),
		r.idleAtMs, r.fenceMs, r.setAside, r.pausedAtMs, r.length, r.dropped, r.droppedUntilMs, int64(len(r.listed)))
	for _, entry := range r.listed {
		out = appendWords(out, int64(entry.key), entry.untilMs)
	}
	for _, t := range r.sitters {
		out = appendWords(out, int64(t.holder), int64(t.seat), t.share, t.settled, t.untilMs, t.goneAtMs)
	}
	return Record(out)
}
