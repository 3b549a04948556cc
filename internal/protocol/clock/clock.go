// Package clock bounds the coordinator's time from replies and the monotonic clock.
package clock

import "time"

// Mono is a reading of a process's monotonic clock, in nanoseconds from any origin.
type Mono int64

// Never is later than every reading.
const Never Mono = 1<<63 - 1

// Add returns the reading d later.
func (m Mono) Add(d time.Duration) Mono { return m + Mono(d) }

// Sub returns the time since an earlier reading.
func (m Mono) Sub(earlier Mono) time.Duration { return time.Duration(m - earlier) }

const (
	// Clocks are assumed to run within one part in this many of each other: 500 ppm.
	driftParts = 2000
	nsPerMs    = int64(time.Millisecond)
)

// Stretch returns a wait on this process's clock that surely lasts d on the coordinator's.
func Stretch(d time.Duration) time.Duration { return d + d/(driftParts-1) + 1 }

// Shrink returns a time that surely passes on either clock while d passes on the other.
func Shrink(d time.Duration) time.Duration { return d - d/driftParts }

// Bounds hold the coordinator's clock, and come from replies and the monotonic clock
// alone. The zero value knows nothing.
type Bounds struct {
	// At the reading `at`, the coordinator's clock was between these Unix nanoseconds.
	earliest, latest int64
	at               Mono
}

// Span holds the coordinator's clock. Both ends are included.
type Span struct {
	EarliestMs, LatestMs int64
}

// MiddleMs is the best single guess.
func (s Span) MiddleMs() int64 { return (s.EarliestMs + s.LatestMs) / 2 }

// Known reports whether any reply has been observed.
func (c *Bounds) Known() bool { return c.latest != 0 }

// Observe narrows the bounds with a reply stamped nowMs. A stamp outside them
// means that one of the clocks jumped, and replaces them.
func (c *Bounds) Observe(nowMs int64, sent, received Mono) {
	trip := int64(received - sent)
	next := Bounds{earliest: nowMs * nsPerMs, latest: (nowMs+1)*nsPerMs + trip + trip/driftParts, at: received}
	if c.Known() {
		if received < c.at {
			next.earliest, next.latest = next.bounds(c.at)
			next.at = c.at
		}
		if earliest, latest := c.bounds(next.at); earliest <= next.latest && next.earliest <= latest {
			next.earliest, next.latest = max(next.earliest, earliest), min(next.latest, latest)
		}
	}
	*c = next
}

func (c *Bounds) bounds(now Mono) (earliest, latest int64) {
	elapsed := int64(now - c.at)
	drift := max(elapsed, -elapsed)/driftParts + 1
	return c.earliest + elapsed - drift, c.latest + elapsed + drift
}

// Span returns the bounds at a reading.
func (c *Bounds) Span(now Mono) Span {
	earliest, latest := c.bounds(now)
	return Span{earliest / nsPerMs, latest / nsPerMs}
}

// MayReach returns a reading before which the coordinator's clock is surely
// below the instant.
func (c *Bounds) MayReach(instantMs int64) Mono {
	ahead := instantMs*nsPerMs - c.latest
	return c.at + Mono(ahead-max(ahead, 0)/(driftParts+1)-2)
}

// HasReached returns a reading from which the coordinator's clock has surely
// reached the instant.
func (c *Bounds) HasReached(instantMs int64) Mono {
	ahead := instantMs*nsPerMs - c.earliest
	return c.at + Mono(ahead+max(ahead, 0)/(driftParts-1)+2)
}
