# One image with coordinatord, regionagent and tranche, and nothing else but root certificates.
ARG GO_IMAGE=golang:1.26
FROM --platform=$BUILDPLATFORM $GO_IMAGE AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS
ARG TARGETARCH
# What --version prints.
ARG VERSION=devel
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -o /out/bin/ \
    -ldflags "-s -w -X $(go list -m)/internal/observe/version.stamp=$VERSION" ./cmd/... \
 && mkdir /out/data

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/ /usr/local/bin/
# A new volume mounted here takes this owner.
COPY --from=build --chown=65532:65532 /out/data /var/lib/tranche
ENV PATH=/usr/local/bin
USER 65532:65532
WORKDIR /var/lib/tranche
EXPOSE 7400 7411 7421 7500
CMD ["tranche", "--help"]
