package part

import (
	"fmt"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// drawn is what this process has admitted from an allowance that the escrow counts, and
// must hand over if the key is recalled. In a bucket the whole region's debt drains as one, oldest
// first. So debt is the region's at this process's last draw, and the process owes at most ownAmount of it.
type drawn struct {
	debt
	ownAmount int64
	perNs     float64
	// low says that the last draw left little of the allowance.
	low bool
}

func (d *drawn) own() debt {
	if d.perNs > 0 && d.ownAmount < d.Amount {
		return debt{Owed: stock.Owed{Amount: d.ownAmount}}
	}
	return d.debt
}

func (d *drawn) undo(amount int64, at clock.Mono, memory time.Duration) int64 {
	if memory > 0 {
		return d.remove(amount, at, memory)
	}
	amount = min(amount, d.ownAmount)
	d.ownAmount -= amount
	return amount
}

func (h *Holder) ageDrawn(env *Env) {
	if d := h.drawn; d != nil {
		if d.advance(env.Now, d.perNs); d.own().Amount == 0 {
			h.drawn = nil
		}
	}
}

// prefetching reports whether a part should take over from a shared allowance that is running out.
func (h *Holder) prefetching(env *Env) bool {
	return h.drawn != nil && h.drawn.low && !env.Leaving && env.Now < h.demand.idleAt(env.pace())
}

// Draw asks the escrow to pay for one call, out of the region's allowance.
type Draw struct {
	Request coordinator.StockRequest
	sitter  coordinator.HolderID
}

// Draw returns the draw for a call whose outcome was [MustDraw].
func (s *Sitter) Draw(env *Env, cost int64) Draw {
	r := env.Policy.request(env.Key, s.seat)
	// Each seat has stocks of its own.
	r.Stock.Policy = fmt.Sprintf("%x/%x", uint64(ledger.HashOf(r.Stock.Policy)), uint64(s.seat))
	r.Terms.Limit, r.Calls = env.Allowance.Credits, []coordinator.Calls{{Cost: cost, Count: 1}}
	// The escrow counts by its own clock, which may be fast.
	r.RefillUs = clock.Stretch(env.refill()).Microseconds() + 1
	r.Stock.WindowMs = min(clock.Stretch(env.Policy.Window).Milliseconds()+1, stock.MaxRefill.Milliseconds())
	return Draw{Request: r, sitter: s.id}
}

// Honours reports whether the answer to a draw counts: the seat is still the one that it was
// made for, and the escrow that answered, in this epoch, has forgotten none of that seat's draws.
func (s *Sitter) Honours(d *Draw, epoch coordinator.Epoch) bool {
	return s.id == d.sitter && slices.Contains(s.epochs, epoch)
}

// Drawn takes the answer to a draw that the sitter honours. It admits the call if the escrow
// charged it and the key still has its allowance.
func (h *Holder) Drawn(env *Env, call *Call, reply *coordinator.StockReply) (admitted bool) {
	if a := env.Allowance; a.Credits == 0 || a.Lapsed || reply.Charged != call.Cost {
		return false
	}
	if h.drawn == nil {
		h.drawn = &drawn{debt: debt{at: env.Now}}
	}
	d, memory, owed := h.drawn, env.Policy.Memory(), stock.Owed{}
	for _, debt := range reply.Debts {
		owed.Add(debt)
	}
	if d.low = reply.Pool-owed.Amount <= reply.Pool/2; memory > 0 {
		d.add(call.Cost, env.Now, memory)
	} else {
		// Replies may pass each other, so the larger debt stands.
		if float64(owed.Amount)-owed.Progress > float64(d.Amount)-d.Progress {
			d.Owed = owed
		}
		d.ownAmount, d.perNs = min(d.ownAmount+call.Cost, coordinator.MaxLimit), env.perNs(reply.Pool, reply.RefillUs)
	}
	h.refundable.noteAdmission(env.Now)
	call.Verdict.Receipt = check.Receipt{Taken: call.Cost, At: env.Now, From: check.FromEscrow}
	h.wholeAt = max(h.wholeAt, d.fallsTo(0, d.perNs))
	h.conclude(env, call, check.Admitted)
	return true
}
