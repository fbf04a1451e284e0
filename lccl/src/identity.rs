//! What records and logs call a group.

use acl::internal::Group;
use hccl::{Comm, internal::prelude::*};
use hccl_records::Library;

/// All of a [`Group`] that is known before its ranks have met.
pub(crate) struct Identity {
    name: String,
    /// The group of the communicator whose ranks it has.
    parent: Option<Group>,
}

impl Identity {
    /// For a group that is a job of its own.
    pub(crate) fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            parent: None,
        }
    }

    /// For a group of the ranks of `comm`. It belongs to the same job, so that the calls of the two
    /// are compared together.
    pub(crate) fn beside(comm: &Comm) -> Self {
        let parent = comm.group().clone();
        Self {
            name: format!("{}/lccl", parent.name),
            parent: Some(parent),
        }
    }

    /// `id` is a random number on which the ranks have agreed.
    pub(crate) fn into_group(self, id: u64, size: usize) -> Group {
        let group = Group::new(Library::Lccl, id, self.name, size);
        match self.parent {
            None => group,
            Some(parent) => Group {
                job: parent.job,
                job_ranks: parent.job_ranks,
                ..group
            },
        }
    }
}
