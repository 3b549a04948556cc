package coordinator

import (
	"context"
	"errors"
)

// GlobalCoordinator grants credits. For one policy, key and window, the credit
// granted and not returned never exceeds the limit.
type GlobalCoordinator interface {
	// Lease applies each request atomically, in order, and answers once the
	// grants are durable. After an error any of them may have been applied, and
	// all may be sent again. An empty batch reads the clock and the epochs.
	// Lease is safe for concurrent use and keeps none of the batch's slices.
	Lease(ctx context.Context, batch Batch) (Result, error)
}

// Backend is a store that coordinatord can run on.
type Backend interface {
	GlobalCoordinator
	Board
	Admin
	// Close releases connections and files. It leaves the stored data alone.
	Close() error
}

// Errors that a back end wraps. Any other error means that it is unreachable
// for now.
var (
	// ErrInvalid marks a batch, order or exchange that breaks a documented limit.
	ErrInvalid = errors.New("invalid request")
	// ErrClockJump marks a store clock reading that was refused because it is
	// more than MaxClockJumpMs ahead of both the caller and the stored reading.
	ErrClockJump = errors.New("the store's clock jumped ahead")
	// ErrNewerFormat marks stored data that a later release wrote.
	ErrNewerFormat = errors.New("stored format is newer than this release")
)

// HolderID names whoever leases one key's window. Zero is not an id.
type HolderID uint64

// Epoch identifies a period in which a store has lost no write. A store that may have
// lost one picks a new random epoch. Zero means none seen.
type Epoch uint64

const epochPartitionShift = 56

// NewEpoch makes an epoch from random bits. A store whose parts can fail
// separately numbers them from 1; any other store is partition 0.
func NewEpoch(partition uint8, random uint64) Epoch {
	return Epoch(uint64(partition)<<epochPartitionShift | random>>8 | 1)
}

// Partition is the part of the store that drew e.
func (e Epoch) Partition() uint8 { return uint8(e >> epochPartitionShift) }

// Batch is one trip to the coordinator.
type Batch struct {
	// Region is the caller's region. It only labels reports, and may be empty.
	Region string
	// Seen holds the latest epoch that the caller has seen from each partition.
	Seen []Epoch
	// EstimateMs is the caller's guess at the coordinator's clock, or 0.
	EstimateMs int64
	Requests   []Request
	// Seats are for a [Seating] coordinator, which applies them after Requests.
	Seats []SeatRequest
	// Stocks are for token buckets, sliding windows and concurrency limits. A coordinator
	// may ignore them, as one below [SeatsLevel] does.
	Stocks []StockRequest
}

// Request is one holder's position in one key's window. Have, Least, Need,
// Want, Advance and Returned are running totals since the holder's first
// request; a total at or below what was granted asks for nothing.
type Request struct {
	Policy string
	// Key is empty for the single budget of a fair policy.
	Key    string
	Window Window
	Holder HolderID

	// Have is the total that the holder knows it was granted, in Epoch.
	Have  int64
	Epoch Epoch
	// Least is the total that would serve the smallest waiting call. If it does not fit, nothing is granted.
	Least int64
	// Need is the total that would serve every waiting call. It is met as far as credit allows.
	Need int64
	// Want adds a batch on top. Grants above Need shrink as the window empties.
	Want int64
	// Advance is credit to keep against an outage. Advances stop at 80% of the limit.
	Advance int64
	// Returned is the total given back.
	Returned int64
	// Spent is the total admitted from a seat's allowance, under a holder id that asks
	// for nothing. It is charged whether or not it fits, in a window that has a set-aside.
	Spent int64
	// Weight above zero reserves the holder its weighted part of the limit
	// against other weighted holders, and replaces its earlier weight.
	Weight int64

	// Adopts makes Spent a total that the ledger has charged to other holders, who will never return
	// it. It moves to this holder, up to what the others have out, and a later request can return it.
	// A coordinator below [SeatsLevel] moves nothing.
	Adopts bool
	// OnlyIfCurrent grants only while the coordinator's clock is inside Window.
	OnlyIfCurrent bool
	// Close says that the holder will not be heard from again.
	Close bool

	// Terms come from the policy. coordinatord overwrites them with its own.
	Terms Terms
}

// Terms are the parts of a policy that a store needs.
type Terms struct {
	Limit int64
	// HorizonMs is how far ahead a window may start and still be leased.
	HorizonMs int64
	// PastHorizonMs is a longer horizon that earlier grants may have used, or 0.
	// A fence covers the longer of the two.
	PastHorizonMs int64
	// MaxKeys caps the policy's ledgers in one window. Zero is no cap.
	MaxKeys int64
	// ResumeOnLoss skips the fence that follows state loss.
	ResumeOnLoss bool
	// SetAside is the part of each key's limit to keep for seats, out of [WholeLimit].
	// A window keeps the one that it had when its first ledger or seat was opened.
	SetAside int64
}

// Result answers a [Batch].
type Result struct {
	// NowMs is the coordinator's clock, in Unix milliseconds, at some moment
	// between the call and its return.
	NowMs int64
	// Epochs holds the current epoch of each partition that the batch reached.
	Epochs []Epoch
	// Replies has one entry for each request, in order.
	Replies []Reply
	// Seats has one entry for each of the batch's, or none if the coordinator has no seats.
	Seats []SeatReply
	// Stocks has one entry for each of the batch's, or none if they were ignored.
	Stocks []StockReply
}

// Reply answers a [Request].
type Reply struct {
	Outcome Outcome
	// Granted is the holder's running total. It counts only when Outcome is Served.
	Granted int64
	// Free is what nobody holds or is known to have spent, out of Limit. It leaves out
	// what is kept for seats that have stopped answering recalls.
	Free  int64
	Limit int64
	// Recalled says that seats may spend no more on the key. Awaited is then the part
	// of Free that cannot be granted until some of them have answered.
	Recalled bool
	Awaited  int64
	// AdvanceShare is how much of its advance, less what it returned, the holder
	// may keep. It is lower than it asked when advances are oversubscribed.
	AdvanceShare int64
	// Guarantee is the part of the limit that the request's Weight reserves.
	Guarantee int64
	// NowMs and Epoch are those of the partition that holds the key.
	NowMs int64
	Epoch Epoch
}

// Outcome says how a request was treated. The values are stored and sent, so
// they never change.
type Outcome uint8

const (
	// Unavailable means that the key's partition could not be reached.
	Unavailable Outcome = iota
	// Served means that the ledger applied the request, perhaps granting nothing.
	Served
	// WindowOver means that the window has ended.
	WindowOver
	// TooEarly means that the window starts past the horizon, or has not started
	// and the request was OnlyIfCurrent.
	TooEarly
	// Fenced means that the window grants nothing more.
	Fenced
	// Retired means that the holder's totals were folded away. Its credit stays
	// spendable but not returnable, and its next request needs a new id and zero totals.
	Retired
	// TooManyKeys means that the key is new and the window is at Terms.MaxKeys.
	TooManyKeys
	// WrongPolicy means that coordinatord has no such policy with that window.
	WrongPolicy
)

// String names the outcome for logs.
func (o Outcome) String() string {
	names := [...]string{"unavailable", "served", "window over", "too early", "fenced", "retired", "too many keys", "wrong policy"}
	if int(o) >= len(names) {
		return "unknown"
	}
	return names[o]
}
