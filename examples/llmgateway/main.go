// Command llmgateway streams completions from a mock model, under limits on tokens,
// requests and open streams together. README.md shows how to run it.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/tranche/tranche/client"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	agent := flag.String("agent", "http://127.0.0.1:7411", "the URL of this region's agent, or of a load balancer over agents that share an escrow")
	tokenTime := flag.Duration("token-time", 5*time.Millisecond, "how long the mock model takes for a token")
	flag.Parse()

	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("serving on http://%s/v1/complete", listener.Addr())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = serve(ctx, listener, *agent, mockModel(*tokenTime))
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// serve runs until ctx ends, and then lets open streams finish and settle.
func serve(ctx context.Context, listener net.Listener, agent string, model model) error {
	limits, err := client.New(client.Config{Agent: agent})
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/complete", &gateway{tokens: limits.Policy(tokensPolicy), model: model})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
		grace, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		err = server.Shutdown(grace)
	}
	return errors.Join(err, limits.Close())
}
