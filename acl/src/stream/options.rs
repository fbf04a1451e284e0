//! The options of a new stream.

use cann_sys::ACL_STREAM_FAST_LAUNCH;

/// Options for [`Device::new_stream_with`](crate::Device::new_stream_with).
///
/// ```
/// let options = acl::StreamOptions::new().with_fast_launch(true);
/// let stream = acl::Device::new(0)?.new_stream_with(&options)?;
/// # Ok::<(), acl::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamOptions {
    fast_launch: bool,
}

impl StreamOptions {
    /// The options of [`Device::new_stream`](crate::Device::new_stream).
    pub fn new() -> Self {
        Self::default()
    }

    /// Has CANN reserve the resources of tasks when the stream is made. That takes time and memory
    /// once, and makes each launch quicker.
    #[doc(alias = "ACL_STREAM_FAST_LAUNCH")]
    #[must_use]
    pub fn with_fast_launch(mut self, fast_launch: bool) -> Self {
        self.fast_launch = fast_launch;
        self
    }

    pub(super) fn flags(&self) -> u32 {
        if self.fast_launch {
            ACL_STREAM_FAST_LAUNCH
        } else {
            0
        }
    }
}
