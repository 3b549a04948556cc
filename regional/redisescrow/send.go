package redisescrow

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
)

// The kinds of call in calls.lua.
const (
	callLease = iota + 1
	callRefill
	callRelease
	callOverdraw
	callRefundOverdraft
	callDraw
	callDrawStocks
	callSwap
)

// hashKinds names the hashes that each kind of call works on.
var hashKinds = [...]string{
	callLease: "balances", callRefill: "balances", callRelease: "balances",
	callOverdraw: "overdrafts", callRefundOverdraft: "overdrafts", callDraw: "draws",
}

// A call has entries of one kind, which may lie in several partitions.
type call struct {
	kind  byte
	nowMs int64
	// entries give each one's policy, key and window, and any totals to be checked.
	entries []coordinator.Request
	// write appends an entry's own part of the message, and read takes its part of
	// the reply. Both run concurrently for different entries.
	write func(message []byte, entry int) []byte
	read  func(reply *redisledger.Reader, entry int, epoch coordinator.Epoch)
}

func (c *call) validate() error {
	if err := (&coordinator.Batch{Requests: c.entries}).Validate(); err != nil {
		return err
	}
	if c.nowMs < -coordinator.MaxTotal || c.nowMs > coordinator.MaxTotal {
		return fmt.Errorf("%w: the time %d is not in Unix milliseconds", coordinator.ErrInvalid, c.nowMs)
	}
	return nil
}

func (e *Escrow) apply(ctx context.Context, c *call) error {
	if err := c.validate(); err != nil {
		return err
	}
	shares := e.store.Split(len(c.entries), func(i int) (policy, key string) { return c.entries[i].Policy, c.entries[i].Key })
	return cmp.Or(e.store.Each(func(partition int) error {
		if len(shares[partition]) == 0 {
			return nil
		}
		_, err := e.send(ctx, partition, c, shares[partition])
		return err
	})...)
}

// send applies the entries whose indexes are in share, and returns the partition's epoch.
func (e *Escrow) send(ctx context.Context, partition int, c *call, share []int) (coordinator.Epoch, error) {
	p := e.store.Partitions()[partition]
	message := e.begin(partition, c, len(share))
	var keys []string
	for _, i := range share {
		entry := &c.entries[i]
		key := redisledger.WindowKey(p, hashKinds[c.kind], entry.Policy, entry.Window)
		index := slices.Index(keys, key)
		if index < 0 {
			index, keys = len(keys), append(keys, key)
		}
		message = binary.LittleEndian.AppendUint16(message, uint16(index+1))
		message = c.write(redisledger.AppendInts(message, entry.Window.StartMs, entry.Window.EndMs), i)
	}

	reply, epoch, err := e.exchange(ctx, partition, redisstore.Call{Keys: keys, Message: message})
	if err != nil {
		return 0, err
	}
	for _, i := range share {
		c.read(&reply, i, epoch)
	}
	return epoch, reply.Err()
}

// begin starts a message that will have so many entries.
func (e *Escrow) begin(partition int, c *call, entries int) []byte {
	const usualEntryBytes = 160
	seed := coordinator.NewEpoch(e.store.Partitions()[partition].Number, rand.Uint64())
	message := append(redisstore.NewMessage((1+entries)*usualEntryBytes), c.kind)
	return redisledger.AppendInts(message, c.nowMs, int64(seed), e.epochs[partition].Load())
}

// exchange returns the partition's epoch, and the rest of its reply.
func (e *Escrow) exchange(ctx context.Context, partition int, call redisstore.Call) (redisledger.Reader, coordinator.Epoch, error) {
	text, err := e.store.Partitions()[partition].Call(ctx, call)
	if err != nil {
		return redisledger.Reader{}, 0, err
	}
	reply := redisledger.NewReader(text)
	epoch := reply.Int()
	e.epochs[partition].Store(epoch)
	return reply, coordinator.Epoch(epoch), nil
}
