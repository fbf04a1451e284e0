//! A small exchange on the host, through which `lccl` starts a group beside a communicator.

use std::time::Duration;

use super::Comm;
use crate::{Device, Result, SharedBuffer, watch::Watch};
use acl::internal::{Group, prelude::*};

type Words = [i64; 2];

/// The bytes of the two placeholders, which come first in the scratch memory.
const PLACEHOLDERS: usize = 2 * size_of::<u64>();

/// Device memory for the placeholders and the exchange of a group of `size`.
pub(super) fn scratch(device: Device, size: usize) -> Result<SharedBuffer<u8>> {
    let bytes = PLACEHOLDERS + (1 + size) * size_of::<Words>();
    Ok(device.alloc(bytes)?.into_shared())
}

/// What `lccl` needs of a communicator.
pub trait CommExt {
    /// Gives every rank the words of all, in rank order. It allocates no device memory, so a rank
    /// that has run out still takes part.
    ///
    /// A failure poisons the communicator, or this rank's next call would be taken for this one.
    fn all_gather_words(&self, timeout: Duration, words: Words) -> Result<Vec<Words>>;

    /// What all its ranks know it by.
    fn group(&self) -> &Group;

    /// The watch over its job, if the ranks watch each other.
    fn watch(&self) -> Option<&Watch>;
}

impl CommExt for Comm {
    fn all_gather_words(&self, timeout: Duration, words: Words) -> Result<Vec<Words>> {
        let exchange = || {
            let stream = self.device().new_stream()?;
            stream.set_timeout_from(timeout, "`Config::with_timeout`");
            let memory = self.scratch.slice_mut(PLACEHOLDERS..)?;
            let (mut own, mut all) = memory.into_split_at(size_of::<Words>())?;
            stream.upload_into(bytemuck::bytes_of(&words), &mut own)?;
            self.all_gather(&stream, &own, &mut all)?;
            let mut gathered = vec![Words::default(); self.size];
            stream.download_into(&all, bytemuck::cast_slice_mut(&mut gathered))?;
            Ok(gathered)
        };
        exchange().inspect_err(|error| self.state.poison(error))
    }

    fn group(&self) -> &Group {
        self.state.group()
    }

    fn watch(&self) -> Option<&Watch> {
        self.watch.get()
    }
}
