package telemetry

import (
	"context"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
)

var (
	decisions        = counter("decisions_total", "Decisions made.", "policy", "reason")
	decisionsShed    = counter("decisions_shed_total", "Decisions made without a lease, as the policy asked for more than the store could give.", "policy")
	decisionsWaited  = counter("decisions_waited_total", "Decisions that waited for a lease.", "policy")
	admittedCost     = counter("admitted_cost_total", "Cost admitted within the limit, before any refund.", "policy")
	creditGranted    = counter("credit_granted_total", "Credit received from the coordinator, the escrow or an allowance.", "policy")
	creditReturned   = counter("credit_returned_total", "Credit given back unspent.", "policy")
	creditStranded   = counter("credit_stranded_total", "Credit still held when its window ended.", "policy")
	creditWrittenOff = counter("credit_written_off_total", "Credit that could not be given back, and stays charged.", "policy")
	fencedWindows    = counter("fenced_windows_total", "Windows of keys that were found fenced.", "policy")
	openReservations = gauge("open_reservations", "Reservations that are neither settled nor expired.", "policy")
	openPermits      = gauge("open_permits", "Permits that are neither released nor expired.", "policy")

	agentReady       = gauge("agent_ready", "1 once the agent has its policies.")
	coordinatorDown  = gauge("agent_coordinator_down", "1 while the agent gets no grants from any coordinator.")
	coordinatorInUse = gauge("agent_coordinator_in_use", "1 for the coordinator that the agent's calls go to.", "url")
	outages          = counter("agent_outages_total", "Times that the agent lost the coordinator.")
	escrowDown       = gauge("agent_escrow_down", "1 while the agent is doing without its escrow.")
	escrowTrips      = counter("agent_escrow_trips_total", "Calls to the regional escrow.")
	heldKeys         = gauge("agent_held_keys", "Keys in the agent's memory.")
	evictions        = counter("agent_evictions_total", "Keys pushed out by --max-keys.")
)

// Agent adds an agent's metrics. They are read from the group's own counts at
// each scrape, so a check does no work for them.
func (t *Telemetry) Agent(region string, group *federate.Group, ready func() error, coordinatorURL func() string) {
	prometheus.WrapRegistererWith(prometheus.Labels{"region": region}, t.registry).MustRegister(scraper(func(to chan<- prometheus.Metric) {
		stats := group.Stats()
		agentReady.emit(to, oneIf(ready() == nil))
		coordinatorDown.emit(to, oneIf(stats.Down))
		coordinatorInUse.emit(to, 1, strings.ToValidUTF8(coordinatorURL(), "?"))
		outages.emit(to, float64(stats.Outages))
		escrowDown.emit(to, oneIf(stats.EscrowDown))
		escrowTrips.emit(to, float64(stats.EscrowTrips))
		heldKeys.emit(to, float64(stats.HeldKeys))
		evictions.emit(to, float64(stats.Evictions))
		for _, limiter := range group.Limiters() {
			collectPolicy(to, limiter.Name(), limiter.Stats())
		}
	}))
}

// collectPolicy also reports zeros, or a rate would miss a reason's first burst.
func collectPolicy(to chan<- prometheus.Metric, name string, stats federate.Stats) {
	for reason, count := range stats.Decisions {
		decisions.emit(to, float64(count), name, reason.String())
	}
	decisionsShed.emit(to, float64(stats.Shed), name)
	decisionsWaited.emit(to, float64(stats.Waited), name)
	admittedCost.emit(to, float64(stats.Admitted), name)
	creditGranted.emit(to, float64(stats.Granted), name)
	creditReturned.emit(to, float64(stats.Returned), name)
	creditStranded.emit(to, float64(stats.Stranded), name)
	creditWrittenOff.emit(to, float64(stats.WrittenOff), name)
	openReservations.emit(to, float64(stats.OpenReservations), name)
	openPermits.emit(to, float64(stats.OpenPermits), name)
	fencedWindows.emit(to, float64(stats.Fences), name)
}

// Upstream is an agent's line to its coordinators.
type Upstream interface {
	coordinator.GlobalCoordinator
	coordinator.BatchBoard
	coordinator.Seating
}

// Trips returns upstream with each trip timed and traced. Call it once.
func (t *Telemetry) Trips(region string, upstream Upstream) Upstream {
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"region": region}, t.registry)
	return &measuredUpstream{upstream, t, newTripTimer(labelled, "agent_trip_duration_seconds", "Time taken by a trip to the coordinator.")}
}

type measuredUpstream struct {
	Upstream
	telemetry *Telemetry
	trips     tripTimer
}

func (m *measuredUpstream) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	began := time.Now()
	result, err := m.telemetry.lease(ctx, "coordinator trip", m.Upstream, batch)
	m.trips.observe(began, err)
	return result, err
}
