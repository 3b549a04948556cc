package envoy

import (
	"context"
	"fmt"
	"hash/maphash"
	"sync/atomic"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// overFlags remember which keys have refused hits in a window. A denied request leaves no
// debt, and a ledger looks the same exactly at the limit, where a zero-hit check passes, as
// after a refusal, where envoyproxy/ratelimit denies it. A flag only breaks that tie: it
// means nothing while the key has credit left. Agents of release 1 read flags and no debts.
//
// A flag is the one credit of a key in an auxiliary policy, so all agents see
// it and it ends with the window. Losing one lets a zero-hit check pass, which
// admits no cost, so errors are not reported.
type overFlags struct {
	group *federate.Group
	seed  maphash.Seed
	// known caches the hashes of raised flags, each in one fixed slot.
	known [1 << 16]atomic.Uint64
}

// flag includes the limit, and what resets have forgiven, so that a change to either lowers the flag.
type flag struct {
	policy, key                string
	limit, resetAtMs, forgiven int64
}

func newOverFlags(group *federate.Group) *overFlags {
	return &overFlags{group: group, seed: maphash.MakeSeed()}
}

// claim returns the checks that raise the charges' flags. When many calls are denied at
// once, only the first gets one.
func (o *overFlags) claim(charges []*charge) (checks []federate.Check) {
	for _, c := range charges {
		if slot, hash := o.slot(c); slot.Load() != hash && slot.Swap(hash) != hash {
			if check, ok := o.check(c, 1); ok {
				checks = append(checks, check)
			}
		}
	}
	return checks
}

// raise tries once more in the background if the request runs out of time.
func raise(ctx context.Context, flags []federate.Check) {
	var again []federate.Check
	for i, payment := range collect(ctx, flags) {
		if payment.Decision.Reason == federate.ReasonUnavailable {
			again = append(again, flags[i])
		}
	}
	if len(again) > 0 {
		go collect(context.Background(), again) //nolint:contextcheck,gosec // The request's context has no time left.
	}
}

func (o *overFlags) isKnown(c *charge) bool {
	slot, hash := o.slot(c)
	return slot.Load() == hash
}

// read learns which of the charges' flags are raised.
func (o *overFlags) read(ctx context.Context, charges []*charge) {
	var checks []federate.Check
	var asked []*charge
	for _, c := range charges {
		if check, ok := o.check(c, 0); ok {
			checks, asked = append(checks, check), append(asked, c)
		}
	}
	for i, look := range collect(ctx, checks) {
		if look.Decision.Allowed && look.Decision.Remaining == 0 {
			slot, hash := o.slot(asked[i])
			slot.Store(hash)
		}
	}
}

func (o *overFlags) slot(c *charge) (*atomic.Uint64, uint64) {
	hash := maphash.Comparable(o.seed, flagOf(c))
	return &o.known[hash%uint64(len(o.known))], hash
}

// An organisation has one flag for all its teams. Otherwise each new name would pass a
// zero-hit check, after the organisation's cap or share was used up.
func flagOf(c *charge) flag {
	if c.separator != "" {
		return flag{c.policy, tenantpath.Top(c.key, c.separator), c.wholeLimit, c.decision.ResetAtMs, 0}
	}
	return flag{c.policy, c.key, c.decision.Limit, c.decision.ResetAtMs, c.standing.forgiven}
}

func (o *overFlags) check(c *charge, cost int64) (check federate.Check, ok bool) {
	f, limiter := flagOf(c), o.group.Limiter(c.overPolicy)
	name := fmt.Sprintf("%q %q %d %d", f.policy, f.key, f.limit, f.resetAtMs)
	if f.forgiven > 0 {
		name += fmt.Sprintf(" %d", f.forgiven)
	}
	return federate.Check{Limiter: limiter, Key: digest(name), Cost: cost}, limiter != nil
}
