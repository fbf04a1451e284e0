//! Random programs with one fault or abort, whose observers are compared with a model.
//!
//! No observer may say Ok of lost work, and what it says Ok of has the right value. In the default
//! mode, none may fail for unrelated work. Work behind a loss on its own device fails without
//! waiting for its deadline. `HCCL_TEST_LONG=1` runs many more programs.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use hccl::{
    Comm, Config, Device, Error, Event, Result, SharedBuffer, link::Transfer, pipeline::Pipeline,
};
use pollster::block_on;

use crate::{
    fixture::*,
    model::{Cell, Dependencies, Expected, Model},
    program::{Observable, Program, Rank, UNWRITTEN},
};

/// The deadline of a wait for work that may be stuck behind the loss.
const STUCK_TIMEOUT: Duration = Duration::from_millis(10);
/// What the mock leaves in the destination of work that failed halfway.
const POISON: i32 = -1;

/// Reads a rank's memory with no wait, and with no call that could learn of a failure.
fn peek(memory: &SharedBuffer<i32>, index: usize) -> i32 {
    let mut value = 0;
    let to = (&raw mut value).cast();
    let from = memory.as_raw().wrapping_byte_add(4 * index);
    let direction = cann_sys::aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_HOST;
    // SAFETY: both addresses hold one element.
    let copy = || Ok(unsafe { api().aclrtMemcpy.unwrap()(to, 4, from, 4, direction) });
    assert_eq!(memory.device().with_context(copy).unwrap(), 0);
    value
}

/// Polls `query` until it is true, or fails after `timeout`.
fn within(timeout: Duration, mut query: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    until(|| match query()? {
        false if start.elapsed() > timeout => Err(Error::other("it is still running")),
        is_complete => Ok(is_complete),
    })
}

fn await_event(event: &Event, how: usize, timeout: Duration) -> Result<()> {
    match how {
        0 => event.synchronize_timeout(timeout),
        1 => within(timeout, || event.query()),
        _ => block_on(event.into_future().with_timeout(timeout)),
    }
}

fn await_transfer(transfer: Transfer, how: usize, timeout: Duration) -> Result<()> {
    match how {
        0 => transfer.with_timeout(timeout).wait(),
        1 => within(timeout, || transfer.query()),
        _ => block_on(transfer.with_timeout(timeout)),
    }
}

fn deadline(expectation: Expected) -> Duration {
    match expectation {
        Expected::Unrelated => TIMEOUT / 2,
        Expected::Either | Expected::Lost => STUCK_TIMEOUT,
    }
}

/// Compares an observer's answer with the model.
#[track_caller]
fn check_outcome<T>(what: &str, expectation: Expected, outcome: Result<T>) -> Option<T> {
    match (expectation, &outcome) {
        (Expected::Lost, Ok(_)) => panic!("{what} said Ok of lost work"),
        (Expected::Unrelated, Err(error)) if !is_hardware() => {
            panic!("{what} failed for unrelated work: {error:?}")
        }
        _ => outcome.ok(),
    }
}

