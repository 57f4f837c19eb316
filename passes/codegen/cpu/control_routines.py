"""The functions that the code of statements calls: arithmetic on sizes, and the growing of variables."""

from ocannlc.formats.ir.objects import Frame, Variable
from ocannlc.passes.codegen.cpu.pool import load_word

OVERFLOWED = -(1 << 63)
"""It spreads through arithmetic as a NaN does."""


def _checked(name: str, body: str) -> str:
    """`body` gives `%result`, and `%overflow` if that is wrong."""
    return f"""\
define internal i64 @size.{name}(i64 %a, i64 %b) nounwind {{
  {body}
  %least = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  %spread = icmp eq i64 %least, {OVERFLOWED}
  %wrong = or i1 %spread, %overflow
  %checked = select i1 %wrong, i64 {OVERFLOWED}, i64 %result
  ret i64 %checked
}}"""


def _with_overflow(name: str) -> str:
    return f"""%both = call {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64 %a, i64 %b)
  %result = extractvalue {{i64, i1}} %both, 0
  %overflow = extractvalue {{i64, i1}} %both, 1"""


# It rounds down, and a divisor below 1 counts as 1.
_QUOTIENT = """%by = call i64 @llvm.smax.i64(i64 %b, i64 1)
  %sign = ashr i64 %a, 63
  %natural = xor i64 %a, %sign
  %quotient = udiv i64 %natural, %by
  %result = xor i64 %quotient, %sign
  %overflow = or i1 false, false"""

_MAX = """%result = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  %overflow = or i1 false, false"""


def _field(name: str, number: str, field: Variable) -> str:
    return f"%{name} = getelementptr [{len(Variable)} x i64], ptr %table, i64 {number}, i64 {field.value}"


ROUTINES = f"""\
{_checked("add", _with_overflow("add"))}
{_checked("mul", _with_overflow("mul"))}
{_checked("quotient", _QUOTIENT)}
{_checked("max", _MAX)}

define internal i1 @ask(ptr %frame, ptr %table, i64 %number, i64 %bytes, i64 %kept) nounwind {{
  {_field("number.at", "0", Variable.ADDRESS)}
  {_field("kept.at", "0", Variable.BYTES)}
  {_field("bytes.at", "0", Variable.CAPACITY)}
  store i64 %number, ptr %number.at
  store i64 %kept, ptr %kept.at
  store i64 %bytes, ptr %bytes.at
  {load_word("grow", "ptr", Frame.GROW)}
  %answer = call i64 %grow(ptr %frame)
  %granted = icmp ne i64 %answer, 0
  ret i1 %granted
}}

define internal i1 @reserve(ptr %frame, ptr %table, i64 %number, i64 %bytes, i64 %kept) nounwind {{
  {_field("capacity.at", "%number", Variable.CAPACITY)}
  %capacity = load i64, ptr %capacity.at
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %hold, label %grow
grow:
  %granted = call i1 @ask(ptr %frame, ptr %table, i64 %number, i64 %bytes, i64 %kept)
  br i1 %granted, label %hold, label %refused
hold:
  {_field("memory.at", "%number", Variable.MEMORY)}
  {_field("address.at", "%number", Variable.ADDRESS)}
  {_field("bytes.at", "%number", Variable.BYTES)}
  %memory = load ptr, ptr %memory.at
  store ptr %memory, ptr %address.at
  store i64 %bytes, ptr %bytes.at
  ret i1 true
refused:
  ret i1 false
}}

define internal void @swap(ptr %one, ptr %other) nounwind {{
  %first = load <{len(Variable)} x i64>, ptr %one, align 8
  %second = load <{len(Variable)} x i64>, ptr %other, align 8
  store <{len(Variable)} x i64> %first, ptr %other, align 8
  store <{len(Variable)} x i64> %second, ptr %one, align 8
  ret void
}}

declare i64 @llvm.abs.i64(i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare {{i64, i1}} @llvm.sadd.with.overflow.i64(i64, i64)
declare {{i64, i1}} @llvm.smul.with.overflow.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"""
