package ledger

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
)

const (
	// An epoch that drops off this list fences once more if it is shown again.
	maxKnownEpochs = 512
	// Regions past this many are reported without a name.
	maxRegions = 256
)

// Reading is what a store says of itself at the start of a step.
type Reading struct {
	NowMs int64
	// Incarnation changes when the store may have lost a write, such as a
	// Postgres timeline. Stores that cannot tell leave it empty.
	Incarnation string
	// Fresh is a newly drawn epoch, used if the step needs one.
	Fresh coordinator.Epoch
}

// Read returns a reading for an unpartitioned store.
func Read(now time.Time, incarnation string) Reading {
	return Reading{NowMs: now.UnixMilli(), Incarnation: incarnation, Fresh: coordinator.NewEpoch(0, rand.Uint64())}
}

// Meta is a store's one record of its clock, epoch and fences. The zero Meta is
// a new store.
type Meta struct {
	// ClockMs is the highest reading, so that a deleted window cannot reopen.
	ClockMs     int64             `json:"clockMs"`
	Epoch       coordinator.Epoch `json:"epoch,string"`
	Incarnation string            `json:"incarnation,omitempty"`
	// Known lists the epochs that the store has already fenced for, oldest first.
	Known    []coordinator.Epoch `json:"known,omitempty"`
	LostAtMs int64               `json:"lostAtMs,omitempty"`
	Orders   map[string]int64    `json:"orders,omitempty"`
	// Level is stored as the version byte, so that a release that does not know it
	// refuses the store. Zero is level 1.
	Level coordinator.Level `json:"-"`
	// Canary is set only during an upgrade. Release 1 drops the field when it rewrites
	// the header, so one that lasts shows that no such process has written.
	Canary int64 `json:"canary,omitempty"`
	// Regions are numbered from 1 in accounts, so entries never move.
	Regions []Contact `json:"regions,omitempty"`
}

// HasSeats reports whether the store's level lets it keep rosters.
func (m *Meta) HasSeats() bool { return m.Level >= coordinator.SeatsLevel }

// FeatureLevel is Level, counting from 1.
func (m *Meta) FeatureLevel() coordinator.Level { return max(m.Level, coordinator.FirstLevel) }

// IsNew reports whether nothing has been applied to the store.
func (m *Meta) IsNew() bool { return m.Epoch == 0 }

// Raise lifts the level, and never lowers it.
func (m *Meta) Raise(level coordinator.Level) {
	if level > m.FeatureLevel() {
		m.Level, m.Canary = level, 0
	}
}

// Contact is a region's last call.
type Contact struct {
	Name   string `json:"name"`
	SeenMs int64  `json:"seenMs"`
}

// Observe advances the clock, and fences if the store has changed or a caller
// has seen an epoch that it does not know. After an error nothing has changed.
func (m *Meta) Observe(reading Reading, seen []coordinator.Epoch, estimateMs int64) error {
	if aheadMs := reading.NowMs - max(estimateMs, m.ClockMs); estimateMs > 0 && aheadMs > coordinator.MaxClockJumpMs {
		return fmt.Errorf("%w by %d s", coordinator.ErrClockJump, aheadMs/1000)
	}
	m.ClockMs = max(m.ClockMs, reading.NowMs)
	lost := m.Epoch != 0 && m.Incarnation != reading.Incarnation
	m.Incarnation = reading.Incarnation
	for _, epoch := range seen {
		if epoch != 0 && epoch != m.Epoch && samePart(epoch, reading.Fresh) && !slices.Contains(m.Known, epoch) {
			m.remember(epoch)
			lost = true
		}
	}
	if lost {
		m.lose(reading.Fresh)
	} else if m.Epoch == 0 {
		m.Epoch = reading.Fresh
	}
	return nil
}

// samePart reports whether two epochs can have covered the same key.
func samePart(a, b coordinator.Epoch) bool {
	return a.Partition() == b.Partition() || a.Partition() == 0 || b.Partition() == 0
}

// lose fences from now. The epoch changes even when only a caller brought the
// news, so that the store it came from fences in turn if callers go back to it.
func (m *Meta) lose(fresh coordinator.Epoch) {
	if m.Epoch != 0 && m.Epoch != fresh {
		m.remember(m.Epoch)
	}
	m.Epoch, m.LostAtMs = fresh, m.ClockMs
	maps.DeleteFunc(m.Orders, func(_ string, atMs int64) bool { return atMs == 0 })
}

