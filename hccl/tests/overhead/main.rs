//! What a warm call costs, against a library whose calls do nothing.

mod counts;
mod decode;
mod idle;
mod link;
mod linked;
mod pipeline;

use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering},
};

use hccl::{
    Comm, Config, CountMatrix, Device, ReduceOp::Sum, Result, RootInfo, SendRecv, Splits, Stream,
};

/// Gives the number of vendor calls that this thread has made.
static VENDOR_CALLS: LazyLock<extern "C" fn() -> u64> = LazyLock::new(|| {
    idle::load(&["-DPER_THREAD"]);
    counts::call_counter(b"idle_calls")
});

const ROUNDS: u64 = 100;

/// The heap allocations and vendor calls of `ROUNDS` calls, after one to warm up.
fn cost(mut call: impl FnMut() -> Result<()>) -> (u64, u64) {
    call().unwrap();
    let allocations = counts::allocations();
    let calls = VENDOR_CALLS();
    (0..ROUNDS).for_each(|_| call().unwrap());
    (counts::allocations() - allocations, VENDOR_CALLS() - calls)
}

/// A device of the test's own. Another test's init would empty its pool, and a thread that waits for
/// its lock may allocate.
fn device() -> Device {
    LazyLock::force(&VENDOR_CALLS);
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    Device::new(TAKEN.fetch_add(1, Ordering::Relaxed)).unwrap()
}

/// Rank 0 of 8.
fn rank() -> (Comm, Stream) {
    let device = device();
    let root = RootInfo::new(device).unwrap();
    let comm = Comm::from_root_info(&root, 0, 8, device, &Config::new()).unwrap();
    (comm, device.new_stream().unwrap())
}

#[test]
fn the_counters_count() {
    let (comm, _) = rank();
    let (allocations, calls) = cost(|| comm.device().alloc::<f32>(1).map(drop));
    assert!(allocations >= ROUNDS && calls >= 2 * ROUNDS);
}

#[test]
fn a_warm_collective_allocates_nothing_and_makes_one_call_beside_its_own() -> Result<()> {
    let (comm, stream) = rank();
    let (s, alloc) = (&stream, |len| comm.device().alloc::<f32>(len));
    let x = alloc(64)?;
    let mut y = alloc(64)?;
    let mut part = alloc(8)?;
    let splits = Splits::new([8; 8])?;
    let matrix = CountMatrix::new(8, [8; 64])?;
    let check = |name: &str, own: u64, call: &mut dyn FnMut() -> Result<()>| {
        assert_eq!(cost(&mut *call), (0, (own + 1) * ROUNDS), "{name}");
        let (allocations, _) = cost(|| call().and_then(|()| s.synchronize()));
        assert_eq!(allocations, 0, "{name}, with a synchronize");
    };
    check("all-reduce", 1, &mut || comm.all_reduce(s, &x, &mut y, Sum));
    check("all-reduce of views", 1, &mut || {
        comm.all_reduce(s, &x.slice(3..9)?, &mut y.slice_mut(..6)?, Sum)
    });
    check("all-reduce by the trait", 1, &mut || {
        hccl::Collectives::all_reduce(&comm, s, &x, &mut y, Sum)
    });
    check("all-reduce in place", 1, &mut || {
        comm.all_reduce_in_place(s, &mut y, Sum)
    });
    check("reduce", 1, &mut || comm.reduce(s, &x, &mut y, Sum, 0));
    check("reduce in place", 1, &mut || {
        comm.reduce_in_place(s, &mut y, Sum, 0)
    });
    check("broadcast", 1, &mut || comm.broadcast(s, &mut y, 0));
    check("scatter", 1, &mut || comm.scatter(s, &x, &mut part, 0));
    check("gather", 1, &mut || comm.gather(s, &part, &mut y, 1));
    check("gather on the root, a batch and a copy", 2, &mut || {
        comm.gather(s, &part, &mut y, 0)
    });
    check("all-gather", 1, &mut || comm.all_gather(s, &part, &mut y));
    check("all-gather in place", 1, &mut || {
        comm.all_gather_in_place(s, &mut y)
    });
    check("all-gather-v", 1, &mut || {
        comm.all_gather_v(s, &part, &mut y, &splits)
    });
    check("reduce-scatter", 1, &mut || {
        comm.reduce_scatter(s, &x, &mut part, Sum)
    });
    check("reduce-scatter in place", 1, &mut || {
        comm.reduce_scatter_in_place(s, &mut y, Sum)
    });
    check("reduce-scatter-v", 1, &mut || {
        comm.reduce_scatter_v(s, &x, &splits, &mut part, Sum)
    });
    check("all-to-all", 1, &mut || comm.all_to_all(s, &x, &mut y));
    check("all-to-all-v", 1, &mut || {
        comm.all_to_all_v(s, &x, &splits, &mut y, &splits)
    });
    check("all-to-all-vc", 1, &mut || {
        comm.all_to_all_vc(s, &x, &mut y, &matrix)
    });
    check("send", 1, &mut || comm.send(s, &x, 1));
    check("recv", 1, &mut || comm.recv(s, &mut y, 1));
    check("a batch", 1, &mut || {
        comm.send_recv(s, &[SendRecv::send(&x, 1), SendRecv::recv(&mut y, 7)])
    });
    check("a batch for each send to one peer", 3, &mut || {
        let [a, b] = [1, 2].map(|peer| {
            let x = &x;
            move || SendRecv::send(x, peer)
        });
        comm.send_recv(s, &[a(), a(), b(), SendRecv::recv(&mut y, 1), a(), b()])
    });
    check("barrier", 1, &mut || comm.barrier(s));
    Ok(())
}

