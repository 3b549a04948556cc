// Package commit runs the ledger on any store that can update several entries
// atomically. One writer a process merges concurrent batches into rounds, and
// each round is one atomic update.
package commit

import (
	"context"
	"errors"
	"time"
)

// Bounds on a round, which keep it within etcd's default request size.
const (
	maxRequests = 1024
	// MaxEntries bounds the entries that an update reads, and those that it puts or deletes.
	MaxEntries = 2 * maxRequests
	// spareEntries covers the last seat to join a round, which may read 70 entries,
	// and the pages that the round's recalls fill beyond each roster's first.
	spareEntries = 96
	// MaxPrefixBytes is what a driver may put before each id.
	MaxPrefixBytes = 64

	maxIDBytes    = 256 << 10
	maxValueBytes = 640 << 10
	// idOverheadBytes allows for a prefix and the store's framing.
	idOverheadBytes = MaxPrefixBytes + 32
)

// ErrSlow is the cause with which the context of a stalled call ends.
var ErrSlow = errors.New("the store did not answer in time")

// Driver is a store of one header and many entries. The ids of windows' entries sort by expiry.
type Driver interface {
	// Read returns the header and those of the ids that exist.
	Read(ctx context.Context, ids []string) (Snapshot, error)
	// Update reads as Read does, and durably stores what decide returns provided
	// that no other update came between. It may call decide again on a later
	// snapshot. It reports whether expired entries may remain. Calls never overlap.
	Update(ctx context.Context, ids []string, decide Decide) (backlog bool, err error)
	// Range returns the first entries of a span, in order. It may overlap an update.
	Range(ctx context.Context, span Span, limit int, withValues bool) ([]Entry, error)
}

// Decide turns a snapshot into a change. It does no I/O.
type Decide func(Snapshot) (Change, error)

// Snapshot is a store at one moment.
type Snapshot struct {
	// Header is the encoded ledger.Meta, or empty in a new store.
	Header []byte
	// Updates counts the updates that the store remembers.
	Updates int64
	// Now was read during the call.
	Now time.Time
	// Incarnation changes when the store may have lost an update.
	Incarnation string
	Values      map[string][]byte
}

// Change is what an update stores.
type Change struct {
	Header []byte
	// IDs and Values are the entries to put, in pairs.
	IDs    []string
	Values [][]byte
	// Deleted names other entries, each once. Some may not exist.
	Deleted []string
	// ExpiredBefore, unless empty, asks for the first MaxEntries entries whose
	// ids sort before it to be deleted. That keeps pace with any rate of puts.
	ExpiredBefore string
}

func (c *Change) put(id string, value []byte) {
	c.IDs, c.Values = append(c.IDs, id), append(c.Values, value)
}
