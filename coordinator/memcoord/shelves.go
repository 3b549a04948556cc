package memcoord

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/stockledger"
	"github.com/tranche/tranche/internal/store/shelf"
	"github.com/tranche/tranche/internal/store/shelfmem"
)

// shelfKeeper is embedded under this name so that the field is not exported.
type shelfKeeper = shelf.Keeper

func (c *Coordinator) openShelves() shelf.Store { return shelves{c, &c.shelved} }

// shelved has a lock of its own, so that leases do not wait for it.
type shelved struct {
	mu   sync.Mutex
	held shelfmem.Shelves
}

type shelves struct {
	c *Coordinator
	*shelved
}

func (s shelves) Get(ctx context.Context, name string, keys []string) (shelf.Stamp, [][]byte, error) {
	if err := cmp.Or(shelf.ValidateGet(name, keys), ctx.Err()); err != nil {
		return 0, nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	stamp, values := s.held.Get(name, keys)
	return stamp, values, nil
}

func (s shelves) Put(ctx context.Context, name string, last, next shelf.Stamp, items []shelf.Item) error {
	if err := cmp.Or(shelf.ValidatePut(name, last, next, items), ctx.Err()); err != nil {
		return err
	}
	if s.c.Level() < shelf.Level {
		return shelf.ErrLevel
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.held.Put(name, last, next, items)
}

func (s shelves) Scan(ctx context.Context, name, cursor string, count int) ([]shelf.Item, string, error) {
	if err := cmp.Or(shelf.ValidateName(name), ctx.Err()); err != nil {
		return nil, "", err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.held.Scan(name, cursor, count)
}

func (s shelves) List(ctx context.Context, prefix string) ([]string, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.held.List(prefix), nil
}

func (s shelves) Drop(ctx context.Context, name string) error {
	if err := cmp.Or(shelf.ValidateName(name), ctx.Err()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held.Drop(name)
	return nil
}

func (s shelves) Ledgers(ctx context.Context, policy string, window coordinator.Window, cursor string, count int) ([]shelf.Ledger, string, error) {
	if err := ctx.Err(); err != nil {
		return nil, "", err
	}
	s.c.mu.Lock()
	scan, err := shelfmem.ScanLedgers(&s.c.meta, &s.c.books, ledger.BookID{Policy: policy, Window: window}, cursor, count)
	s.c.mu.Unlock()
	if err != nil {
		return nil, "", err
	}
	ledgers, next := scan.Finish()
	return ledgers, next, nil
}

func (s shelves) LedgersOf(ctx context.Context, policy string, window coordinator.Window, keys []string) ([]shelf.Ledger, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s.c.mu.Lock()
	finish := shelfmem.FindLedgers(&s.c.meta, &s.c.books, ledger.BookID{Policy: policy, Window: window}, keys)
	s.c.mu.Unlock()
	return finish(), nil
}

func (s shelves) InspectStock(ctx context.Context, r *coordinator.StockRequest) (stockledger.Usage, error) {
	if err := ctx.Err(); err != nil {
		return stockledger.Usage{}, err
	}
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	return s.c.stocks.Inspect(&s.c.meta, r, time.Now().UnixMilli()), nil
}
