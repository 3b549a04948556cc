package fair

import (
	"cmp"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// WantsTrip reports whether Requests has something to say.
func (m *Member) WantsTrip(env Env) bool {
	if env.Link.Down && !env.Escrow || m.credit.wallet.InFlight() {
		return false
	}
	for a := range m.credit.wallet.All {
		// Once the member is leaving, the wallet answers for Due too.
		if a.Due && !m.leaving() && (!env.Link.Down || m.drains(env, a)) {
			return true
		}
	}
	due, _ := m.credit.wallet.NextReport(m.books(env))
	return due
}

// Requests appends what the member has to say to the ledger, which may be nothing.
func (m *Member) Requests(env Env, requests []wallet.Request) []wallet.Request {
	m.recallCredit()
	return m.credit.wallet.Requests(m.books(env), requests, asker{m, env})
}

// asker is the member as its wallet's [wallet.Asker].
type asker struct {
	*Member
	env Env
}

// Wants leaves it to the account's Due.
func (m asker) Wants(a *account) (bool, wallet.Route) { return false, m.route(m.env, a) }

// Ask asks for everything as a need: caps already keep members from each other's
// credit, so nothing is tapered.
func (m asker) Ask(a *account, r *wallet.Request) {
	held := max(a.waiting, min(a.waiting+min(a.hold, a.headroom()), a.atRisk))
	if r.Route == wallet.Direct {
		if a.weight = 0; a == m.credit.present {
			a.weight = m.shares.ledgerWeight()
		}
	}
	if a.weight > 0 && a.Spent+held == a.guarantee && !m.credit.quiet && held < a.atRisk {
		// One more picks up what the ledger's rounding left over.
		held++
	}
	r.Need, r.Weight = a.Total(min(held, m.limit)), a.weight
	if a.waiting > a.Held {
		least := a.waiting
		for c := range m.waiting.All {
			if c.account == a {
				least = min(least, c.cost)
				if c.Partial {
					least = 1
				}
			}
		}
		r.Least = a.Total(least)
	}
	if advance := min(a.advance, a.headroom()); advance > 0 {
		r.Advance = a.Total(a.waiting + advance)
	}
	if r.Route == wallet.ViaEscrow {
		m.askEscrow(m.env, a, r, held)
	}
}

// Accept applies the replies to the last Requests.
func (m *Member) Accept(env Env, requests []wallet.Request, replies []wallet.Reply) {
	m.recallCredit()
	drew := false
	m.credit.wallet.Accept(m.books(env), requests, replies, func(a *account, r *wallet.Request, reply *wallet.Reply) {
		if a.balance, a.missed = 0, false; r.Route == wallet.ViaEscrow {
			a.balance, a.sharers, a.missed = reply.Escrow.Balance, reply.Escrow.Holders, a.waiting > a.Held
			drew = drew || reply.Granted > r.Have
		}
		if a.refused = 0; reply.Outcome == coordinator.Served && !m.leaving() {
			m.served(env, a, r, reply)
		}
	})
	if !m.leaving() && m.advance(env) {
		if shortage, _ := m.credit.present.obtainable(env); m.shares.alone != (shortage != check.OverLimit) || m.shares.alone && drew {
			m.plan(env)
		} else if !m.shares.countsForecasts() {
			m.countTills()
			m.shares.followLedger()
			m.renewLoans()
		}
	}
	m.serve(env)
	m.credit.wallet.Tidy(m.books(env))
}

// served learns what a reply says of the pool.
func (m *Member) served(env Env, a *account, r *wallet.Request, reply *wallet.Reply) {
	shrunk := r.Weight > 0 && (a.confirmedWeight == 0 || reply.Guarantee < a.guarantee)
	limit, free := reply.Limit, reply.Free
	if r.Route == wallet.Direct {
		a.confirmedWeight, a.guarantee = r.Weight, reply.Guarantee
	} else {
		limit, free = cmp.Or(reply.Escrow.Limit, m.limit), max(free-a.balance, 0)
	}
	if a.out = limit - free; !env.Link.Down {
		a.noteFree(free)
	}
	switch {
	case a.Returned > r.Returned, r.Route == wallet.ViaEscrow:
	case reply.Granted < r.Least:
		a.refused = min(r.Least-reply.Granted, reply.Free+1)
	case reply.Granted < r.Need:
		a.refused = 1
	default:
		a.refused = reply.Free + 1
	}
	if shrunk {
		// What was leased under the old weights may now be owed to another member.
		m.giveBack(env, a, min(a.Spent+a.Held-a.guarantee, a.Held-a.waiting))
	}
	if a.Held > a.waiting && a.refused != 1 && a.Held < a.ceiling-a.Spent {
		a.lowWater = min(a.hold, a.Held-a.waiting) / 2
		if a.hold == a.atRisk {
			// The lease may cover little more than a round trip, so it is topped up sooner.
			a.lowWater = min(a.hold*3/4, a.Held-a.waiting)
		}
	}
	if a.Window.StartMs > m.window.StartMs && reply.AdvanceShare < min(r.Advance-r.Returned, reply.Limit) {
		m.giveBack(env, a, a.Held-max(reply.AdvanceShare, a.hold))
	}
	if a == m.credit.present {
		m.shares.stale = m.shares.stale || m.limit != limit
		m.limit = limit
	}
}
