// Package keyterms joins a process's meters to the control plane: what each key's
// settings make of a policy, and where usage is counted.
package keyterms

import "github.com/tranche/tranche/coordinator"

// Terms are what a key's settings make of one policy, at one moment.
type Terms struct {
	// Limit is what callers are told, grants included. Under a fair policy it is unused.
	Limit int64
	// Forgiven is what resets have added on top, in the ledger.
	Forgiven int64
	// Standing is the part of Limit that no passing of time can take away. Allowances
	// are shares of it, since a seat also spends in windows that have yet to begin.
	Standing int64
	Period   coordinator.Period
	// Weight is a tenant's under a fair policy.
	Weight int64
	// Blocked comes with a Limit of 0. BlockedForMs is 0 if the block has no end.
	Blocked      bool
	BlockedForMs int64
}

// Control is one policy's link to the control plane. Any part may be nil.
type Control struct {
	// AddressKeys says that keys are read as addresses, and overrides as CIDR ranges.
	AddressKeys bool
	// Plans are the limits that Source gives by plan, which seats are sized for.
	Plans    map[string]int64
	Source   Source
	Recorder Recorder
	// CapsDated says that the coordinator decides when new caps count. The other two are then a caps.Phase.
	CapsDated   bool
	CapsFromMs  int64
	EarlierCaps []string
}

// Slot holds a Control inside the struct that embeds it. It exports no method, so the
// control plane stays out of that struct's public API.
type Slot struct{ control Control }

func (s *Slot) slot() *Slot { return s }

// ControlOf returns the Control of a struct that embeds a [Slot], to read or to set.
func ControlOf(owner interface{ slot() *Slot }) *Control { return &owner.slot().control }

// Source knows the keys' settings. It is safe for concurrent use, and a meter may hold
// its own locks while it calls Terms, Cycles or Stamp.
type Source interface {
	// Terms returns false for a key with no settings.
	Terms(key string) (Terms, bool)
	// Cycles lists the periods that keys have.
	Cycles() []coordinator.Period
	// Stamp names the last change that Terms is known to reflect.
	Stamp() uint64
	// Watch tells the listener of changes until stop, also after this policy is revised.
	Watch(listener Listener) (stop func())
}

// Listener is a meter, as its source sees it. The source holds no lock during a call.
type Listener interface {
	// ReviseKey says that the key's terms may have changed, and ReviseKeys that any key's may have.
	ReviseKey(key string)
	ReviseKeys()
	// Used returns what the meter remembers admitting for the key in a window, less refunds.
	Used(key string, window coordinator.Window) int64
}

// Recorder counts usage. A meter holds its locks during a call, so calls must be quick.
// A key may be a slice of a large message.
type Recorder interface {
	// Record counts an admitted cost or, if it is negative, a refund. It may come
	// shortly after the window has ended.
	Record(key string, window coordinator.Window, cost int64)
	// Hold says how much unspent credit the process now has. It is often repeated, and
	// is not called when the credit lapses with its window.
	Hold(key string, window coordinator.Window, held int64)
	// RecordDoubled is Record for a window that a call at a boundary paid, but does not count in.
	RecordDoubled(key string, window coordinator.Window, cost int64)
}

// RecordPaid tells a recorder, which may be nil, that a window has paid a cost. A call that
// paid two windows is counted in only one.
func RecordPaid(r Recorder, key string, window coordinator.Window, cost int64, counted bool) {
	if r == nil || cost == 0 {
		return
	}
	if counted {
		r.Record(key, window, cost)
	} else {
		r.RecordDoubled(key, window, cost)
	}
}