func (m *Meta) remember(epoch coordinator.Epoch) {
	m.Known = append(m.Known[max(len(m.Known)+1-maxKnownEpochs, 0):], epoch)
}

// Fence applies a valid order.
func (m *Meta) Fence(order coordinator.FenceOrder, reading Reading) {
	if order.Action == coordinator.ResetClock {
		m.ClockMs, m.LostAtMs = reading.NowMs, 0
	}
	_ = m.Observe(reading, nil, 0) // Without an estimate no reading is refused.
	if m.Orders == nil {
		m.Orders = map[string]int64{}
	}
	switch {
	case order.Action == coordinator.DeclareLoss:
		m.lose(reading.Fresh)
	case order.Action == coordinator.LiftFence && order.Policy == "":
		m.Orders, m.LostAtMs = nil, 0
	case order.Action == coordinator.LiftFence:
		m.Orders[order.Policy] = 0
	case order.Policy == "":
		m.Orders = map[string]int64{"": m.ClockMs}
	default:
		m.Orders[order.Policy] = m.ClockMs
	}
}

// contact notes a call from the region and returns its number, or 0.
func (m *Meta) contact(region string) uint32 {
	// Names are stored as JSON, which must give back the name that was looked up.
	region = strings.ToValidUTF8(region, "\uFFFD")
	index := slices.IndexFunc(m.Regions, func(c Contact) bool { return c.Name == region })
	if index < 0 {
		if region == "" || len(m.Regions) == maxRegions {
			return 0
		}
		index = len(m.Regions)
		m.Regions = append(m.Regions, Contact{Name: strings.Clone(region)})
	}
	m.Regions[index].SeenMs = m.ClockMs
	return uint32(index + 1)
}

// Status reports all that the ledger knows; the back end adds its own name.
func (m *Meta) Status() coordinator.Status {
	contacts := make(map[string]int64, len(m.Regions))
	for _, region := range m.Regions {
		contacts[region.Name] = region.SeenMs
	}
	return coordinator.Status{
		NowMs: m.ClockMs, Epochs: []coordinator.Epoch{m.Epoch}, Level: m.FeatureLevel(),
		LostAtMs: m.LostAtMs, Orders: maps.Clone(m.Orders), Contacts: contacts,
	}
}

// Usage divides a record's credit among the regions that hold it. An account still counts
// what was adopted from it, so any excess over the record's sum comes off the longest silent.
func (m *Meta) Usage(record Record) coordinator.Usage {
	if _, record = record.splitRecall(); record == "" {
		return coordinator.Usage{}
	}
	usage := coordinator.Usage{Out: record.Out(), Holders: record.Holders(), Regions: map[string]int64{}}
	left := usage.Out
	for _, a := range slices.SortedStableFunc(record.accounts(), func(a, b account) int { return cmp.Compare(b.seenMs, a.seenMs) }) {
		name := ""
		if a.region > 0 && int(a.region) <= len(m.Regions) {
			name = m.Regions[a.region-1].Name
		}
		part := min(a.net(), left)
		usage.Regions[name], left = usage.Regions[name]+part, left-part
		usage.SeenMs = max(usage.SeenMs, a.seenMs)
	}
	return usage
}

// Clone returns a copy that shares nothing with m.
func (m *Meta) Clone() Meta {
	clone := *m
	clone.Known, clone.Orders, clone.Regions = slices.Clone(m.Known), maps.Clone(m.Orders), slices.Clone(m.Regions)
	return clone
}

// Encode returns the stored form: the level in one byte, then JSON.
func (m *Meta) Encode() []byte {
	body, err := json.Marshal(m)
	if err != nil {
		panic(err) // Meta holds only strings and integers.
	}
	return append([]byte{byte(m.FeatureLevel())}, body...)
}

// ParseMeta reads the stored form.
func ParseMeta(stored []byte) (Meta, error) {
	var meta Meta
	switch {
	case len(stored) == 0 || stored[0] == 0:
		return meta, errors.New("the stored ledger header is damaged: it has no version")
	case coordinator.Level(stored[0]) > coordinator.NewestLevel:
		return meta, fmt.Errorf("%w: ledger header version %d, and this release reads up to %d",
			coordinator.ErrNewerFormat, stored[0], coordinator.NewestLevel)
	}
	if err := json.Unmarshal(stored[1:], &meta); err != nil {
		return Meta{}, fmt.Errorf("the stored ledger header is damaged: %w", err)
	}
	if level := coordinator.Level(stored[0]); level > coordinator.FirstLevel {
		meta.Level = level
	}
	return meta, nil
}
