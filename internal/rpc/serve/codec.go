package serve

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

// compressMinBytes leaves decisions and leases alone: compressing them takes
// longer than making them.
const compressMinBytes = 256 << 10

// Options are the handler options that every service takes. [Server.Handle] bounds the body.
func Options() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(binaryCodec{}),
		connect.WithCodec(jsonCodec{"json"}),
		connect.WithCodec(jsonCodec{"json; charset=utf-8"}),
		connect.WithCompressMinBytes(compressMinBytes),
		connect.WithCompression("gzip",
			func() connect.Decompressor { return &boundedGzip{} },
			func() connect.Compressor { return gzip.NewWriter(io.Discard) }),
	)
}

// maxItems is above the length of any valid list. Lists are counted before they are
// decoded, as 4 MiB of empty items would decode to hundreds of MiB.
const maxItems = 4096

var errTooManyItems = errors.New("the request lists too many items: the limit is 1000 checks, or 1024 leases, in a call")

func asMessage(value any) (proto.Message, error) {
	message, ok := value.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", value)
	}
	return message, nil
}

// jsonCodec differs from Connect's in three ways: it writes false and zero, it
// writes no random spaces, and it refuses unknown fields, so that a misspelt
// cost is not taken for 1.
type jsonCodec struct{ name string }

func (c jsonCodec) Name() string { return c.name }

func (jsonCodec) Marshal(value any) ([]byte, error) {
	message, err := asMessage(value)
	if err != nil {
		return nil, err
	}
	spaced, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(message)
	if err != nil {
		return nil, err
	}
	compact := bytes.NewBuffer(make([]byte, 0, len(spaced)))
	err = json.Compact(compact, spaced)
	return compact.Bytes(), err
}

func (jsonCodec) Unmarshal(data []byte, value any) error {
	message, err := asMessage(value)
	switch {
	case err != nil:
		return err
	case len(data) == 0:
		return errors.New("the body is empty; send a JSON object")
	case len(data) > maxItems && CountUnquoted(data, ',') > 16*maxItems:
		return errTooManyItems
	}
	if err := protojson.Unmarshal(data, message); err != nil {
		return fmt.Errorf("%.300s", err.Error()) // It may quote a value of any length.
	}
	return nil
}

// CountUnquoted counts a byte where it stands outside the strings of a JSON text. That bounds
// what decoding would build: there is a comma for each field or item, and a brace for each object.
func CountUnquoted(data []byte, wanted byte) (count int) {
	inString := false
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case c == wanted && !inString:
			count++
		}
	}
	return count
}

type binaryCodec struct{}

func (binaryCodec) Name() string { return "proto" }

func (c binaryCodec) Marshal(value any) ([]byte, error) { return c.MarshalAppend(nil, value) }

// MarshalAppend lets Connect reuse its buffers.
func (binaryCodec) MarshalAppend(buffer []byte, value any) ([]byte, error) {
	message, err := asMessage(value)
	if err != nil {
		return nil, err
	}
	return proto.MarshalOptions{}.MarshalAppend(buffer, message)
}

func (binaryCodec) Unmarshal(data []byte, value any) error {
	message, err := asMessage(value)
	switch {
	case err != nil:
		return err
	case len(data) > smallBodyBytes && countFields(data) > maxItems:
		return errTooManyItems
	case len(data) > smallBodyBytes && nestsLists(message) && hasLongInnerList(data):
		return errTooManyItems
	}
	return proto.Unmarshal(data, message)
}

func nestsLists(message proto.Message) bool {
	switch message.(type) {
	case *tranchev1.ExchangeAllRequest, *tranchev1.ReportUsageRequest:
		return true
	}
	return false
}

// hasLongInnerList counts the fields inside each field, all together.
func hasLongInnerList(data []byte) bool {
	for inner := 0; len(data) > 0; {
		_, kind, length := protowire.ConsumeField(data)
		if length < 0 {
			break
		}
		if _, _, tagLength := protowire.ConsumeTag(data); kind == protowire.BytesType {
			item, _ := protowire.ConsumeBytes(data[tagLength:])
			fields := countFields(item)
			if inner += fields; fields > maxItems || inner > 4*maxItems {
				return true
			}
		}
		data = data[length:]
	}
	return false
}

// countFields stops at a malformed field, which decoding then reports.
func countFields(data []byte) (fields int) {
	for len(data) > 0 && fields <= maxItems {
		_, _, length := protowire.ConsumeField(data)
		if length < 0 {
			break
		}
		data, fields = data[length:], fields+1
	}
	return fields
}
