//! A decode step on a pipeline.

use std::{thread, time::Duration};

use hccl::{
    Comm, Config, Device,
    ReduceOp::Sum,
    Result, RootInfo, Secret, Splits, Stream,
    link::Link,
    pipeline::{Handle, Pipeline, Tiles, Windows, Write},
};

use crate::{ROUNDS, cost, rank};

const TURNS: usize = 40;

fn group_of(size: usize, device: Device) -> Result<Comm> {
    Comm::from_root_info(&RootInfo::new(device)?, 0, size, device, &Config::new())
}

/// Commits and waits for each turn, in each form of wait.
fn step<K>(pipeline: &Pipeline, stream: &Stream, task: &Handle<K>) -> Result<()> {
    for turn in 0..task.turns() {
        pipeline.commit(stream, task)?;
        match turn % 3 {
            0 => pipeline.wait(stream, task)?,
            1 => pipeline.wait_blocking(task)?,
            _ => pipeline.wait_async(task)?.wait()?,
        }
        pipeline.query(task)?;
    }
    pipeline.restart(task)
}

#[test]
fn a_warm_turn_allocates_nothing() -> Result<()> {
    let (comm, s) = rank();
    let alloc = || s.device().alloc::<f32>(16 * TURNS).map(|b| b.into_shared());
    let x = alloc()?;
    let y = alloc()?;
    let tiles = Tiles::new(2).with_repeat(TURNS);
    let splits = Splits::from_ranges((0..8).map(|r| 2 * r * TURNS..2 * r * TURNS + r % 3))?;

    let p = Pipeline::new(comm)?;
    let a = p.all_reduce(&x, &y, tiles, Sum)?;
    let b = p.all_gather(&x, &y, tiles)?;
    let c = p.reduce_scatter(&x, &y, tiles, Sum)?;
    let d = p.all_to_all(&x, &y, tiles)?;
    let e = p.all_to_all_v(&x, &splits, &y, &splits, TURNS)?;
    let (allocations, calls) = cost(|| {
        a.input(0)?;
        step(&p, &s, &a)?;
        step(&p, &s, &b)?;
        step(&p, &s, &c)?;
        step(&p, &s, &d)?;
        step(&p, &s, &e)?;
        s.synchronize()
    });
    assert_eq!(allocations, 0);
    assert!(calls > 5 * TURNS as u64 * ROUNDS);
    Ok(())
}

#[test]
fn nor_does_one_that_is_held_back_or_follows_another_pipeline() -> Result<()> {
    let (first, s) = rank();
    let second = group_of(8, s.device())?;
    let x = s.device().alloc::<f32>(TURNS)?.into_shared();
    let p = Pipeline::new(first)?;
    let q = Pipeline::new(second)?;
    let sum = |p: &Pipeline| p.all_reduce_in_place(&x, Tiles::new(1).with_repeat(TURNS), Sum);
    let early = sum(&p)?;
    let late = sum(&p)?;
    q.order_after(&late)?;
    let dependent = sum(&q)?;
    let decode = || {
        q.commit_all(&s, &dependent)?;
        (0..TURNS).try_for_each(|_| p.commit(&s, &late))?;
        (0..TURNS).try_for_each(|_| p.commit(&s, &early))?;
        for task in [&early, &late] {
            p.wait_all(&s, task)?;
            p.restart(task)?;
        }
        q.wait_all(&s, &dependent)?;
        q.order_after(&late)?;
        q.restart(&dependent)?;
        s.synchronize()
    };
    decode()?;
    assert_eq!(cost(decode).0, 0);
    Ok(())
}

#[test]
fn nor_does_a_step_to_64_peers() -> Result<()> {
    let (_, s) = rank();
    let device = s.device();
    let splits = Splits::new([1; 128])?;
    let comm = group_of(128, device)?;
    let x = device.alloc::<f32>(128)?;
    let y = device.alloc::<f32>(128)?;
    let p = Pipeline::builder().with_step_size(64).build(comm)?;
    let task = p.all_to_all_v(&x.into(), &splits, &y.into(), &splits, 1)?;
    let (allocations, _) = cost(|| {
        for step in p.destinations(&task)? {
            step.ranks()
                .try_for_each(|peer| task.input_for(0, peer).map(drop))?;
            p.commit(&s, &task)?;
        }
        for step in p.sources(&s, &task)? {
            step?
                .ranks()
                .try_for_each(|peer| task.output_from(0, peer).map(drop))?;
        }
        p.restart(&task)?;
        s.synchronize()
    });
    assert_eq!(allocations, 0);
    Ok(())
}

#[test]
fn nor_does_a_one_sided_batch() -> Result<()> {
    let (comm, s) = rank();
    let (_, peer) = rank();
    let ours = Windows::new(&s, 64)?;
    let theirs = Windows::new(&peer, 64)?;
    let host = theirs.expose(Link::builder(peer.device()))?;
    let listener = host.listen("127.0.0.1:0", &Secret::waived())?;
    let address = listener.local_addr();
    let accepting = thread::spawn(move || listener.accept(Duration::from_secs(60)));
    let caller = ours.expose(Link::builder(s.device()))?;
    let link = caller.connect(address, &Secret::waived())?;
    let _far_end = accepting.join().unwrap()?;

    let builder = Pipeline::builder().with_windows(ours).with_link(1, link);
    let p = builder.build(comm)?;
    let writes =
        Vec::from_iter((0..64).map(|byte| Write::new(byte..byte + 1, byte % 2, 63 - byte)));
    let batch = p.batch_write(&s, 0, &writes)?;
    let (allocations, _) = cost(|| {
        p.wait(&s, &batch)?;
        s.synchronize()?;
        p.restart(&batch)?;
        p.commit(&s, &batch)
    });
    assert_eq!(allocations, 0);
    Ok(())
}
