package spec

import (
	"math"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stock"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

const (
	tickMs = 3_600_000
	// The terms are this much short of whole ticks. The ledger's margins and rounding would
	// otherwise add a tick to every wait, and hide a wait that is too short.
	shortMs = 1000

	stockKey = "x"
)

// builtLedger answers with the production ledger. That one's clock and counts only grow, so
// it has no end of states. The model's ledger therefore takes the same requests. A state is
// new if the model's records are, or if what the production ledger shows of itself is.
type builtLedger struct{ modelledLedger }

type builtRecords struct {
	stockRecords
	ticks, requests int8
	lostAtMs        int64
	shown           shownStock
}

// shownStock is a [stockledger.Usage], without its times.
type shownStock struct {
	owed, free, withheld, seats int8
	recalled, fenced, lost      bool
}

func withoutBuilt(s stockState) stockState {
	s.built, s.late.serial = builtRecords{shown: s.built.shown}, 0
	for who := range s.holders {
		s.holders[who].step.serial, s.holders[who].cursor = 0, 0
	}
	return s
}

// stockRecords is a store with one key.
type stockRecords struct{ key, roster stockledger.Record }

func (r *stockRecords) record(key string) *stockledger.Record {
	if key == stockledger.RosterKey {
		return &r.roster
	}
	return &r.key
}

func (r *stockRecords) Stock(_ coordinator.StockID, key string) stockledger.Record {
	return *r.record(key)
}

func (r *stockRecords) PutStock(_ coordinator.StockID, key string, record stockledger.Record) {
	*r.record(key) = record
}

func (r *stockRecords) CountStocks(coordinator.StockID) int64 { return int64(min(len(r.key), 1)) }

func (b *builtRecords) nowMs() int64 { return int64(b.ticks+1) * tickMs }

func ticksIn(ms int64) int8 { return int8((ms + tickMs - 1) / tickMs) }

// windowMs leaves room for the slot that the ledger rounds up to.
func (l builtLedger) windowMs() int64 {
	whole := int64(l.refill) * tickMs
	return whole - 2*stock.SlotMs(whole*58/60)
}

func (l builtLedger) parts(credits int8) int64 {
	return coordinator.WholeLimit * int64(credits) / int64(l.size)
}

func (l builtLedger) setTerms(r *coordinator.StockRequest) {
	r.Stock = coordinator.StockID{Policy: "p", Algorithm: l.algorithm}
	r.Terms = coordinator.Terms{Limit: int64(l.size), HorizonMs: int64(l.lease)*tickMs - shortMs, SetAside: l.parts(l.setAside)}
	if !l.permits() {
		r.Stock.WindowMs, r.RefillUs = l.windowMs(), (int64(l.refill)*tickMs-shortMs)*1000
	}
}

func (l builtLedger) inspect(b *builtRecords) {
	r := coordinator.StockRequest{Key: stockKey}
	l.setTerms(&r)
	usage := stockledger.Inspect(&ledger.Meta{LostAtMs: b.lostAtMs}, b.key, b.roster, &r, b.nowMs())
	b.shown = shownStock{
		owed: min(int8(usage.Owed), l.size), free: int8(usage.Free), withheld: int8(usage.Withheld), seats: int8(usage.Seats),
		recalled: usage.Recalled, fenced: usage.FencedUntilMs > 0, lost: b.lostAtMs > 0,
	}
}

func (l builtLedger) ask(s *stockState, r *coordinator.StockRequest) (coordinator.StockReply, bool) {
	b := &s.built
	l.setTerms(r)
	at := stockledger.Moment{NowMs: b.nowMs(), Fences: coordinator.Status{LostAtMs: b.lostAtMs}}
	records := b.stockRecords
	reply := stockledger.Serve(&records, []coordinator.StockRequest{*r}, &at)[0]
	if b.stockRecords != records {
		b.stockRecords = records
		l.inspect(b)
	}
	return reply, reply.Outcome == coordinator.Served
}

// debts dates a sliding window's at their return, plus afterMs.
func (l builtLedger) debts(s *stockState, d debt, afterMs int64) (debts []coordinator.Debt) {
	if whole := l.used(d); l.bucket() && whole > 0 {
		return []coordinator.Debt{{Amount: int64(whole), Progress: float64(whole*l.refill-d[l.refill-1]) / float64(l.refill)}}
	}
	for i, amount := range d {
		if amount > 0 {
			spentAtMs := s.built.nowMs() + int64(i+1-int(l.refill))*tickMs
			debts = append(debts, coordinator.Debt{Amount: int64(amount), BackAtMs: spentAtMs + l.windowMs() + afterMs})
		}
	}
	return debts
}

func (b *builtRecords) serial() int8 {
	b.requests++
	return b.requests
}

func (l builtLedger) number(s *stockState, who int, r *stockStep) {
	l.modelledLedger.number(s, who, r)
	r.serial = s.built.serial()
}

var oneCall = []coordinator.Calls{{Cost: 1, Count: 1}}

func (l builtLedger) serve(s *stockState, who int, r stockStep) (stockReply, bool) {
	l.modelledLedger.serve(s, who, r)
	reply, ok := l.ask(s, &coordinator.StockRequest{
		Key: stockKey, Holder: coordinator.HolderID(who + 1), Step: int64(r.serial),
		Hold: int64(r.hold), Want: int64(r.want), Demand: 1, Calls: oneCall[:r.calls], Debts: l.debts(s, r.debts, 1),
		Refunds: l.debts(s, r.refund, 0), RefundByMs: s.built.nowMs() + int64(r.refundBy)*tickMs - shortMs,
	})
	return stockReply{
		sent: true, kept: int8(reply.Kept), granted: int8(reply.Granted), charged: int8(reply.Charged),
		lease: ticksIn(reply.LeaseMs), pause: ticksIn(reply.PauseMs),
	}, ok
}

func (l builtLedger) call(s *stockState) (int8, bool) {
	l.modelledLedger.call(s)
	reply, ok := l.ask(s, &coordinator.StockRequest{
		Key: stockKey, Holder: math.MaxInt8, Step: int64(s.built.serial()), Demand: 1, Calls: oneCall,
	})
	return int8(reply.Charged), ok
}

func (l builtLedger) sit(s *stockState, who int, seat coordinator.StockSeat) (coordinator.StockReply, bool) {
	seat.ID, seat.Seated, seat.Read = coordinator.HolderID(who+1), s.holders[who].part > 0, int64(s.holders[who].cursor)
	reply, ok := l.ask(s, &coordinator.StockRequest{Holder: seat.ID, Step: 1, Seat: seat})
	return reply, ok || reply.Outcome == coordinator.Retired
}

func (l builtLedger) poll(s *stockState, who int, confirmed bool) (seatBrief, bool) {
	modelled, _ := l.modelledLedger.poll(s, who, confirmed)
	seat := coordinator.StockSeat{Share: l.parts(l.share)}
	if confirmed {
		seat.Settled = int64(s.holders[who].cursor)
	}
	reply, ok := l.sit(s, who, seat)
	for _, recall := range reply.Seat.Recalls {
		reply.PauseMs = max(reply.PauseMs, recall.PauseMs)
	}
	brief := seatBrief{
		retired: reply.Outcome == coordinator.Retired, recalled: modelled.recalled,
		share: int8(reply.Seat.Share * int64(l.size) / coordinator.WholeLimit),
		lease: ticksIn(reply.LeaseMs), pause: ticksIn(reply.PauseMs), cursor: int8(reply.Seat.Length),
	}
	return brief, ok && (brief.retired || brief.share > 0)
}

func (l builtLedger) close(s *stockState, who int) bool {
	l.modelledLedger.close(s, who)
	_, ok := l.sit(s, who, coordinator.StockSeat{Close: true})
	return ok
}

// tick deletes each record as soon as a store may.
func (l builtLedger) tick(s *stockState) {
	l.modelledLedger.tick(s)
	b := &s.built
	b.ticks++
	for _, record := range [...]*stockledger.Record{&b.key, &b.roster} {
		if record.IdleAtMs() <= b.nowMs() {
			*record = ""
		}
	}
	l.inspect(b)
}

func (l builtLedger) lose(s *stockState) {
	l.modelledLedger.lose(s)
	s.built.stockRecords, s.built.lostAtMs = stockRecords{}, s.built.nowMs()
	l.inspect(&s.built)
}
