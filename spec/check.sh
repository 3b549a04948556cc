#!/usr/bin/env bash
# Checks worlds with TLC: each must hold, and each of its faults must break it.
#
#   spec/check.sh path/to/tla2tools.jar [WORLD...]     such as Leasing.network
set -euo pipefail

classpath=$(realpath "${1:?give the path of tla2tools.jar}")
shift
cd "$(dirname "$0")"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp ./*.tla "$scratch"

# tlc WORLD FAULT leaves TLC's output in $scratch/log, and returns its status.
tlc() {
  sed "s/Fault = \"none\"/Fault = \"$2\"/" "worlds/$1.cfg" >"$scratch/world.cfg"
  (cd "$scratch" && java -XX:+UseSerialGC -Xmx1g -cp "$classpath" tlc2.TLC \
    -workers 1 -cleanup -config world.cfg "${1%%.*}.tla" >log 2>&1)
}

fail() {
  cat "$scratch/log"
  echo "$1" >&2
  exit 1
}

if [ $# -eq 0 ]; then
  for file in worlds/*.cfg; do set -- "$@" "$(basename "$file" .cfg)"; done
fi
for world; do
  tlc "$world" none || fail "$world: TLC found a counterexample, or did not finish"
  states=$(sed -n 's/^[0-9]* states generated, \([0-9]*\) distinct.*/\1/p' "$scratch/log")
  echo "$world holds in $states states"
  # A twin that reads this file must find the same number.
  noted=$(sed -n 's/^\\\* States: //p' "worlds/$world.cfg")
  [ "${noted:-$states}" = "$states" ] || fail "$world: its file says $noted states"
  for fault in $(sed -n 's/^\\\* Faults[^:]*://p' "worlds/$world.cfg" | tr , ' '); do
    status=0
    tlc "$world" "$fault" || status=$?
    # TLC exits 12 when an invariant is broken, and 13 when a property is.
    [ "$status" -eq 12 ] || [ "$status" -eq 13 ] || fail "$world: $fault was not caught"
    echo "  $fault is caught in $(($(grep -c '^State [0-9]' "$scratch/log") - 1)) steps"
  done
done
