package pgcoord_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/coordtest"
	"github.com/tranche/tranche/coordinator/pgcoord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/committest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/shelftest"
	"github.com/tranche/tranche/migrations"
)

func open(t *testing.T, url string) *pgcoord.Coordinator {
	t.Helper()
	coord, err := pgcoord.Open(t.Context(), url)
	fleettest.Must(t, err)
	t.Cleanup(func() { fleettest.Must(t, coord.Close()) })
	return coord
}

// query runs statements on a connection of their own, and returns the first
// value of the last one's first row.
func query(t *testing.T, url, sql string) (value string) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	fleettest.Must(t, err)
	defer conn.Close(t.Context())
	results, err := conn.PgConn().Exec(t.Context(), sql).ReadAll()
	fleettest.Must(t, err)
	if rows := results[len(results)-1].Rows; len(rows) > 0 {
		value = string(rows[0][0])
	}
	return value
}

func count(t *testing.T, url, table string) int {
	t.Helper()
	rows, err := strconv.Atoi(query(t, url, "SELECT count(*) FROM "+table))
	fleettest.Must(t, err)
	return rows
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one that says %q", err, text)
	}
}

// These checks break nothing, so they share a server, with a database each.
func TestOnOneServer(t *testing.T) {
	f := fleettest.New(t)
	// The coordinator must override each of these.
	pg := f.Postgres("default_transaction_isolation=serializable", "synchronous_commit=off", "client_min_messages=error")
	databases := 0
	database := func(t *testing.T, addr string) string {
		databases++
		name := fmt.Sprint("test", databases)
		query(t, pg.URL(), "CREATE DATABASE "+name)
		return fleet.PostgresURL(addr, name)
	}
	direct := func(t *testing.T) string { return database(t, pg.Addr) }
	pooled := func(t *testing.T, connections int) string {
		addr, err := f.StartPgBouncer(t.Context(), pg.Addr, connections)
		fleettest.Must(t, err)
		return database(t, addr)
	}

	t.Run("conformance", func(t *testing.T) {
		coordtest.Run(t, func(t *testing.T) coordinator.Backend { return open(t, direct(t)) })
	})
	t.Run("conformance through PgBouncer", func(t *testing.T) {
		coordtest.Run(t, func(t *testing.T) coordinator.Backend { return open(t, pooled(t, 3)) })
	})
	committest.Run(t, func(t *testing.T) committest.Store {
		url := direct(t)
		return committest.Store{
			Open:    func() coordinator.Backend { return open(t, url) },
			Entries: func() int { return count(t, url, "tranche_ledgers") },
			Notes:   func() int { return count(t, url, "tranche_notes") },
			Erase:   func() { query(t, url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public") },
			SetVersions: func(version byte) {
				query(t, url, fmt.Sprintf(`UPDATE tranche_ledgers SET value = set_byte(value, 0, %d) WHERE substr(value, 1, 1) = '\x01'`, version))
			},
		}
	})
	t.Run("shelves", func(t *testing.T) { checkShelves(t, direct, func(t *testing.T) string { return pooled(t, 3) }) })
	t.Run("simultaneous migrations", func(t *testing.T) { migrateAtOnce(t, direct(t)) })
	t.Run("simultaneous migrations through PgBouncer", func(t *testing.T) { migrateAtOnce(t, pooled(t, 3)) })
	t.Run("simultaneous migrations on one pooled connection", func(t *testing.T) { migrateAtOnce(t, pooled(t, 1)) })
	t.Run("a failed migration leaves nothing", func(t *testing.T) { failMigration(t, direct(t)) })
	t.Run("a newer schema is refused", func(t *testing.T) { refuseNewerSchema(t, direct(t)) })
	t.Run("serving needs no right to create tables", func(t *testing.T) { serveUnprivileged(t, direct(t)) })
	t.Run("an emptied header fences", func(t *testing.T) {
		url := direct(t)
		coord := open(t, url)
		committest.Granted(t, coord, committest.Need("key", 1, 1), 1)
		query(t, url, "TRUNCATE tranche_header, tranche_ledgers")
		committest.Fenced(t, coord)
	})
	t.Run("schemas keep deployments apart", func(t *testing.T) {
		url := direct(t)
		query(t, url, "CREATE SCHEMA a; CREATE SCHEMA b")
		committest.Granted(t, open(t, url+"&search_path=a"), committest.Need("key", 1, 100), 100)
		committest.Granted(t, open(t, url+"&search_path=b"), committest.Need("key", 2, 100), 100)
	})
	t.Run("tables later on the path are kept", func(t *testing.T) { findTablesLaterOnThePath(t, direct(t)) })
	t.Run("a missing schema is named", func(t *testing.T) {
		_, err := pgcoord.Open(t.Context(), direct(t)+"&search_path=absent")
		wantError(t, err, "create the schema")
	})
	t.Run("a hidden timeline is refused", func(t *testing.T) { refuseHiddenTimeline(t, direct) })
	t.Run("the fixture of schema 1 opens", func(t *testing.T) {
		dump, err := os.ReadFile("testdata/schema1.sql")
		fleettest.Must(t, err)
		url := direct(t)
		query(t, url, string(dump))
		committest.CheckFixture(t, open(t, url))
	})
	t.Run("the fixture of level 2 opens", func(t *testing.T) {
		dump, err := os.ReadFile("testdata/level2.sql")
		fleettest.Must(t, err)
		url := direct(t)
		query(t, url, string(dump))
		committest.CheckSeats(t, open(t, url))
	})
	t.Run("the fixture of stocks opens", func(t *testing.T) {
		rows, err := os.ReadFile("testdata/stocks.sql")
		fleettest.Must(t, err)
		url := direct(t)
		coord := open(t, url)
		query(t, url, string(rows))
		committest.CheckStocks(t, coord)
	})
}

func migrateAtOnce(t *testing.T, url string) {
	files, err := migrations.FS.ReadDir(".")
	fleettest.Must(t, err)
	var starts errgroup.Group
	for range 8 {
		starts.Go(func() error {
			_, to, err := pgcoord.Migrate(t.Context(), url)
			if err == nil && to != int64(len(files)) {
				err = fmt.Errorf("migrated to version %d, and there are %d files", to, len(files))
			}
			return err
		})
	}
	fleettest.Must(t, starts.Wait())
	if rows := count(t, url, "tranche_schema"); rows != len(files)+1 {
		t.Errorf("%d versions are recorded, want 0 to %d once each", rows, len(files))
	}
	if from, to, err := pgcoord.Migrate(t.Context(), url); err != nil || from != to {
		t.Errorf("a later run went from %d to %d; error %v", from, to, err)
	}
	committest.Granted(t, open(t, url), committest.Need("key", 1, 1), 1)
}

func failMigration(t *testing.T, url string) {
	query(t, url, "CREATE TABLE tranche_notes ()")
	_, _, err := pgcoord.Migrate(t.Context(), url)
	wantError(t, err, `"tranche_notes" already exists`)
	query(t, url, "DROP TABLE tranche_notes")
	if from, _, err := pgcoord.Migrate(t.Context(), url); err != nil || from != 0 {
		t.Errorf("the next run began at version %d; error %v", from, err)
	}
}

func refuseNewerSchema(t *testing.T, url string) {
	running := open(t, url)
	committest.Granted(t, running, committest.Need("key", 1, 1), 1)
	query(t, url, "INSERT INTO tranche_schema (version_id, is_applied) VALUES (99, true)")
	_, err := pgcoord.Open(t.Context(), url)
	wantError(t, err, "schema version 99")
	fleettest.Eventually(t, committest.Patience, func(ctx context.Context) error {
		if _, err := committest.Try(ctx, running, committest.Need("key", 1, 2)); !errors.Is(err, coordinator.ErrNewerFormat) {
			return fmt.Errorf("a running coordinator answered %w", err)
		}
		return nil
	})
	if !errors.Is(err, coordinator.ErrNewerFormat) {
		t.Errorf("%v does not wrap ErrNewerFormat", err)
	}
}

func serveUnprivileged(t *testing.T, owner string) {
	query(t, owner, "CREATE ROLE tranche LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
	url := strings.Replace(owner, "postgres@", "tranche@", 1)
	_, err := pgcoord.Open(t.Context(), url)
	wantError(t, err, "permission denied")
	wantError(t, err, "tranche migrate")

	_, _, err = pgcoord.Migrate(t.Context(), owner)
	fleettest.Must(t, err)
	query(t, owner, `GRANT SELECT ON tranche_schema TO tranche;
		GRANT SELECT, INSERT, UPDATE, DELETE ON tranche_header, tranche_ledgers, tranche_notes TO tranche`)
	coordtest.Run(t, func(t *testing.T) coordinator.Backend { return open(t, url) })
	shelftest.Run(t, open(t, url))
}

func TestBadURLs(t *testing.T) {
	for url, want := range map[string]string{
		"host=127.0.0.1 password=hunter2":                             "must begin with postgres://",
		"postgres://u:hunter2@127.0.0.1/db?ssl_mode=require":          `unknown parameter "ssl_mode"`,
		"postgres://u:hunter2@127.0.0.1/db?sslmode=yes":               "sslmode is invalid",
		"postgres://u:hunter2@127.0.0.1:port/db":                      "port",
		"postgres://127.0.0.1/db?sslpassword=hunter2&sslmode=yes":     "sslmode is invalid",
		"postgres://127.0.0.1/db?password=a&hunter2":                  "a parameter is unknown",
		"postgres://u:a/hunter2@127.0.0.1/db":                         "percent-encode",
		"postgres://u:a?hunter2@127.0.0.1/db":                         "percent-encode",
		"postgres://u:a#hunter2@127.0.0.1/db":                         "percent-encode",
		"postgres://u:%hunter2@127.0.0.1/db":                          "percent-encode",
		"postgres://u:a@hunter2@127.0.0.1/db":                         "percent-encode",
		"postgres://u:hunter2@127.0.0.1?sslmode=a&sslmode=b":          "repeated",
		"postgres://u:hunter2@127.0.0.1?target_session_attrs=standby": "only a primary",
	} {
		_, err := pgcoord.Open(t.Context(), url)
		if !errors.Is(err, coordinator.ErrInvalid) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want ErrInvalid that says %q and hides the password", url, err, want)
		}
	}
}
