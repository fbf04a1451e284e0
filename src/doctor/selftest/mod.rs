//! `doctor --selftest`: every feature against known answers.
//!
//! A feature adds a file with its `CASES`, and a line to [`FEATURES`].

mod asynchronous;
mod case;
mod collectives;
mod copies;
mod events;
mod graphs;
mod groups;
mod in_place;
mod lccl_ops;
mod memory;
mod messaging;
mod one_sided;
mod operators;
mod peer;
mod pipelines;
mod point_to_point;
mod supervisor;
mod timeouts;
mod worker;
mod worker_process;

use std::net::SocketAddr;

use hccl::Result;

use case::{Case, expect};

use crate::errors;
pub use peer::run_peer;
pub use supervisor::{Summary, run};
pub use worker::work;

/// Neighbouring cases on ranks share a communicator, which takes seconds to form on hardware.
const FEATURES: &[&[Case]] = &[
    memory::CASES,
    copies::CASES,
    events::CASES,
    collectives::CASES,
    in_place::CASES,
    point_to_point::CASES,
    groups::CASES,
    asynchronous::CASES,
    graphs::CASES,
    operators::CASES,
    one_sided::CASES,
    messaging::CASES,
    pipelines::CASES,
    lccl_ops::CASES,
];

const DEFAULT_RANKS: usize = 4;

#[derive(clap::Args)]
#[group(id = "selftest-options")]
pub struct Args {
    /// Also run every feature against known answers. The devices should be idle
    #[arg(long)]
    pub selftest: bool,

    /// Run only the cases whose names start with one of these, such as
    /// memory,collectives/all-reduce
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        requires = "selftest"
    )]
    only: Vec<String>,

    /// How many devices to test on [default: up to 4]
    #[arg(short = 'p', long, value_name = "N", requires = "selftest")]
    npus: Option<usize>,

    /// The time for all cases. No case gets more than a third of it [default: 720, or 55 on the
    /// mock]
    #[arg(long, value_name = "SECONDS", requires = "selftest")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: Option<u32>,

    /// Be the process that runs the cases, from this one on
    #[arg(long, hide = true, requires = "npus")]
    pub worker_from: Option<usize>,

    /// Be the second process of a case, and connect to the worker at this address
    #[arg(long, hide = true, requires = "peer_role")]
    pub peer_address: Option<SocketAddr>,

    /// Which case that is
    #[arg(long, hide = true, requires = "peer_address")]
    pub peer_role: Option<peer::PeerRole>,
}

impl Args {
    pub fn cases(&self) -> Result<Vec<&'static Case>> {
        let all = FEATURES.iter().copied().flatten();
        let picks = |start: &String, case: &Case| {
            case.name
                .starts_with(&start.trim().to_lowercase().replace('_', "-"))
        };
        if let Some(unknown) = self
            .only
            .iter()
            .find(|start| !all.clone().any(|case| picks(start, case)))
        {
            let names = Vec::from_iter(all.map(|case| case.name)).join(", ");
            return Err(errors::invalid(format!(
                "no case starts with {unknown:?}; there are {names}"
            )));
        }
        let is_picked = |case: &&Case| self.only.iter().any(|start| picks(start, case));
        Ok(all
            .filter(|case| self.only.is_empty() || is_picked(case))
            .collect())
    }

    pub fn ranks(&self, devices: usize) -> Result<usize> {
        match self.npus.unwrap_or(devices.min(DEFAULT_RANKS)) {
            ranks if (1..=devices).contains(&ranks) => Ok(ranks),
            ranks => Err(errors::invalid(format!(
                "-p is {ranks}, but this process sees {devices} device(s); give 1 to {devices}"
            ))),
        }
    }
}
