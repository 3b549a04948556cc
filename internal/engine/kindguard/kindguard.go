// Package kindguard keeps a policy from getting a second limit by changing between
// plain and fair. The two kinds count in different ledgers, and a fair budget does
// not record who spent it, so the spend cannot be carried over. Instead the first
// kind to lease in a window owns it, and the window is fenced for the other.
// Changing back lifts the fence.
package kindguard

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// Cure tells an operator why a policy is fenced, and what to do.
const Cure = "it changed between plain and fair, so it is fenced until its window ends; change it back, or rename it to start a new budget"

// Lease is a store's [coordinator.GlobalCoordinator.Lease].
type Lease func(context.Context, coordinator.Batch) (coordinator.Result, error)

// Kind is plain or fair. Its value is what it claims in the store; see claim.go.
type Kind int64

// The kinds. Zero is neither.
const (
	Plain Kind = 2
	Fair  Kind = 3
)

func kindOf(r *coordinator.Request) Kind {
	if r.Key == "" {
		return Fair
	}
	return Plain
}

// Guard knows which kind owns each policy's open windows. It is safe for concurrent use.
type Guard struct {
	log *slog.Logger
	// claims says that the store takes any policy and terms, so ownership can be
	// kept there. Otherwise the guard knows only what passed through it.
	claims bool

	mu     sync.Mutex
	owners map[ledger.BookID]owner
	// claimedAs is the kind that last claimed a window of each policy, and when.
	claimedAs      map[string]lastClaim
	nowMs, sweptMs int64
}

type owner struct {
	kind   Kind
	logged bool
}

type lastClaim struct {
	kind Kind
	atMs int64
}

// New returns a guard that has seen nothing.
func New(log *slog.Logger, claims bool) *Guard {
	return &Guard{log: log, claims: claims, owners: map[ledger.BookID]owner{}, claimedAs: map[string]lastClaim{}}
}

// Lease passes a batch to the store. A request in a window of the other kind can
// only give credit back, and is answered as fenced.
func (g *Guard) Lease(ctx context.Context, batch coordinator.Batch, lease Lease) (coordinator.Result, error) {
	seats := seatsAsRequests(batch.Seats)
	for _, requests := range [...][]coordinator.Request{batch.Requests, seats} {
		claimed := batch
		claimed.Requests, claimed.Seats, claimed.Stocks = requests, nil, nil
		if err := g.claim(ctx, claimed, lease); err != nil {
			return coordinator.Result{}, err
		}
	}
	unseated := g.clashes(seats)
	if len(unseated) > 0 {
		batch.Seats = slices.Clone(batch.Seats)
	}
	for _, i := range unseated {
		batch.Seats[i].Share = 0
	}
	fenced := g.clashes(batch.Requests)
	if len(fenced) > 0 {
		batch.Requests = slices.Clone(batch.Requests)
	}
	for _, i := range fenced {
		ledger.AskNothing(&batch.Requests[i])
	}
	result, err := lease(ctx, batch)
	if err != nil || len(result.Replies) != len(batch.Requests) {
		return result, err
	}
	g.record(batch.Requests, &result)
	for _, i := range unseated {
		if i < len(result.Seats) && result.Seats[i].Outcome == coordinator.Served {
			result.Seats[i].Outcome, result.Seats[i].Share = coordinator.Fenced, 0
		}
	}
	g.recordSeats(batch.Seats, &result)
	for _, i := range fenced {
		// A holder that was granted something before the clash still hears its total.
		if reply := &result.Replies[i]; reply.Outcome == coordinator.Served && reply.Granted <= batch.Requests[i].Have {
			reply.Outcome, reply.Granted = coordinator.Fenced, 0
		}
	}
	return result, nil
}

// Fences reports whether the guard knows the window to belong to the other kind.
func (g *Guard) Fences(policy string, window coordinator.Window, kind Kind) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	o, owned := g.owners[ledger.BookID{Policy: policy, Window: window}]
	return owned && o.kind != kind
}

// clashes lists the requests whose window belongs to the other kind.
func (g *Guard) clashes(requests []coordinator.Request) (indexes []int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := range requests {
		r := &requests[i]
		o, owned := g.owners[ledger.BookOf(r)]
		if !owned || o.kind == kindOf(r) {
			continue
		}
		indexes = append(indexes, i)
		if !o.logged && ledger.Asks(r) {
			g.owners[ledger.BookOf(r)] = owner{o.kind, true}
			g.log.Warn("a policy is fenced: "+Cure, "policy", r.Policy, "window_end_ms", r.Window.EndMs)
		}
	}
	return indexes
}

// record notes who holds credit in the windows that have begun. One that is only
// leased ahead stays free, as none of it can have been spent.
func (g *Guard) record(requests []coordinator.Request, result *coordinator.Result) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := range requests {
		if r := &requests[i]; result.Replies[i].Granted > 0 && r.Window.Contains(result.NowMs) {
			g.own(ledger.BookOf(r), kindOf(r))
		}
	}
	g.nowMs = result.NowMs
	const sweepEveryMs, forgetAfterMs = 10_000, 3_600_000
	if g.nowMs-g.sweptMs >= sweepEveryMs {
		g.sweptMs = g.nowMs
		maps.DeleteFunc(g.owners, func(book ledger.BookID, _ owner) bool { return book.Window.EndMs <= g.nowMs })
		maps.DeleteFunc(g.claimedAs, func(_ string, last lastClaim) bool { return g.nowMs-last.atMs > forgetAfterMs })
	}
}

func (g *Guard) own(book ledger.BookID, kind Kind) {
	if _, owned := g.owners[book]; !owned {
		g.owners[book] = owner{kind: kind}
	}
}
