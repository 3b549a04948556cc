package stocks

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
)

// A new roster numbers its recalls from 0. A late copy of a seat's first request puts the seat
// in it, and the seat must not then skip as many recalls as it had read in the old one.
func TestASeatThatALateRequestRevivesMissesNoRecall(t *testing.T) {
	for _, config := range []federate.Config{sliding(60, 10*time.Second), bucket(6, 60)} {
		for _, lost := range []bool{true, false} {
			t.Run(fmt.Sprint(describe(config), " store lost ", lost), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { reviveASeat(newWorld(t, 1, config), lost) })
			})
		}
	}
}

func reviveASeat(w *world, lost bool) {
	absent, rival, first := w.agents[0], w.agents[1], make(chan coordinator.StockRequest, 1)
	keepFirst := func(r *coordinator.StockRequest) {
		if r.Seat.Share > 0 && !r.Seat.Seated && len(first) == 0 {
			first <- *r
		}
	}
	w.tamper.Store(&keepFirst)
	w.check(absent, "first call", 0)
	time.Sleep(time.Second)
	w.tamper.Store(nil)
	w.check(rival, "recalled before", 60)
	time.Sleep(time.Second)
	absent.link.cut.Store(true)
	rival.link.cut.Store(true)
	if lost {
		w.loseStore()
	}
	time.Sleep(40 * time.Second)
	rival.link.cut.Store(false)
	time.Sleep(5 * time.Second)

	w.debit(rival, "key", 60)
	if _, err := w.store.Load().Lease(w.t.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{<-first}}); err != nil {
		w.t.Fatal(err)
	}
	absent.link.cut.Store(false)
	// A call before the seat is renewed would make a trip, and hear of the recall that way.
	for range 20 {
		w.debit(rival, "key", 60)
		time.Sleep(roundTrip / 2)
	}
	w.drain(absent, "key")
	w.judge()
}
