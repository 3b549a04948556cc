package uplink

import (
	"context"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// A trip stops taking leasers while it still has room for the largest one.
const (
	fullTripRequests = coordinator.MaxBatchRequests - wallet.MaxRequests
	fullTripBytes    = coordinator.MaxBatchBytes - wallet.MaxRequests*2*coordinator.MaxKeyBytes
)

const recallPause = 20 * time.Millisecond

// trip is a batch being gathered.
type trip struct {
	requests []wallet.Request
	parts    []tripPart
	bytes    int
}

// tripPart is one leaser's run of the requests.
type tripPart struct {
	leaser     Leaser
	start, end int
	// last is the route whose replies complete the run: Direct, if any request goes that way.
	last wallet.Route
}

func (t *trip) full() bool { return len(t.requests) > fullTripRequests || t.bytes > fullTripBytes }

// collect adds a leaser's requests, and says how many.
func (t *trip) collect(l Leaser) int {
	start := len(t.requests)
	t.requests = l.Requests(t.requests)
	added := t.requests[start:]
	if len(added) == 0 {
		return 0
	}
	part := tripPart{l, start, len(t.requests), added[0].Route}
	if slices.ContainsFunc(added, func(r wallet.Request) bool { return r.Route == wallet.Direct }) {
		part.last = wallet.Direct
	}
	for i := range added {
		t.bytes += added[i].Bytes()
	}
	t.parts = append(t.parts, part)
	return len(added)
}

// make sends the requests, hands out the replies and empties the trip. The escrow
// is near, so its leasers do not wait for the coordinator's.
func (t *trip) make(ctx context.Context, u *Uplink) {
	replies := make([]wallet.Reply, len(t.requests))
	t.send(ctx, u, wallet.ToCounter, u.escrow.count, replies)
	t.send(ctx, u, wallet.ViaEscrow, u.escrow.lease, replies)
	t.send(ctx, u, wallet.Direct, u.coordinator.leaseFor, replies)
	t.requests, t.parts, t.bytes = t.requests[:0], t.parts[:0], 0
}

func (t *trip) send(ctx context.Context, u *Uplink, route wallet.Route, lease func(context.Context, []wallet.Request) []wallet.Reply, replies []wallet.Reply) {
	elsewhere := func(r wallet.Request) bool { return r.Route != route }
	routed := t.requests
	if !slices.ContainsFunc(routed, func(r wallet.Request) bool { return r.Route == route }) {
		return
	} else if slices.ContainsFunc(routed, elsewhere) {
		routed = slices.DeleteFunc(slices.Clone(routed), elsewhere)
	}
	answers := lease(ctx, routed)
	for i := range t.requests {
		if t.requests[i].Route == route {
			replies[i], answers = answers[0], answers[1:]
		}
	}
	for _, part := range t.parts {
		if part.last == route {
			u.deliver(part.leaser, t.requests[part.start:part.end], replies[part.start:part.end])
		}
	}
}

// deliver hands a leaser its replies. One that must wait for a recall would ask again
// at once, so it hears a little later, unless it was granted something.
func (u *Uplink) deliver(l Leaser, requests []wallet.Request, replies []wallet.Reply) {
	awaits, gained := false, false
	for i := range replies {
		awaits, gained = awaits || replies[i].AwaitsRecall(&requests[i]), gained || replies[i].Granted > requests[i].Have
	}
	if !awaits || gained {
		l.Accept(requests, replies)
		return
	}
	requests = slices.Clone(requests)
	time.AfterFunc(recallPause, func() {
		l.Accept(requests, replies)
		u.Kick()
	})
}
