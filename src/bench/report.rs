//! The table or the JSON lines, and the progress bar.

use std::io::{self, Write};

use hccl::{Backend, Error, Result, Runtime};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::{names::Named, plan::Plan};
use crate::{errors, json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Success,
    Failed,
    Skipped,
}

impl Check {
    fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        }
    }
}

#[derive(Serialize)]
struct JsonRow {
    op: String,
    bytes: usize,
    ranks: usize,
    time_us: f64,
    alg_gbps: f64,
    bus_gbps: f64,
    check: &'static str,
    backend: String,
    lib: String,
    dtype: String,
    pipelined: bool,
    refill: bool,
    version: u32,
}

pub struct Report<'a> {
    plan: &'a Plan<'a>,
    runtime: &'static Runtime,
    /// Drawn only on a terminal.
    bar: ProgressBar,
    /// Printed with the first row, so that a run that fails at once prints only its error.
    heading: Option<String>,
}

impl<'a> Report<'a> {
    pub fn new(plan: &'a Plan<'a>) -> Result<Self> {
        let runtime = Runtime::get()?;
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} sizes, {elapsed}");
        let bar = ProgressBar::new(plan.sizes.len() as u64)
            .with_style(style.map_err(Error::other)?)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        Ok(Self {
            plan,
            runtime,
            bar,
            heading: Some(heading(plan, runtime)),
        })
    }

    pub fn add(&mut self, bytes: usize, seconds: f64, check: Check) -> Result<()> {
        let Plan { args, ranks, .. } = *self.plan;
        let time_us = seconds * 1e6;
        // A device's clock may not tell two close events apart.
        let alg_gbps = if seconds > 0.0 {
            bytes as f64 / seconds / 1e9
        } else {
            0.0
        };
        let bus_gbps = alg_gbps * args.op.bus_factor(ranks);
        let check = check.name();
        let text = if args.json {
            json::to_line(&JsonRow {
                op: args.op.name(),
                bytes,
                ranks,
                time_us,
                alg_gbps,
                bus_gbps,
                check,
                backend: self.runtime.backend().to_string(),
                lib: args.lib.name(),
                dtype: args.datatype.to_string(),
                pipelined: args.timing.pipelined,
                refill: args.timing.refill,
                version: 1,
            })
        } else {
            let heading = self.heading.take().unwrap_or_default();
            format!(
                "{heading}{bytes:>12} {time_us:>12.2} {alg_gbps:>10.3} {bus_gbps:>10.3}  {check}"
            )
        };
        self.bar.inc(1);
        self.bar
            .suspend(|| writeln!(io::stdout(), "{text}"))
            .map_err(|error| errors::io("printing the results", error))
    }
}

fn heading(plan: &Plan<'_>, runtime: &Runtime) -> String {
    let Plan { args, ranks, .. } = *plan;
    let mut what = vec![args.op.name(), args.datatype.to_string()];
    what.extend(args.op.reduces().then(|| args.reduction.name()));
    what.extend(args.op.has_root().then(|| format!("root {}", args.root)));
    let unit = if args.ranks.threads {
        "thread"
    } else {
        "process"
    };
    what.push(format!("{ranks} rank(s), a {unit} each"));
    what.push(args.lib.name().to_uppercase());

    let soc = runtime.soc_name().unwrap_or("an unknown chip");
    let release = runtime.release().unwrap_or("of an unknown release");
    let backend = match runtime.backend() {
        Backend::Mock => format!("mock, playing {soc}; these times are the CPU's, not an NPU's"),
        other => format!("{other}, {soc}, CANN {release}"),
    };
    let method = if args.timing.pipelined {
        "mean of calls queued back to back"
    } else {
        "median of enqueue plus synchronize"
    };
    let way = if args.op.transfers_per_call() > 1.0 {
        ", one way"
    } else {
        ""
    };
    let refill = if args.timing.refill {
        ", with a refill of the input"
    } else {
        ""
    };
    format!(
        "# {}\n# backend: {backend}\n# time: {method}{refill}{way}, on the slowest rank\n\
         {:>12} {:>12} {:>10} {:>10}  check\n",
        what.join(", "),
        "bytes",
        "time (us)",
        "alg GB/s",
        "bus GB/s"
    )
}
