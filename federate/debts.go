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

// debts are the settled reservations whose cost could not all be charged, because
// the coordinator was out of reach. The zero value is empty.
type debts struct {
	// open includes those that are being charged just now.
	open atomic.Int64

	mu     sync.Mutex
	queued []*reservation
}

// add queues a reservation that is locked.
func (d *debts) add(r *reservation) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.queued) >= maxDebts {
		r.forgive()
		return
	}
	d.open.Add(1)
	d.queued = append(d.queued, r)
}

func (d *debts) takeAll() (all []*reservation) {
	d.mu.Lock()
	defer d.mu.Unlock()
	all, d.queued = d.queued, nil
	return all
}

// pay records an attempt to charge cost above the reservation, which is locked. It
// reports whether some is still owed.
func (r *reservation) pay(c *charge) (stillOwed bool) {
	paid := c.taken.Receipt.Taken
	c.Limiter.counts.admitted.Add(paid)
	r.settlement.Charged, r.owed = r.settlement.Charged+paid, c.Cost-paid
	if c.taken.Reason != check.Unavailable {
		r.forgive()
	}
	return r.owed > 0
}

func (r *reservation) forgive() { r.settlement.Shortfall, r.owed = r.settlement.Shortfall+r.owed, 0 }

// chargeDebts tries each debt once, on the policy that now has its name.
func (g *Group) chargeDebts(ctx context.Context) {
	if g.uplink.Link().Down {
		return
	}
	for batch := range slices.Chunk(g.debts.takeAll(), MaxChecks) {
		var checks []Check
		var debtors []*reservation
		for _, r := range batch {
			// Only this goroutine changes a queued debt, so it may read one unlocked.
			if l := g.Limiter(r.Limiter.name); l != nil && l.state.Load().Algorithm != Concurrency {
				checks, debtors = append(checks, Check{l, r.Key, r.owed}), append(debtors, r)
				continue
			}
			r.mu.Lock()
			r.forgive()
			r.mu.Unlock()
		}
		charges, err := takeAll(ctx, checks, true)
		for i, r := range debtors {
			r.mu.Lock()
			if err != nil || r.pay(&charges[i]) {
				g.debts.add(r)
			}
			r.mu.Unlock()
		}
		g.debts.open.Add(-int64(len(batch)))
	}
}

// abandonDebts logs what a group that has stopped could not charge.
func (g *Group) abandonDebts() {
	byPolicy := map[string]int64{}
	for _, r := range g.debts.takeAll() {
		r.mu.Lock()
		byPolicy[r.Limiter.name] = min(byPolicy[r.Limiter.name]+r.owed, maxDebited)
		r.forgive()
		r.mu.Unlock()
	}
	for _, policy := range slices.Sorted(maps.Keys(byPolicy)) {
		g.log.Warn("cost above reservations was never charged, as the coordinator was out of reach", "policy", policy, "cost", byPolicy[policy])
	}
}
