package regional

import (
	"context"
	"maps"
	"math/rand/v2"
	"sync"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// Callers' clocks differ, so a finished window is kept this long: an overdraft
// count must not start again for one that is behind.
const keepFinishedMs = 10_000

// Memory is a [RegionalEscrow] for limiters in one process.
type Memory struct {
	epoch coordinator.Epoch

	mu      sync.Mutex
	books   map[ledger.BookID]*book
	sweptMs int64
	stocks  stockTable
	// records are the reservations, by when they end and then by name.
	records map[int64]map[string]Record
}

var (
	_ RegionalEscrow    = (*Memory)(nil)
	_ OverdraftRefunder = (*Memory)(nil)
	_ StockCounter      = (*Memory)(nil)
	_ ReservationKeeper = (*Memory)(nil)
)

type book struct {
	balances   map[string]*balance
	overdrafts map[string]int64
	draws      map[string]ledger.Record
}

type balance struct {
	Balance
	// carried was refunded, or refilled under holder ids that have retired. No more is
	// released than the present id was refilled with.
	carried int64
	record  ledger.Record
}

// NewMemory returns an empty escrow.
func NewMemory() *Memory {
	return &Memory{
		epoch: coordinator.NewEpoch(0, rand.Uint64()), books: map[ledger.BookID]*book{}, records: map[int64]map[string]Record{},
		stocks: stockTable{stocks: map[coordinator.StockID]map[string]*stockEntry{}},
	}
}

func newHolderID() coordinator.HolderID { return coordinator.HolderID(rand.Uint64() | 1) }

func (b *balance) limit() int64 { return b.carried + b.Refilled - b.Released }

func (b *balance) view() Balance {
	view := b.Balance
	view.Free, view.Holders = max(b.limit()-b.record.Out(), 0), int64(b.record.Holders())
	return view
}

func (m *Memory) open(id ledger.BookID, nowMs int64) *book {
	if max(nowMs-m.sweptMs, m.sweptMs-nowMs) >= 1000 {
		m.sweptMs = nowMs
		maps.DeleteFunc(m.books, func(id ledger.BookID, _ *book) bool { return id.Window.EndMs+keepFinishedMs <= nowMs })
		m.dropEndedRecords(nowMs)
		m.stocks.tick()
		m.stocks.sweep(sweepSlack)
	}
	if m.books[id] == nil {
		m.books[id] = &book{balances: map[string]*balance{}, overdrafts: map[string]int64{}, draws: map[string]ledger.Record{}}
	}
	return m.books[id]
}

func (m *Memory) find(id BalanceID) *balance {
	if found := m.books[ledger.BookID{Policy: id.Policy, Window: id.Window}]; found != nil {
		if b := found.balances[id.Key]; b != nil && b.Holder == id.Holder {
			return b
		}
	}
	return nil
}

// Lease implements [RegionalEscrow].
func (m *Memory) Lease(_ context.Context, nowMs int64, requests []coordinator.Request) ([]Grant, error) {
	if err := (&coordinator.Batch{Requests: requests}).Validate(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	grants := make([]Grant, len(requests))
	for i := range requests {
		grants[i] = m.lease(nowMs, requests[i])
	}
	return grants, nil
}

func (m *Memory) lease(nowMs int64, r coordinator.Request) Grant {
	if r.Window.EndMs <= nowMs {
		return Grant{Reply: coordinator.Reply{Outcome: coordinator.WindowOver, Epoch: m.epoch}}
	}
	balances := m.open(ledger.BookOf(&r), nowMs).balances
	b := balances[r.Key]
	if b == nil {
		if r.Terms.MaxKeys > 0 && int64(len(balances)) >= r.Terms.MaxKeys {
			return Grant{Reply: coordinator.Reply{Outcome: coordinator.TooManyKeys, Epoch: m.epoch}}
		}
		b = &balance{Balance: Balance{Holder: newHolderID()}}
		balances[r.Key] = b
	}
	// Claiming the present epoch retires a holder whose balance was dropped,
	// where a coordinator would take its word for what it has.
	r.Epoch, r.Advance, r.Weight, r.Spent, r.Terms.Limit = m.epoch, 0, 0, 0, b.limit()
	outBefore := b.record.Out()
	var reply coordinator.Reply
	b.record, reply = ledger.Step(b.record, &r, ledger.Moment{NowMs: nowMs, Epoch: m.epoch})
	if b.record.Out() > outBefore {
		b.MovedMs = nowMs
	}
	reply.NowMs = 0
	return Grant{Reply: reply, Balance: b.view()}
}

// Refill implements [RegionalEscrow].
func (m *Memory) Refill(_ context.Context, nowMs int64, refills []Refill) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i := range refills {
		if b := m.find(refills[i].BalanceID); b != nil {
			b.refill(nowMs, &refills[i].Reply)
		}
	}
	return nil
}

func (b *balance) refill(nowMs int64, reply *coordinator.Reply) {
	// Retiring here leaves room for several limits below 2^53.
	const retireAtTotal = 1 << 52
	b.RefilledMs, b.UpstreamOutcome, b.UpstreamFree = nowMs, reply.Outcome, reply.Free
	if reply.Outcome == coordinator.Served && reply.Granted >= b.Refilled {
		if reply.Granted > b.Refilled {
			b.MovedMs = nowMs
		}
		b.Refilled, b.Epoch = reply.Granted, reply.Epoch
	}
	if reply.Outcome == coordinator.Retired || b.Refilled >= retireAtTotal {
		b.carried = b.limit()
		b.Holder, b.Refilled, b.Released, b.Epoch = newHolderID(), 0, 0, 0
	}
}

// Release implements [RegionalEscrow].
func (m *Memory) Release(_ context.Context, _ int64, balances []BalanceID) ([]Balance, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	views := make([]Balance, len(balances))
	for i, id := range balances {
		if b := m.find(id); b != nil {
			b.Released += min(b.view().Free, b.Refilled-b.Released)
			views[i] = b.view()
		}
	}
	return views, nil
}

// Overdraw implements [RegionalEscrow].
func (m *Memory) Overdraw(_ context.Context, nowMs int64, o Overdraft) (Overdrawn, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if o.Window.EndMs <= nowMs {
		return Overdrawn{Epoch: m.epoch}, nil
	}
	counts := m.open(ledger.BookID{Policy: o.Policy, Window: o.Window}, nowMs).overdrafts
	left := max(o.Limit-counts[o.Key], 0)
	if o.Cost < 0 || o.Cost > left {
		return Overdrawn{Remaining: left, Epoch: m.epoch}, nil
	}
	counts[o.Key] += o.Cost
	return Overdrawn{Allowed: true, Remaining: left - o.Cost, Epoch: m.epoch}, nil
}

// RefundOverdraft implements [OverdraftRefunder].
func (m *Memory) RefundOverdraft(_ context.Context, _ int64, o Overdraft) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if found := m.books[ledger.BookID{Policy: o.Policy, Window: o.Window}]; found != nil && found.overdrafts[o.Key] > 0 && o.Cost > 0 {
		found.overdrafts[o.Key] -= min(o.Cost, found.overdrafts[o.Key])
	}
	return nil
}
