package federate_test

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regional"
)

var (
	sharedTokens  = federate.Config{Name: "tokens", Limit: 1000, Window: 24 * time.Hour}
	sharedStreams = federate.Config{Name: "streams", Limit: 1, Algorithm: federate.Concurrency, TTL: 10 * time.Second}
)

func inRegion(t *testing.T, test func(r *region), policies ...federate.Config) {
	t.Helper()
	inWorld(t, 4*time.Millisecond, func(w world) { test(w.region(policies...)) })
}

// reserveAt also takes a permit, if the agents have that policy.
func (r *region) reserveAt(agent int, cost int64) federate.Reservation {
	estimate := federate.Estimate{Key: "k", Cost: cost}
	if streams := r.agents[agent].Limiter("streams"); streams != nil {
		estimate.With = []federate.Check{{Limiter: streams, Key: "k", Cost: 1}}
	}
	return valueOf(r.agents[agent].Limiter("tokens").Reserve(r.Context(), estimate))
}

func (r *region) settleAt(agent int, held federate.Reservation, cost int64, want federate.Settlement) {
	r.Helper()
	if got, err := r.agents[agent].Settle(r.Context(), held.ID, cost); got != want || err != nil {
		r.Fatalf("agent %d settled %+v at %d with %+v, %v; want %+v", agent, held, cost, got, err, want)
	}
}

// expectLeft spends all that some agents can get.
func (r *region) expectLeft(want int64, agents ...int) {
	r.Helper()
	var left int64
	for i := range 8 {
		granted, _, _ := r.agents[agents[i%len(agents)]].Limiter("tokens").Debit(r.Context(), "k", 1000)
		left += granted
		time.Sleep(time.Second)
	}
	if left != want {
		r.Fatalf("agents %v could spend %d, want %d", agents, left, want)
	}
}

func (r *region) expectError(err, want error, text string) {
	r.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), text) {
		r.Fatalf("got %v, want %v with %q", err, want, text)
	}
}

func TestARefundThatNobodyDrawsReachesTheCoordinator(t *testing.T) {
	inRegion(t, func(r *region) {
		held := r.reserveAt(0, 600)
		time.Sleep(5 * time.Second)
		if refunded := valueOf(r.agents[0].Limiter("tokens").Refund("k", 600)); refunded != 0 {
			r.Errorf("Refund gave back %d of what the escrow may refund", refunded)
		}
		_ = r.agents[0].Close()
		r.settleAt(1, held, 100, federate.Settlement{Refunded: 500})
		time.Sleep(3 * time.Second)
		if out, _ := r.charged("tokens", "k"); out != 100 {
			r.Errorf("the ledger has %d out", out)
		}
	}, sharedTokens)
}

func TestRacingDebitsGetNoMoreThanTheReservation(t *testing.T) {
	inRegion(t, func(r *region) {
		held := r.reserveAt(0, 1000)
		var sum atomic.Int64
		var racers sync.WaitGroup
		for i := range 30 {
			racers.Go(func() {
				granted, _, err := r.agents[i%3].DebitReservation(r.Context(), held.ID, 70)
				if sum.Add(granted); err != nil {
					r.Error(err)
				}
			})
		}
		if racers.Wait(); sum.Load() != 1000 {
			r.Errorf("debits got %d", sum.Load())
		}
		r.settleAt(1, held, 1030, federate.Settlement{Shortfall: 30})
		_, _, err := r.agents[2].DebitReservation(r.Context(), held.ID, 1)
		r.expectError(err, federate.ErrUnknownReservation, "already settled")
	}, sharedTokens)
}

func TestTheIssuerLearnsFromAnothersSettlements(t *testing.T) {
	config := sharedTokens
	config.Limit = 1_000_000
	inRegion(t, func(r *region) {
		for range 40 {
			valueOf(r.agents[1].Settle(r.Context(), r.reserveAt(0, 0).ID, 300))
			time.Sleep(300 * time.Millisecond)
		}
		if got := r.reserveAt(0, 0).Cost; got < 200 || got > 450 {
			r.Errorf("after costs of 300 it reserves %d", got)
		}
	}, config)
}

func TestNoRefundReachesALaterWindow(t *testing.T) {
	config := sharedTokens
	config.Window = time.Minute
	inRegion(t, func(r *region) {
		held, forgotten := r.reserveAt(0, 600), r.reserveAt(0, 10)
		time.Sleep(time.Minute)
		r.settleAt(1, held, 0, federate.Settlement{})
		r.expectLeft(1000, 1)
		time.Sleep(9 * time.Minute)
		_, err := r.agents[1].Settle(r.Context(), forgotten.ID, 0)
		r.expectError(err, federate.ErrUnknownReservation, "expired")
		if open := r.agents[0].Limiter("tokens").Stats().OpenReservations; open != 0 {
			r.Errorf("%d reservations are open", open)
		}
	}, config)
}

func TestReservationsDieSpentWhenTheEscrowForgets(t *testing.T) {
	inRegion(t, func(r *region) {
		settled, open := r.reserveAt(0, 600), r.reserveAt(0, 300)
		r.settleAt(1, settled, 100, federate.Settlement{Refunded: 500})
		time.Sleep(5 * time.Second)
		r.store.Store(regional.NewMemory())
		for _, held := range []federate.Reservation{settled, open} {
			for _, a := range r.agents[1:] {
				_, err := a.Settle(r.Context(), held.ID, 0)
				r.expectError(err, federate.ErrUnknownReservation, "lost its state")
			}
		}
		_, err := r.agents[0].Settle(r.Context(), settled.ID, 0)
		r.expectError(err, federate.ErrUnknownReservation, "lost its state")
		r.settleAt(0, open, 0, federate.Settlement{})
		r.expectLeft(600, 2)
		if open := r.agents[0].Limiter("tokens").Stats().OpenReservations; open != 0 {
			r.Errorf("%d reservations are open", open)
		}
	}, sharedTokens)
}

