#!/usr/bin/env bash
# The part of a sweep that runs on each host. sweep.sh sends its text along, so a host needs nothing beforehand.
#   ACTION COMMIT PYTHON ARGUMENT...    with an empty PYTHON for a virtual environment of the commit's own
set -euo pipefail
action=$1 commit=$2 python=$3
shift 3
trees=${XDG_CACHE_HOME:-$HOME/.cache}/ocannlc-sweep
tree=$trees/$commit

interpreter() {
    PYTHONPATH=$tree "${python:-$tree/.venv/bin/python}" -P "$@"
}

ocannlc() {
    interpreter -m ocannlc "$@"
}

# prepare EXTRAS: unpacks the archive on standard input, and installs it.
prepare() {
    find "$trees" -mindepth 1 -maxdepth 1 -type d -mtime +7 -exec rm -rf {} +
    if [ -e "$tree/.unpacked" ]; then
        cat >/dev/null
    else
        rm -rf "$tree"
        mkdir "$tree"
        tar -x -f - -C "$tree"
        touch "$tree/.unpacked"
    fi
    touch "$tree"
    if [ -z "$python" ]; then
        # shellcheck source=scripts/environment.sh
        . "$tree/scripts/environment.sh"
        install_into_venv "$1"
    fi
    ocannlc --version
}

# steps FIXTURE BACKEND PROFILE NAME SECONDS: the status is that of `check`. It fills the files of `cell`.
steps() {
    local fixture=$1 options=(--backend "$2" --profile "$3") build call
    ocannlc check "$fixture" "${options[@]}" >/dev/null || return
    ocannlc check "$fixture" "${options[@]}" --arguments compile >"$scratch/build" || return 2
    ocannlc check "$fixture" "${options[@]}" --arguments bench >"$scratch/call" || return 2
    mapfile -d '' build <"$scratch/build"
    mapfile -d '' call <"$scratch/call"
    # A fixture whose source is IR has nothing for `compile`, and so no row.
    [ ${#build[@]} -gt 0 ] || return 0
    build+=("${options[@]}" --lock "$scratch/lock" -o "$scratch/cell.ocir")
    ocannlc compile "${build[@]}" || return 2
    # What is timed is a replay in a fresh process, which is what users of a lock get.
    ocannlc compile "${build[@]}" --locked || return 2
    call+=(--json --name "$4" --seconds "$5")
    # What has just been checked cannot now be a skip.
    ocannlc bench "${call[@]}" --label "${commit:0:12}" <"$scratch/cell.ocir" >"$scratch/cell.jsonl" ||
        return $(($? == 1 ? 1 : 2))
    # If the old object no longer fits the fixture, this gives no verdict, and the rows decide.
    [ ! -s "$scratch/old.ocir" ] || ocannlc compare "$scratch"/{old,cell}.ocir "${call[@]}" >"$scratch/cell.turns" || true
}

# cell TIMEOUT ARGUMENT...: takes the baseline's object, if there is one, on standard input. It writes an archive of
# the new object, its rows, and the verdicts from timing the two objects in turns.
# `timeout` ends the whole group of processes, which is also why Ctrl-C must be passed on.
cell() {
    local limit=$1 start=$SECONDS status=0
    shift
    cd "$tree" || return 2
    cat >"$scratch/old.ocir"
    touch "$scratch"/cell.{ocir,jsonl,turns}
    export tree commit python scratch
    export -f interpreter ocannlc steps
    timeout --kill-after=10 "$limit" bash -c 'steps "$@"' steps "$@" 8>&- &
    group=$!
    trap 'kill -KILL -- "-$group"; exit 143' INT TERM HUP
    wait "$group" || status=$?
    kill -KILL -- "-$group" 2>/dev/null || true
    # 137 before the limit is the kernel's doing, for want of memory.
    if [ "$status" = 137 ] && [ $((SECONDS - start)) -ge "$limit" ]; then
        status=124
    fi
    [ "$status" != 0 ] || tar -c -f - -C "$scratch" cell.{ocir,jsonl,turns} || status=2
    return "$status"
}

# report: rows on standard input, and the page on standard output.
report() {
    cat >"$scratch/rows.jsonl"
    ocannlc report "$scratch/rows.jsonl" -o "$scratch/report.html" >&2
    cat "$scratch/report.html"
}

# compare: takes an archive of the baseline, the rows, and the cells' own verdicts and names. It writes a table, and
# exits as `ocannlc compare` does, except that a row of the baseline that this sweep has no cell for is only listed.
compare() {
    tar -x -f - -C "$scratch"
    cd "$scratch"
    ocannlc compare baseline.jsonl rows.jsonl --json >by_rows.jsonl 2>errors || [ -s by_rows.jsonl ] || {
        cat errors >&2
        return 2
    }
    interpreter - <<'PYTHON'
import json, sys

in_turns, by_rows = ([json.loads(line) for line in open(name)] for name in ("turns.jsonl", "by_rows.jsonl"))
swept = {tuple(line.split("\t")) for line in open("swept").read().splitlines()}
timed = {(line["name"], line["backend"]) for line in in_turns}
lines = [line | {"by": "objects"} for line in in_turns]
for line in by_rows:
    if (line["name"], line["backend"]) not in timed:
        is_absent = (line["name"], line["backend"]) not in swept
        lines.append(line | {"by": "rows", "verdict": "absent" if is_absent else line["verdict"]})
    elif (line["change"] or 0) >= 0.5:
        # Both objects ran on the new runtime, so only the rows can show that it has become slower.
        lines.append(line | {"by": "rows", "verdict": "inconclusive", "note": "the machine or the runtime is slower"})
keys = ("verdict", "name", "backend", "inputs", "change", "by", "note")
print(*keys, sep="\t")
for line in lines:
    line["change"] = "" if line["change"] is None else f"{line['change']:+.1%}"
    print(*(line.get(key, "") for key in keys), sep="\t")
for verdict, status in (("slower", 1), ("inconclusive", 4)):
    if names := [line["name"] for line in lines if line["verdict"] == verdict]:
        print(f"sweep: {verdict} against the baseline: {', '.join(names)}", file=sys.stderr)
        sys.exit(status)
PYTHON
}

# Cells of different sweeps take turns, or they would spoil each other's timings.
mkdir -p "$trees" || exit 2
exec 8>"$trees/lock"
flock 8 || exit 2
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
case $action in
prepare) prepare "$@" ;;
cell) cell "$@" ;;
report) report ;;
compare) compare ;;
*) exit 2 ;;
esac
