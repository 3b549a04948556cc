package fair

import (
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// credit is a member's wallet, and what it knows of how fast that is spent.
type credit struct {
	wallet  wallet.Wallet[account, *account]
	env     wallet.Env
	present *account
	// recent is the cost admitted since recentFrom, and in the lookahead before that.
	recent     [2]float64
	recentFrom clock.Mono
	quiet      bool
	// outs is the ledger's total at each of the last few exchanges.
	outs [4]int64
	// sharersBefore is how many processes drew on the escrow in the last window.
	sharersBefore int64
}

// account is a member's credit in one window.
type account struct {
	wallet.Account
	pooling
	// spentAtExchange is spent and waiting together, as of the last exchange.
	spentAtExchange int64
	// waiting is the cost of the calls queued on this window.
	waiting int64
	// pledged is the part of Spent that another process may refund.
	pledged int64
	// The member tries to hold `hold` for calls to come, and `advance` against an
	// outage, while spent and held together stay within ceiling.
	hold, advance, ceiling int64
	// Falling below lowWater makes a request due.
	lowWater int64
	// atRisk bounds hold, and with the advance it bounds what refunds may pile up.
	atRisk int64

	// weight is the last one sent. The rest is from the reply at AnsweredAt.
	weight                     int64
	confirmedWeight, guarantee int64
	out                        int64
	// refused is an amount of further credit that cannot be had, or 0 if unknown.
	refused int64
}

// obtainable returns the most that a trip could add, and the reason to give a
// call that needs more.
func (a *account) obtainable(env Env) (shortage check.Reason, most int64) {
	fresh := a.Answers > 0 && env.Now.Sub(a.AnsweredAt) < wallet.StaleAfter
	switch {
	case env.Link.Down, fresh && (a.Outcome == coordinator.Unavailable || a.Outcome == coordinator.WrongPolicy):
		return check.Unavailable, 0
	case fresh && a.Outcome == coordinator.Fenced:
		return check.Fenced, 0
	case fresh && a.refused > 0:
		return check.OverLimit, a.refused - 1
	}
	return check.OverLimit, coordinator.MaxLimit
}

// headroom is the most that the account should hold besides its waiting calls' cost.
func (a *account) headroom() int64 { return max(a.ceiling-a.Spent-a.waiting, 0) }

// lost is the credit in the present window that no tenant will get: held by a
// member that has fallen silent, or by one that no report accounts for.
func (m *Member) lost(env Env) int64 {
	a := m.credit.present
	var stranded int64
	unexplained := min(a.out, slices.Min(m.credit.outs[:])) - a.Spent - a.Held - a.part()
	for _, p := range m.gossip.peers {
		if p.windowMs == m.window.StartMs {
			unexplained -= min(p.held, m.limit)
			if p.silent {
				stranded += min(max(p.held-p.spent, 0), m.limit)
			}
		}
	}
	if unexplained < 0 || env.Now.Sub(a.AnsweredAt) > 2*m.lookahead(env) {
		return stranded
	}
	return stranded + unexplained
}

// books returns the wallet's view of a step.
func (m *Member) books(env Env) *wallet.Env {
	e := &m.credit.env
	e.Limit, e.Now, e.Link, e.Escrow, e.Stopping = m.policy.Terms.Limit, env.Now, env.Link, env.Escrow, env.Stopping
	return e
}

// giveBack returns up to amount, which the ledger can then grant again.
func (m *Member) giveBack(env Env, a *account, amount int64) {
	if moved := a.GiveBack(m.books(env), amount); moved > 0 {
		a.refused = 0
		a.noteReturn(env, moved)
	}
}

// tidy drops the accounts that no call can use any more, and gives back what may not be kept.
func (m *Member) tidy(env Env) {
	m.credit.wallet.Expire(m.books(env), func(a *account) bool { return a.waiting > 0 })
	m.credit.wallet.Tidy(m.books(env))
}

// noteExchange records the state of the present account at an exchange.
func (c *credit) noteExchange(env Env, lookahead time.Duration, spent int64) {
	copy(c.outs[1:], c.outs[:])
	c.outs[0], c.present.spentAtExchange = c.present.out, spent+c.present.waiting
	if age := env.Now.Sub(c.recentFrom); age >= 2*lookahead {
		c.recent, c.recentFrom = [2]float64{0, c.recent[0] * float64(lookahead) / float64(age)}, env.Now
	} else if age >= lookahead {
		c.recent, c.recentFrom = [2]float64{0, c.recent[0]}, env.Now
	}
}

func (c *credit) pay(a *account, cost int64) {
	a.Spend(cost)
	c.recent[0] += float64(cost)
	if a.Held < a.lowWater {
		a.Due, a.lowWater = true, 0
	}
}
