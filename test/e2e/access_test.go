package e2e

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	_ "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3" // registers its descriptors
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/dial"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// Every token holds accessSecret, which must appear in no output.
const accessSecret = "-s3cret-s3cret"

var accessRoles = []string{"check", "lease", "read", "support", "admin"}

// The roles that a method lets in. They are written out here, apart from the code that decides.
const (
	checkers   = "check lease admin"
	leasers    = "lease admin"
	readers    = "read support admin"
	supporters = "support admin"
	admins     = "admin"
	everyRole  = "check lease read support admin"
)

const envoyMethod = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"

var methodsByRoles = map[string]map[string]string{
	checkers: {"LimiterService": "Check CheckAll CheckBatch Reserve Settle Debit Acquire Renew Release"},
	leasers: {
		"CoordinatorService": "Lease WatchSeats Exchange ExchangeAll WatchPolicies GetPolicies WatchKeys",
		"DenialService":      "ReportDenials",
		"UsageService":       "ReportUsage",
	},
	readers: {
		"AdminService": "Status Explain Top", "RaftService": "Members", "KeyService": "GetKey ExportKeys Audit",
		"DenialService": "Throttled", "UsageService": "Usage", "PolicyService": "Diff Revisions",
	},
	supporters: {"KeyService": "SetKey LimitKey GrantKey ResetKey BlockKey UnblockKey ClearKey ImportKeys"},
	admins: {
		"AdminService": "Fence Upgrade", "RaftService": "AddMember RemoveMember TransferLeadership Backup Restore",
		"PolicyService": "Apply Rollback",
	},
}

// accessFleet is three Raft coordinators and an agent, with TLS, client
// certificates and tokens on every port.
type accessFleet struct {
	*fleettest.Fleet
	t                             *testing.T
	authority                     *accesstest.Authority
	coordinatorFiles, agentFiles  access.Caller
	coordinators                  []string
	agentAddr, envoyAddr, outputs string
}

func startAccessFleet(t *testing.T) *accessFleet {
	f := &accessFleet{Fleet: fleettest.New(t), t: t, authority: accesstest.NewAuthority(t)}
	f.coordinatorFiles, f.agentFiles = f.authority.Issue("admin", time.Hour), f.authority.Issue("lease", time.Hour)
	tokens := "admin expired" + accessSecret + " 2020-01-01T00:00:00Z\n"
	for _, role := range accessRoles {
		tokens += role + " " + role + accessSecret + "\n"
	}
	tokens += "support named" + accessSecret + " name=alice\n"
	tokensFile := accesstest.File(t, tokens)
	launch := func(name, path string, own access.Caller, args ...string) {
		args = append(args, "--tls-cert", own.CertFile, "--tls-key", own.KeyFile, "--tls-ca", own.CAFile, "--tokens-file", tokensFile, "--log-level", "debug")
		_, err := f.Launch(fleet.Spec{Name: name, Path: path, Args: args})
		f.Must(err)
	}
	addr := func() string {
		addr, err := f.Addr()
		f.Must(err)
		return addr
	}
	policies := accesstest.File(t, "policies: [{name: api, limit: 1e12, window: 3650d, mode: strict}]")
	peers := fmt.Sprintf("a=%s,b=%s,c=%s", addr(), addr(), addr())
	for _, id := range []string{"a", "b", "c"} {
		listen := addr()
		f.coordinators = append(f.coordinators, listen)
		launch("coordinatord", binaries.Coordinatord, f.coordinatorFiles, "--listen", listen, "--policies", policies,
			"--data-dir", "data-"+id, "--node-id", id, "--raft-peers", peers, "--raft-election-timeout", "1s")
	}
	f.agentAddr, f.envoyAddr = addr(), addr()
	launch("agent", binaries.Regionagent, f.agentFiles, "--listen", f.agentAddr, "--envoy-listen", f.envoyAddr, "--region", "east", "--trusted-proxies", "127.0.0.1, 10.0.0.0/8",
		"--coordinator", "https://"+strings.Join(f.coordinators, ",https://"), "--coordinator-timeout", "10s")
	for _, addr := range append([]string{f.agentAddr}, f.coordinators...) {
		fleettest.Eventually(t, patience, func(context.Context) error { return f.get(f.anonymous(), "https://"+addr+"/readyz", http.StatusOK) })
	}
	return f
}

