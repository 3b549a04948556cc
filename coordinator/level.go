package coordinator

import (
	"context"
	"errors"
)

// Level is a store's feature level, which decides the formats that it is written in.
// Releases can share a store as long as each knows its level.
type Level int

const (
	// FirstLevel has leases, fences and notes. Every release reads it.
	FirstLevel Level = 1
	// SeatsLevel adds what [Seating] and [Batch.Stocks] need. Below it no seat gets a share.
	SeatsLevel Level = 2
	// NewestLevel is the highest level that this release knows.
	NewestLevel = SeatsLevel
)

// ErrOlderRelease marks an upgrade that was refused because a process that could not
// read the new level may still be using the store.
var ErrOlderRelease = errors.New("an older release may be using the store")

// Upgrader is a store that has a feature level. A new store starts at [NewestLevel],
// and one that has data keeps its level until Upgrade. If the store is emptied or
// rolled back while it is open, it returns to the level that it was last seen at.
type Upgrader interface {
	// Upgrade raises the store to [NewestLevel], and returns the level that it had.
	// Older releases then refuse the store with [ErrNewerFormat]. Upgrade may take a few
	// seconds to look for them first, and fails with [ErrOlderRelease] if it finds one.
	Upgrade(ctx context.Context) (Level, error)
	// StartAt sets the level at which the store starts if it proves to be empty.
	// Call it before any other method. Zero means [NewestLevel].
	StartAt(level Level)
	// Level returns the level that the store was last seen at, or 0. It does no I/O.
	Level() Level
}
