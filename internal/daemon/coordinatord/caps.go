package coordinatord

import (
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/safetext"
)

// oldAgentNotice is how long the status mentions an agent of release 1 that was turned away.
const oldAgentNotice = time.Minute

// addCapRules gives each fair policy its hidden one. A policy with no caps has one too, for the
// agents that have yet to hear that the last was removed.
func (r *rules) addCapRules() {
	for _, fair := range r.listed() {
		if name := caps.PolicyName(fair.Name); fair.Fair != nil && !r.has(name) {
			hidden := newRule(fair.CapsPolicy(), fair.past)
			hidden.caps, r.byName[name] = caps.New(fair.Fair.Caps, fair.Fair.Separator), hidden
		}
	}
}

// phaseCaps dates the new caps of a file's policies, and keeps the dates for a restart. A stored
// revision has its own, so that every coordinator agrees.
func (s *Server) phaseCaps(set *policy.Set, revision int) (*policy.Set, error) {
	if revision != 0 {
		return set, nil
	}
	if last := s.rules.Load(); last != nil && !last.unread {
		set = set.Succeeding(last.set, s.nowMs())
	} else {
		saved := s.witness.latest.Load().CapPhases
		set = set.WithCapPhases(func(p *policy.Policy) caps.Phase {
			if phase := saved[p.Name]; phase.FromMs == p.Window.At(s.nowMs()).EndMs {
				return phase
			}
			return caps.Phase{}
		})
	}
	return set, s.witness.useCapPhases(set)
}

func (w *witness) useCapPhases(set *policy.Set) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	last := w.latest.Load()
	next := *last
	next.CapPhases = map[string]caps.Phase{}
	for i := range set.Policies {
		if p := &set.Policies[i]; p.Fair != nil && p.Fair.CapPhase.FromMs != 0 {
			next.CapPhases[p.Name] = p.Fair.CapPhase
		}
	}
	if len(next.CapPhases)+len(last.CapPhases) == 0 {
		return nil
	}
	return w.save(&next)
}

func (s *Server) logNewCaps(next *rules) {
	for _, r := range next.listed() {
		if r.Fair != nil && s.nowMs() < r.Fair.CapPhase.FromMs {
			s.log.Info(caps.Notice, "policy", r.Name, "from", rfc3339(r.Fair.CapPhase.FromMs),
				"caps", safetext.List(r.Fair.CapPhase.HeldBack(r.Fair.Caps, r.Fair.Separator), mostNamed))
		}
	}
}

// barFromCapped takes a batch from a caller of release 1, which would charge no cap. It leaves the
// requests under a policy with caps able only to give credit back, and lists them.
func (s *Server) barFromCapped(requests []coordinator.Request) (barred []int) {
	rules := s.rules.Load()
	for i := range requests {
		request := &requests[i]
		if r := rules.byName[request.Policy]; r == nil || !r.HasCaps() {
			continue
		}
		if ledger.Asks(request) {
			if now := time.Now(); now.Sub(time.UnixMilli(s.barredAtMs.Load())) > oldAgentNotice/2 {
				s.barredAtMs.Store(now.UnixMilli())
				s.log.Warn("an agent of release 1 is granted nothing under a policy with caps, which it would not keep; upgrade it", "policy", request.Policy)
			}
		}
		ledger.AskNothing(request)
		barred = append(barred, i)
	}
	return barred
}

// fenceBarred answers with a fence, because an agent admits calls in an outage if its policy is fail-open.
func fenceBarred(barred []int, requests []coordinator.Request, replies []coordinator.Reply) {
	for _, i := range barred {
		if reply := &replies[i]; reply.Outcome == coordinator.Served && reply.Granted <= requests[i].Have {
			reply.Outcome, reply.Granted, reply.Awaited = coordinator.Fenced, 0, 0
		}
	}
}

func (s *Server) capWarnings(rules *rules) []string {
	var capped []string
	for _, r := range rules.listed() {
		if r.HasCaps() {
			capped = append(capped, r.Name)
		}
	}
	if len(capped) == 0 || time.Since(time.UnixMilli(s.barredAtMs.Load())) > oldAgentNotice {
		return nil
	}
	return []string{fmt.Sprintf("an agent or client of release 1 knows no caps, so these policies grant it nothing: %s; upgrade it", safetext.List(capped, mostNamed))}
}
