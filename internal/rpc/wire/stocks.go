package wire

import (
	"math"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

func encodeStocks(requests []coordinator.StockRequest) []*tranchev1.StockPosition {
	messages, positions := make([]*tranchev1.StockPosition, len(requests)), make([]tranchev1.StockPosition, len(requests))
	for i := range requests {
		r, m := &requests[i], &positions[i]
		*m = tranchev1.StockPosition{
			Policy: Text(r.Stock.Policy), Algorithm: uint32(r.Stock.Algorithm), WindowMs: r.Stock.WindowMs, Key: []byte(r.Key),
			Holder: uint64(r.Holder), Step: r.Step, Hold: r.Hold, Spare: r.Spare, Want: r.Want, Demand: r.Demand,
			Debts: encodeDebts(r.Debts), Refunds: encodeDebts(r.Refunds), RefundByMs: r.RefundByMs,
		}
		for _, run := range r.Calls {
			m.Calls = append(m.Calls, &tranchev1.StockCalls{Cost: run.Cost, Count: run.Count})
		}
		if s := r.Seat; s != (coordinator.StockSeat{}) {
			m.Seat = &tranchev1.StockSeatPosition{
				Id: uint64(s.ID), Share: s.Share, Seated: s.Seated, Read: s.Read, Settled: s.Settled, Close: s.Close, Limits: s.Limits, Changes: s.Changes,
			}
		}
		messages[i] = m
	}
	return messages
}

func decodeStocks(messages []*tranchev1.StockPosition) (requests []coordinator.StockRequest) {
	for _, m := range messages {
		r := coordinator.StockRequest{
			// A number from a later release must not wrap round to a known algorithm.
			Stock: coordinator.StockID{Policy: m.Policy, Algorithm: coordinator.Algorithm(min(m.Algorithm, math.MaxUint8)), WindowMs: m.WindowMs},
			Key:   string(m.Key), Holder: coordinator.HolderID(m.Holder), Step: m.Step, Hold: m.Hold, Spare: m.Spare, Want: m.Want, Demand: m.Demand,
			Debts: decodeDebts(m.Debts), Refunds: decodeDebts(m.Refunds), RefundByMs: m.RefundByMs,
		}
		for _, run := range m.Calls {
			r.Calls = append(r.Calls, coordinator.Calls{Cost: run.Cost, Count: run.Count})
		}
		if s := m.Seat; s != nil {
			r.Seat = coordinator.StockSeat{
				ID: coordinator.HolderID(s.Id), Share: s.Share, Seated: s.Seated, Read: s.Read, Settled: s.Settled, Close: s.Close, Limits: s.Limits, Changes: s.Changes,
			}
		}
		requests = append(requests, r)
	}
	return requests
}

func encodeStockReplies(replies []coordinator.StockReply) []*tranchev1.StockGrant {
	messages, grants := make([]*tranchev1.StockGrant, len(replies)), make([]tranchev1.StockGrant, len(replies))
	for i := range replies {
		r, m := &replies[i], &grants[i]
		*m = tranchev1.StockGrant{
			Outcome: tranchev1.Outcome(r.Outcome), NowMs: r.NowMs, Limit: r.Limit, RefillUs: r.RefillUs, LeaseMs: r.LeaseMs, PauseMs: r.PauseMs,
			Kept: r.Kept, Granted: r.Granted, Most: r.Most, Charged: r.Charged, Pool: r.Pool, Debts: encodeDebts(r.Debts),
			Elsewhere: r.Elsewhere, Awaited: r.Awaited, Rivals: r.Rivals, Share: r.Seat.Share, Seats: r.Seat.Seats, Length: r.Seat.Length,
		}
		for _, recall := range r.Seat.Recalls {
			m.Recalls = append(m.Recalls, &tranchev1.StockRecall{Key: uint64(recall.Key), PauseMs: recall.PauseMs})
		}
		messages[i] = m
	}
	return messages
}

// decodeStockReplies reads an outcome from a later release as Unavailable, which grants nothing.
func decodeStockReplies(messages []*tranchev1.StockGrant) (replies []coordinator.StockReply) {
	for _, m := range messages {
		if uint32(m.Outcome) > uint32(coordinator.WrongPolicy) {
			replies = append(replies, coordinator.StockReply{})
			continue
		}
		r := coordinator.StockReply{
			Outcome: coordinator.Outcome(m.Outcome), NowMs: m.NowMs, Limit: m.Limit, RefillUs: m.RefillUs, LeaseMs: m.LeaseMs, PauseMs: m.PauseMs,
			Kept: m.Kept, Granted: m.Granted, Most: m.Most, Charged: m.Charged, Pool: m.Pool, Debts: decodeDebts(m.Debts),
			Elsewhere: m.Elsewhere, Awaited: m.Awaited, Rivals: m.Rivals, Seat: coordinator.StockSeatReply{Share: m.Share, Seats: m.Seats, Length: m.Length},
		}
		for _, recall := range m.Recalls {
			r.Seat.Recalls = append(r.Seat.Recalls, coordinator.StockRecall{Key: coordinator.KeyHash(recall.Key), PauseMs: recall.PauseMs})
		}
		replies = append(replies, r)
	}
	return replies
}

func encodeDebts(debts []coordinator.Debt) (messages []*tranchev1.StockDebt) {
	for _, d := range debts {
		messages = append(messages, &tranchev1.StockDebt{Amount: d.Amount, Progress: d.Progress, BackAtMs: d.BackAtMs})
	}
	return messages
}

func decodeDebts(messages []*tranchev1.StockDebt) (debts []coordinator.Debt) {
	for _, m := range messages {
		debts = append(debts, coordinator.Debt{Amount: m.Amount, Progress: m.Progress, BackAtMs: m.BackAtMs})
	}
	return debts
}
