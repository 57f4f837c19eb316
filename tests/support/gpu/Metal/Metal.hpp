// A test double of the part of metal-cpp that a launch plan calls. It prints what is encoded.
#pragma once
#include <stdio.h>

namespace MTL {
enum DispatchType { DispatchTypeSerial, DispatchTypeConcurrent };
struct Size {
  Size(unsigned long x, unsigned long y, unsigned long z) : width(x), height(y), depth(z) {}
  unsigned long width, height, depth;
};
struct Buffer { const char* space; int number; };
struct ComputePipelineState { const char* name; };

struct ComputeCommandEncoder {
  void setComputePipelineState(const ComputePipelineState* state) { printf("kernel %s\n", state->name); }
  void setBuffer(const Buffer* buffer, unsigned long offset, unsigned long index) {
    printf("argument %lu %s %lu\n", index, buffer->space, buffer->number + offset);
  }
  void dispatchThreadgroups(Size groups, Size threads) { printf("dispatch %lu %lu\n", groups.width, threads.width); }
  void endEncoding() { puts("end"); }
};

struct CommandBuffer {
  ComputeCommandEncoder* computeCommandEncoder(DispatchType type) {
    puts(type == DispatchTypeSerial ? "serial" : "concurrent");
    return new ComputeCommandEncoder;
  }
};

struct CommandQueue {
  CommandBuffer* commandBuffer() { return puts("buffer"), new CommandBuffer; }
};
}  // namespace MTL
