package regional

import (
	"context"
	"maps"

	"github.com/tranche/tranche/internal/protocol/ledger"
)

// Refunds stop here, so that a balance's limit stays below 2^53.
const mostCarried = 1 << 52

// Swap implements [ReservationKeeper].
func (m *Memory) Swap(_ context.Context, nowMs int64, swaps []Swap) ([]Record, error) {
	for i := range swaps {
		if err := swaps[i].Validate(nowMs); err != nil {
			return nil, err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.dropEndedRecords(nowMs)
	records := make([]Record, len(swaps))
	for i := range swaps {
		records[i] = m.swap(nowMs, &swaps[i])
		records[i].Epoch = m.epoch
	}
	return records, nil
}

func (m *Memory) dropEndedRecords(nowMs int64) {
	maps.DeleteFunc(m.records, func(endMs int64, _ map[string]Record) bool { return endMs+keepFinishedMs <= nowMs })
}

func (m *Memory) swap(nowMs int64, s *Swap) Record {
	if s.EndMs <= nowMs || s.Epoch != 0 && s.Epoch != m.epoch {
		return Record{}
	}
	record := m.records[s.EndMs][s.Name]
	switch {
	case record.Revision != s.Revision:
		return record
	case s.Data == "", s.Revision == 0 && len(m.records[s.EndMs]) >= MaxRecordsPerEnd:
		return Record{Revision: record.Revision}
	case m.records[s.EndMs] == nil:
		m.records[s.EndMs] = map[string]Record{}
	}
	record = Record{Revision: s.Revision + 1, Data: s.Data}
	m.records[s.EndMs][s.Name] = record
	if s.Refund > 0 && s.Window.EndMs > nowMs {
		balances := m.open(ledger.BookID{Policy: s.Policy, Window: s.Window}, nowMs).balances
		if balances[s.Key] == nil {
			balances[s.Key] = &balance{Balance: Balance{Holder: newHolderID()}}
		}
		b := balances[s.Key]
		b.carried, b.MovedMs = max(b.carried, min(b.carried+s.Refund, mostCarried)), nowMs
	}
	return record
}
