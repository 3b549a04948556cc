package main

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/accesstest"
)

func TestAnAuthorityWithoutACertificateNeverPassesForAGuard(t *testing.T) {
	config := access.Config{CAFile: accesstest.NewAuthority(t).File}
	var logged strings.Builder
	log := slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelWarn}))

	plain := options{access: config, coordinators: "http://127.0.0.1:7400"}
	if err := plain.loadCredentials(log); err == nil || !strings.Contains(err.Error(), "--tls-ca needs --tls-cert") {
		t.Errorf("with no use for the authority: %v", err)
	}
	vouched := options{access: config, caller: access.Caller{CAFile: config.CAFile}, coordinators: "https://127.0.0.1:7400"}
	if err := vouched.loadCredentials(log); err == nil || !strings.Contains(err.Error(), "--tls-ca needs --tls-cert") {
		t.Errorf("with --coordinator-ca to vouch for the coordinator: %v", err)
	}
	secure := options{access: config, coordinators: "https://127.0.0.1:7400"}
	if err := secure.loadCredentials(log); err != nil || !strings.Contains(logged.String(), "--tls-ca does not guard this agent") {
		t.Errorf("with a coordinator to vouch for: %v, and the warnings %q", err, &logged)
	}
}

func TestATrustedProxyThatIsNoAddressIsRefusedByName(t *testing.T) {
	cmd := command()
	cmd.SetArgs([]string{"--region", "east", "--trusted-proxies", "10.0.0.0/8,proxy.internal"})
	cmd.SilenceUsage, cmd.SilenceErrors = true, true
	if err := cmd.Execute(); err == nil || !strings.Contains(err.Error(), `--trusted-proxies: "proxy.internal" is not an IP address`) {
		t.Errorf("got %v", err)
	}
}
