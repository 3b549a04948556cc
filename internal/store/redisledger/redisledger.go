// Package redisledger is the Lua twin of packages ledger and stockledger, for scripts
// that run in a redisstore.Store, and the Go side of their messages. Records have the
// same bytes in both twins. A change to one twin needs the same change in the other, and
// the tests of rediscoord and redisescrow compare them.
package redisledger

import (
	_ "embed"
	"encoding/binary"
	"slices"
	"strconv"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/redisstore"
)

var (
	//go:embed record.lua
	recordLua string
	//go:embed grant.lua
	grantLua string
	//go:embed step.lua
	stepLua string
	//go:embed roster.lua
	rosterLua string
	//go:embed recall.lua
	recallLua string
	//go:embed sit.lua
	sitLua string
)

// Lua returns the source that defines readRequest, step and packReply.
func Lua() string { return recordLua + grantLua + stepLua }

// SeatsLua returns the source that follows [Lua] in a script that keeps rosters.
func SeatsLua() string { return rosterLua + recallLua + sitLua }

// SeatsKey returns the Redis key of the hash that holds a window's roster and recalls.
func SeatsKey(p *redisstore.Partition, policy string, window coordinator.Window) string {
	return WindowKey(p, "seats", policy, window)
}

// SeatFields lists the fields of that hash that answer a seat request in the epoch: the
// roster, and the pages that follow the cursor, as recall.lua reads them. For a holder
// that is up to date, those pages do not exist yet.
func SeatFields(s *coordinator.SeatRequest, epoch coordinator.Epoch) []string {
	const pageEntries, pagesPerReply = 128, 4
	var first int64
	if i := slices.IndexFunc(s.Cursors, func(c coordinator.Cursor) bool { return c.Epoch == epoch }); i >= 0 {
		first = s.Cursors[i].Read / pageEntries
	}
	fields := append(make([]string, 0, 1+pagesPerReply), ledger.RosterKey)
	for page := first; page < first+pagesPerReply; page++ {
		fields = append(fields, strconv.FormatInt(page, 10))
	}
	return fields
}

// BookKey returns the Redis key of the hash that holds a policy's window.
func BookKey(p *redisstore.Partition, policy string, window coordinator.Window) string {
	return WindowKey(p, "book", policy, window)
}

// WindowKey is [BookKey] for another kind of hash.
func WindowKey(p *redisstore.Partition, kind, policy string, window coordinator.Window) string {
	return p.Key(kind + ":" + strconv.FormatInt(window.StartMs, 10) + ":" + strconv.FormatInt(window.EndMs, 10) + ":" + policy)
}

// RequestBytes is the size of an appended request, less its key.
const RequestBytes = 2 + 13*8 + 3

// AppendRequest appends what readRequest reads: all but the policy, the window, and
// Spent and SetAside, which only a script with seats is sent.
func AppendRequest(message []byte, r *coordinator.Request) []byte {
	return AppendFlags(AppendInts(AppendText(message, r.Key),
		int64(r.Holder), int64(r.Epoch), r.Have, r.Least, r.Need, r.Want, r.Advance, r.Returned, r.Weight,
		r.Terms.Limit, r.Terms.HorizonMs, r.Terms.PastHorizonMs, r.Terms.MaxKeys,
	), r.OnlyIfCurrent, r.Close, r.Terms.ResumeOnLoss)
}

// SeatBytes is the size of an appended seat request that has one cursor.
const SeatBytes = 6*8 + 2 + 2 + 3*8

// AppendSeat appends what readSeat reads, with the cursors that may be the partition's.
func AppendSeat(message []byte, s *coordinator.SeatRequest, partition uint8) []byte {
	message = AppendInts(message, int64(s.Holder), int64(s.Seat), s.Share, s.Terms.SetAside, s.Terms.HorizonMs, s.Terms.PastHorizonMs)
	var cursors []byte
	for _, cursor := range s.Cursors {
		if cursor.Epoch.Partition() == partition {
			cursors = AppendInts(cursors, int64(cursor.Epoch), cursor.Read, cursor.Settled)
		}
	}
	return AppendText(AppendFlags(message, s.Close, s.Terms.ResumeOnLoss), string(cursors))
}

// AppendInts appends Lua's struct format <i8, or c8 for an id.
func AppendInts(message []byte, values ...int64) []byte {
	for _, value := range values {
		message = binary.LittleEndian.AppendUint64(message, uint64(value))
	}
	return message
}

// AppendText appends Lua's struct format <I2c0.
func AppendText(message []byte, text string) []byte {
	return append(binary.LittleEndian.AppendUint16(message, uint16(len(text))), text...)
}

// AppendFlags appends Lua's struct format B, as 0 or 1.
func AppendFlags(message []byte, flags ...bool) []byte {
	for _, flag := range flags {
		var b byte
		if flag {
			b = 1
		}
		message = append(message, b)
	}
	return message
}
