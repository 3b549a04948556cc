package federate_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

// Two regions share a limit of three a month.
func Example() {
	coord := memcoord.New()
	for _, region := range []string{"us-east", "eu-west"} {
		limiter, err := federate.New(coord, federate.Config{Region: region, Limit: 3, Period: coordinator.Month})
		if err != nil {
			log.Fatal(err)
		}
		for range 2 {
			decision, err := limiter.Check(context.Background(), "user:42", 1)
			if err != nil {
				log.Fatal(err)
			}
			fmt.Println(region, decision.Reason, decision.Remaining)
		}
		_ = limiter.Close()
	}
	// Output:
	// us-east ok 2
	// us-east ok 1
	// eu-west ok 0
	// eu-west over_limit 0
}

// One export may run at a time. Work that may outlast the TTL must also call Renew.
func ExampleLimiter_Acquire() {
	ctx := context.Background()
	exports, err := federate.New(memcoord.New(), federate.Config{Algorithm: federate.Concurrency, Limit: 1})
	if err != nil {
		log.Fatal(err)
	}
	defer exports.Close()

	permit, decision, err := exports.Acquire(ctx, "acme", 1)
	fmt.Println(decision.Reason, permit.ExpiresIn.Round(10*time.Second), err)
	_, decision, err = exports.Acquire(ctx, "acme", 1)
	fmt.Println(decision.Reason, err)

	fmt.Println(exports.Release(permit.ID))
	_, decision, err = exports.Acquire(ctx, "acme", 1)
	fmt.Println(decision.Reason, err)
	// Output:
	// ok 30s <nil>
	// over_limit <nil>
	// <nil>
	// ok <nil>
}
