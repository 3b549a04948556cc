package raftcoord

import (
	"errors"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// A log entry is a version byte, the leader's clock, a fresh epoch, and then
// commands. Every node replays it with the ledger's arithmetic, so a change to
// that arithmetic needs a new version just as a change to the layout does.
//
// The version is a feature level, and applying the entry raises the store to it.
const (
	entryVersion = byte(coordinator.NewestLevel)
	// maxCommandBytes keeps an entry under 512 KiB. A valid batch's requests and stocks
	// encode to at most about 450 KiB, and so do its seats.
	maxCommandBytes = 500 << 10
)

// The values are stored, so they never change.
const (
	leaseCommand = iota + 1
	fenceCommand
	// resetCommand empties the ledgers and adopts a backup's header.
	resetCommand
	// loadCommand puts one page of a backup's records.
	loadCommand
	// seatsLeaseCommand replaces leaseCommand from level 2. It is the same, followed by
	// each request's Spent and SetAside, and then the seats.
	seatsLeaseCommand
	// The commands on shelves need level 2.
	shelfPutCommand
	shelfDropCommand
	// shelfSwapCommand replaces the shelves with those that a restore has staged.
	shelfSwapCommand
	// stocksLeaseCommand is seatsLeaseCommand, followed by the stocks. It needs level 2.
	stocksLeaseCommand
)

const (
	onlyIfCurrentFlag = 1 << iota
	closeFlag
	resumeOnLossFlag
	seatedFlag
	adoptsFlag
)

var errDamagedEntry = errors.New("a Raft log entry is damaged")

func startEntry(level coordinator.Level, reading ledger.Reading, commandBytes int) []byte {
	const headerBytes = 21
	entry := append(make([]byte, 0, headerBytes+commandBytes), byte(level))
	return appendInts(entry, reading.NowMs, int64(reading.Fresh))
}

func checkEntryVersion(entry []byte) error {
	if len(entry) == 0 {
		return errDamagedEntry
	}
	return checkVersion("log entry", entry[0], entryVersion)
}

func (s *scanner) reading() ledger.Reading {
	return ledger.Reading{NowMs: s.int(), Fresh: coordinator.Epoch(s.int())}
}

// encodeLease leaves out what the level does not store.
func encodeLease(batch *coordinator.Batch, level coordinator.Level) []byte {
	const usualRequestBytes = 88
	out := make([]byte, 0, usualRequestBytes*(1+len(batch.Requests)+len(batch.Seats)+len(batch.Stocks)))
	if level < coordinator.SeatsLevel {
		return appendRequests(appendInts(out, leaseCommand), batch)
	}
	if len(batch.Stocks) == 0 {
		return appendSeats(appendRequests(appendInts(out, seatsLeaseCommand), batch), batch)
	}
	return appendStocks(appendSeats(appendRequests(appendInts(out, stocksLeaseCommand), batch), batch), batch.Stocks)
}

func appendRequests(out []byte, batch *coordinator.Batch) []byte {
	out = appendText(out, batch.Region)
	out = appendInts(out, batch.EstimateMs, int64(len(batch.Seen)))
	for _, epoch := range batch.Seen {
		out = appendInts(out, int64(epoch))
	}
	out = appendInts(out, int64(len(batch.Requests)))
	for i := range batch.Requests {
		r := &batch.Requests[i]
		flags := flag(r.OnlyIfCurrent, onlyIfCurrentFlag) | flag(r.Close, closeFlag) | flag(r.Adopts, adoptsFlag) | flag(r.Terms.ResumeOnLoss, resumeOnLossFlag)
		out = appendText(appendText(out, r.Policy), r.Key)
		out = appendInts(out, flags, r.Window.StartMs, r.Window.EndMs, int64(r.Holder), r.Have, int64(r.Epoch),
			r.Least, r.Need, r.Want, r.Advance, r.Returned, r.Weight,
			r.Terms.Limit, r.Terms.HorizonMs, r.Terms.PastHorizonMs, r.Terms.MaxKeys)
	}
	return out
}

func appendSeats(out []byte, batch *coordinator.Batch) []byte {
	for i := range batch.Requests {
		out = appendInts(out, batch.Requests[i].Spent, batch.Requests[i].Terms.SetAside)
	}
	out = appendInts(out, int64(len(batch.Seats)))
	for i := range batch.Seats {
		s := &batch.Seats[i]
		out = appendInts(appendText(out, s.Policy), flag(s.Close, closeFlag)|flag(s.Terms.ResumeOnLoss, resumeOnLossFlag),
			s.Window.StartMs, s.Window.EndMs, int64(s.Holder), int64(s.Seat), s.Share, int64(s.Limits),
			s.Terms.Limit, s.Terms.HorizonMs, s.Terms.PastHorizonMs, s.Terms.MaxKeys, s.Terms.SetAside, int64(len(s.Cursors)))
		for _, cursor := range s.Cursors {
			out = appendInts(out, int64(cursor.Epoch), cursor.Read, cursor.Settled)
		}
	}
	return out
}

func flag(set bool, bit int64) int64 {
	if set {
		return bit
	}
	return 0
}

// lease reads a lease command into batch, reusing its slices.
func (s *scanner) lease(batch *coordinator.Batch) {
	batch.Region, batch.EstimateMs = s.text(), s.int()
	batch.Seen, batch.Requests, batch.Seats, batch.Stocks = batch.Seen[:0], batch.Requests[:0], batch.Seats[:0], batch.Stocks[:0]
	for range s.count() {
		batch.Seen = append(batch.Seen, coordinator.Epoch(s.int()))
	}
	for range s.count() {
		policy, key, flags := s.text(), s.text(), s.int()
		batch.Requests = append(batch.Requests, coordinator.Request{
			Policy: policy, Key: key, Window: s.window(), Holder: coordinator.HolderID(s.int()),
			Have: s.int(), Epoch: coordinator.Epoch(s.int()),
			Least: s.int(), Need: s.int(), Want: s.int(), Advance: s.int(), Returned: s.int(), Weight: s.int(),
			OnlyIfCurrent: flags&onlyIfCurrentFlag != 0, Close: flags&closeFlag != 0, Adopts: flags&adoptsFlag != 0,
			Terms: coordinator.Terms{
				Limit: s.int(), HorizonMs: s.int(), PastHorizonMs: s.int(), MaxKeys: s.int(),
				ResumeOnLoss: flags&resumeOnLossFlag != 0,
			},
		})
	}
}

// seats reads what appendSeats wrote into a batch that has its requests.
func (s *scanner) seats(batch *coordinator.Batch) {
	for i := range batch.Requests {
		batch.Requests[i].Spent, batch.Requests[i].Terms.SetAside = s.int(), s.int()
	}
	for range s.count() {
		policy, flags := s.text(), s.int()
		seat := coordinator.SeatRequest{
			Policy: policy, Window: s.window(), Holder: coordinator.HolderID(s.int()), Seat: coordinator.HolderID(s.int()),
			Share: s.int(), Limits: uint64(s.int()), Close: flags&closeFlag != 0,
			Terms: coordinator.Terms{
				Limit: s.int(), HorizonMs: s.int(), PastHorizonMs: s.int(), MaxKeys: s.int(), SetAside: s.int(),
				ResumeOnLoss: flags&resumeOnLossFlag != 0,
			},
		}
		for range s.count() {
			seat.Cursors = append(seat.Cursors, coordinator.Cursor{Epoch: coordinator.Epoch(s.int()), Read: s.int(), Settled: s.int()})
		}
		batch.Seats = append(batch.Seats, seat)
	}
}

func (s *scanner) window() coordinator.Window {
	return coordinator.Window{StartMs: s.int(), EndMs: s.int()}
}

func encodeFence(order coordinator.FenceOrder) []byte {
	return appendText(appendInts(nil, fenceCommand, int64(order.Action)), order.Policy)
}

func (s *scanner) fence() coordinator.FenceOrder {
	return coordinator.FenceOrder{Action: coordinator.FenceAction(s.int()), Policy: strings.Clone(s.text())}
}

func encodeReset(backup *ledger.Meta) []byte {
	return appendText(appendInts(nil, resetCommand), string(backup.Encode()))
}

func encodeLoad(page []byte) []byte {
	return appendText(appendInts(nil, loadCommand), string(page))
}
