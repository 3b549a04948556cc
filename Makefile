PACKAGES  ?= ./...
VERSION   ?= $(shell git describe --tags --always --dirty)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

.PHONY: build servers test test-all lint lint-python generate dist test-release clean

# The three commands, in bin/.
build:
	go build -o bin/ ./cmd/...

# A few tests need PgBouncer, and outside CI they skip without it.
servers:
	@scripts/install redis-server postgres etcd
	@scripts/install pgbouncer || echo "Going on without PgBouncer."

# `make lint` vets, and doing it here too would analyse every dependency again.
GO_TEST = go test -vet=off -count 1

# Every package's own tests, with conformance on the real stores.
test: servers
	$(GO_TEST) -short $(PACKAGES)

LISTED    = $(shell go list $(PACKAGES))
MODELS    = $(filter %/spec %/testkit/sim,$(LISTED))
E2E       = $(filter %/test/e2e,$(LISTED))
THE_REST  = $(filter-out $(MODELS) $(E2E),$(LISTED))
RACE_TEST = GORACE=atexit_sleep_ms=0 $(GO_TEST) -race -timeout 30m

# Every test. All compiles first, so that no test competes with the compiler. The
# models and the simulator share nothing between goroutines, so the race detector
# only slows them. The end-to-end tests keep real time, so they have the
# machine to themselves.
test-all: servers
	@scripts/install cc
	@for tool in promtool nginx caddy traefik docker-compose kube-apiserver kubectl chromium strace python; do scripts/install $$tool || echo "Going on without $$tool."; done
	go list -race -test -export $(PACKAGES) >/dev/null
	@$(if $(MODELS),$(GO_TEST) $(MODELS))
	@$(if $(THE_REST),$(RACE_TEST) $(THE_REST))
	@$(if $(E2E),$(RACE_TEST) $(E2E))

# The linter's cache holds absolute paths. Shared with another checkout, it reports
# that checkout's lines without their nolint comments.
lint: lint-python
	@scripts/install golangci-lint
	go vet $(PACKAGES)
	GOLANGCI_LINT_CACHE="$(CURDIR)/.cache/lint" .tools/golangci-lint/bin/golangci-lint run $(PACKAGES)

lint-python:
	@scripts/install python
	.tools/python/bin/ruff check .
	.tools/python/bin/ruff format --check clients/python
	.tools/python/bin/python -m mypy --strict --cache-dir .cache/mypy clients/python/src

# Rewrites gen/ from proto/.
generate:
	@scripts/install buf
	.tools/buf/bin/buf lint
	.tools/buf/bin/buf generate

dist:
	scripts/dist $(VERSION) $(PLATFORMS)

# Builds the archive and the image, installs from git, and has each serve a check.
# It replaces dist/, and needs Linux and root.
test-release:
	@scripts/install buildah
	$(GO_TEST) -tags release -timeout 30m -v ./test/release

clean:
	rm -rf bin dist .tools .cache
