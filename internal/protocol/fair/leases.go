package fair

import (
	"math"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/sizing"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// A member leases a little ahead of use and never its whole share, so that one
// that dies leaves the rest of the share to others.

const (
	// A member with no call for this long, and none expected, gives everything back.
	quietAfter = 2 * time.Second
	// After this long it does so whatever the forecasts say.
	surelyQuietAfter = 4 * time.Second
	// An advance is this much more than the expected use.
	advanceHeadroom = 1.25
	// The ledger grants no advance past this part of a window.
	advanceCeiling = 0.8
)

// expectedUse sums up what the local tenants are expected to use of their caps.
type expectedUse struct {
	// soon falls inside the lookahead, and rest before the window ends.
	soon, rest float64
	// variance is that of soon.
	variance float64
	// next is the use in a whole window, and opening that in its first lookahead.
	next, opening float64
	// offered is next before any cap.
	offered float64
	// advance is next with headroom, within the part of each cap that advances may take.
	advance float64
}

func (m *Member) expectedUse() (sum expectedUse) {
	for _, t := range m.table.tenants {
		if !t.local() {
			continue
		}
		o, room := &t.outlook, float64(max(t.cap-t.used, 0))
		soon := min(o.soon, room)
		sum.soon, sum.variance = sum.soon+soon, sum.variance+soon*o.lump
		if t.eager {
			sum.rest += room
		} else {
			sum.rest += min(o.rest, room)
		}
		sum.next, sum.opening = sum.next+min(o.next, t.nextPart), sum.opening+min(o.opening, t.nextPart)
		sum.offered, sum.advance = sum.offered+o.next, sum.advance+min(advanceHeadroom*o.next, advanceCeiling*t.nextPart)
	}
	return sum
}

// rebalance decides how much to hold in each window, and gives back the rest.
func (m *Member) rebalance(env Env) {
	if m.leaving() {
		return
	}
	want, a := m.expectedUse(), m.credit.present
	m.recallCredit()
	lookahead, limit := m.lookahead(env), float64(m.limit)
	recent := max(m.credit.recent[0], m.credit.recent[1])
	wasQuiet := m.credit.quiet
	silence := env.Now.Sub(m.table.lastCall)
	m.credit.quiet = (m.table.calls == 0 || silence > quietAfter) && (want.soon < 1 || silence > surelyQuietAfter)
	a.atRisk = sizing.RiskOf(m.books(env), recent/lookahead.Seconds()).Lease

	room := min(max(m.shares.room(want), 0), limit)
	a.ceiling = a.Spent + a.waiting + int64(math.Ceil(room))
	a.holdNothing()
	m.credit.wallet.SetIdle(m.credit.quiet)
	if !m.credit.quiet {
		m.setHold(env, a, max(want.soon+2*math.Sqrt(want.variance), recent))
		perLookahead := max(recent, want.rest*m.lookaheadPart(env))
		a.advance = int64(min(advanceHeadroom*perLookahead*float64(m.policy.RideThrough)/float64(lookahead), limit))
	}
	keep := min(max(2*a.hold, a.advance), a.headroom())
	if a.confirmedWeight > 0 && a.Spent+a.Held > a.guarantee && !m.credit.quiet {
		// Credit above the guarantee may have been lent on, and the ledger would not keep it.
		keep = a.headroom()
	}
	keep = min(keep, a.atRisk+a.advance)
	if m.window.EndMs-env.span().LatestMs > (env.Link.RoundTrip + m.tick()/2).Milliseconds() {
		m.giveBack(env, a, a.Held-a.waiting-keep)
	} else {
		m.shares.keepSurplus(a.Held - a.waiting - int64(math.Ceil(want.rest)))
	}
	a.Due = a.Due || !m.credit.quiet || !wasQuiet && a.Answers > 0
	m.leaseAhead(env, want, recent)
	m.tidy(env)
}

func (a *account) holdNothing() { a.hold, a.advance, a.batch, a.pool = 0, 0, 0, 0 }

// batch bounds the credit held for calls to come.
func (m *Member) batch(a *account, amount float64) int64 {
	batch := min(int64(math.Ceil(min(amount, float64(m.limit)))), a.atRisk, m.shares.largestBatch(a))
	if m.policy.Batch > 0 {
		return min(batch, m.policy.Batch)
	}
	return batch
}

// leaseAhead covers the windows that start within the lookahead or the ride-through.
func (m *Member) leaseAhead(env Env, want expectedUse, recent float64) {
	for a := range m.credit.wallet.All {
		if a != m.credit.present {
			a.holdNothing()
		}
	}
	nowMs, lookaheadMs := env.span().LatestMs, min(m.lookahead(env).Milliseconds(), coordinator.BaseHorizonMs)
	untilMs := nowMs + lookaheadMs + m.policy.RideThrough.Milliseconds()
	for window, count := m.window, 1; window.EndMs < untilMs && count < wallet.MaxRequests; count++ {
		window = m.policy.Period.At(window.EndMs)
		if m.credit.quiet && (want.opening < 1 || env.Now.Sub(m.table.lastCall) > surelyQuietAfter) {
			break
		}
		a := m.credit.wallet.Open(m.books(env), window)
		a.atRisk = m.credit.present.atRisk
		if window.StartMs < nowMs+lookaheadMs {
			m.setHold(env, a, min(max(want.opening, recent), want.next))
		}
		if m.policy.RideThrough > 0 {
			covered := float64(untilMs-window.StartMs) / float64(window.EndMs-window.StartMs)
			a.advance = int64(min(want.advance, advanceHeadroom*want.offered*covered, float64(m.limit)))
		}
		a.ceiling = m.limit
		// Only a second reply shows how much of an advance is left once all have asked.
		short := a.Held < a.hold/2 || a.Held < a.advance-a.advance/8 || a.advance > 0 && a.Answers < 2
		a.Due = a.Due || short && (a.Answers == 0 || env.Now.Sub(a.AnsweredAt) > wallet.StaleAfter/3)
	}
	for a := range m.credit.wallet.All {
		if a.Window.StartMs > m.window.StartMs {
			m.giveBack(env, a, a.Held-2*max(a.hold, a.advance))
		}
	}
}
