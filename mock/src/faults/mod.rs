//! Injected faults.
//!
//! A thread's own faults, from `hcclMockSetFaults`, replace those of `HCCL_MOCK_FAULT`. Streams and
//! communicators keep the faults under which they were made. The faults of
//! `hcclMockSetProcessFaults` replace all of those, and end for everything when they are cleared.

mod spec;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    ffi::c_char,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use cann_sys::*;
use parking_lot::Mutex;

use self::spec::{FaultKind, Rule};
use crate::{
    context::Context,
    entry::{Arg, Bind, In},
    error::{Fail, Result},
    platform::Release,
    settings::settings,
    stream::{Stream, Task},
};

/// Whether any fault was ever set. Until then, fault injection costs a call one atomic load.
static ANY_FAULT_SET: AtomicBool = AtomicBool::new(false);

static OF_PROCESS: Mutex<Option<Arc<Faults>>> = Mutex::new(None);

thread_local! {
    static OWN: RefCell<Option<Arc<Faults>>> = const { RefCell::new(None) };
    /// The C function that the thread is in.
    static CALL: Cell<(Library, &'static str)> = const { Cell::new((Library::Mock, "")) };
}

pub(crate) struct Faults {
    rules: Vec<Rule>,
    is_of_process: bool,
    /// How often each rule has matched, by rank or by device.
    matches: Mutex<HashMap<(usize, Option<u32>), i64>>,
}

pub(crate) fn install(api: &mut Api) {
    api.hcclMockSetFaults(|spec: *const c_char| {
        OWN.set(parse_argument(spec, false)?);
        Ok(())
    });
    api.hcclMockSetProcessFaults(|spec: *const c_char| {
        *OF_PROCESS.lock() = parse_argument(spec, true)?;
        Ok(())
    });
}

fn parse_argument(spec: *const c_char, is_of_process: bool) -> Result<Option<Arc<Faults>>> {
    let faults = In::from_c(spec).map(|spec: In<c_char>| Faults::new(&spec.text(), is_of_process));
    faults
        .transpose()
        .map_err(|problem| Fail::new(ACL_ERROR_INVALID_PARAM, problem))
}

/// Whether any fault was ever set in this process.
#[inline]
pub(crate) fn are_set() -> bool {
    ANY_FAULT_SET.load(Relaxed)
}

/// The faults that apply to this thread.
#[inline]
pub(crate) fn current() -> Option<Arc<Faults>> {
    if !are_set() {
        return None;
    }
    let own = OWN.try_with(|own| own.borrow().clone());
    in_force(
        own.ok()
            .flatten()
            .or_else(|| settings().faults.clone())
            .as_ref(),
    )
}

/// The faults that apply to something that was made under `kept`.
#[inline]
pub(crate) fn in_force(kept: Option<&Arc<Faults>>) -> Option<Arc<Faults>> {
    if !are_set() {
        return None;
    }
    let of_process = OF_PROCESS.lock().clone();
    of_process.or_else(|| match kept {
        Some(faults) if faults.is_of_process => settings().faults.clone(),
        _ => kept.cloned(),
    })
}

/// Runs as every C function that returns a code is entered.
#[inline]
pub(crate) fn inject(library: Library, call: &'static str) -> Result {
    if !are_set() {
        return Ok(());
    }
    apply_rules(library, call)
}

#[cold]
#[inline(never)]
fn apply_rules(library: Library, call: &'static str) -> Result {
    CALL.set((library, call));
    // A rank that fails to join must tell the others, so `inject_at_init` does it.
    let joins = call.starts_with("HcclCommInit") || call.starts_with("LcalCommInit");
    current().filter(|_| !joins).map_or(Ok(()), |faults| {
        faults.inject_at_call(None, |rule| rule.get("rank").is_none())
    })
}

/// Gives a thread of the mock's own the faults of the thread that it works for.
pub(crate) fn set_for_thread(faults: Option<Arc<Faults>>) {
    OWN.set(faults);
}

/// Runs in a call that enqueues nothing, once its rank is known.
pub(crate) fn inject_for_rank(rank: u32) -> Result {
    current().map_or(Ok(()), |faults| {
        faults.inject_at_call(Some(rank), |rule| rule.get("rank").is_some())
    })
}

/// Runs as a rank joins a group.
pub(crate) fn inject_at_init(rank: u32) -> Result {
    let Some(faults) = current() else {
        return Ok(());
    };
    faults.inject_at_call(Some(rank), |_| true)?;
    let Some((_, rule)) = faults
        .of(FaultKind::PortTaken)
        .find(|(_, rule)| rule.matches("rank", Some(rank)))
    else {
        return Ok(());
    };
    let port = rule.get("port").unwrap_or(16666);
    let (id, owner, variable) = match port {
        60000.. => ("EI0019", "host", "HCCL_IF_BASE_PORT"),
        _ => ("EI0020", "device", "HCCL_NPU_SOCKET_PORT_RANGE"),
    };
    let has_own_ids = settings().release >= Release::V9_0;
    let id = if has_own_ids { id } else { "EJ0003" };
    let message = format!("{id}: the {owner}'s port {port} is already bound; see {variable}");
    Err(Fail::hccl(
        HcclResult::HCCL_E_UNAVAIL,
        format!("{message} (injected)"),
    ))
}

/// Whether LCCL and one-sided links find the devices linked by PCIe.
pub(crate) fn links_are_pcie() -> bool {
    current().is_some_and(|faults| faults.of(FaultKind::Pcie).next().is_some())
}

/// Runs before an allocation that would bring a device's use to `total` bytes.
pub(crate) fn inject_at_allocation(device: u32, total: usize) -> Result {
    let applies = |faults: Arc<Faults>| {
        faults.of(FaultKind::OutOfMemory).any(|(index, rule)| {
            rule.matches("device", Some(device))
                && rule.get("bytes").is_none_or(|limit| total > limit as usize)
                && faults.is_nth(index, Some(device))
        })
    };
    if current().is_some_and(applies) {
        Err(Fail::new(
            ACL_ERROR_RT_MEMORY_ALLOCATION,
            "out of memory (injected)",
        ))
    } else {
        Ok(())
    }
}

impl Faults {
    pub(crate) fn parse(spec: &str) -> Result<Arc<Self>, String> {
        Self::new(spec, false)
    }

    fn new(spec: &str, is_of_process: bool) -> Result<Arc<Self>, String> {
        let rules = spec::parse(spec)?;
        ANY_FAULT_SET.store(true, Relaxed);
        Ok(Arc::new(Self {
            rules,
            is_of_process,
            matches: Mutex::default(),
        }))
    }

    fn of(&self, kind: FaultKind) -> impl Iterator<Item = (usize, &Rule)> {
        self.rules
            .iter()
            .enumerate()
            .filter(move |(_, rule)| rule.kind == kind)
    }

    /// Counts a match of a rule, and returns the count.
    fn count(&self, rule: usize, who: Option<u32>) -> i64 {
        *self
            .matches
            .lock()
            .entry((rule, who))
            .and_modify(|count| *count += 1)
            .or_insert(1)
    }

    /// Counts a match, and returns whether the rule fires. Without `nth`, it fires every time.
    fn is_nth(&self, rule: usize, who: Option<u32>) -> bool {
        self.rules[rule]
            .get("nth")
            .is_none_or(|nth| nth == self.count(rule, who))
    }

    /// Counts a match, and returns whether it is the nth or a later one.
    fn is_past_nth(&self, rule: usize, who: u32) -> bool {
        self.count(rule, Some(who)) >= self.rules[rule].get("nth").unwrap_or(1)
    }

    /// Applies those rules for the current C function that are `due`.
    fn inject_at_call(&self, rank: Option<u32>, due: impl Fn(&Rule) -> bool) -> Result {
        let (library, call) = CALL.get();
        let device = Context::selected().ok().map(|context| context.device);
        for (index, rule) in self.of(FaultKind::Delay).chain(self.of(FaultKind::Fail)) {
            let applies = rule.call == Some(call)
                && due(rule)
                && rule.matches("rank", rank)
                && rule.matches("device", device);
            if !(applies && self.is_nth(index, device)) {
                continue;
            }
            let usual = match library {
                Library::Hccl | Library::Hcomm | Library::Hccd => {
                    HcclResult::HCCL_E_INTERNAL.0 as i32
                }
                Library::Lcal => LCAL_ERROR_INTERNAL,
                Library::Nnopbase | Library::Opapi => ACLNN_ERR_INNER,
                _ => ACL_ERROR_RT_INTERNAL_ERROR,
            };
            match rule.time {
                Some(time) => thread::sleep(time),
                None => {
                    return Err(Fail::new(
                        rule.get("code").map_or(usual, |code| code as i32),
                        "an injected failure",
                    ));
                }
            }
        }
        Ok(())
    }

    /// Runs as `rank` enqueues an operation that `involves` some peers. It may fail the call or
    /// enqueue a delay. It returns the error, if any, with which the operation must fail when it
    /// runs.
    pub(crate) fn inject_at_operation(
        self: &Arc<Self>,
        stream: &Arc<Stream>,
        rank: u32,
        involves: impl Fn(u32) -> bool,
    ) -> Result<Option<Fail>> {
        let injected_on_entry = current().is_some();
        self.inject_at_call(Some(rank), |rule| {
            rule.get("rank").is_some() || !injected_on_entry
        })?;
        for (_, rule) in self
            .of(FaultKind::LinkDelay)
            .filter(|(_, rule)| rule.matches("rank", Some(rank)))
        {
            stream.submit(Task::Delay(rule.time.unwrap_or_default(), None))?;
        }
        if self
            .of(FaultKind::Lose)
            .any(|(index, rule)| rule.matches("rank", Some(rank)) && self.is_past_nth(index, rank))
        {
            return Ok(Some(Fail::new(
                ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
                format!("rank {rank} was lost (injected)"),
            )));
        }
        Ok(self.of(FaultKind::BreakLink).find_map(|(index, rule)| {
            let a = rule.get("rank")?;
            let b = rule.get("peer")?;
            let other = [(a, b), (b, a)]
                .into_iter()
                .find(|&(end, _)| end == i64::from(rank))?
                .1;
            let message = format!("the link between rank {a} and rank {b} is broken (injected)");
            (involves(other.try_into().ok()?) && self.is_past_nth(index, rank))
                .then(|| Fail::new(ACL_ERROR_RT_LINK_ERROR, message))
        }))
    }

    /// Runs as `rank` enqueues a put or a get. Returns whether to inject a memory fault.
    pub(crate) fn injects_memory_fault(&self, rank: u32) -> bool {
        self.of(FaultKind::MemoryFault)
            .any(|(index, rule)| rule.matches("rank", Some(rank)) && self.is_nth(index, Some(rank)))
    }

    /// A pause to put before the task at `position`. It depends on the seed and on nothing that
    /// varies between runs. `stream` tells a device's streams apart.
    pub(crate) fn jitter(&self, stream: u64, position: u64) -> Option<Duration> {
        let (_, rule) = self.of(FaultKind::Jitter).next()?;
        let mix = |state: u64, word: u64| {
            let mixed = (state ^ word)
                .wrapping_add(1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 29
        };
        let draw = [rule.get("seed").unwrap_or(0) as u64, stream, position, 0]
            .into_iter()
            .fold(0, mix);
        let fraction = (draw >> 11) as f64 / (1u64 << 53) as f64;
        (draw & 1 == 0).then(|| {
            rule.time
                .unwrap_or(Duration::from_millis(2))
                .mul_f64(fraction)
        })
    }

    /// A number for a new stream of `device`, for [`jitter`](Self::jitter).
    pub(crate) fn number_stream(&self, device: u32) -> u64 {
        u64::from(device) << 32 | self.count(usize::MAX, Some(device)) as u64
    }
}
