"""The code of the statement `Sort`. It takes linear time, for any cells and any count.

Each cell becomes a *key*, a signed integer that is ordered as the cells are to be. An *item* is a key with the cell's
position below it, so no two are equal, and any sort of them is stable. A line goes through three steps:

1. `bound` deals the keys into at least twice as many groups as cells are wanted. Of the groups' least keys, the one
   at that count is a bound that enough cells meet, and usually few more do.
2. `collect` makes items of the cells that meet it.
3. `order` sorts those by radix, from the top digit, and skips the buckets that lie past the count.

Booleans need only a pass for each of their two values, which is how `NonZero` finds its cells.
"""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.objects import Frame
from ocannlc.passes.codegen.cpu.pool import load_word, word

MAX_LENGTH = (1 << 32) - 1
CELLS_PER_TASK = 1 << 14
"""With fewer, sharing the lines among threads costs more than it saves."""

PARAMETERS = {"source": "ptr", "target": "ptr", "working": "ptr"} | dict.fromkeys(
    ("lines", "length", "count", "tasks"), "i64"
)
"""What follows the frame. `count` and `tasks` are at least 1, and each task has the `sorting_bytes` of one line."""

_LINE_PARAMETERS = "ptr %line, i64 %length, i64 %count, ptr %positions, ptr %working, i64 %own"
_LANES = 16
_DIGIT_BITS = 11
# A bucket of so many items is left to insertion sort.
_SMALL = 16
# A bound pays only if each group has so many cells.
_LEAST_GROUP = 4
# A long line gets up to so many groups of this size, or each vector would wait for the store of the one before.
_AMPLE_GROUPS, _AMPLE_GROUP = 8 * _LANES, 64


def sort_symbol(dtype: DType, descending: bool) -> str:
    return f"sort_{dtype}_{'descending' if descending else 'ascending'}"


def _key_bits(dtype: DType) -> int:
    return max(8 * dtype.size, 32)


def _for(name: str, start: int | str, stop: str, body: str, step: int = 1) -> str:
    """A counted loop over `%name`. The body may skip to the label `name.step`."""
    return f"""br label %{name}.start
{name}.start:
  br label %{name}.test
{name}.test:
  %{name} = phi i64 [{start}, %{name}.start], [%{name}.next, %{name}.step]
  %{name}.more = icmp slt i64 %{name}, {stop}
  br i1 %{name}.more, label %{name}.body, label %{name}.end
{name}.body:{body}
  br label %{name}.step
{name}.step:
  %{name}.next = add i64 %{name}, {step}
  br label %{name}.test
{name}.end:"""


def _load(name: str, kind: str, array: str, index: str) -> str:
    """Defines `%name` as an element of the array, and `%name.at` as its address."""
    return f"%{name}.at = getelementptr {kind}, ptr {array}, i64 {index}\n  %{name} = load {kind}, ptr %{name}.at"


def _store(name: str, kind: str, array: str, index: str) -> str:
    return f"%{name}.to = getelementptr {kind}, ptr {array}, i64 {index}\n  store {kind} %{name}, ptr %{name}.to"


def _splat(bits: int, value: int, lanes: int = _LANES) -> str:
    return f"<{', '.join([f'i{bits} {value}'] * lanes)}>"


def _keys(dtype: DType, descending: bool, lanes: int) -> str:
    """`@keysN` gives the keys of N cells."""
    bits = _key_bits(dtype)
    cells, keys, truths = (f"<{lanes} x i{width}>" for width in (8 * dtype.size, bits, 1))
    sign, flip = -1 << bits - 1, -1 if descending else 0
    if dtype.is_float:
        infinity = int.from_bytes(dtype.pack([dtype.highest]), "little")
        ascending = f"""%size = and {keys} %cells, {_splat(bits, ~sign, lanes)}
  %negated = sub {keys} zeroinitializer, %size
  %negative = icmp slt {keys} %cells, zeroinitializer
  %number = select {truths} %negative, {keys} %negated, {keys} %size
  %nan = icmp sgt {keys} %size, {_splat(bits, infinity, lanes)}
  %ascending = select {truths} %nan, {keys} {_splat(bits, infinity + 1, lanes)}, {keys} %number"""
    elif cells != keys:
        ascending = f"%ascending = {'sext' if dtype.is_signed else 'zext'} {cells} %cells to {keys}"
    else:
        ascending = f"%ascending = xor {keys} %cells, {_splat(bits, 0 if dtype.is_signed else sign, lanes)}"
    return f"""\
define internal {keys} @keys{lanes}(ptr %line, i64 %position) alwaysinline nounwind {{
  %at = getelementptr i{8 * dtype.size}, ptr %line, i64 %position
  %cells = load {cells}, ptr %at, align 1
  {ascending}
  %keys = xor {keys} %ascending, {_splat(bits, flip, lanes)}
  ret {keys} %keys
}}"""


