package commit

import (
	"context"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stockledger"
	"github.com/tranche/tranche/internal/store/level"
)

// job is one caller's batch, or a change to the header. The writer owns it until done.
type job struct {
	ctx context.Context
	// edit may run several times, each on a later header. Only the last is stored.
	edit func(*ledger.Meta, ledger.Reading)
	// batch loses its requests, seats and stocks as rounds commit them, and result gains their replies.
	batch  coordinator.Batch
	result coordinator.Result
	done   chan error
}

// weight is how much of a round the job fills.
func (j *job) weight() int { return max(j.left(), 1) }

func (j *job) left() int { return len(j.batch.Requests) + len(j.batch.Seats) + len(j.batch.Stocks) }

// memory is what this process knows that the store once held. A store that holds
// less was restored from a backup, or emptied.
type memory struct {
	epoch   coordinator.Epoch
	updates int64
}

// round is one atomic update, for the first of the waiting jobs.
type round struct {
	view  view
	parts []part
	// before is the writer's memory; after replaces it if the round commits.
	before, after memory
	sweep         bool
	levels        *level.Memory
	// level and clockMs are the store's, if the round commits.
	level   coordinator.Level
	clockMs int64
}

// part is the first requests of a job, as many as fit. Its seats follow its last request, and its stocks its last seat.
type part struct {
	job      *job
	requests []coordinator.Request
	seats    []coordinator.SeatRequest
	stocks   []coordinator.StockRequest

	// reached is false if the part was left for a later round.
	reached bool
	result  coordinator.Result
	err     error
	// ignoredStocks is set if the store is at a level that has none.
	ignoredStocks bool
}

// newRound takes marks that are due, and then requests, in order, until their count or their ids fill it.
func newRound(waiting []*job, before memory, levels *level.Memory, sweep bool, due *[]string) *round {
	r := &round{before: before, levels: levels, sweep: sweep}
	r.view.withSeats = levels.Level() != coordinator.FirstLevel
	*due = r.view.includeDue(*due)
	room := maxRequests
	for _, j := range waiting {
		if room == 0 || r.view.full() {
			break
		}
		p := part{job: j, requests: r.view.includeRequests(j.batch.Requests[:min(len(j.batch.Requests), room)])}
		if len(p.requests) == len(j.batch.Requests) {
			p.seats = r.view.includeSeats(j.batch.Seats[:min(len(j.batch.Seats), room-len(p.requests))])
			if len(p.seats) == len(j.batch.Seats) {
				p.stocks = r.view.includeStocks(j.batch.Stocks[:min(len(j.batch.Stocks), room-len(p.requests)-len(p.seats))])
			}
		}
		r.parts = append(r.parts, p)
		room -= max(len(p.requests)+len(p.seats)+len(p.stocks), 1)
	}
	return r
}

// decide implements [Decide]. Each call starts afresh.
func (r *round) decide(snapshot Snapshot) (Change, error) {
	meta, err := parseHeader(snapshot.Header)
	if err != nil {
		return Change{}, err
	}
	if meta.Epoch == r.before.epoch && snapshot.Updates < r.before.updates {
		// The store has fewer updates than this process has seen, so it was rolled back. No
		// real incarnation has this name, so the ledger sees a change and fences.
		meta.Incarnation = "rolled back"
	}
	meta.Raise(r.levels.Least(meta.IsNew()))
	r.view.load(snapshot.Values)
	r.view.deleteIdle(meta.ClockMs)
	r.after = r.before
	room := maxValueBytes
	for i := range r.parts {
		p := &r.parts[i]
		// A round that began before an upgrade has read no rosters, so its jobs wait for the next.
		if p.reached = room > 0 && (r.view.withSeats || !meta.HasSeats()); !p.reached {
			continue
		}
		if p.result, p.err = r.apply(p, &meta, snapshot, &room); p.err == nil {
			r.after = memory{epoch: meta.Epoch, updates: snapshot.Updates + 1}
		}
	}
	r.level, r.clockMs = meta.FeatureLevel(), meta.ClockMs
	change := r.view.changed()
	change.Header = meta.Encode()
	if r.sweep {
		change.ExpiredBefore = expiredBefore(meta.ClockMs)
	}
	return change, nil
}

// apply runs as many of the part's requests, seats and stocks as fit in room, and at least one.
func (r *round) apply(p *part, meta *ledger.Meta, snapshot Snapshot, room *int) (coordinator.Result, error) {
	batch := p.job.batch
	batch.Seen = append(slices.Clip(batch.Seen), r.before.epoch)
	var err error
	if batch.Requests, err = fitting(p.requests, room, r.view.chargeRequest); err != nil {
		return coordinator.Result{}, err
	}
	// A request is left over only when no room is, so no seat overtakes one.
	if batch.Seats, err = fitting(p.seats, room, r.view.chargeSeat); err != nil {
		return coordinator.Result{}, err
	}
	if batch.Stocks, err = fitting(p.stocks, room, r.view.chargeStock); err != nil {
		return coordinator.Result{}, err
	}
	result, err := ledger.Lease(meta, &r.view, &batch, ledger.Read(snapshot.Now, snapshot.Incarnation))
	if err != nil {
		return coordinator.Result{}, err
	}
	result.Stocks, p.ignoredStocks = stockledger.Lease(meta, &r.view, &batch), !meta.HasSeats()
	if p.job.edit != nil {
		p.job.edit(meta, ledger.Read(snapshot.Now, snapshot.Incarnation))
	}
	return result, nil
}

// fitting returns the first items, up to the one whose charge uses up room.
func fitting[Item any](items []Item, room *int, charge func(*Item) (int, error)) ([]Item, error) {
	count := 0
	for ; count < len(items) && *room > 0; count++ {
		bytes, err := charge(&items[count])
		if *room -= bytes; err != nil {
			return nil, err
		}
	}
	return items[:count], nil
}

// finish answers the jobs that the round completed or failed, and returns those
// that have something left.
func (r *round) finish(err error) (unfinished []*job) {
	for i := range r.parts {
		p := &r.parts[i]
		j := p.job
		switch {
		case err != nil:
			j.done <- err
		case !p.reached:
			unfinished = append(unfinished, j)
		case p.err != nil:
			j.done <- p.err
		default:
			j.batch.Requests, j.batch.Seats = j.batch.Requests[len(p.result.Replies):], j.batch.Seats[len(p.result.Seats):]
			p.result.Seats = append(j.result.Seats, p.result.Seats...)
			j.batch.Stocks, p.result.Stocks = j.batch.Stocks[len(p.result.Stocks):], append(j.result.Stocks, p.result.Stocks...)
			if p.ignoredStocks {
				// A batch gets every reply or none, even if an upgrade comes between its rounds.
				j.batch.Stocks, p.result.Stocks = nil, nil
			}
			if len(j.result.Replies) > 0 {
				p.result.Replies = append(j.result.Replies, p.result.Replies...)
			}
			if j.result = p.result; j.left() == 0 {
				j.done <- nil
			} else {
				unfinished = append(unfinished, j)
			}
		}
	}
	return unfinished
}

func parseHeader(stored []byte) (ledger.Meta, error) {
	if len(stored) == 0 {
		return ledger.Meta{}, nil
	}
	return ledger.ParseMeta(stored)
}
