//! One call of an operator: finding it, and running its two phases.

use std::{cell::Cell, ffi::c_void, fmt, mem, ptr, sync::Arc};

use cann_sys::{Api, Library, aclOpExecutor, aclrtStream};
use once_cell::sync::OnceCell;
use smallvec::SmallVec;

use super::{
    Arguments, Parameter, Tensor, TensorArgument, arguments::Value, descriptors::Descriptors,
};
use crate::{
    Backend, Error, ErrorKind, Operand, Result, Runtime, Stream,
    backend::unavailable,
    internal::{RawHandle, Status, log_failure, prelude::*},
    testing::StandIn,
};

type SecondPhase = unsafe extern "C" fn(*mut c_void, u64, *mut aclOpExecutor, aclrtStream) -> i32;

/// Calls the first phase, which is at the given address, with a call's arguments and two outputs.
type FirstPhase<'a> = &'a dyn Fn(*mut c_void, *mut u64, *mut *mut c_void) -> i32;

/// The two functions of an operator.
#[derive(Debug)]
pub struct Operator {
    names: [&'static str; 2],
    addresses: OnceCell<[RawHandle; 2]>,
}

impl Operator {
    /// It looks them up at its first call.
    pub const fn new(first_phase: &'static str, second_phase: &'static str) -> Self {
        Self {
            names: [first_phase, second_phase],
            addresses: OnceCell::new(),
        }
    }

    /// What runs a call, and the table that has the functions of its descriptors.
    fn target(&self) -> Result<(Target, &'static Api)> {
        let name = self.names[1];
        let runtime = Runtime::get()?;
        let target = match StandIn::find(name) {
            Some(stand_in) => Target::StandIn(stand_in, Arguments::default()),
            None => {
                let addresses = self.addresses.get_or_try_init(|| self.find(runtime));
                Target::Library(*addresses.map_err(|error| error.in_call(name))?)
            }
        };
        let libraries = runtime.operators()?;
        Ok((target, libraries.map_or(runtime.api(), |it| &it.api)))
    }

