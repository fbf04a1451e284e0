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

/* host[i] is the CPU address of accesses[i]. A result other than 0 fails the task. */
typedef int32_t (*hcclMockKernel)(void *user, void *const *host);

/* Runs `kernel` in stream order. release(user) is called exactly once, also on failure. */
aclError hcclMockLaunchKernel(aclrtStream stream, const char *name, const hcclMockAccess *accesses,
                              uint32_t count, hcclMockKernel kernel, aclrtCallback release,
                              void *user);

/* Injects faults, in HCCL_MOCK_FAULT's syntax, for the calling thread only. NULL clears them. */
aclError hcclMockSetFaults(const char *spec);

/* Declare to the trace a synchronisation that the mock cannot see, such as a socket's. */
void hcclMockTraceSignal(const char *token);
void hcclMockTraceAwait(const char *token);

#ifdef __cplusplus
}
#endif

#endif
