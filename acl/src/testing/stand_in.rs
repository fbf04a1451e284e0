//! Closures that stand in for operators.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use parking_lot::RwLock;

use super::{KernelMemory, kernel};
use crate::{Backend, Operand, Result, Runtime, Stream, operator::Arguments};

type Plan = dyn Fn(&Arguments) -> Result<usize> + Send + Sync;
type Body = dyn Fn(&Arguments, &mut KernelMemory<'_>) -> Result<()> + Send + Sync;

/// It stays unset on real CANN, so that an operator's call takes no lock.
static STAND_INS: OnceLock<RwLock<BTreeMap<String, Arc<StandIn>>>> = OnceLock::new();

pub(crate) struct StandIn {
    plan: Box<Plan>,
    body: Box<Body>,
}

/// Has `body` run in place of the operator `name`, such as `aclnnRelu`, on the mock. On real CANN
/// this does nothing, and the real operator runs.
///
/// It holds for the whole process, until another is registered for the name. `body` runs as a
/// [`kernel`](fn@kernel) does, with the host values of its launch or of the graph's last update.
///
/// ```
/// use acl::{operator::{Tensor, TensorMut}, testing};
///
/// acl::operators! {
///     // SAFETY: this is the signature in aclnn_relu.h, and no tensor holds indices.
///     unsafe extern "aclnn" {
///         fn relu(input: Tensor, out: TensorMut) = "aclnnRelu";
///     }
/// }
/// testing::stand_in("aclnnRelu", |arguments, memory| {
///     let input = memory.read_tensor::<i32>(arguments.tensor("input")?)?;
///     let output: Vec<_> = input.into_iter().map(|x| x.max(0)).collect();
///     memory.write_tensor(arguments.tensor("out")?, &output)
/// })?;
///
/// let stream = acl::Device::new(0)?.new_stream()?;
/// let x = stream.upload(&[-1, 2])?;
/// let mut y = stream.alloc::<i32>(2)?;
/// relu(&stream, Tensor::new(&x, &[2])?, TensorMut::new(&mut y, &[2])?)?;
/// assert_eq!(stream.download(&y)?, [0, 2]);
/// # Ok::<(), acl::Error>(())
/// ```
///
/// # Errors
/// If the runtime does not load.
pub fn stand_in(
    name: &str,
    body: impl Fn(&Arguments, &mut KernelMemory<'_>) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    stand_in_with_plan(name, |_| Ok(0), body)
}

/// Like [`stand_in`], with a first phase. `plan` runs during the call, and gives the bytes of the
/// workspace, or the call's error.
///
/// # Errors
/// If the runtime does not load.
pub fn stand_in_with_plan(
    name: &str,
    plan: impl Fn(&Arguments) -> Result<usize> + Send + Sync + 'static,
    body: impl Fn(&Arguments, &mut KernelMemory<'_>) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    if Runtime::get()?.backend() == Backend::Mock {
        let stand_in = Arc::new(StandIn {
            plan: Box::new(plan),
            body: Box::new(body),
        });
        let stand_ins = STAND_INS.get_or_init(RwLock::default);
        let replaced = stand_ins.write().insert(name.into(), stand_in);
        drop(replaced);
    }
    Ok(())
}

impl StandIn {
    pub(crate) fn find(name: &str) -> Option<Arc<Self>> {
        STAND_INS.get()?.read().get(name).cloned()
    }

    pub(crate) fn plan(&self, arguments: &Arguments) -> Result<usize> {
        (self.plan)(arguments)
    }

    pub(crate) fn launch(
        self: Arc<Self>,
        stream: &Stream,
        name: &str,
        operands: &[Operand<'_>],
        arguments: Arguments,
    ) -> Result<()> {
        let body = move |memory: &mut KernelMemory<'_>| (self.body)(&arguments, memory);
        kernel::launch(stream, name, operands, true, Box::new(body))
    }
}
