package compat_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/tier"
)

// listPythonNames prints the package's exports, their public members, and each parameter.
// It passes over what comes from the standard library, which varies with Python's release.
const listPythonNames = `
import inspect, tranche

made_by_a_client = {"Reservation", "AsyncReservation", "Permit"}

def parameters(name, function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self":
            print(name, "takes", p.name, *([] if p.kind is p.KEYWORD_ONLY else ["at", place]))

for export in tranche.__all__:
    print(export)
    value = getattr(tranche, export)
    if inspect.isfunction(value):
        parameters(export, value)
    ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("tranche")]
    members = {name for c in ours for name in [*vars(c), *inspect.get_annotations(c)]}
    for name in sorted(members):
        if name == "__init__" and export not in made_by_a_client or not name.startswith("_"):
            print(f"{export}.{name}")
            if inspect.isfunction(member := getattr(value, name, None)) and member.__module__.startswith("tranche"):
                parameters(f"{export}.{name}", member)
`

func TestThePythonPackageKeepsItsNames(t *testing.T) {
	tier.Long(t)
	const python = "../../.tools/python/bin/python"
	if _, err := os.Stat(python); err != nil {
		tier.Lacks(t, "%v (`make test-all` installs it)", err)
	}
	list := exec.CommandContext(t.Context(), python, "-B", "-c", listPythonNames)
	list.Env, list.Stderr = append(os.Environ(), "PYTHONPATH=../../clients/python/src"), t.Output()
	names, err := list.Output()
	fleettest.Must(t, err)
	compare(t, "python.txt", strings.Split(strings.TrimSpace(string(names)), "\n"))
}
