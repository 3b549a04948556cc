package imports_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// A layer is a group of packages that may import each other and those in mayImport.
// Both fields list patterns: "a/b" is one package, and "a/b/..." adds all beneath it.
type layer struct{ packages, mayImport string }

const (
	public = "client/... coordinator/... federate gen/... overload regional/... regionpool/..."
	// belowDaemons leaves out internal/engine and internal/protocol: programs reach them through public
	// packages. Only the daemons, which rewrite requests and follow keys' terms, need a few.
	belowDaemons = public + " internal/account internal/address internal/answer internal/calendar internal/observe/... internal/pause internal/policy/... internal/protocol/tenantpath internal/rpc/... internal/safetext internal/sheet internal/store/... internal/usage"
)

// layers runs from the bottom up. A package belongs to the first layer that matches it.
var layers = []layer{
	{"coordinator", ""},
	{"gen/...", ""},
	{"migrations", ""},
	{"overload", ""},
	{"internal/safetext", ""},
	{"internal/address", ""},
	{"internal/calendar", ""},
	{"internal/pause", ""},
	{"internal/sheet", "internal/safetext"},
	{"internal/calllog", "internal/safetext internal/sheet"},
	{"internal/policy/pattern", "internal/address"},
	{"internal/policy/caps", "internal/policy/pattern internal/protocol/tenantpath"},
	{"internal/ideal", "coordinator"},

	{"regional", "coordinator internal/protocol/..."},
	{"internal/protocol/...", "coordinator regional"},
	{"internal/store/...", "coordinator internal/protocol/..."},
	{"internal/rpc/...", "coordinator gen/..."},
	{"coordinator/...", "gen/... internal/protocol/... internal/rpc/... internal/store/... migrations"},
	{"internal/engine/kindguard internal/engine/pool", "coordinator internal/protocol/..."},
	{"regionpool", "coordinator coordinator/memcoord internal/engine/pool internal/protocol/..."},
	{"regional/... regionpool/...", "coordinator/... internal/protocol/... internal/store/..."},

	{"internal/engine/...", "coordinator internal/pause internal/protocol/... regional"},
	{"federate", "coordinator coordinator/memcoord internal/address internal/engine/... internal/pause internal/policy/caps internal/policy/pattern internal/protocol/... regional regionpool"},

	{"internal/answer", "federate"},
	{"internal/policy internal/policy/rules", "coordinator internal/address internal/calendar internal/policy/caps internal/policy/pattern internal/protocol/stock internal/protocol/tenantpath internal/safetext"},
	{"internal/account", "coordinator gen/... internal/calendar internal/policy internal/policy/pattern internal/protocol/keyterms"},
	{"internal/usage", "coordinator gen/... internal/pause internal/policy internal/protocol/keyterms"},
	{"internal/policy/enforce", "coordinator coordinator/remote federate gen/... internal/account internal/pause internal/policy internal/protocol/keyterms"},
	{"internal/policy/...", "coordinator internal/address internal/calendar internal/safetext"},
	{"internal/replay", "coordinator internal/account internal/calllog internal/ideal internal/policy internal/policy/caps internal/safetext regionpool"},
	{"internal/observe/...", "coordinator federate gen/... internal/pause internal/policy internal/rpc/... internal/safetext overload regionpool"},
	{"client/...", public + " internal/address internal/answer internal/observe/denials internal/observe/heavy internal/policy internal/policy/enforce internal/rpc/dial internal/usage"},

	{"internal/daemon/...", belowDaemons + " internal/engine/kindguard internal/protocol/keyterms internal/protocol/ledger internal/protocol/seat internal/protocol/stock internal/protocol/stockledger"},
	{"internal/drill/...", belowDaemons + " internal/daemon/... internal/ideal"},
	{"cmd/...", belowDaemons + " internal/calllog internal/daemon/... internal/drill/... internal/ideal internal/replay"},
	{"examples/...", public},

	// These do not ship, so they alone may import internal/testkit.
	{"deploy/... eval/... internal/testkit/... spec/... test/...", public + " internal/..."},
}

func matches(patterns, pkg string) bool {
	return slices.ContainsFunc(strings.Fields(patterns), func(pattern string) bool {
		root, isTree := strings.CutSuffix(pattern, "/...")
		return pkg == root || isTree && strings.HasPrefix(pkg, root+"/")
	})
}

// checkImport takes two packages of this module, named from its root.
func checkImport(importer, imported string) error {
	i := slices.IndexFunc(layers, func(l layer) bool { return matches(l.packages, importer) })
	if i < 0 {
		return fmt.Errorf("%s is in no layer: add it to the table of layers", importer)
	}
	if own := layers[i]; !matches(own.packages+" "+own.mayImport, imported) {
		return fmt.Errorf("%s imports %s, and may import only [%s]", importer, imported, own.mayImport)
	}
	return nil
}

func TestImportsPointDown(t *testing.T) {
	imports := moduleImports(t)
	if !slices.ContainsFunc(imports, func(i moduleImport) bool { return i.importer == "federate" && i.imported == "coordinator" }) {
		t.Fatal("federate's import of coordinator was not found, so the source was not read")
	}
	for _, i := range imports {
		if err := checkImport(i.importer, i.imported); err != nil {
			t.Errorf("%s: %v", i.file, err)
		}
	}
}

func TestTheLayersRefuseEveryUpwardImport(t *testing.T) {
	topDown := []string{"cmd/regionagent", "internal/daemon/agent", "federate", "internal/engine/uplink", "internal/protocol/ledger", "coordinator"}
	for i, upper := range topDown[:len(topDown)-1] {
		if err := checkImport(upper, topDown[i+1]); err != nil {
			t.Error(err)
		}
		for _, lower := range topDown[i+1:] {
			if checkImport(lower, upper) == nil {
				t.Errorf("%s may import %s", lower, upper)
			}
		}
	}
	if checkImport("internal/unlisted", "coordinator") == nil {
		t.Error("a package in no layer may import coordinator")
	}
}

func TestOnlyTheTopLayerMayImportTheTestKit(t *testing.T) {
	for _, l := range layers[:len(layers)-1] {
		if matches(l.packages+" "+l.mayImport, "internal/testkit/sim") {
			t.Errorf("%s may import internal/testkit", l.packages)
		}
	}
}
