/* A CANN whose calls succeed and do nothing, so that only the binding's own cost is left.
 * It counts them: with -DPER_THREAD, which is slower, for each thread. */
#include <stdlib.h>
#include "cann.h"

#ifdef PER_THREAD
_Thread_local
#endif
static uint64_t calls;
uint64_t idle_calls(void) { return calls; }
#define DONE(effect) { calls++; effect; return 0; }

static _Thread_local aclrtContext context;
static void *handle(void) { return malloc(1); }

aclError aclInit(const char *config) DONE()
const char *aclGetRecentErrMsg(void) DONE()
const char *aclrtGetSocName(void) { return "Ascend910_9391"; }
aclError aclrtGetDeviceCount(uint32_t *count) DONE(*count = 32)
aclError aclrtSetDevice(int32_t device) DONE(context = (aclrtContext)(intptr_t)(device + 1))
aclError aclrtGetCurrentContext(aclrtContext *current) DONE(*current = context)
aclError aclrtSetCurrentContext(aclrtContext current) DONE(context = current)
aclError aclrtCreateContext(aclrtContext *made, int32_t device) DONE(*made = context = handle())
aclError aclrtDestroyContext(aclrtContext made) DONE(free(made))

aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy) DONE(*address = malloc(size))
aclError aclrtFree(void *address) DONE(free(address))
aclError aclrtMallocHost(void **address, size_t size) DONE(*address = malloc(size))
aclError aclrtFreeHost(void *address) DONE(free(address))
aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t count, aclrtMemcpyKind kind) DONE()
aclError aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t count, aclrtMemcpyKind kind,
                          aclrtStream stream) DONE()

aclError aclrtCreateStream(aclrtStream *stream) DONE(*stream = handle())
aclError aclrtDestroyStream(aclrtStream stream) DONE(free(stream))
aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) DONE()
aclError aclrtValueWait(void *word, uint64_t value, uint32_t flag, aclrtStream stream) DONE()
aclError aclrtValueWrite(void *word, uint64_t value, uint32_t flag, aclrtStream stream) DONE()
aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus *status) DONE(*status = ACL_STREAM_STATUS_COMPLETE)
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) DONE()
aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus *status, aclmdlRI *model)
    DONE(*status = ACL_MODEL_RI_CAPTURE_STATUS_NONE)

aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flag) DONE(*event = handle())
aclError aclrtDestroyEvent(aclrtEvent event) DONE(free(event))
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) DONE()
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) DONE()
aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout) DONE()
aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus *status)
    DONE(*status = ACL_EVENT_RECORDED_STATUS_COMPLETE)

aclTensor *aclCreateTensor(const int64_t *shape, uint64_t axes, aclDataType type, const int64_t *strides,
                           int64_t offset, aclFormat format, const int64_t *storage, uint64_t storage_axes, void *data) {
    calls++;
    return data;
}
aclnnStatus aclDestroyTensor(const aclTensor *tensor) DONE()
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor *executor) DONE()
/* The last argument chooses the workspace's size, so that it can stand for several operators. */
aclnnStatus aclnnMatmulGetWorkspaceSize(const aclTensor *a, const aclTensor *b, aclTensor *out, int8_t math,
                                        uint64_t *bytes, aclOpExecutor **executor)
    DONE((*bytes = 4096 << 4 * math, *executor = (aclOpExecutor *)out))
aclnnStatus aclnnMatmul(void *workspace, uint64_t bytes, aclOpExecutor *executor, aclrtStream stream) DONE()

struct place {
    uint32_t rank, size;
};

static HcclComm place(uint32_t rank, uint32_t size) {
    struct place *place = malloc(sizeof *place);
    *place = (struct place){rank, size};
    return place;
}

uint32_t HcclGetCommConfigCapability(void) { return 12; }
HcclResult HcclGetRootInfo(HcclRootInfo *root) DONE(memset(root, 1, sizeof *root))
HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo *root, uint32_t rank, HcclComm *comm)
    DONE(*comm = place(rank, size))
