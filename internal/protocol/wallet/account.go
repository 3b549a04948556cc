package wallet

import (
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
)

const (
	// RecheckAfter is how long a reply stands before it is worth asking again.
	RecheckAfter = 400 * time.Millisecond
	// StaleAfter is the age at which a reply no longer justifies a denial.
	StaleAfter = 1500 * time.Millisecond
)

// Account is a wallet's credit in one window.
type Account struct {
	// line is the one in use, and has all that is held. A holder id serves one
	// upstream, so an account that has used both routes keeps the other in former.
	line
	former *line
	Window coordinator.Window
	// Spent is what calls have taken, less refunds.
	Spent int64
	// Free and Outcome are from the reply at AnsweredAt, if Answers is above zero.
	Free    int64
	Outcome coordinator.Outcome
	// Answers counts replies, up to two.
	Answers uint8
	// Due is set by the owner to put the account in the next trip.
	Due bool
	// Tapered says that the last reply added nothing to a request for a batch.
	Tapered bool
	// Route is that of the line in use.
	Route Route
	// lowered: the limit went down, and the ledger may be over the new one.
	lowered bool
	// escrowFull: the escrow has no room for the key in this window.
	escrowFull bool
	lent       bool
}

func (a *Account) account() *Account { return a }

// Remaining is what is held plus what was last heard to be free.
func (a *Account) Remaining() int64 { return a.Held + a.Free }

// Spend takes an amount that is held.
func (a *Account) Spend(amount int64) {
	a.Held -= amount
	a.Spent += amount
}

// Refund undoes up to amount of what was spent, and says how much.
func (a *Account) Refund(amount int64) int64 {
	amount = max(min(amount, a.Spent), 0)
	a.Spend(-amount)
	return amount
}

// Lend sets aside held credit that the driver spends by itself. [Account.Reclaim]
// must come before any other step.
func (a *Account) Lend(amount int64) {
	a.Spend(amount)
	a.lent = true
}

// Reclaim takes back what is left of a loan, and reports whether the loan was this account's.
func (a *Account) Reclaim(left int64) (lent bool) {
	if lent, a.lent = a.lent, false; lent {
		a.Spend(-left)
	}
	return lent
}

// AvoidsEscrow reports whether the account should lease from the coordinator even
// if there is an escrow.
func (a *Account) AvoidsEscrow() bool { return a.lowered || a.escrowFull }

// Returnable is the part of Held that an upstream would take back. The rest was
// granted to an id that has retired, and can only be spent.
func (a *Account) Returnable() int64 {
	most := a.returnable()
	if a.former != nil {
		most += a.former.returnable()
	}
	return min(a.Held, most)
}

// Settled reports whether the upstreams' books are known to agree with the account.
func (a *Account) Settled() bool { return a.open == nil && (a.former == nil || a.former.open == nil) }

// GiveBack returns up to amount and says how much that was. It keeps credit that
// might not be granted again: in a fenced window, or while the upstream is out of reach.
func (a *Account) GiveBack(env *Env, amount int64) (moved int64) {
	if amount <= 0 || a.Held == 0 || a.Outcome == coordinator.Fenced {
		return 0
	}
	storeChanged := a.Epoch != 0 && !slices.Contains(env.Link.Seen, a.Epoch)
	if a.Route == Direct && (storeChanged || a.Answers > 0 && a.Outcome == coordinator.Unavailable) {
		// Only a new reply can say whether the window is fenced.
		a.Due = a.Due || env.Now.Sub(a.AnsweredAt) >= RecheckAfter
		return 0
	}
	a.directFirst(func(inUse bool) {
		if env.reaches(a.Route) && (inUse || !env.Link.Down) {
			moved += a.move(env, amount-moved)
		}
	})
	return moved
}

