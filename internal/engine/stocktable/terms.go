package stocktable

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/part"
)

// terms are what one revision of the policy makes of a key. Most keys share them.
type terms struct {
	table          *Table
	settings       *meter.Settings
	size, refillUs int64
	// standing is the size that an allowance is a share of.
	standing int64
	blocked  bool
}

func (t *Table) newTerms(s *meter.Settings, limit, standing int64) *terms {
	return &terms{table: t, settings: s, size: s.Stock.Size(limit), refillUs: s.Stock.RefillUs(limit), standing: s.Stock.Size(standing)}
}

func (t *Table) termsOf(key string) *terms {
	usual := t.usual.Load()
	own := usual.settings.TermsOf(key)
	if limit := usual.settings.Stock.Limit; own.Limit == limit && own.Standing == limit && !own.Blocked {
		return usual
	}
	terms := t.newTerms(usual.settings, own.Limit, own.Standing)
	terms.blocked = own.Blocked
	return terms
}

// Revise implements [meter.Meter].
func (t *Table) Revise(s *meter.Settings) bool {
	t.changing.Lock()
	defer t.changing.Unlock()
	if s.Stock == nil || s.Stock.ID(s.Name) != t.usual.Load().settings.Stock.ID(s.Name) {
		return false
	}
	t.usual.Store(t.newTerms(s, s.Stock.Limit, s.Stock.Limit))
	t.desk.tick()
	t.ReviseKeys()
	return true
}

// ReviseKey implements [keyterms.Listener].
func (t *Table) ReviseKey(key string) {
	if e, found := t.entries.Load(key); found {
		e.revise()
	}
}

// ReviseKeys implements [keyterms.Listener].
func (t *Table) ReviseKeys() {
	for e := range t.each {
		e.revise()
	}
}

// Used implements [keyterms.Listener]. A stock has no window to report on.
func (*Table) Used(string, coordinator.Window) int64 { return 0 }

func (e *entry) revise() {
	e.mu.Lock()
	e.flags |= stale
	e.mu.Unlock()
	e.step(func(*part.Env) {})
}
