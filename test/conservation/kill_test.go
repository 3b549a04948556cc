package conservation

import (
	"fmt"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// load is evenly spaced calls from a cold start, with the moments at which to kill the agent.
type load struct {
	name string
	gap  time.Duration
	// most is the number of calls, unless that would spend over half of the limit.
	most int
	// after has the pauses between the last call and a kill. There are also kills part of the way through.
	after []time.Duration
}

var loads = []load{
	{"burst", 500 * time.Microsecond, 1000, []time.Duration{20 * time.Millisecond, 300 * time.Millisecond, 1500 * time.Millisecond}},
	{"steady", 20 * time.Millisecond, 600, nil},
	{"trickle", 400 * time.Millisecond, 40, nil},
}

// moment is a kill that comes a pause after so many calls.
type moment struct {
	calls int
	pause time.Duration
}

func (l load) moments(calls int) []moment {
	var moments []moment
	for _, percent := range []int{3, 11, 29, 62, 100} {
		moments = append(moments, moment{calls: max(calls*percent/100, 1)})
	}
	for _, pause := range l.after {
		moments = append(moments, moment{calls, pause})
	}
	return moments
}

func TestAKillCostsAtMostOnePercentOrThreeRoundTrips(t *testing.T) {
	for _, v := range everyVariant {
		for _, c := range []struct {
			limit, cost int64
			window      coordinator.Period
		}{
			{100, 1, hourly}, {10_000, 1, coordinator.Month}, {100_000, 50, daily}, {10_000_000, 2000, coordinator.Month},
		} {
			for _, roundTrip := range []time.Duration{time.Millisecond, 20 * time.Millisecond, far} {
				for _, l := range loads {
					t.Run(fmt.Sprintf("%s/limit %d/%v away/%s", v.name, c.limit, roundTrip, l.name), func(t *testing.T) {
						t.Parallel()
						// A span of three round trips can have a call at each end.
						allowed := max(c.limit/100, c.cost*(3*int64(v.leaseTrip(roundTrip))/int64(l.gap)+1))
						var worst int64
						var worstAt moment
						for _, m := range l.moments(min(l.most, int(c.limit/2/c.cost))) {
							inScene(t, v, quota(c.limit, c.window), func(s scene) {
								if lost := s.lostToAKill(roundTrip, c.cost, l.gap, m); lost > worst {
									worst, worstAt = lost, m
								}
							})
						}
						if worst > allowed {
							t.Errorf("a kill %v after call %d lost %d, want at most %d", worstAt.pause, worstAt.calls, worst, allowed)
						}
					})
				}
			}
		}
	}
}

// leaseTrip is how long a lease takes. Through an escrow it is a draw, the
// coordinator's round trip, a refill and another draw.
func (v variant) leaseTrip(roundTrip time.Duration) time.Duration {
	if v.escrow {
		return roundTrip + 3*escrowRoundTrip
	}
	return roundTrip
}

// lostToAKill kills a region's only agent, so nobody is left to empty the escrow.
func (s scene) lostToAKill(roundTrip time.Duration, cost int64, gap time.Duration, m moment) int64 {
	a := s.agent("east", roundTrip)
	admitted, calls := a.launch(m.calls, cost, gap)
	time.Sleep(m.pause)
	a.kill()
	// A dead process answers none of the calls that were waiting.
	answered := admitted.Load()
	calls.Wait()
	time.Sleep(time.Second)
	return s.taken() - answered
}
