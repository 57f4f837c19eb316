#!/usr/bin/env bash
# Checks and times one commit over fixtures x back ends x profiles, here or on ssh hosts.
# shellcheck disable=SC2317,SC2329  # Functions that are called by name, or by a trap.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: scripts/sweep.sh [OPTION...] [PATH...]

Each PATH is searched for fixtures (default: fixtures). A relative one is inside the commit.

  --commit REV      What to sweep (HEAD). Uncommitted changes take no part.
  --out FOLDER      Where the results go (build/sweep/DATE).
  --resume          Go on with the sweep in that folder, at its commit.
  --backends A,B    (cpu,opencl)
  --profiles A,B    (reproducible,performance)
  --hosts A,B       Each runs every cell. `local` is this machine, without ssh (local).
  --timeout SECONDS For each cell (900).
  --seconds SECONDS How long bench times each cell (1).
  --baseline ROWS   Exit 1 if any row is slower than these. If ROWS is the rows.jsonl in an earlier sweep's folder,
                    that sweep's objects are timed in turns with the new ones, which shows smaller changes.
  --history FILE    Earlier rows, for the report.
  --python COMMAND  A Python that has the dependencies, in place of a new virtual environment.
  --extras A,B      What that environment installs (onnx,opencl).
TEXT
}

die() {
    echo "sweep: $*" >&2
    exit 2
}

scripts=$(cd "$(dirname "$0")" && pwd)
repository=$(dirname "$scripts")
revision="" out=$repository/build/sweep/$(date -u +%F) resume=false paths=()
backends=cpu,opencl profiles=reproducible,performance hosts=local timeout=900 seconds=1 baseline="" history="" python=""
extras=onnx,opencl

while [ $# -gt 0 ]; do
    case $1 in
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    -h | --help) usage && exit ;;
    --resume) resume=true ;;
    --commit | --out | --backends | --profiles | --hosts | --timeout | --seconds | --baseline | --history | --python | --extras)
        [ -n "${2:-}" ] || die "$1 needs a value"
        name=${1#--}
        printf -v "${name/commit/revision}" %s "$2"
        shift
        ;;
    -*) die "unknown option $1; see --help" ;;
    *) paths+=("$1") ;;
    esac
    shift
done
[[ $timeout =~ ^[1-9][0-9]*$ ]] || die "--timeout takes a whole number of seconds, not $timeout"
[[ $seconds =~ ^[0-9]+(\.[0-9]+)?$ ]] || die "--seconds takes a number, not $seconds"
for earlier in "$baseline" "$history"; do
    [ -z "$earlier" ] || { [ ! -d "$earlier" ] && [ -r "$earlier" ]; } || die "cannot read $earlier"
    [ ! "$earlier" -ef "$out/rows.jsonl" ] || die "this sweep would replace $earlier; choose another --out"
done
command -v flock >/dev/null || die "it needs flock, from util-linux"

# split ARRAY TEXT: the distinct items between commas.
split() {
    mapfile -t "$1" < <(tr , '\n' <<<"$2" | awk '{ gsub(/^ +| +$/, "") } NF && !seen[$0]++')
}
declare -a each_host each_backend each_profile
split each_host "$hosts"
split each_backend "$backends"
split each_profile "$profiles"

mkdir -p "$out" || die "cannot make $out"
exec 9>"$out/lock"
flock --nonblock 9 || die "another sweep is running in $out"

if [ -s "$out/commit" ]; then
    $resume || die "$out already holds a sweep; go on with --resume, or choose another --out"
    revision=${revision:-$(<"$out/commit")}
fi
commit=$(git -C "$repository" rev-parse --verify --quiet "${revision:-HEAD}^{commit}") || die "there is no commit ${revision:-HEAD}"
if [ -s "$out/commit" ] && [ "$(<"$out/commit")" != "$commit" ]; then
    die "$out is a sweep of $(<"$out/commit"), and cannot go on with $commit"
