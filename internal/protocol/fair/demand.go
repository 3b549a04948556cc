package fair

import "math"

// Positions in a window are measured in slices, from 0 to slicesPerWindow.
const (
	slicesPerWindow = 50
	// The present rate is taken over this many whole slices and the current one.
	trailingSlices = 5
	// The usual curve is an average over at most this many windows.
	averagedWindows = 8
	// A count this many standard deviations from the usual one is a change of
	// habit, not chance.
	changeSigmas = 4.5
	// The margin for chance in outlook.high, and the most that calls so far may
	// move the usual rest, in standard deviations.
	highSigmas, clampSigmas = 2, 3
	// A tenant has stopped when it is silent for this many expected calls, and
	// for this many slices.
	stallCalls  = 12
	stallSlices = 1.5
	// Old windows' costs keep this part of their weight at each boundary.
	costMemory = 0.85
)

// curve holds the number of calls before each slice boundary.
type curve [slicesPerWindow + 1]float32

func (c *curve) at(position float64) float64 {
	if position >= slicesPerWindow {
		return float64(c[slicesPerWindow])
	}
	index := int(position)
	return float64(c[index]) + (position-float64(index))*float64(c[index+1]-c[index])
}

// costs sums up calls, denied ones included.
type costs struct {
	calls, sum, squares float64
	// least is the smallest cost, or 0 before any call.
	least int64
}

// demand learns one tenant's habits at one member. It forecasts calls and
// multiplies by the mean cost, because counts stay steady under heavy-tailed
// costs and sums do not.
type demand struct {
	now costs
	// lastAt is the position of the latest call, and slice the slice that holds it.
	lastAt float64
	slice  int
	*habits
}

// habits is kept apart so that a check touches little memory.
type habits struct {
	firstAt     float64
	seen, usual curve
	before      costs
	// windows counts those that have ended, and averaged those in usual.
	windows, averaged int
	// swing is the variance of a window's count over its mean: 0 for a job that
	// makes the same number of calls each time, 1 for independent arrivals.
	swing float64
}

// outlook is a forecast, in cost.
type outlook struct {
	// rest is expected before the window ends; it is unlikely to exceed high.
	rest, high float64
	// soon is the part of rest that falls inside the lookahead.
	soon float64
	// next is expected in the next window, and opening in its first lookahead.
	next, opening float64
	// lump is the cost of the call that a typical credit goes to.
	lump float64
}

func costOf(cost int64) costs {
	amount := float64(cost)
	return costs{calls: 1, sum: amount, squares: amount * amount, least: cost}
}

func (c *costs) add(more costs) {
	c.calls, c.sum, c.squares = c.calls+more.calls, c.sum+more.sum, c.squares+more.squares
	if more.least < c.least || c.least == 0 {
		c.least = more.least
	}
}

func (d *demand) record(cost int64, position float64) { d.recordAll(costOf(cost), position) }

// recordAll notes calls that came in one slice, the last of them at the position.
func (d *demand) recordAll(calls costs, position float64) {
	if slice := int(position); slice > d.slice {
		d.closeSlices(slice)
	}
	d.now.add(calls)
	d.lastAt = position
}

func (d *demand) closeSlices(upTo int) {
	for ; d.slice < upTo; d.slice++ {
		d.seen[d.slice+1] = float32(d.now.calls)
	}
}

// grain is the smallest cost that the tenant is known to ask for.
func (d *demand) grain() int64 {
	if d.now.least == 0 || d.before.least == 0 {
		return max(d.now.least, d.before.least, 1)
	}
	return min(d.now.least, d.before.least)
}

// endWindow folds the window into the habits and starts the next.
func (d *demand) endWindow() {
	d.closeSlices(slicesPerWindow)
	count, usual := d.now.calls, float64(d.usual[slicesPerWindow])
	// The first window was probably joined part-way, so the second replaces it.
	if d.windows >= 2 {
		sample := min((count-usual)*(count-usual)/((usual+1)*(1+1/float64(d.averaged))), 2)
		d.swing += (sample - d.swing) / float64(min(d.windows-1, averagedWindows))
	}
	var gap float32
	for i := range d.seen {
		gap = max(gap, d.seen[i]-d.usual[i], d.usual[i]-d.seen[i])
	}
	if d.windows < 2 || unusual(float64(gap), max(count, usual)) {
		d.averaged = 0
	}
	d.windows, d.averaged = d.windows+1, min(d.averaged+1, averagedWindows)
	for i := range d.usual {
		d.usual[i] += (d.seen[i] - d.usual[i]) / float32(d.averaged)
	}
	if count > 0 {
		all := d.costs()
		d.before = costs{all.calls * costMemory, all.sum * costMemory, all.squares * costMemory, d.now.least}
	}
	d.now, d.lastAt, d.slice = costs{}, 0, 0
}

