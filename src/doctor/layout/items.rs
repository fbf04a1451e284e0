// What the layout probe measures. build.rs reads this list for C++, and mod.rs for Rust.
// HcclCommConfig has no size here because it grows with each release.
items! {
    sizes { HcclRootInfo, HcclSendRecvItem, aclrtMemLocation, aclrtPtrAttributes }
    fields {
        HcclCommConfig {
            reserved, hcclBufferSize, hcclDeterministic, hcclCommName, hcclUdi, hcclOpExpansionMode,
            hcclRdmaTrafficClass, hcclRdmaServiceLevel, hcclWorldRankID, hcclJobID,
            aclGraphZeroCopyEnable, hcclExecTimeOut, hcclAlgo, hcclRetryEnable, hcclRetryParams,
            hcclBufferName, hcclQos, hcclSymWinMaxMemSizePerRank
        }
        HcclRootInfo { internal }
        HcclSendRecvItem { sendRecvType, buf, count, dataType, remoteRank }
        aclrtMemLocation { id, type_ }
        aclrtPtrAttributes { location, pageSize }
    }
    values {
        HcclDataType {
            HCCL_DATA_TYPE_INT8, HCCL_DATA_TYPE_INT16, HCCL_DATA_TYPE_INT32, HCCL_DATA_TYPE_FP16,
            HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_INT64, HCCL_DATA_TYPE_UINT64, HCCL_DATA_TYPE_UINT8,
            HCCL_DATA_TYPE_UINT16, HCCL_DATA_TYPE_UINT32, HCCL_DATA_TYPE_FP64, HCCL_DATA_TYPE_BFP16,
            HCCL_DATA_TYPE_INT128, HCCL_DATA_TYPE_HIF8, HCCL_DATA_TYPE_FP8E4M3,
            HCCL_DATA_TYPE_FP8E5M2, HCCL_DATA_TYPE_FP8E8M0
        }
        HcclReduceOp { HCCL_REDUCE_SUM, HCCL_REDUCE_PROD, HCCL_REDUCE_MAX, HCCL_REDUCE_MIN }
        HcclSendRecvType { HCCL_SEND, HCCL_RECV }
        HcclResult { HCCL_SUCCESS, HCCL_E_PARA, HCCL_E_NOT_SUPPORT, HCCL_E_TIMEOUT, HCCL_E_AGAIN }
        aclrtMemcpyKind {
            ACL_MEMCPY_HOST_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST,
            ACL_MEMCPY_DEVICE_TO_DEVICE
        }
        aclrtMemMallocPolicy {
            ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY, ACL_MEM_MALLOC_NORMAL_ONLY
        }
        aclrtEventRecordedStatus {
            ACL_EVENT_RECORDED_STATUS_NOT_READY, ACL_EVENT_RECORDED_STATUS_COMPLETE
        }
    }
}
