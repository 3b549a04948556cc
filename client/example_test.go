package client_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

// This calls an agent of `tranche dev`.
func Example() {
	limits, err := client.New(client.Config{Agent: "http://127.0.0.1:7411"})
	if err != nil {
		log.Fatal(err)
	}
	defer limits.Close()
	decision, err := limits.Policy("api").Check(context.Background(), "acme", 1)
	fmt.Println(decision.Allowed, decision.Remaining, err)
}

// This leases from the coordinator of `tranche dev`, and decides without a network call.
func Example_inProcess() {
	limits, err := client.New(client.Config{Coordinators: []string{"http://127.0.0.1:7400"}, Region: "us-east"})
	if err != nil {
		log.Fatal(err)
	}
	defer limits.Close()
	allowed, _, err := limits.CheckAll(context.Background(), []client.Check{
		{Policy: "api", Key: "acme", Cost: 1},
		{Policy: "llm", Key: "acme", Cost: 250},
	})
	fmt.Println(allowed, err)
}

func ExampleWait() {
	limiter, err := federate.New(memcoord.New(), federate.Config{Limit: 2, Window: 100 * time.Millisecond})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	for job := range 3 {
		decision, err := client.Wait(context.Background(), limiter, "crawler", 1)
		fmt.Println(job, decision.Allowed, err)
	}
	// Output:
	// 0 true <nil>
	// 1 true <nil>
	// 2 true <nil>
}

// Jobs take turns under a concurrency limit of 1.
func ExampleWaitAcquire() {
	limiter, err := federate.New(memcoord.New(), federate.Config{Algorithm: federate.Concurrency, Limit: 1})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	run := func(ctx context.Context, job int) error {
		permit, _, err := client.WaitAcquire(ctx, limiter, "exports", 1)
		if err != nil {
			return err
		}
		defer permit.Release()
		// The job runs in this context, which ends if the permit is lost.
		ctx = permit.Context(ctx)
		fmt.Println("job", job)
		return context.Cause(ctx)
	}
	for job := range 2 {
		if err := run(context.Background(), job); err != nil {
			fmt.Println(err)
		}
	}
	// Output:
	// job 0
	// job 1
}