// Surrender returns up to amount whether or not it could be leased again, and
// says how much that was. An upstream that is out of reach is told when it is back.
func (a *Account) Surrender(env *Env, amount int64) (moved int64) {
	for _, inReach := range [...]bool{true, false} {
		a.directFirst(func(bool) {
			if env.reaches(a.Route) == inReach {
				moved += a.move(env, amount-moved)
			}
		})
	}
	return moved
}

// ReleaseEscrow has the escrow's balance sent back to the coordinator even if it is in use.
func (a *Account) ReleaseEscrow() {
	a.eachLine(func(bool) {
		if a.Route == ViaEscrow {
			a.items().release = true
		}
	})
}

func (a *Account) move(env *Env, amount int64) int64 {
	moved := a.Return(min(amount, a.returnable()))
	if moved > 0 {
		a.items().unreported += moved
		a.Free, a.Tapered = a.Free+moved, false
		env.Tally.Returned += moved
	}
	return moved
}

// eachLine visits the line in use, and then the former one as if it were in use.
func (a *Account) eachLine(visit func(inUse bool)) {
	visit(true)
	if a.former != nil {
		a.swap()
		visit(false)
		a.swap()
	}
}

// directFirst is eachLine in the order for returns. A balance can release only what it leased, and
// may need all of that for the refunds of reservations, so credit that came directly goes back directly.
func (a *Account) directFirst(visit func(inUse bool)) {
	if a.former == nil || a.Route == Direct {
		a.eachLine(visit)
		return
	}
	a.swap()
	visit(false)
	a.swap()
	visit(true)
}

func (a *Account) swap() {
	a.line, *a.former = *a.former, a.line
	a.Held, a.former.Held = a.former.Held, 0
	a.Route ^= ViaEscrow
}

// use makes the route's line the one in use.
func (a *Account) use(env *Env, route Route) {
	switch {
	case a.Route == route:
	case a.former == nil && a.Granted == 0 && a.open == nil:
		a.Route = route
	case a.former == nil:
		a.former = &line{Totals: NewTotals(env.Random())}
		fallthrough
	default:
		a.swap()
	}
}

// accept applies the reply to one request, on whichever line it was made.
func (a *Account) accept(env *Env, r *Request, reply *Reply) {
	a.eachLine(func(inUse bool) {
		switch {
		case a.Route != r.Route:
		case reply.Lost:
			a.lose(env, r)
		default:
			if gained := a.line.accept(env, r, reply); inUse {
				a.learn(env, r, reply, gained)
			}
		}
	})
}

// learn keeps what a reply says of the key.
func (a *Account) learn(env *Env, r *Request, reply *Reply, gained int64) {
	switch {
	case reply.Outcome == coordinator.TooEarly && r.OnlyIfCurrent:
		return
	case reply.Outcome == coordinator.TooManyKeys && r.Route == ViaEscrow && !reply.Escrow.Applied:
		// The coordinator's own count decides whether the key is served.
		a.escrowFull, a.Answers = true, 0
		a.Outcome = coordinator.Retired
		return
	case reply.Outcome == coordinator.Fenced && a.Outcome != coordinator.Fenced:
		env.Tally.Fences++
	}
	a.Free, a.Outcome, a.Answers = reply.Free+a.unreported(), reply.Outcome, min(a.Answers+1, 2)
	// The reply may be older or newer than the tab's last report, but this much is surely gone.
	a.Free = min(a.Free, max(reply.Limit-reply.OnTab-a.Spent-a.Held, 0))
	// A request that only restates an advance says nothing new about batches.
	if r.Want > r.Have || r.Advance == 0 {
		a.Tapered = gained == 0 && r.Want > r.Have && reply.Outcome != coordinator.Retired && reply.Awaited == 0
	}
	underNewLimit := r.Route == Direct && r.Terms.Limit == env.Limit && reply.Outcome == coordinator.Served
	if a.lowered && underNewLimit && (reply.Free > 0 || gained > 0 && r.Asks()) {
		a.lowered = false
	}
}
