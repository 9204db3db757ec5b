// A test double for libcuda.so.1. cuda-python loads it in place of NVIDIA's driver, and it runs the CPU build of our
// kernels. It enforces these rules of the driver API:
//
// - Stream work is deferred until a synchronization, and kernel parameters are copied at launch.
// - A context must be current, and a stream takes work only from its own context.
// - During a capture, the capturing thread may not allocate, free or load, and the stream may not be synchronized.
//   A violation invalidates the capture. A graph replays the pointers and sizes that it captured.
// - A copy must lie inside one allocation, both when it is enqueued and when it runs.
// - New memory holds 0xFF bytes, and lies between guard pages, so a kernel that overruns it crashes.
//
// It does not model a GPU's memory ordering or speed. With TRTSHIP_DISCARD_GPU_WORK set, it drops all stream work.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel_table.h"

enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURED_EVENT = 907,
  CAPTURE_WRONG_THREAD = 908,
};
enum { DEVICE_COUNT = 2, MAX_CONTEXT_DEPTH = 16, MAX_PARAMETER_BYTES = 256, LEGACY_STREAM = 1 };
static const size_t DEVICE_MEMORY = 11ull << 30;

typedef struct Allocation {
  char *start, *mapping;
  size_t size, mapping_size;
  int device;  // -1 for pinned host memory
  struct Allocation* next;
} Allocation;

typedef struct {
  enum { COPY, STAGED_COPY, FILL, KERNEL, HOST_FUNCTION } kind;
  char *target, *source;
  size_t size;
  int value;
  const KernelEntry* kernel;
  unsigned grid[2], threads;
  _Alignas(16) char parameters[MAX_PARAMETER_BYTES];
  void (*function)(void*);
} Operation;

typedef struct {
  Operation* items;
  size_t count;
} Graph;

typedef struct Stream {
  int device;
  Graph pending, *capture;
  bool capture_invalidated, draining;
  struct Stream* next;
} Stream;

typedef struct {
  Stream* stream;
  bool captured;
} Event;

// The tests read these through ctypes.
struct {
  long allocations, streams, graphs, graphs_instantiated, uploads, uploaded_bytes, legacy_synchronizations;
} test_counters;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER, kernel_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t drained = PTHREAD_COND_INITIALIZER;
static bool initialized, discard_work;
static int sticky_error, contexts[DEVICE_COUNT] = {0, 1};  // a context handle points at its device's index
static size_t used_memory[DEVICE_COUNT];
static Allocation* allocations;
static Stream* streams;
static __thread int *context_stack[MAX_CONTEXT_DEPTH], context_depth;
static __thread Stream* capturing_stream;

static void unlock_mutex(int* unused) { pthread_mutex_unlock(&mutex); }
#define LOCK __attribute__((cleanup(unlock_mutex))) int locked = pthread_mutex_lock(&mutex)
#define REQUIRE(condition, error) \
  if (!(condition)) return error
#define ENTER                              \
  LOCK;                                    \
  REQUIRE(initialized, NOT_INITIALIZED);   \
  REQUIRE(context_depth, INVALID_CONTEXT); \
  REQUIRE(!sticky_error, sticky_error)
#define FORBID_DURING_CAPTURE(stream) \
  if (stream) return (stream)->capture_invalidated = true, CAPTURE_UNSUPPORTED

static int get_current_device(void) { return *context_stack[context_depth - 1]; }

static Allocation* find_allocation(const char* start, size_t size) {
  for (Allocation* node = allocations; node; node = node->next)
    if (start >= node->start && start < node->start + node->size)
      return start + size <= node->start + node->size ? node : NULL;
  return NULL;
}

static bool is_device_range(const char* start, size_t size) {
  Allocation* allocation = find_allocation(start, size);
  return allocation && allocation->device >= 0;
}

static bool is_stream(const Stream* stream) {
  for (Stream* node = streams; node; node = node->next)
    if (node == stream) return true;
  return false;
}

static void append_operations(Graph* graph, const Operation* items, size_t count) {
  graph->items = realloc(graph->items, (graph->count + count + 1) * sizeof(Operation));
  memcpy(graph->items + graph->count, items, count * sizeof(Operation));
  graph->count += count;
}

static int enqueue_operations(Stream* stream, const Operation* items, size_t count) {
  REQUIRE(is_stream(stream) && stream->device == get_current_device(), INVALID_HANDLE);
  REQUIRE(!(stream->capture && stream->capture_invalidated), CAPTURE_INVALIDATED);
  if (!discard_work) append_operations(stream->capture ? stream->capture : &stream->pending, items, count);
  return SUCCESS;
}

