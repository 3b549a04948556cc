package stockledger

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// Usage is one key's stock at one moment.
type Usage struct {
	// Owed is what the ledger knows to be spent and not yet back. Regions has the parts
	// that holders have, spent or not, and Holders counts those.
	Owed    int64
	Regions map[string]int64
	Holders int
	// Withheld is kept for seats, of which Seats have a share.
	Withheld int64
	Seats    int
	Recalled bool
	// Free is the rest of the stock.
	Free int64
	// FencedUntilMs is 0 unless the stock grants nothing now.
	FencedUntilMs int64
}

// Inspect reports a key as the request would find it, and changes nothing. It reads only
// the request's stock, key and terms.
func Inspect(meta *ledger.Meta, record, roster Record, r *coordinator.StockRequest, nowMs int64) Usage {
	s := newStep(r, &Moment{NowMs: max(nowMs, meta.ClockMs), Fences: coordinator.Status{LostAtMs: meta.LostAtMs, Orders: meta.Orders}})
	if reply := s.fence(); reply.Outcome == coordinator.Fenced {
		return Usage{FencedUntilMs: s.nowMs + reply.PauseMs}
	}
	seats := decodeRoster(roster)
	seats.catchUp(&s)
	k := s.open(record, seats)
	k.withheld, _ = seats.withheld(&s, k.recall)
	usage := Usage{
		Owed: k.owed.Amount, Regions: map[string]int64{}, Withheld: k.withheld, Recalled: k.recall.untilMs > 0, Free: max(s.pool(&k)-k.owed.Amount, 0),
	}
	for _, a := range k.accounts {
		if a.part == 0 {
			continue
		}
		name := ""
		if a.region > 0 && int(a.region) <= len(meta.Regions) {
			name = meta.Regions[a.region-1].Name
		}
		usage.Regions[name] += a.part
		usage.Holders++
	}
	counted := map[coordinator.HolderID]bool{}
	for _, t := range seats.sitters {
		if t.share > 0 {
			counted[t.seat] = true
		}
	}
	usage.Seats = len(counted)
	return usage
}
