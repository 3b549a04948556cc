package pgcoord

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tranche/tranche/internal/store/commit"
)

const (
	// At this level, statements after the lock see what its previous holder committed.
	beginSQL = `BEGIN ISOLATION LEVEL READ COMMITTED`

	// The idle timeout releases the header's lock if this process freezes while it holds it.
	settingsSQL = `SELECT set_config('synchronous_commit', 'on', true),
		set_config('client_min_messages', 'warning', true),
		set_config('idle_in_transaction_session_timeout', '2s', true)`

	// An upsert, because FOR UPDATE locks nothing while the row is missing. Since
	// every round writes this row, even one that grants nothing waits for the
	// standby to confirm all that it read.
	lockSQL = `INSERT INTO tranche_header AS h (updates, header) VALUES (1, '')
		ON CONFLICT (only_row) DO UPDATE SET updates = h.updates + 1
		RETURNING header, updates - 1, ` + readingSQL

	readSQL = `SELECT header, coalesce(updates, 0), ` + readingSQL + `
		FROM (SELECT) AS always LEFT JOIN tranche_header ON true`

	// The incarnation is the cluster, its timeline, and the table, which a restored
	// dump creates anew. pg_control_checkpoint's timeline would lag a promotion.
	readingSQL = `clock_timestamp(),
		concat_ws('/', ` + timelineSQL + `, 'tranche_ledgers'::regclass::oid),
		(` + versionSQL + `)`
	timelineSQL = `(pg_control_system()).system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8)`

	loadSQL = `SELECT id, value FROM tranche_ledgers WHERE id = ANY($1)`

	putSQL = `WITH header AS (UPDATE tranche_header SET header = $1)
		INSERT INTO tranche_ledgers SELECT * FROM unnest($2::bytea[], $3::bytea[])
		ON CONFLICT (id) DO UPDATE SET value = excluded.value`

	sweepSQL = `DELETE FROM tranche_ledgers WHERE ctid = ANY(ARRAY(
		SELECT ctid FROM tranche_ledgers WHERE id < $1 ORDER BY id LIMIT $2))`
)

// driver implements [commit.Driver] with one transaction, in two round trips.
type driver struct {
	writes, reads, swaps *pgxpool.Pool
}

func (d *driver) close() {
	for _, pool := range []*pgxpool.Pool{d.writes, d.reads, d.swaps} {
		if pool != nil {
			pool.Close()
		}
	}
}

// Read implements [commit.Driver].
func (d *driver) Read(ctx context.Context, ids []string) (commit.Snapshot, error) {
	var batch pgx.Batch
	snapshot := queueLoad(&batch, readSQL, ids)
	if err := d.reads.SendBatch(ctx, &batch).Close(); err != nil {
		return commit.Snapshot{}, fmt.Errorf("postgres: %w", err)
	}
	return *snapshot, nil
}

// Update implements [commit.Driver].
func (d *driver) Update(ctx context.Context, ids []string, decide commit.Decide) (backlog bool, err error) {
	backlog, err = d.update(ctx, ids, decide)
	if isMissingTable(err) {
		// The database was emptied or replaced. The ledger fences once it has tables again.
		if _, _, err = migrate(ctx, d.writes.Config().ConnConfig); err != nil {
			return false, err
		}
		backlog, err = d.update(ctx, ids, decide)
	}
	if err != nil {
		return false, fmt.Errorf("postgres: %w", err)
	}
	return backlog, nil
}

func (d *driver) update(ctx context.Context, ids []string, decide commit.Decide) (backlog bool, err error) {
	err = withConn(ctx, d.writes, func(conn *pgx.Conn) (err error) {
		backlog, err = transact(ctx, conn, ids, decide)
		return err
	})
	return backlog, err
}

func withConn(ctx context.Context, pool *pgxpool.Pool, use func(*pgx.Conn) error) error {
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return err
	}
	if err := use(conn.Conn()); err != nil {
		// Closing rolls back, and the next connection looks for the primary again.
		_ = conn.Hijack().Close(ctx)
		return err
	}
	conn.Release()
	return nil
}

func transact(ctx context.Context, conn *pgx.Conn, ids []string, decide commit.Decide) (backlog bool, err error) {
	var load, save pgx.Batch
	load.Queue(beginSQL)
	load.Queue(settingsSQL)
	snapshot := queueLoad(&load, lockSQL, ids)
	if err := conn.SendBatch(ctx, &load).Close(); err != nil {
		return false, err
	}
	change, err := decide(*snapshot)
	if err != nil {
		return false, err
	}
	save.Queue(putSQL, change.Header, asBytes(change.IDs), change.Values)
	if len(change.Deleted) > 0 {
		save.Queue(deleteEntriesSQL, asBytes(change.Deleted))
	}
	if change.ExpiredBefore != "" {
		save.Queue(sweepSQL, []byte(change.ExpiredBefore), commit.MaxEntries).Exec(func(tag pgconn.CommandTag) error {
			backlog = tag.RowsAffected() == commit.MaxEntries
			return nil
		})
	}
	err = commitWith(ctx, conn, &save)
	return backlog, err
}

// commitWith ends a transaction with the statements in save.
func commitWith(ctx context.Context, conn *pgx.Conn, save *pgx.Batch) error {
	save.Queue(`COMMIT`)
	kept := conn.PgConn().CustomData()
	delete(kept, warningKey)
	if err := conn.SendBatch(ctx, save).Close(); err != nil {
		return err
	}
	// When the wait for a standby is cancelled, COMMIT succeeds with only a warning.
	if warning, warned := kept[warningKey]; warned {
		return fmt.Errorf("the commit is not confirmed: %s", warning)
	}
	return nil
}

const warningKey = "tranche.warning"

func keepWarning(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.SeverityUnlocalized == "WARNING" {
		conn.CustomData()[warningKey] = notice.Message
	}
}

// queueLoad adds the queries whose results fill the snapshot.
func queueLoad(batch *pgx.Batch, headerSQL string, ids []string) *commit.Snapshot {
	s := &commit.Snapshot{Values: make(map[string][]byte, len(ids))}
	batch.Queue(headerSQL).QueryRow(func(row pgx.Row) error {
		var version int64
		if err := row.Scan(&s.Header, &s.Updates, &s.Now, &s.Incarnation, &version); err != nil {
			return err
		}
		return checkVersion(version)
	})
	if len(ids) > 0 {
		batch.Queue(loadSQL, asBytes(ids)).Query(func(rows pgx.Rows) error {
			for rows.Next() {
				var id, value []byte
				if err := rows.Scan(&id, &value); err != nil {
					return err
				}
				s.Values[string(id)] = value
			}
			return rows.Err()
		})
	}
	return s
}

func asBytes(ids []string) [][]byte {
	converted := make([][]byte, len(ids))
	for i, id := range ids {
		converted[i] = []byte(id)
	}
	return converted
}
