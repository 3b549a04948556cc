package federate

import (
	"log/slog"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/sizing"
	"github.com/tranche/tranche/regional"
)

// Config describes a policy. Only Limit and Window are required.
type Config struct {
	// Name and the window identify the budget among all users of the coordinator.
	// The default is "default".
	Name string
	// Limit is for each key and window, across all regions: 0 to 10^15.
	Limit int64
	// Algorithm says when spent credit comes back. A change starts a new budget.
	Algorithm Algorithm
	// Burst is the most that a [Bucket] admits at once. The default is Limit. A key with
	// another limit has a burst in proportion.
	Burst int64
	// TTL is how long a permit lasts under [Concurrency] unless it is renewed: 1 s to 24 h.
	// The default is 30 s.
	TTL time.Duration
	// Window is at least 100 ms, and is aligned to the Unix epoch.
	Window time.Duration
	// Period takes the place of Window, for [coordinator.Week] and [coordinator.Month].
	Period coordinator.Period
	// Overrides gives some keys another limit. An exact key wins, then the longest
	// pattern with a *.
	Overrides map[string]int64
	// LimitOf takes the place of Overrides. It must be quick, give every process
	// the same answer, and not call the limiter.
	LimitOf func(key string) int64
	// MaxKeys caps the keys that the coordinator serves in a window. Zero is no cap.
	MaxKeys int64
	// Fair makes Limit one budget, which the keys share as tenants.
	Fair *Fair

	Mode Mode
	// Allowance says whether slow and unseen keys are decided locally.
	Allowance Allowance
	// Shadow counts and reports denials, but allows the calls.
	Shadow bool

	// Batch fixes the size of a lease. Zero leaves it to Sizer.
	Batch int64
	Sizer Sizer
	// OrderCost prices a trip and StrandPenalty an unspent credit, for [EOQ] and
	// [Predictive]. The defaults are 10 and 1.
	OrderCost, StrandPenalty float64
	// PredictDemand gives [Predictive] a key's demand in the coming window. It must
	// be quick and not call the limiter. The default is the last window's demand.
	PredictDemand func(key string) float64

	// RideThrough makes busy keys keep credit for an outage this long, of at most 64 windows.
	RideThrough time.Duration
	OnOutage    Outage
	// RegionalLimit is what [RegionalOnly] admits for each key and window.
	RegionalLimit int64
	// ResumeOnLoss goes on granting after the store loses state, at the risk of
	// one more limit for each loss.
	ResumeOnLoss bool

	// HoldCost prices a unit reserved in vain and OverrunCost one used without
	// being reserved, for learned reservations. The defaults are 1 and 4.
	HoldCost, OverrunCost float64
	// MaxReservation caps a learned reservation. The default is the key's limit.
	MaxReservation int64

	// Observer sees every decision, on the caller's goroutine, so it must be quick.
	Observer func(Event)

	controlSlot

	// These are as in [GroupConfig]. They are for [New]; [Group.Set] refuses them.
	Region      string
	Escrow      regional.RegionalEscrow
	MaxHeldKeys int
	Timeout     time.Duration
	Logger      *slog.Logger
}

// controlSlot is how regionagent and package client apply keys' settings and report usage.
type controlSlot = keyterms.Slot

// Algorithm says what a limit bounds.
type Algorithm uint8

const (
	// Fixed admits Limit in each window.
	Fixed = Algorithm(coordinator.FixedWindow)
	// Bucket admits Burst, plus Limit for each Window's worth of time, in any span of time.
	Bucket = Algorithm(coordinator.TokenBucket)
	// Sliding admits Limit in any span as long as the Window.
	Sliding = Algorithm(coordinator.SlidingWindow)
	// Concurrency has at most Limit permits held at once. It takes no Window.
	Concurrency = Algorithm(coordinator.Concurrency)
)

// Mode says when a call needs the coordinator. Every mode keeps the limit.
type Mode uint8

const (
	// Leased allows from local credit, and remembers denials.
	Leased = Mode(holder.Leased)
	// CachedDeny asks the coordinator for each admission, and remembers denials.
	CachedDeny = Mode(holder.CachedDeny)
	// Strict asks the coordinator for every decision.
	Strict = Mode(holder.Strict)
)

// Allowance says whether part of every key's limit is divided among the processes
// beforehand, so that a key's first calls need no trip. The limit holds either way.
type Allowance uint8

const (
	// AllowanceAuto does so for a plain policy in [Leased] mode with a window of a second
	// or more, if the coordinator is a [coordinator.Seating] at feature level 2 or above.
	AllowanceAuto Allowance = iota
	// AllowanceOff leases for every key.
	AllowanceOff
)

// Sizer chooses the size of a lease.
type Sizer uint8

const (
	// Auto leases more for a busier key or a slower link, and less as the window ends.
	Auto = Sizer(sizing.Auto)
	// EOQ learns the economic order quantity from each window's demand.
	EOQ = Sizer(sizing.EOQ)
	// Predictive follows Config.PredictDemand as far as it has beaten EOQ.
	Predictive = Sizer(sizing.Predictive)
)

// Outage says what happens once the coordinator is unreachable and held credit is spent.
type Outage uint8

const (
	// FailClosed denies.
	FailClosed Outage = iota
	// RegionalOnly admits Config.RegionalLimit more, counted in the region's escrow.
	// Without an escrow it denies.
	RegionalOnly
	// FailOpen admits everything.
	FailOpen
)
