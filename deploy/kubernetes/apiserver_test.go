package kubernetes_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/tier"
)

// kubeconfig names only the test's own server, so that kubectl cannot reach a real cluster.
const kubeconfig = `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://%s", certificate-authority: apiserver.crt}}]
users: [{name: test, user: {token: %s}}]
`

// apiServer is a kube-apiserver with no controllers and no nodes: it validates and stores, and runs nothing.
type apiServer struct {
	fleet            *fleettest.Fleet
	dir, kubectlPath string
}

func startAPIServer(t *testing.T) *apiServer {
	s := &apiServer{fleet: fleettest.New(t)}
	path, err := fleet.Find("kube-apiserver")
	s.fleet.Must(err)
	s.kubectlPath, err = fleet.Find("kubectl")
	s.fleet.Must(err)
	s.dir, err = s.fleet.Dir("kubernetes")
	s.fleet.Must(err)
	port, err := s.fleet.Port()
	s.fleet.Must(err)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	s.fleet.Must(err)
	der, err := x509.MarshalECPrivateKey(key)
	s.fleet.Must(err)
	token := rand.Text()
	for name, content := range map[string]string{
		"accounts.key": string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})),
		"tokens.csv":   token + ",test,test,system:masters\n",
		"kubeconfig":   fmt.Sprintf(kubeconfig, fleet.Loopback(port), token),
	} {
		s.fleet.Must(os.WriteFile(filepath.Join(s.dir, name), []byte(content), 0o600))
	}
	_, err = s.fleet.Launch(fleet.Spec{Name: "kube-apiserver", Path: path, Dir: s.dir, Args: []string{
		"--etcd-servers=http://" + s.fleet.Etcd(1).Nodes[0].Addr,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port=" + strconv.Itoa(port), "--cert-dir=" + s.dir,
		// The reconciler refuses a loopback address.
		"--endpoint-reconciler-type=none", "--service-cluster-ip-range=192.0.2.0/24",
		"--token-auth-file=tokens.csv", "--anonymous-auth=false", "--service-account-issuer=https://127.0.0.1",
		"--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key",
	}})
	s.fleet.Must(err)
	fleettest.Eventually(t, 3*time.Minute, func(ctx context.Context) error {
		if err := fleet.Listening(fleet.Loopback(port))(ctx); err != nil {
			return err
		}
		_, err := s.kubectl(ctx, "get", "--raw=/readyz")
		return err
	})
	return s
}

func (s *apiServer) kubectl(ctx context.Context, args ...string) (string, error) {
	return s.fleet.Run(ctx, fleet.Spec{Name: "kubectl", Path: s.kubectlPath, Args: append([]string{
		"--kubeconfig=" + filepath.Join(s.dir, "kubeconfig"), "--cache-dir=" + filepath.Join(s.dir, "cache"),
	}, args...)})
}

// apply applies a copy of the manifests, in which the first old of agent.yaml has become replacement.
func (s *apiServer) apply(t *testing.T, old, replacement string, args ...string) (string, error) {
	dir := t.TempDir()
	s.fleet.Must(os.CopyFS(dir, os.DirFS(".")))
	s.fleet.Must(os.WriteFile(filepath.Join(dir, "agent.yaml"), []byte(strings.Replace(string(read(t, "agent.yaml")), old, replacement, 1)), 0o600))
	return s.kubectl(t.Context(), append([]string{"apply", "--validate=strict", "--warnings-as-errors", "-k", dir}, args...)...)
}

func TestAnAPIServerAcceptsTheManifestsUnderStrictValidation(t *testing.T) {
	tier.Long(t)
	s := startAPIServer(t)
	for _, command := range []string{"create namespace tranche", "label namespace tranche pod-security.kubernetes.io/warn=restricted"} {
		_, err := s.kubectl(t.Context(), strings.Fields(command)...)
		s.fleet.Must(err)
	}
	for _, mistake := range []struct{ old, replacement, cause string }{
		{"readinessProbe", "readynessProbe", `strict decoding error: unknown field "spec.template.spec.containers[0].readynessProbe"`},
		{"allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", `would violate PodSecurity "restricted`},
	} {
		if output, err := s.apply(t, mistake.old, mistake.replacement, "--dry-run=server"); err == nil || !strings.Contains(output, mistake.cause) {
			t.Errorf("%s gave %v:\n%s", mistake.replacement, err, output)
		}
	}
	output, err := s.apply(t, "", "")
	s.fleet.Must(err)
	for _, object := range []string{"configmap/tranche-policies", "statefulset.apps/tranche-coordinator", "deployment.apps/tranche-agent"} {
		if !strings.Contains(output, object+" created") {
			t.Errorf("%s was not created:\n%s", object, output)
		}
	}
}
