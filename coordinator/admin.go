package coordinator

import "context"

// Admin is the operator's view of a store.
type Admin interface {
	// Status reports the store's clock, epochs, fences and callers.
	Status(ctx context.Context) (Status, error)
	// Inspect reports one ledger without changing it. A key that was never
	// leased has the zero Usage.
	Inspect(ctx context.Context, policy, key string, window Window) (Usage, error)
	// Fence applies an order to every partition.
	Fence(ctx context.Context, order FenceOrder) error
}

// Status describes a store. It never holds a password.
type Status struct {
	// Backend is the kind of store, such as "redis".
	Backend string
	// Leader names the node that decides, where the store has one.
	Leader string
	NowMs  int64
	Epochs []Epoch
	// Level is the lowest feature level of any partition, or 0 if the store is no [Upgrader].
	Level Level
	// LostAtMs is when the store last fenced for state loss, or 0.
	LostAtMs int64
	// Orders maps a policy, or "" for all, to when an operator fenced it. Zero
	// means that its fence was lifted.
	Orders map[string]int64
	// Contacts maps each region to when it last called.
	Contacts map[string]int64
	// FencesOnRestart is true if the store runs on a server of its own, whose
	// restart would fence the open windows.
	FencesOnRestart bool
	// Warnings are settings of the store that weaken the guarantee.
	Warnings []string
}

// FenceMarginMs allows for disagreement between the clocks of successive stores.
const FenceMarginMs = 500

// FencedBeforeMs returns the time before which a window of the policy must
// start to be fenced, or 0 if it has no fence.
func (s *Status) FencedBeforeMs(policy string, terms Terms) int64 {
	atMs, ordered := s.Orders[policy]
	if ordered && atMs == 0 {
		return 0
	}
	if !ordered {
		atMs = s.Orders[""]
	}
	if !terms.ResumeOnLoss {
		atMs = max(atMs, s.LostAtMs)
	}
	if atMs == 0 {
		return 0
	}
	return atMs + max(terms.HorizonMs, terms.PastHorizonMs) + FenceMarginMs
}

// Usage is one key's ledger in one window.
type Usage struct {
	// Out is all credit granted and not returned.
	Out int64
	// Regions divides Out among regions. The rest belongs to holders that have
	// closed or fallen silent.
	Regions map[string]int64
	// Holders counts the open holders.
	Holders int
	// SeenMs is the latest time at which one of them was heard from, or 0.
	SeenMs int64
	// SetAside is the part of the key's limit, out of [WholeLimit], that is kept back for
	// seats. Once the key is Recalled, it is only the shares of those yet to answer.
	SetAside int64
	Recalled bool
	// Seats counts the seats that have a share of SetAside.
	Seats int
}

// FenceOrder sets or lifts a fence.
type FenceOrder struct {
	Action FenceAction
	// Policy narrows SetFence and LiftFence to one policy. Empty means all.
	Policy string
}

// FenceAction is what a [FenceOrder] does. The values are stored and sent, so
// they never change.
type FenceAction uint8

const (
	// SetFence stops grants in the open windows, whatever Terms.ResumeOnLoss says.
	SetFence FenceAction = iota + 1
	// LiftFence ends a fence. Credit that the store forgot may be granted again.
	LiftFence
	// DeclareLoss treats the store as having lost writes, as after a restore.
	DeclareLoss
	// ResetClock adopts the store's present clock reading, even an earlier one,
	// and fences every policy, because deleted windows may reopen.
	ResetClock
)

// Validate reports what is wrong with o, wrapping [ErrInvalid].
func (o FenceOrder) Validate() error {
	switch {
	case o.Action < SetFence || o.Action > ResetClock:
		return invalid("unknown fence action %d", o.Action)
	case len(o.Policy) > MaxKeyBytes:
		return invalid("the policy name has %d bytes; the limit is %d", len(o.Policy), MaxKeyBytes)
	case o.Policy != "" && o.Action > LiftFence:
		return invalid("state loss and clock resets apply to the whole store, not to one policy")
	}
	return nil
}
