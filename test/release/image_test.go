//go:build release

package release

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/tranche/tranche/internal/drill/fleet"
)

// buildah keeps its images in the test's directory. The vfs driver and chroot isolation
// need no container engine, and leave the programs on the host's loopback.
func (b *bench) buildah(args ...string) fleet.Spec {
	spec := b.spec("buildah", append([]string{"--root", filepath.Join(b.dir, "images"), "--runroot", filepath.Join(b.dir, "state"), "--storage-driver", "vfs"}, args...)...)
	spec.Env = []string{"BUILDAH_ISOLATION=chroot"}
	return spec
}

// makeGoImage stands in for the golang image, so that no registry is needed. It has this machine's
// Go, and the other files that the Dockerfile uses.
func (b *bench) makeGoImage(name string) {
	base := b.output(b.buildah("from", "scratch"))
	root := b.output(b.buildah("mount", base))
	files := []string{"/bin/sh", "/bin/mkdir", "/etc/ssl/certs/ca-certificates.crt"}
	for _, library := range regexp.MustCompile(`(/\S+) \(0x`).FindAllStringSubmatch(b.run("ldd", "/bin/sh", "/bin/mkdir"), -1) {
		files = append(files, library[1])
	}
	for _, file := range files {
		b.run("install", "-D", file, filepath.Join(root, file))
	}
	b.run("cp", "-RL", b.run("go", "env", "GOROOT"), filepath.Join(root, "goroot"))
	b.Must(os.Mkdir(filepath.Join(root, "tmp"), 0o755))
	b.output(b.buildah("config", "--env", "PATH=/goroot/bin:/bin", "--env", "GOMODCACHE=/modules", "--env", "GOCACHE=/cache", "--env", "GOPROXY=off", base))
	b.output(b.buildah("commit", "--quiet", "--rm", base, name))
}

func TestTheImageServesACheckAsUser65532(t *testing.T) {
	b := newBench(t)
	b.run("go", "-C", b.checkout, "mod", "download")
	b.makeGoImage("localhost/go")
	b.output(b.buildah("build", "--pull-never", "--build-arg", "GO_IMAGE=localhost/go", "--build-arg", "VERSION="+version,
		"--volume", b.run("go", "env", "GOMODCACHE")+":/modules:ro", "--volume", b.run("go", "env", "GOCACHE")+":/cache",
		"--tag", "localhost/tranche", b.checkout))

	policies := filepath.Join(b.checkout, "deploy", "compose") + ":/etc/tranche:ro"
	daemons := b.wantCheck("/etc/tranche/policies.yaml", func(program string, args ...string) fleet.Spec {
		container := b.output(b.buildah("from", "--pull-never", "localhost/tranche"))
		return b.buildah(append([]string{"run", "--volume", policies, container, "--", program}, args...)...)
	})
	for _, daemon := range daemons {
		pid := b.lastDescendant(daemon.PID())
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		b.Must(err)
		if !regexp.MustCompile(`(?s)^Name:\t(coordinatord|regionagent)\n.*\nUid:(\t65532){4}\nGid:(\t65532){4}\n`).Match(status) {
			t.Errorf("the process in the container is:\n%s", status)
		}
		b.Must(syscall.Kill(pid, syscall.SIGTERM))
		b.Must(daemon.Wait(t.Context()))
	}
}

// lastDescendant follows buildah's chain of helper processes to the program.
func (b *bench) lastDescendant(pid int) int {
	lists, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	b.Must(err)
	for _, list := range lists {
		children, _ := os.ReadFile(list) // A thread may have ended.
		if child, err := strconv.Atoi(strings.TrimSpace(string(children))); err == nil {
			return b.lastDescendant(child)
		}
	}
	return pid
}