    fn find(&self, runtime: &Runtime) -> Result<[RawHandle; 2]> {
        let libraries = runtime.operators()?;
        let built_in = |name| runtime.api().address(Library::Opapi, name);
        let found = match libraries {
            Some(libraries) => libraries.find(self.names).map_err(unavailable)?,
            None => built_in(self.names[0])
                .zip(built_in(self.names[1]))
                .map(Into::into),
        };
        if let Some(addresses) = found {
            return Ok(addresses.map(|address| RawHandle::new(address.as_ptr())));
        }
        let message = match libraries.filter(|_| runtime.backend() == Backend::Real) {
            None => "the mock lacks this operator; register one with `testing::stand_in`".into(),
            Some(libraries) => format!(
                "this operator is in none of {:?}; check its name, and install the operator \
                 package for your chip, or name your own in ASCEND_CUSTOM_OPP_PATH",
                Vec::from_iter(libraries.paths())
            ),
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

enum Target {
    Library([RawHandle; 2]),
    StandIn(Arc<StandIn>, Arguments),
}

/// A call whose arguments are being described.
pub struct Call<'a> {
    operator: &'static Operator,
    target: Target,
    pub(super) descriptors: Descriptors,
    operands: SmallVec<[Operand<'a>; 8]>,
    /// The parameter that is being added.
    parameter: &'static str,
}

/// An executor, which is destroyed unless it is launched.
struct Executor(&'static Api, Cell<*mut c_void>);

impl Drop for Executor {
    fn drop(&mut self) {
        let executor = self.1.get();
        if !executor.is_null() {
            // SAFETY: the first phase made it on this thread, and it was never launched.
            let destroyed = unsafe { call!(self.0, aclDestroyAclOpExecutor(executor.cast())) };
            log_failure("destroying an operator's executor", destroyed);
        }
    }
}

impl<'a> Call<'a> {
    /// Fails if there is no such operator.
    #[inline]
    pub fn new(operator: &'static Operator) -> Result<Self> {
        let (target, api) = operator.target()?;
        Ok(Self {
            operator,
            target,
            descriptors: Descriptors::new(api),
            operands: SmallVec::new(),
            parameter: "",
        })
    }

    /// Adds the next argument, and gives what the C function takes for it.
    #[inline]
    pub fn add<P: Parameter<'a>>(&mut self, name: &'static str, argument: P) -> Result<P::C> {
        self.parameter = name;
        let operator = self.operator.names[1];
        argument
            .describe(self)
            .map_err(|error| error.in_call(operator))
    }

    /// Gives a stand-in the value of the current argument.
    pub(super) fn note(&mut self, value: impl FnOnce() -> Value) {
        if let Target::StandIn(_, arguments) = &mut self.target {
            arguments.0.push((self.parameter, value()));
        }
    }

    /// Adds the tensors of the current argument, and gives the descriptor of the last.
    #[inline]
    pub(super) fn add_tensors<'t>(
        &mut self,
        tensors: impl Iterator<Item = &'t Tensor<'a>> + Clone,
        are_written: bool,
    ) -> Result<*mut c_void>
    where
        'a: 't,
    {
        let numbered = (self.operands.len()..).zip(tensors.clone());
        let argument = |(operand, tensor)| TensorArgument::new(operand, tensor);
        self.note(|| Value::Tensors(numbered.map(argument).collect()));
        let mut descriptor = ptr::null_mut();
        for tensor in tensors {
            descriptor = self.descriptors.tensor(tensor)?;
            self.operands
                .push(Operand::memory(tensor.span, !are_written, are_written));
        }
        Ok(descriptor)
    }

    /// Runs both phases on this thread, since the vendor keeps state for it in between.
    ///
    /// # Safety
    /// `first_phase` must call the function at its address by that function's own signature, with
    /// what [`add`](Self::add) gave. The operator must stay within its tensors and its workspace,
    /// and write only to the workspace and its outputs.
    pub unsafe fn launch(&mut self, stream: &Stream, first_phase: FirstPhase<'_>) -> Result<()> {
        let [first_name, name] = self.operator.names;
        let api = stream.device().api();
        let mut launch = || {
            stream.core.check()?;
            let [first, second] = match &mut self.target {
                Target::Library(addresses) => *addresses,
                Target::StandIn(stand_in, arguments) => {
                    let arguments = mem::take(arguments);
                    return launch_stand_in(stand_in, stream, name, &self.operands, arguments);
                }
            };
            let mut bytes = 0;
            let mut executor = ptr::null_mut();
            let status = first_phase(first.raw(), &mut bytes, &mut executor);
            // SAFETY: the table is the runtime's.
            unsafe { status.check(api, first_name) }?;
            let executor = Executor(self.descriptors.api(), Cell::new(executor));
            // SAFETY: the second phase of every operator has this signature.
            let second = unsafe { mem::transmute::<*mut c_void, SecondPhase>(second.raw()) };
            stream.enqueue_with_workspace(&self.operands, bytes as usize, |raw, workspace| {
                // The vendor frees it, also when the launch fails.
                let executor = executor.1.replace(ptr::null_mut());
                // SAFETY: the descriptors are alive, the stream keeps the tensors and the
                // workspace, and by this function's contract the operator stays within them.
                unsafe { second(workspace, bytes, executor.cast(), raw).check(api, name) }
            })
        };
        stream
            .core
            .context
            .enter(|| launch().map_err(|error| error.in_call(name)))
    }
}

#[cold]
fn launch_stand_in(
    stand_in: &Arc<StandIn>,
    stream: &Stream,
    name: &str,
    operands: &[Operand<'_>],
    arguments: Arguments,
) -> Result<()> {
    let bytes = stand_in.plan(&arguments)?;
    let launch =
        |operands: &[Operand<'_>]| stand_in.clone().launch(stream, name, operands, arguments);
    if bytes == 0 {
        return launch(operands);
    }
    stream.with_new_workspace(operands, bytes, |operands, _| launch(operands))
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("operator", self.operator)
            .finish_non_exhaustive()
    }
}
