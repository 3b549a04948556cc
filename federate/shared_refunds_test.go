package federate_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/booking"
)

// everyKind has sharedTokens as each kind of budget.
func everyKind() map[string]federate.Config {
	kinds := map[string]federate.Config{}
	for name, change := range map[string]func(*federate.Config){
		"plain":          func(*federate.Config) {},
		"strict":         func(c *federate.Config) { c.Mode = federate.Strict },
		"cached-deny":    func(c *federate.Config) { c.Mode = federate.CachedDeny },
		"ride-through":   func(c *federate.Config) { c.RideThrough = 5 * time.Second },
		"fair":           func(c *federate.Config) { c.Fair = &federate.Fair{} },
		"fair by window": func(c *federate.Config) { c.Fair = &federate.Fair{Reserve: federate.ReserveWindow} },
		"capped":         func(c *federate.Config) { c.Limit, c.Fair = 100_000, &federate.Fair{Caps: map[string]int64{"k": 1000}} },
		"bucket":         func(c *federate.Config) { c.Algorithm = federate.Bucket },
		"sliding":        func(c *federate.Config) { c.Algorithm = federate.Sliding },
	} {
		config := sharedTokens
		config.Allowance = federate.AllowanceOff
		change(&config)
		kinds[name] = config
	}
	return kinds
}

// expectOut checks the coordinator's books, which is what other regions see.
func (r *region) expectOut(config federate.Config, want int64) {
	r.Helper()
	var out int64
	switch {
	case config.Algorithm == federate.Bucket:
		out, _ = r.owed("tokens", "k", coordinator.TokenBucket, config.Limit, config.Window)
	case config.Algorithm == federate.Sliding:
		out, _ = r.owed("tokens", "k", coordinator.SlidingWindow, config.Limit, config.Window)
	case config.Fair != nil:
		out, _ = r.charged("tokens", "")
	default:
		out, _ = r.charged("tokens", "k")
	}
	if out != want {
		r.Errorf("the coordinator has %d out, want %d", out, want)
	}
}

func TestAnotherAgentsSettlementRefundsEveryKindOfBudget(t *testing.T) {
	for name, config := range everyKind() {
		for _, issuer := range []string{"lives", "dies", "is cut off", "dies, and the settler stops"} {
			t.Run(name+"/the issuer "+issuer, func(t *testing.T) {
				inRegion(t, func(r *region) {
					held := r.reserveAt(0, 600)
					time.Sleep(8 * time.Second)
					r.agents[0].dead.Store(issuer != "lives")
					if granted, _, err := r.agents[1].DebitReservation(r.Context(), held.ID, 40); granted != 40 || err != nil {
						r.Fatalf("the debit got %d, %v", granted, err)
					}
					r.settleAt(2, held, 100, federate.Settlement{Refunded: 500})
					if issuer == "dies, and the settler stops" {
						_ = r.agents[2].Close()
					}
					time.Sleep(8 * time.Second)
					r.expectOut(config, 100)
					if issuer == "is cut off" {
						r.agents[0].dead.Store(false)
					}
					r.settleAt(1, held, 0, federate.Settlement{Refunded: 500})
					time.Sleep(8 * time.Second)
					r.expectOut(config, 100)
					if used := r.used("tokens", "k"); used != 100 && config.Algorithm == federate.Fixed {
						r.Errorf("usage is %d", used)
					}
					r.expectLeft(900, map[bool]int{false: 0, true: 1}[r.agents[0].dead.Load()])
				}, config)
			})
		}
	}
}

func TestASettlerThatStopsInAShortOutageStillMakesItsRefund(t *testing.T) {
	for name, config := range everyKind() {
		for _, store := range []string{"escrow", "coordinator"} {
			t.Run(name+"/"+store, func(t *testing.T) {
				inRegion(t, func(r *region) {
					held := r.reserveAt(0, 600)
					time.Sleep(8 * time.Second)
					r.agents[0].dead.Store(true)
					r.settleAt(2, held, 100, federate.Settlement{Refunded: 500})
					out := map[string]*atomic.Bool{"escrow": &r.down, "coordinator": &r.agents[2].cutOff}[store]
					out.Store(true)
					time.Sleep(1500 * time.Millisecond)
					time.AfterFunc(200*time.Millisecond, func() { out.Store(false) })
					_ = r.agents[2].Close()
					time.Sleep(time.Second)
					r.expectOut(config, 100)
				}, config)
			})
		}
	}
}

