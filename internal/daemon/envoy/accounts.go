package envoy

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
)

const (
	// A reading is trusted as long as a leased key's last reply is. One in use is renewed
	// in the background, so that a busy key never waits for it.
	readingTrusted = 1500 * time.Millisecond
	readingRenewed = readingTrusted / 2
)

// accounts are what all agents share of each budget's debt: the hits that did not fit, less
// what has been paid since. A budget is closed while it owes more than it has left.
//
// An account is two keys of an auxiliary policy, so it ends with the window. Both only
// rise, because an agent can refund only what it still remembers spending.
type accounts struct {
	group *federate.Group
	// readings has one fixed slot for each budget.
	readings [1 << 16]atomic.Pointer[reading]
}

// reading is an account as it stood at one time.
type reading struct {
	hash                  uint64
	owed, paid, resetAtMs int64
	// untilMs is when the account is emptied. It is resetAtMs unless the key has a cycle of its own.
	untilMs  int64
	at       time.Time
	renewing atomic.Bool
}

// account names one budget's account.
type account struct {
	budget
	debtPolicy string
	era
}

func newAccounts(group *federate.Group) *accounts { return &accounts{group: group} }

func (c *charge) account() account { return account{c.budget(), c.debtPolicy, c.standing.era} }

func (a account) hash() uint64 { return maphash.Comparable(budgetSeed, a) }

// windowEnd is when the budget's window ends, given when the account's does.
func (a account) windowEnd(accountEndMs int64) int64 { return cmp.Or(a.cycleEndMs, accountEndMs) }

func (a account) owedKey() string {
	return digest(fmt.Sprintf("owed %q %q%s", a.policy, a.key, a.suffix()))
}
func (a account) paidKey() string {
	return digest(fmt.Sprintf("paid %q %q%s", a.policy, a.key, a.suffix()))
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:16])
}

func (a *accounts) slot(hash uint64) *atomic.Pointer[reading] {
	return &a.readings[hash%uint64(len(a.readings))]
}

// last returns the account's latest reading, however old, or nil.
func (a *accounts) last(one account) *reading {
	hash := one.hash()
	if r := a.slot(hash).Load(); r != nil && r.hash == hash {
		return r
	}
	return nil
}

// debtIn is 0 for a nil reading, or one of another window.
func (r *reading) debtIn(resetAtMs int64) int64 {
	if r == nil || r.resetAtMs != resetAtMs {
		return 0
	}
	return max(r.owed-r.paid, 0)
}

// freshen starts reading the accounts that are too stale to judge the charges by, and returns a wait for that.
func (a *accounts) freshen(ctx context.Context, charges []*charge) (wait func()) {
	var stale, aging []account
	for _, c := range charges {
		switch r := a.last(c.account()); {
		case c.shadow, c.stock.exists():
		case r == nil || c.mode != policy.Leased || time.Since(r.at) >= readingTrusted:
			stale = append(stale, c.account())
		case time.Since(r.at) >= readingRenewed && !r.renewing.Swap(true):
			aging = append(aging, c.account())
		}
	}
	if len(aging) > 0 {
		a.readLater(aging)
	}
	if len(stale) == 0 {
		return func() {}
	}
	var reads sync.WaitGroup
	reads.Go(func() {
		// Under a deadline shorter than a trip, the next request then has a reading.
		if missed := a.read(ctx, stale); len(missed) > 0 {
			a.readLater(missed)
		}
	})
	return reads.Wait
}

func (a *accounts) readLater(wanted []account) { go a.read(context.Background(), wanted) }

// read renews readings, and returns the accounts whose readings stay as they were.
func (a *accounts) read(ctx context.Context, wanted []account) (missed []account) {
	var checks []federate.Check
	var asked []account
	for _, one := range wanted {
		// A coordinator of release 1 has no such policy.
		if limiter := a.group.Limiter(one.debtPolicy); limiter != nil {
			checks = append(checks, federate.Check{Limiter: limiter, Key: one.owedKey()}, federate.Check{Limiter: limiter, Key: one.paidKey()})
			asked = append(asked, one)
		}
	}
	began := time.Now()
	answers := collect(ctx, checks)
	for i, one := range asked {
		owed, paid := answers[2*i].Decision, answers[2*i+1].Decision
		if !owed.Allowed || !paid.Allowed || owed.ResetAtMs != paid.ResetAtMs {
			missed = append(missed, one)
			continue
		}
		hash := one.hash()
		r := &reading{hash: hash, owed: owed.Limit - owed.Remaining, paid: paid.Limit - paid.Remaining, at: began}
		r.resetAtMs, r.untilMs = one.windowEnd(owed.ResetAtMs), owed.ResetAtMs
		a.update(hash, func(old *reading) *reading {
			if old != nil && old.at.After(began) {
				return old
			}
			return r
		})
	}
	return missed
}

// note puts a count that this agent has just raised into the budget's reading, so
// that its next answer agrees with what it has done.
func (a *accounts) note(one account, count federate.Decision, isOwed bool) {
	hash := one.hash()
	a.update(hash, func(old *reading) *reading {
		r := &reading{hash: hash, resetAtMs: one.windowEnd(count.ResetAtMs), untilMs: count.ResetAtMs}
		if old != nil && old.untilMs == r.untilMs {
			r.owed, r.paid, r.at = old.owed, old.paid, old.at
		}
		if isOwed {
			r.owed = count.Limit - count.Remaining
		} else {
			r.paid = count.Limit - count.Remaining
		}
		return r
	})
}

// update passes change the budget's reading, or nil, and stores the result.
func (a *accounts) update(hash uint64, change func(old *reading) *reading) {
	for slot := a.slot(hash); ; {
		stored := slot.Load()
		own := stored
		if own != nil && own.hash != hash {
			own = nil
		}
		if slot.CompareAndSwap(stored, change(own)) {
			return
		}
	}
}

// collect is [federate.Collect] for any number of checks. After an error, as from a
// policy that was just removed, they are unavailable.
func collect(ctx context.Context, checks []federate.Check) []federate.Payment {
	all := make([]federate.Payment, 0, len(checks))
	for batch := range slices.Chunk(checks, federate.MaxChecks) {
		payments, err := federate.Collect(ctx, batch)
		if err != nil {
			payments = slices.Repeat([]federate.Payment{{Decision: federate.Decision{Reason: federate.ReasonUnavailable}}}, len(batch))
		}
		all = append(all, payments...)
	}
	return all
}
