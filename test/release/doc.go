// Package release tests each way of getting Tranche: `go install`, the archive and the image.
// The tests compile everything again, so they are behind a build tag. `make test-release` runs them.
package release
