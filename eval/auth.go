package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"path/filepath"

	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
)

// authRates measures /auth on warm keys, beside a handler that only answers 204.
func authRates(ctx context.Context, l *lab.Lab) error {
	return withBinaries(ctx, func(f *fleet.Fleet, binaries fleet.Binaries) error {
		token := rand.Text()
		open, guarded, err := startAuthAgents(ctx, f, binaries, token)
		if err != nil {
			return err
		}
		emptyURL, err := startEmptyAgent(ctx, f)
		if err != nil {
			return err
		}
		const byHeader = "/auth?policy=api&key_header=X-Api-Key"
		contenders := []lab.Contender{
			authCalls("an empty HTTP handler", emptyURL+byHeader, token),
			authCalls("`/auth`, by a header", open.URL+byHeader, token),
			authCalls("with tokens on", guarded.URL+byHeader, token),
			authCalls("with tokens on, by address", guarded.URL+"/auth?policy=visitors", token),
			authCalls("with tokens on, two policies", guarded.URL+byHeader+"&policy=monthly", token),
		}
		rates, err := lab.Race(ctx, agentTurn, contenders...)
		if err != nil {
			return err
		}
		table := lab.Table{Header: []string{"Handler", "Calls a second", "Ratio"}}
		for i, c := range contenders {
			table.Add(c.Name, fmt.Sprintf("%.0f", rates[i]), fmt.Sprintf("%.2f×", rates[i]/rates[0]))
		}
		return l.Table("auth", table)
	})
}

func startAuthAgents(ctx context.Context, f *fleet.Fleet, binaries fleet.Binaries, token string) (open, guarded *fleet.Agent, err error) {
	d, err := f.Deploy(ctx, fleet.Plan{
		Binaries: binaries, Regions: []string{"us-east"}, AgentArgs: []string{"--trusted-proxies", "127.0.0.1"},
		Policies: `policies:
  - {name: api, limit: 1e9, window: day}
  - {name: monthly, limit: 1e9, window: month}
  - {name: visitors, limit: 1e9, window: day, keys: address}`,
	})
	if err != nil {
		return nil, nil, err
	}
	tokensFile := filepath.Join(filepath.Dir(d.PolicyFile), "tokens")
	if err := os.WriteFile(tokensFile, []byte("check "+token+"\n"), 0o600); err != nil {
		return nil, nil, err
	}
	guarded, err = d.AddAgent(ctx, "eu-west", "--tokens-file", tokensFile)
	return d.Agents[0], guarded, err
}

// authCalls sends the same headers whatever the URL needs, over connections that stay open, as a proxy does.
func authCalls(name, url, token string) lab.Contender {
	transport := &http.Transport{MaxIdleConnsPerHost: agentCallers}
	return lab.Contender{Name: name, Callers: agentCallers, Call: func(ctx context.Context, caller int) (int, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return 0, err
		}
		request.Header = http.Header{
			access.TokenHeader: {token}, "X-Api-Key": {warmKey(caller, 0)}, "X-Forwarded-For": {fmt.Sprint("192.0.2.", caller)},
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return 0, err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusNoContent {
			return 0, fmt.Errorf("the answer is %s", response.Status)
		}
		return 1, nil
	}}
}