func TestAnEscrowThatIsDownLosesNoReservation(t *testing.T) {
	config := sharedStreams
	config.Limit = 2
	inRegion(t, func(r *region) {
		shared := r.reserveAt(0, 600)
		r.down.Store(true)
		local := r.reserveAt(0, 100)
		_, err := r.agents[1].Settle(r.Context(), local.ID, 0)
		r.expectError(err, federate.ErrUnknownReservation, "escrow was out of reach")
		_, _, err = r.agents[1].DebitReservation(r.Context(), shared.ID, 900)
		r.expectError(err, federate.ErrUnavailable, "escrow")
		_, err = r.agents[2].Settle(r.Context(), shared.ID, 0)
		r.expectError(err, federate.ErrUnavailable, "escrow")
		// Its permit was leased for the escrow, and must last all the same.
		for range 8 {
			time.Sleep(9 * time.Second)
			if permit := valueOf(r.agents[0].Renew(local.Permit.ID)); permit.ExpiresIn != config.TTL {
				r.Fatalf("the local reservation has %+v", permit)
			}
		}
		r.down.Store(false)
		r.settleAt(0, local, 0, federate.Settlement{Refunded: 100})
		r.settleAt(1, shared, 50, federate.Settlement{Refunded: 550})
		time.Sleep(5 * time.Second)
		r.expectLeft(950, 2)
	}, sharedTokens, config)
}

func TestACostAboveASharedReservationWaitsForTheCoordinator(t *testing.T) {
	inRegion(t, func(r *region) {
		held := r.reserveAt(0, 100)
		time.Sleep(5 * time.Second)
		r.cut.Store(true)
		r.settleAt(1, held, 400, federate.Settlement{})
		r.cut.Store(false)
		time.Sleep(5 * time.Second)
		r.settleAt(2, held, 400, federate.Settlement{Charged: 300})
		r.expectLeft(600, 2)
	}, sharedTokens)
}

func TestAPermitOutlivesItsAgent(t *testing.T) {
	inRegion(t, func(r *region) {
		held := r.reserveAt(0, 100)
		r.agents[0].dead.Store(true)
		for i := range 10 {
			time.Sleep(8 * time.Second)
			if denied := r.reserveAt(1+i%2, 1); denied.Decision.Reason != federate.ReasonOverLimit {
				r.Fatalf("a second stream got %+v", denied)
			}
			a := r.agents[1+i%2]
			if i < 5 {
				_, _, _ = a.DebitReservation(r.Context(), held.ID, 1)
			} else {
				valueOf(a.Renew(held.Permit.ID))
			}
			if permit := valueOf(a.ReservationPermit(held.ID)); permit.ExpiresIn < 9900*time.Millisecond || permit.ID != held.Permit.ID {
				r.Fatalf("the renewed permit is %+v", permit)
			}
		}
		r.settleAt(1, held, 5, federate.Settlement{Refunded: 95})
		_, err := r.agents[2].Renew(held.Permit.ID)
		r.expectError(err, federate.ErrUnknownPermit, "released")

		released := r.reserveAt(2, 1)
		if err := r.agents[1].Release(released.Permit.ID); err != nil {
			r.Fatal(err)
		}
		abandoned := r.reserveAt(2, 1)
		time.Sleep(sharedStreams.TTL + time.Second/2)
		_, err = r.agents[1].ReservationPermit(abandoned.ID)
		r.expectError(err, federate.ErrUnknownPermit, "expired")
		if next := r.reserveAt(1, 1); next.ID == "" {
			r.Errorf("an expired permit still has its place: %+v", next)
		}
	}, sharedTokens, sharedStreams)
}

func TestASharedPermitEndsInsideItsLease(t *testing.T) {
	inRegion(t, func(r *region) {
		held, began := r.reserveAt(0, 100), time.Now()
		r.cut.Store(true)
		for {
			time.Sleep(2 * time.Second)
			permit, err := r.agents[1].Renew(held.Permit.ID)
			if lasts := time.Since(began) + permit.ExpiresIn; err != nil && lasts > sharedStreams.TTL {
				return
			} else if err != nil || lasts > sharedStreams.TTL*7/4 {
				r.Fatalf("after %v of an outage the permit is %+v, %v", time.Since(began), permit, err)
			}
		}
	}, sharedTokens, sharedStreams)
}

// A ledger has room for 1,024 holders of a key, and remembers each for a lease.
func TestShortStreamsDoNotFillTheLedgerWithHolders(t *testing.T) {
	config := sharedStreams
	config.TTL = time.Minute
	inRegion(t, func(r *region) {
		for i := range 1200 {
			r.settleAt(i/3%3, r.reserveAt(i%3, 1), 0, federate.Settlement{Refunded: 1})
		}
	}, sharedTokens, config)
}

func TestWhatASettlementRefundedCannotBeRefundedAgain(t *testing.T) {
	for name, config := range everyKind() {
		inRegion(t, func(r *region) {
			held := r.reserveAt(0, 600)
			r.settleAt(1, held, 100, federate.Settlement{Refunded: 500})
			time.Sleep(time.Second)
			if refunded := valueOf(r.agents[0].Limiter("tokens").Refund("k", 600)); refunded != 100 {
				r.Errorf("%v: Refund gave back %d of a cost of 100", name, refunded)
			}
		}, config)
	}
}
