package federate

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/protocol/fifo"
	"github.com/tranche/tranche/regional"
)

const (
	// Each round reads this many reservations in one trip, and acts on a few at a time.
	dutiesPerRound, dutiesAtOnce = 1000, 32
	roundEvery                   = 250 * time.Millisecond
	// maxSettlerDuties bounds those for reservations that other processes issued.
	maxSettlerDuties = 100_000
)

// duties are a group's. The zero value is empty.
type duties struct {
	mu    sync.Mutex
	queue []*duty
	// issued has the issuer's, by the record's name, and settlers counts the others.
	issued   map[string]*duty
	settlers int
}

func (q *duties) add(d *duty) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case d.issued != nil && q.issued == nil:
		q.issued = map[string]*duty{d.id.Name: d}
	case d.issued != nil:
		q.issued[d.id.Name] = d
	case q.settlers >= maxSettlerDuties:
		return
	default:
		q.settlers++
	}
	q.queue = append(q.queue, d)
}

// rest lets go of a busy duty, for good if it is done.
func (q *duties) rest(d *duty, done bool) {
	if !done && d.group.uplink.Now() < d.end {
		d.busy.Store(false)
		return
	}
	if d.issued != nil {
		d.issued.end()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if d.done.Store(true); q.issued[d.id.Name] == d {
		delete(q.issued, d.id.Name)
	} else {
		q.settlers--
	}
}

// next takes the duties whose turn it is, and makes them busy.
func (q *duties) next() (round []*duty) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for left := len(q.queue); left > 0 && len(round) < dutiesPerRound; left-- {
		d := fifo.Pop(&q.queue)
		if !d.done.Load() {
			q.queue = append(q.queue, d)
		}
		if !d.busy.Swap(true) {
			round = append(round, d)
		}
	}
	return round
}

// tellIssuer saves the issuer the wait for a round, if it is this process. It brings s up to date.
func (q *duties) tellIssuer(ctx context.Context, s *stored) {
	q.mu.Lock()
	d := q.issued[s.id.Name]
	q.mu.Unlock()
	if d == nil || d.busy.Swap(true) {
		return
	}
	if d.revision < s.revision {
		d.revision, d.Booking = s.revision, s.Clone()
	}
	done := d.tend(ctx)
	s.revision, s.Booking = d.revision, d.Clone()
	q.rest(d, done)
}

// standInFor returns nil unless this process issued the reservation.
func (q *duties) standInFor(id regional.RecordID) *standIn {
	q.mu.Lock()
	defer q.mu.Unlock()
	if d := q.issued[id.Name]; d != nil && d.id == id {
		return d.standIn
	}
	return nil
}

func (q *duties) anySettlers() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.settlers > 0
}

// doDuties makes one round.
func (g *Group) doDuties(ctx context.Context) {
	round := g.duties.next()
	if len(round) == 0 {
		return
	}
	reads := make([]regional.Swap, len(round))
	for i, d := range round {
		reads[i] = regional.Swap{RecordID: d.id, Revision: d.revision}
	}
	records, err := g.uplink.Swap(ctx, reads...)
	var tending errgroup.Group
	tending.SetLimit(dutiesAtOnce)
	for i, d := range round {
		if err != nil {
			g.duties.rest(d, false)
		} else if err := d.accept(&records[i]); err != nil {
			g.duties.rest(d, errors.Is(err, ErrUnknownReservation) && !d.outlives(err))
		} else {
			tending.Go(func() error { g.duties.rest(d, d.tend(ctx)); return nil })
		}
	}
	_ = tending.Wait() // None fails.
}

func (g *Group) tendShared(ctx context.Context) {
	for range pause.Every(ctx, roundEvery) {
		g.doDuties(ctx)
		g.releaseBalances(ctx, false)
		g.returnAdopted(ctx)
	}
}

// leaveShared makes a closing group's last rounds, until it has sent every refund that it took on.
// Its open reservations live on.
func (g *Group) leaveShared(ctx context.Context) {
	const leaveWithin, retryEvery = 2 * time.Second, 20 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, leaveWithin)
	defer cancel()
	for ctx.Err() == nil {
		if g.uplink.KeepsReservations() && g.uplink.EscrowAnswers() {
			g.doDuties(ctx)
			g.releaseBalances(ctx, true)
		}
		g.returnAdopted(ctx)
		if !g.duties.anySettlers() && !g.balances.anyWatched() && len(g.adoptions.due(g.uplink.Now(), g.uplink.EarliestMs())) == 0 {
			return
		}
		time.Sleep(retryEvery)
	}
}
