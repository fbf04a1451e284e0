//! The program's share in an allocation.

use std::{borrow::Borrow, ops::Deref, sync::Arc};

use super::{Allocation, Kind};

/// Unlike the share of a stream or a graph, it is counted, so that the pool learns when the program
/// has dropped a piece.
#[derive(Debug)]
pub struct Owner(Arc<Allocation>);

impl Owner {
    pub(super) fn new(allocation: Arc<Allocation>) -> Self {
        if let Kind::Pooled(piece) = &allocation.kind {
            piece.add_owner();
        }
        Self(allocation)
    }
}

impl Clone for Owner {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Kind::Pooled(piece) = &self.0.kind {
            piece.remove_owner(&self.0);
        }
    }
}

impl Deref for Owner {
    type Target = Arc<Allocation>;

    #[inline]
    fn deref(&self) -> &Arc<Allocation> {
        &self.0
    }
}

impl Borrow<Arc<Allocation>> for Owner {
    #[inline]
    fn borrow(&self) -> &Arc<Allocation> {
        &self.0
    }
}