func (f *accessFleet) anonymous() access.Caller { return access.Caller{CAFile: f.authority.File} }

func (f *accessFleet) withToken(name string) access.Caller {
	return access.Caller{CAFile: f.authority.File, TokenFile: accesstest.File(f.t, name+accessSecret+"\n")}
}

func (f *accessFleet) credentials(caller access.Caller) dial.Credentials {
	loaded, err := caller.Load(slog.New(slog.DiscardHandler))
	f.Must(err)
	return loaded
}

func (f *accessFleet) get(caller access.Caller, url string, wantStatus int) error {
	client := dial.Client(f.credentials(caller))
	defer client.CloseIdleConnections()
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	f.outputs += string(body)
	if response.StatusCode != wantStatus {
		return fmt.Errorf("%s: %s, want %d", url, response.Status, wantStatus)
	}
	return err
}

// rpc calls a method of any shape with a malformed message, so that a call that is let in does nothing.
func (f *accessFleet) rpc(caller access.Caller, addr, method string) codes.Code {
	loaded, ctx := f.credentials(caller), f.t.Context()
	if loaded.Token != nil {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+loaded.Token())
	}
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(credentials.NewTLS(loaded.TLS())))
	f.Must(err)
	defer conn.Close()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err == nil {
		malformed := &emptypb.Empty{}
		malformed.ProtoReflect().SetUnknown([]byte{0xff})
		_, _ = stream.SendMsg(malformed), stream.CloseSend() // A refusal shows in the answer.
		err = stream.RecvMsg(&emptypb.Empty{})
	}
	f.outputs += fmt.Sprintln(err)
	return status.Code(err)
}

func TestAccess(t *testing.T) {
	f := startAccessFleet(t)
	t.Run("every RPC refuses a missing, wrong, expired or weak credential", f.checkEveryRPC)
	t.Run("so does every page but the probes", f.checkPages)
	t.Run("/auth takes a proxy's token or certificate", f.checkAuth)
	t.Run("the tool shows its credentials", f.checkTool)
	t.Run("the audit trail names each credential", f.checkAudit)
	t.Run("certificates rotate under load with no failed call", f.checkRotation)
	for _, p := range f.Processes() {
		f.outputs += p.Log()
	}
	if strings.Contains(f.outputs, accessSecret) || strings.Contains(f.outputs, "PRIVATE KEY") {
		t.Error("a log, an error or a page shows a secret")
	}
}

func (f *accessFleet) checkEveryRPC(t *testing.T) {
	type place struct{ addr, roles string }
	places := map[string]place{envoyMethod: {f.envoyAddr, checkers}}
	for roles, services := range methodsByRoles {
		at := place{f.coordinators[0], roles}
		if roles == checkers {
			at.addr = f.agentAddr
		}
		for service, methods := range services {
			for method := range strings.FieldsSeq(methods) {
				places["tranche.v1."+service+"/"+method] = at
			}
		}
	}
	foreign := accesstest.NewAuthority(t).Issue("admin", time.Hour)
	foreign.CAFile = f.authority.File
	unknown := map[string]access.Caller{"none": f.anonymous(), "a wrong token": f.withToken("wrong"), "an expired token": f.withToken("expired")}
	unverified := map[string]access.Caller{"a foreign certificate": foreign, "an expired certificate": f.authority.Issue("admin", -time.Hour)}
	holders := map[string][]access.Caller{}
	for _, role := range accessRoles {
		holders[role] = []access.Caller{f.withToken(role), f.authority.Issue(role, time.Hour)}
	}
	walk := func(at place, method string) {
		expect := func(name string, caller access.Caller, want ...codes.Code) {
			if got := f.rpc(caller, at.addr, method); !slices.Contains(want, got) {
				t.Errorf("%s with %s: %v, want %v", method, name, got, want)
			}
		}
		for name, caller := range unknown {
			expect(name, caller, codes.Unauthenticated)
		}
		for name, caller := range unverified {
			// The handshake fails, unless the client holds the certificate back.
			expect(name, caller, codes.Unavailable, codes.Unauthenticated)
		}
		for _, role := range accessRoles {
			for _, caller := range holders[role] {
				// Every certificate may check, whatever else it names.
				if strings.Contains(at.roles, role) || caller.CertFile != "" && at.roles == checkers {
					expect("the role "+role, caller, codes.InvalidArgument, codes.Internal)
				} else {
					expect("the role "+role, caller, codes.PermissionDenied)
				}
			}
		}
	}
	protoregistry.GlobalFiles.RangeFiles(func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				method := fmt.Sprintf("%s/%s", service.FullName(), service.Methods().Get(j).Name())
				if at, listed := places[method]; listed {
					walk(at, "/"+method)
				} else if strings.HasPrefix(method, "tranche.") {
					t.Errorf("add %s to this test, with the roles that may call it", method)
				}
				delete(places, method)
			}
		}
		return true
	})
	if len(places) > 0 {
		t.Errorf("no descriptors were found for %v", places)
	}
	for _, addr := range []string{f.agentAddr, f.coordinators[0]} {
		for _, version := range []string{"v1", "v1alpha"} {
			walk(place{addr, everyRole}, "/grpc.reflection."+version+".ServerReflection/ServerReflectionInfo")
		}
		if got := f.rpc(f.anonymous(), addr, "/grpc.health.v1.Health/Check"); got != codes.InvalidArgument {
			t.Errorf("a health probe with no credential: %v", got)
		}
	}
}

