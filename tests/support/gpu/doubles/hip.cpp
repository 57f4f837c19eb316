// libamdhip64.so and libhiprtc.so in one. Its compiler only checks that it was given the device's architecture.
#include "device.h"

static thread_local int current;
static const char* const ARCHS[] = {"gfx1100", "gfx90a"};
#define DO(...) { return (__VA_ARGS__); }

extern "C" {
const char* hipGetErrorString(int status) DO(describe(status))
int hipGetDeviceCount(int* count) DO((*count = device_count()) ? OK : NO_DEVICE)
int hipGetDevice(int* device) DO(*device = current, OK)
int hipSetDevice(int device) DO(current = device, device < device_count() ? OK : INVALID)
int hipRuntimeGetVersion(int* version) DO(*version = 60443482, OK)
int hipDeviceGetName(char* name, int size, int device) DO(snprintf(name, size, "Double %c", 'X' + device), OK)
int hipDeviceTotalMem(size_t* size, int) DO(*size = total_bytes(), OK)
int hipGetDeviceProperties(char* fields, int device) DO(sprintf(fields + 396, "%s:xnack-", ARCHS[device]), OK)
int hipDeviceGetAttribute(int* value, int name, int device) {
  std::map<int, long> known = {{5, 1000000}, {56, setting("DOUBLE_THREADS", 1024)}, {63, 4}, {74, 65536}, {87, 32 << device}};
  return known.count(name) ? *value = known[name], OK : INVALID;
}

int hipStreamCreateWithFlags(Stream** stream, unsigned) DO(*stream = made(new Stream{}), OK)
int hipStreamDestroy(Stream* stream) DO(dropped(stream))
int hipStreamSynchronize(void* stream) DO(wait(stream))
int hipMalloc(void** address, size_t size) DO(allocate(address, size))
int hipFree(void* address) DO(release(address))
int hipHostMalloc(void** address, size_t size, unsigned) DO(pin(address, size))
int hipHostFree(void* address) DO(unpin(address))
int hipDeviceSynchronize() DO(wait_for_others())
int hipMemcpyDtoDAsync(void* to, void* from, size_t size, void* stream) DO(copy_within(to, from, size, stream))
int hipMemsetAsync(void* to, int value, size_t size, void* stream) DO(fill(to, value, size, stream))
int hipMemcpyHtoDAsync(void* to, void* from, size_t size, void* stream) DO(copy(to, from, size, true, stream))
int hipMemcpyDtoHAsync(void* to, void* from, size_t size, void* stream) DO(copy(to, from, size, false, stream))

int hipModuleLoadData(char** module, const char* image) DO(strcmp(image, ARCHS[current]) ? BAD_IMAGE : (*module = made(new char), OK))
int hipModuleUnload(char* module) DO(dropped(module))
int hipModuleGetFunction(void** function, void*, const char* name) DO(find(function, name))
int hipFuncGetAttribute(int* value, int, void*) DO(*value = 0, OK)
int hipModuleLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                          unsigned shared, void* stream, void*** parameters, void**) {
  std::vector<void*> pointers;
  for (unsigned n = 0; n < function->parameters; n++) pointers.push_back(*parameters[n]);
  return launch(function, blocks, threads, shared, stream, pointers);
}

int hipStreamBeginCapture(void* stream, int) DO(begin_capture(stream))
int hipStreamEndCapture(void* stream, void** graph) DO(end_capture(stream, graph))
int hipGraphInstantiateWithFlags(Work** ready, Work* graph, unsigned long long) DO(*ready = made(new Work(*graph)), OK)
int hipGraphLaunch(void* ready, void* stream) DO(replay(ready, stream))
int hipGraphDestroy(Work* graph) DO(dropped(graph))
int hipGraphExecDestroy(Work* ready) DO(dropped(ready))
int hipEventCreate(Event** event) DO(*event = made(new Event), OK)
int hipEventDestroy(Event* event) DO(dropped(event))
int hipEventRecord(void* event, void* stream) DO(record(event, stream))
int hipEventElapsedTime(float* ms, void* first, void* second) DO(elapsed(ms, first, second))

const char* hiprtcGetErrorString(int status) DO(describe(status))
int hiprtcCreateProgram(std::string** code, const char*, const char*, int, void*, void*) DO(*code = made(new std::string), OK)
int hiprtcDestroyProgram(std::string** code) DO(dropped(*code))
int hiprtcCompileProgram(std::string* code, int count, const char** options) {
  for (int n = 0; n < count; n++)
    if (!strncmp(options[n], "--offload-arch=", 15)) *code = options[n] + 15;
  return counts["compilations"]++, code->empty() ? INVALID : OK;
}
int hiprtcGetCodeSize(std::string* code, size_t* size) DO(*size = code->size() + 1, OK)
int hiprtcGetCode(std::string* code, char* into) DO(strcpy(into, code->c_str()), OK)
int hiprtcGetProgramLogSize(void*, size_t* size) DO(*size = 1, OK)
int hiprtcGetProgramLog(void*, char* into) DO(*into = 0, OK)
}
