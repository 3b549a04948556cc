// Package meter is what package federate needs of each kind of policy: plain,
// fair, or with a stock. Shadow, outage settings, transactions and token budgets are built above it.
package meter

import (
	"time"

	"github.com/tranche/tranche/internal/engine/pool"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/seat"
)

// Settings are a policy as the meters read it. They never change.
type Settings struct {
	holder.Policy
	// LimitOf is for a key with no settings. See TermsOf.
	LimitOf func(key string) int64
	keyterms.Control
	// Seats is the part that a plain policy's allowances read.
	Seats seat.Policy
	// Pool is the budget of a fair policy, and Fair how it is shared. Pool is nil
	// for a plain policy.
	Pool *pool.Pool
	Fair fair.Policy
	// Stock is nil for a policy with fixed windows.
	Stock *part.Policy
}

// TermsOf returns what a key's settings, if it has any, make of the policy now.
func (s *Settings) TermsOf(key string) keyterms.Terms {
	if s.Source != nil {
		if terms, found := s.Source.Terms(key); found {
			return terms
		}
	}
	limit := s.LimitOf(key)
	return keyterms.Terms{Limit: limit, Standing: limit, Period: s.Period}
}

// Meter holds one policy's credit.
type Meter interface {
	// Admit is the warm path. It admits a call from credit in hand, with no
	// allocation, or does nothing and returns a limit of 0. It takes any input.
	Admit(key string, cost int64) (limit, remaining, resetAtMs int64)
	// Receipt describes a call that Admit has just admitted, so that it can be undone.
	Receipt(key string, cost, resetAtMs int64) Taken
	// Take decides a valid call, or adds it to waits and returns that set, which it
	// makes if waits is nil. The caller then starts the trip.
	Take(key string, ask check.Ask, waits *WaitSet) (Taken, *WaitSet)
	// Refund returns up to amount of what this process spent on key in this window.
	Refund(key string, amount int64) int64
	// LedgerKey is the key under which a caller's key is counted.
	LedgerKey(key string) string
	// Revise adopts new settings, or returns false if they describe another budget.
	Revise(s *Settings) bool
	// Close refuses waiting calls and starts giving all credit back.
	Close()
}

// Runner is a meter that decides a run of calls more cheaply than one at a time.
type Runner interface {
	// TakeRun admits the first of count valid calls for as long as none needs a trip, and
	// says how many. call gives each one's key and cost, and where its answer goes.
	TakeRun(count int, call func(index int) (key string, cost int64, answer *Taken)) (taken int)
}

// Payer is the part of a meter that served a call. It takes refunds even after its
// key is evicted or its meter is closed.
type Payer interface {
	// Undo undoes up to amount of a receipt, and says how much it undid.
	Undo(key string, receipt check.Receipt, amount int64) int64
	// ExpectRefunds changes the count of open reservations.
	ExpectRefunds(change int32)
}

// Guarantor is the payer of a permit. Undo releases the permit.
type Guarantor interface {
	// CoveredUntil is the latest that any permit on the key may expire, as things stand. It
	// moves on by itself while the key has permits and the coordinator is in reach.
	CoveredUntil(key string) clock.Mono
}

// Taken is a meter's answer.
type Taken struct {
	check.Verdict
	// TooLarge says that the cost is above the whole limit. The verdict is then a look's.
	TooLarge bool
	// Waited says that the call waited for a lease, and Drawn for the escrow's counter.
	Waited, Drawn bool
	// Shed says that it did not wait, as its policy had too many calls waiting.
	Shed  bool
	Payer Payer
	Key   string
}

// Admitted returns the answer to a call that a payer admitted in the window that ends at resetAtMs.
func Admitted(payer Payer, key string, cost, resetAtMs int64) Taken {
	paid := clock.Span{EarliestMs: resetAtMs - 1, LatestMs: resetAtMs - 1}
	return Taken{Verdict: check.Verdict{Receipt: check.Receipt{Taken: cost, Paid: paid}}, Payer: payer, Key: key}
}

// Blocked returns the answer to any call on a key whose terms say so.
func Blocked(terms *keyterms.Terms) Taken {
	return Taken{Verdict: check.Verdict{Reason: check.Blocked, RetryAfter: time.Duration(terms.BlockedForMs) * time.Millisecond}}
}

// Undo gives back up to amount of what was taken, and says how much.
func (t *Taken) Undo(amount int64) int64 {
	if amount <= 0 || t.Receipt.Taken == 0 {
		return 0
	}
	return t.Payer.Undo(t.Key, t.Receipt, amount)
}

// ExpectRefunds tells the payer that a reservation on what was taken opened (+1) or ended (-1).
func (t *Taken) ExpectRefunds(change int32) {
	if t.Receipt.Taken > 0 {
		t.Payer.ExpectRefunds(change)
	}
}

// Screen turns a call that could never fit into a look, so that it still learns
// what remains.
func (t *Taken) Screen(ask check.Ask, limit int64) check.Ask {
	if t.TooLarge = ask.Cost > limit && !ask.Partial; t.TooLarge {
		ask.Cost = 0
	}
	return ask
}
