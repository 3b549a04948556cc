package part

import (
	"cmp"
	"slices"
	"time"

	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// refundable is what [Holder.Refund] may give back. It leaves out any call whose receipt can still
// be undone, since a credit that went back both ways would take another call's debt with it.
type refundable struct {
	// amount is for a bucket, and batches for a sliding window, oldest first.
	amount  int64
	batches []batch
	// admittedAt is the time of the last admission, refundable or not.
	admittedAt clock.Mono
}

// batch is the calls of one tick that have one source, and so have their debt in one place.
type batch struct {
	tick
	from check.Source
}

func (r *refundable) empty() bool { return r.amount == 0 && len(r.batches) == 0 }

func (r *refundable) noteAdmission(at clock.Mono) { r.admittedAt = max(r.admittedAt, at) }

// add takes a memory of 0 unless the window slides.
func (r *refundable) add(amount int64, at clock.Mono, from check.Source, memory time.Duration) {
	if r.noteAdmission(at); memory == 0 {
		r.amount += amount
		return
	}
	r.dropBefore(at)
	wanted, index := batch{tick{backAt: backAt(at, memory)}, from}, len(r.batches)-1
	if index < 0 || compareBatches(r.batches[index], wanted) != 0 {
		var found bool
		if index, found = slices.BinarySearchFunc(r.batches, wanted, compareBatches); !found {
			r.batches = slices.Insert(r.batches, index, wanted)
		}
	}
	r.batches[index].amount += amount
}

func compareBatches(a, b batch) int {
	return cmp.Or(cmp.Compare(a.backAt, b.backAt), cmp.Compare(a.from, b.from))
}

func (r *refundable) dropBefore(now clock.Mono) {
	for len(r.batches) > 0 && r.batches[0].backAt <= now {
		if r.batches = r.batches[1:]; len(r.batches) == 0 {
			r.batches = nil
		}
	}
}

// age forgets the credit that has come back by itself.
func (r *refundable) age(env *Env) {
	r.dropBefore(env.Now)
	if r.amount = min(r.amount, env.Size); env.Now.Sub(r.admittedAt) >= env.refill() {
		r.amount = 0
	}
}