func (f *accessFleet) checkPages(t *testing.T) {
	for _, addr := range []string{f.agentAddr, f.coordinators[0]} {
		fleettest.Must(t, errors.Join(
			f.get(f.anonymous(), "https://"+addr+"/healthz", http.StatusOK),
			f.get(f.anonymous(), "https://"+addr+"/metrics", http.StatusUnauthorized),
			f.get(f.withToken("check"), "https://"+addr+"/metrics", http.StatusOK),
			f.get(f.withToken("read"), "https://"+addr+"/metrics", http.StatusOK),
			f.get(f.withToken("support"), "https://"+addr+"/debug/pprof/", http.StatusForbidden),
			f.get(f.withToken("lease"), "https://"+addr+"/debug/pprof/", http.StatusForbidden),
			f.get(f.withToken("admin"), "https://"+addr+"/debug/pprof/", http.StatusOK),
			f.get(f.withToken("admin"), "https://"+addr+"/debug/pprof/cmdline", http.StatusNotFound),
		))
	}
	for role, want := range map[string]int{"lease": http.StatusForbidden, "read": http.StatusOK, "support": http.StatusOK} {
		fleettest.Must(t, f.get(f.withToken(role), "https://"+f.coordinators[0]+"/", want))
	}
}

func (f *accessFleet) checkAuth(t *testing.T) {
	auth := func(caller access.Caller, token string) int {
		client := dial.Client(f.credentials(caller))
		defer client.CloseIdleConnections()
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+f.agentAddr+"/auth?policy=api", nil)
		fleettest.Must(t, err)
		request.Header = http.Header{access.TokenHeader: {token + accessSecret}, "X-Forwarded-For": {"192.0.2.7, 10.0.0.1"}}
		response, err := client.Do(request)
		fleettest.Must(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		fleettest.Must(t, err)
		f.outputs += string(body)
		return response.StatusCode
	}
	for token, want := range map[string]int{"check": 204, "lease": 204, "admin": 204, "read": 403, "support": 403, "expired": 401, "unknown": 401} {
		if got := auth(f.anonymous(), token); got != want {
			t.Errorf("the %s token got %d, want %d", token, got, want)
		}
	}
	// A proxy with a certificate may pass on whatever its client put in the token's header.
	if got := auth(f.authority.Issue("check", time.Hour), "unknown"); got != http.StatusNoContent {
		t.Errorf("a certificate got %d", got)
	}
	fleettest.Must(t, f.get(f.withToken("check"), "https://"+f.agentAddr+"/auth?policy=api", http.StatusUnauthorized))
	limiter := tranchev1connect.NewLimiterServiceClient(dial.Client(f.credentials(f.withToken("check"))), "https://"+f.agentAddr)
	decision, err := limiter.Check(t.Context(), &tranchev1.CheckRequest{Policy: "api", Key: "192.0.2.7"})
	if charged := decision.GetLimit() - decision.GetRemaining(); err != nil || charged != 5 {
		t.Errorf("the forwarded address was charged %d, want 4 and this check: %v", charged, err)
	}
}

