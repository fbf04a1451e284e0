//! The name, kind and meaning of each of the vendor's error codes.

use cann_sys::{self as sys, HcclResult};

use crate::ErrorKind;

/// A code that the vendor's headers define.
pub(crate) struct KnownCode {
    pub(crate) name: &'static str,
    pub(crate) kind: ErrorKind,
    pub(crate) meaning: &'static str,
}

/// Defines `$function`, which looks a code up among the constants of `$scope`.
macro_rules! codes {
    ($function:ident($code:ty) in $scope:ident:
        $($($name:ident)|+ => $kind:ident, $text:literal;)*) => {
        #[cold]
        pub(crate) fn $function(code: $code) -> Option<KnownCode> {
            match code {
                $($($scope::$name => Some(KnownCode {
                    name: stringify!($name),
                    kind: ErrorKind::$kind,
                    meaning: $text,
                }),)+)*
                _ => None,
            }
        }
    };
}

codes! { of_acl(sys::aclError) in sys:
    ACL_ERROR_INVALID_PARAM | ACL_ERROR_RT_PARAM_INVALID => InvalidInput, "an argument was refused";
    ACL_ERROR_RT_INVALID_DEVICEID | ACL_ERROR_INVALID_DEVICE => InvalidInput, "no such device";
    ACL_ERROR_RT_CONTEXT_NULL => InvalidInput, "the thread has no context, or its device was reset";
    ACL_ERROR_RT_STREAM_CONTEXT | ACL_ERROR_RT_MODEL_CONTEXT => InvalidInput,
        "the stream or graph belongs to another context";
    ACL_ERROR_RT_INVALID_HANDLE | ACL_ERROR_INVALID_RESOURCE_HANDLE => InvalidInput,
        "the handle is not valid";
    ACL_ERROR_RT_CAPTURE_DEPENDENCY
    | ACL_ERROR_RT_STREAM_UNJOINED
    | ACL_ERROR_RT_MODEL_CAPTURED
    | ACL_ERROR_RT_STREAM_CAPTURED
    | ACL_ERROR_RT_EVENT_CAPTURED
    | ACL_ERROR_RT_STREAM_NOT_CAPTURED
    | ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT
    | ACL_ERROR_RT_STREAM_CAPTURE_IMPLICIT
    | ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED => InvalidInput,
        "this breaks the rules of graph capture, which allow only asynchronous work on streams \
         that join by an event and are joined back";
    ACL_ERROR_RT_STREAM_MODEL
    | ACL_ERROR_RT_LABEL_CONTEXT
    | ACL_ERROR_RESOURCE_NOT_MATCH => InvalidInput,
        "the stream, label or other resource belongs to another owner";
    ACL_ERROR_UNINITIALIZE => InvalidInput,
        "ACL is not initialised, or another library has finalised it";
    ACL_ERROR_REPEAT_INITIALIZE | ACL_ERROR_RT_REPEATED_INIT => InvalidInput,
        "it is already initialised";
    ACL_ERROR_REPEAT_FINALIZE => InvalidInput, "ACL is already finalised";
    ACL_ERROR_INVALID_FILE => InvalidInput, "the file is not valid";
    ACL_ERROR_REPEAT_SUBSCRIBE
    | ACL_ERROR_RT_STREAM_SUBSCRIBE
    | ACL_ERROR_RT_THREAD_SUBSCRIBE
    | ACL_ERROR_RT_STREAM_NO_CB_REG => InvalidInput,
        "a stream or thread is subscribed to callbacks twice, or not at all";
    ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID => InvalidInput,
        "the event has no time; record it, and wait for it";
    ACL_ERROR_RT_EVENT_TIMESTAMP_REVERSAL => InvalidInput,
        "the end event was recorded before the start event";
    ACL_ERROR_RT_ADDR_UNALIGNED | ACL_ERROR_MEMORY_ADDRESS_UNALIGNED => InvalidInput,
        "an address is not aligned";
    ACL_ERROR_RT_GROUP_NOT_SET | ACL_ERROR_RT_GROUP_NOT_CREATE => InvalidInput,
        "the group of cores has not been made or chosen";
    ACL_ERROR_RT_INVALID_MEMORY_TYPE | ACL_ERROR_RT_INVALID_MALLOC_TYPE => InvalidInput,
        "the memory is of the wrong kind";
    ACL_ERROR_RT_SYSPARAMOPT_NOT_SET => InvalidInput, "the option has not been set";
    ACL_ERROR_RT_STREAM_CAPTURE_UNMATCHED
    | ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD => InvalidInput,
        "a capture must end on the stream and the thread on which it began";
    ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC => InvalidInput,
        "the mode of a capture forbids this call";
    ACL_ERROR_RT_MODEL_RUNNING => InvalidInput, "the graph is still running; wait for its stream";
    ACL_ERROR_RT_INSUFFICIENT_INPUT_ARRAY => InvalidInput, "an array is too short for the result";
    ACL_ERROR_RT_SYMBOL_NOT_FOUND
    | ACL_ERROR_RT_INVALID_SYMBOL
    | ACL_ERROR_RT_INVALID_DEVICE_FUNCTION
    | ACL_ERROR_RT_KERNEL_LOOKUP => InvalidInput,
        "no such kernel or device variable is loaded";
    ACL_ERROR_RT_KERNEL_DUPLICATE | ACL_ERROR_RT_KERNEL_UNREGISTERING => InvalidInput,
        "the kernel is already registered, or is being removed";
    ACL_ERROR_RT_INVALID_DIEID | ACL_ERROR_RT_DIE_MODE_NOT_SET => InvalidInput,
        "no such die, or the die mode is not set";

    ACL_ERROR_API_NOT_SUPPORT
    | ACL_ERROR_FEATURE_UNSUPPORTED
    | ACL_ERROR_RT_FEATURE_NOT_SUPPORT
    | ACL_ERROR_RT_FEATURE_NOT_SUPPORT_UPDATE_OP
    | ACL_ERROR_RT_TASK_TYPE_NOT_SUPPORT => Unsupported,
        "unsupported on this chip or release";
    ACL_ERROR_RT_LINK_TYPE_NOT_SUPPORTED => Unsupported,
        "unsupported on the link between these devices";

    ACL_ERROR_RT_NO_DEVICE => Unavailable,
        "no NPU is visible; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES";
    ACL_ERROR_RT_RESOURCE_ALLOC_FAIL
    | ACL_ERROR_RT_NO_EVENT_RESOURCE
    | ACL_ERROR_RT_NO_STREAM_RESOURCE
    | ACL_ERROR_RT_NO_NOTIFY_RESOURCE
    | ACL_ERROR_RT_NO_MODEL_RESOURCE => Unavailable,
        "the device has no stream, event, notify or graph left; drop some";
    ACL_ERROR_RT_STREAM_TASK_FULL => Unavailable,
        "the stream's queue is full; wait for some of its work";
    ACL_ERROR_RT_NO_PERMISSION => Unavailable,
        "permission was denied; check this user's access to /dev/davinci*";
    ACL_ERROR_RT_NO_CDQ_RESOURCE
    | ACL_ERROR_RT_OVER_LIMIT
    | ACL_ERROR_RT_PROGRAM_USE_OUT
    | ACL_ERROR_STORAGE_OVER_LIMIT => Unavailable,
        "a limit on queues, programs or storage has been reached";
    ACL_ERROR_RT_QUEUE_FULL => Unavailable, "the queue is full";

    ACL_ERROR_RT_STREAM_ABORT => Poisoned, "the stream was aborted";
    ACL_ERROR_RT_DEVICE_TASK_ABORT => Poisoned, "the device's tasks were aborted";

    ACL_ERROR_BAD_ALLOC | ACL_ERROR_RT_MEMORY_ALLOCATION | ACL_ERROR_RT_DEVICE_OOM => OutOfMemory,
        "out of memory";

    ACL_ERROR_RT_STREAM_SYNC_TIMEOUT | ACL_ERROR_RT_EVENT_SYNC_TIMEOUT => Timeout,
        "the work did not finish in time";
    ACL_ERROR_RT_WAIT_TIMEOUT | ACL_ERROR_RT_TIMEOUT => Timeout,
        "the runtime gave up waiting for the device";
    ACL_ERROR_RT_REPORT_TIMEOUT => Timeout, "the device's scheduler did not report in time";
    ACL_ERROR_RT_TASK_TIMEOUT
    | ACL_ERROR_RT_FFTS_PLUS_TIMEOUT
    | ACL_ERROR_RT_CCU_TIMEOUT => Timeout,
        "a task timed out on the device, most often while it waited for a peer";
    ACL_ERROR_RT_AICORE_TIMEOUT => Timeout, "a kernel timed out on an AI Core";
    ACL_ERROR_RT_VECTOR_CORE_TIMEOUT => Timeout, "a kernel timed out on a vector core";
    ACL_ERROR_RT_AICPU_TIMEOUT => Timeout, "a task timed out on the AI CPU";

    ACL_ERROR_RT_LINK_ERROR => Disconnected, "the link to a peer is down";
    ACL_ERROR_RT_SUSPECT_DEVICE_MEM_ERROR => Disconnected, "a peer's memory seems to have a fault";
    ACL_ERROR_RT_SUSPECT_REMOTE_ERROR => Disconnected,
        "a peer or its memory was lost, or a task here went out of bounds";
    ACL_ERROR_RT_COMM_OP_RETRY_FAIL => Disconnected, "a peer did not answer a retried operation";

    ACL_ERROR_RT_AICORE_EXCEPTION | ACL_ERROR_RT_AICORE_TRAP_EXCEPTION => Vendor,
        "a kernel faulted on an AI Core";
    ACL_ERROR_RT_VECTOR_CORE_EXCEPTION | ACL_ERROR_RT_VECTOR_CORE_TRAP_EXCEPTION => Vendor,
        "a kernel faulted on a vector core";
    ACL_ERROR_RT_AICPU_EXCEPTION => Vendor, "a task faulted on the AI CPU";
    ACL_ERROR_RT_FFTS_PLUS_EXCEPTION | ACL_ERROR_RT_FFTS_PLUS_TRAP_EXCEPTION => Vendor,
        "a fused task faulted";
    ACL_ERROR_RT_MODEL_EXECUTE => Vendor, "a task of a graph faulted";
    ACL_ERROR_RT_SYS_DMA => Vendor, "the copy engine faulted";
    ACL_ERROR_RT_CCU_EXCEPTION => Vendor, "the collective engine faulted";
    ACL_ERROR_RT_DEVICE_MEM_ERROR | ACL_ERROR_RT_HBM_MULTI_BIT_ECC_ERROR => Vendor,
        "device memory has an uncorrectable fault; only a repair or a reset helps";
    ACL_ERROR_RT_LOST_HEARTBEAT => Vendor, "the device has stopped answering; only a reset helps";
    ACL_ERROR_RT_SOCKET_CLOSE => Vendor,
        "the host's channel to the device has closed; only a reset helps";
    ACL_ERROR_RT_DEV_SETUP_ERROR => Vendor, "the device failed to start; only a reset helps";
    ACL_ERROR_RT_L3_PORT_ERROR => Vendor, "a port of the device has failed; only a reset helps";
    ACL_ERROR_RT_INTERNAL_ERROR
    | ACL_ERROR_INTERNAL_ERROR
    | ACL_ERROR_FAILURE
    | ACL_ERROR_RT_FAILURE
    | ACL_ERROR_RT_RINGBUFFER_NOT_INIT
    | ACL_ERROR_RT_CDQ_BATCH_ABNORMAL => Vendor,
        "an internal error of the runtime";
    ACL_ERROR_RT_TS_ERROR => Vendor, "an internal error of the device's scheduler";
    ACL_ERROR_RT_DRV_INTERNAL_ERROR | ACL_ERROR_DRV_FAILURE => Vendor,
        "an internal error of the driver";
    ACL_ERROR_RT_QUEUE_EMPTY
    | ACL_ERROR_RT_STREAM_TASK_EMPTY
    | ACL_ERROR_RT_RINGBUFFER_NO_DATA => Vendor,
        "the queue is empty";
    ACL_ERROR_RT_STREAM_NOT_COMPLETE | ACL_ERROR_RT_EVENT_NOT_COMPLETE => Vendor,
        "the work has not finished";
    ACL_ERROR_RT_END_OF_SEQUENCE => Vendor, "the sequence of inputs has ended";
    ACL_ERROR_RT_TASK_ABORT_STOP | ACL_ERROR_RT_MODEL_ABORT_NORMAL => Vendor,
        "an abort has stopped the work";
    ACL_ERROR_RT_FILE_OPEN | ACL_ERROR_RT_FILE_WRITE => Vendor,
        "the runtime could not open or write a file";
    ACL_ERROR_RT_MEMORY_FREE | ACL_ERROR_RT_CONTEXT_RELEASE_ERROR => Vendor,
        "memory or a context could not be released";
    ACL_ERROR_RT_MODEL_UPDATE_FAILED => Vendor, "the graph could not be updated";
    ACL_ERROR_RT_AICORE_OVER_FLOW | ACL_ERROR_RT_AIVEC_OVER_FLOW | ACL_ERROR_RT_OVER_FLOW => Vendor,
        "a kernel's arithmetic overflowed";
    ACL_ERROR_RT_AICORE_TRAP_READ_OVERFLOW
    | ACL_ERROR_RT_AICORE_TRAP_WRITE_OVERFLOW
    | ACL_ERROR_RT_VECTOR_CORE_TRAP_READ_OVERFLOW
    | ACL_ERROR_RT_VECTOR_CORE_TRAP_WRITE_OVERFLOW => Vendor,
        "a kernel read or wrote out of bounds";
    ACL_ERROR_RT_SOC_VERSION => Vendor,
        "the runtime does not know this chip; check that CANN and the driver match";
    ACL_ERROR_RT_IPC_ERROR => Vendor, "memory or a notify could not be shared between processes";
    ACL_ERROR_RT_SEND_MSG | ACL_ERROR_RT_COPY_DATA => Vendor,
        "a message or data could not be sent to the device";
    ACL_ERROR_RT_PROFILING_ERROR
    | ACL_ERROR_RT_DEBUG_REGISTER_FAIL
    | ACL_ERROR_RT_DEBUG_UNREGISTER_FAIL => Vendor,
        "the profiler or the debugger failed";
    ACL_ERROR_RT_DIE_MODE_CHANGE_ERROR | ACL_ERROR_RT_DIE_SET_ERROR => Vendor,
        "the die or its mode could not be set";
    ACL_ERROR_RT_AICPU_INTERNAL_ERROR
    | ACL_ERROR_RT_AICPU_DATADUMP_RSP_ERR
    | ACL_ERROR_RT_AICPU_MODEL_RSP_ERR
    | ACL_ERROR_RT_AICPU_INFO_LOAD_RSP_ERR => Vendor,
        "an internal error of the AI CPU";
}

