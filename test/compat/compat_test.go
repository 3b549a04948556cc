// Package compat_test holds today's interfaces to the released ones in testdata, and
// runs today's commands beside release 1's.
package compat_test

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "add new names to the baselines; it never removes one")

// compare fails if a line of the baseline has gone, which is a break, or if there
// is a new line that the baseline does not protect yet.
func compare(t *testing.T, name string, today []string) {
	t.Helper()
	path := filepath.Join("testdata", name)
	stored, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	released := strings.FieldsFunc(string(stored), func(r rune) bool { return r == '\n' })
	for _, line := range missing(released, today) {
		t.Errorf("removed or changed, which breaks programs: %s", line)
	}
	added := missing(today, released)
	if *update {
		all := slices.Compact(slices.Sorted(slices.Values(append(released, added...))))
		if err := os.WriteFile(path, []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if len(added) > 0 {
		t.Errorf("new, and to be kept for good once released; record with `go test ./test/compat -update`:\n%s", strings.Join(added, "\n"))
	}
}

func missing(wanted, from []string) []string {
	return slices.DeleteFunc(slices.Clone(wanted), func(line string) bool { return slices.Contains(from, line) })
}
