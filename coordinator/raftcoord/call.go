package raftcoord

import (
	"bytes"
	"context"
	"encoding/gob"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/shelf"
)

const (
	maxCallBytes  = 4 << 20
	maxErrorBytes = 4 << 10
	maxCallConns  = 256
	idleCallConn  = time.Minute
)

// A procedure is something that one node asks of another: gob over HTTP, on the
// port's call channel. Gob ignores unknown fields, so releases can mix.
type procedure[Request, Reply any] struct {
	name string
	run  func(*Coordinator, context.Context, Request) (Reply, error)
	// maxBytes replaces maxCallBytes.
	maxBytes int64
}

// none is the request or reply of a procedure that needs none.
type none bool

// errUnknownCall is how an older release answers a procedure that it lacks.
var errUnknownCall = errors.New("the Raft node does not know this call")

// errorStatuses carries across a call the errors that callers tell apart.
var errorStatuses = map[int]error{
	http.StatusBadRequest:           coordinator.ErrInvalid,
	http.StatusConflict:             coordinator.ErrClockJump,
	http.StatusUnsupportedMediaType: coordinator.ErrNewerFormat,
	http.StatusPreconditionFailed:   coordinator.ErrOlderRelease,
	http.StatusMisdirectedRequest:   raft.ErrNotLeader,
	http.StatusLocked:               shelf.ErrConflict,
	http.StatusUpgradeRequired:      shelf.ErrLevel,
	http.StatusNotFound:             errUnknownCall,
}

// remoteError is another node's error. It wraps one of errorStatuses, or nil.
type remoteError struct {
	text string
	kind error
}

func (e *remoteError) Error() string { return e.text }
func (e *remoteError) Unwrap() error { return e.kind }

func (p procedure[Request, Reply]) serve(c *Coordinator, mux *http.ServeMux) {
	mux.HandleFunc("POST /"+p.name, func(w http.ResponseWriter, r *http.Request) {
		var request Request
		var reply Reply
		err := gob.NewDecoder(http.MaxBytesReader(w, r.Body, max(p.maxBytes, maxCallBytes))).Decode(&request)
		if err == nil {
			reply, err = p.run(c, r.Context(), request)
		}
		if err != nil {
			http.Error(w, err.Error(), statusOf(err))
			return
		}
		_ = gob.NewEncoder(w).Encode(reply) // A caller that has gone needs no answer.
	})
}

func statusOf(err error) int {
	if lostLeader(err) {
		return http.StatusMisdirectedRequest
	}
	for status, kind := range errorStatuses {
		if errors.Is(err, kind) {
			return status
		}
	}
	return http.StatusInternalServerError
}

// at runs the procedure on one node, which may be this one.
func (p procedure[Request, Reply]) at(ctx context.Context, c *Coordinator, to node, request Request) (reply Reply, err error) {
	if to.Instance == c.self.Instance {
		return p.run(c, ctx, request)
	}
	var body bytes.Buffer
	if err := gob.NewEncoder(&body).Encode(request); err != nil {
		return reply, err
	}
	// The host names the whole node, so that connections are pooled by instance.
	url := "http://" + hex.EncodeToString([]byte(to.String())) + "/" + p.name
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, url, &body)
	if err != nil {
		return reply, err
	}
	response, err := c.calls.RoundTrip(post)
	if err != nil {
		return reply, fmt.Errorf("%w: %w", errUnreachable, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBytes))
		return reply, &remoteError{strings.TrimSpace(string(text)), errorStatuses[response.StatusCode]}
	}
	if err := gob.NewDecoder(response.Body).Decode(&reply); err != nil {
		return reply, fmt.Errorf("%w: %w", errUnreachable, err)
	}
	_, _ = io.Copy(io.Discard, response.Body) // Only a drained connection is reused.
	return reply, nil
}

func newCallTransport(p *port) *http.Transport {
	return &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
			host, _, _ := strings.Cut(addr, ":")
			to, err := hex.DecodeString(host)
			if err != nil {
				return nil, err
			}
			return p.dial(ctx, parseNode(raft.ServerAddress(to)), callChannel)
		},
		DisableCompression: true, IdleConnTimeout: idleCallConn,
		MaxConnsPerHost: maxCallConns, MaxIdleConnsPerHost: maxCallConns,
	}
}

// serveCalls returns when the port closes.
func (c *Coordinator) serveCalls() {
	mux := http.NewServeMux()
	for _, serve := range []func(*Coordinator, *http.ServeMux){
		leaseCall.serve, fenceCall.serve, statusCall.serve, inspectCall.serve, exchangeCall.serve,
		describeCall.serve, announceCall.serve, membersCall.serve, addCall.serve, removeCall.serve, transferCall.serve,
		barrierCall.serve, restoreCall.serve, upgradeCall.serve, prepareCall.serve,
		shelfGetCall.serve, shelfScanCall.serve, shelfListCall.serve, shelfPutCall.serve, shelfDropCall.serve, ledgersCall.serve, stockCall.serve,
	} {
		serve(c, mux)
	}
	server := http.Server{
		Handler: mux, ReadHeaderTimeout: transportTimeout, IdleTimeout: 2 * idleCallConn,
		ErrorLog: slog.NewLogLogger(c.log.Handler(), slog.LevelWarn),
	}
	_ = server.Serve(c.port.channels[callChannel])
}
