package spec

import "github.com/tranche/tranche/coordinator"

const maxRefill = 3

// A debt is as in Debts.tla. Entry i counts the credits that come back in i+1 ticks. A
// bucket uses only entry refill-1, and counts in 1/refill of a credit.
type debt [maxRefill]int8

func (d debt) plus(e debt) debt {
	for i := range d {
		d[i] += e[i]
	}
	return d
}

func (d debt) minus(e debt) debt {
	for i := range d {
		d[i] = max(d[i]-e[i], 0)
	}
	return d
}

// A pace says when spent credit comes back.
type pace struct {
	algorithm coordinator.Algorithm
	// refill is the ticks that an empty bucket takes to fill, a sliding window, or a permit's ttl.
	refill int8
}

func (p pace) bucket() bool  { return p.algorithm == coordinator.TokenBucket }
func (p pace) sliding() bool { return p.algorithm == coordinator.SlidingWindow }
func (p pace) permits() bool { return p.algorithm == coordinator.Concurrency }

func (p pace) credit() int8 {
	if p.bucket() {
		return p.refill
	}
	return 1
}

func (p pace) spent(credits int8) (d debt) {
	d[p.refill-1] = credits * p.credit()
	return d
}

// used rounds up, as a credit that is partly back cannot be spent.
func (p pace) used(d debt) int8 {
	total := p.credit() - 1
	for _, amount := range d {
		total += amount
	}
	return total / p.credit()
}

// within is as much of a debt as fits in a part.
func (p pace) within(d debt, part int8) debt {
	room := part * p.credit()
	for i := range d {
		d[i] = min(d[i], room)
		room -= d[i]
	}
	return d
}

// aged is a part's debt one tick later.
func (p pace) aged(d debt, part int8) (later debt) {
	if p.bucket() {
		later[p.refill-1] = max(d[p.refill-1]-part, 0)
	} else {
		copy(later[:], d[1:])
	}
	return later
}

func countDown(ticks *int8) { *ticks = max(*ticks-1, 0) }
