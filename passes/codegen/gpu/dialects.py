"""What differs between OpenCL C, CUDA, HIP and Metal, as a table. No dialect needs a file of an SDK."""

from collections.abc import Mapping

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.gpu import Backend


@frozen
class Dialect:
    """Each text is a template for `str.format`. The defaults are those of C++."""

    kernel: str
    thread: str
    block: str
    shared_array: str
    # Waits for the block, whose writes to shared memory it then sees. The second orders global memory too.
    barrier: str
    global_barrier: str
    # The name of a function of the maths library, where `f` is C's suffix for f32, and the names that differ from it.
    math: str
    renamed: Mapping[str, str]
    # The bodies of the conversions that `Printer.builtin` calls.
    bodies: Mapping[str, str]
    header: str = ""
    # The signed and the unsigned 64-bit integer.
    longs: tuple[str, str] = ("long long", "unsigned long long")
    parameter: str = "{type}* {restrict}{name}"
    helper: str = "static inline"
    global_space: str = ""
    shared_space: str = ""
    # A vector's type, one of its lanes, and a vector made of lanes.
    vector: str = "struct alignas({bytes}) {name} {{ {cell} at[{width}]; }};"
    lane: str = "{0}.at[{1}]"
    pack: str = "{0}{{{{{1}}}}}"
    # Makes a pointer of a parameter that is not one yet.
    pointer: str = ""
    restrict: str = "__restrict__"
    f64: str = "typedef double f64;"
    # The 32-bit word `{0}` of the warp's thread whose number differs by the bits `{1}`. OpenCL C 1.2 has none.
    shuffle: str = ""
    # A word that the whole warp has, in a way that lets the compiler keep it once.
    uniform: str = "{0}"
    # A word with a bit for each thread of the warp in which `{0}` holds, and the number of a word's lowest bit.
    ballot: str = ""
    lowest_bit: str = ""
    # A barrier for only so many threads, in whole warps. It orders all memory.
    counted_barrier: str = ""
    # Shared memory beyond this many bytes is not declared, and the launch supplies it.
    most_declared_bytes: int = 1 << 30
    supplied_array: str = ""
    # Whether a short last task gets a branch of its own. Otherwise it runs a whole task's code, with guards.
    branches_for_short_tasks: bool = True
    # With more tensors than this, a kernel takes one pointer for each space.
    most_parameters: int = 512
    # A launch's blocks times their threads.
    most_threads_in_all: int = 1 << 62


_OPENCL = Dialect(
    header="#pragma OPENCL FP_CONTRACT OFF",
    longs=("long", "unsigned long"),
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))\nvoid {name}({parameters})",
    parameter="__global u8* {name}_buffer, u64 {name}_offset",
    pointer="__global {type}* {restrict}const {name} = (__global {type}*)({name}_buffer + {name}_offset);",
    thread="get_local_id(0)",
    block="get_group_id(0)",
    global_space="__global ",
    shared_space="__local ",
    shared_array="__local u8 shared[{bytes}] __attribute__((aligned(128)));",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    global_barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    vector="typedef {native}{width} {name};",
    lane="{0}.s{1:x}",
    pack="({0})({1})",
    math="{name}",
    renamed={},
    restrict="restrict",
    f64="#pragma OPENCL EXTENSION cl_khr_fp64 : enable\ntypedef double f64;",
    bodies={
        "bits_of": "return as_uint(x);",
        "from_bits": "return as_float(x);",
        "from_wide_bits": "return as_double(x);",
        "from_f16": "return vload_half(0, (const half*)&x);",
        "to_f16": "u16 bits;\nvstore_half_rte(x, 0, (half*)&bits);\nreturn bits;",
    },
    # PoCL loses threads' work where a barrier stands in a branch, even one that the whole block takes.
    branches_for_short_tasks=False,
    # The least that a device may take is 1,024 bytes, and each has 16.
    most_parameters=64,
)

