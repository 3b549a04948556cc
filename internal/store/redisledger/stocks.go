package redisledger

import (
	"embed"
	"encoding/binary"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/redisstore"
)

//go:embed stock/*.lua
var stockFiles embed.FS

// StocksLua returns the twin of package stockledger, which follows [Lua] and defines
// serveStocks and sweepStocks.
func StocksLua() string {
	return "local function loadStocks()\n" + stockLua("owed", "record", "roster", "pool", "grant", "message", "store", "lease") +
		"return {serve = serve, sweep = sweep, schedule = schedule}\nend\n" + stockLua("entry")
}

func stockLua(names ...string) string {
	var source strings.Builder
	for _, name := range names {
		text, err := stockFiles.ReadFile("stock/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		source.Write(text)
	}
	return source.String()
}

// StockKey returns the Redis key of the hash that holds a stock's roster and keys.
func StockKey(p *redisstore.Partition, id coordinator.StockID) string {
	return p.Key("stock:" + stockName(id))
}

func stockName(id coordinator.StockID) string {
	return id.Algorithm.String() + ":" + strconv.FormatInt(id.WindowMs, 10) + ":" + id.Policy
}

// AppendStocks appends what serveStocks reads, for the requests whose indexes are in share.
// It also returns the keys that the call must declare.
func AppendStocks(message []byte, p *redisstore.Partition, requests []coordinator.StockRequest, share []int) (_ []byte, keys []string) {
	var ids []coordinator.StockID
	for _, i := range share {
		r := &requests[i]
		index := slices.Index(ids, r.Stock)
		if index < 0 {
			index, ids = len(ids), append(ids, r.Stock)
			keys = append(keys, StockKey(p, r.Stock), p.Key("idle:"+stockName(r.Stock)))
		}
		message = appendStock(binary.LittleEndian.AppendUint16(message, uint16(2*index+1)), r)
	}
	return message, append(keys, p.Key("stocks"))
}

func appendStock(message []byte, r *coordinator.StockRequest) []byte {
	message = AppendInts(AppendText(AppendText(message, r.Stock.Policy), r.Key),
		int64(ledger.HashOf(r.Key)), int64(r.Holder), int64(r.Seat.ID), r.Stock.WindowMs, r.RefillUs,
		r.Step, r.Hold, r.Spare, r.Want, r.Demand, r.RefundByMs, r.Seat.Share, r.Seat.Read, r.Seat.Settled,
		r.Terms.Limit, r.Terms.HorizonMs, r.Terms.PastHorizonMs, r.Terms.MaxKeys, r.Terms.SetAside)
	message = append(AppendFlags(message, r.Terms.ResumeOnLoss, r.Seat.Seated, r.Seat.Close),
		byte(r.Stock.Algorithm), byte(len(r.Calls)), byte(len(r.Debts)), byte(len(r.Refunds)))
	for _, run := range r.Calls {
		message = AppendInts(message, run.Cost, run.Count)
	}
	for _, debts := range [...][]coordinator.Debt{r.Debts, r.Refunds} {
		for _, d := range debts {
			message = AppendInts(message, d.Amount, int64(math.Float64bits(d.Progress)), d.BackAtMs)
		}
	}
	return message
}

// StockReply reads what serveStocks answered to a request at a time.
func (r *Reader) StockReply(request *coordinator.StockRequest, nowMs int64) coordinator.StockReply {
	reply := coordinator.StockReply{
		NowMs: nowMs, Limit: request.Terms.Limit, RefillUs: request.RefillUs,
		Outcome: coordinator.Outcome(r.Byte()), LeaseMs: r.Int(), PauseMs: r.Int(), Kept: r.Int(), Granted: r.Int(), Most: r.Int(),
		Charged: r.Int(), Pool: r.Int(), Elsewhere: r.Int(), Awaited: r.Int(), Rivals: r.Int(),
		Seat: coordinator.StockSeatReply{Share: r.Int(), Seats: r.Int(), Length: r.Int()},
	}
	for list := NewReader(r.Text()); list.More(); {
		reply.Debts = append(reply.Debts, coordinator.Debt{Amount: list.Int(), Progress: math.Float64frombits(uint64(list.Int())), BackAtMs: list.Int()})
	}
	for list := NewReader(r.Text()); list.More(); {
		reply.Seat.Recalls = append(reply.Seat.Recalls, coordinator.StockRecall{Key: coordinator.KeyHash(list.Int()), PauseMs: list.Int()})
	}
	return reply
}