fi

files_under() {
    case $1 in
    /*) find -L "$1" -type f -print0 | sort -z ;;
    *) git -C "$repository" ls-tree -r -z --name-only "$commit" -- "$1" ;;
    esac
}

fixtures=()
for path in "${paths[@]:-fixtures}"; do
    mapfile -d '' found < <(files_under "$path" | grep -ziE '(^|/)fixture\.ya?ml$')
    [ ${#found[@]} -gt 0 ] || die "there is no fixture under $path at ${commit:0:12}, so nothing would run"
    fixtures+=("${found[@]}")
done
mapfile -d '' fixtures < <(printf '%s\0' "${fixtures[@]}" | sort -zu)
if [ -n "$baseline" ]; then
    cat "$baseline" >"$out/baseline.part"
    [ -s "$out/baseline.part" ] || die "$baseline holds no rows"
    # What a resumed sweep found against another baseline no longer counts.
    cmp -s "$out"/baseline.{part,jsonl} || find "$out" -path '*/cells/*.turns' -delete
    mv "$out"/baseline.{part,jsonl}
fi
echo "$commit" >"$out/commit"

# on HOST ACTION ARGUMENT...: becomes sweep_host.sh there, so that a signal to this process reaches it or its ssh.
on() {
    local host=$1 word quoted="" quote="'\\''"
    set -- bash -c "$host_script" sweep_host.sh "$2" "$commit" "$python" "${@:3}"
    [ "$host" != local ] || exec "$@" 9>&-
    for word; do
        quoted+=" '${word//\'/"$quote"}'"
    done
    exec ssh -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=30 -- "$host" "$quoted" 9>&-
}
host_script=$(<"$scripts/sweep_host.sh")

stop_jobs() {
    local job
    for job in $(jobs -p); do
        kill "$job" 2>/dev/null || true
    done
    wait
    exit "$1"
}

# each_cell HOST FUNCTION: calls it with host, fixture, name, backend, profile, row_name, and cell, the stem of its files.
each_cell() {
    local host=$1 fixture name backend profile row_name cell
    for fixture in "${fixtures[@]}"; do
        name=${fixture%/fixture.yaml}
        for backend in "${each_backend[@]}"; do
            for profile in "${each_profile[@]}"; do
                cell=$out/cells/$host/${name#/}/$backend.${profile//\//%}
                row_name="${name#fixtures/} $profile"
                [ "$host" = local ] || row_name+=" on $host"
                "$2"
            done
        done
    done
}

# Prints the name of the cell's object in the baseline's sweep, if the baseline's rows are of that object.
baseline_object() {
    local stem digest
    stem=$(dirname "$baseline")${cell#"$out"}
    if [ -n "$baseline" ] && [ -e "$stem.ocir" ]; then
        digest=$(sed -n '1s/.*"program_sha256": "\([0-9a-f]*\)".*/\1/p' "$stem.jsonl")
        [ -z "$digest" ] || ! grep -qF "$digest" "$out/baseline.jsonl" || echo "$stem.ocir"
    fi
}

run_cell() {
    local status=0 start=$SECONDS verdict old kind
    [ ! -e "$cell.verdict" ] || return 0
    mkdir -p "$(dirname "$cell")"
    old=$(baseline_object)
    on "$host" cell "$timeout" "$fixture" "$backend" "$profile" "$row_name" "$seconds" \
        <"${old:-/dev/null}" >"$cell.tar" 2>"$cell.log" &
    wait $! || status=$?
    for kind in jsonl ocir turns; do
        [ "$status" != 0 ] || tar -x -O -f "$cell.tar" "cell.$kind" >"$cell.$kind" || status=2
    done
    rm "$cell.tar"
    case $status in
    0) verdict=pass ;;
    1) verdict=fail ;;
    3) verdict=skip ;;
    124) verdict=timeout ;;
    # A stop or lost contact says nothing of the cell. It is an error in the table, and --resume tries again.
    143 | 255) return 0 ;;
    *) verdict=error ;;
    esac
    printf '%s\t%s\n' "$verdict" $((SECONDS - start)) >"$cell.part"
    mv "$cell.part" "$cell.verdict"
    [ ! -t 2 ] || echo "$verdict: $name $backend $profile on $host" >&2
}

