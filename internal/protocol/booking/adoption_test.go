package booking

import (
	"math/rand/v2"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// Requests and replies are lost, repeated and reordered. On odd seeds the ledger also folds the
// holder, or goes back to an older record under a new epoch. A refund may then be lost, but never made twice.
func TestAnAdoptionReturnsEachRefundOnce(t *testing.T) {
	const charged = 1_000_000
	credit := Credit{Terms: coordinator.Terms{Limit: charged}}
	for seed := range uint64(500) {
		random, forgets := rand.New(rand.NewPCG(seed, 0)), seed%2 == 1
		at := ledger.Moment{NowMs: 1, Epoch: 1}
		record, _ := ledger.Step("", &coordinator.Request{Holder: 1, Need: charged, Terms: credit.Terms}, at)
		a, replica, refunds := NewAdoption(&credit, 2), record, int64(0)
		var sent []coordinator.Request
		serve := func(r coordinator.Request, answered bool) {
			var reply coordinator.Reply
			if record, reply = ledger.Step(record, &r, at); answered {
				a.Accept(&r, &reply, coordinator.HolderID(random.Uint64()|4))
			}
			if record.Out() < charged-refunds {
				t.Fatalf("seed %d: %d went back for refunds of %d", seed, charged-record.Out(), refunds)
			}
			if usage := new(ledger.Meta).Usage(record); usage.Regions[""] > usage.Out {
				t.Fatalf("seed %d: the regions have more than is out: %+v", seed, usage)
			}
		}
		for range 200 {
			switch next, event := a.next, random.IntN(20); {
			case event < 4:
				refund := 1 + random.Int64N(100)
				a.Add(refund)
				refunds += refund
			case event < 10:
				sent = append(sent, next)
			case event < 17 && len(sent) > 0:
				serve(sent[random.IntN(len(sent))], random.IntN(2) == 0)
			case event == 17:
				replica = record
			case event == 18 && forgets:
				record, at.Epoch = replica, at.Epoch+1
			case event == 19 && forgets:
				// No request is under way for the ten minutes that a fold takes.
				at.NowMs, sent = at.NowMs+700_000, nil
			}
		}
		for range 4 {
			if r, due := a.Request(); due {
				serve(r, true)
			}
		}
		if _, due := a.Request(); due || !forgets && record.Out() != charged-refunds {
			t.Fatalf("seed %d: %d went back for refunds of %d, and more is due: %t", seed, charged-record.Out(), refunds, due)
		}
	}
}
