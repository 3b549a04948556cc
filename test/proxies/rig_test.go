// Package proxies_test runs nginx, Caddy and Traefik from the files in deploy.
package proxies_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/tier"
)

const token = "the-proxys-own-s3cret"

// The shipped files name these addresses, and the agent's default.
const shippedPort, shippedApplication = ":8000", "127.0.0.1:3000"

// editedRegion is the one whose proxy has its edits. The other's files are as shipped.
const editedRegion = 1

// A proxy is a program, which is also the name of its folder in deploy.
type proxy struct {
	program string
	args    []string
	// fieldsWhenAllowed says that it can add the RateLimit fields to the application's response.
	fieldsWhenAllowed bool
	// agentDown is its status when the agent cannot be reached.
	agentDown int
	// edits are pairs of old and new text: what a user might well change in the shipped files.
	edits []string
}

var proxies = []proxy{
	{"nginx", []string{"-e", "stderr", "-p", ".", "-c", "nginx.conf"}, true, http.StatusServiceUnavailable, nginxEdits},
	{"caddy", []string{"run", "--config", "Caddyfile"}, true, http.StatusBadGateway, nil},
	{"traefik", []string{"--configFile", "traefik.yaml"}, false, http.StatusInternalServerError, nil},
}

// nginxEdits add a second agent, which is down, and a location that nginx itself refuses.
var nginxEdits = []string{
	"keepalive 32;", "server unix:absent.sock max_fails=0; keepalive 32;",
	"location /api/ {", "location /private { deny all; } location /api/ {",
}

// nginxMain stands in for a system's nginx.conf, and keeps every file in the test's folder.
const nginxMain = `daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
	access_log off;
	client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
	client_max_body_size 8m;
	include tranche.conf;
}`

// A rig is one application behind a proxy and an agent in each of two regions.
type rig struct {
	proxy
	coordinator *coordinatordtest.Server
	urls        []string
	stopAgents  []func()

	mu     sync.Mutex
	served []served
}

// served is a request as the application got it.
type served struct {
	method, uri string
	header      http.Header
	bodyBytes   int64
}

func startRig(t *testing.T, p proxy, policies string) *rig {
	path, err := fleet.Find(p.program)
	fleettest.Must(t, err)
	r := &rig{proxy: p, coordinator: coordinatordtest.Start(t, policies, coordinatord.Config{})}
	application := httptest.NewServer(http.HandlerFunc(r.serve))
	t.Cleanup(application.Close)
	agents := []string{r.startAgent(t, "east"), r.startAgent(t, "west")}
	f := fleettest.New(t)
	for region, agentAddr := range agents {
		port, err := f.Port()
		f.Must(err)
		edits := []string{
			shippedPort, fmt.Sprint(":", port), shippedApplication, application.Listener.Addr().String(),
			cli.AgentAddress, agentAddr, "YOUR-CHECK-TOKEN", token,
		}
		if region == editedRegion {
			edits = append(edits, p.edits...)
		}
		dir := configure(t, f, p.program, strings.NewReplacer(edits...))
		url := "http://" + fleet.Loopback(port)
		_, err = f.Start(t.Context(), fleet.Spec{
			Name: p.program, Path: path, Args: p.args, Dir: dir, Ready: routed(url),
			Env: []string{"TRANCHE_TOKEN=" + token, "HOME=" + dir, "XDG_CONFIG_HOME=" + dir, "XDG_DATA_HOME=" + dir},
		})
		f.Must(err)
		r.urls = append(r.urls, url)
	}
	return r
}

func (r *rig) startAgent(t *testing.T, region string) (addr string) {
	trusted, err := address.ParseProxies([]string{"127.0.0.1"})
	fleettest.Must(t, err)
	a, err := agent.New(agent.Config{
		Region: region, Listen: serve.Config{Address: "127.0.0.1:0"}, TrustedProxies: trusted,
		Guard:       coordinatordtest.Guard(t, access.Config{TokensFile: accesstest.File(t, "check "+token+"\n")}),
		Coordinator: remote.Config{URLs: []string{r.coordinator.URL()}}, Timeout: coordinatordtest.Patience,
		Log: slog.New(slog.NewTextHandler(t.Output(), nil)),
	})
	fleettest.Must(t, err)
	r.stopAgents = append(r.stopAgents, coordinatordtest.Run(t, a.Run))
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error { return a.Ready() })
	return strings.TrimPrefix(a.URL(), "http://")
}

// configure copies a program's shipped files to a new folder, with other addresses and a token.
func configure(t *testing.T, f *fleettest.Fleet, program string, replacer *strings.Replacer) (dir string) {
	dir, err := f.Dir(program)
	f.Must(err)
	shipped, err := filepath.Glob(filepath.Join("..", "..", "deploy", program, "*"))
	f.Must(err)
	for _, path := range shipped {
		text, err := os.ReadFile(path)
		f.Must(err)
		accesstest.Replace(t, filepath.Join(dir, filepath.Base(path)), replacer.Replace(string(text)))
	}
	if program == "nginx" {
		accesstest.Replace(t, filepath.Join(dir, "nginx.conf"), nginxMain)
	}
	return dir
}

// routed passes once a request with no key is refused. Traefik listens before it has its routes.
func routed(url string) func(context.Context) error {
	return func(ctx context.Context) error {
		got, err := send(ctx, url, call{uri: "/api/"})
		if err == nil && got.status != http.StatusBadRequest {
			err = fmt.Errorf("a request with no key got %d %s", got.status, got.body)
		}
		return err
	}
}

func (r *rig) serve(w http.ResponseWriter, request *http.Request) {
	size, _ := io.Copy(io.Discard, request.Body) // A short body shows in the size.
	r.mu.Lock()
	defer r.mu.Unlock()
	r.served = append(r.served, served{request.Method, request.RequestURI, request.Header, size})
	fmt.Fprint(w, "served")
}

// takeServed returns the application's requests since it was last called.
func (r *rig) takeServed() (taken []served) {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken, r.served = r.served, nil
	return taken
}

// A call is a client's request. With a body it is a POST.
type call struct {
	uri, body string
	header    http.Header
	// from is the client's own address, or empty for any.
	from string
}

type reply struct {
	status int
	header http.Header
	body   string
}

func send(ctx context.Context, url string, c call) (reply, error) {
	method := http.MethodGet
	if c.body != "" {
		method = http.MethodPost
	}
	request, err := http.NewRequestWithContext(ctx, method, url+c.uri, strings.NewReader(c.body))
	if err != nil {
		return reply{}, err
	}
	if c.header != nil {
		request.Header = c.header
	}
	transport := &http.Transport{DialContext: (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(c.from)}}).DialContext}
	defer transport.CloseIdleConnections()
	response, err := transport.RoundTrip(request)
	if err != nil {
		return reply{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return reply{response.StatusCode, response.Header, string(body)}, err
}

// do sends the nth call of a series, which goes to the regions in turn.
func (r *rig) do(t *testing.T, n int, c call) reply {
	t.Helper()
	got, err := send(t.Context(), r.urls[n%len(r.urls)], c)
	fleettest.Must(t, err)
	if strings.Contains(fmt.Sprint(got), token) {
		t.Errorf("the client was shown the token: %v", got)
	}
	return got
}

// needLoopbackRange is for clients with addresses of their own, which macOS does not give out unasked.
func needLoopbackRange(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		tier.Lacks(t, "127.0.0.2 is not an address of this machine: %v", err)
	}
	fleettest.Must(t, listener.Close())
}
