//! Memory: allocations, and the buffers and views that share them.

#[macro_use]
mod traits;

mod allocation;
mod buffer;
mod host;
mod owner;
mod pinned;
mod ring;
mod span;
mod view;

pub use allocation::HOST_PAGE;
pub(crate) use allocation::{Allocation, Kind};
pub use buffer::{DeviceBuffer, SharedBuffer};
pub use host::SharedHostBuffer;
pub use pinned::PinnedBuffer;
pub use ring::StagingRing;
pub(crate) use span::OwnedSpan;
pub use span::Span;
pub use traits::{AnyView, AnyViewMut, AsView, AsViewMut};
pub(crate) use traits::{Holds, Sealed};
pub use view::{View, ViewMut};
