package stockledger

import (
	"math"

	"github.com/tranche/tranche/coordinator"
)

const (
	// A holder that has been silent this long is left out when the stock is divided.
	claimLastsMs = 1000
	// A part may be this fraction above its share, so that noise in demand moves no credit.
	slackParts = 8
)

// rivals sums a key's other accounts.
type rivals struct {
	count, parts int64
	// These leave out the silent ones.
	claimants, claims, unmet, demand, spare int64
}

func (k *key) rivals(nowMs int64) (sum rivals) {
	add := func(total *int64, amount int64) { *total = min(*total+amount, coordinator.MaxLimit) }
	for i := range k.accounts {
		a := &k.accounts[i]
		add(&sum.parts, a.part)
		live := nowMs-a.seenMs < claimLastsMs
		if a.part > 0 || live && a.claim > 0 {
			sum.count++
		}
		if live {
			add(&sum.spare, a.spare)
		}
		if live && a.claim > 0 {
			add(&sum.claims, a.claim)
			add(&sum.claimants, 1)
			add(&sum.unmet, a.unmet)
			add(&sum.demand, a.demand)
		}
	}
	return sum
}

// asked is the cost of the waiting calls, up to the whole stock.
func (s *step) asked() (total int64) {
	for _, run := range s.Calls {
		total = min(total+min(run.Count, s.Terms.Limit/run.Cost)*run.Cost, s.Terms.Limit)
	}
	return total
}

// grant serves the waiting calls from the pool, and then adds to the holder's part.
func (s *step) grant(k *key, a *account, others *rivals, asked int64) {
	shared := s.Terms.Limit - k.withheld
	free := max(shared-others.parts-a.part-k.owed.Amount, 0)
	served := int64(0)
	for _, run := range s.Calls {
		served += min(run.Count, (free-served)/run.Cost) * run.Cost
	}
	if s.is(coordinator.Concurrency) {
		// A permit must stay inside a lease, so it is a part and never the pool's debt.
		a.granted = served
	} else if a.charged = served; served > 0 {
		s.owe(k, coordinator.Debt{Amount: served, BackAtMs: math.MaxInt64})
	}
	free, a.unmet = free-served, max(asked-served, 0)
	a.claim = min(max(s.Want, a.part+a.granted+a.unmet), s.Terms.Limit)
	// Calls that wait elsewhere come before credit that is only held in case.
	a.most = min(s.most(a.part, shared, others), a.part+a.granted+free-min(others.unmet, a.spare+free))
	extra := max(min(a.most-a.part-a.granted, free), 0)
	a.granted += extra
	a.part, a.spare = a.part+a.granted, a.spare+extra
	if extra > 0 {
		// The pool has shrunk and so refills more slowly. Its debt may now take a whole refill.
		k.paidAtMs = max(k.paidAtMs, s.nowMs+s.recoveryMs)
	}
}

// most is the largest part that the holder should have.
func (s *step) most(part, shared int64, others *rivals) int64 {
	most := s.Want
	if s.Want+others.claims > shared {
		share := int64(math.Ceil(float64(shared) * float64(s.Demand) / float64(max(s.Demand+others.demand, 1))))
		most = max(shared-others.claims, share)
		if part > most && part <= share+share/slackParts {
			most = part
		}
		most = min(most, s.Want, shared-others.claimants)
	}
	return max(min(most, shared-others.parts), 0)
}
