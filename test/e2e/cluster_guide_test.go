package e2e

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

var (
	shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")
	guidePort  = regexp.MustCompile(`\b7[45]\d\d\b`)
)

// The page's blocks run as one script, on free ports.
func TestTheClusterGuide(t *testing.T) {
	f := fleettest.New(t)
	// If a command fails, the daemons must not outlive the script.
	script := "trap 'kill -9 $(jobs -p) 2>/dev/null || true' EXIT\n"
	var blocks strings.Builder
	for _, block := range shellBlock.FindAllStringSubmatch(readRepositoryFile(t, "docs/cluster.md"), -1) {
		blocks.WriteString(block[1])
	}
	ports := map[string]string{}
	script += guidePort.ReplaceAllStringFunc(blocks.String(), func(port string) string {
		if ports[port] == "" {
			addr, err := f.Addr()
			f.Must(err)
			_, ports[port], _ = strings.Cut(addr, ":")
		}
		return ports[port]
	})

	ctx, cancel := context.WithTimeout(t.Context(), 4*patience)
	defer cancel()
	output, err := f.Run(ctx, fleet.Spec{
		Name: "guide", Path: "bash", Args: []string{"-e", "-o", "pipefail", "-c", script},
		Env: []string{
			"PATH=" + filepath.Dir(binaries.Tranche) + ":" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0",
			// A slow machine must not look like an outage or a dead leader.
			"TRANCHE_COORDINATOR_TIMEOUT=5s", "TRANCHE_RAFT_ELECTION_TIMEOUT=1s", "TRANCHE_TIMEOUT=30s",
		},
	})
	f.Must(err)
	const promised = `(?s) leader .*\{"allowed": ?true.*allowed.*denied \(over limit\).*The limit held\..* unreachable `
	if !regexp.MustCompile(promised).MatchString(output) {
		t.Errorf("the guide's output does not match %s:\n%s", promised, output)
	}
}
