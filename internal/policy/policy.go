// Package policy is the model of a deployment's limits. A [Set] is plain data,
// with defaults filled in, that the coordinator sends to agents as JSON.
//
// Package policyfile makes a Set from files, and package enforce makes limiters
// from a Set. Clients link this package, so it must not import a YAML parser.
package policy

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/calendar"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/policy/rules"
)

// Bounds and defaults of a policy's settings.
const (
	MaxLimit              = 1_000_000_000_000_000
	MaxKeyBytes           = 1024
	MaxNameBytes          = 128
	MaxWeight             = 1_000_000
	MaxRideThroughWindows = 64
	MaxPlans              = 1000
	MaxHistory            = 1000
	DefaultHistory        = 3
	DefaultMaxKeys        = 5_000_000
	DefaultMaxTenants     = 10_000
)

// Policy is one named limit.
type Policy struct {
	Name string `json:"name"`
	// Limit is per key and window, or for all keys together under Fair.
	Limit int64 `json:"limit"`
	// Window is TTL under Concurrency, only because an agent of release 1 refuses a policy without one.
	Window coordinator.Period `json:"window,omitzero"`
	// Burst is for a Bucket, where 0 stands for Limit. TTL is for Concurrency.
	Burst int64    `json:"burst,omitempty"`
	TTL   Duration `json:"ttl,omitempty"`
	// AddressKeys is `keys: address`. Pass a caller's keys through ReadKey.
	AddressKeys bool `json:"addressKeys,omitempty"`
	// Overrides maps exact keys and * patterns, or with AddressKeys addresses and CIDR ranges,
	// to their limits. Look keys up with Limits.
	Overrides map[string]int64 `json:"overrides,omitempty"`
	// Plans maps a plan's name to its limit.
	Plans map[string]int64 `json:"plans,omitempty"`
	// TimeZone is empty for UTC. ZoneRules are the coordinator's reading of it, and Window
	// is already in it. Set all three with SetZone.
	TimeZone  string `json:"timeZone,omitempty"`
	ZoneRules []byte `json:"zoneRules,omitempty"`
	// History is nil unless the file gives it. Read it with KeptWindows.
	History *int `json:"history,omitempty"`
	// LimitInKey marks a policy for limits that Envoy gives in the request. Its
	// keys are made by KeyWithLimit, and Limit is the most that one may ask for.
	LimitInKey bool `json:"limitInKey,omitempty"`
	Settings
	// Fair is nil unless the keys are tenants that share one budget.
	Fair *Fair `json:"fair,omitempty"`
	// Reservation is nil unless the file tunes the learned reservation.
	Reservation *Reservation `json:"reservation,omitempty"`
}

// Kind says what a policy's limit applies to.
type Kind uint8

const (
	// KindPerKey gives each key a budget of Limit, or of its override.
	KindPerKey Kind = iota
	// KindFair has one budget, which the keys share as tenants.
	KindFair
	// KindLimitInKey gives each key a budget of the limit that the key carries.
	KindLimitInKey
)

// Kind is derived from the other fields, so it is not part of the JSON form.
func (p *Policy) Kind() Kind {
	switch {
	case p.Fair != nil:
		return KindFair
	case p.LimitInKey:
		return KindLimitInKey
	}
	return KindPerKey
}

// HasAllowances reports whether seats may cover the policy's keys. Limits that come in
// requests rule them out, as a seat is issued against limits that are known beforehand.
func (p *Policy) HasAllowances() bool {
	return !p.AllowanceOff && p.Mode == Leased && p.Kind() == KindPerKey && p.Algorithm != Concurrency
}

// SetZone makes the policy's windows begin at midnight in a zone. Call it after setting Window.
func (p *Policy) SetZone(zone *calendar.Zone) {
	p.TimeZone, p.ZoneRules, p.Window = zone.Name, zone.Rules, p.Window.In(zone.Location)
}

// ZoneName is TimeZone, or "UTC".
func (p *Policy) ZoneName() string { return cmp.Or(p.TimeZone, "UTC") }

// WindowName is the window with its zone, such as "month in Asia/Kolkata".
func (p *Policy) WindowName() string {
	if p.TimeZone == "" {
		return p.Window.String()
	}
	return p.Window.String() + " in " + p.TimeZone
}

// PlanFigures maps each plan to its limit, or under Fair to its weight.
func (p *Policy) PlanFigures() map[string]int64 {
	if p.Fair != nil {
		return p.Fair.Plans
	}
	return p.Plans
}

// TakesSettings reports whether a key's plan, block and other settings apply under the policy.
func (p *Policy) TakesSettings() bool { return !p.LimitInKey && (!p.Imported() || !p.Auxiliary()) }

// HasCaps reports whether the policy is a fair one with hard caps.
func (p *Policy) HasCaps() bool { return p.Fair != nil && len(p.Fair.Caps) > 0 }

// CapsPolicy returns the hidden policy whose keys are a fair one's capped nodes. It is in no
// [Set], and its Limit is for a node that has no cap.
func (p *Policy) CapsPolicy() *Policy {
	hidden := &Policy{Name: caps.PolicyName(p.Name), Limit: p.Limit, Window: p.Window, Settings: DefaultSettings()}
	hidden.AllowanceOff, hidden.RideThrough, hidden.OnStateLoss = true, p.RideThrough, p.OnStateLoss
	return hidden
}

// KeptWindows is how many ended windows keep their usage.
func (p *Policy) KeptWindows() int {
	switch {
	case p.History != nil:
		return *p.History
	case p.Window.Length() >= time.Hour && p.TakesSettings() && !p.HasStock():
		return DefaultHistory
	}
	return 0
}

