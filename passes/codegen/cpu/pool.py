"""The thread pool, in LLVM so that an object needs nothing else.

A kernel's tasks are dealt out in runs, one to each thread's seat. A thread takes its own from the
front, so it keeps the same rows from kernel to kernel, and then steals from the back of the others.
The caller waits for the tasks and not for the threads, so a worker that is asleep, descheduled or
gone after a fork delays nothing.

Threads form a tree of groups, so that no step grows with their number. Tasks are dealt down the tree,
and counted as finished up it. A group is named by its first thread and its level; level 0 is one thread.
"""

from ocannlc.formats.ir.objects import WORDS_PER_LINE, Frame, Seat, Team
from ocannlc.formats.targets.machine import Cpu

# Pauses between offers of the core to another thread, and before an idle worker sleeps.
_SPINS_PER_YIELD = 512
_SPINS_BEFORE_SLEEP = 8192
_LEVEL_BITS = 3
_MEMBERS = 1 << _LEVEL_BITS

_PAUSES = {
    "x86_64": ("llvm.x86.sse2.pause()", "llvm.x86.sse2.pause()"),
    "aarch64": ("llvm.aarch64.hint(i32)", "llvm.aarch64.hint(i32 1)"),
}


def word(name: str, field: Frame) -> str:
    """Defines `%name` as the address of a word of `%frame`."""
    return f"%{name} = getelementptr i64, ptr %frame, i64 {field.value}"


def load_word(name: str, kind: str, field: Frame) -> str:
    """Defines `%name` as the value of a word of `%frame`."""
    return f"{word(f'{name}.at', field)}\n  %{name} = load {kind}, ptr %{name}.at"


def _team_word(name: str, kind: str, field: Team) -> str:
    return f"%{name}.at = getelementptr i64, ptr %team, i64 {field.value}\n  %{name} = load {kind}, ptr %{name}.at"


