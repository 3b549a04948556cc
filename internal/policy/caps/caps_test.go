package caps_test

import (
	"testing"

	"github.com/tranche/tranche/internal/policy/caps"
)

func TestNoSpellingEscapesACapOnEveryOrganisation(t *testing.T) {
	const longest = 8
	for _, separator := range []string{"", "/", "//", "/a/"} {
		table, names := caps.New(map[string]int64{"*": 1}, separator), []string{""}
		for i := 0; i < len(names); i++ {
			name, over := names[i], 0
			for range table.Over(name) {
				over++
			}
			if over != 1 {
				t.Errorf("with the separator %q, %q is under %d caps, want 1", separator, name, over)
			}
			if len(name) < longest {
				names = append(names, name+"a", name+"/")
			}
		}
	}
}