_CUDA = Dialect(
    kernel='extern "C" __global__ void __launch_bounds__({threads}, 1)\n{name}({parameters})',
    helper="static __device__ __forceinline__",
    thread="threadIdx.x",
    block="blockIdx.x",
    shared_array="__shared__ __align__(1024) u8 shared[{bytes}];",
    barrier="__syncthreads();",
    global_barrier="__syncthreads();",
    counted_barrier='asm volatile("bar.sync 0, {};" ::: "memory");',
    math="{name}{f}",
    # These two products are never contracted into a sum, whatever the compiler's options.
    renamed={"mulf": "__fmul_rn", "mul": "__dmul_rn"},
    bodies={
        "bits_of": "return __float_as_uint(x);",
        "from_bits": "return __uint_as_float(x);",
        "from_wide_bits": "return __longlong_as_double((i64)x);",
        "from_f16": 'f32 y;\nasm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));\nreturn y;',
        "to_f16": 'u16 y;\nasm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));\nreturn y;',
        # Its NaN has other bits than every other target's.
        "to_bf16": 'u16 y;\nasm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));\nreturn x != x ? 0x7fc0 : y;',
    },
    shuffle="__shfl_xor_sync(0xffffffffu, {0}, {1})",
    uniform="__shfl_sync(0xffffffffu, {0}, 0)",
    ballot="__ballot_sync(0xffffffffu, {0})",
    lowest_bit="__ffs({0}) - 1",
    most_declared_bytes=48 << 10,
    supplied_array="extern __shared__ __align__(1024) u8 shared[];",
)

_HIP_LIBRARY = ("exp", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "fmod")
_HIP_BARRIER = (
    '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); '
    '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");'
)

_HIP = Dialect(
    header="#pragma clang fp contract(off)",
    kernel='extern "C" __attribute__((global, amdgpu_flat_work_group_size({threads}, {threads})))\n'
    "void {name}({parameters})",
    helper="static inline __attribute__((device, always_inline))",
    thread="__builtin_amdgcn_workitem_id_x()",
    block="__builtin_amdgcn_workgroup_id_x()",
    shared_array="__attribute__((shared, aligned(128))) u8 shared[{bytes}];",
    barrier=_HIP_BARRIER,
    global_barrier=_HIP_BARRIER,
    math="__builtin_{name}{f}",
    renamed={
        **{f"{name}f": f"__ocml_{name}_f32" for name in _HIP_LIBRARY},
        **{name: f"__ocml_{name}_f64" for name in _HIP_LIBRARY},
    },
    bodies={
        "bits_of": "return __builtin_bit_cast(u32, x);",
        "from_bits": "return __builtin_bit_cast(f32, x);",
        "from_wide_bits": "return __builtin_bit_cast(f64, x);",
        "from_f16": "return (f32)__builtin_bit_cast(_Float16, x);",
        "to_f16": "return __builtin_bit_cast(u16, (_Float16)x);",
    },
    shuffle="(u32)__builtin_amdgcn_ds_bpermute(((tid % {warp}) ^ {1}) * 4, (i32){0})",
    most_threads_in_all=(1 << 32) - 1,
)

_METAL = Dialect(
    header="// A compiler that does not know the first pragma needs -fno-fast-math.\n"
    "#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n#include <metal_stdlib>",
    longs=("long", "unsigned long"),
    kernel="[[max_total_threads_per_threadgroup({threads})]] kernel void {name}({parameters},\n"
    "    u32 thread_number [[thread_position_in_threadgroup]], u32 block_number [[threadgroup_position_in_grid]])",
    parameter="device {type}* {name} [[buffer({number})]]",
    thread="thread_number",
    block="block_number",
    global_space="device ",
    shared_space="threadgroup ",
    shared_array="alignas(128) threadgroup u8 shared[{bytes}];",
    barrier="metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);",
    global_barrier="metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);",
    math="metal::precise::{name}",
    renamed={"fmaf": "metal::fma"},
    bodies={
        "bits_of": "return as_type<u32>(x);",
        "from_bits": "return as_type<f32>(x);",
        "from_f16": "return (f32)as_type<half>(x);",
        "to_f16": "return as_type<u16>((half)x);",
    },
    shuffle="metal::simd_shuffle_xor({0}, (u16){1})",
    most_parameters=31,
    most_threads_in_all=(1 << 32) - 1,
)

DIALECTS: dict[Backend, Dialect] = {"opencl": _OPENCL, "cuda": _CUDA, "hip": _HIP, "metal": _METAL}
