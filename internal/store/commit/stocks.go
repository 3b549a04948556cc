package commit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

// Stocks need level 2. Their ids begin with a letter, so they sort after every window's end
// and are never expired with one. An entry is deleted when it has nothing left to say.
//
//	stocks/<algorithm>/<window>/<bytes in the policy>:<policy>#       the count of keys, in decimal
//	stocks/<algorithm>/<window>/<bytes in the policy>:<policy>/<key>  a stockledger.Record
//
// Each record also has a mark; see idle.go.
const stocksDir = "stocks/"

func stockPrefix(id coordinator.StockID) string {
	return fmt.Sprintf("%s%d/%d/%d:%s", stocksDir, id.Algorithm, id.WindowMs, len(id.Policy), id.Policy)
}

// parseStockID undoes recordID and stockPrefix.
func parseStockID(stored string) (id coordinator.StockID, key string, ok bool) {
	numbers, rest, _ := strings.Cut(stored, ":")
	var length int
	if _, err := fmt.Sscanf(numbers, stocksDir+"%d/%d/%d", &id.Algorithm, &id.WindowMs, &length); err != nil || length < 0 || length >= len(rest) {
		return id, "", false
	}
	id.Policy = rest[:length]
	return id, rest[length+1:], true
}

// stock is the entries of one stock that a round needs.
type stock struct {
	tally
	entries map[string]*stockEntry
}

type stockEntry struct {
	id             string
	record, stored stockledger.Record
	err            error
	charged        bool
	// due has the marks that brought the entry into a sweep.
	due []string
	// named is set once the round has room for a request's changes to the entry.
	named bool
}

// includeStocks is includeRequests for stocks.
func (v *view) includeStocks(requests []coordinator.StockRequest) []coordinator.StockRequest {
	for i := 0; v.withSeats && i < len(requests); i++ {
		if v.full() {
			return requests[:i]
		}
		for _, key := range [...]string{stockledger.RosterKey, requests[i].Key} {
			if e := v.includeStockKey(requests[i].Stock, key); !e.named {
				// Its mark may move, which deletes one and puts another.
				e.named = true
				v.reserveMarks(e, 2)
			}
		}
	}
	return requests
}

func (v *view) includeStockKey(id coordinator.StockID, key string) *stockEntry {
	s := v.stocks[id]
	if s == nil {
		if v.stocks == nil {
			v.stocks = map[coordinator.StockID]*stock{}
		}
		s = &stock{tally: tally{prefix: stockPrefix(id)}, entries: map[string]*stockEntry{}}
		v.stocks[id] = s
		v.addID(s.countID())
	}
	e := s.entries[key]
	if e == nil {
		e = &stockEntry{id: recordID(s.prefix, key)}
		s.entries[key] = e
		v.addID(e.id)
	}
	return e
}

func (v *view) reserveMarks(e *stockEntry, count int) {
	v.unread += count
	v.idBytes += count * (markHeadBytes + len(e.id) + idOverheadBytes)
}

func (s *stock) load(values map[string][]byte) {
	s.loadCount(values)
	for key, e := range s.entries {
		e.stored, e.err, e.charged = "", nil, false
		if value, found := values[e.id]; found {
			e.stored, e.err = stockledger.Parse(key, value)
		}
		e.record = e.stored
	}
}

// chargeStock is chargeRequest for a stock.
func (v *view) chargeStock(r *coordinator.StockRequest) (int, error) {
	const (
		growthBytes = 288 // the headers of a key and a roster, an account, a recall, a slot and a count
		slotBytes   = 16
	)
	if !v.withSeats {
		return 0, nil
	}
	s := v.stocks[r.Stock]
	e, roster := s.entries[r.Key], s.entries[stockledger.RosterKey]
	bytes := growthBytes + slotBytes*len(r.Debts)
	for _, e := range [...]*stockEntry{e, roster} {
		if !e.charged {
			bytes, e.charged = bytes+len(e.stored), true
		}
	}
	return bytes, errors.Join(s.err, e.err, roster.err)
}

// Stock implements [stockledger.Records].
func (v *view) Stock(id coordinator.StockID, key string) stockledger.Record {
	return v.stocks[id].entries[key].record
}

// CountStocks implements [stockledger.Records].
func (v *view) CountStocks(id coordinator.StockID) int64 { return v.stocks[id].keys }

// PutStock implements [stockledger.Records].
func (v *view) PutStock(id coordinator.StockID, key string, record stockledger.Record) {
	s := v.stocks[id]
	e := s.entries[key]
	if e.record == "" && key != stockledger.RosterKey {
		s.keys++
	}
	e.record = record
}

// addChanges adds what differs from what was loaded. It names no id twice, which etcd refuses.
func (s *stock) addChanges(change *Change) {
	switch {
	case s.keys == s.storedKeys:
	case s.keys > 0:
		change.put(s.countID(), strconv.AppendInt(nil, s.keys, 10))
	default:
		change.Deleted = append(change.Deleted, s.countID())
	}
	for _, e := range s.entries {
		switch {
		case e.record == e.stored && len(e.due) == 0:
			continue
		case e.record == e.stored:
		case e.record == "":
			change.Deleted = append(change.Deleted, e.id)
		default:
			change.put(e.id, []byte(e.record))
		}
		before, after := markID(e.id, e.stored), markID(e.id, e.record)
		if after != "" && after != before {
			change.put(after, []byte{markVersion})
		}
		marks := e.due
		if before != "" && !slices.Contains(marks, before) {
			marks = append(slices.Clip(marks), before)
		}
		for _, mark := range marks {
			if mark != after {
				change.Deleted = append(change.Deleted, mark)
			}
		}
	}
}

func (s shelves) InspectStock(ctx context.Context, r *coordinator.StockRequest) (stockledger.Usage, error) {
	v := view{withSeats: true}
	v.includeStocks([]coordinator.StockRequest{*r})
	meta, snapshot, err := s.store.readFrom(ctx, s.driver.Read, v.ids)
	if err != nil {
		return stockledger.Usage{}, err
	}
	v.load(snapshot.Values)
	if _, err := v.chargeStock(r); err != nil {
		return stockledger.Usage{}, err
	}
	return stockledger.Inspect(&meta, v.Stock(r.Stock, r.Key), v.Stock(r.Stock, stockledger.RosterKey), r, snapshot.Now.UnixMilli()), nil
}

// cloneStocks copies requests with their lists.
func cloneStocks(requests []coordinator.StockRequest) []coordinator.StockRequest {
	requests = slices.Clone(requests)
	for i := range requests {
		r := &requests[i]
		r.Calls, r.Debts, r.Refunds = slices.Clone(r.Calls), slices.Clone(r.Debts), slices.Clone(r.Refunds)
	}
	return requests
}
