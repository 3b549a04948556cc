package federate

import (
	"crypto/rand"
	"fmt"
	"strings"
)

const (
	// A policy may have as many open in a book as there is room left: half of this on its
	// own. It takes about 18 policies that leak them to leave none for the others.
	maxOpenInBook = 200_000
	issuerLength  = 8
)

// room bounds a book of reservations or permits. It counts the open ones and the calls
// under way. The zero value is empty.
type room struct {
	taken    int64
	byPolicy map[string]int64
}

func (r *room) claim(policy string, places int64) error {
	if own := r.byPolicy[policy]; own+places > maxOpenInBook-r.taken {
		return fmt.Errorf("the policy %q has %d, and others have %d", policy, own, r.taken-own)
	}
	if r.byPolicy == nil {
		r.byPolicy = map[string]int64{}
	}
	r.taken += places
	r.byPolicy[policy] += places
	return nil
}

func (r *room) free(policy string, places int64) {
	r.taken -= places
	if r.byPolicy[policy] -= places; r.byPolicy[policy] == 0 {
		delete(r.byPolicy, policy)
	}
}

// issuer names a book. An id is that name and 128 random bits, so it cannot be guessed.
type issuer string

func newIssuer() issuer { return issuer(rand.Text()[:issuerLength] + "-") }

func (i issuer) id(secret string) string { return string(i) + secret }

func (i issuer) issued(id string) bool { return i != "" && strings.HasPrefix(id, string(i)) }
