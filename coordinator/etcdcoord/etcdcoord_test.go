package etcdcoord_test

import (
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/coordtest"
	"github.com/tranche/tranche/coordinator/etcdcoord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/store/shelf"
	"github.com/tranche/tranche/internal/testkit/committest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/shelftest"
)

func open(t *testing.T, url string) *etcdcoord.Coordinator {
	t.Helper()
	coord, err := etcdcoord.Open(t.Context(), url)
	fleettest.Must(t, err)
	t.Cleanup(func() { fleettest.Must(t, coord.Close()) })
	return coord
}

func dial(t *testing.T, etcd *fleet.Etcd) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(clientv3.Config{Endpoints: etcd.Addrs(), Logger: zap.NewNop()})
	fleettest.Must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// done ends the test if a call to etcd failed.
func done[Response any](_ Response, err error) func(*testing.T) {
	return func(t *testing.T) {
		t.Helper()
		fleettest.Must(t, err)
	}
}

func wantRefusal(t *testing.T, url, text string) error {
	t.Helper()
	_, err := etcdcoord.Open(t.Context(), url)
	if err == nil || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("%s: got error %v, want one that says %q and hides the password", url, err, text)
	}
	return err
}

// These checks break nothing, so they share a server, with a prefix each.
func TestOnOneServer(t *testing.T) {
	etcd := fleettest.New(t).Etcd(1)
	client := dial(t, etcd)
	count := func(t *testing.T, prefix string) int {
		found, err := client.Get(t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
		fleettest.Must(t, err)
		return int(found.Count)
	}

	t.Run("conformance", func(t *testing.T) {
		coordtest.Run(t, func(t *testing.T) coordinator.Backend { return open(t, etcd.URL()+"/conformance") })
	})
	stores := 0
	committest.Run(t, func(t *testing.T) committest.Store {
		stores++
		// The longest prefix allowed.
		prefix := fmt.Sprintf("/%054d", stores)
		return committest.Store{
			Open:    func() coordinator.Backend { return open(t, etcd.URL()+prefix) },
			Entries: func() int { return count(t, prefix+"/ledgers/") },
			Notes:   func() int { return count(t, prefix+"/notes/") },
			Erase:   func() { done(client.Delete(t.Context(), prefix, clientv3.WithPrefix()))(t) },
			SetVersions: func(version byte) {
				found, err := client.Get(t.Context(), prefix+"/ledgers/", clientv3.WithPrefix())
				fleettest.Must(t, err)
				for _, entry := range found.Kvs {
					if rest, ok := strings.CutPrefix(string(entry.Value), "\x01"); ok {
						done(client.Put(t.Context(), string(entry.Key), string([]byte{version})+rest))(t)
					}
				}
			},
		}
	})
	t.Run("a newer layout is refused", func(t *testing.T) {
		done(client.Put(t.Context(), "/newer/header", "\x02{}"))(t)
		if err := wantRefusal(t, etcd.URL()+"/newer", "header version 2"); !errors.Is(err, coordinator.ErrNewerFormat) {
			t.Errorf("%v does not wrap ErrNewerFormat", err)
		}
	})
	load := func(t *testing.T, fixture string) {
		text, err := os.ReadFile(fixture)
		fleettest.Must(t, err)
		var stored map[string][]byte
		fleettest.Must(t, json.Unmarshal(text, &stored))
		for key, value := range stored {
			done(client.Put(t.Context(), key, string(value)))(t)
		}
	}
	t.Run("the fixture of layout 1 opens", func(t *testing.T) {
		load(t, "testdata/layout1.json")
		committest.CheckFixture(t, open(t, etcd.URL()))
	})
	t.Run("the fixture of level 2 opens", func(t *testing.T) {
		load(t, "testdata/level2.json")
		committest.CheckSeats(t, open(t, etcd.URL()+"/level2"))
	})
	t.Run("shelves", func(t *testing.T) { shelftest.Run(t, open(t, etcd.URL()+"/"+strings.Repeat("s", 54))) })
	t.Run("shelves need an upgrade", func(t *testing.T) { shelftest.RunUpgrade(t, open(t, etcd.URL()+"/upgraded")) })
	t.Run("shelves go back after a deletion", func(t *testing.T) {
		coord := open(t, etcd.URL()+"/emptied")
		shelftest.RunEmptied(t, coord, func() { done(client.Delete(t.Context(), "/emptied/", clientv3.WithPrefix()))(t) })
		committest.Fenced(t, coord)
	})
	loadLines := func(t *testing.T, fixture string) {
		// JSON cannot hold these keys, so each line is a quoted key and value.
		text, err := os.ReadFile(fixture)
		fleettest.Must(t, err)
		for line := range strings.Lines(string(text)) {
			var key, value string
			done(fmt.Sscanf(line, "%q %q", &key, &value))(t)
			done(client.Put(t.Context(), key, value))(t)
		}
	}
	t.Run("the fixture of stocks opens", func(t *testing.T) {
		loadLines(t, "testdata/stocks.txt")
		committest.CheckStocks(t, open(t, etcd.URL()+"/stocks"))
	})
	t.Run("the fixture of shelves opens", func(t *testing.T) {
		loadLines(t, "testdata/shelves.txt")
		coord := open(t, etcd.URL()+"/shelves")
		done(coord.Lease(t.Context(), coordinator.Batch{}))(t) // It deletes whatever has expired.
		shelftest.CheckFixture(t, shelf.Of(coord))
		done(client.Put(t.Context(), "/shelves/ledgers/shelves/newer", "\x02"))(t)
		shelftest.CheckNewer(t, shelf.Of(coord), "newer")
	})
	t.Run("notes outlive a lost lease", func(t *testing.T) {
		coord := open(t, etcd.URL()+"/leases")
		post := coordinator.Exchange{Topic: "topic", LifetimeMs: 600_000, Post: []coordinator.Note{{Name: "name"}}}
		done(coord.Exchange(t.Context(), post))(t)
		found, err := client.Get(t.Context(), "/leases/notes/", clientv3.WithPrefix())
		fleettest.Must(t, err)
		done(client.Revoke(t.Context(), clientv3.LeaseID(found.Kvs[0].Lease)))(t)
		done(coord.Exchange(t.Context(), post))(t)
	})
}

func TestPollingAShelfWritesNothing(t *testing.T) {
	etcd := fleettest.New(t).Etcd(1)
	client, shelves := dial(t, etcd), shelf.Of(open(t, etcd.URL()))
	logged := func() uint64 {
		status, err := client.Status(t.Context(), etcd.Addrs()[0])
		fleettest.Must(t, err)
		return status.RaftIndex
	}
	shelftest.FillFixture(t, shelves)
	const polls = 50
	before := logged()
	for range polls {
		_, _, err := shelves.Get(t.Context(), "keys", []string{"alice"})
		fleettest.Must(t, err)
	}
	// A new cluster logs a few entries of its own, such as its version.
	if entries := logged() - before; entries > polls/10 {
		t.Errorf("%d polls added %d entries to etcd's log", polls, entries)
	}
}

func TestPassword(t *testing.T) {
	f := fleettest.New(t)
	etcd := f.Etcd(1, "--bcrypt-cost", "4")
	admin, ctx := dial(t, etcd), t.Context()
	const password = "hunter2/?@#%"
	done(admin.UserAdd(ctx, "root", "root"))(t)
	done(admin.UserGrantRole(ctx, "root", "root"))(t)
	done(admin.RoleAdd(ctx, "tranche"))(t)
	done(admin.RoleGrantPermission(ctx, "tranche", "/tranche/", clientv3.GetPrefixRangeEnd("/tranche/"), clientv3.PermissionType(clientv3.PermReadWrite)))(t)
	done(admin.UserAdd(ctx, "tranche", password))(t)
	done(admin.UserGrantRole(ctx, "tranche", "tranche"))(t)
	done(admin.AuthEnable(ctx))(t)

	addr := etcd.Nodes[0].Addr
	right := "etcd://" + url.UserPassword("tranche", password).String() + "@" + addr
	_ = wantRefusal(t, "etcd://tranche:hunter2@"+addr, "authentication failed")
	_ = wantRefusal(t, right+"/elsewhere", "permission denied")
	coord := open(t, right)
	coordtest.Run(t, func(*testing.T) coordinator.Backend { return coord })

	// A restart forgets every token.
	committest.Granted(t, coord, committest.Need("key", 1, 60), 60)
	node := etcd.Nodes[0]
	node.Kill()
	f.Must(node.Relaunch())
	committest.Granted(t, coord, committest.Need("key", 2, 60), 40)
}

func TestMutualTLS(t *testing.T) {
	f := fleettest.New(t)
	certificate := func() transport.TLSInfo {
		files, err := transport.SelfCert(zap.NewNop(), t.TempDir(), []string{"127.0.0.1:0"}, 1, x509.ExtKeyUsageClientAuth)
		f.Must(err)
		return files
	}
	server, client, stranger := certificate(), certificate(), certificate()
	secure, err := f.Addr()
	f.Must(err)
	node := f.Etcd(1).Nodes[0]
	node.SetArgs(append(node.Args(), "--listen-client-urls", "http://"+node.Addr+",https://"+secure, "--client-cert-auth",
		"--cert-file", server.CertFile, "--key-file", server.KeyFile, "--trusted-ca-file", client.CertFile)...)
	f.Must(node.Restart(t.Context()))

	address := func(authority, identity transport.TLSInfo) string {
		files := url.Values{"tls_ca": {authority.CertFile}, "tls_cert": {identity.CertFile}, "tls_key": {identity.KeyFile}}
		return "etcd://" + secure + "?" + files.Encode()
	}
	fleettest.Eventually(t, committest.Patience, fleet.Listening(secure))
	committest.Granted(t, open(t, address(server, client)), committest.Need("key", 1, 1), 1)
	_ = wantRefusal(t, address(stranger, client), "unknown authority")
	_ = wantRefusal(t, address(server, stranger), secure)
	_ = wantRefusal(t, "etcd://"+secure+"?tls=true", "certificate")
}

func TestBadURLs(t *testing.T) {
	for url, want := range map[string]string{
		"http://u:hunter2@127.0.0.1":                  "must begin with etcd://",
		"etcd://":                                     "names no host",
		"etcd://127.0.0.1,":                           "host 2 is not",
		"etcd://u:hunter2":                            "host 1 is not",
		"etcd://hunter2@127.0.0.1":                    "both a user and a password",
		"etcd://u:a/hunter2@127.0.0.1":                "percent-encode",
		"etcd://u:hunter2@127.0.0.1?compaction=off":   `unknown parameter "compaction"`,
		"etcd://u:hunter2@127.0.0.1?compact=never":    "true or false",
		"etcd://127.0.0.1?tls_ca=":                    "names no file",
		"etcd://127.0.0.1?tls_ca=absent.pem":          "absent.pem",
		"etcd://127.0.0.1?tls_cert=a.pem":             "both tls_cert and tls_key",
		"etcd://127.0.0.1?tls=false&tls_ca=a.pem":     "tls=false",
		"etcd://127.0.0.1/" + strings.Repeat("p", 55): "the limit is 55",
	} {
		if err := wantRefusal(t, url, want); !errors.Is(err, coordinator.ErrInvalid) {
			t.Errorf("%s: %v does not wrap ErrInvalid", url, err)
		}
	}
}