def pool_module(cpu: Cpu) -> str:
    declared_pause, pause = _PAUSES[cpu.architecture]
    return f"""\
declare void @{declared_pause}
declare i64 @llvm.umin.i64(i64, i64)

define internal ptr @seat(ptr %frame, i64 %thread, i64 %field) alwaysinline nounwind {{
  {word("seats", Frame.SEATS)}
  %seat = getelementptr [{WORDS_PER_LINE} x i64], ptr %seats, i64 %thread, i64 %field
  ret ptr %seat
}}

define internal void @relax(ptr %frame, i64 %spins) nounwind {{
  call void @{pause}
  %phase = urem i64 %spins, {_SPINS_PER_YIELD}
  %due = icmp eq i64 %phase, {_SPINS_PER_YIELD - 1}
  br i1 %due, label %offer, label %done
offer:
  {load_word("yield", "ptr", Frame.YIELD)}
  call i32 %yield()
  br label %done
done:
  ret void
}}

; How many threads a group of this level has room for.
define internal i64 @span(i64 %level) alwaysinline nounwind {{
  %bits = mul i64 %level, {_LEVEL_BITS}
  %span = shl i64 1, %bits
  ret i64 %span
}}

define internal i64 @top_level(i64 %threads) nounwind {{
entry:
  br label %next
next:
  %level = phi i64 [1, %entry], [%higher, %next]
  %higher = add i64 %level, 1
  %span = call i64 @span(i64 %level)
  %holds = icmp uge i64 %span, %threads
  br i1 %holds, label %done, label %next
done:
  ret i64 %level
}}

define internal ptr @unfinished(ptr %frame, i64 %leader, i64 %level) alwaysinline nounwind {{
  %field = add i64 %level, {Seat.UNFINISHED.value - 1}
  %counter = call ptr @seat(ptr %frame, i64 %leader, i64 %field)
  ret ptr %counter
}}

define internal i64 @first_task(i64 %thread, i64 %threads, i64 %count) nounwind {{
  %seated = call i64 @llvm.umin.i64(i64 %thread, i64 %threads)
  %scaled = mul i64 %seated, %count
  %padded = add i64 %scaled, %threads
  %rounded = sub i64 %padded, 1
  %first = udiv i64 %rounded, %threads
  ret i64 %first
}}

; Gives each member of a group its tasks. One that has none is left alone, as the kernel may be over by then.
define internal void @deal(ptr %frame, i64 %leader, i64 %level) nounwind {{
entry:
  {load_word("threads", "i64", Frame.THREADS)}
  {load_word("count", "i64", Frame.TASK_COUNT)}
  %lower = sub i64 %level, 1
  %step = call i64 @span(i64 %lower)
  %span = call i64 @span(i64 %level)
  %beyond = add i64 %leader, %span
  %stop = call i64 @llvm.umin.i64(i64 %beyond, i64 %threads)
  %start = call i64 @first_task(i64 %leader, i64 %threads, i64 %count)
  br label %next
next:
  %member = phi i64 [%leader, %entry], [%member.more, %dealt]
  %first = phi i64 [%start, %entry], [%end, %dealt]
  %member.more = add i64 %member, %step
  %end = call i64 @first_task(i64 %member.more, i64 %threads, i64 %count)
  %some = icmp ult i64 %first, %end
  br i1 %some, label %give, label %dealt
give:
  %is_thread = icmp eq i64 %lower, 0
  br i1 %is_thread, label %to_thread, label %to_group
to_thread:
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  %tasks = call ptr @seat(ptr %frame, i64 %member, i64 {Seat.TASKS.value})
  store atomic i64 %range, ptr %tasks release, align 8
  br label %dealt
to_group:
  %share = sub i64 %end, %first
  %counter = call ptr @unfinished(ptr %frame, i64 %member, i64 %lower)
  store atomic i64 %share, ptr %counter monotonic, align 8
  %undealt = call ptr @seat(ptr %frame, i64 %member, i64 {Seat.UNDEALT.value})
  store atomic i64 %lower, ptr %undealt release, align 8
  br label %dealt
dealt:
  %more = icmp ult i64 %member.more, %stop
  br i1 %more, label %next, label %done
done:
  ret void
}}

; Counts tasks of this thread's seat as finished. Whoever finishes a group tells the group above it.
define internal void @report(ptr %frame, i64 %owner, i64 %ran) nounwind {{
entry:
  {load_word("threads", "i64", Frame.THREADS)}
  br label %next
next:
  %level = phi i64 [1, %entry], [%higher, %climb]
  %finished = phi i64 [%ran, %entry], [%share, %climb]
  %span = call i64 @span(i64 %level)
  %mask = sub i64 0, %span
  %leader = and i64 %owner, %mask
  %counter = call ptr @unfinished(ptr %frame, i64 %leader, i64 %level)
  %before = atomicrmw sub ptr %counter, i64 %finished acq_rel
  %is_last = icmp eq i64 %before, %finished
  %is_below = icmp ult i64 %span, %threads
  %climbs = and i1 %is_last, %is_below
  br i1 %climbs, label %climb, label %done
climb:
  {load_word("count", "i64", Frame.TASK_COUNT)}
  %beyond = add i64 %leader, %span
  %first = call i64 @first_task(i64 %leader, i64 %threads, i64 %count)
  %end = call i64 @first_task(i64 %beyond, i64 %threads, i64 %count)
  %share = sub i64 %end, %first
  %higher = add i64 %level, 1
  br label %next
done:
  ret void
}}

; Runs tasks from one seat until it is empty. A claim keeps the kernel open, so its function is read after.
define internal void @drain_seat(ptr %frame, i64 %me, i64 %owner) nounwind {{
entry:
  %tasks = call ptr @seat(ptr %frame, i64 %owner, i64 {Seat.TASKS.value})
  %mine = icmp eq i64 %me, %owner
  br label %look
look:
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.more, %run]
  %range = load atomic i64, ptr %tasks monotonic, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %some = icmp ult i64 %first, %end
  br i1 %some, label %claim, label %empty
claim:
  %change = select i1 %mine, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %attempt = cmpxchg ptr %tasks, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {{i64, i1}} %attempt, 1
  br i1 %won, label %run, label %look
run:
  %last = sub i64 %end, 1
  %task = select i1 %mine, i64 %first, i64 %last
  {load_word("function", "ptr", Frame.TASK_FUNCTION)}
  call void %function(ptr %frame, i64 %task, i64 %me)
  %ran.more = add i64 %ran, 1
  br label %look
empty:
  %any = icmp ne i64 %ran, 0
  br i1 %any, label %report, label %done
report:
  call void @report(ptr %frame, i64 %owner, i64 %ran)
  br label %done
done:
  ret void
}}

; Runs a group's tasks, this thread's own first. If they are undealt, whoever comes first deals them.
define internal void @drain_group(ptr %frame, i64 %me, i64 %leader, i64 %level) nounwind {{
entry:
  {load_word("threads", "i64", Frame.THREADS)}
  %is_thread = icmp eq i64 %level, 0
  br i1 %is_thread, label %thread, label %group
thread:
  call void @drain_seat(ptr %frame, i64 %me, i64 %leader)
  br label %done
group:
  ; The caller has dealt the groups that it leads.
  %is_callers = icmp eq i64 %leader, 0
  br i1 %is_callers, label %visit, label %look
look:
  %counter = call ptr @unfinished(ptr %frame, i64 %leader, i64 %level)
  %left = load atomic i64, ptr %counter monotonic, align 8
  %is_over = icmp eq i64 %left, 0
  br i1 %is_over, label %done, label %ask
ask:
  %undealt = call ptr @seat(ptr %frame, i64 %leader, i64 {Seat.UNDEALT.value})
  %waiting = load atomic i64, ptr %undealt monotonic, align 8
  %is_undealt = icmp eq i64 %waiting, %level
  br i1 %is_undealt, label %claim, label %visit
claim:
  %attempt = cmpxchg ptr %undealt, i64 %level, i64 0 acquire monotonic
  %won = extractvalue {{i64, i1}} %attempt, 1
  br i1 %won, label %deal, label %visit
deal:
  call void @deal(ptr %frame, i64 %leader, i64 %level)
  br label %visit
visit:
  %lower = sub i64 %level, 1
  %step = call i64 @span(i64 %lower)
  %own = udiv i64 %me, %step
  br label %next
next:
  %turn = phi i64 [0, %visit], [%turn.more, %visited]
  %ahead = add i64 %own, %turn
  %place = urem i64 %ahead, {_MEMBERS}
  %offset = mul i64 %place, %step
  %member = add i64 %leader, %offset
  %exists = icmp ult i64 %member, %threads
  br i1 %exists, label %descend, label %visited
descend:
  call void @drain_group(ptr %frame, i64 %me, i64 %member, i64 %lower)
  br label %visited
visited:
  %turn.more = add i64 %turn, 1
  %more = icmp ult i64 %turn.more, {_MEMBERS}
  br i1 %more, label %next, label %done
done:
  ret void
}}

define internal void @drain(ptr %frame, i64 %me) nounwind {{
  {load_word("threads", "i64", Frame.THREADS)}
  %top = call i64 @top_level(i64 %threads)
  call void @drain_group(ptr %frame, i64 %me, i64 0, i64 %top)
  ret void
}}

; Whether a worker has tasks to run or to deal.
define internal i1 @has_work(ptr %frame, i64 %me) alwaysinline nounwind {{
  %tasks = call ptr @seat(ptr %frame, i64 %me, i64 {Seat.TASKS.value})
  %range = load atomic i64, ptr %tasks monotonic, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %runs = icmp ult i64 %first, %end
  %undealt = call ptr @seat(ptr %frame, i64 %me, i64 {Seat.UNDEALT.value})
  %level = load atomic i64, ptr %undealt monotonic, align 8
  %deals = icmp ne i64 %level, 0
  %either = or i1 %runs, %deals
  ret i1 %either
}}

; Whoever clears a worker's flag owes it exactly one wake.
define void @rouse(ptr %frame, i64 %thread) nounwind {{
  %asleep = call ptr @seat(ptr %frame, i64 %thread, i64 {Seat.ASLEEP.value})
  %seen = load atomic i64, ptr %asleep seq_cst, align 8
  %maybe = icmp ne i64 %seen, 0
  br i1 %maybe, label %clear, label %done
clear:
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %owed = icmp ne i64 %was, 0
  br i1 %owed, label %post, label %done
post:
  %lock.at = call ptr @seat(ptr %frame, i64 %thread, i64 {Seat.LOCK.value})
  %lock = load ptr, ptr %lock.at
  {load_word("wake", "ptr", Frame.WAKE)}
  call void %wake(ptr %lock)
  br label %done
done:
  ret void
}}

; Workers wake each other, down a binary tree.
define internal void @rouse_children(ptr %frame, i64 %me) nounwind {{
entry:
  {load_word("threads", "i64", Frame.THREADS)}
  %twice = shl i64 %me, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  %has.left = icmp ult i64 %left, %threads
  br i1 %has.left, label %first, label %done
first:
  call void @rouse(ptr %frame, i64 %left)
  %has.right = icmp ult i64 %right, %threads
  br i1 %has.right, label %second, label %done
second:
  call void @rouse(ptr %frame, i64 %right)
  br label %done
done:
  ret void
}}

define void @dismiss(ptr %frame, i64 %thread) nounwind {{
  {word("stop", Frame.STOP)}
  store atomic i64 1, ptr %stop seq_cst, align 8
  call void @rouse(ptr %frame, i64 %thread)
  ret void
}}

define void @launch(ptr %frame, ptr %function, i64 %count) nounwind {{
entry:
  {load_word("threads", "i64", Frame.THREADS)}
  {word("function.at", Frame.TASK_FUNCTION)}
  {word("count.at", Frame.TASK_COUNT)}
  {word("in_call", Frame.IN_CALL)}
  store ptr %function, ptr %function.at
  store i64 %count, ptr %count.at
  %top = call i64 @top_level(i64 %threads)
  %unfinished = call ptr @unfinished(ptr %frame, i64 0, i64 %top)
  store atomic i64 %count, ptr %unfinished monotonic, align 8
  %entered = load atomic i64, ptr %in_call monotonic, align 8
  %is_first = icmp eq i64 %entered, 0
  br i1 %is_first, label %enter, label %deal
enter:
  store atomic i64 1, ptr %in_call seq_cst, align 8
  br label %deal
deal:
  %level = phi i64 [%top, %entry], [%top, %enter], [%lower, %deal]
  call void @deal(ptr %frame, i64 0, i64 %level)
  %lower = sub i64 %level, 1
  %more = icmp ne i64 %lower, 0
  br i1 %more, label %deal, label %help
help:
  call void @rouse_children(ptr %frame, i64 0)
  call void @drain(ptr %frame, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %help], [%spins.more, %pause]
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %pause
pause:
  call void @relax(ptr %frame, i64 %spins)
  %spins.more = add i64 %spins, 1
  br label %wait
done:
  ret void
}}

; One member of a team that the host's OpenMP runtime lends for a call. The first makes the call, and the others help.
define void @in_team(ptr %team) nounwind {{
entry:
  {_team_word("frame", "ptr", Team.FRAME)}
  {_team_word("number", "ptr", Team.THREAD_NUMBER)}
  %finished.at = getelementptr i64, ptr %team, i64 {Team.FINISHED.value}
  %short = call i32 %number()
  %me = zext i32 %short to i64
  %leads = icmp eq i64 %me, 0
  br i1 %leads, label %lead, label %look
lead:
  {_team_word("step", "ptr", Team.STEP)}
  {_team_word("from", "i64", Team.FIRST)}
  {_team_word("to", "i64", Team.LAST)}
  %status = call i64 %step(ptr %frame, i64 %from, i64 %to)
  %status.at = getelementptr i64, ptr %team, i64 {Team.STATUS.value}
  store i64 %status, ptr %status.at
  store atomic i64 1, ptr %finished.at release, align 8
  ret void
look:
  %spins = phi i64 [0, %entry], [0, %busy], [%spins.more, %idle]
  %some = call i1 @has_work(ptr %frame, i64 %me)
  br i1 %some, label %busy, label %idle
busy:
  call void @drain(ptr %frame, i64 %me)
  br label %look
idle:
  call void @relax(ptr %frame, i64 %spins)
  %spins.more = add i64 %spins, 1
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %going = icmp eq i64 %finished, 0
  br i1 %going, label %look, label %done
done:
  ret void
}}

define void @work(ptr %frame, i64 %me) nounwind {{
entry:
  {word("stop", Frame.STOP)}
  {word("in_call", Frame.IN_CALL)}
  %asleep = call ptr @seat(ptr %frame, i64 %me, i64 {Seat.ASLEEP.value})
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %busy], [%spins.more, %idle], [0, %weary], [0, %retract], [0, %sleep]
  %some = call i1 @has_work(ptr %frame, i64 %me)
  br i1 %some, label %busy, label %idle
busy:
  call void @rouse_children(ptr %frame, i64 %me)
  call void @drain(ptr %frame, i64 %me)
  br label %look
idle:
  call void @relax(ptr %frame, i64 %spins)
  %spins.more = add i64 %spins, 1
  %patient = icmp ult i64 %spins.more, {_SPINS_BEFORE_SLEEP}
  br i1 %patient, label %look, label %weary
weary:
  %calling = load atomic i64, ptr %in_call monotonic, align 8
  %needed = icmp ne i64 %calling, 0
  br i1 %needed, label %look, label %announce
announce:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %stopped = load atomic i64, ptr %stop seq_cst, align 8
  %leaving = icmp ne i64 %stopped, 0
  br i1 %leaving, label %done, label %recheck
recheck:
  %called = load atomic i64, ptr %in_call seq_cst, align 8
  %wanted = icmp ne i64 %called, 0
  br i1 %wanted, label %retract, label %sleep
retract:
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %unseen = icmp ne i64 %was, 0
  br i1 %unseen, label %look, label %sleep
sleep:
  %lock.at = call ptr @seat(ptr %frame, i64 %me, i64 {Seat.LOCK.value})
  %lock = load ptr, ptr %lock.at
  {load_word("wait", "ptr", Frame.WAIT)}
  call i32 %wait(ptr %lock, i32 1)
  call void @rouse_children(ptr %frame, i64 %me)
  br label %look
done:
  ret void
}}
"""
