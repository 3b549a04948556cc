package seat

import (
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// seat is this process's place in one window's roster.
type seat struct {
	window     coordinator.Window
	holder, id coordinator.HolderID
	// counterEpochs are those of the escrow that counts for the seat, or nil.
	counterEpochs []coordinator.Epoch

	share int64
	// limits is the digest under which the share was last confirmed.
	limits uint64
	lists  []list
	// answers are the steps of the lists that wait for reports, oldest first.
	answers []answer

	// sent: some request has left. seated: the ledger keeps credit back for it.
	sent, seated bool
	// caughtUp: it has read the lists as far as they went when it got its share.
	caughtUp bool
	// A stopped seat spends no more, and may close once its tabs are reported.
	stopped, mayClose, closed bool
	// confirmed: it has asked since its window began, which claims the window for a plain policy.
	confirmed bool
	watched   bool
	// After a refusal or a failure at refusedAt, it does not ask for the length of pause.
	refusedAt clock.Mono
	pause     time.Duration

	tabs     map[coordinator.KeyHash]*tab
	recalled map[coordinator.KeyHash]struct{}
	// pledged is what only another process may refund of a tab's spending.
	pledged map[*tab]int64
	// byAge has every tab that is not unwanted, and owing those to report in time.
	byAge, owing []timedTab
}

type timedTab struct {
	*tab
	since clock.Mono
}

// list follows one partition's recalls.
type list struct {
	coordinator.Cursor
	length int64
	// told is the Settled that the ledger has confirmed.
	told int64
}

// answer settles one list up to an entry, or with no epoch closes the seat, once its
// tabs are reported.
type answer struct {
	epoch coordinator.Epoch
	upTo  int64
	tabs  []*tab
}

func (s *seat) covers(env *Env) bool {
	return s.share > 0 && s.caughtUp && !s.stopped && s.limits == env.Policy.Limits &&
		(s.counterEpochs == nil || env.Counter.Answers)
}

// tabFor returns the key's tab, which it may open, or nil if the seat does not cover the key.
func (s *seat) tabFor(env *Env, key string, hash coordinator.KeyHash) *tab {
	if _, recalled := s.recalled[hash]; recalled {
		return nil
	}
	if t := s.tabs[hash]; t != nil {
		if t.key != key {
			return nil
		}
		return t
	}
	if s.full(env) || !env.Room.Take() {
		return nil
	}
	// The caller's key may be a slice of a large message.
	t := &tab{key: strings.Clone(key), seat: s}
	if s.counterEpochs != nil {
		t.draw = newDraw(env)
	}
	if s.tabs == nil {
		s.tabs = map[coordinator.KeyHash]*tab{}
	}
	s.tabs[hash], s.byAge = t, append(s.byAge, timedTab{t, env.Now})
	return t
}

// full reports whether the seat's tabs alone reach the policy's cap on keys.
func (s *seat) full(env *Env) bool {
	most := env.Policy.Terms.MaxKeys
	return most > 0 && int64(len(s.tabs)) >= most
}

func (s *seat) exclude(hash coordinator.KeyHash) {
	if s.recalled == nil {
		s.recalled = map[coordinator.KeyHash]struct{}{}
	}
	s.recalled[hash] = struct{}{}
}

func (s *seat) list(epoch coordinator.Epoch) *list {
	if i := slices.IndexFunc(s.lists, func(l list) bool { return l.Epoch == epoch }); i >= 0 {
		return &s.lists[i]
	}
	return nil
}

// replaced reports whether an unknown epoch has taken the place of one that the seat knows.
func (s *seat) replaced(epoch coordinator.Epoch) bool {
	return slices.ContainsFunc(s.lists, func(l list) bool {
		return l.Epoch.Partition() == epoch.Partition() || l.Epoch.Partition() == 0 || epoch.Partition() == 0
	})
}

func (s *seat) unread() bool {
	return slices.ContainsFunc(s.lists, func(l list) bool { return l.Read < l.length })
}

// settle gives the answers whose tabs have been reported.
func (s *seat) settle() {
	for len(s.answers) > 0 {
		next := &s.answers[0]
		for len(next.tabs) > 0 && !next.tabs[0].unreported() {
			next.tabs = next.tabs[1:]
		}
		if len(next.tabs) > 0 {
			return
		}
		if l := s.list(next.epoch); l != nil {
			l.Settled = next.upTo
		} else {
			s.mayClose = true
		}
		s.answers = s.answers[1:]
	}
	s.answers = nil
}

func (s *seat) request(env *Env) coordinator.SeatRequest {
	r := coordinator.SeatRequest{
		Policy: env.Policy.Name, Window: s.window, Holder: s.holder, Seat: s.id,
		Limits: env.Policy.Limits, Terms: env.Policy.Terms, Cursors: make([]coordinator.Cursor, len(s.lists)),
	}
	if env.Policy.Changes != nil {
		r.Changes = env.Policy.Changes()
	}
	for i := range s.lists {
		r.Cursors[i] = s.lists[i].Cursor
	}
	return r
}
