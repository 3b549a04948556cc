package federate

import (
	"crypto/rand"
	"fmt"
	"sync"
)

// permits is a group's book of the open ones. The zero value is empty.
type permits struct {
	mu     sync.Mutex
	issuer issuer
	byID   map[string]*permit
	room   room
}

func (b *permits) claimRoom(p *permit) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.room.claim(p.policy, p.places); err != nil {
		return fmt.Errorf("%w: %w; release some", ErrTooManyPermits, err)
	}
	return nil
}

// add names a permit, and files it in the room that was claimed for it.
func (b *permits) add(p *permit) {
	secret := rand.Text()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byID == nil {
		b.issuer, b.byID = newIssuer(), map[string]*permit{}
	}
	p.id = b.issuer.id(secret)
	b.byID[p.id] = p
}

// remove frees a permit's room, whether or not it was filed.
func (b *permits) remove(p *permit) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.byID, p.id)
	b.room.free(p.policy, p.places)
}

// find returns nil, and no error, for a permit of this book that is over.
func (b *permits) find(id string) (*permit, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.issuer.issued(id) {
		return nil, fmt.Errorf("%w: this process did not issue it, and only the one that did can renew or release it", ErrUnknownPermit)
	}
	return b.byID[id], nil
}
