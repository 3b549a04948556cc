package coordinatord

import (
	"context"
	"errors"
	"time"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/internal/store/shelf"
)

// shelves returns the store's, errNotOpen or [registry.ErrNoShelves].
func (s *Server) shelves() (shelf.Store, error) {
	store, err := s.backend()
	if err != nil {
		return nil, err
	}
	if shelves := shelf.Of(store); shelves != nil {
		return shelves, nil
	}
	return nil, registry.ErrNoShelves
}

// nowMs estimates the store's clock.
func (s *Server) nowMs() int64 {
	if estimateMs := s.health.estimateMs(); estimateMs != 0 {
		return estimateMs
	}
	return time.Now().UnixMilli()
}

// termsOf returns a key's terms under a policy at a moment, by its present settings.
func (s *Server) termsOf(r *rule, key string, atMs int64) account.Terms {
	if r.caps != nil {
		// A node is not the key of the same name, so that key's plan, cycle and block do not apply.
		terms := r.keys.Terms(key, nil, atMs)
		if most, capped := r.caps.Of(key); capped {
			terms.Limit, terms.Standing = most, most
		}
		return terms
	}
	return r.keys.Terms(key, s.registry.Settings(key), atMs)
}

// unblockedTermsOf gives the terms that the key would have without a block.
func (s *Server) unblockedTermsOf(r *rule, key string, atMs int64) account.Terms {
	settings := s.registry.Settings(key)
	if settings != nil && settings.Blocked {
		settings = new(*settings)
		settings.Blocked = false
	}
	return r.keys.Terms(key, settings, atMs)
}

// WatchKeys implements the RPC with that name.
func (s *Server) WatchKeys(ctx context.Context, request *tranchev1.WatchKeysRequest) (*tranchev1.WatchKeysResponse, error) {
	cursor := account.CursorOf(request.Cursor)
	if !s.copyWillDo(cursor) {
		if err := s.registry.Load(ctx); err != nil {
			return nil, wire.EncodeError(err)
		}
	}
	changed := s.registry.Changed()
	page := s.registry.Page(cursor)
	if page.Next == cursor && request.WaitMs > 0 {
		select {
		case <-changed:
		case <-time.After(time.Duration(min(request.WaitMs, maxWatchWaitMs)) * time.Millisecond):
		case <-s.stopping:
		case <-ctx.Done():
		}
		page = s.registry.Page(cursor)
	}
	return page.Message(), nil
}

// copyWillDo reports whether a follower may have the copy on disk while the store is out of
// reach, so that a new agent can start and follow its policies' on_outage. A new data directory
// knows of no block, and a follower that is ahead of the copy must keep what it has.
func (s *Server) copyWillDo(cursor account.Cursor) bool {
	trouble := s.registry.Trouble()
	return trouble != nil && !errors.Is(trouble, registry.ErrUnreadable) && len(s.witness.epochs()) > 0 && s.registry.Has(cursor)
}
