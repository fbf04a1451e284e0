/* LCCL: liblcal.so, part of ATB. The vendor installs no header for it. */
#ifndef HCCL_RS_CANN_LCAL_H
#define HCCL_RS_CANN_LCAL_H

#include <stdbool.h>
#include "acl_types.h"
#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LCAL_SUCCESS 0
#define LCAL_ERROR_NOT_INITIALIZED (-1)
#define LCAL_ERROR_MKIRT (-2)
#define LCAL_ERROR_PARA_CHECK_FAIL (-3)
#define LCAL_ERROR_INTERNAL (-4)
#define LCAL_ERROR_TIMEOUT (-5)
#define LCAL_ERROR_OUT_OF_MEMORY (-6) /* from ATB 9.0 on */
#define LCAL_ERROR_NOT_FOUND (-7)

typedef void *LcalCommPtr;

typedef struct LcalUniqueId {
    char internal[128];
} LcalUniqueId;

typedef enum {
    LCAL_TYPE_ALL_REDUCE = 1,
    LCAL_TYPE_REDUCE_SCATTER = 2,
    LCAL_TYPE_ALL_GATHER = 3,
    LCAL_TYPE_BROADCAST = 4,
    LCAL_TYPE_ALL2ALL = 5,
    LCAL_TYPE_LOCAL_REDUCE = 8,
    LCAL_TYPE_SEND = 9,
    LCAL_TYPE_RECV = 10,
    LCAL_TYPE_ALL2ALL_V_C = 11,
    LCAL_TYPE_GATHER = 12,
    LCAL_TYPE_BANDWIDTH = 201,
} LcalType;

int LcalCommInitRankLocal(int rankSize, int rank, LcalCommPtr *comms);
int LcalCommInitRankWithDomain(int commDomain, int rankSize, int rank, LcalCommPtr *comm);
int LcalCommInitRankWithCustDomainSize(int commDomain, int bufferSize, int rankSize, int rank,
                                       LcalCommPtr *comm, bool isEnableAutoMagicNum);
int LcalCommInitThread(int rank, int rankSize, const char *uid, LcalCommPtr *comms);
int LcalCommInitAll(uint32_t ndev, int32_t *devices, LcalCommPtr *comms);
int LcalGetCommArgsHost(LcalCommPtr comm, void **commArgs);
int LcalGetCommArgsDev(LcalCommPtr comm, void **commArgs);
void LcalPrintDFX2Log(LcalCommPtr comm);
int LcclCommDestroy(LcalCommPtr comm);

/* Do not call these three on real LCCL: the first never initialises its result, the second
 * overwrites its own stack, and the third fails on every rank but 0. */
int LcalCommInit(int rank, int rankSize, LcalCommPtr *comms);
int LcalGetUniqueId(LcalUniqueId *uniqueId, int commDomain);
int LcalCommInitRank(LcalUniqueId commId, int rankSize, int rank, LcalCommPtr *comm);

int LcclAllReduce(void *sendBuf, void *recvBuf, int64_t count, HcclDataType dataType,
                  HcclReduceOp op, LcalCommPtr comm, aclrtStream stream);
int LcclReduceScatter(void *sendBuf, void *recvBuf, int64_t recvCount, HcclDataType dataType,
                      HcclReduceOp op, LcalCommPtr comm, aclrtStream stream);
int LcclAllGather(void *sendBuf, void *recvBuf, int64_t sendCount, HcclDataType dataType,
                  LcalCommPtr comm, aclrtStream stream);
int LcclBroadcast(void *buf, int64_t count, HcclDataType dataType, int root, LcalCommPtr comm,
                  aclrtStream stream);

/* Methods of the C++ class Lcal::Lccl under names of our own. `lccl` is `this`: 16 bytes, aligned
 * to 8. The symbols are the same in both C++ ABIs. */
void LcclConstruct(void *lccl, LcalCommPtr comm) __asm__("_ZN4Lcal4LcclC1EPNS_8LcalCommE");
void LcclDestruct(void *lccl) __asm__("_ZN4Lcal4LcclD1Ev");
int LcclAllReduceQuant(const void *lccl, void *sendBuf, void *recvBuf, int64_t count,
                       HcclDataType dataType, HcclReduceOp op, aclrtStream stream,
                       HcclDataType outputDataType, const void *scale, int64_t scaleCount,
                       const void *offset)
    __asm__("_ZNK4Lcal4Lccl9AllReduceEPvS1_l12HcclDataType12HcclReduceOpS1_S2_PKvlS5_");
int LcclAll2All(const void *lccl, void *sendBuf, void *recvBuf, int64_t count,
                HcclDataType dataType, aclrtStream stream)
    __asm__("_ZNK4Lcal4Lccl7All2AllEPvS1_l12HcclDataTypeS1_");
int LcclAll2AllStrided(const void *lccl, void *sendBuf, void *recvBuf, int64_t count, int burstLen,
                       int stride, HcclDataType dataType, aclrtStream stream)
    __asm__("_ZNK4Lcal4Lccl7All2AllEPvS1_lii12HcclDataTypeS1_");
uint32_t LcclGetBlockNum(const void *lccl, LcalType cclType, uint32_t rankSize, int64_t dataSize,
                         int localRankSize, uint32_t extraFlag)
    __asm__("_ZNK4Lcal4Lccl11GetBlockNumENS_8LcalTypeEjlij");

#ifdef __cplusplus
}
#endif

#endif
