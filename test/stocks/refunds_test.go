package stocks

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/federate"
)

// The newest credit is the reservation's. If Refund took that, Settle would free the other agent's.
func TestRefundAndSettleDoNotGiveBackTheSameCredit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := sliding(30, 10*time.Second)
		config.Allowance = federate.AllowanceOff
		w := newWorld(t, 1, config)
		a, other := w.agents[0], w.agents[1]
		w.check(a, "key", 10)
		time.Sleep(time.Second)
		reservation, err := a.Reserve(t.Context(), federate.Estimate{Key: "key", Cost: 10})
		if err != nil {
			t.Fatal(err)
		}
		time.Sleep(2 * time.Second)
		w.check(other, "key", 10)
		w.refund(a, "key", 10)
		if settlement, err := a.Settle(t.Context(), reservation.ID, 0); err != nil || settlement.Refunded != 10 {
			t.Fatalf("Settle gave %+v and the error %v", settlement, err)
		}
		w.takeAllThatReturns("key")
		w.judge()
	})
}

func TestRefundTakesWhatAReservationUsedOnceItIsSettled(t *testing.T) {
	eachSlowRate(t, 60, func(t *testing.T, config federate.Config) {
		for _, w := range []*world{newWorld(t, 1, config), newWorld(t, 1, config, regions()...)} {
			a := w.agents[0]
			reservation, err := a.Reserve(t.Context(), federate.Estimate{Key: "key", Cost: 10})
			if err != nil {
				t.Fatal(err)
			}
			whileOpen, _ := a.Refund("key", 10)
			time.Sleep(5 * time.Second)
			settlement, _ := a.Settle(t.Context(), reservation.ID, 4)
			time.Sleep(time.Second)
			if after, _ := a.Refund("key", 10); whileOpen != 0 || settlement.Refunded != 6 || after != 4 {
				t.Errorf("Refund gave %d, Settle %d, and Refund %d, want 0, 6 and 4", whileOpen, settlement.Refunded, after)
			}
			time.Sleep(time.Second)
			w.wantLeft("key", 60)
		}
	})
}

// The pool pays what it has at once, and the rest when the other agent's seat has answered.
func TestADebitThatWasPaidInStepsAndUndoneLeavesNothingToRefund(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 1, sliding(60, 10*time.Second))
		w.seat()
		a := w.agents[0]
		ctx, cancel := context.WithTimeout(t.Context(), farTrip-time.Millisecond)
		defer cancel()
		far := w.farBudget(a)
		if _, err := federate.DebitBatch(ctx, []federate.Check{{Limiter: a.Limiter, Key: "key", Cost: 60}, {Limiter: far.Limiter, Key: far.Key, Cost: 1}}); err == nil {
			t.Fatal("the debit was not undone")
		}
		w.refund(a, "key", 60)
		w.judge()
	})
}

// The settlement comes at each moment of the agent's last trips.
func TestARefundThatAStoppingAgentPromisesArrives(t *testing.T) {
	for after := time.Duration(0); after < 4*roundTrip; after += roundTrip / 3 {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 1, sliding(60, 50*time.Minute), regions()...)
			w.seat()
			a := w.agents[2]
			reservation, err := a.Reserve(t.Context(), federate.Estimate{Key: "key", Cost: 10})
			if err != nil {
				t.Fatal(err)
			}
			time.Sleep(3 * time.Second)
			w.replace(2, false)
			time.Sleep(after)
			settlement, _ := a.Settle(t.Context(), reservation.ID, 4)
			time.Sleep(8 * time.Second)
			w.wantLeft("key", 50+settlement.Refunded)
		})
	}
}
