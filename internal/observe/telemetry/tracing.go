package telemetry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"connectrpc.com/connect"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/tranche/tranche/coordinator"
	v1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/observe/version"
	"github.com/tranche/tranche/internal/rpc/dial"
)

const (
	tracesPath   = "/v1/traces"
	flushTimeout = 3 * time.Second
)

var traceContext = propagation.TraceContext{}

type tracing struct {
	provider *sdktrace.TracerProvider
	tracer   trace.Tracer
}

func startTracing(config Config, program string, log *slog.Logger) (*tracing, error) {
	base, err := dial.BaseURL(config.OTLPEndpoint)
	if err != nil {
		return nil, fmt.Errorf("--otlp-endpoint: %w", err)
	}
	ctx := context.Background()
	// OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES come last, and so win.
	identity, err := resource.New(ctx, resource.WithAttributes(
		attribute.String("service.name", program), attribute.String("service.version", version.String())), resource.WithFromEnv())
	if err != nil {
		return nil, errors.New("OTEL_RESOURCE_ATTRIBUTES is not a list of name=value")
	}
	exporter, err := otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(strings.TrimSuffix(base, tracesPath)+tracesPath))
	if err != nil {
		return nil, fmt.Errorf("--otlp-endpoint: %w", err)
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(loggedExporter{exporter, log}), sdktrace.WithResource(identity),
		sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.TraceIDRatioBased(config.TraceRatio))))
	return &tracing{provider, provider.Tracer("github.com/tranche/tranche")}, nil
}

func (t *tracing) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
	defer cancel()
	_ = t.provider.Shutdown(ctx) // A collector that is down must not fail the daemon's exit.
}

// loggedExporter keeps failures out of OpenTelemetry's process-wide handler,
// which would print them outside the daemon's log format.
type loggedExporter struct {
	sdktrace.SpanExporter
	log *slog.Logger
}

func (e loggedExporter) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	if err := e.SpanExporter.ExportSpans(ctx, spans); err != nil {
		e.log.Warn("cannot export traces", "spans", len(spans), "error", err)
	}
	return nil
}

// worthTracing leaves out the calls that are long or frequent by design.
func worthTracing(_ context.Context, spec connect.Spec) bool {
	return spec.Procedure != tranchev1connect.CoordinatorServiceWatchPoliciesProcedure &&
		spec.Procedure != tranchev1connect.CoordinatorServiceWatchSeatsProcedure &&
		spec.Procedure != tranchev1connect.CoordinatorServiceExchangeProcedure &&
		spec.Procedure != tranchev1connect.CoordinatorServiceExchangeAllProcedure
}

// describeCalls adds the policy and the decision to a call's span.
func describeCalls(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		response, err := next(ctx, request)
		span := trace.SpanFromContext(ctx)
		if err != nil || !span.IsRecording() {
			return response, err
		}
		if asked, ok := request.Any().(interface{ GetPolicy() string }); ok {
			span.SetAttributes(attribute.String("tranche.policy", asked.GetPolicy()))
		}
		switch reply := response.Any().(type) {
		case *v1.Decision:
			describeDecision(span, reply)
		case interface{ GetDecision() *v1.Decision }:
			describeDecision(span, reply.GetDecision())
		case interface{ GetDecisions() []*v1.Decision }:
			span.SetAttributes(attribute.Int("tranche.checks", len(reply.GetDecisions())))
		}
		return response, nil
	}
}

func describeDecision(span trace.Span, d *v1.Decision) {
	span.SetAttributes(attribute.Bool("tranche.allowed", d.GetAllowed()), attribute.String("tranche.reason", d.GetReason().String()))
}

// lease makes a trip inside a span, if traces are on. A callee reached through
// package dial continues the trace.
func (t *Telemetry) lease(ctx context.Context, name string, to coordinator.GlobalCoordinator, batch coordinator.Batch) (coordinator.Result, error) {
	if t.tracing == nil {
		return to.Lease(ctx, batch)
	}
	ctx, span := t.tracing.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(attribute.String("tranche.region", batch.Region), attribute.Int("tranche.requests", len(batch.Requests)+len(batch.Stocks))))
	defer span.End()
	carrier := propagation.MapCarrier{}
	traceContext.Inject(ctx, carrier)
	result, err := to.Lease(dial.WithTraceParent(ctx, carrier.Get("traceparent")), batch)
	if err != nil {
		span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "\uFFFD"))
	}
	return result, err
}
