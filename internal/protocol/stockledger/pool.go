package stockledger

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// An account with no part only serves to recognise a repeat. A slow caller opens a new one for
// each call, which under a long lease would fill the key. So a key that has over crowdedAccounts
// drops the oldest of those that have taken no step for emptyAccountMs.
const crowdedAccounts, emptyAccountMs = 32, 5000

// open brings a key's record up to the present.
func (s *step) open(record Record, seats *roster) key {
	k := decodeKey(record)
	if k.idleAtMs <= s.nowMs || s.voids(k.fenceMs) || k.atMs > s.nowMs+1 {
		k = key{atMs: s.nowMs}
		if s.is(coordinator.TokenBucket) && s.nowMs < s.spentAtMs+s.recoveryMs {
			k.owed.Amount, k.atMs, k.paidAtMs = s.Terms.Limit, s.spentAtMs, s.spentAtMs+s.recoveryMs
		}
	}
	if untilMs := seats.pausedUntilMs(s); untilMs > max(k.recall.untilMs, s.nowMs) {
		k.recall = recall{untilMs: untilMs}
	}
	if k.recall.untilMs <= s.nowMs {
		k.recall, k.withheld = recall{}, seats.part(s.Terms.Limit, seats.setAside)
	}
	for i := 0; i < len(k.accounts); {
		a := k.accounts[i]
		switch {
		case s.goneAtMs(&a) <= s.nowMs:
			s.advance(&k, a.untilMs)
			if k.accounts = slices.Delete(k.accounts, i, i+1); s.is(coordinator.TokenBucket) && a.part > 0 {
				s.owe(&k, coordinator.Debt{Amount: a.part})
			}
		case len(k.accounts) > crowdedAccounts && a.part == 0 && a.seenMs+emptyAccountMs <= s.nowMs:
			k.accounts = slices.Delete(k.accounts, i, i+1)
		default:
			i++
		}
	}
	s.advance(&k, s.nowMs)
	return k
}

// goneAtMs is when an account that is not renewed leaves. Its whole part may have been spent
// at the lease's end. A bucket then owes that part. A sliding window keeps the account for
// a window more, so that a holder that comes back can say what it really spent.
func (s *step) goneAtMs(a *account) int64 {
	if s.is(coordinator.SlidingWindow) && a.part > 0 {
		return a.untilMs + s.Stock.WindowMs
	}
	return a.untilMs
}

func (s *step) pool(k *key) int64 {
	pool := s.Terms.Limit - k.withheld
	for i := range k.accounts {
		pool = max(pool-k.accounts[i].part, 0)
	}
	return max(pool, 0)
}

// advance lets the pool's credit come back.
func (s *step) advance(k *key, toMs int64) {
	if toMs <= k.atMs {
		return
	}
	if s.is(coordinator.TokenBucket) {
		k.owed.Drain(s.regained(k, min(toMs-k.atMs, s.recoveryMs)))
		if k.paidAtMs <= toMs {
			k.owed = stock.Owed{}
		}
	}
	for ; len(k.slots) > 0 && k.slots[0].endMs <= toMs; k.slots = k.slots[1:] {
		k.owed.Amount -= k.slots[0].amount
	}
	k.atMs = toMs
}

func (s *step) regained(k *key, elapsedMs int64) float64 {
	return stock.Regained(s.pool(k), elapsedMs*1000, max(s.RefillUs, 1))
}

// owe adds a debt to the pool. The clock is read in whole milliseconds, so the debt may have
// arisen at the very end of this one.
func (s *step) owe(k *key, debt coordinator.Debt) {
	if debt.Amount = min(debt.Amount, 2*coordinator.MaxLimit-k.owed.Amount); debt.Amount == 0 {
		return
	}
	if s.is(coordinator.TokenBucket) {
		if float64(k.owed.Amount)-k.owed.Progress < stock.Regained(s.Terms.Limit, 1000, max(s.RefillUs, 1)) && k.atMs == s.nowMs {
			k.atMs++
		}
		k.owed.Add(debt)
		k.paidAtMs = max(k.paidAtMs, k.atMs+s.recoveryMs)
		return
	}
	if debt.BackAtMs <= s.nowMs {
		return
	}
	endMs := stock.SlotEndMs(min(debt.BackAtMs, s.nowMs+1+s.Stock.WindowMs), s.Stock.WindowMs)
	index := k.firstSlot(endMs)
	if index == len(k.slots) || k.slots[index].endMs != endMs {
		k.slots = slices.Insert(k.slots, index, slot{endMs: endMs})
	}
	k.slots[index].amount += debt.Amount
	k.owed.Amount += debt.Amount
}

// refund removes a debt. In a sliding window it takes the earliest slots that could hold the
// spending, as a later one may be somebody else's.
func (s *step) refund(k *key, refund coordinator.Debt) {
	if s.is(coordinator.TokenBucket) {
		k.owed.Remove(refund)
		return
	}
	if refund.BackAtMs <= s.nowMs {
		return
	}
	for i := k.firstSlot(refund.BackAtMs); i < len(k.slots); i++ {
		taken := min(refund.Amount, k.slots[i].amount)
		k.slots[i].amount, k.owed.Amount, refund.Amount = k.slots[i].amount-taken, k.owed.Amount-taken, refund.Amount-taken
	}
	k.slots = slices.DeleteFunc(k.slots, func(s slot) bool { return s.amount == 0 })
}

// firstSlot returns the index of the first slot that ends at or after a time.
func (k *key) firstSlot(atMs int64) (index int) {
	for index < len(k.slots) && k.slots[index].endMs < atMs {
		index++
	}
	return index
}

func (k *key) debts() (debts []coordinator.Debt) {
	for _, s := range k.slots {
		debts = append(debts, coordinator.Debt{Amount: s.amount, BackAtMs: s.endMs})
	}
	if debts == nil && k.owed.Amount > 0 {
		debts = append(debts, coordinator.Debt{Amount: k.owed.Amount, Progress: k.owed.Progress})
	}
	return debts
}

// idleAtMs is when the key, left alone, is the same as one that was never used.
func (s *step) idleAtMs(k *key, seats *roster) int64 {
	atMs := max(k.recall.untilMs, s.nowMs+1)
	if count := len(k.slots); count > 0 {
		atMs = max(atMs, k.slots[count-1].endMs)
	} else if k.owed.Amount > 0 {
		// The set-aside may be withheld again before the debt is paid.
		pool := s.pool(k) - seats.part(s.Terms.Limit, seats.setAside) + k.withheld
		paidAtMs := k.paidAtMs
		if k.owed.Amount < pool {
			paidAtMs = min(paidAtMs, s.nowMs+int64(float64(s.recoveryMs)*float64(k.owed.Amount)/float64(pool))+2)
		}
		atMs = max(atMs, paidAtMs)
	}
	for i := range k.accounts {
		a := &k.accounts[i]
		if atMs = max(atMs, a.untilMs); a.part > 0 {
			atMs = max(atMs, a.untilMs+s.recoveryMs)
		}
	}
	return atMs
}
