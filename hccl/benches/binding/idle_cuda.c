/* A CUDA driver and an NCCL whose calls succeed and do nothing, and are counted. */
#include <stdint.h>

/* It is not static, so that the two libraries made from this file share it. */
uint64_t idle_cuda_count;
uint64_t idle_cuda_calls(void) { return idle_cuda_count; }
#define DONE(effect) { idle_cuda_count++; effect; return 0; }

static _Thread_local void *context;
static char object;

int cuInit() DONE()
int cuDeviceGet(int *device) DONE(*device = 0)
int cuDeviceGetAttribute(int *value) DONE(*value = 1)
int cuDevicePrimaryCtxRetain(void **made) DONE(*made = &object)
int cuDevicePrimaryCtxRelease_v2() DONE()
int cuCtxGetCurrent(void **current) DONE(*current = context)
int cuCtxSetCurrent(void *current) DONE(context = current)
int cuCtxSynchronize() DONE()

int cuMemAllocAsync(void **address) DONE(*address = &object)
int cuMemFreeAsync() DONE()

int cuStreamCreate(void **stream) DONE(*stream = &object)
int cuStreamDestroy_v2() DONE()
int cuStreamSynchronize() DONE()
int cuStreamWaitEvent() DONE()
int cuEventCreate(void **event) DONE(*event = &object)
int cuEventDestroy_v2() DONE()
int cuEventRecord() DONE()

int cuModuleLoadData(void **module) DONE(*module = &object)
int cuModuleUnload() DONE()
int cuModuleGetFunction(void **function) DONE(*function = &object)
int cuLaunchKernel() DONE()

int ncclCommInitRank(void **comm) DONE(*comm = &object)
int ncclCommAbort() DONE()
int ncclAllReduce() DONE()
