package serve

import (
	"net/http"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/internal/rpc/access"
)

// HandleForwarded adds a route that a proxy calls with its own client's headers, and perhaps
// its body. None of those may affect the answer, so the credential is the one that
// [access.Guard.AuthorizeForwarded] reads, and the handler must not read the body.
//
// Refusals are plain HTTP. Those of [Server.Handle] follow the Content-Type, and gRPC's
// have the status 200, which a proxy takes for permission.
func (s *Server) HandleForwarded(pattern string, need access.Role, handler http.Handler) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		closeIfStale(w, r)
		leaveBodyUnread(w, r)
		if refusal := s.guard.AuthorizeForwarded(need, r); refusal != nil {
			status := http.StatusUnauthorized
			if refusal.Code() == connect.CodePermissionDenied {
				status = http.StatusForbidden
			}
			http.Error(w, "the proxy's credential (its "+access.TokenHeader+" header or certificate) is refused: "+refusal.Message(), status)
			return
		}
		defer s.inFlight.Add(-1)
		if s.inFlight.Add(1) > int64(s.config.MaxInFlight) {
			http.Error(w, s.errFull().Error(), http.StatusServiceUnavailable)
			return
		}
		handler.ServeHTTP(w, r)
	})
}
