package federate

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// deliver sends the refunds and the release that are due, and notes those that arrived. Each
// can be repeated by any process, so a failure is left for the next one.
func (s *stored) deliver(ctx context.Context) {
	if !s.Undelivered() {
		return
	}
	released := s.AwaitsRelease() && s.group.releaseHolds(s.Permit.Holds)
	arrived := slices.Concat(s.refundBalances(ctx), s.refundLedgers(ctx))
	var freedHolders bool
	made, _ := s.update(ctx, func(next *booking.Booking) (needed bool) {
		for _, i := range arrived {
			needed, next.Credits[i].Done = needed || !next.Credits[i].Done, true
		}
		if freedHolders = released && !next.Permit.Released; freedHolders {
			next.Permit.Released = true
		}
		return needed || freedHolders
	})
	if made && freedHolders {
		for _, h := range s.Permit.Holds {
			s.group.holders.put(h)
		}
	}
}

func (s *stored) refundBalances(ctx context.Context) (arrived []int) {
	var tickets []regional.Swap
	for i := range s.Credits {
		if c := &s.Credits[i]; c.Way == booking.ToBalance && s.Due(c) {
			tickets, arrived = append(tickets, booking.Ticket(s.id, i, c, s.Refund(c))), append(arrived, i)
			s.group.balances.watch(c, s.group.uplink.Now())
		}
	}
	if len(tickets) > 0 {
		if _, err := s.group.uplink.Swap(ctx, tickets...); err != nil {
			return nil
		}
	}
	return arrived
}

// refundLedgers fixes a deadline in the booking before it sends anything, as a ledger
// knows a repeat only for so long. A refund that has missed its deadline is lost.
func (s *stored) refundLedgers(ctx context.Context) (over []int) {
	up := s.group.uplink
	if up.Link().Down || !up.Link().Clock.Known() {
		return nil
	}
	_, err := s.update(ctx, func(next *booking.Booking) (needed bool) {
		for i := range next.Credits {
			if c := &next.Credits[i]; c.Way == booking.ToLedger && next.Due(c) && c.RefundByMs == 0 {
				c.RefundByMs, needed = up.EarliestMs()+coordinator.BaseHorizonMs, true
			}
		}
		return needed
	})
	for i := range s.Credits {
		c := &s.Credits[i]
		if err != nil || c.Way != booking.ToLedger || !s.Due(c) {
			continue
		}
		r, state := s.group.stockRequest(c.Policy, c.Key)
		if state == nil || r.Stock != c.Stock || min(c.RefundByMs, c.Window.EndMs) <= up.EarliestMs() {
			over = append(over, i)
			continue
		}
		r.Holder, r.Step, r.RefundByMs, r.Refunds = c.Holder, 1, c.RefundByMs, []coordinator.Debt{{Amount: s.Refund(c)}}
		if r.Stock.Algorithm == coordinator.SlidingWindow {
			r.Refunds[0].BackAtMs = c.Window.EndMs
		}
		if reply := up.StepStock(r); reply != nil && reply.Outcome != coordinator.Unavailable {
			over = append(over, i)
		}
	}
	return over
}

// stockRequest starts a request for a key of a policy as it is now. The state is nil if that has no stock.
func (g *Group) stockRequest(policy, key string) (coordinator.StockRequest, *limiterState) {
	state := g.limiterOrClosed(policy).state.Load()
	rule := state.engine.Stock
	if rule == nil {
		return coordinator.StockRequest{}, nil
	}
	limit := state.engine.TermsOf(key).Limit
	r := coordinator.StockRequest{Stock: rule.ID(policy), Key: key, Terms: rule.Seats.Terms, RefillUs: rule.RefillUs(limit)}
	r.Terms.Limit = rule.Size(limit)
	return r, state
}

