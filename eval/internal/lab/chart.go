package lab

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A Chart is a line plot.
type Chart struct {
	Title  string
	X, Y   Axis
	Series []Series
}

// An Axis spans its ticks.
type Axis struct {
	Label string
	// Log needs every value to be above zero.
	Log bool
	// Ticks, in rising order, default to round numbers that cover the data.
	Ticks []float64
}

// A Series is one line through the points (X[i], Y[i]).
type Series struct {
	Name   string
	X, Y   []float64
	Dashed bool
	// Reference, if set, is another Y for each X. It is drawn as a pale band behind the line.
	Reference []float64
}

// Add appends a point.
func (s *Series) Add(x, y float64) { s.X, s.Y = append(s.X, x), append(s.Y, y) }

// The drawing's size and the plot's edges, in pixels. The legend is to the right.
const (
	width, height            = 800, 380
	left, right, top, bottom = 72, 560, 46, 324
	maxMarkedPoints          = 24
)

// palette is Okabe and Ito's, which colour-blind readers can tell apart.
var palette = []string{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"}

// SVG draws the chart.
func (c Chart) SVG() string {
	var xs, ys []float64
	for _, s := range c.Series {
		xs, ys = append(xs, s.X...), slices.Concat(ys, s.Y, s.Reference)
	}
	c.X.fit(xs)
	c.Y.fit(ys)

	var svg strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#222" role="img">`, width, height)
	draw(`<title>%s</title><rect width="100%%" height="100%%" fill="#fff"/>`, html.EscapeString(c.Title))
	draw(`<text x="%d" y="26" font-size="15" font-weight="bold">%s</text>`, left, html.EscapeString(c.Title))
	for _, tick := range c.Y.Ticks {
		y := c.Y.place(tick, bottom, top)
		draw(`<path d="M%d %.1fH%d" stroke="#e3e3e3"/><text x="%d" y="%.1f" text-anchor="end">%s</text>`, left, y, right, left-8, y+4, tickLabel(tick))
	}
	for _, tick := range c.X.Ticks {
		x := c.X.place(tick, left, right)
		draw(`<path d="M%.1f %dv5" stroke="#777"/><text x="%.1[1]f" y="%[3]d" text-anchor="middle">%s</text>`, x, bottom, bottom+20, tickLabel(tick))
	}
	draw(`<path d="M%d %dH%d" stroke="#777"/>`, left, bottom, right)
	draw(`<text x="%d" y="%d" text-anchor="middle">%s</text>`, (left+right)/2, height-14, html.EscapeString(c.X.Label))
	draw(`<text transform="translate(18 %d) rotate(-90)" text-anchor="middle">%s</text>`, (top+bottom)/2, html.EscapeString(c.Y.Label))

	// The first series matters most, so it is drawn last, on top.
	for i, s := range slices.Backward(c.Series) {
		colour := palette[i%len(palette)]
		stroke := `fill="none" stroke-width="2" stroke="` + colour + `"`
		if s.Dashed {
			stroke += ` stroke-dasharray="6 4"`
		}
		if s.Reference != nil {
			band := make([]string, len(s.X))
			for j := range s.X {
				band[j] = fmt.Sprintf("%.1f,%.1f", c.X.place(s.X[j], left, right), c.Y.place(s.Reference[j], bottom, top))
			}
			draw(`<polyline points="%s" fill="none" stroke-width="8" stroke-linejoin="round" opacity="0.25" stroke="%s"/>`, strings.Join(band, " "), colour)
		}
		points := make([]string, len(s.X))
		for j := range s.X {
			x, y := c.X.place(s.X[j], left, right), c.Y.place(s.Y[j], bottom, top)
			points[j] = fmt.Sprintf("%.1f,%.1f", x, y)
			if len(s.X) <= maxMarkedPoints {
				draw(`<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>`, x, y, colour)
			}
		}
		draw(`<polyline points="%s" %s/>`, strings.Join(points, " "), stroke)
		y := top + 8 + 22*i
		draw(`<path d="M%d %dh26" %s/><text x="%d" y="%d">%s</text>`, right+18, y, stroke, right+50, y+4, html.EscapeString(s.Name))
	}
	draw(`</svg>`)
	return svg.String()
}

func (a *Axis) fit(values []float64) {
	if len(a.Ticks) > 1 {
		return
	}
	if len(values) == 0 {
		values = []float64{1}
	}
	low, high := slices.Min(values), slices.Max(values)
	a.Ticks = nil
	if a.Log {
		first := int(math.Floor(math.Log10(low)))
		for power := first; power <= max(first+1, int(math.Ceil(math.Log10(high)))); power++ {
			a.Ticks = append(a.Ticks, math.Pow10(power))
		}
		return
	}
	if low = min(low, 0); high <= low {
		high = low + 1
	}
	step := roundStep((high - low) / 6)
	for i := math.Floor(low / step); i <= math.Ceil(high/step); i++ {
		a.Ticks = append(a.Ticks, i*step)
	}
}

// roundStep returns the first of 1, 2 and 5 times a power of ten that reaches least.
func roundStep(least float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(least)))
	for _, factor := range []float64{1, 2, 5} {
		if factor*power >= least {
			return factor * power
		}
	}
	return 10 * power
}

func (a *Axis) place(value, from, to float64) float64 {
	low, high := a.Ticks[0], a.Ticks[len(a.Ticks)-1]
	if a.Log {
		value, low, high = math.Log(value), math.Log(low), math.Log(high)
	}
	return from + (to-from)*(value-low)/(high-low)
}

func tickLabel(value float64) string {
	switch {
	case value >= 1e6:
		return tickLabel(value/1e6) + "M"
	case value >= 1e4:
		return tickLabel(value/1e3) + "k"
	}
	return strconv.FormatFloat(value, 'g', 6, 64)
}
