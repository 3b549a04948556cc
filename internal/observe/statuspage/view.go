package statuspage

import (
	"context"
	"errors"
	"slices"

	"connectrpc.com/connect"

	v1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/observe/cluster"
	"github.com/tranche/tranche/internal/policy"
)

const (
	shownPolicies   = 500
	shownKeys       = 10
	throttledSpanMs = 600_000
)

// frame is what the top of every page reads.
type frame struct {
	Title           string
	RefreshMs       int
	Chosen          subject
	Problems        []string
	Policies        []*policy.Policy
	OmittedPolicies int
}

// newFrame lists the chosen policy even if there are too many to list all.
func newFrame(set *policy.Set, chosen subject) frame {
	f := frame{Title: "Tranche status", RefreshMs: 2000, Chosen: chosen}
	for _, p := range set.Listed() {
		if len(f.Policies) < shownPolicies || p.Name == chosen.Policy {
			f.Policies = append(f.Policies, p)
		} else {
			f.OmittedPolicies++
		}
	}
	return f
}

// view is all that the fleet's page reads.
type view struct {
	frame
	// Status is nil while the store is unreachable.
	Status  *v1.StatusResponse
	Fences  map[string]*v1.Fence
	Colours palette
	Members []cluster.Node

	Throttled       *v1.ThrottledResponse
	ThrottledSpanMs int64
	Charts          []chart
	Shares          []shares
	Heaviest        []heavyKey
	TopSpanMs       int64
}

type heavyKey struct {
	subject
	Cost  int64
	Parts []barPart
}

// barPart is in hundredths of the heaviest key's cost.
type barPart struct {
	Colour      string
	From, Width float64
}

func (f *frame) report(what string, err error) {
	f.Problems = append(f.Problems, what+": "+causeOf(err))
}

func causeOf(err error) string {
	if refusal, ok := errors.AsType[*connect.Error](err); ok {
		return refusal.Message()
	}
	return err.Error()
}

// view shows as much as it can get, so that the page is of use in an outage.
func (p *Page) view(ctx context.Context, chosen subject) *view {
	set := p.source.Policies()
	v := &view{frame: newFrame(set, chosen), Fences: map[string]*v1.Fence{}, ThrottledSpanMs: throttledSpanMs}

	members := make(chan []cluster.Node, 1)
	go func() { members <- p.members(ctx) }()
	var err error
	if v.Status, err = p.source.Admin.Status(ctx, &v1.StatusRequest{}); err != nil {
		v.report("The store is out of reach", err)
	} else {
		p.addTraffic(ctx, v, set)
	}
	v.Members = <-members
	return v
}

// members is empty unless the store is a Raft cluster with a port.
func (p *Page) members(ctx context.Context) []cluster.Node {
	if self, ok := p.source.Cluster.Self(); !ok || self.Addr == "" {
		return nil
	}
	members, _ := p.source.Cluster.Nodes(ctx) // The store's status reports the same fault.
	return members
}

func (p *Page) addTraffic(ctx context.Context, v *view, set *policy.Set) {
	for _, fence := range v.Status.GetFences() {
		v.Fences[fence.GetPolicy()] = fence
	}
	for _, contact := range v.Status.GetRegions() {
		v.Colours = append(v.Colours, contact.GetRegion())
	}
	top, err := p.source.Admin.Top(ctx, &v1.TopRequest{Count: rankedKeys})
	if err != nil {
		v.report("The heaviest keys are not known", err)
	}
	v.addHeaviest(top)
	if v.Throttled, err = p.source.Throttled(ctx, &v1.ThrottledRequest{SpanMs: throttledSpanMs, Count: shownKeys}); err != nil {
		v.report("Who is throttled is not known", err)
	}

	subjects := p.history.feature(top.GetKeys())
	var chosen subject
	if found, known := set.Find(v.Chosen.Policy); known {
		chosen = subjectOf(found, v.Chosen.Key)
		subjects = append([]subject{chosen}, slices.DeleteFunc(slices.Clone(subjects), func(s subject) bool { return s == chosen })...)
	} else if v.Chosen.Policy != "" {
		v.Problems = append(v.Problems, "No policy has the name in this page's address.")
	}
	for _, s := range subjects {
		charted, known := set.Find(s.Policy)
		if !known {
			continue // The policies have just reloaded.
		}
		if s.Key == "" && charted.Kind() != policy.KindFair {
			v.Problems = append(v.Problems, "Give a key to chart.")
			continue
		}
		now, err := p.history.explain(ctx, s)
		if err != nil {
			v.report("A key cannot be charted", err)
			continue
		}
		drawn := drawChart(s, now, p.history.follow(s), stepMs(charted), v.Colours)
		drawn.Chosen = s == chosen
		v.Charts = append(v.Charts, drawn)
		if charted.Kind() == policy.KindFair {
			p.addShares(ctx, v, charted)
		}
	}
}

func (v *view) addHeaviest(top *v1.TopResponse) {
	v.TopSpanMs = top.GetSpanMs()
	keys := top.GetKeys()
	for _, key := range keys[:min(len(keys), shownKeys)] {
		row := heavyKey{subject: subject{key.GetPolicy(), key.GetKey()}, Cost: key.GetCost()}
		var from float64
		for _, region := range key.GetRegions() {
			width := percent(region.GetCost(), keys[0].GetCost())
			row.Parts = append(row.Parts, barPart{v.Colours.Of(region.GetRegion()), from, width})
			from += width
		}
		v.Heaviest = append(v.Heaviest, row)
	}
}
