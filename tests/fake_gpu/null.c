// A CUDA that computes nothing, but counts. Any function that isn't here returns success.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "driver_types.h"
#include "cudnn_version.h"

enum { PAGE = 4096 };
enum { OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700 };  // of CUDA
enum { EXECUTION_FAILED = 5000, EXECUTION_PLAN = 5, INT64 = 3, NUMERICAL_NOTE = 23 };  // of cuDNN
_Atomic long null_plans, null_bytes, null_limit = 80L << 30, null_default_stream_launches;
static _Atomic long handles = PAGE;
static __thread int last_error;

#define CREATES(name) int name(long *handle) { *handle = handles += 64; return 0; }
CREATES(cudaStreamCreate) CREATES(cudaStreamCreateWithFlags) CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags) CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cudnnCreate)
CREATES(cudnnCreateActivationDescriptor) CREATES(cudnnCreateConvolutionDescriptor)
CREATES(cudnnCreateFilterDescriptor) CREATES(cudnnCreateLRNDescriptor) CREATES(cudnnCreatePoolingDescriptor)
CREATES(cudnnCreateReduceTensorDescriptor) CREATES(cudnnCreateTensorDescriptor)

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetLastError() { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError() { return last_error; }
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "other"; }
const char *cudaGetErrorName(int error) { return error == OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : "other"; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "null H100", .major = 9, .warpSize = 32, .maxThreadsPerBlock = 1024, .multiProcessorCount = 132,
      .maxThreadsPerMultiProcessor = 2048, .totalGlobalMem = 80L << 30, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}};
  return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9
         : attribute == cudaDevAttrComputeCapabilityMinor ? 0
         : attribute == cudaDevAttrMultiProcessorCount ? 132 : 1024;
  return 0;
}

// Device memory is address space that nothing touches, after a page that holds its size.
int cudaMemGetInfo(size_t *free, size_t *total) { *total = null_limit; *free = null_limit - null_bytes; return 0; }
int cudaMalloc(char **memory, size_t size) {
  if (null_bytes + size > null_limit) return last_error = OUT_OF_MEMORY;
  char *start = mmap(0, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return last_error = OUT_OF_MEMORY;
  *(size_t *)start = size;
  *memory = start + PAGE;
  null_bytes += size;
  return 0;
}
int cudaFree(char *memory) {
  if (!memory) return 0;
  size_t size = *(size_t *)(memory - PAGE);
  null_bytes -= size;
  return munmap(memory - PAGE, size + PAGE);
}
int cudaMallocHost(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaHostAlloc(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaFreeHost(void *memory) { free(memory); return 0; }
// Only shapes and the like need to arrive.
int cudaMemcpy(void *to, void *from, size_t size) { if (size < PAGE) memcpy(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size); }

// The next convolution after the file that FAULT names appears has a fault, which lasts as long as its process.
static _Atomic int fault;
int cudnnBackendExecute() {
  if (getenv("FAULT") && !unlink(getenv("FAULT"))) fault = ILLEGAL_ADDRESS;
  return fault ? EXECUTION_FAILED : 0;
}
int cudaStreamSynchronize() { return fault; }

int cudaStreamIsCapturing(void *stream, int *capturing) { *capturing = 0; return 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) { function(argument); return 0; }
void **__cudaRegisterFatBinary() { static void *binary; return &binary; }
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  null_default_stream_launches += !stream;
  return 0;
}

int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return 13000; }
const char *cudnnGetErrorString() { return "null"; }
void cudnnGetLastErrorString(char *message) { *message = 0; }
int cudnnGetStream(void *handle, void **stream) { *stream = 0; return 0; }
int cudnnBackendCreateDescriptor(int type, int **descriptor) { *descriptor = malloc(8); **descriptor = type; return 0; }
int cudnnBackendDestroyDescriptor(void *descriptor) { free(descriptor); return 0; }
int cudnnBackendFinalize(int *descriptor) { null_plans += *descriptor == EXECUTION_PLAN; return 0; }
// There is one engine, with no notes, no knobs and no workspace.
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
  int is_list = name == 302 || name == 1302 || name == 1303 || name == 1305;
  if (count) *count = !is_list;
  if (values && wanted && type == NUMERICAL_NOTE) *(int *)values = 0;
  if (values && wanted && type == INT64) *(int64_t *)values = name == 603;
  return 0;
}
