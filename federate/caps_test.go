package federate_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

func withCaps(separator string, caps map[string]int64) federate.Config {
	config := perHour("llm", 100_000)
	config.Fair = &federate.Fair{Separator: separator, Caps: caps}
	return config
}

func TestEveryWayToSpendStopsAtACap(t *testing.T) {
	one := func(l *federate.Limiter) []federate.Check {
		return []federate.Check{{Limiter: l, Key: "big/batch", Cost: 30}}
	}
	paid := func(payments []federate.Payment, err error) (int64, error) {
		if err != nil {
			return 0, err
		}
		return payments[0].Paid, nil
	}
	costIf := func(allowed bool, err error) (int64, error) {
		if allowed {
			return 30, err
		}
		return 0, err
	}
	for name, way := range map[string]struct {
		want  int64
		spend func(context.Context, *federate.Limiter) (int64, error)
	}{
		"Check": {990, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			decision, err := l.Check(ctx, "big/batch", 30)
			return costIf(decision.Allowed, err)
		}},
		"CheckAll": {990, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			allowed, _, err := federate.CheckAll(ctx, one(l))
			return costIf(allowed, err)
		}},
		"CheckBatch": {990, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			decisions, err := federate.CheckBatch(ctx, one(l))
			return costIf(err == nil && decisions[0].Allowed, err)
		}},
		"Acquire": {990, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			admission, err := federate.Acquire(ctx, one(l))
			return costIf(admission.Allowed, err)
		}},
		"Debit": {1000, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			granted, _, err := l.Debit(ctx, "big/batch", 30)
			return granted, err
		}},
		"DebitBatch": {1000, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			return paid(federate.DebitBatch(ctx, one(l)))
		}},
		"Collect": {1000, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			return paid(federate.Collect(ctx, one(l)))
		}},
		"Settle": {1000, func(ctx context.Context, l *federate.Limiter) (int64, error) {
			r, err := l.Reserve(ctx, federate.Estimate{Key: "big/batch", Cost: 1})
			if r.ID == "" {
				return 0, err
			}
			settlement, err := l.Settle(ctx, r.ID, 30)
			return 1 + settlement.Charged, err
		}},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 20*time.Millisecond, func(w world) {
				time.Sleep(time.Minute)
				l := w.limiter(withCaps("/", map[string]int64{"big": 5000, "big/batch": 1000}))
				var total int64
				for range 60 {
					spent, err := way.spend(w.Context(), l)
					if total += spent; err != nil {
						w.Fatal(err)
					}
				}
				if total != way.want || l.Stats().Admitted != total {
					w.Errorf("%d was spent and %d counted, want %d", total, l.Stats().Admitted, way.want)
				}
				w.expect(l, "big/batch", 30, federate.ReasonOverLimit)
				w.expectLedger("llm", "", total)
				w.expectLedger("caps:llm", "big", total)
				w.expectLedger("caps:llm", "big/batch", total)
			})
		})
	}
}

func TestACapCoversItsNodeAndAllBeneathIt(t *testing.T) {
	inWorld(t, 0, func(w world) {
		l := w.limiter(withCaps("/", map[string]int64{"trial:*": 100}))
		w.expect(l, "trial:a/x", 60, federate.ReasonOK)
		w.expect(l, "/trial:a//y", 40, federate.ReasonOK)
		if d := w.expect(l, "trial:a", 1, federate.ReasonOverLimit); d.Limit != 100 || d.Remaining != 0 || d.RetryAfter < 59*time.Minute {
			w.Errorf("at the cap the decision is %+v", d)
		}
		w.expect(l, "trial:b/x", 101, federate.ReasonCostTooLarge)
		w.expect(l, "trial:b/x", 100, federate.ReasonOK)
		w.expect(l, "paying/trial:c", 500, federate.ReasonOK)

		if refunded, err := l.Refund("trial:a/x", 80); refunded != 60 || err != nil {
			w.Errorf("refunded %d, %v; want the 60 that the tenant spent", refunded, err)
		}
		w.expectLedger("caps:llm", "trial:a", 40)
	})
}

func TestTenantsInTheOverflowEntryKeepTheirOwnCaps(t *testing.T) {
	inWorld(t, 0, func(w world) {
		config := withCaps("", map[string]int64{"trial:*": 100})
		config.Fair.MaxTenants = 1
		l := w.limiter(config)
		for _, tenant := range []string{"trial:a", "trial:b", "trial:c"} {
			w.expect(l, tenant, 100, federate.ReasonOK)
			w.expect(l, tenant, 1, federate.ReasonOverLimit)
		}
	})
}

