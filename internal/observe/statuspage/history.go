package statuspage

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/policy"
)

// These bound what the page asks of the store while nobody is looking.
const (
	maxFeatured    = 6
	maxSeries      = 12
	samplesKept    = 120
	featureEvery   = 10 * time.Second
	forgetAfter    = 5 * time.Minute
	rankedKeys     = 200
	shortestStepMs = 1000
	longestStepMs  = 30_000
	stepsPerWindow = 30
	// A window's last sample is taken this long before its end.
	lastSampleLeadMs = 50
)

// subject is a key to chart. Key is empty for a fair policy's one budget.
type subject struct{ Policy, Key string }

type series struct {
	samples []*v1.ExplainResponse
	wanted  time.Time
	stop    context.CancelFunc
}

// history keeps recent samples of a few keys' ledgers, in memory.
type history struct {
	source Source

	mu       sync.Mutex
	running  context.Context // Nil outside run.
	samplers sync.WaitGroup
	series   map[subject]*series
	featured []subject
}

func newHistory(source Source) *history {
	return &history{source: source, series: map[subject]*series{}}
}

func (h *history) run(ctx context.Context) {
	h.mu.Lock()
	h.running = ctx
	h.mu.Unlock()
	for pause.For(ctx, featureEvery) {
		asking, cancel := context.WithTimeout(ctx, renderTimeout)
		if top, err := h.source.Admin.Top(asking, &v1.TopRequest{Count: rankedKeys}); err == nil {
			h.feature(top.GetKeys())
		}
		cancel()
	}
	h.mu.Lock()
	h.running = nil
	h.mu.Unlock()
	h.samplers.Wait()
}

func subjectOf(p *policy.Policy, key string) subject {
	if p.Kind() == policy.KindFair {
		key = policy.FairLedgerKey
	}
	return subject{p.Name, key}
}

// feature picks one key from each of the busiest policies, in order of name. It
// keeps an earlier pick that still has half the leader's traffic, so that charts
// do not hop between keys of about the same weight.
func (h *history) feature(ranked []*v1.HeavyKey) []subject {
	set := h.source.Policies()
	h.mu.Lock()
	defer h.mu.Unlock()
	picks, leadingCost := map[string]subject{}, map[string]int64{}
	for _, heavy := range ranked {
		p, known := set.Find(heavy.GetPolicy())
		if !known || p.Auxiliary() {
			continue
		}
		s := subjectOf(p, heavy.GetKey())
		if _, picked := picks[p.Name]; !picked && len(picks) < maxFeatured {
			picks[p.Name], leadingCost[p.Name] = s, heavy.GetCost()
		} else if picked && slices.Contains(h.featured, s) && heavy.GetCost() >= leadingCost[p.Name]/2 {
			picks[p.Name] = s
		}
	}
	h.featured = slices.SortedFunc(maps.Values(picks), func(a, b subject) int { return cmp.Compare(a.Policy, b.Policy) })
	for _, s := range h.featured {
		h.want(s)
	}
	return h.featured
}

// follow keeps a subject sampled for a while, and returns its samples so far.
func (h *history) follow(s subject) []*v1.ExplainResponse {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.want(s).samples)
}

// want needs h.mu.
func (h *history) want(s subject) *series {
	found := h.series[s]
	if found == nil {
		if h.running == nil {
			return &series{}
		}
		if len(h.series) == maxSeries {
			h.drop(slices.MinFunc(slices.Collect(maps.Keys(h.series)), func(a, b subject) int {
				return h.series[a].wanted.Compare(h.series[b].wanted)
			}))
		}
		ctx, stop := context.WithCancel(h.running)
		found = &series{stop: stop}
		h.series[s] = found
		h.samplers.Go(func() { h.sample(ctx, s, found) })
	}
	found.wanted = time.Now()
	return found
}

func (h *history) drop(s subject) {
	h.series[s].stop()
	delete(h.series, s)
}

func (h *history) explain(ctx context.Context, s subject) (*v1.ExplainResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, renderTimeout)
	defer cancel()
	// Explain needs a key. Under a fair policy any tenant's name returns the one shared budget.
	return h.source.Admin.Explain(ctx, &v1.ExplainRequest{Policy: s.Policy, Key: cmp.Or(s.Key, "*"), OmitDenials: true})
}

func (h *history) sample(ctx context.Context, s subject, into *series) {
	for wait := time.Duration(0); pause.For(ctx, wait); {
		began := time.Now()
		sample, _ := h.explain(ctx, s) // A failure shows as a gap in the chart.
		wait = shortestStepMs * time.Millisecond
		h.mu.Lock()
		if p, known := h.source.Policies().Find(s.Policy); known && sample != nil {
			into.samples = append(into.samples[max(len(into.samples)+1-samplesKept, 0):], sample)
			wait = time.Duration(nextSampleMs(p, sample.GetNowMs())-sample.GetNowMs())*time.Millisecond - time.Since(began)
		}
		if ctx.Err() == nil && time.Since(into.wanted) > forgetAfter {
			h.drop(s)
		}
		h.mu.Unlock()
	}
}

func stepMs(p *policy.Policy) int64 {
	if p.Algorithm == policy.Concurrency {
		return shortestStepMs
	}
	return min(max(p.Window.Length().Milliseconds()/stepsPerWindow, shortestStepMs), longestStepMs)
}

// nextSampleMs moves a window's last sample to its end, where its total is known.
func nextSampleMs(p *policy.Policy, nowMs int64) int64 {
	step := stepMs(p)
	nextMs := nowMs + step
	if p.HasStock() {
		return nextMs
	}
	if endMs := p.Window.At(nextMs - lastSampleLeadMs).EndMs; endMs-nextMs < step && endMs-lastSampleLeadMs > nowMs+step/2 {
		return endMs - lastSampleLeadMs
	}
	return nextMs
}
