// Package tenantpath reads a tenant's name as a path, such as organisation/team.
//
// Empty segments are dropped, and so are those past [MaxDepth]: "/a//b/" is "a/b", and
// "a/b/c/d/e" is "a/b/c/d". No spelling of a name therefore gains weight or escapes a cap.
// With an empty separator, every name is one node, as it is written.
package tenantpath

import (
	"fmt"
	"iter"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// MaxDepth is the most nodes that a tenant has.
	MaxDepth = 4

	maxSeparatorBytes = 8
)

// Clean returns the tenant's deepest node. A name of nothing but separators is the node
// named by one. It allocates only if an empty segment lies between two others.
func Clean(tenant, separator string) string {
	if separator == "" {
		return tenant
	}
	var kept [MaxDepth]string
	depth, at, start, end, joined := 0, 0, 0, 0, true
	for segment := range strings.SplitSeq(tenant, separator) {
		if segment != "" {
			if depth == 0 {
				start = at
			} else if at != end+len(separator) {
				joined = false
			}
			kept[depth], end = segment, at+len(segment)
			if depth++; depth == MaxDepth {
				break
			}
		}
		at += len(segment) + len(separator)
	}
	switch {
	case depth == 0:
		return separator
	case joined:
		return tenant[start:end]
	}
	return strings.Join(kept[:depth], separator)
}

// Nodes yields the tenant's nodes from the top down: "a", "a/b" and "a/b/c" for "a/b/c".
func Nodes(tenant, separator string) iter.Seq[string] {
	return func(yield func(string) bool) {
		path := Clean(tenant, separator)
		for at := 0; separator != ""; {
			length := strings.Index(path[at:], separator)
			if length <= 0 {
				break
			}
			if !yield(path[:at+length]) {
				return
			}
			at += length + len(separator)
		}
		yield(path)
	}
}

// Top returns the first of a tenant's [Nodes].
func Top(tenant, separator string) (top string) {
	for top = range Nodes(tenant, separator) {
		break
	}
	return top
}

// CheckSeparator refuses a separator that could not be told from a pattern or be shown.
func CheckSeparator(separator string) error {
	unfit := func(r rune) bool { return r == '*' || !unicode.IsPrint(r) }
	if len(separator) > maxSeparatorBytes || !utf8.ValidString(separator) || strings.ContainsFunc(separator, unfit) {
		return fmt.Errorf("the separator %.20q must be 1 to %d bytes of printable text, without a *", separator, maxSeparatorBytes)
	}
	return nil
}

// CheckNode refuses a name or pattern in a policy that no tenant's node could match.
func CheckNode(node, separator string) error {
	if clean := Clean(node, separator); clean != node {
		return fmt.Errorf("%.80q names no node: a path has 1 to %d segments and none is empty, as in %.80q", node, MaxDepth, clean)
	}
	return nil
}
