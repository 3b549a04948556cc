package access

import (
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"connectrpc.com/connect"
)

// AuthorizeRequest is [Guard.Authorize] for HTTP. It also keeps web pages from
// reaching operators' calls through a browser, which supplies the loopback address
// or the client certificate unasked. onLoopback describes the listener.
func (g *Guard) AuthorizeRequest(need Role, r *http.Request, onLoopback bool) *connect.Error {
	if need.ForOperators() {
		if origin := r.Header.Get("Origin"); origin != "" && !sameHost(origin, r.Host) {
			return connect.NewError(connect.CodePermissionDenied, errors.New("operators' calls refuse an Origin other than this server's"))
		}
		if onLoopback && g.Open() && !namesLoopback(r.Host) {
			return connect.NewError(connect.CodePermissionDenied, errors.New("without credentials, operators' calls need a Host of localhost or a loopback address"))
		}
	}
	if g.Open() {
		return nil
	}
	return g.Authorize(need, authorizationOf(r), r.TLS)
}

// TokenHeader carries a proxy's token, as the Authorization header is its client's.
const TokenHeader = "Tranche-Token"

// AuthorizeForwarded is [Guard.Authorize] for a proxy that passes on its client's headers. A
// certificate comes first, because a proxy that uses one may leave [TokenHeader] as the client sent it.
func (g *Guard) AuthorizeForwarded(need Role, r *http.Request) *connect.Error {
	if _, certified := certificateGrant(r.TLS); g.Open() || certified && g.Authorize(need, "", r.TLS) == nil {
		return nil
	}
	authorization := ""
	if tokens := r.Header[TokenHeader]; len(tokens) > 0 && tokens[0] != "" {
		authorization = "Bearer " + tokens[0]
	}
	return g.Authorize(need, authorization, r.TLS)
}

// authorizationOf also takes a token as the password of Basic authentication,
// which is all that a browser can ask its user for.
func authorizationOf(r *http.Request) string {
	if _, password, ok := r.BasicAuth(); ok {
		return "Bearer " + password
	}
	return r.Header.Get("Authorization")
}

func sameHost(origin, host string) bool {
	parsed, err := url.Parse(origin)
	return err == nil && parsed.Host != "" && strings.EqualFold(parsed.Host, host)
}

// namesLoopback resolves nothing: another site's name can be made to resolve to loopback.
func namesLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return err == nil && address.IsLoopback() || strings.EqualFold(host, "localhost")
}
