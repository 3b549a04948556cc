package python

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// untidy matches what Python only prints: a leaked socket, or a failure in the background.
var untidy = regexp.MustCompile(`ResourceWarning|never awaited|never retrieved|Exception in|Ran 0 tests`)

func TestThePackagesOwnTests(t *testing.T) {
	w, authority := newWorld(t, testPolicies), accesstest.NewAuthority(t)
	own := authority.Issue("check", time.Hour)
	secure := w.startAgent(t, access.Config{
		CertFile: own.CertFile, KeyFile: own.KeyFile, CAFile: authority.File, TokensFile: accesstest.File(t, "check "+token+"\n"),
	})
	env := []string{"AGENT=" + w.agent, "SECURE_AGENT=" + secure, "TOKEN=" + token, "CA=" + authority.File, "CERT=" + own.CertFile, "KEY=" + own.KeyFile}
	output := w.run(t, w.inCheckout("unittest", env, "-X", "dev", "-m", "unittest", "discover", "-s", filepath.Join(w.project, "tests")))
	if untidy.MatchString(output) {
		t.Error(output)
	}
}

func TestTheWheelInstallsElsewhereAndMakesACheck(t *testing.T) {
	w, dir := newWorld(t, testPolicies), t.TempDir()
	python := func(path string, args ...string) string {
		return w.run(t, fleet.Spec{Name: "python", Path: path, Args: append([]string{"-I", "-B"}, args...), Dir: dir})
	}
	installed := filepath.Join(dir, "venv/bin/python")
	python(w.python, "-m", "pip", "--isolated", "wheel", "--no-index", "--no-build-isolation", w.project)
	python(w.python, "-m", "venv", "--without-pip", "venv")
	python(w.python, "-m", "pip", "--isolated", "--python", installed, "install", "--no-index", "--find-links", ".", "tranche-client")

	output := python(installed, "-c", `
import importlib.resources, sys, tranche
with tranche.Client(sys.argv[1], timeout=30) as client:
    print(client.check("api", "acme").remaining, (importlib.resources.files(tranche) / "py.typed").is_file(), tranche.__file__)`, w.agent)
	if !strings.HasPrefix(output, "2 True ") || !strings.Contains(output, "/venv/") {
		t.Errorf("the installed package printed %q", output)
	}
}

func TestTheManualsExamplesRunOnThePoliciesOfTrancheDev(t *testing.T) {
	sample, err := os.ReadFile("../../internal/daemon/dev/policies.yaml")
	fleettest.Must(t, err)
	w := newWorld(t, string(sample))
	page, err := os.ReadFile("../../docs/python.md")
	fleettest.Must(t, err)
	examples := regexp.MustCompile("(?s)```python\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	if len(examples) == 0 {
		t.Fatal("the page has no examples")
	}
	var program string
	for _, example := range examples {
		program += example[1]
	}
	program = strings.ReplaceAll(program, `"http://127.0.0.1:7411"`, `"`+w.agent+`", timeout=30`)
	w.run(t, w.inCheckout("examples", nil, "-c", program))
}
