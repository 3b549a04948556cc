package federate_test

import (
	"testing"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regional"
)

func (r *region) debitAt(agent int, held federate.Reservation, cost, want int64) {
	r.Helper()
	if got, _, err := r.agents[agent].DebitReservation(r.Context(), held.ID, cost); got != want || err != nil {
		r.Fatalf("agent %d debited %d and got %d, %v; want %d", agent, cost, got, err, want)
	}
}

// Each case starts with 300 of 1,000 reserved, and 40 debited before the outage and 60 during it.
func TestTheIssuerServesItsReservationWithoutTheEscrow(t *testing.T) {
	type answer = federate.Settlement
	for name, c := range map[string]struct {
		then func(*region, federate.Reservation)
		left int64
	}{
		"a queued settlement refunds once": {left: 850, then: func(r *region, held federate.Reservation) {
			r.settleAt(0, held, 150, answer{})
			r.settleAt(0, held, 0, answer{})
			_, _, err := r.agents[0].DebitReservation(r.Context(), held.ID, 1)
			r.expectError(err, federate.ErrUnknownReservation, "already settled")
			lost := 0
			loses := func() bool { lost++; return lost != 4 && lost < 7 }
			r.agents[0].losesReply.Store(&loses)
			r.down.Store(false)
			time.Sleep(5 * time.Second)
			r.settleAt(1, held, 0, answer{Refunded: 210})
			r.settleAt(0, held, 0, answer{Refunded: 210})
		}},
		"another agent settles later": {left: 850, then: func(r *region, held federate.Reservation) {
			r.down.Store(false)
			time.Sleep(time.Second)
			r.settleAt(1, held, 150, answer{Refunded: 210})
		}},
		"another agent settles first, and the debit is paid twice": {left: 790, then: func(r *region, held federate.Reservation) {
			r.settleAt(0, held, 150, answer{})
			r.down.Store(false)
			r.settleAt(1, held, 150, answer{Refunded: 150})
		}},
		"an overrun is charged at once": {left: 500, then: func(r *region, held federate.Reservation) {
			r.settleAt(0, held, 500, answer{Charged: 140})
			r.down.Store(false)
			time.Sleep(5 * time.Second)
			r.settleAt(2, held, 500, answer{Charged: 140})
		}},
		"debits stop at the limit": {left: 0, then: func(r *region, held federate.Reservation) {
			time.Sleep(5 * time.Second)
			r.debitAt(0, held, 1000, 640)
			r.down.Store(false)
			time.Sleep(time.Second)
			r.debitAt(1, held, 1000, 260)
		}},
		"the escrow comes back empty": {left: 630, then: func(r *region, held federate.Reservation) {
			r.store.Store(regional.NewMemory())
			r.down.Store(false)
			time.Sleep(5 * time.Second)
			r.debitAt(0, held, 10, 10)
			r.settleAt(0, held, 150, answer{})
			time.Sleep(5 * time.Second)
			r.settleAt(0, held, 900, answer{})
		}},
	} {
		t.Run(name, func(t *testing.T) {
			inRegion(t, func(r *region) {
				held := r.reserveAt(0, 300)
				r.debitAt(1, held, 40, 40)
				time.Sleep(5*time.Second + 10*time.Millisecond)
				r.down.Store(true)
				r.debitAt(0, held, 60, 60)
				c.then(r, held)
				time.Sleep(8 * time.Second)
				if used := r.used("tokens", "k"); used != 1000-c.left {
					r.Errorf("usage is %d", used)
				}
				r.expectLeft(c.left, 0, 1, 2)
			}, sharedTokens)
		})
	}
}
