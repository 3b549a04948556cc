package coordinator

// Algorithm says when a spent credit comes back. The values are stored and sent, so
// they never change.
type Algorithm uint8

const (
	// FixedWindow gives it back at the window's end. It is leased with a [Request].
	FixedWindow Algorithm = iota
	// TokenBucket gives it back at a steady rate.
	TokenBucket
	// SlidingWindow gives it back one window after it was spent.
	SlidingWindow
	// Concurrency gives it back when its permit is released or expires.
	Concurrency
)

// String names the algorithm as a policy file does.
func (a Algorithm) String() string {
	names := [...]string{"fixed", "bucket", "sliding", "concurrency"}
	if int(a) >= len(names) {
		return "unknown"
	}
	return names[a]
}

// Bounds on a [StockRequest].
const (
	// MaxStockEntries bounds each of its lists.
	MaxStockEntries = 64
	// MaxStockBytes is the most that it counts against MaxBatchBytes.
	MaxStockBytes = 2*MaxKeyBytes + 3*MaxStockEntries*stockEntryBytes

	stockEntryBytes = 24
)

// StockID names the budget of a policy that has no fixed window. Each of its keys has a
// stock: a fixed amount of credit that is spent, comes back, and is spent again.
type StockID struct {
	Policy    string
	Algorithm Algorithm
	// WindowMs is 0 for Concurrency.
	WindowMs int64
}

// StockRequest is one holder's next step with one key's stock, or with a seat. Package
// federate is the only caller that most programs need.
//
// A holder leases a part of the stock, and runs the algorithm on that part by itself. A
// part of a bucket refills in the same time as the whole. A holder has these duties:
//
//  1. Use a part for no longer than the lease, counted from when the request left.
//  2. Stop using credit before it lowers Hold, and hand over in Debts whatever of that
//     credit is spent and has not come back.
//  3. Send a Step again until it is answered, before it sends the next.
//  4. Use [StockReply.Charged] only for calls that began before the Step first left.
//  5. Until the reply, neither spend nor refill the credit of a seat whose debt it hands over.
//     Use the seat no more on a key that is recalled.
type StockRequest struct {
	Stock StockID
	// Key is empty exactly when the request is for a seat.
	Key    string
	Holder HolderID
	// Step counts the holder's requests from 1. A repeat only renews the lease.
	Step int64

	// Hold is the part that the holder keeps, of which Spare is unspent. Want is the
	// part that it would like. A stock that is short is divided in proportion to Demand.
	Hold, Spare, Want, Demand int64
	// Calls are charged in order, each if it fits. Under Concurrency they add to the part.
	Calls []Calls
	Debts []Debt
	// Refunds undo spending that the ledger knows of. They are ignored after RefundByMs,
	// when a repeat could no longer be told from a new request.
	Refunds    []Debt
	RefundByMs int64

	Seat StockSeat

	// Terms.Limit is the whole stock, and Terms.HorizonMs the length of a lease. RefillUs
	// is how long an empty bucket takes to fill. coordinatord overwrites both with its own.
	Terms    Terms
	RefillUs int64
}

// Calls is a run of waiting calls that cost the same.
type Calls struct{ Cost, Count int64 }

// Debt is spent credit that has yet to come back.
type Debt struct {
	Amount int64
	// Progress is the fraction of one credit that a bucket has already regained.
	Progress float64
	// BackAtMs is for a sliding window: no earlier than the credit comes back or, in a refund, no later.
	BackAtMs int64
}

// StockSeat is a holder's position in a seat: a part of every key's stock at once.
type StockSeat struct {
	// ID is as [SeatRequest.Seat].
	ID HolderID
	// Share is the parts of [WholeLimit] to ask for. With 0 the lease is not renewed.
	Share int64
	// Seated says that the holder has been given a share.
	Seated bool
	// Read counts the recalls that the holder has, and Settled those for which the ledger
	// has confirmed all its debts.
	Read, Settled int64
	// Close gives the seat up. Every key's debts must have been confirmed.
	Close bool
	// Limits and Changes are as in a [SeatRequest].
	Limits, Changes uint64
}

