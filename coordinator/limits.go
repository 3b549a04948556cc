package coordinator

import "fmt"

// Limits on what a back end accepts.
const (
	// MaxLimit bounds a limit and a cost.
	MaxLimit = 1_000_000_000_000_000
	// MaxTotal bounds running totals and times, so that Lua's doubles hold them exactly.
	MaxTotal = 1<<53 - 1
	// MaxWeight bounds Request.Weight.
	MaxWeight = 1 << 40
	// MaxKeyBytes bounds a key, a policy name and a note's name.
	MaxKeyBytes = 1024
	// MaxRegionBytes bounds a region's name.
	MaxRegionBytes = 128
	// MaxBatchRequests bounds the requests in a batch.
	MaxBatchRequests = 1024
	// MaxBatchBytes bounds the policy names and keys in a batch, added up.
	MaxBatchBytes = 256 << 10
	// MaxClockJumpMs is how far a store's clock may leap before it is refused.
	MaxClockJumpMs = 60_000
	// BaseHorizonMs is the horizon of a policy with no ride-through.
	BaseHorizonMs = 2000

	maxSeenEpochs = 256
	maxHorizonMs  = 1 << 45
	maxTimeMs     = 1 << 50
)

// Validate reports the first limit that b breaks, wrapping [ErrInvalid].
func (b *Batch) Validate() error {
	switch {
	case len(b.Requests)+len(b.Stocks) > MaxBatchRequests:
		return invalid("a batch has %d requests; the limit is %d", len(b.Requests)+len(b.Stocks), MaxBatchRequests)
	case len(b.Seats) > MaxBatchSeats:
		return invalid("a batch has %d seats; the limit is %d", len(b.Seats), MaxBatchSeats)
	case len(b.Region) > MaxRegionBytes:
		return invalid("the region name has %d bytes; the limit is %d", len(b.Region), MaxRegionBytes)
	case len(b.Seen) > maxSeenEpochs:
		return invalid("a batch shows %d epochs; the limit is %d", len(b.Seen), maxSeenEpochs)
	case !within(b.EstimateMs, maxTimeMs):
		return invalid("the clock estimate %d is not a Unix time in milliseconds", b.EstimateMs)
	}
	bytes := 0
	for i := range b.Requests {
		r := &b.Requests[i]
		if err := r.validate(); err != nil {
			return fmt.Errorf("request %d: %w", i, err)
		}
		bytes += len(r.Policy) + len(r.Key)
	}
	for i := range b.Seats {
		if err := b.Seats[i].validate(); err != nil {
			return fmt.Errorf("seat %d: %w", i, err)
		}
		bytes += len(b.Seats[i].Policy)
	}
	for i := range b.Stocks {
		if err := b.Stocks[i].validate(); err != nil {
			return fmt.Errorf("stock %d: %w", i, err)
		}
		bytes += b.Stocks[i].Bytes()
	}
	if bytes > MaxBatchBytes {
		return invalid("a batch has %d bytes of names and keys; the limit is %d", bytes, MaxBatchBytes)
	}
	return nil
}

func (r *Request) validate() error {
	switch {
	case r.Policy == "" || len(r.Policy) > MaxKeyBytes:
		return invalid("a policy name has 1 to %d bytes, not %d", MaxKeyBytes, len(r.Policy))
	case len(r.Key) > MaxKeyBytes:
		return invalid("the key has %d bytes; the limit is %d", len(r.Key), MaxKeyBytes)
	case r.Holder == 0:
		return invalid("the holder id is zero")
	case r.Window.StartMs < 0 || r.Window.EndMs <= r.Window.StartMs || r.Window.EndMs > maxTimeMs:
		return invalid("the window from %d to %d is not a span of Unix milliseconds", r.Window.StartMs, r.Window.EndMs)
	case !within(r.Terms.Limit, MaxLimit):
		return invalid("the limit %d is outside 0 to 10^15", r.Terms.Limit)
	case !within(r.Terms.HorizonMs, maxHorizonMs) || !within(r.Terms.PastHorizonMs, maxHorizonMs):
		return invalid("a horizon is outside 0 to 2^45 ms")
	case !within(r.Terms.MaxKeys, MaxTotal):
		return invalid("the key cap %d is outside 0 to 2^53-1", r.Terms.MaxKeys)
	case !within(r.Terms.SetAside, WholeLimit):
		return invalid("the set-aside %d is outside 0 to %d", r.Terms.SetAside, WholeLimit)
	case !within(r.Weight, MaxWeight):
		return invalid("the weight %d is outside 0 to 2^40", r.Weight)
	}
	for _, total := range [...]int64{r.Have, r.Least, r.Need, r.Want, r.Advance, r.Returned, r.Spent} {
		if !within(total, MaxTotal) {
			return invalid("the total %d is outside 0 to 2^53-1", total)
		}
	}
	return nil
}

func within(value, most int64) bool { return value >= 0 && value <= most }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
