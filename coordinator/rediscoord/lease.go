package rediscoord

import (
	"context"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
)

// Lease implements [coordinator.GlobalCoordinator]. On a Cluster, requests for a
// partition that cannot be reached are answered [coordinator.Unavailable], and
// the call fails only if no partition of the store answers. Seats go to every partition,
// and all requests for a stock to one.
func (c *Coordinator) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if err := batch.Validate(); err != nil {
		return coordinator.Result{}, err
	}
	// Other back ends store the name as JSON, and reports should agree.
	batch.Region = strings.ToValidUTF8(batch.Region, "\uFFFD")
	shares := c.split(&batch)
	if len(shares) > 1 {
		return c.leaseAcross(ctx, &batch, shares)
	}
	result := emptyResult(&batch)
	a, err := c.leaseFrom(ctx, c.partitions[0], &batch, shares[0], result.Replies, result.Stocks)
	if err != nil {
		return coordinator.Result{}, err
	}
	if a.level < coordinator.SeatsLevel {
		result.Stocks = nil
	}
	result.NowMs, result.Epochs, result.Seats = a.nowMs, []coordinator.Epoch{a.epoch}, a.seats
	return result, nil
}

// share has the indexes of one partition's requests and stock requests.
type share struct{ requests, stocks []int }

func (s share) keyed() bool { return len(s.requests)+len(s.stocks) > 0 }

func (c *Coordinator) split(batch *coordinator.Batch) []share {
	shares := make([]share, len(c.partitions))
	for to, requests := range c.store.Split(len(batch.Requests), func(i int) (policy, key string) {
		return batch.Requests[i].Policy, batch.Requests[i].Key
	}) {
		shares[to].requests = requests
	}
	for i := range batch.Stocks {
		to := &shares[c.partitionOfStock(batch.Stocks[i].Stock)]
		to.stocks = append(to.stocks, i)
	}
	return shares
}

// emptyResult answers every request Unavailable.
func emptyResult(batch *coordinator.Batch) coordinator.Result {
	result := coordinator.Result{Replies: make([]coordinator.Reply, len(batch.Requests))}
	if len(batch.Stocks) > 0 {
		result.Stocks = make([]coordinator.StockReply, len(batch.Stocks))
	}
	return result
}

// leaseFrom sends a share with all the batch's seats, and fills in the share's replies.
func (c *Coordinator) leaseFrom(
	ctx context.Context, p *partition, batch *coordinator.Batch, own share, replies []coordinator.Reply, stocks []coordinator.StockReply,
) (answer, error) {
	a, err := p.send(ctx, c.leaseCall(p, batch, own))
	if err != nil {
		return a, err
	}
	for _, i := range own.requests {
		replies[i] = a.Reply()
		replies[i].Limit, replies[i].NowMs, replies[i].Epoch = batch.Requests[i].Terms.Limit, a.nowMs, a.epoch
	}
	for range batch.Seats {
		a.seats = append(a.seats, a.SeatReply(a.epoch))
	}
	if a.level >= coordinator.SeatsLevel {
		for _, i := range own.stocks {
			stocks[i] = a.StockReply(&batch.Stocks[i], a.nowMs)
		}
	}
	return a, a.Err()
}

// leaseCall names each book once, in a heading. Requests and seats refer to it by number.
func (c *Coordinator) leaseCall(p *partition, batch *coordinator.Batch, own share) redisstore.Call {
	const bookBytes, seatsPartBytes = 2*8 + 2, 3*8 + 1
	var books []ledger.BookID
	size := len(batch.Region) + 8*len(batch.Seen) + len(batch.Seats)*(2+redisledger.SeatBytes)
	numbers := make([]uint16, 0, len(own.requests)+len(batch.Seats))
	number := func(book ledger.BookID) {
		index := slices.Index(books, book)
		if index < 0 {
			index, books = len(books), append(books, book)
			size += bookBytes + len(book.Policy)
		}
		numbers = append(numbers, uint16(index+1))
	}
	for _, i := range own.requests {
		number(ledger.BookOf(&batch.Requests[i]))
		size += 2 + seatsPartBytes + redisledger.RequestBytes + len(batch.Requests[i].Key)
	}
	for i := range batch.Seats {
		number(ledger.BookID{Policy: batch.Seats[i].Policy, Window: batch.Seats[i].Window})
	}

	message, stockKeys := p.beginLease(batch, own.stocks, size)
	message = append(message, 0, 0, 0, 0)
	headingAt := len(message)
	message = redisledger.AppendText(redisledger.AppendInts(message, batch.EstimateMs), batch.Region)
	keys := make([]string, 0, 2*len(books)+len(stockKeys))
	for _, book := range books {
		keys = append(keys, redisledger.BookKey(p.Partition, book.Policy, book.Window), redisledger.SeatsKey(p.Partition, book.Policy, book.Window))
		message = redisledger.AppendText(redisledger.AppendInts(message, book.Window.StartMs, book.Window.EndMs), book.Policy)
	}
	binary.LittleEndian.PutUint32(message[headingAt-4:], uint32(len(message)-headingAt))
	message = binary.LittleEndian.AppendUint16(message, uint16(len(own.requests)))
	for n, i := range own.requests {
		r := batch.Requests[i]
		r.Terms.MaxKeys = c.store.KeyCap(r.Terms.MaxKeys)
		message = redisledger.AppendInts(binary.LittleEndian.AppendUint16(message, numbers[n]), int64(ledger.HashOf(r.Key)), r.Spent, r.Terms.SetAside)
		message = redisledger.AppendRequest(redisledger.AppendFlags(message, r.Adopts), &r)
	}
	for i := range batch.Seats {
		message = redisledger.AppendSeat(binary.LittleEndian.AppendUint16(message, numbers[len(own.requests)+i]), &batch.Seats[i], p.Number)
	}
	return redisstore.Call{Keys: append(keys, stockKeys...), Message: message}
}
