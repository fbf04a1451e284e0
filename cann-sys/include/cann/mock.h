/* Calls that only hccl-rs's mock has. Real CANN lacks them. */
#ifndef HCCL_RS_CANN_MOCK_H
#define HCCL_RS_CANN_MOCK_H

#include "acl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The mock's version. That this symbol exists is how to tell the mock from CANN. */
const char *hcclMockVersion(void);

/* A range of device memory that a kernel reads, writes, or both. */
typedef struct hcclMockAccess {
    void *addr;
    uint64_t size;
    uint32_t reads;
    uint32_t writes;
} hcclMockAccess;

/* host[i] is the CPU address of accesses[i]. A result other than 0 fails the task: with that
 * code if it is one of the runtime's, and else with 507015. */
typedef int32_t (*hcclMockKernel)(void *user, void *const *host);

/* Runs `kernel` in stream order. release(user) is called exactly once, also on failure. */
aclError hcclMockLaunchKernel(aclrtStream stream, const char *name, const hcclMockAccess *accesses,
                              uint32_t count, hcclMockKernel kernel, aclrtCallback release,
                              void *user);

/* For a caller that does a kernel's work on its own thread. It queues a kernel that does nothing,
 * so that a trace shows the accesses, and sets host[i] to the CPU address of accesses[i]. Wait for
 * the stream before you use those. A stream that is being captured is refused. */
aclError hcclMockDeclareKernel(aclrtStream stream, const char *name, const hcclMockAccess *accesses,
                               uint32_t count, void **host);

/* Within a kernel: says that it has used `range`, which lies in accesses[index]. A trace then shows
 * those ranges in place of the whole access. */
aclError hcclMockNoteAccess(uint32_t index, const hcclMockAccess *range);

/* How many descriptors and executors of operators exist in the process. */
aclError hcclMockCountDescriptors(uint64_t *count);

/* Within a kernel that is about to fail: says why, for aclGetRecentErrMsg. */
aclError hcclMockDescribeFailure(const char *text);

/* Injects faults, in HCCL_MOCK_FAULT's syntax, for the calling thread only. NULL clears them. */
aclError hcclMockSetFaults(const char *spec);

/* Injects faults in the whole process, also into the streams and communicators that exist. They
 * replace all other faults until NULL clears them. */
aclError hcclMockSetProcessFaults(const char *spec);

/* For a library that makes a call on another thread than its user's. The user's thread gets its
 * number, and the other thread passes that to hcclMockActFor, and 0 when it is done. Meanwhile its
 * calls count as the user's thread's: in traces, for injected faults, and in the order of first
 * calls. */
aclError hcclMockGetCaller(uint64_t *caller);
aclError hcclMockActFor(uint64_t caller);

/* Declare to the trace a synchronisation that the mock cannot see, such as a socket's. */
void hcclMockTraceSignal(const char *token);
void hcclMockTraceAwait(const char *token);

/* Says whose the calling thread's waits and queries are. 0: the program's. 1: a library's, which only
 * looks for failures, so the trace leaves them out, and those that it queues on streams too.
 * 2: a library's, so they order only frees. */
void hcclMockTraceMute(uint32_t mode);

/* Records a wait for `event`, or a query if `isQuery` is not 0, that a library has answered with
 * success from what it knew already. */
void hcclMockTraceWaited(aclrtEvent event, uint32_t isQuery);

/* Records that an allocator has cut a new buffer of `size` bytes from device memory that it holds. */
void hcclMockTraceAlloc(int32_t deviceId, const void *devPtr, size_t size);

#ifdef __cplusplus
}
#endif

#endif
