package raftcoord

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stockledger"
)

var stockCall = procedure[coordinator.StockRequest, stockledger.Usage]{name: "stock", run: (*Coordinator).inspectStock}

// InspectStock finds nothing under a leader of release 1, whose cluster has no stocks.
func (s shelves) InspectStock(ctx context.Context, r *coordinator.StockRequest) (stockledger.Usage, error) {
	usage, err := stockCall.onLeader(ctx, s.c, *r)
	if errors.Is(err, errUnknownCall) {
		return s.c.machine.stockUsage(r, time.Now().UnixMilli()), nil
	}
	return usage, err
}

func (c *Coordinator) inspectStock(ctx context.Context, r coordinator.StockRequest) (stockledger.Usage, error) {
	if _, err := c.barrier(ctx, false); err != nil {
		return stockledger.Usage{}, err
	}
	return c.machine.stockUsage(&r, time.Now().UnixMilli()), nil
}

func (m *machine) stockUsage(r *coordinator.StockRequest, nowMs int64) stockledger.Usage {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stocks.Inspect(&m.meta, r, nowMs)
}

func appendStocks(out []byte, requests []coordinator.StockRequest) []byte {
	out = appendInts(out, int64(len(requests)))
	for i := range requests {
		r, seat := &requests[i], &requests[i].Seat
		flags := flag(seat.Close, closeFlag) | flag(seat.Seated, seatedFlag) | flag(r.Terms.ResumeOnLoss, resumeOnLossFlag)
		out = appendInts(appendText(appendStockID(out, r.Stock), r.Key), flags,
			int64(r.Holder), r.Step, r.Hold, r.Spare, r.Want, r.Demand, r.RefundByMs, r.RefillUs,
			r.Terms.Limit, r.Terms.HorizonMs, r.Terms.PastHorizonMs, r.Terms.MaxKeys, r.Terms.SetAside,
			int64(seat.ID), seat.Share, seat.Read, seat.Settled, int64(seat.Limits), int64(seat.Changes), int64(len(r.Calls)))
		for _, run := range r.Calls {
			out = appendInts(out, run.Cost, run.Count)
		}
		out = appendDebts(appendDebts(out, r.Debts), r.Refunds)
	}
	return out
}

func appendStockID(out []byte, id coordinator.StockID) []byte {
	return appendInts(appendText(out, id.Policy), int64(id.Algorithm), id.WindowMs)
}

func appendDebts(out []byte, debts []coordinator.Debt) []byte {
	out = appendInts(out, int64(len(debts)))
	for _, d := range debts {
		out = appendInts(out, d.Amount, int64(math.Float64bits(d.Progress)), d.BackAtMs)
	}
	return out
}

// stocks reads what appendStocks wrote into a batch that has its requests.
func (s *scanner) stocks(batch *coordinator.Batch) {
	for range s.count() {
		id, key, flags := s.stockID(), s.text(), s.int()
		r := coordinator.StockRequest{
			Stock: id, Key: key, Holder: coordinator.HolderID(s.int()), Step: s.int(),
			Hold: s.int(), Spare: s.int(), Want: s.int(), Demand: s.int(), RefundByMs: s.int(), RefillUs: s.int(),
			Terms: coordinator.Terms{
				Limit: s.int(), HorizonMs: s.int(), PastHorizonMs: s.int(), MaxKeys: s.int(), SetAside: s.int(),
				ResumeOnLoss: flags&resumeOnLossFlag != 0,
			},
			Seat: coordinator.StockSeat{
				ID: coordinator.HolderID(s.int()), Share: s.int(), Read: s.int(), Settled: s.int(), Limits: uint64(s.int()), Changes: uint64(s.int()),
				Close: flags&closeFlag != 0, Seated: flags&seatedFlag != 0,
			},
		}
		for range s.count() {
			r.Calls = append(r.Calls, coordinator.Calls{Cost: s.int(), Count: s.int()})
		}
		r.Debts, r.Refunds = s.debts(), s.debts()
		batch.Stocks = append(batch.Stocks, r)
	}
}

func (s *scanner) stockID() coordinator.StockID {
	return coordinator.StockID{Policy: s.text(), Algorithm: coordinator.Algorithm(s.int()), WindowMs: s.int()}
}

func (s *scanner) debts() (debts []coordinator.Debt) {
	for range s.count() {
		debts = append(debts, coordinator.Debt{Amount: s.int(), Progress: math.Float64frombits(uint64(s.int())), BackAtMs: s.int()})
	}
	return debts
}

// stockPageMark is three empty strings. No other page starts so, as a shelf's format is never 0.
const stockPageMark = "\x00\x00\x00"

// stockPages yields the pages of every stock.
func (s *state) stockPages(yield func([]byte) bool) {
	var page []byte
	for id, records := range s.stocks.All() {
		if page = appendStockID(append(page[:0], stockPageMark...), id); !yieldPages(&page, records, yield) {
			return
		}
	}
}

// loadStockPage reads a page from after its mark.
func (s *state) loadStockPage(page string) error {
	in := scanner{rest: page}
	id := in.stockID()
	for in.more() {
		key := in.text()
		record, err := stockledger.Parse(key, []byte(in.text()))
		if err != nil {
			return err
		}
		s.stocks.PutStock(id, key, record)
	}
	if in.damaged {
		return errDamagedSnapshot
	}
	return nil
}