// Called with `mutex` held. Kernels and host functions run without it, since a host function takes Python's GIL.
static int run_operation(Operation* operation) {
  if (operation->kind == KERNEL || operation->kind == HOST_FUNCTION) {
    bool completed = true;
    pthread_mutex_unlock(&mutex);
    if (operation->kind == KERNEL) {
      pthread_mutex_lock(&kernel_mutex);  // the fibers and the shared memory are static
      completed = operation->kernel->run(operation->grid, operation->threads, operation->parameters);
      pthread_mutex_unlock(&kernel_mutex);
    } else {
      operation->function(operation->source);
    }
    pthread_mutex_lock(&mutex);
    return completed ? SUCCESS : LAUNCH_FAILED;
  }
  REQUIRE(find_allocation(operation->target, operation->size), ILLEGAL_ADDRESS);
  if (operation->kind == FILL) return memset(operation->target, operation->value, operation->size), SUCCESS;
  REQUIRE(operation->kind == STAGED_COPY || find_allocation(operation->source, operation->size), ILLEGAL_ADDRESS);
  memcpy(operation->target, operation->source, operation->size);
  if (operation->kind == STAGED_COPY) free(operation->source);
  return SUCCESS;
}

static int drain_stream(Stream* stream) {
  while (is_stream(stream) && stream->draining) pthread_cond_wait(&drained, &mutex);
  if (!is_stream(stream)) return sticky_error;
  Graph work = stream->pending;
  stream->pending = (Graph){0}, stream->draining = true;
  for (size_t index = 0; index < work.count && !sticky_error; ++index) {
    int error = run_operation(work.items + index);
    if (error) sticky_error = error;
  }
  free(work.items);
  stream->draining = false;
  pthread_cond_broadcast(&drained);
  return sticky_error;
}

static int allocate_memory(char** pointer, size_t size, int device) {
  FORBID_DURING_CAPTURE(capturing_stream);
  REQUIRE(size, INVALID_VALUE);
  REQUIRE(device < 0 || used_memory[device] + size <= DEVICE_MEMORY, OUT_OF_MEMORY);
  size_t page = getpagesize(), aligned = (size + 15) / 16 * 16, usable = (size + page - 1) / page * page;
  char* mapping = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(mapping != MAP_FAILED && !mprotect(mapping + page, usable, PROT_READ | PROT_WRITE), OUT_OF_MEMORY);
  *pointer = mapping + page + usable - aligned;
  if (device < 0 || !discard_work) memset(*pointer, discard_work ? 0 : 0xFF, size);
  if (device >= 0) used_memory[device] += size;
  Allocation* allocation = malloc(sizeof(Allocation));
  *allocation = (Allocation){*pointer, mapping, size, usable + 2 * page, device, allocations};
  allocations = allocation, ++test_counters.allocations;
  return SUCCESS;
}

// The driver does not guarantee a synchronization here, so pending work on freed memory fails when it runs.
static int free_memory(char* pointer, bool on_device) {
  FORBID_DURING_CAPTURE(capturing_stream);
  for (Allocation** link = &allocations; *link; link = &(*link)->next) {
    Allocation* allocation = *link;
    if (allocation->start != pointer || (allocation->device >= 0) != on_device) continue;
    // The address range stays reserved, so that a use after free always faults.
    mmap(allocation->mapping, allocation->mapping_size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (on_device) used_memory[allocation->device] -= allocation->size;
    *link = allocation->next, --test_counters.allocations;
    return free(allocation), SUCCESS;
  }
  return INVALID_VALUE;
}

int cuInit(unsigned flags) {
  initialized = true, discard_work = getenv("TRTSHIP_DISCARD_GPU_WORK");
  return flags ? INVALID_VALUE : SUCCESS;
}
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuGetExportTable(const void** table, const void* identifier) { return NOT_SUPPORTED; }  // NVRTC probes this

#define REQUIRE_DEVICE(device)           \
  REQUIRE(initialized, NOT_INITIALIZED); \
  REQUIRE(device >= 0 && device < DEVICE_COUNT, INVALID_DEVICE)

int cuDeviceGetCount(int* count) { return *count = DEVICE_COUNT, initialized ? SUCCESS : NOT_INITIALIZED; }
int cuDeviceGet(int* device, int index) {
  REQUIRE_DEVICE(index);
  return *device = index, SUCCESS;
}
int cuDeviceGetName(char* name, int length, int device) {
  REQUIRE_DEVICE(device);
  return strncpy(name, "test driver", length), SUCCESS;
}
int cuDeviceTotalMem(size_t* size, int device) {
  REQUIRE_DEVICE(device);
  return *size = DEVICE_MEMORY, SUCCESS;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };
  REQUIRE_DEVICE(device);
  REQUIRE(attribute == COMPUTE_CAPABILITY_MAJOR || attribute == COMPUTE_CAPABILITY_MINOR, NOT_SUPPORTED);
  return *value = attribute == COMPUTE_CAPABILITY_MAJOR ? 7 : 5, SUCCESS;
}
int cuDevicePrimaryCtxRetain(int** context, int device) {
  REQUIRE_DEVICE(device);
  return *context = contexts + device, SUCCESS;
}

