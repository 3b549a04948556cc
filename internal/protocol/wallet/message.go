package wallet

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// MaxRequests bounds the requests of one wallet in one trip.
const MaxRequests = 96

// Route says who answers a request.
type Route uint8

// The routes.
const (
	Direct Route = iota
	ViaEscrow
	// ToCounter is for a shared seat's draws on the escrow. No wallet uses it.
	ToCounter
)

// Request is a lease request and the way it should go. The fields after Route are
// for the escrow alone.
type Request struct {
	coordinator.Request
	// TabRefunds is how much the ledger had confirmed of the refunds to the key's tab, when the request left.
	TabRefunds int64
	Route      Route
	// Release sends the escrow's balance back to the coordinator even if it is in use.
	Release bool
	// Sync makes the escrow and the coordinator compare totals, after a lost trip.
	Sync bool
	// Spare bounds what a refill may add to the balance beyond this request.
	Spare int64
	// Pool, if above zero, is the balance to keep. Otherwise that follows from Want.
	Pool int64
	// Stock is set if the request is for a key or a seat with no fixed window. Of the other
	// fields only Route then counts, and it is never ViaEscrow.
	Stock *coordinator.StockRequest
}

// Bytes is what the request counts against a batch's size.
func (r *Request) Bytes() int {
	if r.Stock != nil {
		return r.Stock.Bytes()
	}
	return len(r.Policy) + len(r.Key)
}

// Asks reports whether the request could be granted anything.
func (r *Request) Asks() bool { return ledger.Asks(&r.Request) }

// Reply answers a [Request].
type Reply struct {
	coordinator.Reply
	// Lost says that no answer came. The request may have been applied, or may yet be.
	Lost bool
	// OnTab is what this process has admitted on the key from its allowance.
	OnTab int64
	// Escrow is zero on the direct route.
	Escrow EscrowState
	// Stock answers Request.Stock, and is nil if it was lost.
	Stock *coordinator.StockReply
}

// AwaitsRecall reports whether the request got nothing, and may get more once seats
// have answered a recall.
func (r *Reply) AwaitsRecall(request *Request) bool {
	return r.Awaited > 0 && r.Granted <= request.Have && request.Asks()
}

// EscrowState is what a trip through the escrow left behind.
type EscrowState struct {
	// Applied says that the escrow took the request's totals, whatever Outcome
	// says of the coordinator.
	Applied bool
	// Unreleased is credit that the balance has yet to give back to the coordinator.
	Unreleased int64
	// OutOfSync says that the escrow and the coordinator may disagree on the balance's totals.
	OutOfSync bool
	// WrittenOff was released, and the coordinator no longer knew the balance.
	WrittenOff int64
	// Balance is what is left to draw, and Holders counts the processes that draw on it.
	Balance, Holders int64
	// Limit is the coordinator's, or 0 if it did not serve this trip.
	Limit int64
}

// Lost returns the replies of a trip that failed.
func Lost(count int) []Reply {
	replies := make([]Reply, count)
	for i := range replies {
		replies[i].Lost = true
	}
	return replies
}

// Plain strips requests down to what a store takes.
func Plain(requests []Request) []coordinator.Request {
	plain := make([]coordinator.Request, len(requests))
	for i := range requests {
		plain[i] = requests[i].Request
	}
	return plain
}

// Answers wraps the coordinator's replies to count requests. Nil is a failed trip.
func Answers(replies []coordinator.Reply, count int) []Reply {
	if replies == nil {
		return Lost(count)
	}
	answers := make([]Reply, len(replies))
	for i := range replies {
		answers[i].Reply = replies[i]
	}
	return answers
}
