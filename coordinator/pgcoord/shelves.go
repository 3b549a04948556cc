package pgcoord

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tranche/tranche/internal/store/commit"
	"github.com/tranche/tranche/internal/store/shelf"
)

const (
	rangeSQL = `SELECT id, CASE WHEN $4 THEN value END FROM tranche_ledgers WHERE id >= $1 AND id < $2 ORDER BY id LIMIT $3`

	// Each of these locks the guard's row, and affects none if another swap came first.
	addGuardSQL     = `INSERT INTO tranche_ledgers VALUES ($1, $2) ON CONFLICT DO NOTHING`
	replaceGuardSQL = `UPDATE tranche_ledgers SET value = $3 WHERE id = $1 AND value = $2`
	deleteGuardSQL  = `DELETE FROM tranche_ledgers WHERE id = $1 AND value = $2`

	putEntriesSQL = `INSERT INTO tranche_ledgers SELECT * FROM unnest($1::bytea[], $2::bytea[])
		ON CONFLICT (id) DO UPDATE SET value = excluded.value`
	deleteEntriesSQL = `DELETE FROM tranche_ledgers WHERE id = ANY($1)`
	clearSQL         = `DELETE FROM tranche_ledgers WHERE id >= $1 AND id < $2`
)

// shelfKeeper is embedded under this name so that the field is not exported.
type shelfKeeper = shelf.Keeper

func (c *Coordinator) openShelves() shelf.Store {
	return commit.Shelves(c.store, shelfDriver{c.driver})
}

// shelfDriver implements [commit.ShelfDriver]. A database that has lost its tables reads
// as empty, so that the shelves can be put back.
type shelfDriver struct{ *driver }

// Read implements [commit.ShelfDriver].
func (d shelfDriver) Read(ctx context.Context, ids []string) (commit.Snapshot, error) {
	snapshot, err := d.driver.Read(ctx, ids)
	if isMissingTable(err) {
		return commit.Snapshot{}, nil
	}
	return snapshot, err
}

// Range implements [commit.Driver] and [commit.ShelfDriver].
func (d *driver) Range(ctx context.Context, span commit.Span, limit int, withValues bool) ([]commit.Entry, error) {
	rows, _ := d.reads.Query(ctx, rangeSQL, []byte(span.From), []byte(span.To), limit, withValues) // The rows keep the error.
	entries, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (commit.Entry, error) {
		var id, value []byte
		err := row.Scan(&id, &value)
		return commit.Entry{ID: string(id), Value: value}, err
	})
	if err != nil && !isMissingTable(err) {
		return nil, fmt.Errorf("postgres: %w", err)
	}
	return entries, nil
}

// Swap implements [commit.ShelfDriver].
func (d shelfDriver) Swap(ctx context.Context, swap commit.Swap) error {
	swapped := false
	err := withConn(ctx, d.swaps, func(conn *pgx.Conn) error {
		var guard pgx.Batch
		guard.Queue(beginSQL)
		guard.Queue(settingsSQL)
		queueGuard(&guard, &swap).Exec(func(tag pgconn.CommandTag) error {
			swapped = tag.RowsAffected() == 1
			return nil
		})
		if err := conn.SendBatch(ctx, &guard).Close(); err != nil {
			return err
		}
		if !swapped {
			_, err := conn.Exec(ctx, `ROLLBACK`)
			return err
		}
		return commitWith(ctx, conn, saveOf(&swap))
	})
	switch {
	case err != nil:
		return fmt.Errorf("postgres: %w", err)
	case !swapped:
		return shelf.ErrConflict
	}
	return nil
}

func queueGuard(batch *pgx.Batch, swap *commit.Swap) *pgx.QueuedQuery {
	switch id := []byte(swap.Guard); {
	case swap.Old == nil:
		return batch.Queue(addGuardSQL, id, swap.New)
	case swap.New == nil:
		return batch.Queue(deleteGuardSQL, id, swap.Old)
	default:
		return batch.Queue(replaceGuardSQL, id, swap.Old, swap.New)
	}
}

func saveOf(swap *commit.Swap) *pgx.Batch {
	var save pgx.Batch
	var put, values, deleted [][]byte
	for _, e := range swap.Entries {
		if len(e.Value) == 0 {
			deleted = append(deleted, []byte(e.ID))
		} else {
			put, values = append(put, []byte(e.ID)), append(values, e.Value)
		}
	}
	if len(put) > 0 {
		save.Queue(putEntriesSQL, put, values)
	}
	if len(deleted) > 0 {
		save.Queue(deleteEntriesSQL, deleted)
	}
	if swap.Clear != (commit.Span{}) {
		save.Queue(clearSQL, []byte(swap.Clear.From), []byte(swap.Clear.To))
	}
	return &save
}
