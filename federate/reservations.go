package federate

import (
	"container/list"
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const (
	// Settled reservations are remembered so that a retry gets the same answer.
	maxSettledReservations = 100_000
	reservationLifetime    = 10 * time.Minute
	maxDebited             = 1 << 62
)

var errSettled = fmt.Errorf("%w: it is already settled", ErrUnknownReservation)

type reservation struct {
	id string
	// limiter is the one that Reserve was called on. It learns from the settlement.
	limiter         *Limiter
	cost, predicted int64
	decision        Decision
	openedAt        clock.Mono
	// permit is the id of the one that came with it, if any.
	permit string
	// place is in the open list until it is settled or expires; the book guards it.
	place *list.Element

	mu turn
	// budgets begins with the limiter's.
	budgets []budget
	record  record
}

func newReservation(charges []charge, predicted int64, permit string) *reservation {
	own := &charges[0]
	r := &reservation{
		limiter: own.Limiter, cost: own.Cost, predicted: predicted, decision: own.decision,
		openedAt: own.Limiter.group.uplink.Now(), permit: permit, budgets: make([]budget, len(charges)),
	}
	for i := range charges {
		b := &r.budgets[i]
		b.charge, b.Key = charges[i], strings.Clone(charges[i].Key)
		b.taken.Key = b.Key
		for j := range b.caps {
			node := &b.caps[j]
			node.Key = strings.Clone(node.Key)
			node.taken.Key = node.Key
		}
	}
	r.record = &localRecord{of: r}
	return r
}

func (r *reservation) expectRefunds(change int32) {
	for i := range r.budgets {
		r.budgets[i].expectRefunds(change)
	}
}

// reservations is a group's book of them. The zero value is empty.
type reservations struct {
	mu     sync.Mutex
	issuer issuer
	byID   map[string]*reservation
	// Both are oldest first.
	open    list.List
	settled []*reservation
	room    room
}

func (b *reservations) claimRoom(policy string, now clock.Mono) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expire(now)
	if err := b.room.claim(policy, 1); err != nil {
		return fmt.Errorf("%w: %w; settle some", ErrTooManyReservations, err)
	}
	return nil
}

func (b *reservations) returnRoom(policy string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.room.free(policy, 1)
}

func (b *reservations) count(policy string) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.room.byPolicy[policy]
}

// end takes an open reservation off the list.
func (b *reservations) end(r *reservation) {
	b.open.Remove(r.place)
	r.place = nil
	r.expectRefunds(-1)
	b.room.free(r.limiter.name, 1)
}

// add files a reservation in the room that was claimed for it, and returns its id.
func (b *reservations) add(r *reservation, why unshared) string {
	secret := rand.Text() + string(why)
	r.expectRefunds(1)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byID == nil {
		b.issuer, b.byID = newIssuer(), map[string]*reservation{}
	}
	r.id, r.place = b.issuer.id(secret), b.open.PushBack(r)
	b.byID[r.id] = r
	return r.id
}

// find checks a call on a reservation, and returns the reservation.
func (b *reservations) find(id string, cost int64, now clock.Mono) (*reservation, error) {
	if err := validateCost(cost); err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expire(now)
	if r := b.byID[id]; r != nil {
		return r, nil
	}
	if !b.issuer.issued(id) {
		return nil, fmt.Errorf("%w: this process did not issue it, and only the one that did can settle it, as %s", ErrUnknownReservation, whyUnshared(id))
	}
	return nil, errExpired
}

func (b *reservations) settle(r *reservation) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.place != nil {
		b.end(r)
		b.settled = append(b.settled, r)
	}
	// A settled reservation is kept for a while, and must not keep an evicted key with it.
	for i := range r.budgets {
		r.budgets[i].taken, r.budgets[i].caps = meter.Taken{}, nil
	}
}

func (b *reservations) expire(now clock.Mono) {
	for oldest := b.open.Front(); oldest != nil; oldest = b.open.Front() {
		r, _ := oldest.Value.(*reservation)
		if now.Sub(r.openedAt) < reservationLifetime {
			break
		}
		b.end(r)
		delete(b.byID, r.id)
	}
	for len(b.settled) > maxSettledReservations || len(b.settled) > 0 && now.Sub(b.settled[0].openedAt) >= 2*reservationLifetime {
		delete(b.byID, b.settled[0].id)
		b.settled[0], b.settled = nil, b.settled[1:]
	}
}

// tendReservations ends the reservations that are too old, and charges debts.
func (g *Group) tendReservations(ctx context.Context) {
	for range pause.Every(ctx, 250*time.Millisecond) {
		g.reservations.mu.Lock()
		g.reservations.expire(g.uplink.Now())
		g.reservations.mu.Unlock()
		g.chargeDebts(ctx)
	}
}