func unusual(gap, count float64) bool {
	return gap > 0 && gap*gap > changeSigmas*changeSigmas*(count+1)
}

// costs returns the calls to judge the next one by: all that are remembered,
// unless this window's are plainly of another size.
func (d *demand) costs() costs {
	all := costs{calls: d.now.calls + d.before.calls, sum: d.now.sum + d.before.sum, squares: d.now.squares + d.before.squares}
	if d.now.calls == 0 || d.before.calls == 0 {
		return all
	}
	mean := all.sum / all.calls
	gap := d.now.sum/d.now.calls - d.before.sum/d.before.calls
	variance := max(all.squares/all.calls-mean*mean, 0) * (1/d.now.calls + 1/d.before.calls)
	if d.now.calls >= stallCalls && gap*gap > changeSigmas*changeSigmas*variance {
		return d.now
	}
	return all
}

// moment is where a forecast is made from, in slices.
type moment struct {
	at, lookahead float64
	// instant is the shortest span that the clock can measure.
	instant float64
}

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
	high := o.high * mean
	return outlook{
		rest: o.rest * mean, high: high + highSigmas*math.Sqrt(high*lump), soon: min(o.soon, o.rest) * mean,
		next: o.next * mean, opening: o.opening * mean, lump: lump,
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
	if silence := m.at - d.lastAt; silence > stallSlices && rate*silence > stallCalls {
		rate = 0
	}
	// soon stays 0: a rate measured over an instant must not size a lease.
	return outlook{rest: rate * left, high: high, opening: max(rate*m.lookahead, d.seen.at(min(m.lookahead, math.Floor(m.at))))}
}

// followHabit forecasts calls from the usual curve, corrected by what has come so far.
func (d *demand) followHabit(m moment) outlook {
	slice, calls := int(m.at), d.now.calls
	total, due := float64(d.usual[slicesPerWindow]), d.usual.at(m.at)
	usualRest := max(total-due, 0)

	// A surplus so far is made up for later if the count is fixed, and stays if
	// arrivals are independent.
	var stays float64
	if d.swing > 0 && total > 0 {
		stays = d.swing * total / (d.swing*due + usualRest)
	}
	margin := clampSigmas * math.Sqrt(usualRest)
	rest := max(usualRest+min(max((stays-1)*(calls-due), -margin), margin), 0)
	high := max(rest, total-float64(d.usual[slice]))

	from := max(slice-trailingSlices, 0)
	recent, usualRecent := calls-float64(d.seen[from]), due-float64(d.usual[from])
	atPresentRate := recent / max(m.at-float64(from), m.instant) * (slicesPerWindow - m.at)
	// The curve is not known inside a slice, so each test takes the kinder end.
	dueLeast, dueMost := float64(d.usual[slice]), float64(d.usual[slice+1])
	noise := 1 + 1/float64(d.averaged) // The usual curve is itself a sample.
	silentFor := dueLeast - float64(d.usual[min(int(d.lastAt)+1, slice)])
	switch {
	case silentFor > stallCalls && m.at-d.lastAt > stallSlices:
		rest = 0
	case unusual(calls-dueMost, dueMost*noise):
		if recent > 3*(dueMost-float64(d.usual[from])) {
			rest = max(rest, atPresentRate)
		} else if usualRecent > stallCalls {
			rest = usualRest * max(recent/usualRecent, 1)
		}
		high = max(high, rest, atPresentRate)
	case unusual(dueLeast-calls, dueLeast*noise) && usualRecent > stallCalls:
		rest = usualRest * min(recent/usualRecent, 1)
	}
	return outlook{rest: rest, high: high, soon: d.usual.at(m.at+m.lookahead) - due, opening: d.usual.at(m.lookahead)}
}

// forgive takes refunded cost out of the demand, so that forecasts are of net use.
func (d *demand) forgive(amount int64) {
	if net := max(d.now.sum-float64(amount), 1); net < d.now.sum {
		kept := net / d.now.sum
		d.now.sum, d.now.squares = net, d.now.squares*kept*kept
	}
}
