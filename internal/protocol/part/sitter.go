package part

import (
	"maps"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/seat"
)

const (
	// PollEvery is how often a seat is renewed, and so how soon it hears of a recall.
	PollEvery = 200 * time.Millisecond
	// A sitter with no share asks again this often.
	askEvery = time.Second
	// Past this many paused keys, all are paused.
	maxPaused = 1 << 16
)

// Sitter keeps one policy's seat. The zero value has none.
type Sitter struct {
	id, seat coordinator.HolderID
	// epochs are those of the escrow that counts the seat, if one does.
	epochs []coordinator.Epoch
	// share may be used until `until`, and only while the policy's digest is still limits.
	// seats is how many the ledger last said that there are.
	share  int64
	until  clock.Mono
	limits uint64
	seats  int64
	// read and settled are as in [coordinator.StockSeat]. told is the highest settled that the ledger has heard.
	read, settled, told int64
	// leaving stops the seat. emptied says that every key's debts have since been confirmed.
	leaving, emptied bool
	chores           chores

	paused map[coordinator.KeyHash]clock.Mono
	// No key has an allowance until pausedUntil. clearedUntil ends the last pause for which a chore
	// visited every key, so extending it needs no second visit.
	pausedUntil, clearedUntil clock.Mono

	out             bool
	sentAt, sweptAt clock.Mono
}

// SeatEnv is everything outside a sitter, for the length of one step.
type SeatEnv struct {
	Policy  *Policy
	Now     clock.Mono
	Counter seat.Counter
	// Wanted says that the policy has had calls lately, and is not closing.
	Wanted bool
	Random func() uint64
}

// Allowance returns what the seat gives a key whose stock has this size.
func (s *Sitter) Allowance(env *Env, key coordinator.KeyHash, size int64) Allowance {
	if s.share == 0 || s.leaving || env.Now < s.pausedUntil || env.Now < s.paused[key] {
		return Allowance{}
	}
	shared := s.epochs != nil
	return Allowance{
		Credits: ledger.MulDiv(size, s.share, coordinator.WholeLimit),
		Shared:  shared, Lapsed: env.Now >= s.Until(env.Policy) || shared && !env.EscrowAnswers,
	}
}

// Until is when the seat lapses.
func (s *Sitter) Until(p *Policy) clock.Mono {
	if s.limits != p.Seats.Limits {
		return 0
	}
	return s.until
}

// Seated reports whether the sitter has a seat, or has begun to ask for one.
func (s *Sitter) Seated() bool { return s.id != 0 }

// Pause ends a key's allowance for a time.
func (s *Sitter) Pause(key coordinator.KeyHash, now clock.Mono, pauseMs int64) {
	until := now.Add(clock.Stretch(milliseconds(pauseMs)))
	if _, known := s.paused[key]; !known && len(s.paused) >= maxPaused {
		s.pausedUntil = max(s.pausedUntil, until)
		return
	}
	if s.paused == nil {
		s.paused = map[coordinator.KeyHash]clock.Mono{}
	}
	s.paused[key] = max(s.paused[key], until)
}

// Tick reports whether a request is due. It returns a chore if the seat must be given up.
func (s *Sitter) Tick(env *SeatEnv) (due bool, chore *Chore) {
	s.finishChores()
	if env.Now.Sub(s.sweptAt) >= askEvery {
		s.sweptAt = env.Now
		maps.DeleteFunc(s.paused, func(_ coordinator.KeyHash, until clock.Mono) bool { return until <= env.Now })
	}
	ask := s.shareToAsk(env)
	switch {
	case s.id == 0 && ask > 0 && (!env.Counter.Shared || env.Counter.Epochs != nil):
		s.id, s.sentAt = coordinator.HolderID(max(env.Random(), 1)), env.Now.Add(-askEvery)
		if s.seat = s.id; env.Counter.Shared {
			s.seat, s.epochs = seat.RegionSeat(&env.Policy.Seats, env.Counter.Epochs), env.Counter.Epochs
		}
	case s.id != 0 && (ask == 0 || s.misfits(env, ask)):
		chore = s.leave()
	}
	every := PollEvery * 3 / 4
	if s.share == 0 {
		every = askEvery
	}
	return s.id != 0 && !s.out && (s.emptied || s.settled > s.told || env.Now.Sub(s.sentAt) >= every), chore
}

func (s *Sitter) shareToAsk(env *SeatEnv) int64 {
	if !env.Wanted {
		return 0
	}
	return seat.ShareToAsk(&env.Policy.Seats, s.seats)
}

