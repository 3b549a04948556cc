package coordinatord

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/caps"
)

const (
	witnessFile = "witness.json"
	// horizonMarginMs allows for this clock to differ from the store's.
	horizonMarginMs = 60_000
)

// witness keeps three facts outside the store, in witness.json: the store's latest
// epochs, how far ahead each policy may have been leased, and its feature level. From
// them a store that has lost its data learns of the loss, how far to fence, and which
// formats to write.
type witness struct {
	// path is empty to remember only while the process lives.
	path string

	mu     sync.Mutex // held to change latest
	latest atomic.Pointer[witnessState]
}

// witnessState is the file's contents. It never changes once it is stored.
type witnessState struct {
	// Version is the store's feature level, once there are Epochs.
	Version coordinator.Level `json:"version"`
	// Epochs has the latest of each partition.
	Epochs []coordinator.Epoch `json:"epochs"`
	// Horizons has the policies in force whose horizon, or length of lease, can differ from the base.
	Horizons map[string]horizon `json:"horizons,omitempty"`
	// Past has the horizons that were shortened or removed, while grants under them matter.
	Past map[string]pastHorizon `json:"pastHorizons,omitempty"`
	// CapPhases has the policies of a file whose new caps wait for the next window.
	CapPhases map[string]caps.Phase `json:"capPhases,omitempty"`
}

type horizon struct {
	Ms     int64              `json:"ms"`
	Window coordinator.Period `json:"window"`
	// RecoveryMs is the longest that a bucket or a sliding window counts a spent credit.
	RecoveryMs int64 `json:"recoveryMs,omitempty"`
}

func horizonOf(p *policy.Policy) horizon {
	h := horizon{Ms: horizonMs(p), Window: p.Window}
	if rule := p.StockRule(); p.HasStock() {
		// A key whose burst is rounded up to 1 may take a whole window.
		h.RecoveryMs = max(rule.Refill(), rule.Window).Milliseconds()
	}
	return h
}

type pastHorizon struct {
	Ms      int64 `json:"ms"`
	UntilMs int64 `json:"untilMs"`
}

func openWitness(dir string) (*witness, error) {
	w := &witness{}
	stored := &witnessState{Version: coordinator.FirstLevel}
	w.latest.Store(stored)
	if dir == "" {
		return w, nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("--data-dir: %w", err)
	}
	w.path = filepath.Join(dir, witnessFile)
	data, err := os.ReadFile(w.path)
	if errors.Is(err, fs.ErrNotExist) {
		return w, w.save(stored)
	}
	if err != nil {
		return nil, fmt.Errorf("--data-dir: %w", err)
	}
	stored.Version = 0
	switch err := json.Unmarshal(data, stored); {
	case stored.Version > coordinator.NewestLevel:
		return nil, fmt.Errorf("%s: %w: it has version %d, and this release reads up to %d", w.path, coordinator.ErrNewerFormat, stored.Version, coordinator.NewestLevel)
	case err != nil || stored.Version < 1:
		return nil, fmt.Errorf("%s is damaged; remove it and start once with --fence-on-start", w.path)
	}
	return w, nil
}

// epochs returns a slice that nobody may change.
func (w *witness) epochs() []coordinator.Epoch { return w.latest.Load().Epochs }

// level returns the level that the store was last seen at, or 0 if it never answered.
func (w *witness) level() coordinator.Level {
	if latest := w.latest.Load(); len(latest.Epochs) > 0 {
		return latest.Version
	}
	return 0
}

// recordLevel ignores 0, which is a level not yet known.
func (w *witness) recordLevel(level coordinator.Level) error {
	if level == 0 || level == w.latest.Load().Version {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	next := *w.latest.Load()
	next.Version = level
	return w.save(&next)
}

// record saves the epochs of a result, whose grants may be served once it returns
// true. shown is what epochs returned before the store was called. If another result
// has changed the same partition's epoch since, there is no telling which epoch is the
// later. Then record returns false, and the batch must be sent again.
func (w *witness) record(shown, current []coordinator.Epoch) (bool, error) {
	known := w.epochs()
	if !slices.ContainsFunc(current, func(e coordinator.Epoch) bool { return !slices.Contains(known, e) }) {
		return true, nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	next := *w.latest.Load()
	next.Epochs = slices.Clone(next.Epochs)
	for _, epoch := range current {
		i := slices.IndexFunc(next.Epochs, func(e coordinator.Epoch) bool { return e.Partition() == epoch.Partition() })
		switch {
		case i < 0:
			next.Epochs = append(next.Epochs, epoch)
		case next.Epochs[i] != epoch && !slices.Contains(shown, next.Epochs[i]):
			return false, nil
		default:
			next.Epochs[i] = epoch
		}
	}
	if slices.Equal(next.Epochs, w.epochs()) {
		return true, nil
	}
	err := w.save(&next)
	return err == nil, err
}

// useHorizons notes that the set is about to be in force, and returns the longer
// horizons that earlier sets used.
func (w *witness) useHorizons(set *policy.Set, nowMs int64) (map[string]pastHorizon, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	last := w.latest.Load()
	next := *last
	next.Horizons, next.Past = map[string]horizon{}, map[string]pastHorizon{}
	for i := range set.Policies {
		if p := &set.Policies[i]; p.RideThrough > 0 || p.Algorithm == policy.Concurrency {
			next.Horizons[p.Name] = horizonOf(p)
		}
	}
	for name, past := range last.Past {
		if nowMs < past.UntilMs {
			next.Past[name] = past
		}
	}
	for name, old := range last.Horizons {
		if now := next.Horizons[name]; now.Ms < old.Ms || now.Window != old.Window || now.RecoveryMs < old.RecoveryMs {
			// A fence must cover the old horizon until the furthest window leased under it has ended,
			// or the credit of the last lease has come back.
			lastMs := nowMs + old.Ms + horizonMarginMs
			untilMs := max(latestEndMs(old.Window, lastMs), lastMs+old.RecoveryMs) + horizonMarginMs
			past := next.Past[name]
			next.Past[name] = pastHorizon{Ms: max(past.Ms, old.Ms), UntilMs: max(past.UntilMs, untilMs)}
		}
	}
	if maps.Equal(next.Horizons, last.Horizons) && maps.Equal(next.Past, last.Past) {
		return next.Past, nil
	}
	return next.Past, w.save(&next)
}

// latestEndMs bounds the end of any key's window that holds the instant. From a day up,
// a zone or a cycle day can make it begin at any time, and last a little longer.
func latestEndMs(period coordinator.Period, atMs int64) int64 {
	if period.Length() < 24*time.Hour {
		return period.At(atMs).EndMs
	}
	return atMs + period.Length().Milliseconds()*9/8
}

// save writes next to disk, and makes it the latest only if that succeeds.
func (w *witness) save(next *witnessState) error {
	if w.path != "" {
		data, err := json.MarshalIndent(next, "", "  ")
		if err == nil {
			err = replaceFile(w.path, append(data, '\n'))
		}
		if err != nil {
			return fmt.Errorf("--data-dir: write %s: %w", witnessFile, err)
		}
	}
	w.latest.Store(next)
	return nil
}

// replaceFile leaves either the old contents or the new after a crash.
func replaceFile(path string, data []byte) error {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
