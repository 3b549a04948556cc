package stockledger

import (
	"slices"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// RosterKey holds a stock's seats and recalls. No caller's key is empty.
const RosterKey = ""

// Records is a store's stocks, as seen inside one atomic step.
type Records interface {
	// Stock returns the empty Record for a key that has none.
	Stock(id coordinator.StockID, key string) Record
	// PutStock is never given the empty Record.
	PutStock(id coordinator.StockID, key string, record Record)
	// CountStocks is the number of keys with a record, the roster aside.
	CountStocks(id coordinator.StockID) int64
}

// Moment is what a step knows besides its requests.
type Moment struct {
	NowMs int64
	// Fences needs only LostAtMs and Orders.
	Fences coordinator.Status
	// Region is the caller's number in [ledger.Meta.Regions].
	Region uint32
}

// Lease serves the stock requests of a batch that [ledger.Lease] has just taken. A store
// below [coordinator.SeatsLevel] has no stocks, and gives no replies.
func Lease(meta *ledger.Meta, records Records, batch *coordinator.Batch) []coordinator.StockReply {
	if len(batch.Stocks) == 0 || !meta.HasSeats() {
		return nil
	}
	region := strings.ToValidUTF8(batch.Region, "\uFFFD")
	number := slices.IndexFunc(meta.Regions, func(c ledger.Contact) bool { return c.Name == region }) + 1
	return Serve(records, batch.Stocks, &Moment{
		NowMs: meta.ClockMs, Fences: coordinator.Status{LostAtMs: meta.LostAtMs, Orders: meta.Orders}, Region: uint32(number),
	})
}

// Serve applies valid requests in order. The clock must never run back.
func Serve(records Records, requests []coordinator.StockRequest, at *Moment) []coordinator.StockReply {
	replies := make([]coordinator.StockReply, len(requests))
	rosters := map[coordinator.StockID]*roster{}
	for i := range requests {
		r := &requests[i]
		s := newStep(r, at)
		if replies[i] = s.fence(); replies[i].Outcome == coordinator.Fenced {
			continue
		}
		seats := rosters[r.Stock]
		if seats == nil {
			seats = decodeRoster(records.Stock(r.Stock, RosterKey))
			rosters[r.Stock] = seats
		}
		if seats.catchUp(&s); r.Key == RosterKey {
			seats.sit(&s, &replies[i])
		} else {
			s.lease(records, seats, &replies[i])
		}
	}
	for id, seats := range rosters {
		if seats.changed {
			records.PutStock(id, RosterKey, seats.encode())
		}
	}
	return replies
}

// step is one request, and the times that follow from its terms.
type step struct {
	*coordinator.StockRequest
	nowMs  int64
	region uint32
	// spentAtMs is when the last lease from before a fence ended, or 0. Everything counts as spent then.
	spentAtMs int64
	// lastFenceMs is the time of the last loss or order, whether or not it fenced this policy.
	lastFenceMs int64
	// recoveryMs is the longest that spent credit takes to come back.
	recoveryMs int64
	// longestLeaseMs allows for leases given under earlier terms.
	longestLeaseMs int64
}

func newStep(r *coordinator.StockRequest, at *Moment) step {
	s := step{
		StockRequest: r, nowMs: at.NowMs, region: at.Region, spentAtMs: at.Fences.FencedBeforeMs(r.Stock.Policy, r.Terms),
		longestLeaseMs: max(r.Terms.HorizonMs, r.Terms.PastHorizonMs),
		lastFenceMs:    max(at.Fences.LostAtMs, at.Fences.Orders[""], at.Fences.Orders[r.Stock.Policy]),
	}
	switch r.Stock.Algorithm {
	case coordinator.TokenBucket:
		s.recoveryMs = r.RefillUs/1000 + 2
	case coordinator.SlidingWindow:
		s.recoveryMs = r.Stock.WindowMs + stock.SlotMs(r.Stock.WindowMs) + 1
	default:
	}
	return s
}

func (s *step) is(algorithm coordinator.Algorithm) bool { return s.Stock.Algorithm == algorithm }

// voids reports whether a record is out of date, given the last fence before it was written.
// It is if there has been another fence since, or if the clock has been set back past that one.
func (s *step) voids(fenceMs int64) bool {
	return fenceMs < s.spentAtMs-s.longestLeaseMs-coordinator.FenceMarginMs || fenceMs > s.nowMs
}

// settlingMs is how long seats must leave a key alone after it has taken from the set-aside. It
// covers the lease of that credit, its time to come back, and one lease of a seat.
func (s *step) settlingMs() int64 { return s.recoveryMs + 2*s.longestLeaseMs }

// fence starts the reply, which is complete if it is Fenced.
func (s *step) fence() coordinator.StockReply {
	reply := coordinator.StockReply{Outcome: coordinator.Served, NowMs: s.nowMs, Limit: s.Terms.Limit, RefillUs: s.RefillUs}
	opensAtMs := s.spentAtMs
	if opensAtMs > 0 && s.is(coordinator.SlidingWindow) {
		opensAtMs += s.Stock.WindowMs
	}
	if s.nowMs < opensAtMs {
		reply.Outcome, reply.PauseMs = coordinator.Fenced, opensAtMs-s.nowMs
	}
	return reply
}

// lease serves a key. A request that changes nothing leaves no trace, so that looking at a
// key, or being refused by an empty one, writes nothing.
func (s *step) lease(records Records, seats *roster, reply *coordinator.StockReply) {
	before := records.Stock(s.Stock, s.Key)
	k := s.open(before, seats)
	index := slices.IndexFunc(k.accounts, func(a account) bool { return a.holder == s.Holder })
	a := account{holder: s.Holder}
	if index >= 0 {
		a = k.accounts[index]
		k.accounts = slices.Delete(k.accounts, index, index+1)
	}
	full := before == "" && s.Terms.MaxKeys > 0 && records.CountStocks(s.Stock) >= s.Terms.MaxKeys
	switch {
	case full && len(s.Debts) == 0:
		reply.Outcome = coordinator.TooManyKeys
		return
	case s.Step < a.step, len(k.accounts) >= maxAccounts:
		reply.Outcome = coordinator.Unavailable
		return
	}
	recalled := k.recall
	s.serve(&k, &a, seats, reply)
	if a.part > 0 || a.charged > 0 || index >= 0 || len(s.Debts)+len(s.Refunds) > 0 || a.claim > 0 && reply.Elsewhere > 0 {
		k.accounts = append(k.accounts, a)
	} else if k.recall == recalled {
		return
	}
	k.idleAtMs, k.fenceMs = s.idleAtMs(&k, seats), s.lastFenceMs
	seats.outlast(k.idleAtMs)
	records.PutStock(s.Stock, s.Key, k.encode())
}

// serve takes the holder's step, or repeats its answer. The key's accounts are the others'.
func (s *step) serve(k *key, a *account, seats *roster, reply *coordinator.StockReply) {
	fresh, unmet := s.Step > a.step, int64(0)
	if fresh {
		s.takeBack(k, a)
		unmet = s.asked()
	}
	rivals := k.rivals(s.nowMs)
	aside, used := seats.part(s.Terms.Limit, seats.setAside), rivals.parts+a.part+k.owed.Amount
	if aside > 0 && used+unmet+max(s.Want-a.part, 0) > s.Terms.Limit-aside {
		k.recall = seats.recall(s, k.recall)
	}
	withheld, awaited := seats.withheld(s, k.recall)
	if k.withheld = withheld; fresh {
		s.grant(k, a, &rivals, unmet)
	}
	// A holder may go on counting on a longer lease that it was given under earlier terms.
	a.untilMs, a.region = max(a.untilMs, s.nowMs+s.Terms.HorizonMs), s.region

	reply.LeaseMs, reply.PauseMs = s.Terms.HorizonMs, max(k.recall.untilMs-s.nowMs, 0)
	reply.Kept, reply.Granted, reply.Most, reply.Charged = a.part-a.granted, a.granted, a.most, a.charged
	reply.Pool, reply.Debts = max(s.Terms.Limit-withheld-rivals.parts-a.part, 0), k.debts()
	reply.Elsewhere, reply.Awaited, reply.Rivals = rivals.parts, awaited+rivals.spare, rivals.count
}

// takeBack applies what the holder returns, owes and refunds.
func (s *step) takeBack(k *key, a *account) {
	kept := s.Hold
	if kept > a.part {
		kept = 0
	}
	*a = account{holder: s.Holder, step: s.Step, untilMs: a.untilMs, part: kept, spare: min(s.Spare, kept), demand: s.Demand, seenMs: s.nowMs}
	if s.is(coordinator.Concurrency) {
		return
	}
	for _, debt := range s.Debts {
		s.owe(k, debt)
	}
	// The account outlives the deadline, so a repeat is either recognised or too late.
	if s.nowMs < s.RefundByMs && s.RefundByMs <= s.nowMs+min(s.Terms.HorizonMs, emptyAccountMs) {
		for _, refund := range s.Refunds {
			s.refund(k, refund)
		}
	}
}
