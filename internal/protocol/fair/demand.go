package fair

import "math"

const (
	// The usual curve is an average over at most this many windows.
	averagedWindows = 8
	// A count this many standard deviations from the usual one is a change of
	// habit, not chance.
	changeSigmas = 4.5
	// Old windows' costs keep this part of their weight at each boundary.
	costMemory = 0.85
	// Bursts are measured over spans of this many slices. One window's measure counts
	// for at most burstGrowth times the usual one, as it may be a change of habit.
	burstSlices, burstGrowth = 10, 8
	// Independent calls have a scatter of 1, but chance often measures it at up to this.
	burstyScatter = 2
	// Fewer calls than this say too little of a window's shape or costs.
	enoughCalls = 12
	// With this many bursts in a window, chance hardly bends a tenant's curve.
	manyBursts = 64
)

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

// habits is what past windows have shown. It is kept apart so that a check touches little memory.
type habits struct {
	// firstAt is the position of the tenant's very first call.
	firstAt float64
	// seen is this window's curve, and usual the average of the earlier ones.
	seen, usual curve
	before      costs
	// windows counts those that have ended, and averaged those in usual.
	windows, averaged int
	// swing is the variance of a window's count over its mean: 0 for a job that
	// makes the same number of calls each time, 1 for independent arrivals.
	swing float64
	// scatter is the same ratio for a fifth of the window. Calls that come in tens have about 10.
	scatter float64
	// shaped: the calls come at the same points of each window.
	shaped bool
}

// burst is how many calls come together. It multiplies the variance of every count.
func (h *habits) burst() float64 {
	if h.scatter < burstyScatter {
		return 1
	}
	return h.scatter
}

// noise scales the variance of a gap from the usual curve, which is itself only an average of a few windows.
func (h *habits) noise() float64 { return 1 + 1/float64(h.averaged) }

// erratic reports whether the tenant has few bursts in a window, at no regular times. Its
// usual curve then bends by chance, and an even pace is the better guess.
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
	noise := d.noise()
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
	d.shaped = count > enoughCalls && 2*d.seen.strays(&d.usual) < d.seen.strays(&evenPace)
	return changed
}

// unusual reports whether a gap is too large to be chance, in a count of this size.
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
	if d.now.calls >= enoughCalls && gap*gap > changeSigmas*changeSigmas*variance {
		return d.now
	}
	return all
}

// forgive takes refunded cost out of the demand, so that forecasts are of net use.
func (d *demand) forgive(amount int64) {
	if net := max(d.now.sum-float64(amount), 1); net < d.now.sum {
		kept := net / d.now.sum
		d.now.sum, d.now.squares = net, d.now.squares*kept*kept
	}
}