// StockReply answers a [StockRequest]. The request was applied only if Outcome is Served.
// A seat that is Retired must hand over all its debts, and begin again under a new id.
type StockReply struct {
	Outcome Outcome
	NowMs   int64
	// Limit and RefillUs are the terms that were applied.
	Limit, RefillUs int64
	// LeaseMs is how long the part or the seat lasts.
	LeaseMs int64
	// PauseMs is how long a fence lasts. When Served, it is how long the holder may not use
	// its seat: on this key, or in a seat's reply on any key.
	PauseMs int64

	// Kept is Hold, or 0 if the lease had run out. Granted adds to it, and is unspent.
	// The holder should return whatever it has above Most.
	Kept, Granted, Most int64
	// Charged is the cost of the Calls that fitted.
	Charged int64
	// Pool is the part of the stock that the ledger has, and Debts what is spent of it.
	Pool  int64
	Debts []Debt
	// Elsewhere is what other holders have. Awaited is the unspent credit that they and
	// the seats may soon give back.
	Elsewhere, Awaited int64
	// Rivals counts the other holders that have or want a part.
	Rivals int64

	Seat StockSeatReply
}

// StockSeatReply answers a [StockSeat].
type StockSeatReply struct {
	Share int64
	// Seats counts the open seats, those still without a share included.
	Seats int64
	// Length counts all recalls, and Recalls has those after Read that are still in force.
	Length  int64
	Recalls []StockRecall
}

// StockRecall tells seats to leave a key alone for a time, and to hand over their debts on it.
type StockRecall struct {
	Key     KeyHash
	PauseMs int64
}

// Bytes is the size that counts against MaxBatchBytes.
func (r *StockRequest) Bytes() int {
	return len(r.Stock.Policy) + len(r.Key) + (len(r.Calls)+len(r.Debts)+len(r.Refunds))*stockEntryBytes
}

func (r *StockRequest) validate() error {
	like := Request{Policy: r.Stock.Policy, Key: r.Key, Window: Window{EndMs: 1}, Holder: r.Holder, Terms: r.Terms, Have: r.Step}
	if err := like.validate(); err != nil {
		return err
	}
	switch algorithm, seat := r.Stock.Algorithm, &r.Seat; {
	case algorithm < TokenBucket || algorithm > Concurrency:
		return invalid("the algorithm %d has no stock", algorithm)
	case !within(r.Stock.WindowMs, maxPeriod.Milliseconds()) || (r.Stock.WindowMs == 0) != (algorithm == Concurrency):
		return invalid("the algorithm %s cannot have a window of %d ms", algorithm, r.Stock.WindowMs)
	case !within(r.RefillUs, maxTimeMs) || !within(r.RefundByMs, maxTimeMs):
		return invalid("a refill or a refund's deadline is outside 0 to 2^50")
	case !within(r.Hold, MaxLimit) || !within(r.Spare, r.Hold) || !within(r.Want, MaxLimit) || !within(r.Demand, MaxWeight):
		return invalid("a part is outside 0 to 10^15, or a demand outside 0 to 2^40")
	case max(len(r.Calls), len(r.Debts), len(r.Refunds)) > MaxStockEntries:
		return invalid("a list has over %d entries", MaxStockEntries)
	case (r.Key == "") != (seat.ID != 0):
		return invalid("a request has either a key or a seat")
	case !within(seat.Share, WholeLimit) || !within(seat.Read, MaxTotal) || !within(seat.Settled, seat.Read):
		return invalid("a seat has the share %d, and has read %d recalls and settled %d", seat.Share, seat.Read, seat.Settled)
	}
	for _, run := range r.Calls {
		if run.Cost < 1 || run.Cost > MaxLimit || run.Count < 1 || run.Count > MaxLimit {
			return invalid("%d calls of cost %d are outside 1 to 10^15", run.Count, run.Cost)
		}
	}
	for _, debts := range [...][]Debt{r.Debts, r.Refunds} {
		for _, d := range debts {
			if fraction := d.Progress >= 0 && d.Progress < 1; !fraction || d.Amount < 1 || d.Amount > MaxLimit || !within(d.BackAtMs, maxTimeMs) {
				return invalid("a debt of %d less %v, due at %d, is out of range", d.Amount, d.Progress, d.BackAtMs)
			}
		}
	}
	return nil
}
