package regional

import (
	"container/heap"
	"context"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

// A call deletes at most this many idle records beyond the number that it may add.
const sweepSlack = 1000

// DrawStocks implements [StockCounter].
func (m *Memory) DrawStocks(_ context.Context, _ int64, requests []coordinator.StockRequest) ([]StockDraw, error) {
	requests, err := stockledger.Draws(requests)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	nowMs := m.stocks.tick()
	m.stocks.sweep(2*len(requests) + sweepSlack)
	draws := make([]StockDraw, len(requests))
	for i, reply := range stockledger.Serve(&m.stocks, requests, &stockledger.Moment{NowMs: nowMs}) {
		draws[i] = StockDraw{StockReply: reply, Epoch: m.epoch}
	}
	return draws, nil
}

// stockTable implements [stockledger.Records], and has the clock that dates them.
type stockTable struct {
	began   time.Time
	clockMs int64
	stocks  map[coordinator.StockID]map[string]*stockEntry
	idle    idleOrder
}

type stockEntry struct {
	id     coordinator.StockID
	key    string
	record stockledger.Record
	// index is its place in the idleOrder.
	index int
}

// tick follows the monotonic clock, so that setting the wall clock refills nothing.
func (t *stockTable) tick() int64 {
	if t.began.IsZero() {
		t.began = time.Now()
	}
	t.clockMs = max(t.clockMs, t.began.Add(time.Since(t.began)).UnixMilli())
	return t.clockMs
}

func (t *stockTable) Stock(id coordinator.StockID, key string) stockledger.Record {
	if entry := t.stocks[id][key]; entry != nil {
		return entry.record
	}
	return ""
}

func (t *stockTable) PutStock(id coordinator.StockID, key string, record stockledger.Record) {
	if entry := t.stocks[id][key]; entry != nil {
		entry.record = record
		heap.Fix(&t.idle, entry.index)
		return
	}
	if t.stocks[id] == nil {
		t.stocks[id] = map[string]*stockEntry{}
	}
	entry := &stockEntry{id: id, key: key, record: record}
	t.stocks[id][key] = entry
	heap.Push(&t.idle, entry)
}

func (t *stockTable) CountStocks(id coordinator.StockID) int64 {
	count := int64(len(t.stocks[id]))
	if t.stocks[id][stockledger.RosterKey] != nil {
		count--
	}
	return count
}

func (t *stockTable) sweep(most int) {
	for ; most > 0 && len(t.idle) > 0 && t.idle[0].record.IdleAtMs() <= t.clockMs; most-- {
		entry := heap.Pop(&t.idle).(*stockEntry)
		if delete(t.stocks[entry.id], entry.key); len(t.stocks[entry.id]) == 0 {
			delete(t.stocks, entry.id)
		}
	}
}

// idleOrder is a [heap.Interface] with the first record to be idle on top.
type idleOrder []*stockEntry

func (o idleOrder) Len() int           { return len(o) }
func (o idleOrder) Less(i, j int) bool { return o[i].record.IdleAtMs() < o[j].record.IdleAtMs() }

func (o idleOrder) Swap(i, j int) {
	o[i], o[j] = o[j], o[i]
	o[i].index, o[j].index = i, j
}

func (o *idleOrder) Push(pushed any) {
	entry := pushed.(*stockEntry)
	entry.index, *o = len(*o), append(*o, entry)
}

func (o *idleOrder) Pop() any {
	last := len(*o) - 1
	entry := (*o)[last]
	(*o)[last], *o = nil, (*o)[:last]
	return entry
}
