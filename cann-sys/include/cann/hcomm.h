/* Communicators and one-sided memory: libhcomm.so from CANN 8.5, libhccl.so before. */
#ifndef HCCL_RS_CANN_HCOMM_H
#define HCCL_RS_CANN_HCOMM_H

#include <stdbool.h>
#include <string.h>
#include "acl_types.h"
#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Creation and destruction */
HcclResult HcclCommDestroy(HcclComm comm);
HcclResult HcclCommInitAll(uint32_t ndev, int32_t *devices, HcclComm *comms);
HcclResult HcclCommInitClusterInfo(const char *clusterInfo, uint32_t rank, HcclComm *comm);
HcclResult HcclCommInitClusterInfoConfig(const char *clusterInfo, uint32_t rank,
                                         HcclCommConfig *config, HcclComm *comm);
HcclResult HcclCommInitClusterInfoMemConfig(const char *rankTableString, uint32_t rank,
                                            HcclCommConfig *config, HcclComm *comm);
HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank,
                                HcclComm *comm);
HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank,
                                      const HcclCommConfig *config, HcclComm *comm);
HcclResult HcclCreateSubCommConfig(HcclComm *comm, uint32_t rankNum, uint32_t *rankIds,
                                   uint64_t subCommId, uint32_t subCommRankId,
                                   HcclCommConfig *config, HcclComm *subComm);
HcclResult HcclGetRootInfo(HcclRootInfo *rootInfo);

/* Zero copy */
HcclResult HcclCommActivateCommMemory(HcclComm comm, void *virPtr, size_t size, size_t offset,
                                      aclrtDrvMemHandle handle, uint64_t flags);
HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void *virPtr);
HcclResult HcclCommSetMemoryRange(HcclComm comm, void *baseVirPtr, size_t size, size_t alignment,
                                  uint64_t flags);
HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void *baseVirPtr);

/* Symmetric windows */
HcclResult HcclCommSymWinDeregister(HcclCommSymWindow winHandle);
HcclResult HcclCommSymWinGet(HcclComm comm, void *ptr, size_t size, HcclCommSymWindow *winHandle,
                             size_t *offset);
HcclResult HcclCommSymWinRegister(HcclComm comm, void *addr, uint64_t size,
                                  HcclCommSymWindow *winHandle, uint32_t flag);

/* One-sided memory */
HcclResult HcclBatchGet(HcclComm comm, uint32_t remoteRank, HcclOneSideOpDesc *desc,
                        uint32_t descNum, rtStream_t stream);
HcclResult HcclBatchPut(HcclComm comm, uint32_t remoteRank, HcclOneSideOpDesc *desc,
                        uint32_t descNum, rtStream_t stream);
HcclResult HcclCommBindMem(HcclComm comm, void *memHandle);
HcclResult HcclCommPrepare(HcclComm comm, const HcclPrepareConfig *prepareConfig, int timeout);
HcclResult HcclCommUnbindMem(HcclComm comm, void *memHandle);
HcclResult HcclDeregisterGlobalMem(void *memHandle);
HcclResult HcclDeregisterMem(HcclComm comm, HcclMemDesc *desc);
HcclResult HcclDisableMemAccess(HcclComm comm, HcclMemDesc *remoteMemDesc);
HcclResult HcclEnableMemAccess(HcclComm comm, HcclMemDesc *remoteMemDesc, HcclMem *remoteMem);
HcclResult HcclExchangeMemDesc(HcclComm comm, uint32_t remoteRank, HcclMemDescs *local, int timeout,
                               HcclMemDescs *remote, uint32_t *actualNum);
HcclResult HcclRegisterGlobalMem(const HcclMem *mem, void **memHandle);
HcclResult HcclRegisterMem(HcclComm comm, uint32_t remoteRank, int type, void *addr, uint64_t size,
                           HcclMemDesc *desc);
HcclResult HcclRemapRegistedMemory(HcclComm *comm, HcclMem *memInfoArray, uint64_t commSize,
                                   uint64_t arraySize);

/* Queries and settings. A link's layout is left out. */
typedef struct CommLink CommLink;
HcclResult HcclCommGetHandleWithName(const char *commName, HcclComm *comm);
HcclResult HcclCommGetStatus(const char *commId, HcclCommStatus *status);
HcclResult HcclConfigGetInfo(HcclComm comm, HcclConfigType cfgType, uint32_t infoLen, void *info);
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *asyncError);
uint32_t HcclGetCommConfigCapability(void);
HcclResult HcclGetCommName(HcclComm comm, char *commName);
HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue *configValue);
const char *HcclGetErrorString(HcclResult code);
HcclResult HcclGetRankId(HcclComm comm, uint32_t *rank);
HcclResult HcclGetRankSize(HcclComm comm, uint32_t *rankSize);
HcclResult HcclRankGraphGetLinks(HcclComm comm, uint32_t netLayer, uint32_t srcRank,
                                 uint32_t dstRank, CommLink **links, uint32_t *linkNum);
HcclResult HcclRankGraphGetRanksByLayer(HcclComm comm, uint32_t netLayer, uint32_t **ranks,
                                        uint32_t *rankNum);
HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue);

/* Control */
HcclResult HcclBarrier(HcclComm comm, aclrtStream stream);
HcclResult HcclCommResume(HcclComm comm);
HcclResult HcclCommSuspend(HcclComm comm);
HcclResult HcclCommWorkingDevNicSet(HcclComm comm, uint32_t *ranks, bool *useBackup,
                                    uint32_t nRanks);
HcclResult HcclGroupEnd(void);
HcclResult HcclGroupStart(void);

/* What all communicators of one name share in a process, from CANN 8.5. These are in no manual:
 * libhccl_plf.so exports them for libhcomm.so, through which they are found. */
HcclResult DestroyDispatcherCtx(void *ctx, const char *commId);
bool FindDispatcherByCommId(void **ctx, const char *commId);

/* Marks every option as unset, so that the environment decides. The vendor's is inline too.
 * The size and version follow the library's capability, so one binary suits every release. */
static inline void HcclCommConfigInit(HcclCommConfig *config) {
    int current = HcclGetCommConfigCapability() >= 10;
    uint64_t size = current ? sizeof *config : 300;
    uint32_t magic = HCCL_COMM_CONFIG_MAGIC_WORD;
    uint32_t version = current ? HCCL_COMM_CONFIG_VERSION : 5;
    memset(config, 0, sizeof *config);
    memcpy(config->reserved, &size, 8);
    memcpy(config->reserved + 8, &magic, 4);
    memcpy(config->reserved + 12, &version, 4);
    config->hcclBufferSize = HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET;
    config->hcclDeterministic = HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET;
    config->hcclRdmaTrafficClass = HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET;
    config->hcclRdmaServiceLevel = HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET;
    config->hcclExecTimeOut = HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET;
    config->hcclQos = HCCL_COMM_QOS_CONFIG_NOT_SET;
    config->hcclSymWinMaxMemSizePerRank = HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE;
}

#ifdef __cplusplus
}
#endif

#endif
