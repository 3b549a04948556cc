package commit

import (
	"context"
	"errors"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/level"
)

// maxQueued bounds the jobs that the writer has yet to see. Later callers block.
const maxQueued = 1024

var errClosed = errors.New("the coordinator is closed")

// Store implements [coordinator.GlobalCoordinator], [coordinator.Admin],
// [coordinator.Seating] and [coordinator.Upgrader] on a driver.
type Store struct {
	driver  Driver
	levels  level.Memory
	queue   chan *job
	stop    context.CancelCauseFunc
	stopped chan struct{}
}

// Start checks that this release can read the store, and starts its writer.
func Start(ctx context.Context, driver Driver) (*Store, error) {
	s := &Store{driver: driver, queue: make(chan *job, maxQueued), stopped: make(chan struct{})}
	if _, _, err := s.read(ctx); err != nil {
		return nil, err
	}
	ctx, s.stop = context.WithCancelCause(context.Background())
	go func() {
		defer close(s.stopped)
		w := writer{driver: driver, queue: s.queue, levels: &s.levels, timeout: minTimeout}
		w.run(ctx)
	}()
	return s, nil
}

// Close ends the writer and fails the calls that wait on it. The driver stays open.
func (s *Store) Close() error {
	s.stop(errClosed)
	<-s.stopped
	return nil
}

// Lease implements [coordinator.GlobalCoordinator].
func (s *Store) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if err := batch.Validate(); err != nil {
		return coordinator.Result{}, err
	}
	// The writer may still hold the job after its caller has given up.
	batch.Seen, batch.Requests = slices.Clone(batch.Seen), slices.Clone(batch.Requests)
	batch.Seats, batch.Stocks = slices.Clone(batch.Seats), cloneStocks(batch.Stocks)
	for i := range batch.Seats {
		batch.Seats[i].Cursors = slices.Clone(batch.Seats[i].Cursors)
	}
	j := &job{batch: batch}
	if err := s.submit(ctx, j); err != nil {
		return coordinator.Result{}, err
	}
	return j.result, nil
}

// Fence implements [coordinator.Admin].
func (s *Store) Fence(ctx context.Context, order coordinator.FenceOrder) error {
	if err := order.Validate(); err != nil {
		return err
	}
	return s.submit(ctx, &job{edit: func(meta *ledger.Meta, reading ledger.Reading) { meta.Fence(order, reading) }})
}

func (s *Store) submit(ctx context.Context, j *job) error {
	j.ctx, j.done = ctx, make(chan error, 1)
	for queue := s.queue; ; {
		select {
		case queue <- j:
			queue = nil
		case err := <-j.done:
			return err
		case <-ctx.Done():
			return ctx.Err()
		case <-s.stopped:
			return errClosed
		}
	}
}

// Status reports what the ledger knows; the back end adds its own name.
func (s *Store) Status(ctx context.Context) (coordinator.Status, error) {
	meta, snapshot, err := s.read(ctx)
	if err == nil && (meta.IsNew() || meta.Incarnation != snapshot.Incarnation || meta.FeatureLevel() < s.Level()) {
		// The store is new or has lost state. Run an empty update, which picks the epoch and records any fence.
		if err = s.submit(ctx, &job{}); err == nil {
			meta, snapshot, err = s.read(ctx)
		}
	}
	if err != nil {
		return coordinator.Status{}, err
	}
	status := meta.Status()
	status.NowMs = max(status.NowMs, snapshot.Now.UnixMilli())
	return status, nil
}

// Inspect implements [coordinator.Admin].
func (s *Store) Inspect(ctx context.Context, policy, key string, window coordinator.Window) (coordinator.Usage, error) {
	// No seat covers a fair policy's budget, whose key is empty.
	v, request := view{withSeats: key != ""}, []coordinator.Request{{Policy: policy, Key: key, Window: window}}
	v.includeRequests(request)
	meta, snapshot, err := s.read(ctx, v.ids...)
	if err != nil {
		return coordinator.Usage{}, err
	}
	v.load(snapshot.Values)
	if _, err := v.chargeRequest(&request[0]); err != nil {
		return coordinator.Usage{}, err
	}
	return ledger.Inspect(&meta, &v, ledger.BookOf(&request[0]), key), nil
}

func (s *Store) read(ctx context.Context, ids ...string) (ledger.Meta, Snapshot, error) {
	return s.readFrom(ctx, s.driver.Read, ids)
}

func (s *Store) readFrom(ctx context.Context, read func(context.Context, []string) (Snapshot, error), ids []string) (ledger.Meta, Snapshot, error) {
	ctx, cancel := Bound(ctx)
	defer cancel()
	snapshot, err := read(ctx, ids)
	if err != nil {
		return ledger.Meta{}, Snapshot{}, err
	}
	meta, err := parseHeader(snapshot.Header)
	if !meta.IsNew() {
		s.levels.Saw(meta.FeatureLevel())
	}
	return meta, snapshot, err
}

// Bound limits a call that does not go through the writer, so that a store that
// has frozen cannot hold it for ever.
func Bound(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, maxTimeout, ErrSlow)
}
