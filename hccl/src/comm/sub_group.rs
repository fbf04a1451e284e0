//! Groups within a group.

use std::collections::{HashMap, HashSet};

use acl::call;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{
    Comm, Config, Origin, Place,
    names::{Request, Source},
};
use crate::{Error, ErrorKind, Result};

/// A communicator's standing as a parent.
pub(super) struct Family {
    is_sub_group: bool,
    /// Its name in the record of names, unless it is foreign.
    name: Option<String>,
    /// How many sub-groups have been made with each fingerprint. A failed call does not count,
    /// since it may fail on one member only. It is held while one is made.
    made: Mutex<HashMap<u64, u64>>,
}

impl Family {
    pub(super) fn new(is_sub_group: bool, name: Option<String>) -> Self {
        Self {
            is_sub_group,
            name,
            made: Mutex::default(),
        }
    }
}

fn fingerprint(ranks: &[u32], name: Option<&str>) -> u64 {
    let digest = Sha256::new()
        .chain_update(format!("{ranks:?} {name:?}"))
        .finalize();
    u64::from_le(bytemuck::pod_read_unaligned(&digest[..8]))
}

impl Comm {
    /// Makes a communicator of some of the ranks, in which `ranks[i]` is rank `i`.
    ///
    /// Every member must call it with the same list and name. Other ranks need not, and get `None`.
    /// It takes device memory of its own (see [`Config::with_buffer_mb`]), and cannot be split again.
    ///
    /// It does not wait for the other members, and may fail on one alone. A member's nth successful
    /// call with a list and name joins the nth of the others, so a failed call can be repeated.
    ///
    /// ```
    /// let places = hccl::spawn(4, |world| {
    ///     let first = world.rank() / 2 * 2;
    ///     let config = hccl::Config::new().with_name(format!("tp{first}")).with_buffer_mb(32);
    ///     let pair = world.sub_group(&[first, first + 1], &config)?.expect("a member");
    ///     Ok((pair.name()?, pair.rank()))
    /// })?;
    /// assert_eq!(places[3], ("tp2".to_owned(), 1));
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "HcclCreateSubCommConfig", alias = "split")]
    pub fn sub_group(&self, ranks: &[usize], config: &Config) -> Result<Option<Self>> {
        let mut members = self
            .members(ranks)
            .map_err(|error| self.endpoint.blame(error.in_call("sub_group")))?;
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank()) else {
            return Ok(None);
        };
        config.to_c()?;
        let place = Place::new(self.device(), rank, ranks.len(), config.timeout()?)?;
        let mut counts = (self.family.made.try_lock_for(place.timeout)).ok_or_else(|| {
            let message = "another thread is still making a sub-group of this communicator";
            let error = Error::new(ErrorKind::Timeout, message).in_call("sub_group");
            self.endpoint.blame(error)
        })?;
        let fingerprint = fingerprint(&members, config.name.as_deref());
        let count = counts.entry(fingerprint).or_default();
        // All members agree on it without talking, whatever other groups each has made. The high
        // bit keeps it from 0xffffffff, which stands for no group.
        let id = fingerprint.wrapping_add(*count + 1) | 1 << 63;
        let name = match (&config.name, &self.family.name) {
            (Some(name), _) => name.clone(),
            (None, Some(parent)) => format!("{parent}_sub_{id}"),
            (None, None) => format!("{}_sub_{id}", self.name()?),
        };
        let request = Request::new(name, Source::Local);
        let api = self.device().api();
        let parent = self.raw;
        let what = "HcclCreateSubCommConfig";
        let origin = Origin::SubGroup {
            parent: self.endpoint.clone(),
        };
        let made = place.init(what, config, request, None, origin, move |c, comm| {
            let (count, members) = (members.len() as u32, members.as_mut_ptr());
            let (parent, rank) = (&mut parent.get(), rank as u32);
            // SAFETY: `origin` keeps the parent, `members` holds `count`, and the rest is valid.
            unsafe {
                call!(
                    api,
                    HcclCreateSubCommConfig(parent, count, members, id, rank, c, comm)
                )
            }
        })?;
        *count += 1;
        Ok(Some(made))
    }

    fn members(&self, ranks: &[usize]) -> Result<Vec<u32>> {
        self.endpoint.check()?;
        if self.family.is_sub_group {
            let message = "HCCL cannot split a sub-group again; split the first group instead";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if ranks.is_empty() {
            return Err(Error::invalid("a group needs at least one rank"));
        }
        let mut seen = HashSet::new();
        let member = |&rank: &usize| match seen.insert(rank) {
            true => self.peer("the member", rank),
            false => Err(Error::invalid(format!(
                "rank {rank} is listed twice; list each member once"
            ))),
        };
        ranks.iter().map(member).collect()
    }
}
