/* A CANN for one rank, on which all-reduce works and other calls go wrong in different ways. */
#define aclGetRecentErrMsg unused_message
#define aclrtMemcpy unused_copy
#define aclrtMemcpyAsync unused_queued_copy
#define HcclAllReduce unused_all_reduce
#define HcclAlltoAll unused_all_to_all
#define HcclBroadcast unused_broadcast
#define HcclScatter unused_scatter
#include "../../hccl/tests/overhead/idle.c"
#undef aclGetRecentErrMsg
#undef aclrtMemcpy
#undef aclrtMemcpyAsync
#undef HcclAllReduce
#undef HcclAlltoAll
#undef HcclBroadcast
#undef HcclScatter

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t count, aclrtMemcpyKind kind)
    DONE(memcpy(to, from, count))
aclError aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) DONE(memcpy(to, from, count))
const char *aclGetRecentErrMsg(void) { return "no link to 192.0.2.7:16666"; }

/* Right for f32 only. All-gather and the rest do nothing. */
HcclResult HcclAllReduce(void *x, void *y, uint64_t count) DONE(memmove(y, x, count * sizeof(float)))
HcclResult HcclAlltoAll(void) { return HCCL_E_INTERNAL; }
HcclResult HcclBroadcast(void) {
    fprintf(stderr, "lost 192.0.2.7, with deadline %s ms, execution %s s\n",
            getenv("HCCL_RS_TIMEOUT_MS"), getenv("HCCL_EXEC_TIMEOUT") ?: "unset");
    return raise(SIGKILL);
}
HcclResult HcclScatter(void) DONE(pause())

#ifdef AS_MOCK
const char *hcclMockVersion(void) { return "0"; }
#endif
