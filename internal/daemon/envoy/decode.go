package envoy

import (
	"fmt"

	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/rpc/serve"
)

const (
	maxRequestBytes = 4 << 20
	maxEntries      = 16 * federate.MaxChecks
	// maxParts is above the number of messages in any valid request. They are counted before
	// they are decoded, as 4 MiB of empty ones would decode to hundreds of MiB.
	maxParts = maxEntries + 4*federate.MaxChecks
)

var errTooManyParts = fmt.Errorf("the request lists too much: the limit is %d descriptors, with %d entries in all", federate.MaxChecks, maxEntries)

// screened is a request for screeningCodec to decode. The refusal is kept apart,
// as grpc-go would report a codec's error as internal.
type screened struct {
	request *rlsv3.RateLimitRequest
	refused bool
}

type screeningCodec struct{ encoding.CodecV2 }

func newScreeningCodec() screeningCodec { return screeningCodec{encoding.GetCodecV2(grpcproto.Name)} }

func (c screeningCodec) Unmarshal(data mem.BufferSlice, message any) error {
	s, ok := message.(*screened)
	if !ok {
		return c.CodecV2.Unmarshal(data, message)
	}
	buffer := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	if s.refused = buffer.Len() > maxParts && countParts(buffer.ReadOnlyData(), true) > maxParts; s.refused {
		return nil
	}
	return proto.Unmarshal(buffer.ReadOnlyData(), s.request)
}

// decodeProto fills in a request with grpc-go's decode. Its errors are gRPC statuses.
func decodeProto(decode func(any) error, request *rlsv3.RateLimitRequest) error {
	s := screened{request: request}
	if err := decode(&s); err != nil || !s.refused {
		return err
	}
	return status.Error(codes.InvalidArgument, errTooManyParts.Error())
}

// countParts counts the strings and messages in a request and its descriptors, or in one
// descriptor. It stops at a malformed field, which decoding then reports.
func countParts(data []byte, isRequest bool) (parts int) {
	const descriptorsField = 2
	for len(data) > 0 && parts <= maxParts {
		field, kind, length := protowire.ConsumeField(data)
		if length < 0 {
			break
		}
		if kind == protowire.BytesType {
			parts++
			if isRequest && field == descriptorsField {
				_, _, tagLength := protowire.ConsumeTag(data)
				descriptor, _ := protowire.ConsumeBytes(data[tagLength:])
				parts += countParts(descriptor, false)
			}
		}
		data = data[length:]
	}
	return parts
}

func decodeJSON(data []byte, request *rlsv3.RateLimitRequest) error {
	if len(data) > maxParts && serve.CountUnquoted(data, '{') > maxParts {
		return errTooManyParts
	}
	if err := protojson.Unmarshal(data, request); err != nil {
		return fmt.Errorf("%.300s", err.Error()) // It may quote a value of any length.
	}
	return nil
}
