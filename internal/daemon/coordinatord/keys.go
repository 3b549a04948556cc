package coordinatord

import (
	"context"
	"slices"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/wire"
)

// keyService implements KeyService.
type keyService struct{ *Server }

func (s keyService) GetKey(ctx context.Context, request *tranchev1.GetKeyRequest) (*tranchev1.GetKeyResponse, error) {
	if err := wire.CheckKey(request.Key); err != nil {
		return nil, err
	}
	if err := s.syncKeys(ctx); err != nil {
		return nil, err
	}
	keys, err := s.keysOf(s.rules.Load(), request.Key)
	if err != nil {
		return nil, err
	}
	return &tranchev1.GetKeyResponse{State: s.state(s.keyToShow(keys))}, nil
}

func (s keyService) SetKey(ctx context.Context, request *tranchev1.SetKeyRequest) (*tranchev1.SetKeyResponse, error) {
	if request.Plan == nil && request.CycleDay == nil && request.TimeZone == nil {
		return nil, invalid("give a plan, a cycle day or a time zone")
	}
	change := setChange(&tranchev1.KeyRow{Key: request.Key, Plan: request.Plan, CycleDay: request.CycleDay, TimeZone: request.TimeZone})
	done, err := s.change(ctx, &change, request.Reason, func(r *rules, _ int64) error {
		return checkProfile(&change, s.profile(change.Key), r.plans(), false)
	})
	if err != nil {
		return nil, err
	}
	return &tranchev1.SetKeyResponse{State: s.state(change.Key), Changed: done.changed, Restarts: done.restarts}, nil
}

func (s keyService) LimitKey(ctx context.Context, request *tranchev1.LimitKeyRequest) (*tranchev1.LimitKeyResponse, error) {
	change := account.Change{Action: account.Limit, Key: request.Key, Policy: request.Policy, Amount: request.GetLimit(), UntilMs: request.UntilMs}
	switch {
	case request.Remove == (request.Limit != nil), request.Remove && request.UntilMs != 0:
		return nil, invalid("give either a limit, which may have an end, or remove")
	case request.Remove:
		change.Action = account.Unlimit
	}
	if err := checkAmount("limit", change.Amount, 0); err != nil {
		return nil, err
	}
	done, err := s.change(ctx, &change, request.Reason, func(r *rules, nowMs int64) error {
		// A limit can outlive its policy, and must still be removable.
		if settings := s.settings(change.Key, nowMs); request.Remove && settings.Adjustment(change.Policy).HasLimit {
			return nil
		}
		if _, err := r.adjustable(change.Policy); err != nil {
			return err
		}
		return checkUntil(change.UntilMs, nowMs)
	})
	if err != nil {
		return nil, err
	}
	return &tranchev1.LimitKeyResponse{State: s.state(change.Key), Changed: done.changed}, nil
}

func (s keyService) BlockKey(ctx context.Context, request *tranchev1.BlockKeyRequest) (*tranchev1.BlockKeyResponse, error) {
	change := account.Change{Action: account.Block, Key: request.Key, UntilMs: request.UntilMs}
	done, err := s.change(ctx, &change, request.Reason, func(_ *rules, nowMs int64) error { return checkUntil(change.UntilMs, nowMs) })
	if err != nil {
		return nil, err
	}
	return &tranchev1.BlockKeyResponse{State: s.state(change.Key), Changed: done.changed}, nil
}

func (s keyService) UnblockKey(ctx context.Context, request *tranchev1.UnblockKeyRequest) (*tranchev1.UnblockKeyResponse, error) {
	change := account.Change{Action: account.Unblock, Key: request.Key}
	done, err := s.change(ctx, &change, request.Reason, nil)
	if err != nil {
		return nil, err
	}
	return &tranchev1.UnblockKeyResponse{State: s.state(change.Key), Changed: done.changed}, nil
}

func (s keyService) ClearKey(ctx context.Context, request *tranchev1.ClearKeyRequest) (*tranchev1.ClearKeyResponse, error) {
	change := account.Change{Action: account.Clear, Key: request.Key}
	done, err := s.change(ctx, &change, request.Reason, nil)
	if err != nil {
		return nil, err
	}
	return &tranchev1.ClearKeyResponse{State: s.state(change.Key), Changed: done.changed, Restarts: done.restarts}, nil
}

