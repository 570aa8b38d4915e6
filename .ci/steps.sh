# Runs and times the steps of .ci/run. A failed step is recorded, and the next still runs.
# shellcheck shell=bash

WORK=$PWD/build/ci
rm -rf "$WORK"
mkdir -p "$WORK"
touch "$WORK/times"
trap 'printf "\n== Steps\n%s\n%5d s  in all\n" "$(cat "$WORK/times")" "$SECONDS"' EXIT

# step NAME COMMAND...
step() {
  local start=$SECONDS result=ok
  printf '\n== %s\n' "$1"
  "${@:2}" || result=FAILED
  printf '%5d s  %-6s  %s\n' $((SECONDS - start)) "$result" "$1" | tee -a "$WORK/times"
}

# together FUNCTION...
# Runs them at once. The first one's output is shown as it comes, and the others' afterwards.
together() {
  local lane
  for lane in "${@:2}"; do "$lane" &>"$WORK/$lane.log" & done
  "$1"
  wait
  for lane in "${@:2}"; do cat "$WORK/$lane.log"; done
}

stop_if_failed() {
  if grep -q FAILED "$WORK/times"; then exit 1; fi
}
