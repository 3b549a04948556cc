package sim

import (
	"slices"
	"strconv"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stockledger"
	"github.com/tranche/tranche/internal/store/stockmem"
)

// stockStore is a coordinatord and its back end.
type stockStore struct {
	world       *stockWorld
	meta        ledger.Meta
	stocks      stockmem.Stocks
	incarnation int
	downUntil   time.Duration
	// coordinatord keeps these on its own disk.
	lastEpoch      coordinator.Epoch
	longestLeaseMs int64
	// steps is what the RepeatAppliedTwice bug numbers requests by.
	steps int64
}

// loseAfter wipes the store, or promotes a replica that stopped following now.
func (s *stockStore) loseAfter(lag time.Duration) {
	if s.world.chance(0.5) {
		s.meta, s.stocks = ledger.Meta{}, stockmem.Stocks{}
		return
	}
	meta, stocks := s.meta.Clone(), s.stocks.Snapshot()
	s.world.after(lag, func() {
		s.meta, s.stocks = meta, stocks
		s.incarnation++
	})
}

func (s *stockStore) lease(batch coordinator.Batch) (coordinator.Result, bool) {
	w := s.world
	if w.faulty() && w.chance(w.scenario.Repeat/10) {
		w.after(w.between(0, latestCopy), func() { s.apply(batch) })
	}
	return s.apply(batch)
}

func (s *stockStore) apply(batch coordinator.Batch) (coordinator.Result, bool) {
	w := s.world
	if w.now < s.downUntil {
		return coordinator.Result{}, false
	}
	if err := batch.Validate(); err != nil {
		w.report.Stuck = err.Error()
		return coordinator.Result{}, false
	}
	batch.Seen, batch.Stocks = append(slices.Clone(batch.Seen), s.lastEpoch), slices.Clone(batch.Stocks)
	for i := range batch.Stocks {
		s.impose(&batch.Stocks[i])
	}
	s.meta.Raise(coordinator.NewestLevel)
	reading := ledger.Reading{NowMs: unixMs(w.now), Incarnation: strconv.Itoa(s.incarnation), Fresh: w.newEpoch()}
	result, err := ledger.Lease(&s.meta, &ledger.Books{}, &batch, reading)
	if err != nil {
		return result, false
	}
	meta := s.meta
	switch leaseMs := s.longestLeaseMs; {
	case meta.LostAtMs == 0:
	case w.planted == ShortStockFence:
		meta.LostAtMs -= leaseMs
	case w.planted == BucketRestartsFull && meta.ClockMs >= meta.LostAtMs+leaseMs+coordinator.FenceMarginMs:
		meta.LostAtMs = 0
	}
	result.Stocks, s.lastEpoch = s.stocks.Lease(&meta, &batch), s.meta.Epoch
	s.stocks.Expire(s.meta.ClockMs)
	return result, true
}

func (s *stockStore) impose(r *coordinator.StockRequest) {
	p, limit := s.world.terms.policy, s.world.terms.limit
	if r.Seat.Limits != p.Seats.Limits {
		r.Seat.Share = 0
	}
	r.Terms, r.RefillUs = p.Seats.Terms, p.RefillUs(limit)
	r.Terms.Limit, r.Terms.PastHorizonMs = p.Size(limit), s.longestLeaseMs
	switch s.world.planted {
	case PartWithoutDebt:
		r.Debts = nil
	case RepeatAppliedTwice:
		s.steps++
		r.Step = s.steps
	case ForgetLongerLeases:
		r.Terms.PastHorizonMs = 0
	case SettleEarly:
		r.Seat.Settled = r.Seat.Read
	default:
	}
}

// stockEscrow counts what a region draws on its shared seat, by a clock of its own.
type stockEscrow struct {
	world     *stockWorld
	rate      float64
	epoch     coordinator.Epoch
	stocks    stockmem.Stocks
	downUntil time.Duration
}

func newStockEscrow(w *stockWorld) *stockEscrow {
	return &stockEscrow{world: w, rate: 1 + pick(w.world, -499e-6, 0, 499e-6), epoch: w.newEpoch()}
}

func (e *stockEscrow) forget() {
	if e.stocks = (stockmem.Stocks{}); e.world.planted != OutliveEscrowEpoch {
		e.epoch = e.world.newEpoch()
	}
}

type drawReply struct {
	stocks []coordinator.StockReply
	epoch  coordinator.Epoch
}

func (e *stockEscrow) draw(requests []coordinator.StockRequest) (drawReply, bool) {
	w := e.world
	if w.now < e.downUntil {
		return drawReply{}, false
	}
	requests, err := stockledger.Draws(requests)
	if err != nil {
		w.report.Stuck = err.Error()
		return drawReply{}, false
	}
	at := &stockledger.Moment{NowMs: unixMs(time.Duration(float64(w.now) * e.rate))}
	return drawReply{stockledger.Serve(&e.stocks, requests, at), e.epoch}, true
}
