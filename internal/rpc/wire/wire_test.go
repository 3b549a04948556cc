package wire

import (
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

// filled returns a value whose every field is set and distinct, so that a field
// added to package coordinator and not to the wire fails here.
func filled[T any]() T {
	var value T
	next := 0
	var fill func(v reflect.Value)
	fill = func(v reflect.Value) {
		next++
		switch {
		case v.Kind() == reflect.Struct:
			for i := range v.NumField() {
				fill(v.Field(i))
			}
		case v.Kind() == reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 2, 2))
			fill(v.Index(0))
			fill(v.Index(1))
		case v.Kind() == reflect.String:
			v.SetString("é" + strconv.Itoa(next))
		case v.Kind() == reflect.Bool:
			v.SetBool(true)
		case v.Kind() == reflect.Uint8:
			v.SetUint(uint64(next%7 + 1))
		case v.CanFloat():
			v.SetFloat(1 / float64(next))
		case v.CanUint():
			v.SetUint(1<<63 + uint64(next))
		default:
			v.SetInt(1<<52 + int64(next))
		}
	}
	fill(reflect.ValueOf(&value).Elem())
	return value
}

func sent[M proto.Message](t *testing.T, message M) M {
	t.Helper()
	data, err := proto.Marshal(message)
	if err == nil {
		message = message.ProtoReflect().New().Interface().(M)
		err = proto.Unmarshal(data, message)
	}
	if err != nil {
		t.Fatal(err)
	}
	return message
}

func TestEveryFieldButTheTermsCrossesTheWire(t *testing.T) {
	batch, result := filled[coordinator.Batch](), filled[coordinator.Result]()
	exchange, notices := filled[coordinator.Exchange](), filled[coordinator.Notices]()
	batch.Requests[0].Key, exchange.Post[0].Name = "\xff\x00", "\xfe"
	gotBatch := DecodeBatch(sent(t, EncodeBatch(&batch)))
	for i := range batch.Requests {
		batch.Requests[i].Terms = coordinator.Terms{}
	}
	for i := range batch.Seats {
		batch.Seats[i].Terms = coordinator.Terms{}
	}
	for i := range batch.Stocks {
		batch.Stocks[i].Terms, batch.Stocks[i].RefillUs = coordinator.Terms{}, 0
	}
	if diff := cmp.Diff(batch, gotBatch) +
		cmp.Diff(result, DecodeResult(sent(t, EncodeResult(&result)))) +
		cmp.Diff(exchange, DecodeExchange(sent(t, EncodeExchange(&exchange)))) +
		cmp.Diff(notices, DecodeNotices(sent(t, EncodeNotices(notices)))); diff != "" {
		t.Error(diff)
	}
}

func TestOutcomesHaveTheSameNumbersOnTheWire(t *testing.T) {
	for outcome := coordinator.Served; outcome.String() != "unknown"; outcome++ {
		want := "OUTCOME_" + strings.ToUpper(strings.ReplaceAll(outcome.String(), " ", "_"))
		if got := tranchev1.Outcome(outcome).String(); got != want {
			t.Errorf("outcome %d is %s, want %s", outcome, got, want)
		}
	}
}

func TestAnOutcomeFromALaterReleaseGrantsNothing(t *testing.T) {
	// 257 would wrap round to Served.
	result := DecodeResult(&tranchev1.LeaseResponse{Grants: []*tranchev1.Grant{{Outcome: 257, Granted: 5}}})
	if result.Replies[0] != (coordinator.Reply{}) {
		t.Errorf("got %+v", result.Replies[0])
	}
}

func TestAStockFromALaterReleaseIsNotMistakenForAKnownOne(t *testing.T) {
	result := DecodeResult(&tranchev1.LeaseResponse{Stocks: []*tranchev1.StockGrant{{Outcome: 257, Granted: 5}}})
	if diff := cmp.Diff([]coordinator.StockReply{{}}, result.Stocks); diff != "" {
		t.Error(diff)
	}
	batch := DecodeBatch(&tranchev1.LeaseRequest{Stocks: []*tranchev1.StockPosition{{Policy: "p", Key: []byte("k"), Holder: 1, Algorithm: 257, WindowMs: 1000}}})
	if batch.Validate() == nil {
		t.Errorf("the algorithm 257 was read as %v", batch.Stocks[0].Stock.Algorithm)
	}
}