int cuCtxPushCurrent(int* context) {
  REQUIRE(context >= contexts && context < contexts + DEVICE_COUNT, INVALID_CONTEXT);
  REQUIRE(context_depth < MAX_CONTEXT_DEPTH, INVALID_VALUE);
  return context_stack[context_depth++] = context, SUCCESS;
}
int cuCtxPopCurrent(int** context) {
  REQUIRE(context_depth, INVALID_CONTEXT);
  return *context = context_stack[--context_depth], SUCCESS;
}

int cuMemAlloc(char** pointer, size_t size) {
  ENTER;
  return allocate_memory(pointer, size, get_current_device());
}
int cuMemHostAlloc(char** pointer, size_t size, unsigned flags) {
  ENTER;
  return allocate_memory(pointer, size, -1);
}
int cuMemFree(char* pointer) {
  ENTER;
  return free_memory(pointer, true);
}
int cuMemFreeHost(char* pointer) {
  ENTER;
  return free_memory(pointer, false);
}
int cuMemGetInfo(size_t* available, size_t* total) {
  ENTER;
  return *available = DEVICE_MEMORY - used_memory[get_current_device()], *total = DEVICE_MEMORY, SUCCESS;
}
int cuMemGetAddressRange(char** start, size_t* size, char* pointer) {
  ENTER;
  Allocation* allocation = find_allocation(pointer, 1);
  REQUIRE(allocation, NOT_FOUND);
  return *start = allocation->start, *size = allocation->size, SUCCESS;
}
int cuPointerGetAttribute(void* value, int attribute, char* pointer) {
  enum { CONTEXT = 1, DEVICE_ORDINAL = 9 };
  LOCK;
  REQUIRE(is_device_range(pointer, 1) && (attribute == CONTEXT || attribute == DEVICE_ORDINAL), INVALID_VALUE);
  int device = find_allocation(pointer, 1)->device;
  if (attribute == CONTEXT) return *(int**)value = contexts + device, SUCCESS;
  return *(int*)value = device, SUCCESS;
}

int cuMemcpyHtoDAsync(char* target, char* source, size_t size, Stream* stream) {
  ENTER;
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  REQUIRE(is_device_range(target, size), INVALID_VALUE);
  Operation copy = {.kind = COPY, .target = target, .source = source, .size = size};
  if (find_allocation(source, 1)) {
    REQUIRE(find_allocation(source, size), INVALID_VALUE);
  } else if (!discard_work) {  // pageable memory is staged before the call returns
    FORBID_DURING_CAPTURE(stream->capture ? stream : NULL);
    copy.kind = STAGED_COPY, copy.source = memcpy(malloc(size), source, size);
  }
  ++test_counters.uploads, test_counters.uploaded_bytes += size;
  return enqueue_operations(stream, &copy, 1);
}
// Stricter than CUDA, which also accepts a pageable target, and then blocks.
int cuMemcpyDtoHAsync(char* target, char* source, size_t size, Stream* stream) {
  ENTER;
  REQUIRE(is_device_range(source, size) && find_allocation(target, size), INVALID_VALUE);
  return enqueue_operations(stream, &(Operation){.kind = COPY, .target = target, .source = source, .size = size}, 1);
}
int cuMemsetD8Async(char* target, unsigned char value, size_t size, Stream* stream) {
  ENTER;
  REQUIRE(is_device_range(target, size), INVALID_VALUE);
  return enqueue_operations(stream, &(Operation){.kind = FILL, .target = target, .size = size, .value = value}, 1);
}

