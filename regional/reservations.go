package regional

import (
	"context"
	"fmt"

	"github.com/tranche/tranche/coordinator"
)

// ReservationKeeper is a [RegionalEscrow] that keeps reservations, so that any of the region's
// processes can debit and settle them. Without it, each stays in the process that made it.
//
// A record's bytes are the callers' business. A store that may have lost a write drops every record.
type ReservationKeeper interface {
	// Swap applies each entry atomically, if its record is at the revision that it names.
	// It answers with each record as it then stands.
	Swap(ctx context.Context, nowMs int64, swaps []Swap) ([]Record, error)
}

// Bounds on a [ReservationKeeper].
const (
	// MaxRecordBytes bounds one record.
	MaxRecordBytes = 16 << 10
	// MaxRecordsPerEnd bounds the records that have the same EndMs. Past it, none is added.
	MaxRecordsPerEnd = 100_000

	maxRecordNameBytes = 64
	maxRecordLifeMs    = 3_600_000
)

// RecordID names a record.
type RecordID struct {
	// Epoch is the store's when the record was added. In any other, there is no such record.
	// With 0, the record is in the partition of [Swap.Policy] and [Swap.Key], in any epoch.
	Epoch coordinator.Epoch
	// EndMs is when the record is dropped. It is at most an hour after it is added.
	EndMs int64
	// Name has 1 to 64 bytes.
	Name string
}

// Swap reads or writes one record.
type Swap struct {
	RecordID
	// Revision is 0 to add the record.
	Revision int64
	// Data is empty to only read.
	Data string
	// Refund is added to a balance in the step that writes Data, unless Window has ended. Policy
	// and Key must be those with which the record was added.
	Refund      int64
	Policy, Key string
	Window      coordinator.Window
}

// Record answers a [Swap].
type Record struct {
	// Epoch is the present one of the record's partition.
	Epoch coordinator.Epoch
	// Revision counts the record's writes. It is 0 if there is no such record.
	Revision int64
	// Data is left out if Revision is the one that a read named.
	Data string
}

// Validate returns an error that wraps [coordinator.ErrInvalid] if no keeper should take the entry.
func (s *Swap) Validate(nowMs int64) error {
	within := func(value, most int64) bool { return value >= 0 && value <= most }
	var fault string
	switch {
	case s.Name == "" || len(s.Name) > maxRecordNameBytes || len(s.Data) > MaxRecordBytes:
		fault = fmt.Sprintf("a record has a name of 1 to %d bytes, and at most %d of data", maxRecordNameBytes, MaxRecordBytes)
	case !within(s.EndMs, coordinator.MaxTotal) || !within(s.Revision, coordinator.MaxTotal-1) || !within(s.Refund, coordinator.MaxLimit):
		fault = "a record's end, revision or refund is out of range"
	case s.Data != "" && s.Revision == 0 && s.EndMs > nowMs+maxRecordLifeMs:
		fault = "a record lasts at most an hour"
	case s.Refund > 0:
		balance := coordinator.Request{Policy: s.Policy, Key: s.Key, Window: s.Window, Holder: 1}
		return (&coordinator.Batch{Requests: []coordinator.Request{balance}}).Validate()
	default:
		return nil
	}
	return fmt.Errorf("%w: %s", coordinator.ErrInvalid, fault)
}
