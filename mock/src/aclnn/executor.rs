//! An operator's two phases: the first makes a plan, and the second launches it.

use std::{ffi::c_void, sync::Arc};

use cann_sys::*;

use super::{descriptors, invalid, tensor::Tensor};
use crate::{
    context::Context,
    entry::{Bind, Out, enter},
    error::{Fail, Result},
    handle::Handles,
    memory::Span,
    stream::{Body, Kernel, KernelAccess, Stream},
};

static EXECUTORS: Handles<Plan> = Handles::new(41);
const WORKSPACE_STEP: usize = 512;

/// Takes the bytes of each input, and gives those of the output, packed in row-major order.
pub(super) type Compute = Box<dyn Fn(Vec<Vec<u8>>) -> Vec<u8> + Send + Sync>;

pub(super) struct Plan {
    /// The name of the second phase.
    pub(super) call: &'static str,
    /// What else than the tensors' types and layouts decides which kernels the vendor launches.
    pub(super) variant: &'static str,
    pub(super) inputs: Vec<Tensor>,
    pub(super) output: Tensor,
    pub(super) compute: Compute,
}

pub(super) fn install(api: &mut Api) {
    macro_rules! second_phases {
        ($($name:ident)*) => {$({
            extern "C" fn shim(
                workspace: *mut c_void,
                bytes: u64,
                executor: *mut aclOpExecutor,
                stream: aclrtStream,
            ) -> aclnnStatus {
                launch(stringify!($name), workspace, bytes as usize, executor, stream)
            }
            api.$name = Some(shim);
        })*};
    }
    second_phases! {
        aclnnAdd aclnnAdds aclnnCast aclnnCat aclnnConstantPadNd aclnnDiv aclnnDivs aclnnGtTensor
        aclnnInplaceAdd aclnnInplaceAdds aclnnInplaceCopy aclnnInplaceDiv aclnnInplaceDivMod
        aclnnInplaceDivMods aclnnInplaceDivs aclnnInplaceFillScalar aclnnInplaceFillTensor
        aclnnInplaceMul aclnnInplaceMuls aclnnInplaceOne aclnnInplaceZero aclnnMatmul aclnnMul
        aclnnMuls aclnnReduceSum
    }
    api.aclDestroyAclOpExecutor(|executor: *mut aclOpExecutor| {
        let plan = EXECUTORS.remove(executor.cast());
        plan.map(drop).ok_or_else(|| stale(executor))
    });
}

pub(super) fn count() -> usize {
    EXECUTORS.filter(|_| true).len()
}

fn stale(executor: *mut aclOpExecutor) -> Fail {
    if executor.is_null() {
        return Fail::new(ACLNN_ERR_PARAM_NULLPTR, "executor is null");
    }
    let message = "the executor was destroyed or launched; each serves one launch";
    Fail::new(ACLNN_ERR_INNER, message)
}

fn from_runtime(cause: Fail) -> Fail {
    let message = format!("{} (the runtime's code {})", cause.message(), cause.code());
    Fail::new(ACLNN_ERR_RUNTIME_ERROR, message)
}

fn launch(
    call: &'static str,
    workspace: *mut c_void,
    bytes: usize,
    executor: *mut aclOpExecutor,
    stream: aclrtStream,
) -> aclnnStatus {
    // The executor is gone even if the launch fails.
    let plan = EXECUTORS.remove(executor.cast());
    enter(Library::Opapi, call, || {
        let plan = plan.ok_or_else(|| stale(executor))?;
        let needed = plan.workspace_bytes();
        if plan.call != call {
            return Err(invalid(format!("the executor is for {}", plan.call)));
        }
        if workspace.is_null() && bytes > 0 {
            return Err(Fail::new(ACLNN_ERR_PARAM_NULLPTR, "workspace is null"));
        }
        if bytes < needed {
            return Err(invalid(format!(
                "the workspace has {bytes} of {needed} bytes"
            )));
        }
        plan.tensors().try_for_each(descriptors::require_alive)?;
        if plan.output.len() == 0 {
            return Ok(());
        }
        let stream = Stream::current(stream).map_err(from_runtime)?;
        let kernel = plan.into_kernel(workspace, stream.device());
        kernel
            .and_then(|it| it.launch(call, &stream))
            .map_err(from_runtime)
    })
}

impl Plan {
    /// Ends the first phase.
    pub(super) fn finish(self, bytes: Out<u64>, executor: Out<*mut aclOpExecutor>) -> Result {
        Context::current().map_err(from_runtime)?;
        bytes.put(self.workspace_bytes() as u64)?;
        let handle = EXECUTORS.insert(Arc::new(self));
        let handle = handle.ok_or_else(|| Fail::new(ACLNN_ERR_INNER, "too many executors"))?;
        executor.put(handle.cast())
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain([&self.output])
    }

    /// As the vendor's do, a matrix product and an operator on strided tensors need a workspace.
    /// The sizes differ from the vendor's.
    fn workspace_bytes(&self) -> usize {
        if self.call != "aclnnMatmul" && self.tensors().all(Tensor::is_contiguous) {
            return 0;
        }
        self.output.packed_bytes().next_multiple_of(WORKSPACE_STEP)
    }

    /// Its spans are those of the inputs, the output and the workspace.
    fn into_kernel(self: Arc<Self>, workspace: *mut c_void, device: u32) -> Result<Kernel> {
        let describe = |tensor: &Tensor| {
            let layout = if tensor.is_contiguous() {
                ""
            } else {
                "strided "
            };
            format!("{layout}{:?}", tensor.data_type).to_lowercase()
        };
        let types: Vec<_> = self.tensors().map(describe).collect();
        let spans = self.tensors().map(|tensor| tensor.span(device));
        let workspace = Span::on_device(workspace, self.workspace_bytes(), device)?;
        let reads = self.inputs.iter().flat_map(|input| input.accesses(false));
        let mut accesses: Vec<_> = reads.chain(self.output.accesses(true)).collect();
        accesses.push(KernelAccess {
            reads: false,
            writes: true,
            address: workspace.address,
            bytes: workspace.bytes,
        });
        accesses.retain(|access| access.bytes > 0);
        let operator = self.call.trim_start_matches("aclnn");
        Ok(Kernel {
            name: format!("{operator}{} of {}", self.variant, types.join(", ")),
            spans: spans.chain([Ok(workspace)]).collect::<Result<_>>()?,
            accesses,
            may_block: false,
            body: Box::new(self),
        })
    }
}

impl Body for Arc<Plan> {
    fn run(&self, kernel: &Kernel, _: &mut Vec<KernelAccess>) -> Result {
        let (inputs, &[output, workspace]) = kernel.spans.split_at(self.inputs.len()) else {
            unreachable!("`into_kernel` has added both");
        };
        // This comes first, so that an input that shares its memory gives a wrong result.
        // SAFETY: the span is mapped.
        unsafe { workspace.host.write_bytes(0x7f, workspace.bytes) };
        // SAFETY: the span is mapped, and covers the tensor's extent.
        let gather = |(tensor, span): (&Tensor, &Span)| unsafe { tensor.gather(span.host) };
        let result = (self.compute)(self.inputs.iter().zip(inputs).map(gather).collect());
        // SAFETY: the span is mapped, and covers the output's extent.
        unsafe { self.output.scatter(&result, output.host) };
        Ok(())
    }
}
