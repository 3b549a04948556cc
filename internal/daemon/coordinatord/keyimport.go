package coordinatord

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"connectrpc.com/connect"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/internal/safetext"
	"github.com/tranche/tranche/internal/store/journal"
)

const (
	maxImportRows = 4000
	// A record's changes fit an entry even if they do not compress. The rest is for its other fields.
	importRecordBytes = journal.MaxBodyBytes - 16<<10
	// changeSyntaxBytes is a Set's JSON without its strings.
	changeSyntaxBytes = len(`{"action":"set","key":"","plan":"","cycleDay":31,"timeZone":""},`)
)

func (s keyService) ImportKeys(ctx context.Context, request *tranchev1.ImportKeysRequest) (*tranchev1.ImportKeysResponse, error) {
	if err := cmp.Or(checkID(request.Id), wire.CheckReason(request.Reason), checkRows(request.Rows)); err != nil {
		return nil, err
	}
	id, response := cmp.Or(request.Id, rand.Text()), &tranchev1.ImportKeysResponse{}
	for rows, read := request.Rows, false; len(rows) > 0; read = true {
		var part importPart
		err := s.submit(ctx, func(r *rules, nowMs int64) (_ *registry.Record, err error) {
			if !read {
				if rows, err = s.readRows(r, request.Rows); err != nil {
					return nil, err
				}
			}
			if part, err = s.nextPart(r, rows, nowMs); err != nil || request.DryRun || len(part.changes) == 0 {
				return nil, err
			}
			return &registry.Record{Action: "key import", Caller: access.CallerOf(ctx), Reason: request.Reason, Import: id, Changes: part.changes}, nil
		})
		if err != nil {
			return nil, err
		}
		rows = rows[part.rows:]
		response.Changed += int64(len(part.changes))
		response.Restarted += part.restarted
	}
	return response, nil
}

// checkRows numbers the rows, and refuses what is wrong with them under any policies.
func checkRows(rows []*tranchev1.KeyRow) error {
	if len(rows) > maxImportRows {
		return invalid("a call has %d rows; the limit is %d", len(rows), maxImportRows)
	}
	lines := make(map[string]int64, len(rows))
	for i, row := range rows {
		row.Line = cmp.Or(row.Line, int64(i+1))
		if err := wire.CheckKey(row.Key); err != nil {
			return atLine(row, err)
		}
		if first, twice := lines[row.Key]; twice {
			return invalid("line %d: the key %s is also on line %d", row.Line, safetext.Quote(row.Key), first)
		}
		lines[row.Key] = row.Line
	}
	return nil
}

func atLine(row *tranchev1.KeyRow, refusal error) error {
	return connect.NewError(connect.CodeOf(refusal), fmt.Errorf("line %d: %w", row.Line, errors.Unwrap(refusal)))
}

// importPart is what the first rows of an import change. It fits one record.
type importPart struct {
	rows      int
	changes   []account.Change
	restarted int64
}

// nextPart checks all the rows, also those that do not fit, so that a refusal comes before any change.
func (s keyService) nextPart(r *rules, rows []*tranchev1.KeyRow, nowMs int64) (part importPart, err error) {
	plans, bytes := r.plans(), 0
	restarts := map[[2]account.Cycle]bool{}
	for _, row := range rows {
		change, before := setChange(row), account.Settings{Profile: s.profile(row.Key)}
		if err := checkProfile(&change, before.Profile, plans, row.PlanRetired); err != nil {
			return part, atLine(row, err)
		}
		after, err := change.Apply(before, nowMs)
		if err != nil {
			return part, err
		}
		differs := after.Profile != before.Profile
		if differs {
			bytes += changeSyntaxBytes + mostJSONBytes(row.Key) + mostJSONBytes(row.GetPlan()) + mostJSONBytes(row.GetTimeZone())
		}
		if bytes > importRecordBytes {
			continue
		}
		if part.rows++; !differs {
			continue
		}
		part.changes = append(part.changes, change)
		move := [2]account.Cycle{before.Cycle, after.Cycle}
		if _, known := restarts[move]; !known {
			restarts[move] = len(r.restartsOf(row.Key, &before, &after, nowMs)) > 0
		}
		if restarts[move] {
			part.restarted++
		}
	}
	return part, nil
}

// mostJSONBytes bounds the length of text in a JSON string.
func mostJSONBytes(text string) int {
	bytes := len(text)
	for _, r := range text {
		if r < ' ' || strings.ContainsRune("\"\\<>&\u2028\u2029", r) {
			bytes += len(`\u0000`)
		}
	}
	return bytes
}