/// Asks one observable. `heard` has the notifications that have been read.
fn observe(program: &mut Program, observable: Observable, past: Dependencies, heard: &mut Vec<u8>) {
    let expectation = program.model.expectation(past);
    let is_known_here = past.follows_local_loss;
    let timeout = deadline(if is_known_here {
        Expected::Unrelated
    } else {
        expectation
    });
    let start = Instant::now();
    let how = program.random.below(3);
    let ranks = &program.ranks;
    for (stream, _) in ranks.iter().flat_map(|rank| &rank.streams) {
        stream.set_timeout(timeout);
    }
    let read = |cell: Cell| Some((cell, peek(&ranks[cell.rank].memory, cell.index)));
    let (what, outcome) = match observable {
        Observable::Refusal(error) => ("a call", Err(error)),
        Observable::Event(event, cell) => {
            let outcome = await_event(&event, how, timeout);
            ("an event", outcome.map(|()| cell.and_then(read)))
        }
        Observable::Pinned(pinned, cell) => {
            let outcome = pinned.as_slice().map(|slice| Some((cell, slice[0])));
            ("a pinned slice", outcome)
        }
        Observable::Transfer(transfer, cell) => {
            let outcome = await_transfer(transfer, how, timeout);
            ("a transfer", outcome.map(|()| read(cell)))
        }
        Observable::Notification(cell) => {
            let outcome = within(timeout, || {
                if !heard.contains(&(cell.index as u8)) {
                    heard.extend(program.link.1.try_notification()?.unwrap_or_default());
                }
                Ok(heard.contains(&(cell.index as u8)))
            });
            ("a notification", outcome.map(|()| read(cell)))
        }
        Observable::Turn(task, cell) => {
            let pipeline = &ranks[cell.rank].pipeline;
            let query = || within(timeout, || Ok(pipeline.query(&task)? == 1));
            let outcome = match how {
                // The pipeline's own deadline is too short for work that must not time out.
                0 if timeout == STUCK_TIMEOUT => pipeline.wait_blocking(&task),
                0 | 1 => query(),
                _ => pipeline
                    .wait_async(&task)
                    .and_then(|turn| block_on(turn.with_timeout(timeout))),
            };
            ("a pipeline's turn", outcome.map(|()| read(cell)))
        }
        Observable::WaitedTurn(task, cell) => {
            let outcome = within(timeout, || Ok(ranks[cell.rank].pipeline.query(&task)? == 1));
            (
                "a turn that a stream waits for",
                outcome.map(|()| read(cell)),
            )
        }
        Observable::Stream(rank, index) => {
            let stream = &ranks[rank].streams[index].0;
            let cell = *program.model.readable(rank, past).last().unwrap();
            let download = || stream.download(&ranks[rank].memory.slice(cell.index..=cell.index)?);
            let outcome = match how {
                0 => download().map(|values| Some((cell, values[0]))),
                1 => within(timeout, || stream.query()).map(|()| read(cell)),
                _ => stream.completion().and_then(block_on).map(|()| read(cell)),
            };
            ("a stream", outcome)
        }
    };
    let what = format!("{what} (way {how}, behind {:x?})", past.required);
    let has_timed_out = start.elapsed() >= timeout;
    assert!(
        !(is_known_here && has_timed_out),
        "{what} was never told of the loss"
    );
    if let Some(Some((cell, found))) = check_outcome(&what, expectation, outcome) {
        assert_eq!(found, cell.value, "{what} said Ok of a wrong {cell:?}");
    }
}

fn observe_all(program: &mut Program) {
    let mut observables = std::mem::take(&mut program.observables);
    for last in 1..observables.len() {
        observables.swap(last, program.random.below(last + 1));
    }
    // A wait that runs out ends links and communicators, and with them work that would have
    // finished. So all unrelated work has an observer, and those go first.
    if !is_hardware() {
        observables
            .sort_by_key(|(_, past)| program.model.expectation(*past) != Expected::Unrelated);
    }
    let mut heard = Vec::new();
    for (observable, past) in observables {
        observe(program, observable, past, &mut heard);
    }
}

/// The pipeline's own deadline is too short for work that must not time out.
fn finalize(pipeline: Pipeline<Comm>, expectation: Expected) -> Result<()> {
    if expectation != Expected::Unrelated || is_hardware() {
        return pipeline.finalize().map(drop);
    }
    let finalizing = pipeline.finalize_async()?;
    within(deadline(expectation), || finalizing.query())?;
    finalizing.wait().map(drop)
}

/// Closes everything side by side, since each failed stream takes a while. Gives the model back.
fn close_all(program: Program) -> Model {
    let model = program.model;
    let (near, far) = program.link;
    thread::scope(|scope| {
        let link_fate = model.expectation(program.link_past);
        scope.spawn(move || check_outcome("a link's close", link_fate, near.close()));
        for Rank {
            streams,
            pipeline,
            comm,
            ..
        } in program.ranks
        {
            let expectation = model.expectation(program.pipeline_past);
            scope.spawn(move || {
                let outcome = finalize(pipeline, expectation);
                check_outcome("finalize", expectation, outcome)
            });
            for (stream, past) in streams {
                let expectation = model.expectation(past);
                stream.set_timeout(deadline(expectation));
                scope.spawn(move || check_outcome("a stream's close", expectation, stream.close()));
            }
            scope.spawn(move || drop(comm));
        }
    });
    drop(far);
    model
}

