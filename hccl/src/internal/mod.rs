//! What `lccl` builds on, and the helpers that this crate's parts share. It is no part of the
//! public API, and changes without notice. [`acl::internal`] is the layer below.

pub mod arguments;
mod device_choice;
mod digest;
pub mod random;
mod rank_info;
mod thread_ranks;

pub(crate) use device_choice::device_of_entry;
pub use device_choice::{device_of_launch, table_of_launch};
pub use digest::digest;
pub use rank_info::{RankInfo, require_rank};
pub use thread_ranks::{ThreadRanks, first_devices};

pub use crate::{
    bootstrap::{HostGroup, WireError},
    comm::SealedCollectives,
    watch::Watch,
};

/// The parsers of HIXL's protocol, for the targets in `fuzz/`.
pub mod hixl_parsers {
    pub use crate::link::hixl::fuzz::{description, frame, message};
}

/// The methods that our crates add to the public types, `acl`'s too.
pub mod prelude {
    pub use acl::internal::prelude::*;

    pub use crate::{
        bootstrap::LaunchExt as _,
        comm::{CommExt as _, ReduceOpExt as _},
    };
}
