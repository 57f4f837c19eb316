"""Metal's launch plan: host code for metal-cpp that encodes each entry's kernels as one command buffer."""

from collections.abc import Iterator, Sequence

from ocannlc.formats.ir.gpu import Launch
from ocannlc.formats.ir.scheduled import Entry

_DECLARATIONS = """\
// Each entry has constants of its own. The ports are the inputs and then the outputs, in row-major order.
struct Buffers { MTL::Buffer *weight, *constant, *arena; MTL::Buffer* const* port; };
// One for each of `kernel_names`, in that order.
typedef MTL::ComputePipelineState* const* Pipelines;"""


def _encoding(name: str, launches: Sequence[Launch], symbols: Sequence[str]) -> Iterator[str]:
    yield f"inline MTL::CommandBuffer* {name}(MTL::CommandQueue* queue, Pipelines pipelines, const Buffers& buffers) {{"
    yield "  MTL::CommandBuffer* commands = queue->commandBuffer();"
    # A serial encoder starts each kernel only when the one before it has ended.
    yield "  MTL::ComputeCommandEncoder* encoder = commands->computeCommandEncoder(MTL::DispatchTypeSerial);"
    for launch in (launch for launch in launches if launch.blocks):
        yield f"  encoder->setComputePipelineState(pipelines[{symbols.index(launch.symbol)}]);"
        for number, (space, place) in enumerate(launch.arguments):
            where = f"port[{place}], 0" if space == "port" else f"{space}, {place}"
            yield f"  encoder->setBuffer(buffers.{where}, {number});"
        yield f"  encoder->dispatchThreadgroups(MTL::Size({launch.blocks}, 1, 1), MTL::Size({launch.threads}, 1, 1));"
    yield from ("  encoder->endEncoding();", "  return commands;", "}")


def _host(entries: Sequence[Entry], plans: Sequence[Sequence[Launch]]) -> Iterator[str]:
    symbols = list(dict.fromkeys(launch.symbol for launches in plans for launch in launches if launch.blocks))
    yield from ("#include <Metal/Metal.hpp>", "", "static const char* const kernel_names[] = {")
    yield from (*(f'  "{symbol}",' for symbol in symbols), "  nullptr,", "};", _DECLARATIONS)
    for number, (entry, launches) in enumerate(zip(entries, plans, strict=True)):
        setup, sizes = sum(k.setup for k in entry.kernels), map(entry.bytes_in, ("constant", "arena"))
        yield "\n// The entry {!a} needs {} bytes of constants and {} of arena.".format(entry.name, *sizes)
        for position, port in enumerate(entry.inputs + entry.outputs):
            yield f"// Port {position} is {port.name!a}: {port.dtype}{list(port.shape)}."
        offsets = {nest.stage.name: nest.storage.offset for _, nest in entry.nests()}
        for check in entry.checks:
            yield f"// A call has failed unless arena byte {offsets[check.tensor]} holds INT64_MIN: {check.message!a}."
        yield "// Commit the setup before the first step, and again when a weight is assigned."
        yield from _encoding(f"encode_setup_{number}", launches[:setup], symbols)
        yield from _encoding(f"encode_step_{number}", launches[setup:], symbols)


def with_launch_plan(kernels: str, entries: Sequence[Entry], plans: Sequence[Sequence[Launch]]) -> str:
    """One file, in which Metal's compiler sees the kernels and a C++ compiler sees the plan."""
    return "\n".join(["#ifdef __METAL_VERSION__", kernels, "#else", *_host(entries, plans), "#endif", ""])
