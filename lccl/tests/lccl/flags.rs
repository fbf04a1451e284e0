//! The mock fails a kernel that would take something else for its flag. The offsets here are those
//! at which LCCL's own kernels read and write.

use hccl::{ErrorKind::Vendor, Result, testing::inject_faults};
use lccl::Kernel::{self, *};
use test_support::assert_fails;

use crate::{
    chips::{A2, B2C, SIXTEEN},
    fixture::*,
    numbers::*,
};

const KIB: usize = 1 << 10;
const TAKEN: &str = "it is call 3, and takes that value for a flag";

type Call = (Kernel, usize);

/// Makes `first` call 1, on data that repeats `word`, and `third` the next in the same half.
fn run(size: usize, first: Call, word: i64, third: Call) -> Result<Vec<()>> {
    try_ranks(size, |lccl, stream| {
        set_host_count(lccl, 1);
        call_in_c(lccl, stream, first, word)?;
        skip_in_c(lccl, stream)?;
        call_in_c(lccl, stream, third, 0)
    })
}

/// The kernel of `call` waits for its number, shifted by `shift`, where a broadcast has its data.
#[track_caller]
fn assert_takes_data(size: usize, call: Call, shift: u32) {
    let outcome = run(size, (Broadcast, 4 * KIB), 3 << shift, call);
    assert_fails(outcome, Vendor, TAKEN);
}

/// The kernel of `call` takes the flags that it has left under the same number.
#[track_caller]
fn assert_takes_old_flags(size: usize, call: Call) {
    let outcome = try_ranks(size, |lccl, stream| {
        for _ in 0..2 {
            set_host_count(lccl, 3);
            call_in_c(lccl, stream, call, 0)?;
            skip_in_c(lccl, stream)?;
        }
        Ok(())
    });
    assert_fails(outcome, Vendor, TAKEN);
}

#[test]
fn kernels_take_data_for_their_flags() {
    assert_takes_data(4, (AllReduce, 256), 0);
    assert_takes_data(3, (AllReduce, 2 * MIB), 20);
    assert_takes_data(2, (AllReduce, 256), 20);
    assert_takes_data(4, (ReduceScatter, 256), 0);
    assert_takes_data(4, (ReduceScatter, 264 * KIB), 32);
    assert_takes_data(2, (QuantizedAllReduce, 520 * KIB), 32);
    assert_takes_data(2, (AllToAll, MIB + 128), 32);
    let _fault = inject_faults("pcie").unwrap();
    assert_takes_data(2, (AllReduce, 256), 0);
}

#[test]
fn they_take_no_other_value() {
    for word in [2, 4, 3 << 10, 3 << 20, 3 << 32] {
        run(4, (Broadcast, 4 * KIB), word, (AllReduce, 256)).unwrap();
    }
    run(4, (Broadcast, 4 * KIB), 3, (ReduceScatter, 264 * KIB)).unwrap();
}

#[test]
fn so_do_those_of_a_fixed_order() {
    processes(2, &[A2, ("LCCL_DETERMINISTIC", "1")], |_| {
        let lccl = lccl::Lccl::from_env_with(&config())?;
        let stream = stream_of(&lccl);
        set_host_count(&lccl, 1);
        call_in_c(&lccl, &stream, (Broadcast, 4 * KIB), 3 << 10)?;
        skip_in_c(&lccl, &stream)?;
        assert_fails(skip_in_c(&lccl, &stream), Vendor, TAKEN);
        Ok(())
    });
}

#[test]
fn so_do_those_of_many_ranks() {
    with_variables(&[SIXTEEN], || {
        // The small all-reduce has its data from byte 640, and the ring has flags up to byte 768.
        let outcome = run(10, (AllReduce, 4 * KIB), 3 << 32, (AllGather, 8));
        assert_fails(outcome, Vendor, TAKEN);
        assert_takes_old_flags(10, (ReduceScatter, 8));
    });
}

#[test]
fn so_do_those_of_two_boards() {
    with_variables(&[B2C, SIXTEEN], || {
        assert_takes_old_flags(16, (AllGather, 8));
    });
}

#[test]
fn kernels_whose_flags_lie_before_all_data_take_old_flags() {
    for kernel in [AllGather, Broadcast, AllToAll, QuantizedAllReduce] {
        assert_takes_old_flags(2, (kernel, 64));
        assert_takes_old_flags(4, (kernel, 64));
    }
    assert_takes_old_flags(2, (ReduceScatter, 64));
}

#[test]
fn each_kernel_leaves_its_data_up_to_where_lccl_does() {
    // Of four ranks, this all-reduce has its first flag behind the data at `offset`.
    let probe = |offset: usize| (AllReduce, offset - 256 - 32);
    for (call, end) in [
        ((AllReduce, 768), 1024),
        ((AllGather, 400), 1856),
        ((ReduceScatter, 400), 1856),
        ((Broadcast, 400), 656),
    ] {
        // The last rank's share of an all-reduce holds the sum, and the others still their input.
        assert_fails(run(4, call, 3, probe(end - 8)), Vendor, TAKEN);
        run(4, call, 3, probe(end + 8)).unwrap();
    }
}

#[test]
fn a_sum_is_left_as_data_too() {
    let outcome = run(3, (AllReduce, 768), 1, (AllReduce, 64));
    assert_fails(outcome, Vendor, TAKEN);
}

#[test]
fn a_shifted_number_is_taken_for_the_upper_half_of_a_flag() {
    let outcome = try_ranks(4, |lccl, stream| {
        set_host_count(lccl, 0x7d0_7d07_d07b);
        call_in_c(lccl, stream, (Broadcast, 64), 0)?;
        skip_in_c(lccl, stream)?;
        call_in_c(lccl, stream, (AllToAll, 64), 0)
    });
    assert_fails(outcome, Vendor, "takes that value for a flag");
}

#[test]
fn a_number_whose_lower_32_bits_are_zero_is_found_in_new_memory() {
    let outcome = try_ranks(4, |lccl, stream| {
        set_host_count(lccl, 1 << 32);
        call_in_c(lccl, stream, (AllToAll, 64), 0)
    });
    assert_fails(outcome, Vendor, "it is call 4294967296");
}

#[test]
fn ranks_whose_counts_differ_would_wait_for_ever() {
    let outcome = try_ranks(3, |lccl, stream| {
        set_host_count(lccl, if lccl.rank() == 2 { 7 } else { 5 });
        skip_in_c(lccl, stream)
    });
    assert_fails(outcome, Vendor, "call 5 on rank 0, but 7 on rank 2");
}

#[test]
fn so_would_those_whose_counts_differ_on_the_device() {
    processes(2, &[], |rank| {
        let lccl = lccl::Lccl::from_env_with(&config().with_graphs(true))?;
        replace_device_count(&lccl, 4 + 2 * rank as i32)?;
        let outcome = skip_in_c(&lccl, &stream_of(&lccl));
        assert_fails(outcome, Vendor, "call 5 on rank 0, but 7 on rank 1");
        Ok(())
    });
}

#[test]
fn a_count_that_overflows_on_the_device_fails() {
    processes(2, &[], |_| {
        let lccl = lccl::Lccl::from_env_with(&config().with_graphs(true))?;
        replace_device_count(&lccl, i32::MAX)?;
        let outcome = skip_in_c(&lccl, &stream_of(&lccl));
        assert_fails(outcome, Vendor, "its call counter has overflowed");
        Ok(())
    });
}