HcclResult HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo *root, uint32_t rank,
                                      const HcclCommConfig *config, HcclComm *comm) DONE(*comm = place(rank, size))
HcclResult HcclCommDestroy(HcclComm comm) DONE(free(comm))
HcclResult HcclGetRankId(HcclComm comm, uint32_t *rank) DONE(*rank = ((struct place *)comm)->rank)
HcclResult HcclGetRankSize(HcclComm comm, uint32_t *size) DONE(*size = ((struct place *)comm)->size)
HcclResult HcclGetCommName(HcclComm comm, char *name) DONE(strcpy(name, "idle"))
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *error) DONE(*error = HCCL_SUCCESS)

aclError aclrtGetPhyDevIdByLogicDevId(int32_t device, int32_t *card) DONE(*card = device)
aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t *value)
    DONE(*value = attribute == ACL_DEV_ATTR_SUPER_POD_DEVICE_ID ? device : 0)
HcclResult HcclCommInitClusterInfoMemConfig(const char *table, uint32_t rank, HcclCommConfig *config, HcclComm *comm)
    DONE(*comm = place(rank, 2))
HcclResult HcclRegisterGlobalMem(const HcclMem *memory, void **registration) DONE(*registration = handle())
HcclResult HcclDeregisterGlobalMem(void *registration) DONE(free(registration))
HcclResult HcclCommBindMem(HcclComm comm, void *registration) DONE()
HcclResult HcclCommUnbindMem(HcclComm comm, void *registration) DONE()
HcclResult HcclCommPrepare(HcclComm comm, const HcclPrepareConfig *config, int seconds) DONE()
HcclResult HcclBatchPut(HcclComm comm, uint32_t peer, HcclOneSideOpDesc *batch, uint32_t count, rtStream_t stream) DONE()
HcclResult HcclBatchGet(HcclComm comm, uint32_t peer, HcclOneSideOpDesc *batch, uint32_t count, rtStream_t stream) DONE()

#define ON HcclComm comm, aclrtStream stream
HcclResult HcclBarrier(ON) DONE()
HcclResult HcclBatchSendRecv(HcclSendRecvItem *items, uint32_t count, ON) DONE()
HcclResult HcclSend(void *x, uint64_t count, HcclDataType type, uint32_t peer, ON) DONE()
HcclResult HcclRecv(void *y, uint64_t count, HcclDataType type, uint32_t peer, ON) DONE()
HcclResult HcclBroadcast(void *x, uint64_t count, HcclDataType type, uint32_t root, ON) DONE()
HcclResult HcclScatter(void *x, void *y, uint64_t count, HcclDataType type, uint32_t root, ON) DONE()
HcclResult HcclAllGather(void *x, void *y, uint64_t count, HcclDataType type, ON) DONE()
HcclResult HcclAllGatherV(void *x, uint64_t count, void *y, const void *counts, const void *starts,
                          HcclDataType type, ON) DONE()
HcclResult HcclAllReduce(void *x, void *y, uint64_t count, HcclDataType type, HcclReduceOp op, ON) DONE()
HcclResult HcclReduce(void *x, void *y, uint64_t count, HcclDataType type, HcclReduceOp op, uint32_t root, ON) DONE()
HcclResult HcclReduceScatter(void *x, void *y, uint64_t count, HcclDataType type, HcclReduceOp op, ON) DONE()
HcclResult HcclReduceScatterV(void *x, const void *counts, const void *starts, void *y, uint64_t count,
                              HcclDataType type, HcclReduceOp op, ON) DONE()
HcclResult HcclAlltoAll(const void *x, uint64_t x_count, HcclDataType x_type, const void *y, uint64_t y_count,
                        HcclDataType y_type, ON) DONE()
HcclResult HcclAlltoAllV(const void *x, const void *x_counts, const void *x_starts, HcclDataType x_type,
                         const void *y, const void *y_counts, const void *y_starts, HcclDataType y_type, ON) DONE()
HcclResult HcclAlltoAllVC(const void *x, const void *matrix, HcclDataType x_type, const void *y,
                          HcclDataType y_type, ON) DONE()
