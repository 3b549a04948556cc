package heavy

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/pause"
)

const (
	topic         = "heavy-keys"
	reportVersion = 1
	reportEvery   = 2 * time.Second
	// reportLifetime outlasts a few lost reports; a stopped agent then drops out.
	reportLifetime = 5 * reportEvery
	// maxCandidateBytes keeps a report of the longest keys within a note's size.
	maxCandidateBytes = 256 << 10
)

// report is what an agent posts, as JSON.
type report struct {
	Version int    `json:"version"`
	Region  string `json:"region"`
	SpanMs  int64  `json:"spanMs"`
	Sketch  []byte `json:"sketch"`
	// Candidates has policy and key pairs, as bytes: JSON strings would grow
	// sixfold on control characters.
	Candidates [][2][]byte `json:"candidates"`
}

// Run posts a report on the board every two seconds until ctx ends. An idle agent
// posts nothing. A failed post is only logged, at debug level, as the next replaces it.
func (t *Tracker) Run(ctx context.Context, board coordinator.Board, region string, log *slog.Logger) {
	name := rand.Text()
	for range pause.Every(ctx, reportEvery) {
		t.age(time.Now())
		if err := t.post(ctx, board, name, region); err != nil && ctx.Err() == nil {
			log.DebugContext(ctx, "could not report the heaviest keys", "error", err)
		}
	}
}

func (t *Tracker) post(ctx context.Context, board coordinator.Board, name, region string) error {
	body, err := t.encodeReport(region)
	if err != nil || body == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, reportLifetime)
	defer cancel()
	_, err = board.Exchange(ctx, coordinator.Exchange{
		Topic:      topic,
		Post:       []coordinator.Note{{Name: name, Body: body}},
		LifetimeMs: reportLifetime.Milliseconds(),
	})
	return err
}

// encodeReport returns nil when there is nothing to report.
func (t *Tracker) encodeReport(region string) ([]byte, error) {
	t.mu.Lock()
	if t.current.samples+t.previous.samples == 0 {
		t.mu.Unlock()
		return nil, nil
	}
	sketch, previous := newSketch(), t.previous
	subjects, err := maps.Clone(t.current.candidates), sketch.Merge(t.current.sketch)
	t.mu.Unlock()

	// Nothing writes to a finished generation.
	maps.Copy(subjects, previous.candidates)
	if err := errors.Join(err, sketch.Merge(previous.sketch)); err != nil {
		return nil, err
	}
	r := report{Version: reportVersion, Region: region, SpanMs: time.Since(previous.start).Milliseconds()}
	if r.Sketch, err = sketch.MarshalBinary(); err != nil {
		return nil, err
	}
	kept, _ := shortlist(weigh(subjects, sketch))
	room := maxCandidateBytes
	for _, c := range kept {
		if size := len(c.policy) + len(c.key); size <= room {
			room -= size
			r.Candidates = append(r.Candidates, [2][]byte{[]byte(c.policy), []byte(c.key)})
		}
	}
	return json.Marshal(r)
}

func decodeReport(body []byte) (report, error) {
	var r report
	err := json.Unmarshal(body, &r)
	if r.Version > reportVersion || (err == nil && r.Version != reportVersion) {
		return report{}, fmt.Errorf("the report has format version %d; this build reads version %d", r.Version, reportVersion)
	}
	if err != nil {
		return report{}, fmt.Errorf("the report is damaged: %w", err)
	}
	if len(r.Candidates) > maxCandidates {
		return report{}, fmt.Errorf("the report has %d candidates; the limit is %d", len(r.Candidates), maxCandidates)
	}
	return r, nil
}
