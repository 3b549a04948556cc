package spec

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// A model is a finite world.
type model[State comparable] struct {
	start State
	// next calls step with each state that one move leads to.
	next func(from State, step func(move, State))
	// admitted is the most that the state has admitted in any one window, or owes of a stock.
	admitted func(State) int
	// likeness, if set, reduces a state. Only the first of those that are alike is visited.
	likeness func(State) State
}

// A move names a step in a counterexample.
type move struct {
	who  int
	what string
	// then says what became of a request.
	then string
}

func by(who int, what string) move { return move{who: who, what: what} }

func (m move) and(then string) move {
	m.then = then
	return m
}

// everyone makes the moves that are no holder's.
const everyone = -1

func (m move) String() string {
	text := m.what
	if m.who != everyone {
		text = fmt.Sprintf("%c %s", 'A'+m.who, text)
	}
	if m.then != "" {
		text += ", and " + m.then
	}
	return text
}

type finding struct {
	states int
	// most is the highest admission found, and path a shortest way to it.
	most int
	path []string
}

// search visits every state, breadth first, unless one admits more than ceiling.
func search[State comparable](m model[State], ceiling int) finding {
	type visit struct {
		state  State
		parent int
		last   move
	}
	visits := []visit{{state: m.start}}
	seen := map[State]struct{}{visits[0].state: {}}
	var found finding
	worst := 0
	for at := 0; at < len(visits) && found.most <= ceiling; at++ {
		m.next(visits[at].state, func(last move, state State) {
			like := state
			if m.likeness != nil {
				like = m.likeness(state)
			}
			if _, known := seen[like]; known {
				return
			}
			seen[like] = struct{}{}
			if admitted := m.admitted(state); admitted > found.most {
				found.most, worst = admitted, len(visits)
			}
			visits = append(visits, visit{state, at, last})
		})
	}
	for ; worst != 0; worst = visits[worst].parent {
		found.path = append(found.path, visits[worst].last.String())
	}
	slices.Reverse(found.path)
	found.states = len(visits)
	return found
}

// wantExactly fails a world that passes its limit, or that cannot even reach it.
func wantExactly[State comparable](t *testing.T, m model[State], limit int) (states int) {
	t.Helper()
	found := search(m, limit)
	t.Logf("%d states", found.states)
	if found.most != limit {
		t.Errorf("a run admits %d under a limit of %d: %s", found.most, limit, strings.Join(found.path, "; "))
	}
	return found.states
}

func wantOvershoot[State comparable](t *testing.T, m model[State], limit int) {
	t.Helper()
	found := search(m, limit)
	if found.most <= limit {
		t.Fatalf("the fault was not caught in %d states", found.states)
	}
	t.Log(strings.Join(found.path, "; "))
}

// numbered gives each distinct value a small number, which keeps states small.
type numbered[Value comparable] struct {
	values  []Value
	numbers map[Value]int32
}

func (n *numbered[Value]) number(value Value) int32 {
	number, known := n.numbers[value]
	if !known {
		if n.numbers == nil {
			n.numbers = map[Value]int32{}
		}
		number = int32(len(n.values))
		n.values, n.numbers[value] = append(n.values, value), number
	}
	return number
}
