// Package check holds what a caller asks of a limiter and what it is told, and
// the queue in which calls wait for credit.
package check

import (
	"time"

	"github.com/tranche/tranche/internal/protocol/clock"
)

// Ask is what a call wants. A cost of zero only looks.
type Ask struct {
	Cost int64
	// Partial takes whatever is left when the whole cost does not fit.
	Partial bool
	// Leased keeps the call from the key's allowance, which has just declined it.
	Leased bool
	// SkipsAllowance does so for a call that was never offered to it: one whose context has ended, so that
	// it gets that error and spends nothing, or a reservation that another process may have to refund.
	SkipsAllowance bool
}

// Reason explains a verdict.
type Reason uint8

// The reasons. Only Admitted has the whole cost taken.
const (
	Admitted Reason = iota
	OverLimit
	// OverShare is only for a fair policy's tenants.
	OverShare
	Fenced
	TooManyKeys
	Unavailable
	Blocked
	// NoAllowance is not a verdict for callers: the call must be asked again with Ask.Leased.
	NoAllowance
)

// Verdict answers an Ask.
type Verdict struct {
	Reason  Reason
	Receipt Receipt
	// Limit is the key's limit, or a tenant's present cap.
	Limit int64
	// Remaining estimates what is left of Limit.
	Remaining int64
	// ResetAtMs is zero while the coordinator's clock is unknown.
	ResetAtMs int64
	// RetryAfter is set for a denial that may end before the window does.
	RetryAfter time.Duration
}

// Receipt says what a call took, and from which windows.
type Receipt struct {
	Taken int64
	Paid  clock.Span
	// At and From take the place of Paid where there is no fixed window.
	At   clock.Mono
	From Source
	// Unseen says that the caller was never told of the admission.
	Unseen bool
}

// Source is the part of a stock that paid for a call.
type Source uint8

// The sources.
const (
	FromHolder Source = iota
	FromPool
	FromEscrow
	// FromBoth is a partial call that the pool began to pay, and the holder finished.
	FromBoth
)
