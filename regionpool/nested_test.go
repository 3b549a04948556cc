package regionpool_test

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/regionpool"
)

type nestedCase struct {
	limit, defaultWeight   int64
	weights, caps, demands map[string]int64
}

func drawNestedCase(random *rand.Rand) nestedCase {
	c := nestedCase{random.Int64N(120), 1 + random.Int64N(2), map[string]int64{}, map[string]int64{}, map[string]int64{}}
	for range 1 + random.IntN(10) {
		var path []string
		for range 1 + random.IntN(4) {
			path = append(path, string(rune('a'+random.IntN(3))))
			node := strings.Join(path, "/")
			if c.weights[node] = random.Int64N(5); random.IntN(6) == 0 {
				c.caps[node] = random.Int64N(30)
			}
		}
		c.demands[strings.Join(path, "/")] = random.Int64N(50)
	}
	return c
}

func (c nestedCase) solve(t *testing.T) map[string]int64 {
	t.Helper()
	shares, err := regionpool.Tree{
		Separator: "/", DefaultWeight: c.defaultWeight,
		Weight: func(node string) int64 { return c.weights[node] },
		Cap:    func(node string) (int64, bool) { limit, capped := c.caps[node]; return limit, capped },
	}.MaxMin(c.limit, c.demands)
	if err != nil {
		t.Fatal(err)
	}
	return shares
}

func sumUnder(node string, amounts map[string]int64) (sum int64) {
	for tenant, amount := range amounts {
		if tenant == node || strings.HasPrefix(tenant, node+"/") {
			sum += amount
		}
	}
	return sum
}

// naive passes each unit down from the top, always to the child that has the least for its weight.
func (c nestedCase) naive() map[string]int64 {
	shares, nodes := map[string]int64{}, slices.Sorted(maps.Keys(c.weights))
	for tenant := range c.demands {
		shares[tenant] = 0
	}
	var next func(node, prefix string) string
	next = func(node, prefix string) (tenant string) {
		if limit, capped := c.caps[node]; capped && sumUnder(node, shares) >= limit {
			return ""
		}
		has, weight := shares[node], c.defaultWeight
		if has < c.demands[node] {
			tenant = node
		}
		for _, child := range nodes {
			if rest, under := strings.CutPrefix(child, prefix); !under || strings.Contains(rest, "/") {
				continue
			}
			childHas, childWeight := sumUnder(child, shares), c.weights[child]
			if childWeight == 0 {
				childWeight = c.defaultWeight
			}
			if tenant == "" || childHas*weight < has*childWeight {
				if taker := next(child, child+"/"); taker != "" {
					tenant, has, weight = taker, childHas, childWeight
				}
			}
		}
		return tenant
	}
	for range c.limit {
		if tenant := next("", ""); tenant != "" {
			shares[tenant]++
		}
	}
	return shares
}

func TestTreeMatchesANaiveSolver(t *testing.T) {
	for seed := range uint64(1500) {
		c := drawNestedCase(rand.New(rand.NewPCG(seed, 0)))
		if got, want := c.solve(t), c.naive(); !maps.Equal(got, want) {
			t.Fatalf("seed %d: %+v gives %v, want %v", seed, c, got, want)
		}
	}
}

func TestAddingTeamsGainsAnOrganisationNothing(t *testing.T) {
	for seed := range uint64(1500) {
		random := rand.New(rand.NewPCG(seed, 1))
		c := drawNestedCase(random)
		c.demands["a/first"] = c.limit
		before := c.solve(t)
		for i := range 1 + random.IntN(20) {
			team := fmt.Sprint([]string{"a/", "a//", "/a/", "a/b/c/d/e/"}[random.IntN(4)], i)
			c.demands[team], c.weights[team] = random.Int64N(200), 1+random.Int64N(100)
		}
		after := c.solve(t)
		if had, has := sumUnder("a", before), sumUnder("a", after)+sumUnder("/a", after); has != had {
			t.Fatalf("seed %d: the organisation went from %d to %d", seed, had, has)
		}
		for tenant, had := range before {
			if tenant[0] != 'a' && after[tenant] != had {
				t.Fatalf("seed %d: %s went from %d to %d", seed, tenant, had, after[tenant])
			}
		}
	}
}

func TestTreeTakesHugeDemandsAndRefusesBadInput(t *testing.T) {
	huge := nestedCase{coordinator.MaxLimit, 1, map[string]int64{"a": 3}, nil, map[string]int64{"a/x": math.MaxInt64, "a/y": math.MaxInt64, "b": math.MaxInt64}}
	if got := huge.solve(t); got["b"] != coordinator.MaxLimit/4 || got["a/x"] != coordinator.MaxLimit/8*3 {
		t.Errorf("got %v", got)
	}
	for name, c := range map[string]struct {
		tree          regionpool.Tree
		limit, demand int64
	}{
		"limit":     {limit: -1},
		"demand":    {demand: -1},
		"separator": {tree: regionpool.Tree{Separator: "*"}},
		"weight":    {tree: regionpool.Tree{DefaultWeight: regionpool.MaxWeight + 1}},
		"cap":       {tree: regionpool.Tree{Cap: func(string) (int64, bool) { return -1, true }}},
	} {
		if _, err := c.tree.MaxMin(c.limit, map[string]int64{"a": c.demand}); !errors.Is(err, coordinator.ErrInvalid) || !strings.Contains(err.Error(), name) {
			t.Errorf("a bad %s gave %v", name, err)
		}
	}
}
