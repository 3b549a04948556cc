package tenantpath_test

import (
	"slices"
	"testing"

	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

func TestNodes(t *testing.T) {
	for _, c := range []struct {
		tenant, separator string
		want              []string
	}{
		{"a//b", "", []string{"a//b"}},
		{"a", "/", []string{"a"}},
		{"a/b/c", "/", []string{"a", "a/b", "a/b/c"}},
		{"/a/b/", "/", []string{"a", "a/b"}},
		{"a///b", "/", []string{"a", "a/b"}},
		{"a/b/c/d/e/f", "/", []string{"a", "a/b", "a/b/c", "a/b/c/d"}},
		{"////a//b/c/d/e", "/", []string{"a", "a/b", "a/b/c", "a/b/c/d"}},
		{"///", "/", []string{"/"}},
		{"", "/", []string{"/"}},
		{"a:::b::::c", "::", []string{"a", "a:::b", "a:::b::c"}},
	} {
		got := slices.Collect(tenantpath.Nodes(c.tenant, c.separator))
		if !slices.Equal(got, c.want) {
			t.Errorf("Nodes(%q, %q) = %q, want %q", c.tenant, c.separator, got, c.want)
		}
		for _, node := range got {
			if err := tenantpath.CheckNode(node, c.separator); err != nil {
				t.Error(err)
			}
		}
	}
}

func TestWalkingAPathAllocatesNothing(t *testing.T) {
	count := 0
	allocations := testing.AllocsPerRun(10, func() {
		for range tenantpath.Nodes("a/b/c/d/e", "/") {
			count++
		}
	})
	if allocations > 0 || count == 0 {
		t.Errorf("%v allocations for %d nodes", allocations, count)
	}
}

func TestBadSeparatorsAndNodesAreRefused(t *testing.T) {
	for _, separator := range []string{"*", "\n", "\xff", "123456789"} {
		if tenantpath.CheckSeparator(separator) == nil {
			t.Errorf("the separator %q was accepted", separator)
		}
	}
	for _, node := range []string{"a/", "/a", "a//b", "a/b/c/d/*"} {
		if tenantpath.CheckNode(node, "/") == nil {
			t.Errorf("the node %q was accepted", node)
		}
	}
}