// recordRefunds takes what goes to balances off the keys' usage: the credits that waited for the issuer, or the others.
func (s *stored) recordRefunds(issuerFirst bool) {
	nowMs := s.group.uplink.EarliestMs()
	for i := range s.Credits {
		c := &s.Credits[i]
		if c.Way != booking.ToBalance || c.Budget == 0 || c.IssuerFirst != issuerFirst {
			continue
		}
		// A call that paid two windows may count in the one that has ended.
		laterIsOpen := slices.ContainsFunc(s.Credits, func(other booking.Credit) bool { return other.Budget == c.Budget && other.Window.EndMs > nowMs })
		if c.Window.EndMs > nowMs || c.Counted && laterIsOpen {
			recorder := s.group.limiterOrClosed(c.Policy).state.Load().engine.Recorder
			keyterms.RecordPaid(recorder, s.Budgets[c.Budget-1].Key, c.Window, -s.Refund(c), c.Counted)
		}
	}
}

// rebate takes refunds off tenants' use, in place of an issuer that is gone.
func (s *stored) rebate() {
	for i := range s.Credits {
		c := &s.Credits[i]
		if fair, able := s.group.limiterOrClosed(c.Policy).state.Load().meter.(meter.Rebater); able && c.Fair && c.Budget > 0 {
			fair.Rebate(s.Budgets[c.Budget-1].Key, c.Window, s.Refund(c))
		}
	}
}

const (
	// A balance that took a refund is released after this long, even if it is in use. A
	// trickle of calls would otherwise keep a large refund from other regions.
	lookEvery = time.Second
	// One that is still there after this many looks has been refilled by its holders, who see it back.
	looksAtBalance = 3
	// Past maxBalances, a refund waits for the next call on its key.
	maxBalances, looksPerTrip = 100_000, 100
)

// balances are those that took refunds. No holder may know, so this process sees them
// released to the coordinator. The zero value is empty.
type balances struct {
	mu      sync.Mutex
	watched map[regional.BalanceID]*watchedBalance
}

type watchedBalance struct {
	terms coordinator.Terms
	dueAt clock.Mono
	looks int
	// refunded says that a refund has come since the last look left.
	refunded bool
}

func (b *balances) watch(c *booking.Credit, now clock.Mono) {
	id := regional.BalanceID{Policy: c.Policy, Key: c.Key, Window: c.Window}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.watched == nil {
		b.watched = map[regional.BalanceID]*watchedBalance{}
	}
	if w := b.watched[id]; w != nil {
		w.terms, w.looks, w.refunded = c.Terms, 0, true
	} else if len(b.watched) < maxBalances {
		b.watched[id] = &watchedBalance{terms: c.Terms, dueAt: now.Add(lookEvery)}
	}
}

func (b *balances) due(now clock.Mono, nowMs int64, leaving bool) (looks []wallet.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for id, w := range b.watched {
		if id.Window.EndMs <= nowMs {
			delete(b.watched, id)
		} else if leaving || w.dueAt <= now {
			w.dueAt, w.refunded = now.Add(lookEvery), false
			look := coordinator.Request{Policy: id.Policy, Key: id.Key, Window: id.Window, Holder: 1, Terms: w.terms}
			// Another process may have released the refund, and stopped before the coordinator heard.
			looks = append(looks, wallet.Request{Request: look, Route: wallet.ViaEscrow, Sync: true, Release: true})
		}
	}
	return looks
}

func (b *balances) looked(look *wallet.Request, reply *wallet.Reply) {
	id := regional.BalanceID{Policy: look.Policy, Key: look.Key, Window: look.Window}
	b.mu.Lock()
	defer b.mu.Unlock()
	w := b.watched[id]
	if w == nil {
		return
	}
	if reply.Lost || reply.Escrow.OutOfSync || w.refunded {
		return
	}
	if w.looks++; reply.Escrow.Unreleased == 0 || w.looks >= looksAtBalance {
		delete(b.watched, id)
	}
}

func (g *Group) releaseBalances(ctx context.Context, leaving bool) {
	up := g.uplink
	for looks := range slices.Chunk(g.balances.due(up.Now(), up.EarliestMs(), leaving), looksPerTrip) {
		if ctx.Err() != nil || up.Link().Down || !up.EscrowAnswers() {
			return
		}
		for i, reply := range up.ViaEscrow(looks) {
			g.balances.looked(&looks[i], &reply)
		}
	}
}
