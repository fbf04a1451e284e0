//! Groups within a group.

use std::collections::{HashMap, HashSet};

use acl::{
    call,
    internal::{Group, prelude::*},
};
use parking_lot::Mutex;

use super::{
    Comm, Config, Identity, Origin,
    config::AI_CPU_NAME_BYTES,
    names::{Request, Source},
    servers::check_super_pods,
};
use crate::{
    Error, ErrorKind, Result,
    internal::{RankInfo, digest},
};

/// What a communicator needs in order to make sub-groups.
pub(super) struct SubGroups {
    is_sub_group: bool,
    /// Its name in the record of names, unless it is foreign.
    name: Option<String>,
    /// How many sub-groups have been made with each fingerprint. A failed call does not count,
    /// since it may fail on one member only. It is held while one is made.
    made: Mutex<HashMap<u64, u64>>,
    /// By rank, if a rank table names them.
    pub(super) super_pods: Vec<String>,
}

impl SubGroups {
    pub(super) fn is_sub_group(&self) -> bool {
        self.is_sub_group
    }

    pub(super) fn new(is_sub_group: bool, name: Option<String>) -> Self {
        Self {
            is_sub_group,
            name,
            made: Mutex::default(),
            super_pods: Vec::new(),
        }
    }
}

impl Comm {
    /// Makes a communicator of some of the ranks, in which `ranks[i]` is rank `i`.
    ///
    /// Every member must call it with the same list and name. Other ranks need not, and get `None`.
    /// It takes device memory of its own (see [`Config::with_buffer_mb`]), and cannot be split
    /// again.
    ///
    /// It does not wait for the other members, and may fail on one alone. A member's nth successful
    /// call with a list and name joins the nth of the others, so a failed call can be repeated.
    ///
    /// # Errors
    /// - `InvalidInput`: `ranks` is empty, repeats a rank, or has one that the group lacks; or the
    ///   members on this server are not next to each other in it; or on an Atlas A2 server, one on
    ///   cards 8 to 15 comes before one on cards 0 to 7.
    /// - `Unsupported`: this is a sub-group itself; or, with CANN 8.5 or 9.0, its rank table has
    ///   the members in several super pods.
    /// - Any other kind: this communicator is poisoned, or the init failed as in
    ///   [`from_root_info`](Self::from_root_info).
    ///
    /// # Examples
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
            .map_err(|error| self.state.tag_error(error.in_call("sub_group")))?;
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank()) else {
            return Ok(None);
        };
        check_super_pods(&self.sub_groups.super_pods, ranks)
            .map_err(|error| self.state.tag_error(error.in_call("sub_group")))?;
        config.to_c()?;
        let info = RankInfo::new(self.device(), rank, ranks.len(), config.timeout()?)?;
        let mut counts = self
            .sub_groups
            .made
            .try_lock_for(info.timeout)
            .ok_or_else(|| {
                let message = "another thread is still making a sub-group of this communicator";
                let error = Error::new(ErrorKind::Timeout, message).in_call("sub_group");
                self.state.tag_error(config.name_timeout(error))
            })?;
        let fingerprint = digest(format!("{members:?} {:?}", config.name));
        let count = counts.entry(fingerprint).or_default();
        // All members agree on it without talking, whatever other groups each has made. The high
        // bit keeps it from 0xffffffff, which stands for no group.
        let id = fingerprint.wrapping_add(*count + 1) | 1 << 63;
        let identity = self.sub_group_identity(ranks, config, id);
        let config = &self.with_short_name(config, id)?;
        let name = match (&config.name, &self.sub_groups.name) {
            (Some(name), _) => name.clone(),
            (None, Some(parent)) => format!("{parent}_sub_{id}"),
            (None, None) => format!("{}_sub_{id}", self.name()?),
        };
        let request = Request::new(name, Source::Local);
        let api = self.device().api();
        let parent = self.raw;
        let what = "HcclCreateSubCommConfig";
        let mut made = Comm::init(
            info,
            what,
            config,
            request,
            None,
            identity,
            move |c, comm| {
                let count = members.len() as u32;
                let members = members.as_mut_ptr();
                let parent = &mut parent.raw();
                let rank = rank as u32;
                // SAFETY: `identity` keeps the parent, `members` holds `count`, and the rest is
                // valid.
                unsafe {
                    call!(
                        api,
                        HcclCreateSubCommConfig(parent, count, members, id, rank, c, comm)
                    )
                }
            },
        )?;
        *count += 1;
        made.rules.inherit(self.rules);
        if let Some(watch) = self.watch.get() {
            watch.add(&made.state);
            made.join_watch(Some(watch.clone()));
        }
        Ok(Some(made))
    }

    /// A sub-group with no name is called by its first ranks in errors and logs.
    fn sub_group_identity(&self, ranks: &[usize], config: &Config, id: u64) -> Identity {
        let parent = self.state.group();
        let name = config.name.clone().unwrap_or_else(|| match ranks {
            [a, b, .., z] if ranks.len() > 4 => format!("{}[{a}, {b}, .., {z}]", parent.name),
            _ => format!("{}{ranks:?}", parent.name),
        });
        let id = digest(format!("{} {id}", parent.id));
        Identity {
            origin: Origin::SubGroup {
                parent: self.state.clone(),
            },
            group: Group {
                job: parent.job,
                job_ranks: ranks.to_vec(),
                ..Group::new(parent.library, id, name, ranks.len())
            },
        }
    }

    /// HCCL names a sub-group `PARENT_sub_ID`, and fails its first call if that is too long. Such a
    /// sub-group is given that name with the parent's part shortened.
    fn with_short_name(&self, config: &Config, id: u64) -> Result<Config> {
        if config.name.is_some() {
            return Ok(config.clone());
        }
        let parent = self.name()?;
        let suffix = format!("_sub_{id}");
        let longest = AI_CPU_NAME_BYTES;
        if parent.len() + suffix.len() <= longest {
            return Ok(config.clone());
        }
        // The digest tells apart parents whose names begin alike.
        let suffix = format!("_{:016x}{suffix}", digest(&parent));
        let start = &parent[..parent.floor_char_boundary(longest - suffix.len())];
        Ok(config.clone().with_name(format!("{start}{suffix}")))
    }

    fn members(&self, ranks: &[usize]) -> Result<Vec<u32>> {
        self.state.check()?;
        if self.sub_groups.is_sub_group {
            let message = "HCCL cannot split a sub-group again; split the first group instead";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if ranks.is_empty() {
            return Err(Error::invalid("a group needs at least one rank"));
        }
        let mut seen = HashSet::new();
        let member = |&rank: &usize| {
            if seen.insert(rank) {
                self.peer("the member", rank)
            } else {
                Err(Error::invalid(format!(
                    "rank {rank} is listed twice; list each member once"
                )))
            }
        };
        ranks.iter().map(member).collect()
    }
}
