package redisescrow

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/regional"
)

// Swap implements [regional.ReservationKeeper]. On a Cluster, each partition takes its
// part of [regional.MaxRecordsPerEnd].
func (e *Escrow) Swap(ctx context.Context, nowMs int64, swaps []regional.Swap) ([]regional.Record, error) {
	c := &call{kind: callSwap, nowMs: nowMs}
	if err := c.validate(); err != nil {
		return nil, err
	}
	shares := make([][]int, len(e.epochs))
	for i := range swaps {
		s := &swaps[i]
		if err := s.Validate(nowMs); err != nil {
			return nil, err
		}
		partition := e.partitionOf(s)
		if s.Refund > 0 && partition != e.store.PartitionOf(s.Policy, s.Key) {
			return nil, fmt.Errorf("%w: a refund is for a balance outside its record's partition", coordinator.ErrInvalid)
		}
		shares[partition] = append(shares[partition], i)
	}
	records := make([]regional.Record, len(swaps))
	errs := e.store.Each(func(partition int) error {
		share := shares[partition]
		if len(share) == 0 {
			return nil
		}
		batch := redisstore.Call{Message: redisledger.AppendInts(e.begin(partition, c, len(share)), e.store.KeyCap(regional.MaxRecordsPerEnd))}
		for _, i := range share {
			appendSwap(&batch, e.store.Partitions()[partition], &swaps[i])
		}
		reply, epoch, err := e.exchange(ctx, partition, batch)
		if err != nil {
			return err
		}
		for _, i := range share {
			records[i] = regional.Record{Epoch: epoch, Revision: reply.Int(), Data: reply.Text()}
		}
		return reply.Err()
	})
	if err := cmp.Or(errs...); err != nil {
		return nil, err
	}
	return records, nil
}

// partitionOf gives an epoch of some other store to the first partition, which has no such record.
func (e *Escrow) partitionOf(s *regional.Swap) int {
	if s.Epoch == 0 {
		return e.store.PartitionOf(s.Policy, s.Key)
	}
	return max(slices.IndexFunc(e.store.Partitions(), func(p *redisstore.Partition) bool { return p.Number == s.Epoch.Partition() }), 0)
}

func appendSwap(batch *redisstore.Call, p *redisstore.Partition, s *regional.Swap) {
	appendKey := func(key string) []byte {
		index := slices.Index(batch.Keys, key)
		if index < 0 {
			index, batch.Keys = len(batch.Keys), append(batch.Keys, key)
		}
		return binary.LittleEndian.AppendUint16(batch.Message, uint16(index+1))
	}
	message := appendKey(p.Key("reservations:" + strconv.FormatInt(s.EndMs, 10)))
	message = redisledger.AppendInts(message, int64(s.Epoch), s.EndMs, s.Revision, s.Refund)
	batch.Message = redisledger.AppendText(redisledger.AppendText(message, s.Name), s.Data)
	if s.Refund > 0 {
		message = appendKey(redisledger.WindowKey(p, hashKinds[callLease], s.Policy, s.Window))
		batch.Message = redisledger.AppendText(redisledger.AppendInts(message, s.Window.EndMs), s.Key)
	}
}