def _items(bits: int) -> str:
    """Makes items, and takes them apart. A position has 32 bits."""
    key, item = f"i{bits}", f"i{2 * bits}"
    return f"""\
define internal {item} @item({key} %key, i64 %position) alwaysinline nounwind {{
  %wide = zext {key} %key to {item}
  %high = shl {item} %wide, {bits}
  %short = trunc i64 %position to i32
  %low = zext i32 %short to {item}
  %item = or {item} %high, %low
  ret {item} %item
}}

define internal i64 @key_of({item} %item) alwaysinline nounwind {{
  %high = ashr {item} %item, {bits}
  %key = {"bitcast" if bits == 32 else "trunc"} {item} %high to i64
  ret i64 %key
}}

; The counter of an item's bucket.
define internal ptr @counter(ptr %counters, {item} %item, i64 %least, i64 %shift) alwaysinline nounwind {{
  %key = call i64 @key_of({item} %item)
  %above = sub i64 %key, %least
  %digit = lshr i64 %above, %shift
  %counter = getelementptr i32, ptr %counters, i64 %digit
  ret ptr %counter
}}"""


def _order(item: str) -> str:
    """`@order` puts the `count` least of `n` items first, in order. Equal keys must come in order of position."""
    span = f"""
  {_load("seen", item, "%items", "%s")}
  %key = call i64 @key_of({item} %seen)
  %low = load i64, ptr %least.at
  %high = load i64, ptr %most.at
  %lower = call i64 @llvm.smin.i64(i64 %low, i64 %key)
  %higher = call i64 @llvm.smax.i64(i64 %high, i64 %key)
  store i64 %lower, ptr %least.at
  store i64 %higher, ptr %most.at
  {_store("seen", item, "%spare", "%s")}"""
    tally = f"""
  {_load("counted", item, "%spare", "%t")}
  %tally.at = call ptr @counter(ptr %counters, {item} %counted, i64 %least, i64 %shift)
  %tally = load i32, ptr %tally.at
  %tally.more = add i32 %tally, 1
  store i32 %tally.more, ptr %tally.at"""
    starts = f"""
  {_load("size", "i32", "%counters", "%b")}
  %total = load i32, ptr %total.at
  store i32 %total, ptr %size.at
  %total.more = add i32 %total, %size
  store i32 %total.more, ptr %total.at"""
    move = f"""
  {_load("moved", item, "%spare", "%m")}
  %free.at = call ptr @counter(ptr %counters, {item} %moved, i64 %least, i64 %shift)
  %free = load i32, ptr %free.at
  %free.next = add i32 %free, 1
  store i32 %free.next, ptr %free.at
  %place = zext i32 %free to i64
  {_store("moved", item, "%items", "%place")}"""
    descend = f"""
  %start = load i64, ptr %start.at
  %wanted = sub i64 %count, %start
  %enough = icmp sle i64 %wanted, 0
  br i1 %enough, label %done, label %bucket
bucket:
  {_load("end.short", "i32", "%counters", "%d")}
  %end = zext i32 %end.short to i64
  store i64 %end, ptr %start.at
  %held = sub i64 %end, %start
  %large = icmp sgt i64 %held, {_SMALL}
  br i1 %large, label %within, label %d.step
within:
  %part = getelementptr {item}, ptr %items, i64 %start
  call void @partition(ptr %part, ptr %spare, i64 %held, i64 %wanted)"""
    insert = f"""
  {_load("new", item, "%items", "%i")}
  br label %look
look:
  %gap = phi i64 [%i, %i.body], [%before, %shift]
  %before = sub i64 %gap, 1
  %first = icmp eq i64 %gap, 0
  br i1 %first, label %place, label %compare
compare:
  {_load("old", item, "%items", "%before")}
  %passes = icmp slt {item} %new, %old
  br i1 %passes, label %shift, label %place
shift:
  {_store("old", item, "%items", "%gap")}
  br label %look
place:
  {_store("new", item, "%items", "%gap")}"""
    return f"""\
; Leaves each of the first items in its place, or in a small bucket around it. The digits span only the keys that occur.
define internal void @partition(ptr noalias %items, ptr noalias %spare, i64 %n, i64 %count) nounwind {{
  %least.at = alloca i64
  %most.at = alloca i64
  %total.at = alloca i32
  %start.at = alloca i64
  store i64 {DType.I64.highest}, ptr %least.at
  store i64 {DType.I64.lowest}, ptr %most.at
  store i32 0, ptr %total.at
  store i64 0, ptr %start.at
  {_for("s", 0, "%n", span)}
  %least = load i64, ptr %least.at
  %most = load i64, ptr %most.at
  %range = sub i64 %most, %least
  %equal = icmp eq i64 %range, 0
  br i1 %equal, label %done, label %split
split:
  %range.zeros = call i64 @llvm.ctlz.i64(i64 %range, i1 false)
  %n.zeros = call i64 @llvm.ctlz.i64(i64 %n, i1 false)
  %digit.zeros = call i64 @llvm.smax.i64(i64 %n.zeros, i64 {64 - _DIGIT_BITS})
  %excess = sub i64 %digit.zeros, %range.zeros
  %shift = call i64 @llvm.smax.i64(i64 %excess, i64 0)
  %top = lshr i64 %range, %shift
  %buckets = add i64 %top, 1
  %counters = alloca i32, i64 %buckets
  %counter.bytes = mul i64 %buckets, 4
  call void @llvm.memset.p0.i64(ptr %counters, i8 0, i64 %counter.bytes, i1 false)
  {_for("t", 0, "%n", tally)}
  {_for("b", 0, "%buckets", starts)}
  {_for("m", 0, "%n", move)}
  %exact = icmp eq i64 %shift, 0
  br i1 %exact, label %done, label %refine
refine:
  {_for("d", 0, "%buckets", descend)}
  br label %done
done:
  ret void
}}

define internal void @order(ptr %items, ptr %spare, i64 %n, i64 %count) noinline nounwind {{
  %large = icmp sgt i64 %n, {_SMALL}
  br i1 %large, label %coarse, label %fine
coarse:
  call void @partition(ptr %items, ptr %spare, i64 %n, i64 %count)
  br label %fine
fine:
  %bucket.end = add i64 %count, {_SMALL}
  %stop = call i64 @llvm.smin.i64(i64 %n, i64 %bucket.end)
  {_for("i", 1, "%stop", insert)}
  ret void
}}"""


