package fairsim

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/regionpool"
)

const minuteMs = 60_000

// Trace is a log of calls under a limit for each minute. A replay makes each
// minute one window.
type Trace struct {
	// Calls are in order of time, and within Minutes.
	Calls   []calllog.Call
	Minutes int
	Limit   int64
}

// NewTrace takes the first minutes of a log, under a limit of two thirds of their mean demand.
func NewTrace(calls []calllog.Call, minutes int) Trace {
	end, _ := slices.BinarySearchFunc(calls, int64(minutes)*minuteMs, func(c calllog.Call, atMs int64) int { return cmp.Compare(c.AtMs, atMs) })
	var demand int64
	for _, c := range calls[:end] {
		demand += c.Cost
	}
	return Trace{Calls: calls[:end], Minutes: minutes, Limit: max(demand/int64(minutes)*2/3, 1)}
}

// GenerateTrace draws traffic like a language model provider's: 50 tenants make
// about 480 calls a minute, most of them from a few. A third of the tenants call in
// bursts, and half call in every region.
func GenerateTrace(seed uint64, minutes int) Trace {
	const tenants, busiestPerMinute = 50, 120
	random := rand.New(rand.NewPCG(seed, 5))
	logNormal := func(mean, sigma float64) float64 { return mean * math.Exp(sigma*(random.NormFloat64()-sigma/2)) }
	var calls []calllog.Call
	for rank := range tenants {
		name := fmt.Sprint([...]string{"free", "free", "pro", "pro", "enterprise"}[random.IntN(5)], ":t", rank)
		meanGapMs := minuteMs / (busiestPerMinute / float64(1+rank) * math.Exp(-float64(rank)/60))
		meanCost, costSigma := min(logNormal(1000, 0.8), 5000), random.Float64()
		home, roams := random.IntN(calllog.Regions), random.IntN(2) == 0
		// Gaps are Weibull. Their deviation is their mean at shape 1, and three times it at 0.4.
		shape := 1.0
		if random.IntN(3) == 0 {
			shape = 0.4 + 0.3*random.Float64()
		}
		gapMs := func() float64 { return meanGapMs / math.Gamma(1+1/shape) * math.Pow(random.ExpFloat64(), 1/shape) }
		for atMs := gapMs(); atMs < float64(minutes*minuteMs); atMs += gapMs() {
			if roams {
				home = random.IntN(calllog.Regions)
			}
			calls = append(calls, calllog.Call{AtMs: int64(atMs), Key: name, Region: home, Cost: 1 + int64(logNormal(meanCost, costSigma))})
		}
	}
	slices.SortStableFunc(calls, func(a, b calllog.Call) int { return cmp.Compare(a.AtMs, b.AtMs) })
	return NewTrace(calls, minutes)
}

func weightOf(tenant string) int64 {
	switch {
	case strings.HasPrefix(tenant, "enterprise:"):
		return 4
	case strings.HasPrefix(tenant, "pro:"):
		return 2
	}
	return 1
}

// RegionName names a region of a trace.
func RegionName(region int) string { return fmt.Sprint("r", region) }

// Workload returns the trace's tenants and regions, as flows with no calls of their own.
func (t Trace) Workload() Workload {
	w, seen := Workload{Name: "trace", Weights: map[string]int64{}}, map[Flow]bool{}
	for _, c := range t.Calls {
		if f := (Flow{Tenant: c.Key, Region: RegionName(c.Region)}); !seen[f] {
			seen[f], w.Flows, w.Weights[c.Key] = true, append(w.Flows, f), weightOf(c.Key)
		}
	}
	return w
}

// Offset is how long after a replay's start a call is due.
func Offset(c calllog.Call, window time.Duration) time.Duration {
	return time.Duration(c.AtMs) * (window / minuteMs)
}

// Replay runs the trace in the simulator. It sets the workload, limit and number of windows in c.
func (t Trace) Replay(c Config) Result {
	c.Workload, c.Limit, c.Windows, c.calls = t.Workload(), t.Limit, t.Minutes, t.Calls
	return Run(c)
}

// replay makes the calls of the trace that are due.
func (s *sim) replay() {
	for ; len(s.calls) > 0 && Offset(s.calls[0], s.Window).Milliseconds() <= s.nowMs-s.startMs; s.calls = s.calls[1:] {
		c := s.calls[0]
		tenant, _ := slices.BinarySearch(s.tenants, c.Key)
		for _, r := range s.regions {
			if r.name == RegionName(c.Region) && r.process != nil {
				r.process.check(tenant, c.Cost)
			}
		}
	}
}

// FirstCome returns the windows of one central limiter that admits every call that fits.
func (t Trace) FirstCome() []Window {
	weights := t.Workload().Weights
	tenants := slices.Sorted(maps.Keys(weights))
	windows, used := make([]Window, t.Minutes), make([]int64, t.Minutes)
	for i := range windows {
		windows[i] = Window{Asked: make([]int64, len(tenants)), Admitted: make([]int64, len(tenants))}
	}
	for _, c := range t.Calls {
		minute := c.AtMs / minuteMs
		tenant, _ := slices.BinarySearch(tenants, c.Key)
		windows[minute].Asked[tenant] += c.Cost
		if used[minute]+c.Cost <= t.Limit {
			used[minute] += c.Cost
			windows[minute].Admitted[tenant] += c.Cost
		}
	}
	for i := range windows {
		demands := make([]regionpool.Demand, len(tenants))
		for j, tenant := range tenants {
			demands[j] = regionpool.Demand{Amount: windows[i].Asked[j], Weight: weights[tenant]}
		}
		windows[i].Judge(t.Limit, demands)
	}
	return windows
}

// LightServed is the admitted part of what light tenants asked for. A tenant is
// light in a window if its whole demand fits its ideal share.
func LightServed(windows []Window) float64 {
	var asked, admitted int64
	for _, w := range windows {
		for t, amount := range w.Asked {
			if amount <= w.Ideal[t] {
				asked, admitted = asked+amount, admitted+w.Admitted[t]
			}
		}
	}
	if asked == 0 {
		return 1
	}
	return float64(admitted) / float64(asked)
}
