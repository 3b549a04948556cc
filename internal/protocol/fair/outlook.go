package fair

import "math"

const (
	// The present rate is taken over this many whole slices and the current one.
	trailingSlices = 5
	// The margins for chance in outlook.low and outlook.high, and the most that calls
	// so far may move the usual rest, in standard deviations.
	lowSigmas, highSigmas, clampSigmas = 1, 2, 3
	// A tenant has stopped when it is silent for this many expected bursts, and
	// for this many slices.
	stallBursts = 12
	stallSlices = 1.5
	// A tenant with less swing than this is taken to make a fixed number of calls in each window.
	fixedSwing = 0.5
)

// outlook is a forecast, in cost.
type outlook struct {
	// rest is expected before the window ends; it is unlikely to fall outside low and high.
	low, rest, high float64
	// soon is the part of rest that falls inside the lookahead.
	soon float64
	// next is expected in the next window, and opening in its first lookahead.
	next, opening float64
	// lump is the mean cost of a call, weighted by cost, so that large calls count for
	// more. burst adds the calls that come together with one.
	lump, burst float64
}

// discount lowers rest to what is worth keeping for a tenant with large bursts. If one
// burst would fill what is left of its share, it may well use none of that, so half is kept.
func (o *outlook) discount(share, used float64) {
	if share > 0 {
		o.rest /= 1 + o.burst/max(share-used, share/4)
		o.low = min(o.low, o.rest)
	}
}

// moment is where a forecast is made from, in slices.
type moment struct {
	at, lookahead float64
	// instant is the shortest span that the clock can measure.
	instant float64
}

// forecast predicts the calls, and turns them into cost.
func (d *demand) forecast(m moment) outlook {
	d.closeSlices(int(m.at))
	known := d.costs()
	if known.calls == 0 {
		return outlook{}
	}
	var o outlook
	if d.windows == 0 {
		o = d.extrapolate(m)
	} else {
		o = d.followHabit(m)
	}
	o.next = d.now.calls + o.rest
	if usual := float64(d.usual[slicesPerWindow]); d.windows >= 2 && !unusual(math.Abs(o.next-usual), usual) {
		o.next = usual + (o.next-usual)/float64(d.averaged+1)
	}
	mean := known.sum / known.calls
	lump := known.squares / known.sum
	rest, high, burst := o.rest*mean, o.high*mean, lump+(d.burst()-1)*mean
	return outlook{
		low: max(rest-lowSigmas*math.Sqrt(rest*burst), 0), rest: rest, high: high + highSigmas*math.Sqrt(high*burst),
		soon: min(o.soon, o.rest) * mean, next: o.next * mean, opening: o.opening * mean, lump: lump, burst: burst,
	}
}

// extrapolate forecasts the calls of a tenant with no history from its present rate.
func (d *demand) extrapolate(m moment) outlook {
	from := max(int(m.at)-trailingSlices, 0)
	calls, since := d.now.calls-float64(d.seen[from]), float64(from)
	if d.firstAt >= since {
		// The first call starts the clock, and says nothing of the rate.
		calls, since = max(calls-1, 0), d.firstAt
	}
	left := slicesPerWindow - m.at
	rate := calls / max(m.at-since, m.instant)
	high := (rate + 1/max(m.at-d.firstAt, m.instant)) * left
	if silence := m.at - d.lastAt; silence > stallSlices && rate*silence > stallBursts {
		rate = 0
	}
	// soon stays 0: a rate measured over an instant must not size a lease.
	return outlook{rest: rate * left, high: high, opening: max(rate*m.lookahead, d.seen.at(min(m.lookahead, math.Floor(m.at))))}
}

// followHabit forecasts calls from the usual curve, corrected by what has come so far.
func (d *demand) followHabit(m moment) outlook {
	slice, calls := int(m.at), d.now.calls
	total, due := float64(d.usual[slicesPerWindow]), d.dueBy(m.at)
	usualRest := max(total-due, 0)

	// This window is one more sample of the tenant's rate.
	history := total*float64(d.averaged) + 1
	rest := usualRest * (history + calls) / (history + due)
	if !d.erratic() && d.swing < fixedSwing {
		// A surplus so far is made up for later if the count is fixed, and stays if
		// arrivals are independent.
		var stays float64
		if d.swing > 0 {
			stays = d.swing * total / (d.swing*due + usualRest)
		}
		margin := clampSigmas * math.Sqrt(usualRest)
		rest = max(usualRest+min(max((stays-1)*(calls-due), -margin), margin), 0)
	}
	high := max(rest, total-d.dueBy(float64(slice)))

	from := max(slice-trailingSlices, 0)
	recent, usualRecent := calls-float64(d.seen[from]), due-d.dueBy(float64(from))
	atPresentRate := recent / max(m.at-float64(from), m.instant) * (slicesPerWindow - m.at)
	// The curve is not known inside a slice, so each test takes the end that makes a change least likely.
	dueLeast, dueMost := d.dueBy(float64(slice)), d.dueBy(float64(slice+1))
	noise := d.burst() * d.noise()
	silentFor := dueLeast - d.dueBy(float64(min(int(d.lastAt)+1, slice)))
	switch {
	case silentFor > stallBursts*d.burst() && m.at-d.lastAt > stallSlices:
		rest = 0
	case unusual(calls-dueMost, dueMost*noise):
		if recent > 3*(dueMost-d.dueBy(float64(from))) {
			rest = max(rest, atPresentRate)
		} else if usualRecent > enoughCalls {
			rest = usualRest * max(recent/usualRecent, 1)
		}
		high = max(high, rest, atPresentRate)
	case unusual(dueLeast-calls, dueLeast*noise) && usualRecent > enoughCalls:
		rest = usualRest * min(recent/usualRecent, 1)
	}
	return outlook{rest: rest, high: high, soon: d.dueBy(m.at+m.lookahead) - due, opening: d.dueBy(m.lookahead)}
}
