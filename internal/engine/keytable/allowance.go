package keytable

import (
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

func (c *cycle) hasAllowances(b *wallet.Budget) bool {
	return c.allowances != nil && b.Terms.SetAside > 0
}

func (r *revision) charge(key string, terms *keyterms.Terms, cost int64) seat.Charge {
	return seat.Charge{Key: key, Limit: terms.Limit, Passing: terms.Limit - terms.Standing, Forgiven: terms.Forgiven, Limits: r.Seats.Limits, Cost: cost}
}

// mayUseAllowance reports whether a call should be offered to its key's allowance.
func (c *cycle) mayUseAllowance(current *revision, ask check.Ask) bool {
	return c.hasAllowances(&current.Budget) && ask.Cost > 0 && !ask.Leased && !ask.SkipsAllowance
}

// TakeRun implements [meter.Runner], for keys on the policy's own cycle that have no entry.
func (t *Table) TakeRun(count int, call func(index int) (key string, cost int64, answer *meter.Taken)) int {
	current := t.usual.current.Load()
	if !t.usual.hasAllowances(&current.Budget) {
		return 0
	}
	t.keepSeated(current)
	return t.usual.allowances.TakeRun(count, func(index int) (seat.Charge, *meter.Taken) {
		key, cost, answer := call(index)
		if cost == 0 || t.entries.find(key) != nil {
			return seat.Charge{}, nil
		}
		terms := current.TermsOf(key)
		if terms.Period != t.period {
			return seat.Charge{}, nil
		}
		return current.charge(key, &terms, cost), answer
	})
}

// charge describes a call on a locked entry, or one of no limit if the key has left the entry's cycle.
func (e *entry) charge(current *revision, cost int64) seat.Charge {
	terms := e.cycle.termsOf(e.key)
	if terms.Period != current.Period {
		terms = keyterms.Terms{}
	}
	return current.charge(e.key, &terms, cost)
}

// takeAllowance offers the key's allowance a call that its locked entry cannot pay for without a trip.
func (e *entry) takeAllowance(env *holder.Env, ask check.Ask, waits *meter.WaitSet) (result meter.Taken, waiting *meter.WaitSet, taken bool) {
	current := e.cycle.current.Load()
	// A check must not take the credit that an earlier one in its call is waiting for.
	overtakes := waits != nil && e.holder.HasWaiting()
	if !e.cycle.mayUseAllowance(current, ask) || e.revision != current.number || overtakes {
		return result, nil, false
	}
	charge := e.charge(current, ask.Cost)
	charge.Leasing, charge.Remaining = true, e.holder.Remaining(env)
	if result, waiting, taken = e.cycle.allowances.Take(charge, waits); taken {
		e.holder.NoteAllowance(env, ask.Cost)
	}
	return result, waiting, taken
}

// noteRefund tells the key's holder, if it has one, of credit that went back to a tab.
func (c *cycle) noteRefund(key string, amount int64) {
	if e := c.entries.findSurely(key); e != nil && e.cycle == c {
		env := e.lock()
		e.holder.NoteAllowance(env, -amount)
		e.unlock(env)
	}
}

// lookInOutage answers a locked entry's look from the allowance, so that a caller who
// looks first is let in whenever one who spends would be.
func (e *entry) lookInOutage(unavailable check.Verdict) check.Verdict {
	if a := e.cycle.allowances; a != nil {
		if verdict, covered := a.Look(e.charge(e.cycle.current.Load(), 0)); covered {
			return verdict
		}
	}
	return unavailable
}