func TestACallThatItsShareDeniesLeavesTheCapAlone(t *testing.T) {
	inWorld(t, 0, func(w world) {
		config := withCaps("", map[string]int64{"acme": 1000})
		config.Limit = 500
		l := w.limiter(config)
		w.expect(l, "acme", 400, federate.ReasonOK)
		w.expect(l, "acme", 400, federate.ReasonOverLimit)
		w.expectLedger("caps:llm", "acme", 400)
	})
}

func TestACapFollowsItsPolicyInAnOutage(t *testing.T) {
	for outage, want := range map[federate.Outage]federate.Reason{federate.FailClosed: federate.ReasonUnavailable, federate.FailOpen: federate.ReasonDegraded} {
		inWorld(t, 0, func(w world) {
			config := withCaps("", map[string]int64{"*": 100})
			config.OnOutage = outage
			l := w.limiter(config)
			w.expect(l, "full", 100, federate.ReasonOK)
			w.expect(l, "full", 1, federate.ReasonOverLimit)
			w.cut.Store(true)
			defer w.cut.Store(false)
			w.expect(l, "full", 1, federate.ReasonOverLimit)
			w.expect(l, "new", 1, want)
		})
	}
}

func TestCapsChangeWithThePolicy(t *testing.T) {
	inWorld(t, 0, func(w world) {
		var log strings.Builder
		config := withCaps("", nil)
		config.Logger = slog.New(slog.NewTextHandler(&log, nil))
		l := w.limiter(config)
		set := func(caps map[string]int64) {
			if _, err := l.Group().Set(withCaps("", caps)); err != nil {
				w.Fatal(err)
			}
		}
		for range 500 {
			w.expect(l, "acme", 1, federate.ReasonOK)
		}
		set(map[string]int64{"acme": 100})
		w.expect(l, "acme", 500, federate.ReasonOK)
		set(map[string]int64{"acme": 150})
		w.expect(l, "acme", 500, federate.ReasonOK)

		time.Sleep(time.Hour)
		w.expect(l, "acme", 150, federate.ReasonOK)
		set(map[string]int64{"acme": 200})
		w.expect(l, "acme", 51, federate.ReasonOverLimit)
		w.expect(l, "acme", 50, federate.ReasonOK)
		set(nil)
		w.expect(l, "acme", 1000, federate.ReasonOK)

		_ = l.Close()
		if count := strings.Count(log.String(), "a new cap counts from the next window"); count != 1 {
			w.Errorf("the log mentions a new cap %d times, want once:\n%s", count, log.String())
		}
	})
}

func TestBadCapsAreRefused(t *testing.T) {
	inWorld(t, 0, func(w world) {
		group := w.groupOf(withCaps("/", map[string]int64{"a": 1}))[0].Group()
		for _, config := range []federate.Config{
			withCaps("/", map[string]int64{"a": -1}), withCaps("/", map[string]int64{"a//b": 1}), withCaps("", map[string]int64{"": 1}), perHour("caps:llm", 5),
		} {
			if _, err := group.Set(config); !errors.Is(err, federate.ErrInvalid) {
				w.Errorf("%s with %+v: the error is %v", config.Name, config.Fair, err)
			}
		}
	})
}

// warmCaps returns a limiter with 10,000 tenants, which has credit in hand for two of them.
func warmCaps(tb testing.TB) (l *federate.Limiter, tenants []string) {
	config := withCaps("/", map[string]int64{"trial:*": 1e12, "*/batch": 1e12})
	config.Limit, config.Window = 1e15, 365*24*time.Hour
	l, err := federate.New(memcoord.New(), config)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = l.Close() })
	tenants = []string{"big/search/ranking", "trial:a/batch/nightly"}
	for i := range 20_000 {
		tenant := tenants[i%2]
		if i >= 2 && i < 10_000 {
			tenant = fmt.Sprintf("org%d/team/app", i)
		}
		if decision, err := l.Check(tb.Context(), tenant, 1); err != nil || !decision.Allowed {
			tb.Fatal(decision, err)
		}
	}
	return l, tenants
}

func TestWarmChecksUnderCapsDoNotAllocate(t *testing.T) {
	inWorld(t, 0, func(w world) {
		l, tenants := warmCaps(w.T)
		ctx := w.Context()
		for _, tenant := range tenants {
			// A report of 10,000 tenants allocates, and can fall inside a run.
			measure := func() float64 { return testing.AllocsPerRun(2000, func() { _, _ = l.Check(ctx, tenant, 1) }) }
			if allocations := min(measure(), measure(), measure(), measure()); allocations != 0 {
				w.Errorf("a check of %s allocates %v times", tenant, allocations)
			}
		}
	})
}

func BenchmarkCapCheck(b *testing.B) {
	l, tenants := warmCaps(b)
	for i, name := range []string{"uncapped", "two caps"} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for ctx := b.Context(); b.Loop(); {
				_, _ = l.Check(ctx, tenants[i], 1)
			}
		})
	}
}
