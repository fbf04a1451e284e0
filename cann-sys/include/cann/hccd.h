/* Tagged messaging: libhccd.so. Its HcclComm must never reach a call of another library. */
#ifndef HCCL_RS_CANN_HCCD_H
#define HCCL_RS_CANN_HCCD_H

#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef void *HcclMessage;
typedef void *HcclRequest;

typedef enum {
    HCCL_MODE_NORMAL = 0,
    HCCL_MODE_ANY = 1,
    HCCL_MODE_PS = 2,
    HCCL_MODE_AI_CPU = 3,
    HCCL_MODE_SCHED_OS = 4,
} WorkMode;

typedef struct CommAttr {
    WorkMode mode;
    uint32_t deviceId; /* physical */
} CommAttr;

typedef struct HcclStatus {
    int srcRank;
    int tag;
    int error;
    int cancelled;
    int count;
} HcclStatus;

HcclResult HcclInitComm(const char *rankTable, uint32_t rank, const CommAttr *attr, HcclComm *comm);
HcclResult HcclFinalizeComm(HcclComm comm);
HcclResult HcclRegisterMemory(HcclComm comm, void *buffer, uint64_t size);
HcclResult HcclUnregisterMemory(HcclComm comm, void *buffer);

/* These return the value of an HcclResult. */
int HcclIsend(void *buffer, int count, HcclDataType dataType, int dstRank, int tag, HcclComm comm,
              HcclRequest *request);
int HcclImprobe(int srcRank, int tag, HcclComm comm, int *flag, HcclMessage *msg,
                HcclStatus *status);
int HcclGetCount(const HcclStatus *status, HcclDataType dataType, int *count);
int HcclImrecv(void *buffer, int count, HcclDataType dataType, HcclMessage *msg,
               HcclRequest *request);
int HcclTestSome(int count, HcclRequest *requestArray, int *compCount, int *compIndices,
                 HcclStatus *compStatus);

#ifdef __cplusplus
}
#endif

#endif