def _bound(bits: int) -> str:
    """`@bound` gives a key that at least `count` cells do not exceed."""
    key, keys, item, highest = f"i{bits}", f"<{_LANES} x i{bits}>", f"i{2 * bits}", (1 << bits - 1) - 1
    clear = f"""
  %cleared = getelementptr {key}, ptr %spare, i64 %c
  store {keys} {_splat(bits, highest)}, ptr %cleared, align 8"""
    deal = f"""
  %group = load i64, ptr %group.at
  %held.at = getelementptr {key}, ptr %spare, i64 %group
  %held = load {keys}, ptr %held.at, align 8
  %keys = call {keys} @keys{_LANES}(ptr %line, i64 %v)
  %lower = icmp slt {keys} %keys, %held
  %least = select <{_LANES} x i1> %lower, {keys} %keys, {keys} %held
  store {keys} %least, ptr %held.at, align 8
  %following = add i64 %group, {_LANES}
  %wraps = icmp eq i64 %following, %groups
  %group.next = select i1 %wraps, i64 0, i64 %following
  store i64 %group.next, ptr %group.at"""
    gather = f"""
  {_load("key", key, "%spare", "%g")}
  %item = call {item} @item({key} %key, i64 %g)
  {_store("item", item, "%items", "%g")}"""
    return f"""\
define internal {key} @bound(ptr %line, i64 %length, i64 %count, ptr %items, ptr %spare) nounwind {{
  %group.at = alloca i64
  store i64 0, ptr %group.at
  %twice = mul i64 %count, 2
  %affordable = udiv i64 %length, {_AMPLE_GROUP}
  %ample = call i64 @llvm.smin.i64(i64 %affordable, i64 {_AMPLE_GROUPS})
  %wanted = call i64 @llvm.smax.i64(i64 %twice, i64 %ample)
  %padded = add i64 %wanted, {_LANES - 1}
  %groups = and i64 %padded, {-_LANES}
  %needed = mul i64 %groups, {_LEAST_GROUP}
  %pays = icmp sle i64 %needed, %length
  br i1 %pays, label %find, label %none
none:
  ret {key} {highest}
find:
  %whole = and i64 %length, {-_LANES}
  {_for("c", 0, "%groups", clear, _LANES)}
  {_for("v", 0, "%whole", deal, _LANES)}
  {_for("g", 0, "%groups", gather)}
  call void @order(ptr %items, ptr %spare, i64 %groups, i64 %count)
  %last = sub i64 %count, 1
  {_load("middle", item, "%items", "%last")}
  %high = lshr {item} %middle, {bits}
  %bound = trunc {item} %high to {key}
  ret {key} %bound
}}"""