/// Prints the program if the test fails.
struct Listing(u64, Vec<String>);

impl Drop for Listing {
    fn drop(&mut self) {
        if thread::panicking() {
            let mode = env::var("HCCL_MOCK_MODE").unwrap();
            eprintln!("seed {} in {mode} mode:\n{}", self.0, self.1.join("\n"));
        }
    }
}

/// Returns how many of its cells have each [`Expected`].
fn check_program(seed: u64, devices: [Device; 2]) -> Result<[usize; 3]> {
    let mut program = Program::new(seed, devices)?;
    program.run()?;
    let _listing = Listing(seed, program.log.clone());
    let memories = [0, 1].map(|rank| program.ranks[rank].memory.clone());
    observe_all(&mut program);
    let model = close_all(program);
    let mut counts = [0; 3];
    for &(cell, past) in &model.cells {
        let found = peek(&memories[cell.rank], cell.index);
        let expectation = model.expectation(past);
        let is_right = found == cell.value && expectation != Expected::Lost;
        let is_empty = found == UNWRITTEN || found == POISON;
        assert!(
            is_right || is_empty,
            "{cell:?} is {expectation:?}, and holds {found}"
        );
        counts[expectation as usize] += 1;
    }
    Ok(counts)
}

/// Runs the programs in four threads, each with two devices of its own.
fn for_seeds<R: Send>(count: u64, check: impl Fn(u64, [Device; 2]) -> R + Sync) -> Vec<R> {
    let count = count
        * if env::var_os("HCCL_TEST_LONG").is_some() {
            20
        } else {
            1
        };
    let run = |worker: usize| {
        let devices = [0, 1].map(|rank| Device::new(2 * worker + rank).unwrap());
        Vec::from_iter(
            (worker as u64..count)
                .step_by(4)
                .map(|seed| check(seed, devices)),
        )
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|worker| scope.spawn(move || run(worker)));
        Vec::from_iter(
            threads
                .into_iter()
                .flat_map(|worker| worker.join().unwrap()),
        )
    })
}

#[test]
fn observers_of_random_programs_agree_with_the_model() {
    in_both_modes(|| {
        let counts = for_seeds(40, |seed, devices| check_program(seed, devices).unwrap());
        for expectation in [Expected::Unrelated, Expected::Lost] {
            let cells: usize = counts
                .iter()
                .map(|counts| counts[expectation as usize])
                .sum();
            assert!(
                cells > 2 * counts.len(),
                "only {cells} cells were {expectation:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn spawn_fails_for_a_random_program_whose_fault_nobody_observed() {
    in_both_modes(|| {
        let checked = for_seeds(16, |seed, devices| {
            let is_untold = std::sync::OnceLock::new();
            let outcome = hccl::spawn_with(&devices[..1], &Config::new(), |_| {
                let mut program = Program::new(seed, devices).unwrap();
                program.run().unwrap();
                let is_refusal = |(observable, _): &_| matches!(observable, Observable::Refusal(_));
                let is_told =
                    program.loss == Loss::Abort || program.observables.iter().any(is_refusal);
                is_untold.set(!is_told).unwrap();
                let streams = program
                    .ranks
                    .iter_mut()
                    .flat_map(|rank| rank.streams.drain(..));
                thread::scope(|scope| {
                    for (stream, _) in streams {
                        stream.set_timeout(5 * SHORT_TIMEOUT);
                        scope.spawn(move || drop(stream));
                    }
                });
                Ok(())
            });
            let is_untold = *is_untold.get().unwrap();
            if is_untold {
                assert!(outcome.is_err(), "seed {seed}");
            }
            is_untold
        });
        assert!(checked.contains(&true));
        Ok(())
    });
}
