package federate

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tranche/tranche/internal/protocol/check"
)

// Past this many debts, a settlement in an outage is a shortfall.
const maxDebts = 100_000

// debt is a budget of a settled reservation that could not be charged all of the cost,
// because the coordinator was out of reach.
type debt struct {
	*budget
	of *reservation
}

// debts wait for the coordinator. The zero value is empty.
type debts struct {
	// open includes those that are being charged just now.
	open atomic.Int64

	mu     sync.Mutex
	queued []debt
}

// add queues a debt whose reservation is locked.
func (d *debts) add(owing debt) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.queued) >= maxDebts {
		owing.forgive()
		return
	}
	d.open.Add(1)
	d.queued = append(d.queued, owing)
}

func (d *debts) takeAll() (all []debt) {
	d.mu.Lock()
	defer d.mu.Unlock()
	all, d.queued = d.queued, nil
	return all
}

// pay records an attempt to charge cost above the reservation, which is locked. It
// reports whether some is still owed.
func (b *budget) pay(c *charge) (stillOwed bool) {
	paid := c.taken.Receipt.Taken
	c.cutCaps(paid)
	b.settlement.Charged, b.owed = b.settlement.Charged+paid, c.Cost-paid
	if c.taken.Reason != check.Unavailable {
		b.forgive()
	}
	return b.owed > 0
}

func (c *charge) countPaid() {
	c.Limiter.counts.admitted.Add(c.taken.Receipt.Taken)
	c.keepAllBut(0)
}

func (b *budget) forgive() { b.settlement.Shortfall, b.owed = b.settlement.Shortfall+b.owed, 0 }

// chargeDebts tries each debt once, on the policy that now has its name.
func (g *Group) chargeDebts(ctx context.Context) {
	if g.uplink.Link().Down {
		return
	}
	for batch := range slices.Chunk(g.debts.takeAll(), MaxChecks) {
		var checks []Check
		var debtors []debt
		for _, owing := range batch {
			// Only this goroutine changes a queued debt, so it may read one unlocked.
			if l := owing.limiterNow(); l.chargeable() {
				checks, debtors = append(checks, Check{l, owing.Key, owing.owed}), append(debtors, owing)
				continue
			}
			owing.of.mu.Lock()
			owing.forgive()
			owing.of.mu.Unlock()
		}
		charges, err := takeAll(ctx, checks, true)
		for i, owing := range debtors {
			if err == nil {
				charges[i].countPaid()
			}
			owing.of.mu.Lock()
			if err != nil || owing.pay(&charges[i]) {
				g.debts.add(owing)
			}
			owing.of.mu.Unlock()
		}
		g.debts.open.Add(-int64(len(batch)))
	}
}

// abandonDebts logs what a group that has stopped could not charge.
func (g *Group) abandonDebts() {
	byPolicy := map[string]int64{}
	for _, owing := range g.debts.takeAll() {
		owing.of.mu.Lock()
		byPolicy[owing.Limiter.name] = min(byPolicy[owing.Limiter.name]+owing.owed, maxDebited)
		owing.forgive()
		owing.of.mu.Unlock()
	}
	for _, policy := range slices.Sorted(maps.Keys(byPolicy)) {
		g.log.Warn("cost above reservations was never charged, as the coordinator was out of reach", "policy", policy, "cost", byPolicy[policy])
	}
}