def _collect(bits: int) -> str:
    """`@collect` gives the number of items that it made. Once it has `count`, it skips keys that equal the bound."""
    key, keys, item, mask = f"i{bits}", f"<{_LANES} x i{bits}>", f"i{2 * bits}", f"i{_LANES}"
    vector = f"""
  %keys = call {keys} @keys{_LANES}(ptr %line, i64 %v)
  %n = load i64, ptr %n.at
  %enough = icmp sge i64 %n, %count
  br i1 %enough, label %strict, label %lenient
strict:
  %below = icmp slt {keys} %keys, %bounds
  %below.mask = bitcast <{_LANES} x i1> %below to {mask}
  br label %look
lenient:
  %within = icmp sle {keys} %keys, %bounds
  %within.mask = bitcast <{_LANES} x i1> %within to {mask}
  br label %look
look:
  %left = phi {mask} [%below.mask, %strict], [%within.mask, %lenient], [%rest, %take]
  %any = icmp ne {mask} %left, 0
  br i1 %any, label %take, label %taken
take:
  %lane.short = call {mask} @llvm.cttz.{mask}({mask} %left, i1 true)
  %lane = zext {mask} %lane.short to i64
  %position = add i64 %v, %lane
  call void @append(ptr %line, i64 %position, ptr %items, ptr %n.at)
  %borrowed = sub {mask} %left, 1
  %rest = and {mask} %left, %borrowed
  br label %look
taken:"""
    tail = "\n  call void @append(ptr %line, i64 %t, ptr %items, ptr %n.at)"
    return f"""\
define internal void @append(ptr %line, i64 %position, ptr %items, ptr %n.at) alwaysinline nounwind {{
  %keys = call <1 x {key}> @keys1(ptr %line, i64 %position)
  %key = extractelement <1 x {key}> %keys, i64 0
  %item = call {item} @item({key} %key, i64 %position)
  %n = load i64, ptr %n.at
  {_store("item", item, "%items", "%n")}
  %n.more = add i64 %n, 1
  store i64 %n.more, ptr %n.at
  ret void
}}

define internal i64 @collect(ptr %line, i64 %length, i64 %count, {key} %bound, ptr %items) nounwind {{
  %n.at = alloca i64
  store i64 0, ptr %n.at
  %one = insertelement {keys} poison, {key} %bound, i64 0
  %bounds = shufflevector {keys} %one, {keys} poison, <{_LANES} x i32> zeroinitializer
  %whole = and i64 %length, {-_LANES}
  {_for("v", 0, "%whole", vector, _LANES)}
  {_for("t", "%whole", "%length", tail)}
  %made = load i64, ptr %n.at
  ret i64 %made
}}

declare {mask} @llvm.cttz.{mask}({mask}, i1)"""


