package address

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"strings"
)

// Proxies are the peers whose X-Forwarded-For is believed. With none, nobody's is.
type Proxies []netip.Prefix

// ParseProxies reads addresses and CIDR ranges. An IPv6 address stands for itself alone, not for its /64.
func ParseProxies(texts []string) (Proxies, error) {
	var proxies Proxies
	for _, text := range texts {
		if ip, ok := parseHost(text); ok {
			proxies = append(proxies, netip.PrefixFrom(ip, ip.BitLen()))
			continue
		}
		trusted, err := parseRange(text)
		if err != nil {
			return nil, err
		}
		proxies = append(proxies, trusted)
	}
	return proxies, nil
}

// ClientKey returns the key of the client behind a peer, given the lines of the request's
// X-Forwarded-For. The client is the last hop that is not trusted, or the first hop if all are.
//
// What comes before that hop was written by the client, and is never read. So a hop that is
// no address, such as "unknown", is charged to the proxy that wrote it. A peer that is no
// address, as on a Unix socket, is its own key.
func (p Proxies) ClientKey(peer string, forwardedFor []string) string {
	client, ok := parseHost(peer)
	if !ok {
		return cmp.Or(peer, "unknown")
	}
	text := peer
	for hop := range hopsBackward(forwardedFor) {
		if !p.trusts(client) {
			break
		}
		earlier, ok := parseHost(hop)
		if !ok {
			break
		}
		client, text = earlier, hop
	}
	return format(countedWith(client), text)
}

func (p Proxies) trusts(ip netip.Addr) bool {
	return slices.ContainsFunc(p, func(trusted netip.Prefix) bool { return unwrap(trusted).Contains(ip) })
}

func hopsBackward(lines []string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, line := range slices.Backward(lines) {
			for end := len(line); end >= 0; {
				comma := strings.LastIndexByte(line[:end], ',')
				if !yield(line[comma+1 : end]) {
					return
				}
				end = comma
			}
		}
	}
}
