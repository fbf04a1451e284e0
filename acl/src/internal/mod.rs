//! What `hccl` and `lccl` build on. It is no part of the public API, and changes without notice.
//!
//! Each concept that several crates need exists once, here. Look here before you write a helper.

mod cancel;
mod deadline;
pub mod env;
mod first_error;
mod handle;
mod ranks;
mod thread_state;
mod threads;
pub mod trace_hooks;

pub use cancel::{CANCEL_POLL_INTERVAL, CancelToken};
pub use deadline::Deadline;
pub use first_error::FirstError;
pub use handle::RawHandle;
pub use ranks::run_ranks;
pub use thread_state::ThreadState;
pub use threads::{run_detached, spawn_named, wake};

pub use crate::{
    comm_state::{CommState, VendorComm},
    completion::OnCancel,
    context::Context,
    error::log_failure,
    hccl_threads::InitGuard,
    launcher::Launcher,
    member::{Member, Watcher},
    memory::{HOST_PAGE, Span},
    operator::call::{Call as OperatorCall, Operator},
    recorder::{Call, Group, dump},
    status::{Status, missing},
    unseen::quietly,
};

/// The methods that our crates add to the public types.
pub mod prelude {
    pub use crate::{
        completion::CompletionExt as _,
        device::DeviceExt as _,
        element::DataTypeExt as _,
        error::ErrorExt as _,
        event::EventExt as _,
        runtime::RuntimeExt as _,
        stream::{OperandExt as _, StreamExt as _},
    };
}
