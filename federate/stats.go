package federate

import (
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
)

// Stats counts what one policy has done in this process. Every count but the open ones only grows.
type Stats struct {
	// Decisions has an entry for every reason.
	Decisions map[Reason]int64
	// Waited counts the decisions that waited for a lease.
	Waited int64
	// Shed counts the decisions made without the lease that they needed, as the policy
	// was asking for more than the store could give.
	Shed int64
	// Admitted is the cost admitted within the limit, before any refund.
	Admitted int64
	// Granted came from the coordinator, the escrow or an allowance, and Returned went back.
	Granted, Returned int64
	// Stranded was still held when its window ended.
	Stranded int64
	// Fences counts the windows of keys that were found fenced.
	Fences int64
	// WrittenOff could not be given back, and stays charged as if it had been spent.
	WrittenOff int64
	// OpenReservations are neither settled nor expired.
	OpenReservations int64
	// OpenPermits are neither released nor expired. Each counts once, whatever its cost.
	OpenPermits int64
}

// GroupStats describes a group's memory and its line to the coordinator.
type GroupStats struct {
	// Trips counts batches sent to the coordinator, FailedTrips among them.
	Trips, FailedTrips int64
	// TripTime adds up the trips that succeeded, and RoundTrip is their recent average.
	TripTime, RoundTrip time.Duration
	// Outages counts the times that Down became true.
	Outages int64
	Down    bool
	// EscrowTrips counts calls to the escrow.
	EscrowTrips int64
	EscrowDown  bool
	// HeldKeys are in memory now. Evictions counts keys pushed out by the bound.
	HeldKeys, Evictions int64
}

// Stats returns the policy's counts.
func (l *Limiter) Stats() Stats {
	c := &l.counts
	moved := c.meter.Moved()
	warmCalls, warmCost := c.meter.Warm()
	stats := Stats{
		Decisions: make(map[Reason]int64, reasonCount), Admitted: c.admitted.Load() + warmCost, Waited: c.waited.Load(), Shed: c.shed.Load(),
		Granted: moved.Granted, Returned: moved.Returned, Stranded: moved.Stranded, WrittenOff: moved.WrittenOff, Fences: moved.Fences,
		OpenReservations: l.group.reservations.count(l.name), OpenPermits: c.permits.Load(),
	}
	for reason := range Reason(reasonCount) {
		stats.Decisions[reason] = c.decisions[reason].Load()
	}
	stats.Decisions[ReasonOK] += warmCalls
	return stats
}

// Stats returns the group's counts.
func (g *Group) Stats() GroupStats {
	trips, link := g.uplink.Stats(), g.uplink.Link()
	return GroupStats{
		Trips: trips.Trips, FailedTrips: trips.FailedTrips, TripTime: trips.TripTime, RoundTrip: link.RoundTrip,
		Outages: trips.Outages, Down: link.Down,
		EscrowTrips: trips.EscrowTrips, EscrowDown: g.uplink.HasEscrow() && !g.uplink.EscrowAnswers(),
		HeldKeys: g.keys.Held(), Evictions: g.keys.Evictions(),
	}
}

// counts adds the decisions made off the warm path to what the meters count.
type counts struct {
	meter     meter.Counts
	decisions [reasonCount]atomic.Int64
	admitted  atomic.Int64
	waited    atomic.Int64
	shed      atomic.Int64
	permits   atomic.Int64
}

func (c *counts) decided(reason Reason, spent int64) {
	c.decisions[reason].Add(1)
	if spent > 0 {
		c.admitted.Add(spent)
	}
}
