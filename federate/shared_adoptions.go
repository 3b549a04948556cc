package federate

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/regional"
)

const (
	// Past maxAdoptions ledgers, a refund stays spent.
	maxAdoptions = 100_000
	// An id serves later refunds for this long, so that a ledger does not gain an account for each.
	adoptionKept = 5 * time.Minute
)

// adoptions are the refunds that this process makes in place of issuers that are gone. The zero value is empty.
type adoptions struct {
	mu       sync.Mutex
	byLedger map[regional.BalanceID]*adoption
}

type adoption struct {
	booking.Adoption
	usedAt clock.Mono
}

// adoptRefunds must be called once, by the process that has taken over the collection.
func (s *stored) adoptRefunds() {
	all := &s.group.adoptions
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byLedger == nil {
		all.byLedger = map[regional.BalanceID]*adoption{}
	}
	for i := range s.Credits {
		c := &s.Credits[i]
		if c.Way != booking.ByAdoption {
			continue
		}
		id := ledgerOfCredit(c)
		if all.byLedger[id] == nil && len(all.byLedger) < maxAdoptions {
			all.byLedger[id] = &adoption{Adoption: booking.NewAdoption(c, newHolderID())}
		}
		if a := all.byLedger[id]; a != nil {
			a.Add(s.Refund(c))
			a.usedAt = s.group.uplink.Now()
		}
	}
}

func (all *adoptions) due(now clock.Mono, nowMs int64) (requests []coordinator.Request) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for id, a := range all.byLedger {
		switch request, due := a.Request(); {
		case id.Window.EndMs <= nowMs, !due && now.Sub(a.usedAt) >= adoptionKept:
			delete(all.byLedger, id)
		case due:
			requests = append(requests, request)
		}
	}
	return requests
}

func (all *adoptions) accept(r *coordinator.Request, reply *coordinator.Reply) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if a := all.byLedger[ledgerOfRequest(r)]; a != nil {
		a.Accept(r, reply, newHolderID())
	}
}

// returnAdopted makes two passes: one adopts credit, and the next returns it.
func (g *Group) returnAdopted(ctx context.Context) {
	up := g.uplink
	for range 2 {
		for requests := range slices.Chunk(g.adoptions.due(up.Now(), up.EarliestMs()), looksPerTrip) {
			if ctx.Err() != nil || up.Link().Down {
				return
			}
			for i, reply := range up.Lease(ctx, requests) {
				g.adoptions.accept(&requests[i], &reply)
			}
		}
	}
}
