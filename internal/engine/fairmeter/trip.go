package fairmeter

import (
	"context"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/fair"
)

// The visit that says goodbye must not hold up a stop for long.
const lastVisitWithin = time.Second

// trip is the visits that travel together.
type trip struct {
	meters    []*Meter
	exchanges []coordinator.Exchange
	postBytes int
	// goodbyes: the meters are closed.
	goodbyes bool
}

// visit collects the meters' exchanges into as few trips as hold them.
func (g *Gossip) visit(ctx context.Context, meters []*Meter) {
	usual, goodbyes := trip{}, trip{goodbyes: true}
	depart := func(t *trip) {
		if full := *t; len(full.meters) > 0 {
			*t = trip{goodbyes: full.goodbyes}
			g.trips.Go(func() { g.travel(ctx, &full) })
		}
	}
	for _, f := range meters {
		exchange, last, ok := f.beginVisit()
		if !ok {
			continue
		}
		if g.uplink.Link().Down || !exchange.Read && len(exchange.Post) == 0 || exchange.Validate() != nil {
			f.endVisit(nil)
			continue
		}
		t := &usual
		if last {
			t = &goodbyes
		}
		if t.postBytes+exchange.PostBytes() > coordinator.MaxPostBytes {
			depart(t)
		}
		t.meters, t.exchanges, t.postBytes = append(t.meters, f), append(t.exchanges, exchange), t.postBytes+exchange.PostBytes()
	}
	depart(&usual)
	depart(&goodbyes)
}

func (g *Gossip) travel(ctx context.Context, t *trip) {
	timeout := g.uplink.Timeout()
	if t.goodbyes {
		// The process may be stopping, but the others should hear that these shares are free.
		ctx, timeout = context.WithoutCancel(ctx), min(timeout, lastVisitWithin)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for i, notices := range g.exchange(ctx, t.exchanges) {
		t.meters[i].endVisit(fair.ParseNews(notices))
	}
}

// exchange returns the answer to each exchange, which is nil if it failed.
func (g *Gossip) exchange(ctx context.Context, exchanges []coordinator.Exchange) []*coordinator.Notices {
	if board, ok := g.board.(coordinator.BatchBoard); ok && len(exchanges) > 1 {
		if answers, err := board.ExchangeAll(ctx, exchanges); err == nil && len(answers) == len(exchanges) {
			return answers
		}
	} else if notices, err := g.board.Exchange(ctx, exchanges[0]); err == nil {
		return []*coordinator.Notices{&notices}
	}
	return make([]*coordinator.Notices, len(exchanges))
}