// ReportsUsage reports whether agents send each key's usage to the coordinator. In a window
// of over a minute they do even with no history, as they may forget a key before a reset.
func (p *Policy) ReportsUsage() bool {
	return p.TakesSettings() && !p.HasStock() && (p.KeptWindows() > 0 || p.Window.Length() > time.Minute)
}

// Settings say how a limit is kept. They are what an Envoy domain's defaults may set.
type Settings struct {
	Algorithm Algorithm `json:"algorithm,omitempty"`
	Mode      Mode      `json:"mode"`
	// AllowanceOff is `allowance: off`.
	AllowanceOff bool  `json:"allowanceOff,omitempty"`
	Batch        Batch `json:"batch"`
	// Sizer is nil unless the file tunes the eoq or predictive batch.
	Sizer       *Sizer   `json:"sizer,omitempty"`
	Shadow      bool     `json:"shadow"`
	RideThrough Duration `json:"rideThrough"`
	OnOutage    OnOutage `json:"onOutage"`
	// RegionalLimit is above 0 exactly when OnOutage is RegionalOnly.
	RegionalLimit int64       `json:"regionalLimit,omitempty"`
	OnStateLoss   OnStateLoss `json:"onStateLoss"`
	MaxKeys       int64       `json:"maxKeys"`
}

// DefaultSettings returns the settings of a policy that names none.
func DefaultSettings() Settings {
	return Settings{
		Mode: Leased, Batch: Batch{Method: BatchAuto}, OnOutage: FailClosed, OnStateLoss: Deny, MaxKeys: DefaultMaxKeys,
	}
}

// Mode says where a decision is made.
type Mode string

// The modes.
const (
	Leased     Mode = "leased"
	CachedDeny Mode = "cached-deny"
	Strict     Mode = "strict"
)

// OnOutage says what happens once the coordinator is unreachable and held credit is spent.
type OnOutage string

// The answers to an outage.
const (
	FailClosed   OnOutage = "fail-closed"
	RegionalOnly OnOutage = "regional-only"
	FailOpen     OnOutage = "fail-open"
)

// OnStateLoss says what happens to open windows when the store may have forgotten a grant.
type OnStateLoss string

// The answers to lost state.
const (
	Deny   OnStateLoss = "deny"
	Resume OnStateLoss = "resume"
)

// Batch says how much a holder leases at a time.
type Batch struct {
	Method BatchMethod `json:"method"`
	// Size is above 0 exactly when Method is BatchFixed.
	Size int64 `json:"size,omitempty"`
}

// String returns the batch as the policy file spells it.
func (b Batch) String() string {
	if b.Method == BatchFixed {
		return strconv.FormatInt(b.Size, 10)
	}
	return string(b.Method)
}

func (b Batch) learned() bool { return b.Method == BatchEOQ || b.Method == BatchPredictive }

// BatchMethod is a way of sizing leases.
type BatchMethod string

// The ways of sizing leases.
const (
	BatchAuto       BatchMethod = "auto"
	BatchFixed      BatchMethod = "fixed"
	BatchEOQ        BatchMethod = "eoq"
	BatchPredictive BatchMethod = "predictive"
)

// Sizer holds the costs that a learned batch trades off. A zero field leaves the learner's default.
type Sizer struct {
	OrderCost     float64 `json:"orderCost,omitempty"`
	StrandPenalty float64 `json:"strandPenalty,omitempty"`
	// PredictedDemand is a key's expected cost a window at one holder. Zero predicts the last window's.
	PredictedDemand int64 `json:"predictedDemand,omitempty"`
}

// Reservation tunes the learned reservation. A zero field leaves the learner's default.
type Reservation struct {
	HoldCost    float64 `json:"holdCost,omitempty"`
	OverrunCost float64 `json:"overrunCost,omitempty"`
	Max         int64   `json:"max,omitempty"`
}

// Fair shares one budget among tenants by weight.
type Fair struct {
	// Separator, unless it is empty, makes tenants paths, whose nodes have the weights.
	Separator string `json:"separator,omitempty"`
	// Weights maps exact tenants and * patterns to weights, for pattern.New.
	Weights map[string]int64 `json:"weights,omitempty"`
	// Plans maps a plan's name to its weight.
	Plans map[string]int64 `json:"plans,omitempty"`
	// Caps maps exact nodes and * patterns to hard caps, for caps.New.
	Caps map[string]int64 `json:"caps,omitempty"`
	// CapPhase is set by the coordinator once the set is sealed, and is not in the digest.
	CapPhase      caps.Phase `json:"capPhase,omitzero"`
	DefaultWeight int64      `json:"defaultWeight"`
	Reserve       Reserve    `json:"reserve"`
	MaxTenants    int64      `json:"maxTenants"`
}

// Reserve says how much of a tenant's share is kept for it.
type Reserve string

// The ways of keeping a share.
const (
	ReserveForecast Reserve = "forecast"
	ReserveWindow   Reserve = "window"
)

// Duration is a time.Duration that JSON shows as text, such as "30s".
type Duration time.Duration

// String formats the duration as time.Duration does.
func (d Duration) String() string { return time.Duration(d).String() }

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

// Auxiliary reports whether the policy is one that the Envoy listener needs and
// that stands for nothing in a file. Lists meant for people leave these out.
func (p *Policy) Auxiliary() bool {
	return p.LimitInKey || p.Name == rules.OverPolicy(p.WindowName()) || p.Name == rules.DebtPolicy(p.WindowName())
}

// Imported reports whether the policy was made for an Envoy rule.
func (p *Policy) Imported() bool { return strings.HasPrefix(p.Name, rules.PolicyPrefix) }
