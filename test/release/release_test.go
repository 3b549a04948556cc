//go:build release

package release

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const module, version = "github.com/tranche/tranche", "v0.99.0"

// bench runs programs in a directory outside the checkout.
type bench struct {
	*fleettest.Fleet
	t             *testing.T
	checkout, dir string
}

func newBench(t *testing.T) *bench {
	b := &bench{Fleet: fleettest.New(t), t: t}
	var err error
	b.checkout, err = fleet.ModuleRoot()
	b.Must(err)
	b.dir, err = b.Dir("release")
	b.Must(err)
	return b
}

func (b *bench) spec(program string, args ...string) fleet.Spec {
	path, err := fleet.Find(program)
	b.Must(err)
	return fleet.Spec{Name: filepath.Base(program), Path: path, Args: args, Dir: b.dir}
}

func (b *bench) output(spec fleet.Spec) string {
	b.t.Helper()
	output, err := b.Run(b.t.Context(), spec)
	b.Must(err)
	return strings.TrimSpace(output)
}

func (b *bench) run(program string, args ...string) string {
	b.t.Helper()
	return b.output(b.spec(program, args...))
}

// wantCheck starts a Raft coordinator and an agent, and asks them for a decision. The command
// function says how one of the three programs is run.
func (b *bench) wantCheck(policies string, command func(program string, args ...string) fleet.Spec) (daemons []*fleet.Process) {
	for _, program := range []string{"coordinatord", "regionagent", "tranche"} {
		if got := b.output(command(program, "--version")); !strings.HasSuffix(got, " "+version) {
			b.t.Errorf("%s --version prints %q, want %s", program, got, version)
		}
	}
	coordinator, err := b.Addr()
	b.Must(err)
	agent, err := b.Addr()
	b.Must(err)
	for _, spec := range []fleet.Spec{
		command("coordinatord", "--listen", coordinator, "--policies", policies),
		command("regionagent", "--listen", agent, "--region", "us-east", "--coordinator", "http://"+coordinator),
	} {
		daemon, err := b.Launch(spec)
		b.Must(err)
		daemons = append(daemons, daemon)
	}
	fleettest.Eventually(b.t, 2*time.Minute, fleet.Answering("http://"+agent+"/readyz"))
	fleettest.Eventually(b.t, 2*time.Minute, func(ctx context.Context) error {
		answer, err := b.Run(ctx, command("tranche", "check", "api", "free:me", "--agent", "http://"+agent))
		if err == nil && !strings.HasPrefix(answer, "allowed") {
			err = fmt.Errorf("the answer is %q", answer)
		}
		b.t.Log(answer)
		return err
	})
	return daemons
}

func (b *bench) programsIn(dir string) func(string, ...string) fleet.Spec {
	return func(program string, args ...string) fleet.Spec { return b.spec(filepath.Join(dir, program), args...) }
}

func TestTheArchiveServesACheck(t *testing.T) {
	b := newBench(t)
	b.run("make", "-C", b.checkout, "dist", "VERSION="+version, "PLATFORMS="+runtime.GOOS+"/"+runtime.GOARCH)
	sums := b.spec("sha256sum", "--check", "SHA256SUMS")
	sums.Dir = filepath.Join(b.checkout, "dist")
	b.output(sums)
	name := strings.Join([]string{"tranche", version, runtime.GOOS, runtime.GOARCH}, "_")
	b.run("tar", "-xzf", filepath.Join(sums.Dir, name+".tar.gz"))
	b.wantCheck(name+"/deploy/compose/policies.yaml", b.programsIn(filepath.Join(b.dir, name)))
}

// It installs the last commit, from a clone that stands in for the public repository.
func TestGoInstallServesACheck(t *testing.T) {
	b := newBench(t)
	clone, bin := filepath.Join(b.dir, "tranche.git"), filepath.Join(b.dir, "bin")
	b.run("git", "clone", "--quiet", "--bare", "--no-tags", b.checkout, clone)
	b.run("git", "-C", clone, "tag", version)
	b.run("go", "-C", b.checkout, "mod", "download")
	install := b.spec("go", "install", module+"/cmd/...@latest")
	install.Env = []string{
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + clone + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		// The made-up version stays out of the user's module cache, which only supplies the dependencies.
		"GOPRIVATE=" + module, "GOMODCACHE=" + filepath.Join(b.dir, "modules"), "GOSUMDB=off",
		"GOPROXY=file://" + b.run("go", "env", "GOMODCACHE") + "/cache/download",
		// These match the archive's build, so that the two share compiled packages.
		"CGO_ENABLED=0", "GOFLAGS=-trimpath -modcacherw", "GOBIN=" + bin,
	}
	b.output(install)
	b.Must(os.WriteFile(filepath.Join(b.dir, "policies.yaml"), []byte("policies: [{name: api, limit: 100, window: 1m}]"), 0o600))
	b.wantCheck("policies.yaml", b.programsIn(bin))
}
