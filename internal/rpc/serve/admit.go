package serve

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/internal/rpc/access"
)

const (
	// MaxBodyBytes bounds a request, before and after decompression.
	MaxBodyBytes = 4 << 20
	// Every call in flight may hold smallBodyBytes. What they read beyond that
	// comes out of maxBulkBytes, so stalled uploads cannot crowd out checks.
	smallBodyBytes = 16 << 10
	maxBulkBytes   = 32 * MaxBodyBytes
)

func errBodyTooLarge() *connect.Error {
	return connect.NewError(connect.CodeInvalidArgument, fmt.Errorf("the request body is over the limit of 4 MiB (%d bytes)", MaxBodyBytes))
}

// admit refuses a call, before reading its body, if the caller lacks the role or the server lacks the room.
// No refusal is resource_exhausted, whose HTTP status of 429 would read as a denial.
func (s *Server) admit(need access.Role, next http.Handler) http.Handler {
	inFlight, bulkBytes := &s.inFlight, &s.bulkBytes
	if need == access.Anyone {
		inFlight, bulkBytes = &s.probesInFlight, &s.probeBulkBytes
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		closeIfStale(w, r)
		if refusal := s.guard.AuthorizeRequest(need, r, s.onLoopback); refusal != nil {
			s.refuse(w, r, refusal)
			return
		}
		if need.ForOperators() {
			r = s.guard.Identify(r)
		}
		defer inFlight.Add(-1)
		if inFlight.Add(1) > int64(s.config.MaxInFlight) {
			s.refuse(w, r, connect.NewError(connect.CodeUnavailable, s.errFull()))
			return
		}
		if r.ContentLength > MaxBodyBytes {
			discardBriefly(w, r)
			s.refuse(w, r, errBodyTooLarge())
			return
		}
		if r.ContentLength < 0 || r.ContentLength > smallBodyBytes {
			body := &meteredBody{ReadCloser: r.Body, bulkBytes: bulkBytes}
			defer body.release()
			metered := *r
			metered.Body, r = body, &metered
		}
		next.ServeHTTP(w, r)
	})
}

func (s *Server) refuse(w http.ResponseWriter, r *http.Request, refusal *connect.Error) {
	if refusal.Code() == connect.CodeUnauthenticated {
		w.Header().Add("WWW-Authenticate", `Bearer realm="tranche"`)
		w.Header().Add("WWW-Authenticate", `Basic realm="tranche"`)
	}
	leaveBodyUnread(w, r)
	_ = s.refusals.Write(w, r, refusal) // It fails only if the client has gone.
}

func (s *Server) errFull() error {
	return fmt.Errorf("the server is at its limit of %d calls in flight (--max-in-flight)", s.config.MaxInFlight)
}

func closeIfStale(w http.ResponseWriter, r *http.Request) {
	if r.TLS == nil {
		return
	}
	if opened, ok := r.Context().Value(openedKey{}).(time.Time); ok && access.Stale(r.TLS, opened) {
		w.Header().Set("Connection", "close")
	}
}

// leaveBodyUnread keeps net/http from reading the whole body before it answers, as it would to reuse the connection.
func leaveBodyUnread(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor == 1 && r.ContentLength != 0 {
		w.Header().Set("Connection", "close")
	}
}

// discardBriefly reads a refused request's body for a moment. A client that sends its
// whole body before reading then sees the refusal, and not a connection reset.
func discardBriefly(w http.ResponseWriter, r *http.Request) {
	const patience = 500 * time.Millisecond
	if r.Header.Get("Expect") == "" && http.NewResponseController(w).SetReadDeadline(time.Now().Add(patience)) == nil {
		_, _ = io.Copy(io.Discard, r.Body)
	}
}

// meteredBody charges a long body to the server's allowance as it arrives.
type meteredBody struct {
	io.ReadCloser
	bulkBytes     *atomic.Int64
	read, charged int64
}

func (b *meteredBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if b.read += int64(n); b.read > MaxBodyBytes {
		return 0, errBodyTooLarge()
	}
	if due := b.read - smallBodyBytes - b.charged; due > 0 {
		b.charged += due
		if b.bulkBytes.Add(due) > maxBulkBytes {
			return 0, connect.NewError(connect.CodeUnavailable, errors.New("the server is at its limit of 128 MiB of requests in flight"))
		}
	}
	return n, err
}

func (b *meteredBody) release() { b.bulkBytes.Add(-b.charged) }
