package fairsim

import (
	"slices"

	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/regionpool"
)

// Result is what a run's callers saw.
type Result struct {
	Tenants []string
	Windows []Window
	// Overshoot is the most by which any run of windows exceeded its limits,
	// judged both by the windows that verdicts named and by true time.
	Overshoot int64
	// Calls counts checks, Waited those that were queued, and Trips lease requests.
	Calls, Waited, Trips int64
	// FromTills counts the calls that a till admitted by itself.
	FromTills int64
	// LargestLease is the most that one reply granted.
	LargestLease int64
	// Invalid is set if a member sent something that a back end would refuse.
	Invalid error

	config *Config
	// inside[i][j] is the cost admitted by calls that began in window i and ended in j.
	inside [][]int64
}

// Window holds one window's costs, in the order of Result.Tenants. A call counts
// in the window that its verdict named.
type Window struct {
	Asked, Admitted, Ideal []int64
	// Used is the admitted part of what an ideal limiter admits.
	Used float64
	// Error is the furthest that any tenant is from its ideal, as a part of the limit.
	Error float64
}

type offer struct {
	tenant        int
	cost, beganMs int64
}

func newResult(c *Config, tenants []string) Result {
	r := Result{Tenants: tenants, config: c}
	for range c.Windows {
		r.Windows = append(r.Windows, Window{Asked: make([]int64, len(tenants)), Admitted: make([]int64, len(tenants))})
		r.inside = append(r.inside, make([]int64, c.Windows))
	}
	return r
}

func (s *sim) record(o offer, verdict *check.Verdict) {
	r := &s.result
	r.Calls++
	began, ended := (o.beganMs-s.startMs)/s.windowMs, (s.nowMs-s.startMs)/s.windowMs
	if ended < int64(s.Windows) {
		r.inside[began][ended] += verdict.Receipt.Taken
	}
	named := began
	if verdict.ResetAtMs != 0 {
		named = (verdict.ResetAtMs-s.startMs)/s.windowMs - 1
	}
	if named < int64(s.Windows) {
		r.Windows[named].Asked[o.tenant] += o.cost
		r.Windows[named].Admitted[o.tenant] += verdict.Receipt.Taken
	}
}

func (r *Result) finish() {
	c := r.config
	for i := range r.Windows {
		weights := c.Workload.Weights
		if c.NewWeights != nil && float64(i) >= c.ReweighAt {
			weights = c.NewWeights
		}
		w := &r.Windows[i]
		r.Overshoot = max(r.Overshoot, w.score(c.Limit, r.ideal(w.Asked, weights)))
		var admitted int64
		for last := i; last < len(r.Windows); last++ {
			for began := i; began <= last; began++ {
				admitted += r.inside[began][last]
			}
			r.Overshoot = max(r.Overshoot, admitted-int64(last-i+1)*c.Limit)
		}
	}
}

func (r *Result) ideal(asked []int64, weights map[string]int64) (ideal []int64) {
	workload, demands := &r.config.Workload, map[string]int64{}
	for t, tenant := range r.Tenants {
		demands[tenant] = asked[t]
	}
	tree := regionpool.Tree{Separator: workload.Separator, Weight: func(node string) int64 { return weights[node] }, Cap: workload.capOf}
	shares, err := tree.MaxMin(r.config.Limit, demands)
	if err != nil {
		panic(err)
	}
	for _, tenant := range r.Tenants {
		ideal = append(ideal, shares[tenant])
	}
	return ideal
}

// Judge fills in Ideal, Used and Error from Admitted, and returns the overshoot.
// It panics on demands that [regionpool.MaxMin] refuses.
func (w *Window) Judge(limit int64, demands []regionpool.Demand) (overshoot int64) {
	ideal, err := regionpool.MaxMin(limit, demands)
	if err != nil {
		panic(err)
	}
	return w.score(limit, ideal)
}

func (w *Window) score(limit int64, ideal []int64) (overshoot int64) {
	var admitted, possible, worst int64
	for t, share := range ideal {
		admitted, possible = admitted+w.Admitted[t], possible+share
		worst = max(worst, w.Admitted[t]-share, share-w.Admitted[t])
	}
	w.Ideal, w.Used, w.Error = ideal, 1, float64(worst)/float64(limit)
	if possible > 0 {
		w.Used = float64(admitted) / float64(possible)
	}
	return max(admitted-limit, 0)
}

// Score sums up a set of windows.
type Score struct {
	WorstUsed, MedianUsed, WorstError, MedianError float64
}

// Summarize scores at least one window.
func Summarize(windows []Window) Score {
	var used, errors []float64
	for _, w := range windows {
		used, errors = append(used, w.Used), append(errors, w.Error)
	}
	slices.Sort(used)
	slices.Sort(errors)
	middle := len(windows) / 2
	return Score{used[0], used[middle], errors[len(errors)-1], errors[middle]}
}
