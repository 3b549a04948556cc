// Package version names the release that a program was built from.
package version

import "runtime/debug"

// stamp is set by the linker in archives and images, which may be built without the git history.
var stamp string

// String returns the release, such as "v1.2.0", or "devel" if the build has none.
func String() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
