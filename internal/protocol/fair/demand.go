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
	// The margins for chance in outlook.low and outlook.high, and the most that calls
	// so far may move the usual rest, in standard deviations.
	lowSigmas, highSigmas, clampSigmas = 1, 2, 3
	// A tenant has stopped when it is silent for this many expected bursts, and
	// for this many slices.
	stallCalls  = 12
	stallSlices = 1.5
	// Old windows' costs keep this part of their weight at each boundary.
	costMemory = 0.85
	// Bursts are measured over spans of this many slices. One window's measure counts
	// for at most burstGrowth times the usual one, as it may be a change of habit.
	burstSlices, burstGrowth = 10, 8
	// Independent calls have a scatter of 1, but chance often measures it at up to this.
	burstyScatter = 2
	// A tenant with less swing than this is taken to make a fixed number of calls in each window.
	fixedSwing = 0.5
	// With this many bursts in a window, chance hardly bends a tenant's curve.
	manyBursts = 64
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

// evenPace is the shape of calls that come all through the window.
var evenPace = func() (c curve) {
	for i := range c {
		c[i] = float32(i)
	}
	return c
}()

// strays returns the most calls by which c differs from a shape that is scaled to its total.
func (c *curve) strays(shape *curve) float64 {
	var most float32
	scale := c[slicesPerWindow] / max(shape[slicesPerWindow], 1)
	for i := range c {
		most = max(most, c[i]-scale*shape[i], scale*shape[i]-c[i])
	}
	return float64(most)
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
	// scatter is the same ratio for a part of the window. See burst.
	scatter float64
	// shaped: the calls come at the same points of each window.
	shaped bool
}

// burst is how many calls come as one. It multiplies the variance of every count.
func (h *habits) burst() float64 {
	if h.scatter < burstyScatter {
		return 1
	}
	return h.scatter
}

// erratic reports whether the bends in the usual curve are chance, so that an even pace is the better guess.
func (h *habits) erratic() bool {
	return h.windows > 0 && !h.shaped && float64(h.usual[slicesPerWindow]) < manyBursts*h.burst()
}

// dueBy is the usual number of calls before a position.
func (h *habits) dueBy(position float64) float64 {
	if !h.erratic() {
		return h.usual.at(position)
	}
	return float64(h.usual[slicesPerWindow]) * min(position/slicesPerWindow, 1)
}

// outlook is a forecast, in cost.
type outlook struct {
	// rest is expected before the window ends; it is unlikely to fall outside low and high.
	low, rest, high float64
	// soon is the part of rest that falls inside the lookahead.
	soon float64
	// next is expected in the next window, and opening in its first lookahead.
	next, opening float64
	// lump is the cost of the call that a typical credit goes to, and burst that of
	// the calls that come with it.
	lump, burst float64
}

// discount lowers rest to what is worth keeping. Bursts that are large beside what is
// left of the tenant's share are as likely to pass it as to leave it unused.
func (o *outlook) discount(share, used float64) {
	if share > 0 {
		o.rest /= 1 + o.burst/max(share-used, share/4)
		o.low = min(o.low, o.rest)
	}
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
	if d.windows == 0 || d.compare() {
		d.averaged, d.shaped = 0, unusual(d.seen.strays(&evenPace), d.now.calls*d.burst())
	}
	// The first window was probably joined part-way, so the second replaces it. An erratic
	// tenant keeps both, as one window says too little of it.
	if d.windows == 1 && !d.erratic() {
		d.averaged = 0
	}
	d.windows, d.averaged = d.windows+1, min(d.averaged+1, averagedWindows)
	for i := range d.usual {
		d.usual[i] += (d.seen[i] - d.usual[i]) / float32(d.averaged)
	}
	if d.now.calls > 0 {
		all := d.costs()
		d.before = costs{all.calls * costMemory, all.sum * costMemory, all.squares * costMemory, d.now.least}
	}
	d.now, d.lastAt, d.slice = costs{}, 0, 0
}

// compare learns how far a window differs from the usual one, and reports whether
// that is a change of habit.
func (d *demand) compare() (changed bool) {
	noise := 1 + 1/float64(d.averaged) // The usual curve is itself a sample.
	var gap, squares, calls float64
	for end := burstSlices; end <= slicesPerWindow; end += burstSlices {
		start := end - burstSlices
		gap = max(gap, math.Abs(float64(d.seen[end]-d.usual[end])))
		// The first window says nothing of the time before the tenant arrived.
		if d.windows > 1 || float64(start+1) >= d.firstAt {
			seen, due := float64(d.seen[end]-d.seen[start]), float64(d.usual[end]-d.usual[start])
			squares, calls = squares+(seen-due)*(seen-due), calls+(seen+due)/2*noise
		}
	}
	scatter := squares / (calls + 1)
	if d.windows == 1 {
		d.scatter = scatter
	}
	count, usual := d.now.calls, float64(d.usual[slicesPerWindow])
	changed = unusual(gap, max(count, usual)*d.burst()*noise)

	weight := 1 / float64(min(d.windows, averagedWindows))
	d.scatter += weight * (min(scatter, burstGrowth*d.burst()) - d.scatter)
	if !changed && d.windows > 1 {
		swing := min((count-usual)*(count-usual)/((usual+1)*noise), 2)
		d.swing += (swing - d.swing) / float64(min(d.windows-1, averagedWindows))
	}
	d.shaped = count > stallCalls && 2*d.seen.strays(&d.usual) < d.seen.strays(&evenPace)
	return changed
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
	if silence := m.at - d.lastAt; silence > stallSlices && rate*silence > stallCalls {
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
	// The curve is not known inside a slice, so each test takes the kinder end.
	dueLeast, dueMost := d.dueBy(float64(slice)), d.dueBy(float64(slice+1))
	noise := d.burst() * (1 + 1/float64(d.averaged)) // The usual curve is itself a sample.
	silentFor := dueLeast - d.dueBy(float64(min(int(d.lastAt)+1, slice)))
	switch {
	case silentFor > stallCalls*d.burst() && m.at-d.lastAt > stallSlices:
		rest = 0
	case unusual(calls-dueMost, dueMost*noise):
		if recent > 3*(dueMost-d.dueBy(float64(from))) {
			rest = max(rest, atPresentRate)
		} else if usualRecent > stallCalls {
			rest = usualRest * max(recent/usualRecent, 1)
		}
		high = max(high, rest, atPresentRate)
	case unusual(dueLeast-calls, dueLeast*noise) && usualRecent > stallCalls:
		rest = usualRest * min(recent/usualRecent, 1)
	}
	return outlook{rest: rest, high: high, soon: d.dueBy(m.at+m.lookahead) - due, opening: d.dueBy(m.lookahead)}
}

// forgive takes refunded cost out of the demand, so that forecasts are of net use.
func (d *demand) forgive(amount int64) {
	if net := max(d.now.sum-float64(amount), 1); net < d.now.sum {
		kept := net / d.now.sum
		d.now.sum, d.now.squares = net, d.now.squares*kept*kept
	}
}
