package seat

import (
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// A seat that is refused asks again after a pause that doubles between these.
const firstPause, longestPause = 100 * time.Millisecond, 3200 * time.Millisecond

func (k *Keeper) mayAsk(env *Env) bool { return !k.asking && !env.Link.Down }

// due reports whether the seat has something to ask of the ledger or to tell it.
func (s *seat) due(env *Env) bool {
	sinceRefusal := env.Now.Sub(s.refusedAt)
	switch {
	case s.closed:
		return false
	case s.stopped:
		return s.mayClose && sinceRefusal >= s.pause
	case slices.ContainsFunc(s.lists, func(l list) bool { return l.Settled > l.told }), s.share > 0 && s.unread():
		// Calls elsewhere may be waiting for this, so it never pauses for long.
		return sinceRefusal >= min(s.pause, firstPause)
	}
	unclaimed := !s.confirmed && len(s.tabs) > 0 && s.window.StartMs <= env.span().EarliestMs
	return sinceRefusal >= s.pause && (s.share == 0 || s.limits != env.Policy.Limits || unclaimed)
}

// Asks returns up to most requests that take, answer for or close seats.
func (k *Keeper) Asks(env *Env, most int) (requests []coordinator.SeatRequest) {
	if !k.mayAsk(env) {
		return nil
	}
	for _, s := range k.seats {
		if len(requests) == most || !s.due(env) {
			continue
		}
		r := s.request(env)
		if r.Close = s.stopped; !s.stopped {
			r.Share = ShareToAsk(env.Policy, k.peers)
		}
		s.sent, s.confirmed = true, s.window.StartMs <= env.span().EarliestMs
		requests = append(requests, r)
	}
	k.asking = len(requests) > 0
	return requests
}

// Answered takes the replies to Asks. There are none if the trip was lost, or if the
// coordinator has no seats.
func (k *Keeper) Answered(env *Env, requests []coordinator.SeatRequest, replies []coordinator.SeatReply, lost bool) {
	k.asking = false
	for i := range requests {
		r := &requests[i]
		s := k.seatOf(r)
		switch {
		case s == nil:
		case lost:
			s.confirmed, s.refusedAt, s.pause = false, env.Now, firstPause
		case len(replies) != len(requests):
			s.closed, s.refusedAt, s.pause = r.Close && !s.seated, env.Now, longestPause
		default:
			k.accept(env, s, r, &replies[i])
		}
	}
	k.Tick(env)
}

func (k *Keeper) seatOf(r *coordinator.SeatRequest) *seat {
	if i := slices.IndexFunc(k.seats, func(s *seat) bool { return s.holder == r.Holder }); i >= 0 {
		return k.seats[i]
	}
	return nil
}

func (s *seat) backOff(env *Env) {
	s.refusedAt, s.pause = env.Now, min(max(2*s.pause, firstPause), longestPause)
}

func (k *Keeper) accept(env *Env, s *seat, r *coordinator.SeatRequest, reply *coordinator.SeatReply) {
	taken := slices.Contains([]coordinator.Outcome{coordinator.Served, coordinator.Fenced, coordinator.WrongPolicy}, reply.Outcome)
	if r.Close {
		s.closed = taken || reply.Outcome == coordinator.WindowOver
		s.backOff(env)
		return
	}
	s.seated = s.seated || reply.Seated
	switch served := reply.Outcome == coordinator.Served; {
	case served && reply.Share > 0:
		s.share, s.limits, s.pause = reply.Share, r.Limits, 0
	case served && reply.Seats == 0:
		// The window has no roster, and is unlikely to get one.
		s.refusedAt, s.pause = env.Now, longestPause
	default:
		s.backOff(env)
	}
	for _, cursor := range r.Cursors {
		if taken {
			s.list(cursor.Epoch).told = cursor.Settled
		}
	}
	k.read(env, s, reply)
}

// Watched returns a request for each seat whose lists must be followed.
func (k *Keeper) Watched(env *Env) (requests []coordinator.SeatRequest) {
	for _, s := range k.seats {
		if s.seated && !s.stopped {
			s.watched, requests = true, append(requests, s.request(env))
		}
	}
	return requests
}

// Heard takes the replies to some of the requests from Watched, at any time.
func (k *Keeper) Heard(env *Env, requests []coordinator.SeatRequest, replies []coordinator.SeatReply) {
	for i := range requests {
		if s := k.seatOf(&requests[i]); s != nil {
			k.read(env, s, &replies[i])
		}
	}
}

// read takes in what a reply says of the lists, and of fences and epochs.
func (k *Keeper) read(env *Env, s *seat, reply *coordinator.SeatReply) {
	if reply.Seats > 0 && s.window.Contains(env.span().EarliestMs) {
		k.peers = reply.Seats
	}
	if reply.Outcome == coordinator.Fenced && s.seated {
		k.stop(s)
	}
	for _, news := range reply.Lists {
		if s.stopped || news.Epoch == 0 {
			continue
		}
		if s.list(news.Epoch) == nil {
			if s.replaced(news.Epoch) {
				k.stop(s)
				continue
			}
			s.lists = append(s.lists, list{Cursor: coordinator.Cursor{Epoch: news.Epoch}})
		}
		l := s.list(news.Epoch)
		l.length = max(l.length, news.Length)
		if known := l.Read - news.From; known >= 0 && known < int64(len(news.Keys)) {
			k.recall(s, l, news.Keys[known:])
		}
	}
	s.caughtUp = s.caughtUp || s.share > 0 && !s.unread()
	s.settle()
}

// recall stops spending on a list's next entries, and has what was spent reported.
func (k *Keeper) recall(s *seat, l *list, hashes []coordinator.KeyHash) {
	if slices.Contains(hashes, coordinator.EveryKey) {
		k.stop(s)
		return
	}
	l.Read += int64(len(hashes))
	step := answer{epoch: l.Epoch, upTo: l.Read}
	for _, hash := range hashes {
		s.exclude(hash)
		if t := s.tabs[hash]; t != nil && t.unreported() {
			k.reports.add(t, true)
			step.tabs = append(step.tabs, t)
		}
	}
	s.answers = append(s.answers, step)
}