func (f *accessFleet) checkAudit(t *testing.T) {
	keys := func(caller access.Caller) tranchev1connect.KeyServiceClient {
		return tranchev1connect.NewKeyServiceClient(dial.Client(f.credentials(caller)), "https://"+f.coordinators[0])
	}
	hash := sha256.Sum256([]byte("support" + accessSecret))
	for want, caller := range map[string]access.Caller{
		"support token alice":                            f.withToken("named"),
		fmt.Sprintf("support token sha256:%x", hash[:3]): f.withToken("support"),
		"check+support certificate CN=test,OU=support":   f.authority.Issue("support", time.Hour),
	} {
		_, err := keys(caller).BlockKey(t.Context(), &tranchev1.BlockKeyRequest{Key: want})
		fleettest.Must(t, err)
		trail, err := keys(f.withToken("read")).Audit(t.Context(), &tranchev1.AuditRequest{Key: want})
		fleettest.Must(t, err)
		if f.outputs += trail.String(); len(trail.Entries) != 1 || trail.Entries[0].Caller != want {
			t.Errorf("the trail is %v, want one entry by %q", trail, want)
		}
	}
}

func (f *accessFleet) checkTool(t *testing.T) {
	certified := f.authority.Issue("read", time.Hour)
	coordinator, agent := "--coordinator=https://"+f.coordinators[1], "--agent=https://"+f.agentAddr
	for want, args := range map[string][]string{
		"leader":                 {"status", coordinator, "--tls-cert", certified.CertFile, "--tls-key", certified.KeyFile},
		"allowed":                {"check", "api", "k", agent, "--token-file", f.withToken("check").TokenFile},
		"needs the admin role":   {"fence", coordinator, "--token-file", f.withToken("lease").TokenFile},
		"needs the support role": {"key", "block", "k", coordinator, "--token-file", f.withToken("read").TokenFile},
		"token has expired":      {"status", coordinator, "--token-file", f.withToken("expired").TokenFile},
	} {
		output, _ := f.Run(t.Context(), fleet.Spec{Name: "tranche", Path: binaries.Tranche, Args: append(args, "--tls-ca", f.authority.File)})
		if !strings.Contains(output, want) {
			t.Errorf("tranche %v lacks %q:\n%s", args, want, output)
		}
	}
}

// checkRotation renews every certificate, and goes on until one that was replaced has expired.
// The policy is strict, so each check crosses every hop.
func (f *accessFleet) checkRotation(t *testing.T) {
	const lifetime = 8 * time.Second
	own := f.authority.Issue("check", lifetime)
	expiry := time.Now().Add(lifetime)
	lasting, fresh := dial.Client(f.credentials(own)), dial.Client(f.credentials(own))
	served := map[string]bool{}
	for calls := 0; time.Since(expiry) < time.Second; calls++ {
		if calls%20 == 1 {
			f.authority.Renew(own, "check", time.Hour)
			f.authority.Renew(f.agentFiles, "lease", time.Minute)
			f.authority.Renew(f.coordinatorFiles, "admin", time.Minute)
		}
		for _, client := range []*http.Client{lasting, fresh} {
			decision, err := fleet.Client{URL: "https://" + f.agentAddr, HTTP: client}.Check(t.Context(), fleet.Check{Policy: "api", Key: "k", Cost: 1})
			if err != nil || !decision.Allowed {
				t.Fatalf("call %d: %+v, %v", calls, decision, err)
			}
		}
		for _, addr := range []string{f.agentAddr, f.coordinators[0]} {
			response, err := fresh.Get("https://" + addr + "/healthz")
			fleettest.Must(t, err)
			served[response.TLS.PeerCertificates[0].SerialNumber.String()] = true
			response.Body.Close()
		}
		fresh.CloseIdleConnections()
		fleettest.Must(t, fleet.Sleep(t.Context(), 10*time.Millisecond))
	}
	if len(served) < 4 {
		t.Errorf("the two daemons served only %d certificates", len(served))
	}
}
