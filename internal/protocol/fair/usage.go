package fair

import "github.com/tranche/tranche/coordinator"

// count notes a cost that was admitted or, if it is negative, refunded. A tenant with its own
// entry adds it up there, so that a check does not call the recorder.
func (m *Member) count(t *tenant, name string, a *account, cost int64) {
	if a == m.credit.present && t.name == name {
		t.unrecorded += cost
	} else {
		m.record(name, a.Window, cost)
	}
}

// recordUsage hands over what the entries have added up in the present window.
func (m *Member) recordUsage() {
	for _, t := range m.table.tenants {
		m.record(t.name, m.window, t.unrecorded)
		t.unrecorded = 0
	}
}

func (m *Member) record(name string, window coordinator.Window, cost int64) {
	if cost != 0 && m.policy.Recorder != nil {
		m.policy.Recorder.Record(name, window, cost)
	}
}

// Used returns what the member remembers admitting for a tenant in a window, less refunds.
func (m *Member) Used(name string, window coordinator.Window) int64 {
	if window != m.window {
		return 0
	}
	if t := m.table.byName[name]; t != nil {
		m.recallLoans(t)
		return m.paidBy(t)
	}
	return m.table.overflowSpends[IDOf(name)]
}

// paidBy is what an entry has used in the present window, without its waiting calls.
func (m *Member) paidBy(t *tenant) int64 {
	paid := t.used
	for c := range m.waiting.All {
		if c.tenant == t && c.account == m.credit.present {
			paid -= c.cost
		}
	}
	return paid
}
