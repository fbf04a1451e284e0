//! Calls that torch_npu, HIXL and Mooncake link, and that the mock does not model.
//!
//! Those programs bind every symbol as they load, so each must exist. None is in `cann.h`, and so
//! none is in the Rust API. To add one, put its name in [`LINK_ONLY`].

use Answer::*;
use Home::*;

/// The part of CANN that has a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    /// `libacl_rt.so`, and so `libascendcl.so` too.
    AclRuntime,
    /// Only `libascendcl.so`.
    AclModels,
    /// `libacl_op_compiler.so`.
    OpCompiler,
    /// `libprofapi.so`.
    ProfilerReports,
    /// `libruntime.so`.
    Runtime,
}

/// What a call does. It ignores its arguments, which the C calling conventions allow.
#[derive(Clone, Copy)]
enum Answer {
    /// Returns "not supported", and explains that.
    Unsupported,
    /// The same, and names the operator in its first argument.
    NoOperator,
    /// Returns this value, by which the vendor's call fails, and explains that.
    FailsWith(i64),
    /// Returns this value, and leaves the thread's message alone.
    Silent(i64),
}

const LINK_ONLY: &[(Home, Answer, &str)] = &[
    // Kernels in the device's own code.
    (
        AclRuntime,
        Unsupported,
        "aclrtBinaryGetFunction aclrtBinaryLoadFromData aclrtBinaryLoadFromFile aclrtBinaryUnLoad
         aclrtGetFunctionAddr aclrtKernelArgsAppend aclrtKernelArgsFinalize aclrtKernelArgsInit
         aclrtLaunchKernelV2 aclrtLaunchKernelWithConfig",
    ),
    (
        Runtime,
        Unsupported,
        "rtDevBinaryRegister rtFunctionRegister rtGetC2cCtrlAddr rtKernelLaunch",
    ),
    // Notifies, and the hardware's queues.
    (
        AclRuntime,
        Unsupported,
        "aclrtCreateNotify aclrtDestroyNotify aclrtGetNotifyId aclrtNotifyBatchReset
         aclrtStreamStop aclrtWaitAndResetNotify",
    ),
    (
        Runtime,
        Unsupported,
        "rtGetDevResAddress rtNotifyGetAddrOffset rtStreamGetCqid rtStreamGetSqid",
    ),
    // Memory that processes share, and copies in batches.
    (
        AclRuntime,
        Unsupported,
        "aclrtDeviceGetBareTgid aclrtIpcMemClose aclrtIpcMemGetExportKey aclrtIpcMemImportByKey
         aclrtMemExportToShareableHandle aclrtMemExportToShareableHandleV2
         aclrtMemImportFromShareableHandle aclrtMemImportFromShareableHandleV2
         aclrtMemRetainAllocationHandle aclrtMemSetAccess aclrtMemSetPidToShareableHandle
         aclrtMemcpyBatch",
    ),
    // The old operator interface, which torch_npu tries when it finds no aclnn operator.
    (
        OpCompiler,
        NoOperator,
        "aclopCompileAndExecute aclopCompileAndExecuteV2",
    ),
    // With nothing to compile, no option has an effect.
    (OpCompiler, Silent(0), "aclSetCompileopt"),
    (AclRuntime, FailsWith(0), "aclCreateDataBuffer"),
    (
        AclModels,
        FailsWith(0),
        "aclCreateTensorDesc aclopCreateAttr",
    ),
    (
        AclModels,
        Unsupported,
        "aclGetTensorDescDimV2 aclSetTensorFormat aclSetTensorPlaceMent aclSetTensorShape
         aclopSetAttrBool aclopSetAttrDataType aclopSetAttrFloat aclopSetAttrInt
         aclopSetAttrListBool aclopSetAttrListFloat aclopSetAttrListInt aclopSetAttrListListInt
         aclopSetAttrString",
    ),
    // They answer as for a null descriptor, and run between a failure and its report.
    (AclRuntime, Silent(0), "aclDestroyDataBuffer"),
    (
        AclModels,
        Silent(0),
        "aclDestroyTensorDesc aclGetTensorDescNumDims aclSetTensorDescName aclopDestroyAttr",
    ),
    (
        AclModels,
        Silent(-1),
        "aclGetTensorDescFormat aclGetTensorDescType",
    ),
    // Dumps, logs and profiling. A profiler's callback is never called, since none can start.
    (
        AclRuntime,
        Unsupported,
        "aclmdlFinalizeDump aclmdlInitDump aclmdlSetDump",
    ),
    (AclRuntime, Silent(0), "aclAppLog"),
    (ProfilerReports, Silent(0), "MsprofRegisterCallback"),
    (
        ProfilerReports,
        Unsupported,
        "MsprofRegTypeInfo MsprofReportAdditionalInfo MsprofReportApi MsprofReportCompactInfo",
    ),
    (
        ProfilerReports,
        FailsWith(-1),
        "MsprofGetHashId MsprofSysCycleTime",
    ),
];

/// The C source of the calls of `homes`.
pub fn source(homes: &[Home]) -> String {
    let mut source = String::from("int hccl_mock_refuse(const char *, const char *);\n");
    for &(_, answer, names) in LINK_ONLY.iter().filter(|(home, ..)| homes.contains(home)) {
        for name in names.split_whitespace() {
            let refuse = |operator| format!("hccl_mock_refuse(\"{name}\", {operator})");
            let body = match answer {
                Unsupported => format!("return {};", refuse("0")),
                NoOperator => format!("return {};", refuse("first")),
                FailsWith(value) => format!("{}; return {value};", refuse("0")),
                Silent(value) => format!("return {value};"),
            };
            source += &format!("long {name}(const char *first) {{ {body} }}\n");
        }
    }
    source
}