#[test]
fn a_stream_whose_handle_was_lent_also_asks_whether_it_is_being_captured() {
    let lenders: [fn(&Stream); 2] = [
        |stream| assert!(!stream.as_raw().is_null()),
        |stream| stream.enqueue(&[], |_| Ok(())).unwrap(),
    ];
    let (comm, _) = rank();
    for lend in lenders {
        let stream = comm.device().new_stream().unwrap();
        lend(&stream);
        assert_eq!(cost(|| comm.barrier(&stream)), (0, 3 * ROUNDS));
    }
}

#[test]
fn a_warm_allocation_calls_neither_the_vendor_nor_the_heap() -> Result<()> {
    let (comm, stream) = rank();
    assert_eq!(cost(|| stream.alloc::<f32>(64).map(drop)), (0, 0));
    let step = || {
        let mut x = stream.alloc::<f32>(64)?;
        for len in [100, 1 << 20, 7, 5000] {
            let mut workspace = stream.alloc::<f32>(len)?;
            comm.all_reduce_in_place(&stream, &mut workspace, Sum)?;
            let mut y = stream.alloc::<f32>(64)?;
            comm.all_reduce(&stream, &x, &mut y, Sum)?;
            x = y;
        }
        Ok(())
    };
    step()?;
    // Each collective makes two calls.
    assert_eq!(cost(step), (0, 8 * 2 * ROUNDS));
    assert_eq!(cost(|| step().and_then(|()| stream.synchronize())).0, 0);
    Ok(())
}

#[test]
fn a_warm_decode_step_allocates_nothing_and_adds_one_call_to_each_operator() -> Result<()> {
    let (comm, stream) = rank();
    let mut model = decode::Model::new(comm.device())?;
    model.step(&comm, &stream)?;
    let segments = comm.device().pool_stats().vendor_allocations;
    let (allocations, calls) = cost(|| model.step(&comm, &stream));
    assert_eq!(allocations, 0);
    assert_eq!(comm.device().pool_stats().vendor_allocations, segments);
    // An operator has two phases, and three descriptors to make and destroy.
    let own = 8 * decode::OPERATORS + decode::ALL_REDUCES + 1;
    // Each asks for the context.
    let added = decode::OPERATORS + decode::ALL_REDUCES + 1;
    assert_eq!(calls, (own + added) as u64 * ROUNDS);
    Ok(())
}
