package telemetry

import (
	"context"
	"log/slog"
	"time"

	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/safetext"
)

// DefaultDenialInterval is the usual time between two lines for one policy and reason.
const DefaultDenialInterval = 10 * time.Second

type denialKind struct {
	policy string
	reason federate.Reason
}

// Denials logs the first denial of each policy and reason in each interval, so
// that the log does not grow with the traffic that is turned away.
type Denials struct {
	log    *slog.Logger
	every  time.Duration
	logged *xsync.Map[denialKind, struct{}]
}

// NewDenials returns a sampler. An interval of 0 logs nothing.
func NewDenials(log *slog.Logger, every time.Duration) *Denials {
	return &Denials{log: log, every: every, logged: xsync.NewMap[denialKind, struct{}]()}
}

// Observe takes every decision. It reads no clock, and no lock unless it logs.
func (d *Denials) Observe(event *federate.Event) {
	if event.Decision.Reason == federate.ReasonOK || event.Cost == 0 || d.every <= 0 {
		return
	}
	kind := denialKind{event.Policy, event.Decision.Reason}
	if _, logged := d.logged.Load(kind); logged {
		return
	}
	if _, logged := d.logged.LoadOrStore(kind, struct{}{}); logged {
		return
	}
	message := "denied"
	if event.Decision.Allowed {
		message = "allowed outside the limit"
	}
	// The JSON format would pass on control characters above ASCII as they are.
	d.log.Info(message, "policy", event.Policy, "key", safetext.Line(event.Key), "cost", event.Cost,
		"reason", kind.reason.String(), "limit", event.Decision.Limit)
}

// Run starts each new interval until ctx ends.
func (d *Denials) Run(ctx context.Context) {
	if d.every <= 0 {
		return
	}
	for range pause.Every(ctx, d.every) {
		d.logged.Clear()
	}
}
