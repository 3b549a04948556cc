// Command emptyagent answers Check with an empty message, on a stock Connect handler, and
// /auth with 204, on a stock server. It is the floor that the agent is measured against.
//
//	emptyagent ADDRESS
package main

import (
	"context"
	"log"
	"net/http"
	"os"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
)

type empty struct {
	tranchev1connect.UnimplementedLimiterServiceHandler
}

func (empty) Check(context.Context, *tranchev1.CheckRequest) (*tranchev1.Decision, error) {
	return &tranchev1.Decision{}, nil
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: emptyagent ADDRESS")
	}
	http.Handle(tranchev1connect.NewLimiterServiceHandler(empty{}))
	http.HandleFunc("/auth", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	log.Fatal(http.ListenAndServe(os.Args[1], nil))
}
