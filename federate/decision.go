package federate

import (
	"errors"
	"time"
)

// Errors that the package's calls wrap. A call may also return its context's error.
var (
	// ErrInvalid marks input or configuration that breaks a limit, which the message names.
	ErrInvalid = errors.New("invalid argument")
	// ErrClosed marks a limiter that was closed, or removed from its group.
	ErrClosed = errors.New("the limiter is closed")
	// ErrUnknownReservation marks a reservation that this process cannot settle.
	ErrUnknownReservation = errors.New("unknown reservation")
	// ErrUnavailable marks a call on a reservation or its permit that the escrow keeping it did not
	// answer. The call may be repeated, at any process.
	ErrUnavailable = errors.New("the limiter is unavailable")
	// ErrTooManyReservations marks a policy with too many reservations open.
	ErrTooManyReservations = errors.New("too many open reservations")
	// ErrNeedsPermit comes with [ErrInvalid], from a call that cannot charge a [Concurrency] policy.
	ErrNeedsPermit = errors.New("a concurrency limit needs a permit from Acquire")
	// ErrUnknownPermit marks a permit that has expired, was released, or is another process's.
	ErrUnknownPermit = errors.New("unknown permit")
	// ErrTooManyPermits marks a policy with too many permits open in this process.
	ErrTooManyPermits = errors.New("too many open permits")
)

// Decision answers a check.
type Decision struct {
	Allowed bool
	Reason  Reason
	// Concurrent marks a [Concurrency] policy among the checks of an Acquire. No other call sets it.
	Concurrent bool
	// Limit is the key's limit. For a [Bucket] it is the burst, and under a fair policy
	// the tenant's present cap.
	Limit int64
	// Remaining is what is left of Limit everywhere. In [Leased] mode it is an estimate.
	Remaining int64
	// ResetAtMs is when a fixed window ends, or all of a bucket or sliding window is back, in
	// Unix milliseconds on the coordinator's clock. Under [Concurrency] it is only a hint.
	ResetAtMs int64
	// RetryAfter is zero when the call was allowed, or can never be. For a bucket or
	// sliding window it is a time after which this cost fits, and errs late.
	RetryAfter time.Duration
}

// Reason explains a [Decision].
type Reason uint8

const (
	// ReasonOK is an admission within the limit.
	ReasonOK Reason = iota
	// ReasonOverLimit means that too little of the limit is left.
	ReasonOverLimit
	// ReasonOverShare means that the rest of a fair budget belongs to other tenants.
	ReasonOverShare
	// ReasonCostTooLarge means that the cost is above the whole limit, or a bucket's burst.
	ReasonCostTooLarge
	// ReasonTooManyKeys means that the key is new and there is no room for it.
	ReasonTooManyKeys
	// ReasonUnavailable means that no credit is held and the coordinator cannot be
	// reached, or has no time for the call.
	ReasonUnavailable
	// ReasonFenced means that the window grants no more, after a loss of state or an operator's order.
	ReasonFenced
	// ReasonDegraded is an admission outside the limit, which the outage setting asked for.
	ReasonDegraded
	// ReasonShadow is an admission outside the limit, of a call that a shadow policy would deny.
	ReasonShadow
	// ReasonBlocked means that an operator has blocked the key. No policy's setting admits it.
	ReasonBlocked

	reasonCount = iota
)

// String names the reason in lower case, such as "over_limit".
func (r Reason) String() string {
	names := [reasonCount]string{
		"ok", "over_limit", "over_share", "cost_too_large", "too_many_keys", "unavailable", "fenced", "degraded", "shadow", "blocked",
	}
	if r >= reasonCount {
		return "unknown"
	}
	return names[r]
}

// Event is one decision, as an observer sees it.
type Event struct {
	Policy, Key string
	Cost        int64
	Decision    Decision
	// Incurred marks a cost from [DebitBatch], which was spent before it was charged.
	Incurred bool
}
