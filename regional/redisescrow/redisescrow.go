// Package redisescrow is a [regional.RegionalEscrow] on Redis 7 or later: one
// server, a Sentinel group or a Cluster. Each region needs a store, a database or
// a key prefix of its own.
//
// When Redis may have lost a write, the balances are dropped and their credit is
// stranded. Windows that were open then allow no more overdrafts, and the region
// takes a new seat.
package redisescrow

import (
	"context"
	_ "embed"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/regional"
)

// format is the header's. Release 1 shares it, and drops hashes of any kind through the index.
const format = 1

var (
	//go:embed balance.lua
	balanceLua string
	//go:embed records.lua
	recordsLua string
	//go:embed calls.lua
	callsLua string

	script = redisstore.NewScript("escrow", format, redisledger.Lua(), redisledger.StocksLua(), balanceLua, recordsLua, callsLua)
)

// Escrow implements [regional.RegionalEscrow]. It is safe for concurrent use.
type Escrow struct {
	store *redisstore.Store
	// epochs has each partition's latest. Every call shows it, so that the store
	// learns of a flush.
	epochs []atomic.Int64
}

var (
	_ regional.RegionalEscrow    = (*Escrow)(nil)
	_ regional.OverdraftRefunder = (*Escrow)(nil)
	_ regional.StockCounter      = (*Escrow)(nil)
	_ regional.ReservationKeeper = (*Escrow)(nil)
)

// Open connects to the store that a URL names. It takes the URLs of
// rediscoord.Open, and refuses the same settings. A server that is out of reach is
// no error, because a limiter works without its escrow until that is back.
func Open(ctx context.Context, url string) (*Escrow, error) {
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
	// a write counts only once a majority of them has it.
	Nodes int
	// Timeout bounds one trip to Redis. The default is 2 s.
	Timeout time.Duration
}

// New is [Open] for an existing *redis.Client or *redis.ClusterClient, which
// [Escrow.Close] leaves open.
func New(ctx context.Context, client redis.UniversalClient, options Options) (*Escrow, error) {
	store, err := redisstore.Wrap(client, redisstore.Settings(options), script)
	if err != nil {
		return nil, err
	}
	return start(ctx, store)
}

func start(ctx context.Context, store *redisstore.Store) (*Escrow, error) {
	e := &Escrow{store: store, epochs: make([]atomic.Int64, len(store.Partitions()))}
	errs := store.Each(func(i int) error {
		_, err := e.send(ctx, i, &call{kind: callLease}, nil)
		return err
	})
	if err := redisstore.Vet(errs); err != nil {
		return nil, errors.Join(err, store.Close())
	}
	return e, nil
}

// Warnings lists the settings of the servers in reach that weaken the bound on
// overdrafts.
func (e *Escrow) Warnings(ctx context.Context) []string {
	found := make([][]string, len(e.epochs))
	e.store.Each(func(i int) error {
		server, err := e.store.Partitions()[i].Server(ctx)
		found[i] = server.Warnings
		return err
	})
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(found...))))
}

// Close releases the connections that [Open] made, and leaves the data alone.
func (e *Escrow) Close() error { return e.store.Close() }
