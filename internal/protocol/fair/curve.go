package fair

// Positions in a window are measured in slices, from 0 to slicesPerWindow.
const slicesPerWindow = 50

// curve holds the number of calls before each slice boundary.
type curve [slicesPerWindow + 1]float32

func (c *curve) at(position float64) float64 {
	if position >= slicesPerWindow {
		return float64(c[slicesPerWindow])
	}
	index := int(position)
	return float64(c[index]) + (position-float64(index))*float64(c[index+1]-c[index])
}

// evenPace is the shape of calls that come all through the window.
var evenPace = func() (c curve) {
	for i := range c {
		c[i] = float32(i)
	}
	return c
}()

// strays returns the most calls by which c differs from a shape that is scaled to its total.
func (c *curve) strays(shape *curve) float64 {
	var most float32
	scale := c[slicesPerWindow] / max(shape[slicesPerWindow], 1)
	for i := range c {
		most = max(most, c[i]-scale*shape[i], scale*shape[i]-c[i])
	}
	return float64(most)
}
