package statuspage

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	v1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/safetext"
)

const (
	// detailedPolicies bounds what one page asks of the store, however many policies there are.
	detailedPolicies = 6
	shownWindows     = 13
	shownDenials     = 12
	shownChanges     = 30

	hourMs, dayMs = 3_600_000, 24 * 3_600_000
	// A key counts as denied lately for this long after the start of a minute with a denial.
	latelyMs = 120_000
)

// keyView is all that a key's page reads.
type keyView struct {
	frame
	// Settings is nil if the key cannot be looked up.
	Settings     *v1.KeySettings
	NowMs        int64
	WholeDay     bool
	DeniedLately bool
	Limits       []keyLimit
	Details      []keyDetail
	// Incomplete has each cause once, as policies share them.
	Incomplete []string
	Changes    *v1.AuditResponse
}

type keyLimit struct {
	Policy *policy.Policy
	Terms  *v1.KeyTerms
	// OwnUntilMs is when the key's own limit ends, or 0.
	OwnUntilMs int64
}

// keyDetail is a key's use and denials under one policy.
type keyDetail struct {
	Name  string
	Now   *v1.ExplainResponse
	Usage *v1.UsageResponse
	// These say why Now and Usage are nil.
	Failure, UseFailure string

	Denials        []*v1.DenialCount
	OmittedDenials int
	Timeline       string
}

func (p *Page) keyView(ctx context.Context, chosen subject, wholeDay bool) *keyView {
	set := p.source.Policies()
	v := &keyView{frame: newFrame(set, chosen), WholeDay: wholeDay}
	v.Title, v.RefreshMs = fmt.Sprintf("%.60s - Tranche", safetext.Line(chosen.Key)), 10_000
	spanMs := int64(hourMs)
	if wholeDay {
		spanMs, v.RefreshMs = dayMs, 60_000
	}
	switch {
	case chosen.Key == "":
		v.Title, v.Problems = "Tranche", []string{"Give a key to look up."}
		return v
	case !utf8.ValidString(chosen.Key):
		v.Problems = []string{"The key cannot be looked up: it is not UTF-8."}
		return v
	}
	found, err := p.source.Keys.GetKey(ctx, &v1.GetKeyRequest{Key: chosen.Key})
	if err != nil {
		v.report("The key cannot be looked up", err)
		return v
	}
	v.addLimits(found.State)

	var reads sync.WaitGroup
	reads.Go(func() {
		v.Changes, err = p.source.Keys.Audit(ctx, &v1.AuditRequest{Key: chosen.Key, Count: shownChanges})
	})
	detailed := p.worthDetail(ctx, v, set)
	v.Details = make([]keyDetail, len(detailed))
	for i, under := range detailed {
		reads.Go(func() { v.Details[i] = p.detail(ctx, under, chosen.Key, spanMs) })
	}
	if reads.Wait(); err != nil {
		v.report("The key's changes are not known", err)
	}
	for _, d := range v.Details {
		v.Incomplete = append(v.Incomplete, d.Now.GetDenials().GetIncomplete()...)
	}
	slices.Sort(v.Incomplete)
	v.Incomplete = slices.Compact(v.Incomplete)
	v.DeniedLately = slices.ContainsFunc(v.Details, func(d keyDetail) bool {
		return slices.ContainsFunc(d.Denials, func(c *v1.DenialCount) bool {
			return c.MinuteMs > v.NowMs-latelyMs && c.Reason != v1.Reason_REASON_SHADOW && c.Reason != v1.Reason_REASON_BLOCKED
		})
	})
	return v
}

func (v *keyView) addLimits(state *v1.KeyState) {
	v.Settings, v.NowMs = state.Settings, state.NowMs
	terms, ownUntilMs := map[string]*v1.KeyTerms{}, map[string]int64{}
	for _, t := range state.Terms {
		terms[t.Policy] = t
	}
	for _, own := range state.Settings.Adjustments {
		ownUntilMs[own.Policy] = own.LimitUntilMs
	}
	for _, listed := range v.Policies {
		// A policy has no terms if it has just been removed.
		if t := terms[listed.Name]; t != nil {
			v.Limits = append(v.Limits, keyLimit{listed, t, ownUntilMs[listed.Name]})
		}
	}
}

// worthDetail picks the chosen policy, those that deny the key most, those under which
// it has terms of its own, and then the first.
func (p *Page) worthDetail(ctx context.Context, v *keyView, set *policy.Set) (picked []*policy.Policy) {
	pick := func(name string) {
		if len(picked) == detailedPolicies {
			return
		}
		if found, known := set.Find(name); known && !slices.Contains(picked, found) {
			picked = append(picked, found)
		}
	}
	if pick(v.Chosen.Policy); v.Chosen.Policy != "" && len(picked) == 0 {
		v.Problems = append(v.Problems, "No policy has the name in this page's address.")
	}
	if len(v.Limits) > detailedPolicies {
		// A failure shows in each policy's denials.
		throttled, _ := p.source.Throttled(ctx, &v1.ThrottledRequest{SpanMs: hourMs, Count: 1000})
		for _, k := range throttled.GetKeys() {
			if k.Key == v.Chosen.Key {
				pick(k.Policy)
			}
		}
		for _, own := range v.Settings.Adjustments {
			pick(own.Policy)
		}
		for _, l := range v.Limits {
			if l.Terms.Origin == "plan" || l.Terms.Origin == "override" {
				pick(l.Policy.Name)
			}
		}
	}
	for _, l := range v.Limits {
		pick(l.Policy.Name)
	}
	return picked
}

func (p *Page) detail(ctx context.Context, under *policy.Policy, key string, spanMs int64) keyDetail {
	d := keyDetail{Name: under.Name}
	var err error
	if d.Now, err = p.source.Admin.Explain(ctx, &v1.ExplainRequest{Policy: under.Name, Key: key, DenialsSpanMs: spanMs}); err != nil {
		d.Failure = causeOf(err)
	}
	counts := d.Now.GetDenials().GetCounts()
	d.Denials = counts[:min(len(counts), shownDenials)]
	d.OmittedDenials, d.Timeline = len(counts)-len(d.Denials), timeline(counts, d.Now.GetNowMs(), spanMs)
	if under.HasStock() {
		return d
	}
	if d.Usage, err = p.source.Usage(ctx, &v1.UsageRequest{Policy: under.Name, Key: key, Windows: shownWindows}); err != nil {
		d.UseFailure = causeOf(err)
	}
	return d
}

// timeline draws denials as 60 bars in a box of 600 by 40. The smallest is still visible.
func timeline(counts []*v1.DenialCount, nowMs, spanMs int64) string {
	var bars [60]int64
	last := int64(len(bars) - 1)
	for _, c := range counts {
		bars[min(max(last-(nowMs-c.MinuteMs)*int64(len(bars))/spanMs, 0), last)] += c.Count
	}
	var path strings.Builder
	highest := cmp.Or(slices.Max(bars[:]), 1)
	for i, count := range bars {
		if count > 0 {
			fmt.Fprintf(&path, "M%d 40h8V%.1fh-8Z", 10*i+1, 38-38*float64(count)/float64(highest))
		}
	}
	return path.String()
}
