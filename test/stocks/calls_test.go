package stocks

import (
	"context"
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/ideal"
)

// callMix is the kinds of call that one key gets.
type callMix struct {
	// large is the chance that a call costs more than 1, and most the most that it then costs.
	large float64
	most  int64
	// odd is the chance that a call is one of kinds, and not a plain check.
	odd   float64
	kinds []func(a *agent, key string, cost int64)
}

// someKinds picks a few kinds of call. With all of them at once, each would hide the others'
// faults: a large debit ends the key's allowances, and a refund raises a bucket's bound for seconds.
func (w *world) someKinds(chance float64) (kinds []func(*agent, string, int64)) {
	for len(kinds) == 0 {
		for _, kind := range []func(*agent, string, int64){
			w.debit, w.checkImpatiently, w.checkWithARefusal, w.debitAndGiveUp, w.debitTwoBudgets, w.reserve, w.refund, w.checkAndRefund,
		} {
			if w.float() < chance {
				kinds = append(kinds, kind)
			}
		}
	}
	return kinds
}

func (w *world) callAtRandom(a *agent, key string, mix callMix) {
	cost := int64(1)
	if w.float() < mix.large {
		cost += int64(w.float() * w.float() * float64(mix.most))
	}
	switch {
	case w.config.Algorithm == federate.Concurrency:
		w.work(a, key, cost, w.upTo(2*w.config.TTL), w.float() < 0.05)
	case w.float() < mix.odd:
		mix.kinds[int(w.float()*float64(len(mix.kinds)))](a, key, cost)
	default:
		w.check(a, key, cost)
	}
}

func (w *world) debit(a *agent, key string, cost int64) {
	began := time.Now()
	granted, _, _ := a.Debit(w.t.Context(), key, cost)
	w.record(a, key, ideal.Call{Began: began, Ended: time.Now(), Cost: granted})
}

// reserve settles for less, at any agent of the region.
func (w *world) reserve(a *agent, key string, cost int64) {
	began := time.Now()
	reservation, err := a.Reserve(w.t.Context(), federate.Estimate{Key: key, Cost: cost})
	if err != nil || reservation.ID == "" {
		return
	}
	call, settler := ideal.Call{Began: began, Ended: time.Now(), Cost: cost}, a
	time.Sleep(w.upTo(2 * time.Second))
	if other := w.anyAgent(); a.escrow != nil && other.escrow == a.escrow {
		settler = other
	}
	began = time.Now()
	settlement, _ := settler.Settle(w.t.Context(), reservation.ID, int64(w.float()*float64(cost)))
	call.Refunds = []ideal.Refund{{Began: began, Ended: time.Now(), Amount: settlement.Refunded}}
	w.record(a, key, call)
}

func (w *world) refund(a *agent, key string, amount int64) {
	refunded, _ := a.Refund(key, amount)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.byKey = append(w.byKey, keyRefund{a, key, time.Now(), refunded})
}

func (w *world) checkAndRefund(a *agent, key string, cost int64) {
	if w.check(a, key, cost).Allowed {
		time.Sleep(w.upTo(2 * time.Second))
		w.refund(a, key, cost)
	}
}

func (w *world) checkImpatiently(a *agent, key string, cost int64) {
	ctx, cancel := context.WithTimeout(w.t.Context(), w.upTo(2*roundTrip))
	defer cancel()
	began := time.Now()
	if decision, _ := a.Check(ctx, key, cost); decision.Allowed {
		w.record(a, key, ideal.Call{Began: began, Ended: time.Now(), Cost: cost})
	}
}

func (w *world) checkWithARefusal(a *agent, key string, cost int64) {
	checks := []federate.Check{{Limiter: a.Limiter, Key: key, Cost: cost}, {Limiter: a.refuser, Key: key, Cost: 1}}
	if allowed, _, _ := federate.CheckAll(w.t.Context(), checks); allowed {
		w.t.Error("a limit of 0 admitted a call")
	}
}

// debitAndGiveUp has a debit undone, because its caller stops waiting for another limit.
// The debit is large, so that the pool often pays only some of it.
func (w *world) debitAndGiveUp(a *agent, key string, cost int64) {
	ctx, cancel := context.WithTimeout(w.t.Context(), farTrip-w.upTo(farTrip/2))
	defer cancel()
	if !w.smallCosts {
		cost = w.rule().Stock()
	}
	began, far := time.Now(), w.farBudget(a)
	paid, err := federate.DebitBatch(ctx, []federate.Check{{Limiter: a.Limiter, Key: key, Cost: cost}, {Limiter: far.Limiter, Key: far.Key, Cost: 1}})
	if err == nil {
		w.record(a, key, ideal.Call{Began: began, Ended: time.Now(), Cost: paid[0].Paid})
	}
}

// debitTwoBudgets has most of a debit undone, because the reservation's other budget is tighter.
func (w *world) debitTwoBudgets(a *agent, key string, cost int64) {
	ctx, began := w.t.Context(), time.Now()
	reservation, err := a.Reserve(ctx, federate.Estimate{Key: key, Cost: 1, Also: []federate.Budget{w.farBudget(a)}})
	if err != nil || reservation.ID == "" {
		return
	}
	w.record(a, key, ideal.Call{Began: began, Ended: time.Now(), Cost: 1})
	began = time.Now()
	granted, _, _ := a.Group().DebitReservation(ctx, reservation.ID, 1+cost)
	w.record(a, key, ideal.Call{Began: began, Ended: time.Now(), Cost: granted - 1})
	_, _ = a.Settle(ctx, reservation.ID, max(granted, 1))
}

const farTrip = 700 * time.Millisecond

// farStore answers so slowly that other calls come between a charge and its undoing.
type farStore struct{ store *memcoord.Coordinator }

func (s farStore) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	select {
	case <-ctx.Done():
		return coordinator.Result{}, ctx.Err()
	case <-time.After(farTrip):
		return s.store.Lease(ctx, batch)
	}
}

// farBudget returns an unused budget of 2 in a farStore.
func (w *world) farBudget(a *agent) federate.Budget {
	w.mu.Lock()
	defer w.mu.Unlock()
	if a.far == nil {
		far, err := federate.New(farStore{memcoord.New()}, federate.Config{Name: "far", Limit: 2, Window: 24 * time.Hour, Mode: federate.Strict})
		if err != nil {
			w.t.Error(err)
			return federate.Budget{}
		}
		a.far = far
		w.t.Cleanup(func() { _ = far.Close() })
	}
	return federate.Budget{Limiter: a.far, Key: fmt.Sprint(w.random.Uint64())}
}
