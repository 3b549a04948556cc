package stock

import "github.com/tranche/tranche/coordinator"

// slowerBy is far more than a float's rounding, so rounding never speeds a bucket up.
const slowerBy = 1 - 1e-12

// Owed is a bucket's debt: Amount whole credits, less the Progress towards the next one.
// Whole credits are exact at any size.
type Owed struct {
	Amount   int64
	Progress float64
}

// Regained is the credit that a part of a bucket gains in a time. The conversion stops a
// compiler from fusing the product with a later sum, which would differ between machines.
func Regained(part, elapsedUs, refillUs int64) float64 {
	return float64(float64(part) * float64(elapsedUs) / float64(refillUs) * slowerBy)
}

// Drain pays off credits, down to nothing.
func (o *Owed) Drain(credits float64) {
	total := o.Progress + credits
	if total >= float64(o.Amount) {
		*o = Owed{}
		return
	}
	whole := int64(total)
	o.Amount, o.Progress = o.Amount-whole, total-float64(whole)
}

// Add takes on another part's debt.
func (o *Owed) Add(debt coordinator.Debt) {
	o.Amount += debt.Amount
	o.Drain(debt.Progress)
}

// Remove takes a debt away, down to nothing.
func (o *Owed) Remove(debt coordinator.Debt) {
	if o.Amount, o.Progress = o.Amount-debt.Amount, o.Progress-debt.Progress; o.Progress < 0 {
		const almostOne = 1 - 1e-15
		o.Amount, o.Progress = o.Amount+1, min(o.Progress+1, almostOne)
	}
	if o.Amount <= 0 {
		*o = Owed{}
	}
}
