package statuspage

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "github.com/tranche/tranche/gen/tranche/v1"
)

// The plot's size in SVG units, as page.html draws it.
const (
	plotWidth  = 600.0
	plotHeight = 150.0
	// A young chart spans this many steps, and widens as its samples come.
	leastSteps = 30
	// unattributed is credit of callers with no region, and of closed holders, or what a stock is owed.
	unattributed = ""
)

// chart stacks each region's credit in one key's window, over time.
type chart struct {
	subject
	Now *v1.ExplainResponse
	// SpanMs is the time from the left edge to the right.
	SpanMs int64
	Layers []layer
	LimitY float64
	Chosen bool
}

type layer struct {
	Region, Colour string
	Path           string
	Granted        int64
}

func creditByRegion(sample *v1.ExplainResponse) map[string]int64 {
	credit, rest := map[string]int64{}, sample.GetGranted()
	for _, region := range sample.GetRegions() {
		credit[region.GetRegion()] += region.GetGranted()
		rest -= region.GetGranted()
	}
	if rest > 0 {
		credit[unattributed] += rest
	}
	return credit
}

// drawChart draws each sample as a column that reaches back to the one before,
// unless the store was out of reach in between.
func drawChart(s subject, now *v1.ExplainResponse, samples []*v1.ExplainResponse, stepMs int64, colours palette) chart {
	c := chart{subject: s, Now: now, SpanMs: leastSteps * stepMs}
	if len(samples) > 0 {
		c.SpanMs = min(max(c.SpanMs, now.GetNowMs()-samples[0].GetNowMs()), samplesKept*stepMs)
	}
	// Part of a short window would look like a drop in use.
	if now.GetStock() != nil || now.GetWindowEndMs()-now.GetWindowStartMs() > 2*stepMs || len(samples) == 0 {
		samples = append(samples, now)
	}
	limit := now.GetLimit()
	if stock := now.GetStock(); stock != nil {
		limit = stock.GetSize()
	}
	top := max(limit, 1)
	for _, sample := range samples {
		top = max(top, sample.GetGranted())
	}
	x := func(atMs int64) float64 { return max(plotWidth*(1-float64(now.GetNowMs()-atMs)/float64(c.SpanMs)), 0) }
	y := func(credit int64) float64 { return plotHeight * (1 - float64(credit)/float64(top)) }
	c.LimitY = y(limit)

	paths := map[string]*strings.Builder{}
	for i, sample := range samples {
		fromMs := sample.GetNowMs() - stepMs
		if i > 0 && sample.GetNowMs()-samples[i-1].GetNowMs() < 3*stepMs {
			fromMs = samples[i-1].GetNowMs()
		}
		credit, below := creditByRegion(sample), int64(0)
		for _, region := range slices.Sorted(maps.Keys(credit)) {
			if paths[region] == nil {
				paths[region] = &strings.Builder{}
			}
			fmt.Fprintf(paths[region], "M%.1f %.1fH%.1fV%.1fH%.1fZ", x(fromMs), y(below), x(sample.GetNowMs()), y(below+credit[region]), x(fromMs))
			below += credit[region]
		}
	}
	c.Now = samples[len(samples)-1]
	latest := creditByRegion(c.Now)
	for _, region := range slices.Sorted(maps.Keys(paths)) {
		c.Layers = append(c.Layers, layer{region, colours.Of(region), paths[region].String(), latest[region]})
	}
	return c
}

// palette lists the regions in order, so that each keeps one colour on the page.
type palette []string

// Of returns the region's class in the style sheet.
func (p palette) Of(region string) string {
	const colours = 8
	if index := slices.Index(p, region); index >= 0 {
		return fmt.Sprintf("r%d", index%colours)
	}
	return "other"
}
