package coordinatord

import (
	"cmp"
	"context"
	"crypto/rand"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/pause"
)

func (s keyService) GrantKey(ctx context.Context, request *tranchev1.GrantKeyRequest) (*tranchev1.GrantKeyResponse, error) {
	if err := cmp.Or(checkKeyAndReason(request.Key, request.Reason), checkID(request.Id), checkAmount("grant", request.Amount, 1)); err != nil {
		return nil, err
	}
	grant := account.Change{Action: account.Grant, Key: request.Key, Policy: request.Policy, Amount: request.Amount, ID: cmp.Or(request.Id, rand.Text())}
	made, err := s.credit(ctx, &grant, request.Reason, func(coordinator.Window) bool { return true })
	if err != nil {
		return nil, err
	}
	return &tranchev1.GrantKeyResponse{State: s.state(grant.Key), Grant: made}, nil
}

func (s keyService) ResetKey(ctx context.Context, request *tranchev1.ResetKeyRequest) (*tranchev1.ResetKeyResponse, error) {
	if err := cmp.Or(checkKeyAndReason(request.Key, request.Reason), checkID(request.Id)); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reset := account.Change{Action: account.Reset, Key: request.Key, Policy: request.Policy, ID: cmp.Or(request.Id, rand.Text())}
	// The first pass stores nothing. It finds a refusal, a repeat, or the window to count.
	var counted coordinator.Window
	made, err := s.credit(ctx, &reset, request.Reason, func(present coordinator.Window) bool {
		counted = present
		return false
	})
	if err == nil && made == nil {
		if reset.Amount, err = s.usedSoFar(ctx, reset.Policy, reset.Key, counted); err == nil {
			made, err = s.credit(ctx, &reset, request.Reason, func(present coordinator.Window) bool { return present == counted })
		}
	}
	if err != nil {
		return nil, rpcError(err)
	}
	return &tranchev1.ResetKeyResponse{State: s.state(reset.Key), Forgiven: made}, nil
}

// credit stores a grant or a reset for the key's present window, if fits accepts that
// window. It returns the one that has the id, new or earlier, or nil. The change is left with its
// key as the policy reads it.
func (s keyService) credit(ctx context.Context, change *account.Change, reason string, fits func(present coordinator.Window) bool) (made *tranchev1.Credit, err error) {
	err = s.submit(ctx, func(r *rules, nowMs int64) (_ *registry.Record, err error) {
		made = nil
		if rule := r.byName[change.Policy]; rule != nil {
			if change.Key, err = rule.readKey(change.Key); err != nil {
				return nil, err
			}
		}
		if earlier, repeated := s.registry.Done(change); repeated {
			made = creditMessage(&earlier, true)
			return nil, nil
		}
		rule, err := r.adjustable(change.Policy)
		if err != nil {
			return nil, err
		}
		if rule.HasStock() {
			return nil, invalid("the policy %q has the algorithm %s, and a %s belongs to a fixed window; give the key a limit of its own, which may have an end",
				rule.Name, rule.Algorithm, change.Action)
		}
		terms := s.unblockedTermsOf(rule, change.Key, nowMs)
		if room := coordinator.MaxLimit - terms.LedgerLimit(); change.Action == account.Grant && change.Amount > room {
			return nil, invalid("a key can have at most 10^15 in a window, with its grants and resets; this one has room for %d more", room)
		}
		window := terms.Period.At(nowMs)
		if !fits(window) {
			return nil, nil
		}
		change.StartMs, change.EndMs = window.StartMs, window.EndMs
		made = creditMessage(change, false)
		return keyRecord(ctx, reason, *change), nil
	})
	return made, err
}

func creditMessage(c *account.Change, repeated bool) *tranchev1.Credit {
	return &tranchev1.Credit{Id: c.ID, Repeated: repeated, Amount: c.Amount, WindowStartMs: c.StartMs, WindowEndMs: c.EndMs}
}

// usedSoFar is the larger of two figures that are never too high. The count is the more
// recent, and the reports cover agents that have stopped or forgotten the key.
func (s keyService) usedSoFar(ctx context.Context, policy, key string, window coordinator.Window) (int64, error) {
	counted, err := s.countUsed(ctx, policy, key, window)
	if err != nil {
		return 0, err
	}
	for {
		reported, err := s.history.Used(ctx, policy, key, window)
		if err == nil || registry.IsFinal(err) || !pause.For(ctx, firstRetry) {
			return max(counted, reported), err
		}
	}
}
