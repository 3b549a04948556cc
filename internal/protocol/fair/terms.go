package fair

import (
	"time"

	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// Knows reports whether a node has its own entry or branch. Any other's terms are read at each call.
func (m *Member) Knows(name string) bool {
	return m.table.byName[name] != nil || m.table.paths[name] > 0
}

// ReviseTenant follows a change in one node's settings. What it has used stays used.
func (m *Member) ReviseTenant(env Env, name string) {
	changed := false
	if b := m.table.branchByID[IDOf(name)]; b != nil && b.name != "" {
		weight, blocked := b.weight, b.blocked
		if m.table.weighBranch(b); b.blocked != blocked {
			m.ReviseTenants(env)
			return
		}
		changed = b.weight != weight && m.noteChange(env)
	}
	t := m.table.byName[name]
	if changed = t != nil && m.follow(env, t) || changed; !changed {
		return
	}
	// A large table waits for its next exchange, or an import would plan it once for each tenant.
	if len(m.table.tenants) <= smallTable && m.advance(env) {
		m.plan(env)
	}
	if t != nil && t.blocked {
		m.serve(env)
	}
}

// ReviseTenants follows changes in any tenant's settings.
func (m *Member) ReviseTenants(env Env) {
	changed := m.table.reweighBranches() && m.noteChange(env)
	for _, t := range m.table.tenants {
		changed = t.local() && m.follow(env, t) || changed
	}
	if changed && m.advance(env) {
		m.plan(env)
		m.serve(env)
	}
}

// follow reads a tenant's terms again, and reports whether they have changed.
func (m *Member) follow(env Env, t *tenant) bool {
	m.recallLoans(t)
	weight, blocked := t.weight, t.blocked
	m.table.reviewBlocks(t.parent)
	if m.table.weigh(t); t.weight == weight && t.blocked == blocked {
		return false
	}
	t.posted.made = false
	return m.noteChange(env)
}

// reviewBlocks reads blocked branches again, from the top down to this one: a block may end with time alone.
func (b *table) reviewBlocks(br *branch) {
	if br.blocked {
		b.reviewBlocks(br.parent)
		b.weighBranch(br)
	}
}

// noteChange puts the plan out of date, unless the member is leaving.
func (m *Member) noteChange(env Env) bool {
	if m.leaving() {
		return false
	}
	m.recallCredit()
	m.shares.stale = true
	if m.gossip.exchangeAt != clock.Never {
		m.announce(env)
	}
	return true
}

// refuseBlocked gives a call its verdict if its tenant, or a node above, is blocked.
// t is the entry that serves it, or nil.
func (m *Member) refuseBlocked(c *Call, t *tenant) bool {
	if t != nil && !t.blocked && t.name == c.name {
		return false
	}
	terms, _ := m.policy.termsOf(c.name)
	for path := range tenantpath.Nodes(c.name, m.policy.Separator) {
		if !terms.Blocked && path != c.name {
			terms, _ = m.policy.termsOf(path)
		}
	}
	if terms.Blocked {
		c.Verdict = check.Verdict{Reason: check.Blocked, RetryAfter: time.Duration(terms.BlockedForMs) * time.Millisecond}
	}
	return terms.Blocked
}

func (p *Policy) termsOf(name string) (terms keyterms.Terms, found bool) {
	if p.Source == nil {
		return terms, false
	}
	return p.Source.Terms(name)
}

// block forgets the tenant's demand, so that nothing is kept for it here or at other members.
func (t *tenant) block() {
	t.demand, t.outlook = demand{habits: &habits{}}, outlook{}
	t.alarm, t.eager = 0, false
}
