package part

import (
	"cmp"
	"slices"
	"time"

	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// A sliding window's calls are dated in this many steps, rounded up.
const ticksPerWindow = 256

// debt is spent credit that has not come back. It has the three rules for return: a bucket
// drains it at a rate, a sliding window keeps ticks that expire, and permits wait to be removed.
type debt struct {
	stock.Owed
	at    clock.Mono
	ticks []tick
}

type tick struct {
	backAt clock.Mono
	amount int64
}

func backAt(spentAt clock.Mono, memory time.Duration) clock.Mono {
	step := clock.Mono(memory / ticksPerWindow)
	return (spentAt.Add(memory)/step + 1) * step
}

func (d *debt) advance(now clock.Mono, perNs float64) {
	if d.Amount > 0 && perNs > 0 {
		d.Drain(float64(now-d.at) * perNs)
	}
	for len(d.ticks) > 0 && d.ticks[0].backAt <= now {
		if d.Amount, d.ticks = d.Amount-d.ticks[0].amount, d.ticks[1:]; len(d.ticks) == 0 {
			d.ticks = nil
		}
	}
	d.at = now
}

// add takes a memory of 0 unless the window slides.
func (d *debt) add(amount int64, spentAt clock.Mono, memory time.Duration) {
	if d.Amount += amount; memory == 0 {
		return
	}
	index, found := d.find(backAt(spentAt, memory))
	if !found {
		d.ticks = slices.Insert(d.ticks, index, tick{backAt: backAt(spentAt, memory)})
	}
	d.ticks[index].amount += amount
}

func (d *debt) find(at clock.Mono) (index int, found bool) {
	if last := len(d.ticks) - 1; last >= 0 && d.ticks[last].backAt == at {
		return last, true
	}
	return slices.BinarySearchFunc(d.ticks, at, func(t tick, at clock.Mono) int { return cmp.Compare(t.backAt, at) })
}

// remove takes away up to amount of what was spent at a time, and says how much.
func (d *debt) remove(amount int64, spentAt clock.Mono, memory time.Duration) int64 {
	if memory > 0 {
		index, found := d.find(backAt(spentAt, memory))
		if !found {
			return 0
		}
		amount = min(amount, d.ticks[index].amount)
		if d.ticks[index].amount -= amount; d.ticks[index].amount == 0 {
			d.ticks = slices.Delete(d.ticks, index, index+1)
		}
	}
	amount = min(amount, d.Amount)
	if d.Amount -= amount; d.Amount == 0 {
		d.Progress = 0
	}
	return amount
}

// split moves the oldest amount of the debt, with its progress, into a debt of its own.
func (d *debt) split(amount int64) (moved debt) {
	if amount == 0 {
		return moved
	}
	moved.Owed, d.Owed = stock.Owed{Amount: amount, Progress: d.Progress}, stock.Owed{Amount: d.Amount - amount}
	for amount > 0 && len(d.ticks) > 0 {
		first := &d.ticks[0]
		taken := min(amount, first.amount)
		moved.ticks, amount = append(moved.ticks, tick{first.backAt, taken}), amount-taken
		if first.amount -= taken; first.amount == 0 {
			d.ticks = d.ticks[1:]
		}
	}
	return moved
}

// fallsTo returns when the debt, left alone, is at most amount.
func (d *debt) fallsTo(amount int64, perNs float64) clock.Mono {
	excess := d.Amount - amount
	switch {
	case excess <= 0:
		return d.at
	case amount < 0:
		return clock.Never
	case perNs > 0:
		const longestNs = float64(2 * stock.MaxRefill)
		return d.at + clock.Mono(min((float64(excess)-d.Progress)/perNs, longestNs)) + 2
	case amount == 0 && len(d.ticks) > 0:
		return d.ticks[len(d.ticks)-1].backAt
	}
	for _, t := range d.ticks {
		if excess -= t.amount; excess <= 0 {
			return t.backAt
		}
	}
	return clock.Never
}
