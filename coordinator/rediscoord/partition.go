package rediscoord

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync/atomic"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/level"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
)

// The kinds of call and the verdicts of calls.lua.
const (
	callLease = iota + 1
	callOrder
	callStatus
	callUpgrade
	// callProbe is callStatus, except that it gives an empty partition no level.
	callProbe
	// callStocks is callLease for a batch with stock requests.
	callStocks

	verdictUnconfirmed = 1
	verdictClockJump   = 2
)

// partition sends calls to one hash tag's copy of the script.
type partition struct {
	*redisstore.Partition
	whole  *Coordinator
	random func() uint64
	levels level.Memory
	// latest is the last epoch that a confirmed reply carried. Every call shows
	// it, so a flush fences even if the callers are all new.
	latest atomic.Uint64
}

// answer is a reply whose common start has been read.
type answer struct {
	redisledger.Reader
	nowMs int64
	epoch coordinator.Epoch
	level coordinator.Level
	seats []coordinator.SeatReply
}

// begin starts a message that will grow by about size bytes.
func (p *partition) begin(kind byte, seen []coordinator.Epoch, size int) []byte {
	message := append(redisstore.NewMessage(48+size), kind)
	message = redisledger.AppendInts(message, int64(coordinator.NewEpoch(p.Number, p.random())))
	message = append(message, byte(p.levelIfEmpty()), byte(p.levels.Least(false)))
	lengthAt := len(message)
	message = append(message, 0, 0)
	for _, epoch := range seen {
		// Partition 0 means an unpartitioned store, whose keys overlap those of every partition.
		if epoch != 0 && (epoch.Partition() == p.Number || epoch.Partition() == 0 || p.Number == 0) {
			message = redisledger.AppendInts(message, int64(epoch))
		}
	}
	if latest := p.latest.Load(); latest != 0 {
		message = redisledger.AppendInts(message, int64(latest))
	}
	binary.LittleEndian.PutUint16(message[lengthAt:], uint16(len(message)-lengthAt-2))
	return message
}

func (p *partition) send(ctx context.Context, call redisstore.Call) (answer, error) {
	reply, err := p.Call(ctx, call)
	if err != nil {
		return answer{}, err
	}
	a := answer{Reader: redisledger.NewReader(reply)}
	verdict := a.Byte()
	a.level, a.nowMs, a.epoch = coordinator.Level(a.Byte()), a.Int(), coordinator.Epoch(a.Int())
	if verdict == verdictClockJump {
		return answer{}, fmt.Errorf("%w by %d s", coordinator.ErrClockJump, a.nowMs/1000)
	}
	p.latest.Store(uint64(a.epoch))
	p.levels.Saw(a.level)
	if verdict == verdictUnconfirmed {
		// The fence keeps extending until a call sends the new epoch back (see observe in
		// meta.lua), so send it now. If this fails, the next call does it.
		_, _ = p.Call(ctx, redisstore.Call{Message: p.begin(callProbe, nil, 0)})
	}
	return a, a.Err()
}