int cuModuleLoadData(void** module, const char* image) {
  ENTER;
  FORBID_DURING_CAPTURE(capturing_stream);
  REQUIRE(!memcmp(image, "\177ELF", 4), INVALID_IMAGE);
  return *module = malloc(1), SUCCESS;
}
int cuModuleUnload(void* module) {
  ENTER;
  return free(module), SUCCESS;
}
int cuModuleGetFunction(const KernelEntry** function, void* module, const char* name) {
  ENTER;
  for (*function = kernel_table; (*function)->name; ++*function)
    if (!strcmp((*function)->name, name)) return SUCCESS;
  return NOT_FOUND;
}
int cuLaunchKernel(const KernelEntry* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** parameters,
                   void** extra) {
  ENTER;
  REQUIRE(grid_x && grid_y && grid_y <= 65535 && block_x && block_x <= 1024 && parameters && !extra, INVALID_VALUE);
  REQUIRE(grid_z == 1 && block_y == 1 && block_z == 1 && !shared_bytes, NOT_SUPPORTED);
  Operation launch = {.kind = KERNEL, .kernel = kernel, .grid = {grid_x, grid_y}, .threads = block_x};
  REQUIRE(kernel->copy_parameters(parameters, launch.parameters, MAX_PARAMETER_BYTES), NOT_SUPPORTED);
  return enqueue_operations(stream, &launch, 1);
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  ENTER;
  Operation call = {.kind = HOST_FUNCTION, .function = function, .source = argument};
  return enqueue_operations(stream, &call, 1);
}

int cuStreamCreate(Stream** stream, unsigned flags) {
  ENTER;
  *stream = calloc(1, sizeof(Stream));
  (*stream)->device = get_current_device(), (*stream)->next = streams;
  streams = *stream, ++test_counters.streams;
  return SUCCESS;
}
int cuStreamSynchronize(Stream* stream) {
  ENTER;
  if ((uintptr_t)stream == LEGACY_STREAM) return ++test_counters.legacy_synchronizations, SUCCESS;
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  FORBID_DURING_CAPTURE(stream->capture ? stream : NULL);
  return drain_stream(stream);
}
int cuStreamDestroy(Stream* stream) {
  ENTER;
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  free(stream->pending.items);
  Stream** link = &streams;
  while (*link != stream) link = &(*link)->next;
  *link = stream->next, --test_counters.streams;
  return free(stream), SUCCESS;
}

int cuEventCreate(Event** event, unsigned flags) {
  ENTER;
  return *event = calloc(1, sizeof(Event)), SUCCESS;
}
int cuEventRecord(Event* event, Stream* stream) {
  ENTER;
  REQUIRE(is_stream(stream) && stream->device == get_current_device(), INVALID_HANDLE);
  return *event = (Event){stream, stream->capture}, SUCCESS;
}
int cuEventSynchronize(Event* event) {
  ENTER;
  if (event->captured) return event->stream->capture_invalidated = true, CAPTURED_EVENT;
  return drain_stream(event->stream);
}
int cuEventDestroy(Event* event) {
  ENTER;
  return free(event), SUCCESS;
}

int cuStreamBeginCapture(Stream* stream, int mode) {
  ENTER;
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  REQUIRE(!stream->capture && !capturing_stream, ILLEGAL_STATE);
  stream->capture = calloc(1, sizeof(Graph)), stream->capture_invalidated = false;
  return capturing_stream = stream, SUCCESS;
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  ENTER;
  REQUIRE(is_stream(stream) && stream->capture, ILLEGAL_STATE);
  REQUIRE(capturing_stream == stream, CAPTURE_WRONG_THREAD);
  *graph = stream->capture, stream->capture = NULL, capturing_stream = NULL;
  if (stream->capture_invalidated) return free((*graph)->items), free(*graph), *graph = NULL, CAPTURE_INVALIDATED;
  return ++test_counters.graphs, SUCCESS;
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long flags) {
  ENTER;
  append_operations(*executable = calloc(1, sizeof(Graph)), graph->items, graph->count);
  return ++test_counters.graphs, ++test_counters.graphs_instantiated, SUCCESS;
}
int cuGraphLaunch(Graph* executable, Stream* stream) {
  ENTER;
  REQUIRE(is_stream(stream), INVALID_HANDLE);
  FORBID_DURING_CAPTURE(stream->capture ? stream : NULL);
  return enqueue_operations(stream, executable->items, executable->count);
}
int cuGraphDestroy(Graph* graph) {
  ENTER;
  return free(graph->items), free(graph), --test_counters.graphs, SUCCESS;
}
int cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }

// cuda-python finds every other function through this one.
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  Dl_info self;
  dladdr((void*)cuInit, &self);
  void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, name);
  if (status) *status = !*function;
  return dlclose(library), SUCCESS;
}
