package fair

import (
	"math"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// With an escrow, a region's members keep about one batch between them: half in the
// escrow's balance, and half in hand. The last of a budget is leased directly, so that
// none of it waits in one region's balance while another region is denied.

// leastCover keeps a member that is next to its coordinator from drawing at every call.
const leastCover = 20 * time.Millisecond

// pooling is what an account knows of its region's balance.
type pooling struct {
	// batch is what the member would hold with no escrow, and pool what it has the balance keep.
	batch, pool int64
	// balance and sharers, the processes that draw on it, are from the last reply.
	balance, sharers int64
	// scarce: the ledger has too little left to keep any in a balance.
	scarce bool
	// missed: the escrow left a waiting call short, as when a neighbour drew the refill first.
	missed bool
}

// part is this member's part of the balance, which its reports count as held. Otherwise
// other regions would take the balance for lost credit.
func (p *pooling) part() int64 {
	sharers := max(p.sharers, 1)
	return (p.balance + sharers - 1) / sharers
}

// pools reports whether an account keeps its batch in the escrow. A balance serves
// whoever comes first, so it cannot keep a member's weight or advance. In a window
// under five round trips, a call could outlast the window waiting for a refill.
func (m *Member) pools(env Env, a *account) bool {
	if !env.Escrow || m.policy.ReserveWindow || m.policy.RideThrough > 0 || env.Link.Down {
		return false
	}
	// A weight stands at the ledger until a direct request withdraws it.
	weighted := m.gossip.blind || a.weight > 0 || a.confirmedWeight > 0
	return !weighted && !a.scarce && !a.AvoidsEscrow() &&
		5*max(env.Link.Width(env.Now), env.Link.RoundTrip) < m.policy.Period.Length()
}

// drains reports whether the ledger grants nothing just now, and the balance has credit left.
func (m *Member) drains(env Env, a *account) bool {
	shortage, _ := a.obtainable(env)
	return env.Escrow && shortage != check.OverLimit && a.balance > 0 && !a.AvoidsEscrow()
}

// route is the way that an account's next request goes.
func (m *Member) route(env Env, a *account) wallet.Route {
	// Only the ledger's own word justifies a denial, or says that a refusal has ended.
	needsLedger := a.missed || a.Answers > 0 && a.Outcome != coordinator.Served
	if m.drains(env, a) || m.pools(env, a) && !needsLedger {
		return wallet.ViaEscrow
	}
	return wallet.Direct
}

// setHold sizes an account's leases for this much demand in a lookahead.
func (m *Member) setHold(env Env, a *account, demand float64) {
	a.batch = m.batch(a, demand)
	if a.hold, a.pool = a.batch, 0; !m.pools(env, a) {
		return
	}
	// Both the member and the balance ask at half, and must then last through a refill.
	cover := demand * float64(2*env.Link.RoundTrip+leastCover) / float64(m.lookahead(env))
	batch, sharers := float64(a.batch), float64(max(a.sharers, m.credit.sharersBefore, m.credit.present.sharers, 1))
	a.hold = int64(math.Ceil(min(max(batch/(2*sharers), cover), batch)))
	a.pool = m.batch(a, min(max(batch/2, cover*sharers), float64(a.batch-a.hold)*sharers))
}

// askEscrow completes a request that leaves the member holding this much.
func (m *Member) askEscrow(env Env, a *account, r *wallet.Request, held int64) {
	if !m.drains(env, a) {
		// The member could use all of the balance itself, so none is left over at its cap.
		r.Pool = max(min(a.pool, a.headroom()+a.waiting-held, a.atRisk-max(held, a.Held)), 0)
		r.Spare = r.Pool
	} else if a.Held < a.batch {
		r.Need = a.Total(min(a.Held+a.part(), a.batch))
	}
}

// noteFree empties the balance once the ledger is down to its last two batches.
func (a *account) noteFree(free int64) {
	was := a.scarce
	if a.scarce = free <= 2*max(a.batch, a.pool, a.balance); a.scarce && !was {
		a.ReleaseEscrow()
	}
}

// noteReturn keeps what members give back from piling up in the balance.
func (a *account) noteReturn(env Env, amount int64) {
	if a.Route == wallet.ViaEscrow {
		a.balance += amount
	}
	if !env.Link.Down && (a.pool == 0 || a.balance > min(2*max(a.batch, a.pool), a.atRisk-a.Held)) {
		a.ReleaseEscrow()
	}
}
