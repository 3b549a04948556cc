package part

import (
	"math"
	"time"

	"github.com/tranche/tranche/internal/protocol/clock"
)

// demand counts about the last second's calls, denied ones included, and their cost.
type demand struct {
	calls, cost float32
	// These have come since at, and have yet to fade.
	newCalls, newCost float32
	at, lastCall      clock.Mono
}

func (d *demand) note(now clock.Mono, cost int64) {
	d.newCalls, d.newCost, d.lastCall = d.newCalls+1, d.newCost+float32(cost), now
}

func (d *demand) fade(now clock.Mono) {
	const often = 10 * time.Millisecond
	if now.Sub(d.at) < often {
		return
	}
	// The new calls are taken to be spread evenly, up to the last of them.
	spread := max(d.lastCall.Sub(d.at).Seconds(), 1e-9)
	weight := float32(-math.Expm1(-spread) / spread * math.Exp(-now.Sub(d.lastCall).Seconds()))
	kept := float32(math.Exp(-now.Sub(d.at).Seconds()))
	*d = demand{calls: d.calls*kept + d.newCalls*weight, cost: d.cost*kept + d.newCost*weight, at: now, lastCall: d.lastCall}
}

func (d *demand) callsPerSecond() float64 { return float64(d.calls + d.newCalls) }
func (d *demand) costPerSecond() float64  { return float64(d.cost + d.newCost) }

// idleAt is when the key has been silent for too long to be between two calls.
func (d *demand) idleAt(pace time.Duration) clock.Mono {
	const gaps = 8
	silence := time.Duration(min(gaps/max(d.callsPerSecond(), 1), longestSilence.Seconds()) * float64(time.Second))
	return d.lastCall.Add(max(silence, min(pace, longestSilence)))
}

// longestSilence is the longest that a holder keeps a part with no call.
const longestSilence = time.Second