codes! { of_hccl(HcclResult) in HcclResult:
    HCCL_E_PARA | HCCL_E_PTR => InvalidInput, "an argument was refused";

    HCCL_E_NOT_SUPPORT => Unsupported, "unsupported on this chip, release or topology";

    HCCL_E_UNAVAIL => Unavailable, "a resource is missing or taken";

    HCCL_E_TIMEOUT => Timeout, "a peer did not answer in time";

    HCCL_E_AGAIN => NotReady, "busy";

    HCCL_E_MEMORY | HCCL_E_OOM => OutOfMemory, "out of memory";

    HCCL_E_NOT_FOUND => InvalidInput, "a peer, region or other thing was not found";

    HCCL_E_SUSPENDING => Poisoned, "a device abort has suspended the communicator";

    HCCL_E_TCP_CONNECT => Disconnected, "could not connect to a peer over TCP";
    HCCL_E_ROCE_CONNECT => Disconnected, "could not connect to a peer over RoCE";
    HCCL_E_REMOTE | HCCL_E_TCP_TRANSFER | HCCL_E_ROCE_TRANSFER => Disconnected,
        "a peer or the link to it was lost";
    HCCL_E_NETWORK => Disconnected, "the network failed";
    HCCL_E_OPRETRY_FAIL => Disconnected, "an operation was cut off, and cannot be retried";

    HCCL_E_INTERNAL => Vendor, "an internal error of HCCL";
    HCCL_E_RUNTIME => Vendor, "HCCL's call to the runtime failed";
    HCCL_E_DRV => Vendor, "HCCL's call to the driver failed";
    HCCL_E_SYSCALL => Vendor, "HCCL's call to the operating system failed";
    HCCL_E_OPEN_FILE_FAILURE => Vendor, "HCCL could not open a file";
    HCCL_E_PROFILING => Vendor, "HCCL's call to the profiler failed";
    HCCL_E_CCE => Vendor, "HCCL's call to the kernel library failed";
    HCCL_E_IN_STATUS => Vendor, "the operation failed, and its status holds the cause";
}
