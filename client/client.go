// Package client checks limits whose policies live in a Tranche deployment.
//
// A [Client] either calls a regionagent for each decision, or leases credit from
// coordinatord and decides in this process. The calls and their answers are the
// same both ways, and so is the guarantee.
//
// A denial is a [federate.Decision], not an error. So is an outage: while the agent
// or coordinator is out of reach, calls are denied with [federate.ReasonUnavailable].
// Errors are for what waiting will not cure, such as bad input, an unknown policy
// or refused credentials, and for a context that has ended.
//
// Packages httplimit, connectlimit and grpclimit put a limit in front of a server.
package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"connectrpc.com/connect"
	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/overload"
	"github.com/tranche/tranche/regional"
)

const defaultTimeout = 2 * time.Second

var (
	// ErrUnknownPolicy marks a policy name that the deployment does not have.
	ErrUnknownPolicy = errors.New("unknown policy")
	// ErrUnavailable marks a Settle that got no answer. It is safe to repeat.
	ErrUnavailable = federate.ErrUnavailable
)

// Config configures a [Client]. Set either Agent or Coordinators.
type Config struct {
	// Agent is the URL of the regionagent to call, such as "http://127.0.0.1:7411".
	// It may be a load balancer over agents that share an escrow. A permit from Acquire,
	// and with no escrow a reservation, needs the agent that made it.
	Agent string
	// Throttle tunes how calls are shed while the agent is overloaded. Unset
	// fields mean K = 2, a window of 2 s and 20 probes. Only for Agent.
	Throttle overload.ThrottleConfig
	// Interceptors wrap each call, for example to trace it. Only for Agent.
	Interceptors []connect.Interceptor

	// Coordinators are the URLs of coordinatord, for leasing in this process.
	// The credentials then need the lease role.
	Coordinators []string
	// Region names this process's region in reports. Coordinators requires it.
	Region string
	// Escrow and MaxHeldKeys are those of [federate.GroupConfig]. Only for Coordinators.
	Escrow      regional.RegionalEscrow
	MaxHeldKeys int

	// TLS is called for each new https connection, so that certificates can
	// rotate. Nil trusts the system's roots.
	TLS func() *tls.Config
	// Token is called for each request's bearer token. Nil sends none.
	Token func() string
	// Timeout is how long a call waits for the agent, or for the coordinators to
	// send the first policies, before it is denied. The default is 2 s.
	Timeout time.Duration
	// Logger is told why the agent, the coordinators or the escrow cannot be reached.
	// Nil means slog.Default().
	Logger *slog.Logger
}

// decider is where decisions are made: in an agent, or here. Its input is valid.
// It reports an outage by wrapping ErrUnavailable.
type decider interface {
	check(ctx context.Context, check Check) (federate.Decision, error)
	checkAll(ctx context.Context, checks []Check) (bool, []federate.Decision, error)
	checkBatch(ctx context.Context, checks []Check) ([]federate.Decision, error)
	reserve(ctx context.Context, policy string, estimate Estimate) (federate.Reservation, error)
	settle(ctx context.Context, reservation string, cost int64) (federate.Settlement, error)
	debit(ctx context.Context, check Check) (int64, federate.Decision, error)
	debitReservation(ctx context.Context, reservation string, cost int64) (int64, federate.Decision, error)
	acquire(ctx context.Context, checks []Check) (federate.Admission, error)
	issuer
	close() error
}

// Client reaches all of a deployment's policies. It is safe for concurrent use.
type Client struct {
	decider decider
	closed  atomic.Bool
	close   func() error
	// reserved has the permits of open reservations, by the reservation's id.
	reserved *xsync.Map[string, *Permit]
}

// New checks the configuration and returns at once, so the daemons need not be up yet.
func New(config Config) (*Client, error) {
	if config.Timeout < 0 {
		return nil, fmt.Errorf("client: Timeout is %v; it must not be negative", config.Timeout)
	}
	config.Timeout, config.Logger = cmp.Or(config.Timeout, defaultTimeout), cmp.Or(config.Logger, slog.Default())
	var decider decider
	var err error
	switch {
	case (config.Agent == "") == (len(config.Coordinators) == 0):
		err = errors.New("set either Agent or Coordinators")
	case config.Agent != "":
		decider, err = newAgent(config)
	default:
		decider, err = newLeaser(config)
	}
	if err != nil {
		return nil, fmt.Errorf("client: %w", err)
	}
	return &Client{decider: decider, close: sync.OnceValue(decider.close), reserved: xsync.NewMap[string, *Permit]()}, nil
}

// Close gives back any leased credit and closes connections. Later calls return
// [federate.ErrClosed]. Open permits are renewed no more, and are lost as they expire.
func (c *Client) Close() error {
	c.closed.Store(true)
	return c.close()
}

// Check is a cost to charge to one key of one policy. A Cost of 0 only looks.
type Check struct {
	Policy, Key string
	Cost        int64
}

// CheckAll charges all of the checks, or none. It takes 1 to 1,000.
func (c *Client) CheckAll(ctx context.Context, checks []Check) (allowed bool, decisions []federate.Decision, err error) {
	if err := c.validate(checks...); err != nil {
		return false, nil, err
	}
	if len(checks) == 0 {
		return false, nil, invalid("CheckAll needs at least one check")
	}
	allowed, decisions, err = c.decider.checkAll(ctx, checks)
	if errors.Is(err, ErrUnavailable) {
		return false, allUnavailable(checks), nil
	}
	return allowed, decisions, err
}

// CheckBatch makes up to 1,000 independent decisions in one call.
func (c *Client) CheckBatch(ctx context.Context, checks []Check) ([]federate.Decision, error) {
	if err := c.validate(checks...); err != nil {
		return nil, err
	}
	decisions, err := c.decider.checkBatch(ctx, checks)
	if errors.Is(err, ErrUnavailable) {
		return allUnavailable(checks), nil
	}
	return decisions, err
}

// validate refuses bad input before it is sent. Text that cannot be encoded, or a
// body that is too large, would otherwise look like a failure of the agent.
func (c *Client) validate(checks ...Check) error {
	if c.closed.Load() {
		return federate.ErrClosed
	}
	if len(checks) > federate.MaxChecks {
		return invalid("a call has %d checks; the limit is %d", len(checks), federate.MaxChecks)
	}
	for _, check := range checks {
		if err := cmp.Or(validText("policy name", check.Policy), validText("key", check.Key), validCost(check.Cost)); err != nil {
			return err
		}
	}
	return nil
}

func validText(what, text string) error {
	if text == "" || len(text) > coordinator.MaxKeyBytes {
		return invalid("a %s has 1 to %d bytes, not %d", what, coordinator.MaxKeyBytes, len(text))
	}
	if !utf8.ValidString(text) {
		return invalid("the %s is not UTF-8", what)
	}
	return nil
}

func validCost(cost int64) error {
	if cost < 0 || cost > coordinator.MaxLimit {
		return invalid("the cost %d is outside 0 to 10^15", cost)
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", federate.ErrInvalid, fmt.Sprintf(format, args...))
}
