// Package dev runs a coordinator and three regions in one process, with no stored state.
package dev

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
)

//go:embed policies.yaml
var sample []byte

// coordinatorTimeout is long because a coordinator in the same process can be slow, but not down.
const coordinatorTimeout = 10 * time.Second

// Regions names the agents.
var Regions = [...]string{"us-east", "eu-west", "ap-south"}

// Config describes a deployment.
type Config struct {
	// Policies is watched for changes. If it names nothing, a sample is served.
	Policies policyfile.Source
	// Port is the coordinator's, and the agents take Port+11 to Port+13. Zero picks free ones.
	Port int
	// Link, if set, returns the URL through which the agents reach the coordinator's.
	Link func(url string) (string, error)
	Log  *slog.Logger
}

// Deployment is the daemons, each on a loopback port.
type Deployment struct {
	Coordinator *coordinatord.Server
	// Agents are in the order of Regions.
	Agents []*agent.Agent
}

// New binds every port. Run serves them.
func New(config Config) (*Deployment, error) {
	const firstAgentOffset, highestPort = 11, 65535
	if most := highestPort - firstAgentOffset - len(Regions) + 1; config.Port < 0 || config.Port > most {
		return nil, fmt.Errorf("--port is 0 to %d, not %d", most, config.Port)
	}
	listen := func(offset int) serve.Config {
		if config.Port == 0 {
			offset = 0
		}
		return serve.Config{Address: fmt.Sprintf("127.0.0.1:%d", config.Port+offset)}
	}
	guard, err := access.NewGuard(access.Config{}, config.Log)
	if err != nil {
		return nil, err
	}
	server := coordinatord.Config{
		Listen: listen(0), Guard: guard, Policies: config.Policies, TrustClock: true, Log: config.Log,
		Open: func(context.Context) (coordinator.Backend, error) { return memcoord.New(), nil },
	}
	if config.Policies.File == "" && config.Policies.EnvoyDir == "" {
		if server.FixedPolicies, err = policyfile.Parse("sample", sample); err != nil {
			return nil, err
		}
	}
	d := &Deployment{}
	if d.Coordinator, err = coordinatord.New(server); err != nil {
		return nil, err
	}
	upstream := d.Coordinator.URL()
	if config.Link != nil {
		if upstream, err = config.Link(upstream); err != nil {
			return nil, errors.Join(err, d.close())
		}
	}
	for i, region := range Regions {
		a, err := agent.New(agent.Config{
			Region: region, Listen: listen(firstAgentOffset + i), Guard: guard, Log: config.Log,
			Coordinator: remote.Config{URLs: []string{upstream}}, Timeout: coordinatorTimeout,
		})
		if err != nil {
			return nil, errors.Join(err, d.close())
		}
		d.Agents = append(d.Agents, a)
	}
	return d, nil
}

func (d *Deployment) close() error {
	err := d.Coordinator.Close()
	for _, a := range d.Agents {
		_ = a.Close() // It holds no credit, and cannot reach the coordinator to say so.
	}
	return err
}

// Run serves until ctx ends, and calls ready once every daemon is.
func (d *Deployment) Run(ctx context.Context, ready func()) error {
	// The coordinator outlives the agents, which give their credits back to it.
	coordinatorCtx, stopCoordinator := context.WithCancel(context.WithoutCancel(ctx))
	all, ctx := errgroup.WithContext(ctx)
	all.Go(func() error { return d.Coordinator.Run(coordinatorCtx) })
	all.Go(func() error {
		defer stopCoordinator()
		// An agent that called before the store opened would deny for a while, as in an outage.
		await(ctx, d.Coordinator.Ready)
		agents, ctx := errgroup.WithContext(ctx)
		for _, a := range d.Agents {
			agents.Go(func() error { return a.Run(ctx) })
		}
		if await(ctx, d.agentsReady) {
			ready()
		}
		return agents.Wait()
	})
	return all.Wait()
}

func (d *Deployment) agentsReady() (err error) {
	for _, a := range d.Agents {
		err = errors.Join(err, a.Ready())
	}
	return err
}

// await reports whether ready passed before ctx ended.
func await(ctx context.Context, ready func() error) bool {
	for ready() != nil {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(5 * time.Millisecond):
		}
	}
	return true
}
