package coordinatord

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/rpc/wire"
)

const (
	usualAuditEntries, mostAuditEntries = 50, 1000
	// mostAuditBytes bounds the JSON that one page decodes, to a few tenths of a second.
	mostAuditBytes = 8 << 20
)

func (s keyService) Audit(ctx context.Context, request *tranchev1.AuditRequest) (*tranchev1.AuditResponse, error) {
	if request.Key != "" {
		if err := wire.CheckKey(request.Key); err != nil {
			return nil, err
		}
	}
	switch {
	case request.Count < 0 || request.Count > mostAuditEntries:
		return nil, invalid("a page has 1 to %d entries, not %d", mostAuditEntries, request.Count)
	case request.Before < 0:
		return nil, invalid("before is an entry's number, not %d", request.Before)
	}
	if err := s.syncKeys(ctx); err != nil {
		return nil, err
	}
	keys, err := s.keysOf(s.rules.Load(), request.Key)
	if err != nil {
		return nil, err
	}
	key := s.keyToShow(keys)
	response, bytes := &tranchev1.AuditResponse{}, 0
	for record, err := range s.registry.Trail(key, int(request.Before)) {
		if err != nil {
			return nil, rpcError(err)
		}
		if len(response.Entries) == int(cmp.Or(request.Count, usualAuditEntries)) || bytes > mostAuditBytes {
			response.Next = int64(record.Number) + 1
			break
		}
		bytes += len(record.Policies) + len(record.Changes)*changeSyntaxBytes
		if entry := s.auditEntry(record, key); entry != nil {
			response.Entries = append(response.Entries, entry)
		}
	}
	return response, nil
}

// auditEntry returns nil if a key is given and the record does not change it.
func (s keyService) auditEntry(record *registry.Record, key string) *tranchev1.AuditEntry {
	entry := &tranchev1.AuditEntry{
		Number: int64(record.Number), AtMs: record.AtMs, Caller: record.Caller, Action: record.Action, Detail: record.Detail, Reason: record.Reason,
	}
	i := slices.IndexFunc(record.Changes, func(c account.Change) bool { return key == "" || c.Key == key })
	switch {
	case key == "" && record.Import != "":
		entry.Detail = "changed 1 key"
		if keys := s.registry.Imported(record); keys != 1 {
			entry.Detail = fmt.Sprintf("changed %d keys", keys)
		}
	case i >= 0:
		entry.Key, entry.Detail = record.Changes[i].Key, describeChange(&record.Changes[i])
	case key != "":
		return nil
	}
	return entry
}

func describeChange(c *account.Change) string {
	until := ""
	if c.UntilMs != 0 {
		until = " until " + rfc3339(c.UntilMs)
	}
	switch c.Action {
	case account.Set:
		return describeSet(c)
	case account.Limit:
		return fmt.Sprintf("%s: limit %d%s", c.Policy, c.Amount, until)
	case account.Unlimit:
		return c.Policy + ": own limit removed"
	case account.Grant:
		return fmt.Sprintf("%s: %d more until %s, id %s", c.Policy, c.Amount, rfc3339(c.EndMs), c.ID)
	case account.Reset:
		return fmt.Sprintf("%s: %d forgiven until %s, id %s", c.Policy, c.Amount, rfc3339(c.EndMs), c.ID)
	case account.Block:
		return "blocked" + until
	case account.Unblock:
		return "unblocked"
	}
	return "settings removed"
}

func describeSet(c *account.Change) string {
	var parts []string
	add := func(name, value string, removed bool) {
		if removed {
			parts = append(parts, "no "+name)
		} else {
			parts = append(parts, name+" "+value)
		}
	}
	if c.Plan != nil {
		add("plan", *c.Plan, *c.Plan == "")
	}
	if c.CycleDay != nil {
		add("cycle day", strconv.Itoa(*c.CycleDay), *c.CycleDay == 0)
	}
	if c.TimeZone != nil {
		add("time zone", *c.TimeZone, *c.TimeZone == "")
	}
	return strings.Join(parts, ", ")
}
