package client

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

// The client is put together here, as one that dials a coordinator cannot run on fake time.
func TestAForgottenReservationKeepsItsPermitOnlyUntilItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tokens, err := federate.New(memcoord.New(), federate.Config{Name: "tokens", Limit: 100, Window: time.Hour})
		if err != nil {
			t.Fatal(err)
		}
		defer tokens.Close()
		streams, err := tokens.Group().Set(federate.Config{Name: "streams", Algorithm: federate.Concurrency, Limit: 1})
		if err != nil {
			t.Fatal(err)
		}
		c := &Client{decider: &leaser{group: tokens.Group()}, reserved: xsync.NewMap[string, *Permit]()}
		reservation, err := c.Policy("tokens").Reserve(t.Context(), Estimate{Key: "acme", With: []Check{{"streams", "acme", 1}}})
		if err != nil {
			t.Fatal(err)
		}
		began, work := time.Now(), c.Policy("tokens").ReservationPermit(reservation).Context(t.Context())
		if <-work.Done(); time.Since(began) != reservationLifetime || !errors.Is(context.Cause(work), ErrPermitLost) {
			t.Errorf("the work ended after %v, with %v", time.Since(began), context.Cause(work))
		}
		if time.Sleep(30 * time.Second); streams.Stats().OpenPermits != 0 || c.reserved.Size() != 0 {
			t.Errorf("%d permits are open, and the client remembers %d", streams.Stats().OpenPermits, c.reserved.Size())
		}
	})
}
