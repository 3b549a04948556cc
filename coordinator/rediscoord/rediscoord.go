// Package rediscoord is a coordinator on Redis 7 or later: one server, a Sentinel
// group or a Cluster. Any number of processes may share one store.
//
// Redis can forget writes. After a restart, a promotion, a flush or the move of a
// Cluster slot, the keys concerned are fenced until their open windows end.
package rediscoord

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/internal/store/shelf"
)

var (
	//go:embed meta.lua
	metaLua string
	//go:embed lease.lua
	leaseLua string
	//go:embed calls.lua
	callsLua string

	script = redisstore.NewScript("coord", int(coordinator.NewestLevel),
		redisledger.Lua(), redisledger.SeatsLua(), redisledger.StocksLua(), metaLua, leaseLua, callsLua)
)

// Coordinator implements [coordinator.Backend], [coordinator.Seating] and [coordinator.Upgrader].
type Coordinator struct {
	shelfKeeper
	store      *redisstore.Store
	partitions []*partition
}

var (
	_ coordinator.Backend  = (*Coordinator)(nil)
	_ coordinator.Seating  = (*Coordinator)(nil)
	_ coordinator.Upgrader = (*Coordinator)(nil)
)

// Open connects to the store that a URL names:
//
//	redis://[user:password@]host[:port][/db]
//	redis+sentinel://[user:password@]host1,host2/name[/db]?nodes=3
//	redis+cluster://[user:password@]host1,host2?nodes=3
//
// With rediss in place of redis it uses TLS. docs/redis.md lists the parameters.
//
// A bad URL, a wrong password, and a server that may evict ledgers or forbids a
// command are errors that wrap [coordinator.ErrInvalid]. Any other error means that
// the store is out of reach for now.
//
// Once open, a coordinator recovers from every failure by itself.
func Open(ctx context.Context, url string) (*Coordinator, error) {
	store, err := redisstore.Open(url, script)
	if err != nil {
		return nil, err
	}
	return start(ctx, store)
}

// Options are for [New]. The zero value suits a single server.
type Options struct {
	// Prefix starts every key. The default is "tranche".
	Prefix string
	// Nodes is the number of servers in each shard, the primary included. From 3,
	// a grant counts only once a majority of them has it.
	Nodes int
	// Timeout bounds one trip to Redis. The default is 2 s.
	Timeout time.Duration
}

// New is [Open] for an existing *redis.Client or *redis.ClusterClient, which
// [Coordinator.Close] leaves open.
func New(ctx context.Context, client redis.UniversalClient, options Options) (*Coordinator, error) {
	store, err := redisstore.Wrap(client, redisstore.Settings(options), script)
	if err != nil {
		return nil, err
	}
	return start(ctx, store)
}

func start(ctx context.Context, store *redisstore.Store) (*Coordinator, error) {
	c := &Coordinator{store: store}
	c.shelfKeeper = shelf.Keep(c.openShelves)
	for _, p := range store.Partitions() {
		c.partitions = append(c.partitions, &partition{Partition: p, whole: c, random: rand.Uint64})
	}
	errs := store.Each(func(i int) error {
		p := c.partitions[i]
		_, err := p.send(ctx, redisstore.Call{Message: p.begin(callProbe, nil, 0)})
		return err
	})
	failure := redisstore.Vet(errs)
	if c.Level() == 0 {
		// Any partition in reach is empty, so only the others can tell the store's level.
		failure = cmp.Or(failure, partialFailure(errs))
	}
	if failure != nil {
		return nil, errors.Join(failure, store.Close())
	}
	return c, nil
}

// Close releases the connections that [Open] made, and leaves the data alone.
func (c *Coordinator) Close() error { return c.store.Close() }