def _of_numbers(dtype: DType, descending: bool) -> str:
    """`@sort_line` and all that it calls. Its working memory starts `%own` cells' worth into `%working`."""
    bits = _key_bits(dtype)
    key, item = f"i{bits}", f"i{2 * bits}"
    answer = f"""
  {_load("chosen", item, "%items", "%p")}
  %short = trunc {item} %chosen to i32
  %position = zext i32 %short to i64
  {_store("position", "i64", "%positions", "%p")}"""
    line = f"""\
define internal void @sort_line({_LINE_PARAMETERS}) nounwind {{
  %items = getelementptr [2 x {item}], ptr %working, i64 %own
  %spare = getelementptr {item}, ptr %items, i64 %length
  %bound = call {key} @bound(ptr %line, i64 %length, i64 %count, ptr %items, ptr %spare)
  %n = call i64 @collect(ptr %line, i64 %length, i64 %count, {key} %bound, ptr %items)
  call void @order(ptr %items, ptr %spare, i64 %n, i64 %count)
  {_for("p", 0, "%count", answer)}
  ret void
}}"""
    keys = (_keys(dtype, descending, lanes) for lanes in (1, _LANES))
    return "\n\n".join([*keys, _items(bits), _order(item), _bound(bits), _collect(bits), line])


def _of_booleans(descending: bool) -> str:
    """`@sort_line` writes every position to the next free place, and keeps those that it wants. No branch can miss."""

    def taking(name: str, truth: bool) -> str:
        step = f"""
  %{name}.n = load i64, ptr %n.at
  {_store(name, "i64", "%positions", f"%{name}.n")}
  {_load(f"{name}.cell", "i8", "%line", f"%{name}")}
  %{name}.wanted = icmp {"ne" if truth else "eq"} i8 %{name}.cell, 0
  %{name}.kept = zext i1 %{name}.wanted to i64
  %{name}.total = add i64 %{name}.n, %{name}.kept
  store i64 %{name}.total, ptr %n.at
  %{name}.enough = icmp eq i64 %{name}.total, %count
  br i1 %{name}.enough, label %done, label %{name}.goes_on
{name}.goes_on:"""
        return _for(name, 0, "%length", step)

    return f"""\
define internal void @sort_line({_LINE_PARAMETERS}) nounwind {{
  %n.at = alloca i64
  store i64 0, ptr %n.at
  {taking("first", descending)}
  {taking("second", not descending)}
  br label %done
done:
  ret void
}}"""


def _task(dtype: DType) -> str:
    """`@task` sorts an even share of the lines."""
    parameters = (_load(name, kind, "%job", str(n)) for n, (name, kind) in enumerate(PARAMETERS.items()))
    line = f"""
  %cells.before = mul i64 %l, %length
  %line = getelementptr i{8 * dtype.size}, ptr %source, i64 %cells.before
  %positions.before = mul i64 %l, %count
  %positions = getelementptr i64, ptr %target, i64 %positions.before
  call void @sort_line({_LINE_PARAMETERS})"""
    loaded = "\n  ".join(parameters)
    return f"""\
define internal void @task(ptr %frame, i64 %task, i64 %thread) noinline nounwind {{
  {load_word("job", "ptr", Frame.DERIVED)}
  {loaded}
  %own = mul i64 %task, %length
  %first.scaled = mul i64 %task, %lines
  %end.scaled = add i64 %first.scaled, %lines
  %first = udiv i64 %first.scaled, %tasks
  %end = udiv i64 %end.scaled, %tasks
  {_for("l", "%first", "%end", line)}
  ret void
}}"""


def sort_module(dtype: DType, descending: bool) -> str:
    stored = "\n  ".join(_store(name, kind, "%job", str(n)) for n, (name, kind) in enumerate(PARAMETERS.items()))
    parameters = ", ".join(f"{kind} %{name}" for name, kind in PARAMETERS.items())
    entry = f"""\
define void @{sort_symbol(dtype, descending)}(ptr %frame, {parameters}) nounwind {{
  %job = alloca i64, i64 {len(PARAMETERS)}
  {stored}
  {word("job.at", Frame.DERIVED)}
  store ptr %job, ptr %job.at
  %one = icmp eq i64 %tasks, 1
  br i1 %one, label %alone, label %shared
alone:
  call void @task(ptr %frame, i64 0, i64 0)
  ret void
shared:
  call void @launch(ptr %frame, ptr @task, i64 %tasks)
  {word("in_call", Frame.IN_CALL)}
  store atomic i64 0, ptr %in_call monotonic, align 8
  ret void
}}

declare void @launch(ptr, ptr, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.ctlz.i64(i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
"""
    line = _of_booleans(descending) if dtype is DType.BOOL else _of_numbers(dtype, descending)
    return "\n\n".join([line, _task(dtype), entry])