func TestRacingSettlersMakeADeadAgentsRefundOnce(t *testing.T) {
	config := everyKind()["strict"]
	inRegion(t, func(r *region) {
		kept, held := r.reserveAt(1, 300), r.reserveAt(0, 600)
		r.agents[0].dead.Store(true)
		r.cut.Store(true)
		for i := range 10 {
			r.settleAt(1+i%2, held, 100, federate.Settlement{Refunded: 500})
		}
		time.Sleep(time.Minute)
		r.cut.Store(false)
		time.Sleep(8 * time.Second)
		r.expectOut(config, kept.Cost+100)
	}, config)
}

func TestABusyKeysRefundOutlivesItsAgent(t *testing.T) {
	for _, name := range []string{"sliding", "bucket"} {
		config := everyKind()[name]
		config.RideThrough = 5 * time.Second
		inRegion(t, func(r *region) {
			for range 100 {
				valueOf(r.agents[0].Limiter("tokens").Check(r.Context(), "k", 1))
				time.Sleep(20 * time.Millisecond)
			}
			held := r.reserveAt(0, 20)
			r.agents[0].dead.Store(true)
			if !r.booking(held.ID).Credits[0].IssuerFirst {
				r.Fatalf("%s: the agent's own part did not pay", name)
			}
			algorithm := map[string]coordinator.Algorithm{"sliding": coordinator.SlidingWindow, "bucket": coordinator.TokenBucket}[name]
			before, _ := r.owed("tokens", "k", algorithm, config.Limit, config.Window)
			r.settleAt(1, held, 5, federate.Settlement{Refunded: 15})
			time.Sleep(10 * time.Second)
			r.expectOut(config, before-15)
		}, config)
	}
}

func TestARefundOfAnAllowanceOutlivesItsAgent(t *testing.T) {
	for _, algorithm := range []federate.Algorithm{federate.Fixed, federate.Sliding} {
		config := sharedTokens
		config.Limit, config.Algorithm = 100_000, algorithm
		inRegion(t, func(r *region) {
			issuer := r.agents[0].Limiter("tokens")
			valueOf(issuer.Check(r.Context(), "other", 1))
			time.Sleep(time.Second)
			r.agents[0].cutOff.Store(true)
			valueOf(issuer.Check(r.Context(), "other", 50_000))
			held := r.reserveAt(0, 20)
			if kind, _ := booking.ParseID(held.ID); kind == "" || held.Decision.Reason != federate.ReasonOK {
				r.Fatalf("%v: in an outage Reserve gave %+v", algorithm, held)
			}
			if algorithm == federate.Fixed && valueOf(issuer.Refund("k", 20)) != 0 {
				r.Error("Refund gave back what another agent may refund")
			}
			r.agents[0].cutOff.Store(false)
			time.Sleep(2 * time.Minute)
			r.expectOut(config, 20)
			r.agents[0].dead.Store(true)
			r.settleAt(1, held, 5, federate.Settlement{Refunded: 15})
			time.Sleep(5 * time.Second)
			r.expectOut(config, 5)
		}, config)
	}
}

func TestCreditThatCameDirectlyLeavesABalanceAbleToReleaseItsRefunds(t *testing.T) {
	config := everyKind()["plain"]
	inRegion(t, func(r *region) {
		throughEscrow := r.reserveAt(0, 400)
		time.Sleep(5 * time.Second)
		r.down.Store(true)
		direct := r.reserveAt(0, 300)
		r.down.Store(false)
		time.Sleep(5 * time.Second)
		valueOf(r.agents[0].Limiter("tokens").Check(r.Context(), "k", 1))
		r.settleAt(0, direct, 0, federate.Settlement{Refunded: 300})
		r.settleAt(1, throughEscrow, 0, federate.Settlement{Refunded: 400})
		time.Sleep(8 * time.Second)
		r.expectOut(config, 1)
	}, config)
}
