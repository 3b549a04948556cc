// Package storeurl reads a store's URL, which may name several hosts. No error
// repeats a part of the URL that could be a password.
package storeurl

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/tranche/tranche/coordinator"
)

// URL is scheme://user:password@host,host/path?parameters.
type URL struct {
	// User is nil if the URL has none.
	User  *url.Userinfo
	Hosts []string
	// Path is unescaped, and empty or begins with a slash.
	Path       string
	Parameters map[string]string
}

// Parse refuses any other scheme or parameter, wrapping [coordinator.ErrInvalid].
func Parse(text string, schemes, parameters []string) (URL, error) {
	scheme, rest, found := strings.Cut(text, "://")
	if !found || !slices.Contains(schemes, scheme) {
		return URL{}, Invalid("it must begin with %s://", strings.Join(schemes, ":// or "))
	}
	end := strings.IndexAny(rest+"/", "/?#")
	authority, tail := rest[:end], rest[end:]
	hostsAt := strings.LastIndexByte(authority, '@') + 1
	// net/url takes one host only, and its errors quote their input.
	parsed, err := url.Parse("store://" + authority[:hostsAt] + "host" + tail)
	// Parsers disagree on where a password with a bare @ ends.
	if err != nil || strings.ContainsAny(tail, "@#") || strings.Count(authority, "@") > 1 {
		return URL{}, Invalid("it is malformed; percent-encode any of %% / ? # @ or a space in a name, password or parameter")
	}
	query, err := url.ParseQuery(parsed.RawQuery)
	if err != nil {
		return URL{}, Invalid("its parameters are malformed; write name=value&name=value, percent-encoded")
	}
	result := URL{User: parsed.User, Path: parsed.Path, Parameters: map[string]string{}}
	if hosts := authority[hostsAt:]; hosts != "" {
		result.Hosts = strings.Split(hosts, ",")
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch known := slices.Contains(parameters, name); {
		case !known && strings.Contains(parsed.RawQuery, "password="):
			// The name may be the end of a password that holds a bare ampersand.
			return URL{}, Invalid("a parameter is unknown (write & in a password as %%26); it takes %s", strings.Join(parameters, ", "))
		case !known:
			return URL{}, Invalid("unknown parameter %q; it takes %s", name, strings.Join(parameters, ", "))
		case len(query[name]) > 1:
			return URL{}, Invalid("parameter %q is repeated", name)
		}
		result.Parameters[name] = query.Get(name)
	}
	return result, nil
}

// Invalid says what is wrong with a URL, wrapping [coordinator.ErrInvalid].
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: the store's URL: %s", coordinator.ErrInvalid, fmt.Sprintf(format, args...))
}
