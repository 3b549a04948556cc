package etcdcoord

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/commit"
)

// The keys beneath the prefix.
const (
	headerKey  = "header"
	ledgersDir = "ledgers/"
	notesDir   = "notes/"
)

// layoutVersion is the first byte of the header, and covers how keys are named.
const layoutVersion = 1

// etcd allows 128 operations along any path through nested transactions, so
// groups of this size carry all of commit.MaxEntries.
const groupSize = 64

// driver implements [commit.Driver]. Every update writes the header, so a
// compare-and-swap on that one key covers all that was read with it.
type driver struct {
	cluster   *cluster
	compactor *compactor
	prefix    string
}

func (d *driver) close() {
	d.compactor.stop()
	d.cluster.close()
}

func (d *driver) ledgerKey(id string) string { return d.prefix + ledgersDir + id }

func (d *driver) idOf(key []byte) string { return string(key[len(d.prefix)+len(ledgersDir):]) }

// Read implements [commit.Driver].
func (d *driver) Read(ctx context.Context, ids []string) (snapshot commit.Snapshot, err error) {
	err = d.cluster.use(ctx, func(client *clientv3.Client) error {
		response, err := client.Txn(ctx).Then(d.loadOps(ids)...).Commit()
		if err == nil {
			snapshot, _, err = d.snapshotOf(response)
		}
		return err
	})
	return snapshot, err
}

// Update implements [commit.Driver].
func (d *driver) Update(ctx context.Context, ids []string, decide commit.Decide) (backlog bool, err error) {
	load := d.loadOps(ids)
	err = d.cluster.use(ctx, func(client *clientv3.Client) (err error) {
		backlog, err = d.swap(ctx, client, load, decide)
		return err
	})
	return backlog, d.noteFull(err)
}

// noteFull compacts if err says that the quota is full, and adds the rest of the cure.
func (d *driver) noteFull(err error) error {
	if errors.Is(err, rpctypes.ErrNoSpace) {
		d.compactor.wake()
		err = fmt.Errorf("%w (run etcdctl defrag, then etcdctl alarm disarm)", err)
	}
	return err
}

// swap tries until it wins or ctx ends. A lost swap brings back the winner's
// state, so the loser tries again a round trip sooner than the winner can, and
// coordinators take turns.
func (d *driver) swap(ctx context.Context, client *clientv3.Client, load []clientv3.Op, decide commit.Decide) (backlog bool, err error) {
	loaded, err := client.Txn(ctx).Then(load...).Commit()
	if err != nil {
		return false, err
	}
	var sweep *expired
	for {
		snapshot, revision, err := d.snapshotOf(loaded)
		if err != nil {
			return false, err
		}
		change, err := decide(snapshot)
		if err != nil {
			return false, err
		}
		if sweep == nil {
			if sweep, err = d.findExpired(ctx, client, change.ExpiredBefore); err != nil {
				return false, err
			}
		}
		save, bytes := d.saveOps(change)
		if sweep.count > 0 {
			// The sweep was found on the first try. If the clock has been reset since, fewer windows count as expired.
			end := min(sweep.end, d.ledgerKey(change.ExpiredBefore))
			save = append(save, clientv3.OpDelete(d.ledgerKey(""), clientv3.WithRange(end)))
		}
		unchanged := clientv3.Compare(clientv3.ModRevision(d.prefix+headerKey), "=", revision)
		if loaded, err = client.Txn(ctx).If(unchanged).Then(save...).Else(load...).Commit(); err != nil {
			return false, err
		}
		if loaded.Succeeded {
			d.compactor.wrote(1+len(change.IDs)+len(change.Deleted)+sweep.count, bytes)
			return sweep.count == commit.MaxEntries, nil
		}
	}
}

func (d *driver) loadOps(ids []string) []clientv3.Op {
	gets := make([]clientv3.Op, len(ids))
	for i, id := range ids {
		gets[i] = clientv3.OpGet(d.ledgerKey(id))
	}
	header := clientv3.OpGet(d.prefix + headerKey)
	if len(gets) <= groupSize {
		// etcd takes any nested transaction for a write, and puts it through its log.
		return append([]clientv3.Op{header}, gets...)
	}
	return grouped(header, gets)
}

func (d *driver) saveOps(change commit.Change) (ops []clientv3.Op, bytes int) {
	writes := make([]clientv3.Op, len(change.IDs), len(change.IDs)+len(change.Deleted))
	for i, id := range change.IDs {
		writes[i] = clientv3.OpPut(d.ledgerKey(id), string(change.Values[i]))
		bytes += len(id) + len(change.Values[i])
	}
	for _, id := range change.Deleted {
		writes, bytes = append(writes, clientv3.OpDelete(d.ledgerKey(id))), bytes+len(id)
	}
	header := string(append([]byte{layoutVersion}, change.Header...))
	return grouped(clientv3.OpPut(d.prefix+headerKey, header), writes), bytes + len(header)
}

func grouped(first clientv3.Op, rest []clientv3.Op) []clientv3.Op {
	ops := []clientv3.Op{first}
	for group := range slices.Chunk(rest, groupSize) {
		ops = append(ops, clientv3.OpTxn(nil, group, nil))
	}
	return ops
}

// snapshotOf reads the answer to loadOps. The revision is the header's, or 0.
func (d *driver) snapshotOf(response *clientv3.TxnResponse) (snapshot commit.Snapshot, revision int64, err error) {
	// A restore that changes the members or the cluster token changes the id.
	snapshot.Incarnation = strconv.FormatUint(response.Header.ClusterId, 16)
	snapshot.Now = time.Now()
	for _, header := range response.Responses[0].GetResponseRange().Kvs {
		if snapshot.Header, err = unwrap(header.Value, "header"); err != nil {
			return commit.Snapshot{}, 0, err
		}
		snapshot.Updates, revision = header.Version, header.ModRevision
	}
	snapshot.Values = map[string][]byte{}
	d.collect(snapshot.Values, response.Responses[1:])
	return snapshot, revision, nil
}

func (d *driver) collect(values map[string][]byte, responses []*pb.ResponseOp) {
	for _, response := range responses {
		d.collect(values, response.GetResponseTxn().GetResponses())
		for _, entry := range response.GetResponseRange().GetKvs() {
			values[d.idOf(entry.Key)] = entry.Value
		}
	}
}

// unwrap checks and removes a value's leading layoutVersion.
func unwrap(stored []byte, what string) ([]byte, error) {
	switch {
	case len(stored) < 2 || stored[0] == 0:
		return nil, fmt.Errorf("the stored %s is damaged", what)
	case stored[0] > layoutVersion:
		return nil, fmt.Errorf("%w: etcd %s version %d, and this release reads up to %d",
			coordinator.ErrNewerFormat, what, stored[0], layoutVersion)
	}
	return stored[1:], nil
}

// expired is the first count ledger keys, which sort before end.
type expired struct {
	count int
	end   string
}

// findExpired bounds a deletion, since etcd serves no other write during one.
func (d *driver) findExpired(ctx context.Context, client *clientv3.Client, before string) (*expired, error) {
	if before == "" {
		return &expired{}, nil
	}
	found, err := client.Get(ctx, d.ledgerKey(""), clientv3.WithRange(d.ledgerKey(before)),
		clientv3.WithLimit(commit.MaxEntries), clientv3.WithKeysOnly(), clientv3.WithSerializable())
	if err != nil || len(found.Kvs) == 0 {
		return &expired{}, err
	}
	return &expired{count: len(found.Kvs), end: string(found.Kvs[len(found.Kvs)-1].Key) + "\x00"}, nil
}
