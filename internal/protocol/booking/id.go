package booking

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/regional"
)

const (
	// Records that end in the same minute are dropped together.
	minuteMs = 60_000
	// secretLength is that of crypto/rand.Text, which has 128 random bits.
	secretLength = 26
)

// Kind starts an id. No id of a process's own has a dot.
type Kind string

// The kinds. A permit's id differs from its reservation's only in this.
const (
	Plain      Kind = "r"
	WithPermit Kind = "rp"
	OfPermit   Kind = "p"
)

// NewID names a record that is kept until at least keepUntilMs. The escrow fills in its epoch.
func NewID(secret string, keepUntilMs int64) regional.RecordID {
	return regional.RecordID{EndMs: (keepUntilMs/minuteMs + 1) * minuteMs, Name: secret[:secretLength]}
}

// FormatID returns what callers hold.
func FormatID(kind Kind, id regional.RecordID) string {
	return fmt.Sprintf("%s.%x.%x.%s", kind, uint64(id.Epoch), id.EndMs/minuteMs, id.Name)
}

// ParseID returns the empty kind for a text that FormatID did not make.
func ParseID(text string) (Kind, regional.RecordID) {
	prefix, rest, _ := strings.Cut(text, ".")
	kind := Kind(prefix)
	if kind != Plain && kind != WithPermit && kind != OfPermit {
		return "", regional.RecordID{}
	}
	epochText, rest, _ := strings.Cut(rest, ".")
	minuteText, secret, _ := strings.Cut(rest, ".")
	epoch, epochErr := strconv.ParseUint(epochText, 16, 64)
	minute, minuteErr := strconv.ParseUint(minuteText, 16, 32)
	if epochErr != nil || minuteErr != nil || epoch == 0 || len(secret) != secretLength {
		return "", regional.RecordID{}
	}
	return kind, regional.RecordID{Epoch: coordinator.Epoch(epoch), EndMs: int64(minute) * minuteMs, Name: secret}
}

// Ticket returns the write that adds a ticket for one of a booking's credits, or with a refund
// the one that uses it up. A ticket lives in the partition of the credit's balance. So a refund
// is made once however often it is sent, and never after that partition has lost a write.
func Ticket(id regional.RecordID, index int, c *Credit, refund int64) regional.Swap {
	return regional.Swap{
		RecordID: regional.RecordID{EndMs: id.EndMs, Name: id.Name + "/" + strconv.Itoa(index)},
		Revision: min(refund, 1), Data: "t", Refund: refund, Policy: c.Policy, Key: c.Key, Window: c.Window,
	}
}
