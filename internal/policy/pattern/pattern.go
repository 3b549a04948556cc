// Package pattern looks keys up in tables whose entries are exact keys or
// patterns. In a pattern, * stands for any run of bytes, the empty one
// included, and every other byte for itself.
package pattern

import (
	"cmp"
	"slices"
	"strings"
)

// Table maps exact keys and patterns to values. It never changes, so any
// number of goroutines may use it. A nil Table is empty.
type Table[V any] struct {
	exact map[string]V
	// ranked holds the patterns, the one that wins first.
	ranked []entry[V]
	index  index
	// A table of paths is only a separator, and a table for each count of it.
	separator string
	byDepth   map[int]*Table[V]
	// A table of addresses is only this.
	ranges *ranges[V]
}

type entry[V any] struct {
	pattern string
	value   V
}

// New builds a table from a copy of entries. Those with a * are patterns.
func New[V any](entries map[string]V) *Table[V] {
	t := &Table[V]{exact: make(map[string]V, len(entries))}
	for key, value := range entries {
		if IsPattern(key) {
			t.ranked = append(t.ranked, entry[V]{key, value})
		} else {
			t.exact[key] = value
		}
	}
	slices.SortFunc(t.ranked, func(a, b entry[V]) int { return comparePrecedence(a.pattern, b.pattern) })

	patterns := make([]string, len(t.ranked))
	for rank, e := range t.ranked {
		patterns[rank] = e.pattern
	}
	t.index = newIndex(patterns)
	return t
}

// NewPaths is [New] for keys that are paths: a star stays inside one segment, so "a*"
// matches "ab" and not "ab/c". With an empty separator it is New.
func NewPaths[V any](entries map[string]V, separator string) *Table[V] {
	if separator == "" {
		return New(entries)
	}
	groups := map[int]map[string]V{}
	for key, value := range entries {
		depth := depthOf(key, separator)
		if groups[depth] == nil {
			groups[depth] = map[string]V{}
		}
		groups[depth][key] = value
	}
	t := &Table[V]{separator: separator, byDepth: map[int]*Table[V]{}}
	for depth, group := range groups {
		t.byDepth[depth] = New(group)
	}
	return t
}

// depthOf counts the nodes above a path. The separator alone is a top node, which "*" must match.
func depthOf(path, separator string) int {
	if path == separator {
		return 0
	}
	return strings.Count(path, separator)
}

func comparePrecedence(a, b string) int {
	return cmp.Or(
		cmp.Compare(len(b), len(a)),
		cmp.Compare(strings.Count(a, "*"), strings.Count(b, "*")),
		strings.Compare(a, b),
	)
}

// Lookup returns the value for key and the entry that gave it: the exact key,
// or else the longest pattern that matches. Among patterns of one length, the
// one with fewer stars wins, then the first in byte order. It does not allocate.
func (t *Table[V]) Lookup(key string) (value V, matched string, ok bool) {
	if t != nil && t.separator != "" {
		t = t.byDepth[depthOf(key, t.separator)]
	}
	if t == nil {
		return value, "", false
	}
	if t.ranges != nil {
		return t.ranges.lookup(key)
	}
	if value, ok = t.exact[key]; ok {
		return value, key, true
	}
	best := len(t.ranked)
	t.index.candidates(key, func(ranks []int) {
		for _, rank := range ranks {
			if rank >= best {
				break
			}
			if Match(t.ranked[rank].pattern, key) {
				best = rank
			}
		}
	})
	if best == len(t.ranked) {
		return value, "", false
	}
	return t.ranked[best].value, t.ranked[best].pattern, true
}

// IsPattern reports whether text has a star.
func IsPattern(text string) bool { return strings.Contains(text, "*") }

// Match reports whether the whole of key matches pattern. It never backtracks:
// the earliest place for each literal run leaves the most room for the next.
func Match(pattern, key string) bool {
	literal, pattern, starred := strings.Cut(pattern, "*")
	if !starred {
		return literal == key
	}
	key, found := strings.CutPrefix(key, literal)
	for found {
		if literal, pattern, starred = strings.Cut(pattern, "*"); !starred {
			return strings.HasSuffix(key, literal)
		}
		_, key, found = strings.Cut(key, literal)
	}
	return false
}
