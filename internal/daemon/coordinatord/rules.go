package coordinatord

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/engine/kindguard"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/stock"
	"github.com/tranche/tranche/internal/safetext"
)

// rules are one version of the policies, indexed for leases. They never change.
type rules struct {
	set      *policy.Set
	document []byte
	byName   map[string]*rule
	// limitInKey has the policies, past and present, whose keys are stored in another form.
	limitInKey map[string]*policy.Limits
	// restarts are the budgets that reloads have lately started afresh.
	restarts []restart
	// revision is 0 unless the set is a stored one. unread marks the empty rules that stand
	// in until the store has been read, and that nobody may be served from.
	revision int
	unread   bool
	// replaced closes when newer rules are in force.
	replaced chan struct{}
}

type rule struct {
	*policy.Policy
	limits *policy.Limits
	keys   *account.Rule
	past   pastHorizon
	// stock counts only if the policy has one.
	stock stock.Rule
	// setAside is 0 for a policy with no allowances. digest is what a seat's holder must show.
	setAside int64
	digest   uint64
	// caps is nil unless this is the hidden policy of a fair one.
	caps *caps.Table
}

func newRule(p *policy.Policy, past pastHorizon) *rule {
	r := &rule{Policy: p, limits: p.Limits(), keys: account.NewRule(p), past: past, stock: p.StockRule()}
	if p.HasAllowances() {
		r.setAside, r.digest = seat.SetAside(p.Window, p.Limit), seat.Digest(p.Limit, p.Overrides, p.Plans, p.AddressKeys)
		if p.HasStock() {
			r.setAside, r.digest = r.stock.SetAside(), r.stock.Digest(r.digest)
		}
	}
	return r
}

func horizonMs(p *policy.Policy) int64 {
	if rule := p.StockRule(); p.HasStock() {
		return rule.LeaseMs()
	}
	return coordinator.BaseHorizonMs + time.Duration(p.RideThrough).Milliseconds()
}

// terms leaves Limit to the caller, as it depends on the key.
func (r *rule) terms(nowMs int64) coordinator.Terms {
	terms := coordinator.Terms{HorizonMs: horizonMs(r.Policy), MaxKeys: r.MaxKeys, ResumeOnLoss: r.OnStateLoss == policy.Resume, SetAside: r.setAside}
	if nowMs < r.past.UntilMs {
		terms.PastHorizonMs = r.past.Ms
	}
	return terms
}

// longestFence is about how long a loss of state keeps a key from its whole limit.
func (r *rule) longestFence() time.Duration {
	if r.HasStock() {
		return time.Duration(r.stock.LeaseMs())*time.Millisecond + r.stock.Refill() - coordinator.BaseHorizonMs*time.Millisecond
	}
	return r.Window.Length()
}

func (r *rules) has(policy string) bool { return r.byName[policy] != nil }

// Adopt puts a set in force, once its horizons are on disk.
func (s *Server) Adopt(set *policy.Set) error { return s.adopt(set, 0) }

func (s *Server) adopt(set *policy.Set, revision int) error {
	set, err := s.phaseCaps(set, revision)
	if err != nil {
		return err
	}
	document, err := json.Marshal(set)
	if err != nil {
		return fmt.Errorf("encode the policies: %w", err)
	}
	past, err := s.witness.useHorizons(set, time.Now().UnixMilli())
	if err != nil {
		return err
	}
	next := &rules{set: set, document: document, revision: revision, byName: make(map[string]*rule, len(set.Policies)), replaced: make(chan struct{})}
	next.limitInKey = map[string]*policy.Limits{}
	if last := s.rules.Load(); last != nil {
		maps.Copy(next.limitInKey, last.limitInKey)
	}
	for i := range set.Policies {
		p := &set.Policies[i]
		next.byName[p.Name] = newRule(p, past[p.Name])
		if p.Kind() == policy.KindLimitInKey {
			next.limitInKey[p.Name] = next.byName[p.Name].limits
		}
	}
	next.addCapRules()
	if last := s.rules.Load(); last != nil {
		next.restarts = restartsBetween(last, next, time.Now().UnixMilli())
	}
	if last := s.rules.Swap(next); last != nil {
		close(last.replaced)
	}
	s.log.Info("policies loaded", "policies", len(next.listed()), "digest", set.Digest, "revision", revision)
	s.logNewCaps(next)
	return nil
}

// reload takes the outcome of a change to the files.
func (s *Server) reload(set *policy.Set, err error) {
	if err == nil {
		err = s.Adopt(set)
	}
	if err != nil {
		s.policyError.Store(&err)
		s.log.Error("policies not reloaded; the old ones stay in force", "error", err)
		return
	}
	s.policyError.Store(nil)
	// A store that is down must not hold up the next change.
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	s.logWarnings(ctx)
}

// listed returns the policies that operators know by name, in the files' order.
func (r *rules) listed() []*rule {
	var listed []*rule
	for _, p := range r.set.Listed() {
		listed = append(listed, r.byName[p.Name])
	}
	return listed
}

func (s *Server) logWarnings(ctx context.Context) {
	var status coordinator.Status
	if store, err := s.backend(); err == nil {
		status, _ = store.Status(ctx) // The files' own warnings need no store.
	}
	for _, warning := range s.warnings(&status) {
		s.log.Warn(warning)
	}
}

// mostNamed bounds the policies that one kind of warning names.
const mostNamed = 5

// warnings are the settings, of the store and of the policies, that an operator may regret.
func (s *Server) warnings(status *coordinator.Status) []string {
	rules := s.rules.Load()
	warnings := slices.Concat(status.Warnings, rules.set.Warnings, rules.levelWarnings(status.Level), describeRestarts(rules.restarts, time.Now().UnixMilli()))
	if trouble := s.registry.Trouble(); trouble != nil && status.NowMs != 0 {
		warnings = append(warnings, "changes to keys are not being followed: "+trouble.Error())
	}
	warnings = slices.Concat(warnings, s.sourceWarnings(), s.capWarnings(rules))
	// With no data directory, nobody remembers a memory store after it is gone.
	forgetful := status.FencesOnRestart || status.Backend == "memory" && s.config.DataDir != ""
	var exposed []string
	for _, rule := range rules.listed() {
		if s.changedKind(rule, status.NowMs) {
			warnings = append(warnings, fmt.Sprintf("the policy %q grants nothing: %s", rule.Name, kindguard.Cure))
		}
		if forgetful && rule.OnStateLoss == policy.Deny && rule.longestFence() > time.Hour {
			exposed = append(exposed, rule.Name)
		}
	}
	if len(exposed) > 0 {
		warnings = append(warnings, fmt.Sprintf(
			"a restart of the %s back end can fence these policies until their windows end, over an hour later: %s; set on_state_loss: resume, or use raft, postgres or etcd",
			status.Backend, safetext.List(exposed, mostNamed)))
	}
	return warnings
}