// misfits reports whether the seat should be exchanged: its escrow has forgotten it, others
// have no room, or it could be much larger. A region's seat keeps its size, as its processes
// could not all leave at once.
func (s *Sitter) misfits(env *SeatEnv, ask int64) bool {
	if s.epochs != nil {
		return env.Counter.Epochs != nil && !slices.Equal(s.epochs, env.Counter.Epochs)
	}
	return s.share > 0 && (ask < s.share && s.seats*s.share > env.Policy.Seats.Terms.SetAside || ask >= 2*s.share)
}

func (s *Sitter) leave() *Chore {
	if s.leaving {
		return nil
	}
	s.leaving = true
	return s.begin(&Chore{AllKeys: true, last: true})
}

// Request returns what to send, or false if there is no seat. [Sitter.Accept] must follow.
func (s *Sitter) Request(env *SeatEnv) (coordinator.StockRequest, bool) {
	if s.id == 0 || s.out {
		return coordinator.StockRequest{}, false
	}
	s.out, s.sentAt = true, env.Now
	r := env.Policy.request("", s.id)
	r.Seat = coordinator.StockSeat{
		ID: s.seat, Seated: s.share > 0, Read: s.read, Settled: s.settled, Close: s.emptied, Limits: env.Policy.Seats.Limits,
	}
	if !s.leaving {
		r.Seat.Share = s.shareToAsk(env)
	}
	if changes := env.Policy.Seats.Changes; changes != nil {
		r.Seat.Changes = changes()
	}
	return r, true
}

// Accept takes the reply to a request, or nil if there was none. It may return a chore.
func (s *Sitter) Accept(env *SeatEnv, r *coordinator.StockRequest, reply *coordinator.StockReply) *Chore {
	s.out = false
	switch {
	case reply == nil:
		return nil
	case r.Seat.Close && reply.Outcome != coordinator.Unavailable:
		*s = Sitter{seats: s.seats, paused: s.paused, pausedUntil: s.pausedUntil, chores: s.chores}
		return nil
	}
	switch s.told = r.Seat.Settled; reply.Outcome {
	case coordinator.Served:
		if s.mayBeInNewRoster(env, reply) {
			return s.leave()
		}
	case coordinator.Retired:
		return s.leave()
	default:
		return nil
	}
	if s.seats, s.share = reply.Seat.Seats, reply.Seat.Share; s.share == 0 {
		return nil
	}
	chore := &Chore{length: reply.Seat.Length}
	for _, recall := range reply.Seat.Recalls {
		s.Pause(recall.Key, env.Now, recall.PauseMs)
		chore.Keys = append(chore.Keys, recall.Key)
	}
	if reply.PauseMs > 0 {
		chore.AllKeys, s.clearedUntil = env.Now >= s.clearedUntil, max(s.clearedUntil, env.Now.Add(clock.Stretch(milliseconds(reply.PauseMs))))
		s.pausedUntil = max(s.pausedUntil, s.clearedUntil)
	}
	if reply.LeaseMs > 0 {
		// The reply has what is left of a lease, and the margin is that of a whole one.
		wholeMs := max(env.Policy.LeaseMs(), reply.LeaseMs)
		margin := milliseconds(wholeMs) - UsableFor(wholeMs)
		s.until, s.limits = s.sentAt.Add(milliseconds(reply.LeaseMs)-margin), r.Seat.Limits
	}
	if chore.length == s.read && !chore.AllKeys {
		return nil
	}
	s.read = chore.length
	return s.begin(chore)
}

// mayBeInNewRoster reports whether the seat's count of recalls may be from a roster that is gone. A new
// roster normally retires the seat, but a late copy of the seat's first request can enrol it again.
//
// A roster is forgotten only a refill after its seats have lapsed. One that follows a fence begins
// after they have lapsed, and pauses every key for longer than a refill, or gives no share.
func (s *Sitter) mayBeInNewRoster(env *SeatEnv, reply *coordinator.StockReply) bool {
	if s.read == 0 || env.Now < s.until {
		return false
	}
	return reply.PauseMs > 0 || reply.Seat.Share == 0 || env.Now.Sub(s.until) >= clock.Shrink(env.Policy.Refill())
}

// Idle reports whether the sitter has no seat and nothing to forget.
func (s *Sitter) Idle() bool { return s.id == 0 && len(s.paused) == 0 }
