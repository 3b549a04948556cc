package federate

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

const (
	// A balance that took a refund is released after this long, even if it is in use. A
	// trickle of calls would otherwise keep a large refund from other regions.
	lookEvery = time.Second
	// Credit that remains after this many looks is from a refill, and its holders will release it.
	looksAtBalance = 3
	// Past maxBalances, a refund waits for the next call on its key.
	maxBalances, looksPerTrip = 100_000, 100
)

// balances are those that took refunds. Perhaps no holder knows of them, so this process
// releases them to the coordinator. The zero value is empty.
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

func ledgerOfCredit(c *booking.Credit) regional.BalanceID {
	return regional.BalanceID{Policy: c.Policy, Key: c.Key, Window: c.Window}
}

func ledgerOfRequest(r *coordinator.Request) regional.BalanceID {
	return regional.BalanceID{Policy: r.Policy, Key: r.Key, Window: r.Window}
}

func (b *balances) watch(c *booking.Credit, now clock.Mono) {
	id := ledgerOfCredit(c)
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

func (b *balances) anyWatched() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.watched) > 0
}

func (b *balances) looked(look *wallet.Request, reply *wallet.Reply) {
	id := ledgerOfRequest(&look.Request)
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
