package drill

import (
	_ "embed"
	"html/template"
	"io"
	"math"
	"time"
)

//go:embed report.html
var pageText string

// The plot's size in the page's SVG, which has its labels outside these bounds.
const (
	plotWidth, plotHeight = 800, 140
	htmlSteps             = 250
)

type (
	chart struct {
		Bars          []bar
		LimitY        float64
		Events, Ticks []label
	}
	// A bar rises to Top, and on to OverTop if that is above the limit.
	bar struct {
		X, Width, Top, Height, OverTop, OverHeight float64
		// Unserved is the fraction of the step's checks that a fault turned away.
		Unserved float64
	}
	label struct {
		X      float64
		Number int
		Text   string
	}
)

// WriteHTML writes the report as one page that needs no other file and no script.
func (r Report) WriteHTML(w io.Writer) error {
	page, err := template.New("report").Funcs(template.FuncMap{"chart": chartOf}).Parse(pageText)
	if err != nil {
		return err
	}
	return page.Execute(w, r)
}

func chartOf(r Result) chart {
	length := r.trace.Ended.Sub(r.trace.Began)
	steps := r.timeline(roundUp(length / htmlSteps))
	peak := r.peak(steps)
	tenths := func(v float64) float64 { return math.Round(v*10) / 10 }
	x := func(at time.Duration) float64 { return tenths(plotWidth * float64(at) / float64(length)) }
	height := func(amount int64) float64 { return tenths(plotHeight * float64(amount) / float64(peak)) }

	c := chart{LimitY: plotHeight - height(r.line())}
	for _, s := range steps {
		b := bar{X: x(s.from), Width: tenths(x(s.to) - x(s.from)), Height: height(min(s.admitted, r.line()))}
		b.Top = tenths(plotHeight - b.Height)
		if s.admitted > r.line() {
			b.OverHeight = max(2, height(s.admitted-r.line()))
			b.OverTop = tenths(b.Top - b.OverHeight)
		}
		if s.unserved > 0 {
			b.Unserved = max(0.2, tenths(float64(s.unserved)/float64(s.offered)))
		}
		c.Bars = append(c.Bars, b)
	}
	for i, event := range r.Events {
		c.Events = append(c.Events, label{X: x(time.Duration(event.AtMs) * time.Millisecond), Number: i + 1, Text: event.What})
	}
	every := roundUp(length / 12)
	for at := time.Duration(0); at < length; at += every {
		c.Ticks = append(c.Ticks, label{X: x(at), Text: at.String()})
	}
	return c
}
