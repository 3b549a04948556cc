package drill

import (
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
)

// overload is how many limits a drill offers in each window. Above 1 the bound
// is tested, and at 2 the key still has credit for half of the time.
const overload = 2

// A pacer sets costs so that a fixed rate of checks overloads any limit. For a
// small limit most checks cost 0, and only show where the windows end.
type pacer struct {
	checksPerSecond float64
	watchEnds       time.Time

	mu    sync.Mutex
	limit int64
	ends  windowEnds
	// span is the part of the current window that the watch will see, so that even
	// a month's limit is overloaded in time.
	span time.Duration
	owed float64
}

// start learns the limit from an agent, which must know the policy.
func (p *pacer) start(ctx context.Context, agent fleet.Client, load fleet.Load) error {
	look, err := lookAt(ctx, agent, load)
	if err != nil {
		return err
	}
	// A wrong clock here only makes the first window's load too high or too low.
	p.limit, p.watchEnds = look.Limit, time.Now().Add(load.For)
	p.span = min(max(time.Until(time.UnixMilli(look.ResetAtMs)), time.Second), load.For)
	p.observe(look)
	return nil
}

// lookAt asks about the load's key, and spends nothing.
func lookAt(ctx context.Context, agent fleet.Client, load fleet.Load) (fleet.Decision, error) {
	ctx, cancel := context.WithTimeout(ctx, load.Timeout)
	defer cancel()
	look, err := agent.Check(ctx, fleet.Check{Policy: load.Policy, Key: load.Key})
	if err == nil && look.Limit == 0 {
		err = fmt.Errorf("the policy %q gives a new key a limit of 0, so there is nothing to watch", load.Policy)
	}
	return look, err
}

func (p *pacer) observe(d fleet.Decision) {
	if decisive(d) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.limit = max(p.limit, d.Limit)
		isNew := d.ResetAtMs > p.ends.latestMs
		if p.ends.add(d.ResetAtMs); isNew && p.ends.length > 0 {
			p.span = min(p.ends.length, max(time.Until(p.watchEnds), time.Second))
		}
	}
}

func (p *pacer) nextCost() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.owed += overload * float64(p.limit) / (p.span.Seconds() * p.checksPerSecond)
	cost := int64(math.Ceil(p.owed))
	p.owed -= float64(cost)
	return min(cost, p.limit)
}

// A pacedAgent shows its decisions to a pacer.
type pacedAgent struct {
	client fleet.Client
	pacer  *pacer
}

func (a pacedAgent) Decide(ctx context.Context, check fleet.Check, times int) ([]fleet.Decision, error) {
	decisions, err := a.client.Decide(ctx, check, times)
	for _, decision := range decisions {
		a.pacer.observe(decision)
	}
	return decisions, err
}
