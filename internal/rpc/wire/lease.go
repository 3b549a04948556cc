// Package wire converts between package coordinator's values and the messages
// of CoordinatorService, in both directions. Lists of messages share one
// allocation, as a batch can hold a thousand.
package wire

import (
	"strings"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

// EncodeBatch leaves out the terms, as coordinatord uses its own.
func EncodeBatch(batch *coordinator.Batch) *tranchev1.LeaseRequest {
	message := &tranchev1.LeaseRequest{
		Region:     Text(batch.Region),
		SeenEpochs: convertIDs[uint64](batch.Seen),
		EstimateMs: batch.EstimateMs,
		Positions:  make([]*tranchev1.Position, len(batch.Requests)),
		Seats:      EncodeSeats(batch.Seats), FollowsRecalls: true,
		Stocks: encodeStocks(batch.Stocks),
	}
	positions := make([]tranchev1.Position, len(batch.Requests))
	for i := range batch.Requests {
		r := &batch.Requests[i]
		positions[i] = tranchev1.Position{
			Policy: Text(r.Policy), Key: []byte(r.Key), WindowStartMs: r.Window.StartMs, WindowEndMs: r.Window.EndMs,
			Holder: uint64(r.Holder), Have: r.Have, Epoch: uint64(r.Epoch),
			Least: r.Least, Need: r.Need, Want: r.Want, Advance: r.Advance, Returned: r.Returned, Weight: r.Weight,
			OnlyIfCurrent: r.OnlyIfCurrent, Close: r.Close, Spent: r.Spent, Adopts: r.Adopts,
		}
		message.Positions[i] = &positions[i]
	}
	return message
}

// DecodeBatch reverses [EncodeBatch].
func DecodeBatch(message *tranchev1.LeaseRequest) coordinator.Batch {
	batch := coordinator.Batch{
		Region:     message.Region,
		Seen:       convertIDs[coordinator.Epoch](message.SeenEpochs),
		EstimateMs: message.EstimateMs,
		Requests:   make([]coordinator.Request, len(message.Positions)),
		Seats:      DecodeSeats(message.Seats),
		Stocks:     decodeStocks(message.Stocks),
	}
	for i, p := range message.Positions {
		batch.Requests[i] = coordinator.Request{
			Policy: p.Policy, Key: string(p.Key), Window: coordinator.Window{StartMs: p.WindowStartMs, EndMs: p.WindowEndMs},
			Holder: coordinator.HolderID(p.Holder), Have: p.Have, Epoch: coordinator.Epoch(p.Epoch),
			Least: p.Least, Need: p.Need, Want: p.Want, Advance: p.Advance, Returned: p.Returned, Weight: p.Weight,
			OnlyIfCurrent: p.OnlyIfCurrent, Close: p.Close, Spent: p.Spent, Adopts: p.Adopts,
		}
	}
	return batch
}

// EncodeResult makes the answer to a lease.
func EncodeResult(result *coordinator.Result) *tranchev1.LeaseResponse {
	message := &tranchev1.LeaseResponse{
		NowMs:  result.NowMs,
		Epochs: convertIDs[uint64](result.Epochs),
		Grants: make([]*tranchev1.Grant, len(result.Replies)),
		Seats:  EncodeSeatReplies(result.Seats),
		Stocks: encodeStockReplies(result.Stocks),
	}
	grants := make([]tranchev1.Grant, len(result.Replies))
	for i := range result.Replies {
		r := &result.Replies[i]
		grants[i] = tranchev1.Grant{
			Outcome: tranchev1.Outcome(r.Outcome), Granted: r.Granted, Free: r.Free, Limit: r.Limit,
			AdvanceShare: r.AdvanceShare, Guarantee: r.Guarantee, NowMs: r.NowMs, Epoch: uint64(r.Epoch),
			Recalled: r.Recalled, Awaited: r.Awaited,
		}
		message.Grants[i] = &grants[i]
	}
	return message
}

// DecodeResult reverses [EncodeResult]. An outcome from a later release reads
// as Unavailable, which grants nothing.
func DecodeResult(message *tranchev1.LeaseResponse) coordinator.Result {
	result := coordinator.Result{
		NowMs:   message.NowMs,
		Epochs:  convertIDs[coordinator.Epoch](message.Epochs),
		Replies: make([]coordinator.Reply, len(message.Grants)),
		Seats:   DecodeSeatReplies(message.Seats),
		Stocks:  decodeStockReplies(message.Stocks),
	}
	for i, g := range message.Grants {
		if uint32(g.Outcome) > uint32(coordinator.WrongPolicy) {
			continue
		}
		result.Replies[i] = coordinator.Reply{
			Outcome: coordinator.Outcome(g.Outcome), Granted: g.Granted, Free: g.Free, Limit: g.Limit,
			AdvanceShare: g.AdvanceShare, Guarantee: g.Guarantee, NowMs: g.NowMs, Epoch: coordinator.Epoch(g.Epoch),
			Recalled: g.Recalled, Awaited: g.Awaited,
		}
	}
	return result
}

func convertIDs[To, From ~uint64](ids []From) []To {
	converted := make([]To, len(ids))
	for i, id := range ids {
		converted[i] = To(id)
	}
	return converted
}

// Text keeps one bad name from failing a whole message: protobuf strings must be UTF-8.
func Text(s string) string { return strings.ToValidUTF8(s, "?") }
