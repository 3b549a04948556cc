package commit

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/tranche/tranche/internal/protocol/stockledger"
)

// Every stock record has one mark, which changes in the same update as the record:
//
//	idle/<its idle time, rounded up>/<its id>   markVersion
//
// A search lists the marks that are due. Rounds then read each record again, and delete it
// only if it is still idle, so a step that raced with the search loses nothing.
const (
	idleDir       = "idle/"
	markVersion   = 1
	markHeadBytes = len(idleDir) + 16 + 1
	// markStepMs spares a busy key from moving its mark at every step.
	markStepMs = 2000

	// A search finds enough for several rounds, so that few go by while the next one runs.
	marksPerSearch = 4096
	// sweepPause lets other coordinators in between rounds that only sweep.
	sweepPause = 10 * time.Millisecond
)

func marksFrom(atMs int64) string { return fmt.Sprintf("%s%016d/", idleDir, atMs) }

// markID is empty for a record that does not exist.
func markID(id string, record stockledger.Record) string {
	if record == "" {
		return ""
	}
	return marksFrom((record.IdleAtMs()+markStepMs-1)/markStepMs*markStepMs) + id
}

// includeDue adds the records of the first marks, and returns the other marks. They may take two
// thirds of a round, which leaves no room to add keys as fast as these go.
func (v *view) includeDue(marks []string) (rest []string) {
	for ; len(marks) > 0 && 3*v.idBytes < 2*maxIDBytes && 3*(len(v.ids)+v.unread) < 2*MaxEntries; marks = marks[1:] {
		if id, key, ok := parseStockID(marks[0][min(markHeadBytes, len(marks[0])):]); ok {
			e := v.includeStockKey(id, key)
			e.due = append(e.due, marks[0])
			v.reserveMarks(e, 1)
		}
	}
	return marks
}

// deleteIdle deletes the swept records that are idle. One that cannot be read only loses its
// mark, so that it does not hold up the others.
func (v *view) deleteIdle(clockMs int64) {
	for _, s := range v.stocks {
		for key, e := range s.entries {
			if len(e.due) == 0 || e.record == "" || e.record.IdleAtMs() > clockMs || s.err != nil {
				continue
			}
			if e.record = ""; key != stockledger.RosterKey {
				s.keys--
			}
		}
	}
}

// sweeper gives a writer the marks that are due. Its searches run beside the rounds, so
// leases never wait for one.
type sweeper struct {
	due []string
	// found is nil unless a search is under way.
	found    chan search
	last     search
	searchAt time.Time
}

// search is the outcome of one look at the marks.
type search struct {
	marks []string
	// more says that other marks may be due. The next search then stops reachMs past fromMs, as
	// etcd counts every key of a span whatever the limit, and holds up writes meanwhile.
	more            bool
	fromMs, reachMs int64
}

// look starts a search, if the last one is used up and it is time for another.
func (s *sweeper) look(ctx context.Context, driver Driver, clockMs int64, start func(func())) {
	if s.found != nil || len(s.due) > 0 || !s.last.more && time.Now().Before(s.searchAt) {
		return
	}
	found, last := make(chan search, 1), s.last
	s.found, s.searchAt = found, time.Now().Add(sweepEvery)
	start(func() { found <- last.next(ctx, driver, clockMs) })
}

func (s *sweeper) take(found search) { s.found, s.due, s.last = nil, found.marks, found }

// next finds nothing if the store fails. A later round asks again.
func (s search) next(ctx context.Context, driver Driver, clockMs int64) search {
	ctx, cancel := Bound(ctx)
	defer cancel()
	for ; ; s.reachMs *= 2 {
		toMs := clockMs
		if s.more {
			toMs = min(s.fromMs+s.reachMs, clockMs)
		}
		entries, err := driver.Range(ctx, Span{idleDir, marksFrom(toMs + 1)}, marksPerSearch, false)
		if err != nil || len(entries) == 0 && toMs == clockMs {
			return search{}
		}
		if len(entries) == 0 {
			continue
		}
		found := search{more: toMs < clockMs, fromMs: toMs, reachMs: 2 * s.reachMs}
		for _, e := range entries {
			found.marks = append(found.marks, e.ID)
		}
		if len(entries) == marksPerSearch {
			last := entries[len(entries)-1].ID
			found.fromMs, err = strconv.ParseInt(last[len(idleDir):min(markHeadBytes-1, len(last))], 10, 64)
			found.more, found.reachMs = err == nil, markStepMs
		}
		return found
	}
}
