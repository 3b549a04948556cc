package etcdcoord

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tranche/tranche/internal/store/commit"
	"github.com/tranche/tranche/internal/store/shelf"
)

// shelfKeeper is embedded under this name so that the field is not exported.
type shelfKeeper = shelf.Keeper

func (c *Coordinator) openShelves() shelf.Store { return commit.Shelves(c.store, c.driver) }

// Range implements [commit.Driver] and [commit.ShelfDriver].
func (d *driver) Range(ctx context.Context, span commit.Span, limit int, withValues bool) (entries []commit.Entry, err error) {
	options := []clientv3.OpOption{clientv3.WithRange(d.ledgerKey(span.To)), clientv3.WithLimit(int64(limit))}
	if !withValues {
		options = append(options, clientv3.WithKeysOnly())
	}
	err = d.cluster.use(ctx, func(client *clientv3.Client) error {
		found, err := client.Get(ctx, d.ledgerKey(span.From), options...)
		if err != nil {
			return err
		}
		for _, stored := range found.Kvs {
			entries = append(entries, commit.Entry{ID: d.idOf(stored.Key), Value: stored.Value})
		}
		return nil
	})
	return entries, err
}

// Swap implements [commit.ShelfDriver].
func (d *driver) Swap(ctx context.Context, swap commit.Swap) error {
	unchanged := clientv3.Compare(clientv3.Value(d.ledgerKey(swap.Guard)), "=", string(swap.Old))
	if swap.Old == nil {
		unchanged = clientv3.Compare(clientv3.CreateRevision(d.ledgerKey(swap.Guard)), "=", 0)
	}
	var ops []clientv3.Op
	bytes := 0
	for _, e := range swap.Entries {
		ops, bytes = append(ops, d.setOp(e)), bytes+len(e.ID)+len(e.Value)
	}
	if swap.Clear != (commit.Span{}) {
		ops = append(ops, clientv3.OpDelete(d.ledgerKey(swap.Clear.From), clientv3.WithRange(d.ledgerKey(swap.Clear.To))))
	}
	ops = grouped(d.setOp(commit.Entry{ID: swap.Guard, Value: swap.New}), ops)
	tries, swapped := 0, false
	err := d.cluster.use(ctx, func(client *clientv3.Client) error {
		tries++
		response, err := client.Txn(ctx).If(unchanged).Then(ops...).Commit()
		swapped = err == nil && response.Succeeded
		return err
	})
	switch {
	case err != nil:
		return d.noteFull(err)
	case swapped:
		d.compactor.wrote(1+len(swap.Entries)+swap.Cleared, bytes)
		return nil
	case tries > 1:
		return shelf.ErrRepeated
	}
	return shelf.ErrConflict
}

func (d *driver) setOp(e commit.Entry) clientv3.Op {
	if len(e.Value) == 0 {
		return clientv3.OpDelete(d.ledgerKey(e.ID))
	}
	return clientv3.OpPut(d.ledgerKey(e.ID), string(e.Value))
}