// keyOutcome is what a change did.
type keyOutcome struct {
	changed  bool
	restarts []*tranchev1.BudgetRestart
}

// change stores a change, unless check refuses it or it would alter nothing. check may be nil.
// It is made to each key that its text stands for, and is left with the first that it altered.
func (s keyService) change(ctx context.Context, change *account.Change, reason string, check func(r *rules, nowMs int64) error) (done keyOutcome, err error) {
	if err := checkKeyAndReason(change.Key, reason); err != nil {
		return done, err
	}
	asked := *change
	err = s.submit(ctx, func(r *rules, nowMs int64) (*registry.Record, error) {
		done = keyOutcome{}
		keys, err := s.keysOfChange(r, &asked)
		if err != nil {
			return nil, err
		}
		var changes []account.Change
		for _, change.Key = range keys {
			if check != nil {
				if err := check(r, nowMs); err != nil {
					return nil, err
				}
			}
			before := s.settings(change.Key, nowMs)
			after, err := change.Apply(before, nowMs)
			if err != nil {
				return nil, err
			}
			if !sameSettings(&before, &after) {
				changes = append(changes, *change)
				done.restarts = append(done.restarts, r.restartsUnder(asked.Key, change.Key, &before, &after, nowMs)...)
			}
		}
		if len(changes) == 0 {
			change.Key = keys[0]
			return nil, nil
		}
		done.changed, change.Key = true, changes[0].Key
		return keyRecord(ctx, reason, changes...), nil
	})
	return done, err
}

// submit is the registry's, with the policies in force and an error fit for an RPC.
func (s keyService) submit(ctx context.Context, decide func(r *rules, nowMs int64) (*registry.Record, error)) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return rpcError(s.registry.Submit(ctx, func(nowMs int64) (*registry.Record, error) {
		r, err := s.latestRules()
		if err != nil {
			return nil, err
		}
		return decide(r, nowMs)
	}))
}

// syncKeys brings in every earlier change, and waits out an election as a change does.
func (s keyService) syncKeys(ctx context.Context) error {
	return s.submit(ctx, func(*rules, int64) (*registry.Record, error) { return nil, nil })
}

func keyRecord(ctx context.Context, reason string, changes ...account.Change) *registry.Record {
	command := changes[0].Action
	if command == account.Unlimit {
		command = account.Limit
	}
	return &registry.Record{Action: "key " + string(command), Caller: access.CallerOf(ctx), Reason: reason, Changes: changes}
}

// settings returns a key's, without the parts that have ended.
func (s keyService) settings(key string, nowMs int64) account.Settings {
	if stored := s.registry.Settings(key); stored != nil {
		return stored.At(nowMs)
	}
	return account.Settings{}
}

func (s keyService) profile(key string) account.Profile {
	if stored := s.registry.Settings(key); stored != nil {
		return stored.Profile
	}
	return account.Profile{}
}

func (s keyService) state(key string) *tranchev1.KeyState {
	nowMs := s.nowMs()
	settings := s.settings(key, nowMs)
	state := &tranchev1.KeyState{Settings: settings.Message(key), NowMs: nowMs}
	for _, rule := range s.rules.Load().listed() {
		// A policy of addresses never sees other text, so those settings do nothing under it.
		if read, _ := rule.ReadKey(key); read == key {
			terms := rule.keys.Terms(key, &settings, nowMs)
			state.Terms = append(state.Terms, terms.Message(rule.Policy, nowMs))
		}
	}
	return state
}

func sameSettings(a, b *account.Settings) bool {
	return a.Profile == b.Profile && a.Blocked == b.Blocked && a.BlockedUntilMs == b.BlockedUntilMs && slices.Equal(a.Adjustments, b.Adjustments)
}

// restartsOf lists the policies under which new settings put a key in another window.
func (r *rules) restartsOf(key string, before, after *account.Settings, nowMs int64) (restarts []*tranchev1.BudgetRestart) {
	for _, rule := range r.listed() {
		window := rule.keys.Terms(key, before, nowMs).Period.At(nowMs)
		if window == rule.keys.Terms(key, after, nowMs).Period.At(nowMs) {
			continue
		}
		restart := &tranchev1.BudgetRestart{Policy: rule.Name}
		if own := before.Adjustment(rule.Name); own.Window == window {
			restart.Lapsed = own.Granted
		}
		restarts = append(restarts, restart)
	}
	return restarts
}
