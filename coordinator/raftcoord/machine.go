package raftcoord

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/level"
	"github.com/tranche/tranche/internal/store/stockmem"
)

// errLevelRose answers a batch that was encoded for level 1 and applied at a higher
// one. It may have lost a report of spending, so it must be encoded again.
var errLevelRose = errors.New("the store was upgraded during the call")

// machine is the replicated state machine. It uses no clock and no random numbers, so
// every node reaches the same state.
type machine struct {
	growth *growth
	// halted is closed once the machine meets data that it cannot apply.
	// Skipping that data would forget grants, so it applies nothing more.
	halted  chan struct{}
	haltErr error
	// index is the last command applied. Raft's own count runs ahead of it.
	index  atomic.Uint64
	levels level.Memory
	// pastFirstLevel is set by what this node has applied. The levels also follow other nodes.
	pastFirstLevel atomic.Bool

	mu sync.Mutex
	state
	scratch coordinator.Batch
}

// outcome answers one command.
type outcome struct {
	result coordinator.Result
	err    error
}

// applied answers one entry: an outcome for each command, or an error.
type applied struct {
	outcomes []outcome
	err      error
}

func newMachine(growth *growth) *machine {
	return &machine{growth: growth, halted: make(chan struct{}), state: state{books: &ledger.Books{}}}
}

// failure returns why the machine has halted, or nil.
func (m *machine) failure() error {
	select {
	case <-m.halted:
		return m.haltErr
	default:
		return nil
	}
}

// halt needs m.mu.
func (m *machine) halt(err error) {
	if m.failure() == nil {
		m.haltErr = err
		close(m.halted)
	}
}

// Apply implements [raft.FSM].
func (m *machine) Apply(log *raft.Log) any {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.failure(); err != nil {
		return applied{err: err}
	}
	outcomes, err := m.applyEntry(log.Data)
	if err != nil {
		m.halt(err)
	}
	m.index.Store(log.Index)
	m.growth.add(len(log.Data))
	return applied{outcomes, err}
}

func (m *machine) applyEntry(entry []byte) ([]outcome, error) {
	if err := checkEntryVersion(entry); err != nil {
		return nil, err
	}
	m.meta.Raise(coordinator.Level(entry[0]))
	in := scanner{rest: string(entry[1:])}
	reading := in.reading()
	var outcomes []outcome
	for in.more() {
		answer, err := m.applyCommand(&in, reading)
		if err != nil {
			return nil, err
		}
		outcomes = append(outcomes, answer)
	}
	if in.damaged {
		return nil, errDamagedEntry
	}
	m.books.Expire(m.meta.ClockMs)
	m.stocks.Expire(m.meta.ClockMs)
	m.noteLevel()
	return outcomes, nil
}

// noteLevel needs m.mu.
func (m *machine) noteLevel() {
	if !m.meta.IsNew() {
		m.levels.Saw(m.meta.FeatureLevel())
		m.pastFirstLevel.Store(m.meta.FeatureLevel() > coordinator.FirstLevel)
	}
}

func (m *machine) applyCommand(in *scanner, reading ledger.Reading) (answer outcome, err error) {
	switch kind := in.int(); kind {
	case leaseCommand:
		if in.lease(&m.scratch); m.meta.HasSeats() {
			answer.err = errLevelRose
		} else if !in.damaged {
			answer = m.leaseScratch(reading)
		}
	case seatsLeaseCommand, stocksLeaseCommand:
		in.lease(&m.scratch)
		if in.seats(&m.scratch); kind == stocksLeaseCommand {
			in.stocks(&m.scratch)
		}
		if !in.damaged {
			answer = m.leaseScratch(reading)
		}
	case fenceCommand:
		if order := in.fence(); !in.damaged {
			m.meta.Fence(order, reading)
		}
	case resetCommand:
		var backup ledger.Meta
		if backup, err = ledger.ParseMeta([]byte(in.text())); err == nil {
			m.reset(&backup, reading)
		}
	case loadCommand:
		err = m.loadPage(in.text())
	case shelfPutCommand, shelfDropCommand, shelfSwapCommand:
		answer, err = m.applyShelfCommand(kind, in)
	default:
		in.fail()
	}
	return answer, err
}

func (m *machine) leaseScratch(reading ledger.Reading) (answer outcome) {
	if answer.result, answer.err = ledger.Lease(&m.meta, m.books, &m.scratch, reading); answer.err == nil {
		answer.result.Stocks = m.stocks.Lease(&m.meta, &m.scratch)
	}
	return answer
}

// reset makes way for a backup's records. The fence is part of the same step,
// so a restore that stops half-way is safe.
func (m *machine) reset(backup *ledger.Meta, reading ledger.Reading) {
	m.books, m.stocks = &ledger.Books{}, stockmem.Stocks{}
	m.meta.ClockMs, m.meta.Regions = max(m.meta.ClockMs, backup.ClockMs), backup.Regions
	_ = m.meta.Observe(reading, append(backup.Known, backup.Epoch), 0) // Without an estimate no reading is refused.
	m.meta.Fence(coordinator.FenceOrder{Action: coordinator.DeclareLoss}, reading)
	for policy, atMs := range backup.Orders {
		if atMs > m.meta.Orders[policy] {
			m.meta.Orders[policy] = atMs
		}
	}
}

// copy takes time that does not depend on the number of keys.
func (m *machine) copy() (state, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return state{m.meta.Clone(), m.books.Snapshot(), m.stocks.Snapshot(), m.copyShelves()}, m.failure()
}

func (m *machine) status() coordinator.Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.meta.Status()
}

func (m *machine) usage(book ledger.BookID, key string) coordinator.Usage {
	m.mu.Lock()
	defer m.mu.Unlock()
	return ledger.Inspect(&m.meta, m.books, book, key)
}

func (m *machine) watch(seats []coordinator.SeatRequest, nowMs int64) []coordinator.SeatReply {
	m.mu.Lock()
	defer m.mu.Unlock()
	return ledger.Watch(&m.meta, m.books, seats, nowMs)
}

// unseated answers the seats of a batch that was applied at level 1, which logs none.
func (m *machine) unseated(seats []coordinator.SeatRequest, result *coordinator.Result) []coordinator.SeatReply {
	m.mu.Lock()
	defer m.mu.Unlock()
	meta := ledger.Meta{Epoch: result.Epochs[0], LostAtMs: m.meta.LostAtMs, Orders: m.meta.Orders}
	return ledger.Watch(&meta, m.books, seats, result.NowMs)
}

// Snapshot implements [raft.FSM].
func (m *machine) Snapshot() (raft.FSMSnapshot, error) {
	copied, err := m.copy()
	return &pendingSnapshot{copied, m.growth}, err
}

// Restore implements [raft.FSM].
func (m *machine) Restore(snapshot io.ReadCloser) error {
	loaded, bytes, err := readState(snapshot)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		// Raft has already stored the snapshot, so the node could not start again either.
		m.halt(err)
		return err
	}
	m.state = loaded
	m.noteLevel()
	m.growth.snapshotBytes.Store(bytes)
	return nil
}

type pendingSnapshot struct {
	state
	growth *growth
}

func (p *pendingSnapshot) Persist(sink raft.SnapshotSink) error {
	bytes, err := p.writeTo(sink)
	if err != nil {
		return errors.Join(err, sink.Cancel())
	}
	p.growth.snapshotBytes.Store(bytes)
	return sink.Close()
}

func (*pendingSnapshot) Release() {}
