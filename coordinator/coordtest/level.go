package coordtest

import (
	"testing"

	"github.com/tranche/tranche/coordinator"
)

// RunUpgrade checks a [coordinator.Upgrader] at the first level, and then upgrades it.
// The store must be empty, with none of its methods called yet.
func RunUpgrade(t *testing.T, backend coordinator.Backend) {
	t.Helper()
	upgrader, ok := backend.(coordinator.Upgrader)
	if !ok {
		t.Fatalf("%T is not a coordinator.Upgrader", backend)
	}
	upgrader.StartAt(coordinator.FirstLevel)
	c := newCaller(t, backend)
	c.wantLevel(backend, upgrader, coordinator.FirstLevel)
	upgrader.StartAt(coordinator.NewestLevel)

	first := c.seat(1, sixth)
	if reply := c.sit(first); reply.Outcome != coordinator.Served || reply.Share != 0 || reply.Seated {
		t.Fatalf("at the first level a seat got %+v", reply)
	}
	c.served(c.report(1, 5), 0, limit)
	bucket := &stocker{c, coordinator.TokenBucket}
	if replies := bucket.lease(coordinator.Batch{Stocks: []coordinator.StockRequest{bucket.ask(1, 1, 5)}}).Stocks; len(replies) > 0 {
		t.Fatalf("at the first level a stock got %+v", replies)
	}
	epoch := c.served(c.beside(2, 80), 80, 20).Epoch
	c.wantLevel(backend, upgrader, coordinator.FirstLevel)

	if before, err := upgrader.Upgrade(t.Context()); err != nil || before != coordinator.FirstLevel {
		t.Fatalf("Upgrade gave %d and %v, want the first level", before, err)
	}
	c.wantLevel(backend, upgrader, coordinator.NewestLevel)
	if c.served(c.beside(3, limit), 20, 0).Epoch != epoch {
		t.Error("the upgrade changed the epoch")
	}
	if _, seats := backend.(coordinator.Seating); seats {
		if reply := c.sit(first); reply.Share != 0 {
			t.Errorf("a window from before the upgrade gave a seat %+v", reply)
		}
		c.window.EndMs++
		c.seated(1, sixth)
	}
	if hasStocks(t, backend) {
		bucket.gets(bucket.ask(2, 1, limit), limit)
	}
	staysAtNewestLevel(c, backend, upgrader)
}

func staysAtNewestLevel(c *caller, admin coordinator.Admin, upgrader coordinator.Upgrader) {
	upgrader.StartAt(coordinator.FirstLevel)
	c.order(admin, coordinator.DeclareLoss, "")
	c.order(admin, coordinator.LiftFence, "")
	c.wantLevel(admin, upgrader, coordinator.NewestLevel)
	if before, err := upgrader.Upgrade(c.t.Context()); err != nil || before != coordinator.NewestLevel {
		c.t.Errorf("an upgrade with nothing to do gave %d and %v", before, err)
	}
}

func (c *caller) wantLevel(admin coordinator.Admin, upgrader coordinator.Upgrader, want coordinator.Level) {
	c.t.Helper()
	if reported := c.status(admin).Level; reported != want || upgrader.Level() != want {
		c.t.Fatalf("Status gives level %d and Level %d, want %d", reported, upgrader.Level(), want)
	}
}
