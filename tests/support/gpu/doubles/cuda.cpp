// libcuda.so.1. NVIDIA's own header checks each signature, and gives each function its versioned name.
#include <cuda.h>
#include <dlfcn.h>

#include "device.h"

static thread_local std::vector<CUcontext> contexts;
#define DO(...) { return (CUresult)(__VA_ARGS__); }
#define IN_CONTEXT(...) DO(contexts.empty() ? NO_CONTEXT : (int)(__VA_ARGS__))

static int attribute(int* value, CUdevice_attribute name, CUdevice device) {
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = device ? 8 : 9, OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = 0, OK;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return *value = 32, OK;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return *value = setting("DOUBLE_THREADS", 1024), OK;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = setting("DOUBLE_SHARED", 163 << 10), OK;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 4, OK;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return *value = 1000000, OK;
    default: return INVALID;
  }
}

extern "C" {
CUresult cuInit(unsigned) DO(device_count() ? OK : NO_DEVICE)
// NVRTC asks for this if it finds a driver.
CUresult cuGetExportTable(const void**, const CUuuid*) DO(NOT_FOUND)
CUresult cuDriverGetVersion(int* version) DO(*version = setting("DOUBLE_VERSION", 13000), OK)
CUresult cuGetErrorString(CUresult status, const char** text) DO(*text = describe(status), OK)
CUresult cuDeviceGetCount(int* count) DO(*count = device_count(), OK)
CUresult cuDeviceGet(CUdevice* device, int number) DO(*device = number, number < device_count() ? OK : INVALID)
CUresult cuDeviceGetName(char* name, int size, CUdevice device) DO(snprintf(name, size, "Double %c", 'X' + device), OK)
CUresult cuDeviceTotalMem(size_t* size, CUdevice) DO(*size = total_bytes(), OK)
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) DO(attribute(value, name, device))
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) DO(*context = (CUcontext)(8l + device), OK)
CUresult cuDevicePrimaryCtxRelease(CUdevice) DO(OK)
CUresult cuCtxPushCurrent(CUcontext context) DO(contexts.push_back(context), OK)
CUresult cuCtxPopCurrent(CUcontext* context) IN_CONTEXT(*context = contexts.back(), contexts.pop_back(), OK)
CUresult cuCtxGetDevice(CUdevice* device) IN_CONTEXT(*device = (long)contexts.back() - 8, OK)

CUresult cuStreamCreate(CUstream* stream, unsigned) IN_CONTEXT(*stream = (CUstream)made(new Stream{}), OK)
CUresult cuStreamDestroy(CUstream stream) IN_CONTEXT(dropped((Stream*)stream))
CUresult cuStreamSynchronize(CUstream stream) IN_CONTEXT(wait(stream))
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) IN_CONTEXT(allocate((void**)address, size))
CUresult cuMemFree(CUdeviceptr address) IN_CONTEXT(release((void*)address))
CUresult cuMemHostAlloc(void** address, size_t size, unsigned) IN_CONTEXT(pin(address, size))
CUresult cuMemFreeHost(void* address) IN_CONTEXT(unpin(address))
CUresult cuCtxSynchronize() IN_CONTEXT(wait_for_others())
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
    IN_CONTEXT(copy_within((void*)to, (void*)from, size, stream))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream)
    IN_CONTEXT(fill((void*)to, value, size, stream))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream)
    IN_CONTEXT(copy((void*)to, from, size, true, stream))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream)
    IN_CONTEXT(copy(to, (void*)from, size, false, stream))

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  for (unsigned n = 0; n < count; n++)
    if (options[n] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[n] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[n] = 0;
  IN_CONTEXT(memcmp(image, "\177ELF", 4) ? BAD_IMAGE : (*module = (CUmodule)made(new char), OK))
}
CUresult cuModuleUnload(CUmodule module) IN_CONTEXT(dropped((char*)module))
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) IN_CONTEXT(find((void**)function, name))
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function)
    IN_CONTEXT(*value = name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? ((Function*)function)->most_shared : 0, OK)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value)
    IN_CONTEXT(name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? ((Function*)function)->most_shared = value, OK : INVALID)
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) IN_CONTEXT(OK)
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned shared, CUstream stream, void**, void** extra) {
  if (!extra || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE) DO(INVALID)
  void** first = (void**)extra[1];
  std::vector<void*> pointers(first, first + *(size_t*)extra[3] / sizeof(void*));
  IN_CONTEXT(launch((Function*)function, blocks, threads, shared, stream, pointers))
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) IN_CONTEXT(begin_capture(stream))
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) IN_CONTEXT(end_capture(stream, (void**)graph))
CUresult cuGraphInstantiate(CUgraphExec* ready, CUgraph graph, unsigned long long)
    IN_CONTEXT(*ready = (CUgraphExec)made(new Work(*(Work*)graph)), OK)
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) IN_CONTEXT(replay(ready, stream))
CUresult cuGraphDestroy(CUgraph graph) IN_CONTEXT(dropped((Work*)graph))
CUresult cuGraphExecDestroy(CUgraphExec ready) IN_CONTEXT(dropped((Work*)ready))
CUresult cuEventCreate(CUevent* event, unsigned) IN_CONTEXT(*event = (CUevent)made(new Event), OK)
CUresult cuEventDestroy(CUevent event) IN_CONTEXT(dropped((Event*)event))
// In a capture, only an external record becomes a node that can be timed.
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags)
    IN_CONTEXT(!((Stream*)stream)->captured == !(flags & CU_EVENT_RECORD_EXTERNAL) ? record(event, stream) : INVALID)
CUresult cuEventElapsedTime(float* ms, CUevent first, CUevent second) IN_CONTEXT(elapsed(ms, first, second))

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  DO(*function = *function ? *function : dlsym(self, name), OK)
}
}