sweep_host() {
    trap 'stop_jobs 143' TERM
    mkdir -p "$out/cells/$1"
    on "$1" prepare "$extras" <"$out/commit.tar" >"$out/cells/$1/prepare.log" 2>&1 &
    if wait $!; then
        each_cell "$1" run_cell
    else
        echo "sweep: could not prepare $1: $(tail -n 1 "$out/cells/$1/prepare.log")" >&2
    fi
}

declare -A count=([pass]=0 [fail]=0 [timeout]=0 [error]=0 [skip]=0)
reporter=""

list_cell() {
    local verdict=error taken=0 note="it did not run to its end; --resume tries again"
    if [ -e "$cell.verdict" ]; then
        read -r verdict taken <"$cell.verdict"
        note=$(awk '!/^ocannlc check:|^ *it agrees with / { $1 = $1; print; exit }' "$cell.log")
    fi
    case $verdict in
    pass) note="" reporter=$host && cat "$cell.jsonl" >>"$out/rows.jsonl" ;;
    timeout) note="stopped after $taken s" ;;
    esac
    [ ! -e "$cell.turns" ] || cat "$cell.turns" >>"$out/turns.jsonl"
    printf '%s\t%s\n' "$row_name" "$backend" >>"$out/swept"
    count[$verdict]=$((count[$verdict] + 1))
    printf '%s\t' "$verdict" "$host" "$name" "$backend" "$profile" "$taken"
    printf '%s\n' "$note"
}

trap 'stop_jobs 130' INT
trap 'stop_jobs 143' TERM HUP
rm -f "$out"/{table.tsv,rows.jsonl,turns.jsonl,swept,report.html,comparison.tsv}
git -C "$repository" archive "$commit" >"$out/commit.tar" || die "cannot archive $commit"
for host in "${each_host[@]}"; do
    sweep_host "$host" &
done
wait
rm "$out/commit.tar"

touch "$out"/{rows.jsonl,turns.jsonl,swept}
{
    printf 'verdict\thost\tfixture\tbackend\tprofile\tseconds\tnote\n'
    for host in "${each_host[@]}"; do
        each_cell "$host" list_cell
    done
} >"$out/table.tsv"
cat "$out/table.tsv"

status=0
if [ -s "$out/rows.jsonl" ] && ! awk 1 "${history:-/dev/null}" "$out/rows.jsonl" | on "$reporter" report >"$out/report.html"; then
    rm "$out/report.html"
    echo "sweep: the report could not be made" >&2
    status=1
fi
compared=0
if [ -n "$baseline" ] && [ -s "$out/rows.jsonl" ]; then
    tar -c -f - -C "$out" baseline.jsonl rows.jsonl turns.jsonl swept | on "$reporter" compare >"$out/comparison.tsv" || compared=$?
    echo
    cat "$out/comparison.tsv"
elif [ -n "$baseline" ]; then
    echo "sweep: no cell gave a row, so nothing was compared with the baseline" >&2
    compared=1
fi
rm "$out"/{turns.jsonl,swept}
echo "sweep of ${commit:0:12}: ${count[pass]} pass, ${count[fail]} fail, ${count[timeout]} timeout," \
    "${count[error]} error, ${count[skip]} skip; see $out" >&2
if [ $((count[fail] + count[timeout] + count[error])) -gt 0 ]; then
    status=1
elif [ "${count[pass]}" = 0 ]; then
    echo "sweep: nothing ran" >&2
    status=1
fi
exit $((status ? status : compared))
