//! One-sided memory: HCCL's checks, codes and order of calls.

use std::{
    ffi::{CString, c_void},
    process, ptr,
};

use cann_sys::{HcclResult as R, *};

use crate::harness::*;

pub const HOST_EXPANSION: u32 = 1;
pub const AI_CPU_EXPANSION: u32 = 2;

/// A rank of a table of one server, whose rank is its card.
pub fn init(name: &str, rank: u32, size: u32, expansion: u32) -> Result<Rank, (i32, String)> {
    let device = |rank| {
        format!(
            r#"{{"device_id": "{rank}", "rank_id": "{rank}", "super_device_id": "{rank}",
                "device_ip": "192.0.2.{rank}"}}"#
        )
    };
    let devices = Vec::from_iter((0..size).map(device)).join(",");
    let table = format!(
        r#"{{"status": "completed", "version": "1.2",
            "server_list": [{{"server_id": "{id}", "device": [{devices}]}}],
            "super_pod_list": [{{"super_pod_id": "0", "server_list": [{{"server_id": "{id}"}}]}}]}}"#,
        id = process::id()
    );
    init_from(&table, name, rank, size, expansion)
}

pub fn init_from(
    table: &str,
    name: &str,
    rank: u32,
    size: u32,
    expansion: u32,
) -> Result<Rank, (i32, String)> {
    let table = CString::new(table).unwrap();
    let mut config = HcclCommConfig::portable(12);
    config.hcclOpExpansionMode = expansion;
    config
        .hcclCommName
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(to, byte)| *to = byte as _);
    let stream = Stream::on(rank);
    let mut comm = ptr::null_mut();
    c!(HcclCommInitClusterInfoMemConfig(
        table.as_ptr(),
        rank,
        &mut config,
        &mut comm
    ))?;
    Ok(Rank {
        rank,
        size,
        comm,
        stream,
    })
}

fn mem(addr: *mut c_void, size: u64) -> HcclMem {
    let type_ = HcclMemType::HCCL_MEM_TYPE_DEVICE;
    HcclMem { type_, addr, size }
}

pub fn register(addr: *mut c_void, size: u64) -> Result<*mut c_void, (i32, String)> {
    let mut handle = ptr::null_mut();
    c!(HcclRegisterGlobalMem(&mem(addr, size), &mut handle)).map(|()| handle)
}

pub fn prepare(rank: &Rank, seconds: i32) -> Outcome {
    c!(HcclCommPrepare(
        rank.comm,
        &HcclPrepareConfig::default(),
        seconds
    ))
}

/// `count` integers, from an index of each buffer.
pub fn op(local: (&Buffer, usize), remote: (&Buffer, usize), count: u64) -> HcclOneSideOpDesc {
    HcclOneSideOpDesc {
        localAddr: local.0.at.wrapping_byte_add(4 * local.1),
        remoteAddr: remote.0.at.wrapping_byte_add(4 * remote.1),
        count,
        dataType: I32,
    }
}

pub fn put(rank: &Rank, peer: u32, ops: &[HcclOneSideOpDesc]) -> Outcome {
    ok!(aclrtSetDevice(rank.rank as i32));
    let first = ops.as_ptr().cast_mut();
    let count = ops.len() as u32;
    c!(HcclBatchPut(rank.comm, peer, first, count, rank.stream.0))
}

/// A rank with four integers, all of which are its rank, bound and prepared.
pub struct Linked {
    pub rank: Rank,
    pub buffer: Buffer,
    pub handle: *mut c_void,
}

// SAFETY: the handles are numbers, which any thread may pass.
unsafe impl Send for Linked {}
// SAFETY: as above.
unsafe impl Sync for Linked {}

pub fn linked<const N: usize>(name: &str, expansion: u32) -> [Linked; N] {
    let ranks = threads(N as u32, |rank| {
        let rank = init(name, rank, N as u32, expansion).unwrap();
        let buffer = Buffer::filled(rank.rank as i32, 4);
        let handle = register(buffer.at, 16).unwrap();
        ok!(HcclCommBindMem(rank.comm, handle));
        prepare(&rank, 30).unwrap();
        Linked {
            rank,
            buffer,
            handle,
        }
    });
    ranks.try_into().ok().unwrap()
}

impl Drop for Linked {
    fn drop(&mut self) {
        ok!(aclrtSetDevice(self.rank.rank as i32));
        let _ = c!(HcclCommUnbindMem(self.rank.comm, self.handle));
        let _ = c!(HcclDeregisterGlobalMem(self.handle));
    }
}

/// Runs `body` on another thread, with the rank's device selected.
fn on(end: &Linked, body: impl Fn(&Linked) + Sync) {
    threads(1, |_| {
        ok!(aclrtSetDevice(end.rank.rank as i32));
        body(end);
    });
}

#[test]
fn registration_is_per_device_and_is_not_counted() {
    let _stream = Stream::on(0);
    let buffer = Buffer::filled(0, 4);
    fails(register(ptr::null_mut(), 16), R::HCCL_E_PARA, &[]);
    fails(register(buffer.at, 0), R::HCCL_E_PARA, &[]);
    let handle = register(buffer.at, 16).unwrap();
    assert_eq!(register(buffer.at, 16), Ok(handle));
    fails(
        register(buffer.at.wrapping_byte_add(15), 1),
        R::HCCL_E_PARA,
        &["overlap"],
    );
    ok!(aclrtSetDevice(1));
    fails(
        c!(HcclDeregisterGlobalMem(handle)),
        R::HCCL_E_PARA,
        &["device 1"],
    );
    ok!(aclrtSetDevice(0));
    ok!(HcclDeregisterGlobalMem(handle));
    fails(c!(HcclDeregisterGlobalMem(handle)), R::HCCL_E_PARA, &[]);
    fails(
        c!(HcclDeregisterGlobalMem(ptr::null_mut())),
        R::HCCL_E_PARA,
        &[],
    );
}

#[test]
fn a_link_is_named_meets_nobody_at_init_and_is_torn_down_in_order() {
    fails(
        init("", 0, 2, 0).map(drop),
        R::HCCL_E_PARA,
        &["hcclCommName"],
    );
    let mut rank = init("order", 0, 2, 0).unwrap();
    fails(
        init("order", 0, 2, 0).map(drop),
        R::HCCL_E_PARA,
        &["already"],
    );
    let buffer = Buffer::filled(0, 4);
    let mut size = 0;
    ok!(HcclGetRankSize(rank.comm, &mut size));
    assert_eq!(size, 2);
    fails(
        rank.sum(&buffer),
        R::HCCL_E_NOT_SUPPORT,
        &["only one-sided"],
    );
    fails(
        put(&rank, 1, &[op((&buffer, 0), (&buffer, 0), 1)]),
        R::HCCL_E_NOT_FOUND,
        &[],
    );
    fails(prepare(&rank, -2), R::HCCL_E_PARA, &[]);

    let handle = register(buffer.at, 16).unwrap();
    fails(
        c!(HcclCommUnbindMem(rank.comm, handle)),
        R::HCCL_E_PARA,
        &["not bound"],
    );
    ok!(HcclCommBindMem(rank.comm, handle));
    fails(
        c!(HcclCommBindMem(rank.comm, handle)),
        R::HCCL_E_PARA,
        &["already"],
    );
    fails(
        c!(HcclDeregisterGlobalMem(handle)),
        R::HCCL_E_PARA,
        &["still bound"],
    );
    fails(
        c!(HcclCommDestroy(rank.comm)),
        R::HCCL_E_PARA,
        &["still bound"],
    );
    ok!(HcclCommUnbindMem(rank.comm, handle));
    rank.destroy().unwrap();
    ok!(HcclDeregisterGlobalMem(handle));
}

#[test]
fn a_prepare_that_timed_out_can_be_retried_and_finds_bad_memory() {
    let late = std::sync::Barrier::new(2);
    threads(2, |rank| {
        let rank = init("retry", rank, 2, 0).unwrap();
        if rank.rank == 0 {
            fails(
                prepare(&rank, 1),
                R::HCCL_E_TIMEOUT,
                &["rank 1", "same name"],
            );
        }
        late.wait();
        let buffer = Buffer::filled(0, 64);
        for (start, size, clue) in [(0, 300, "overrun"), (64, 4, "2 MiB")] {
            let handle = register(buffer.at.wrapping_byte_add(start), size).unwrap();
            ok!(HcclCommBindMem(rank.comm, handle));
            fails(prepare(&rank, 30), R::HCCL_E_INTERNAL, &[clue]);
            ok!(HcclCommUnbindMem(rank.comm, handle));
            ok!(HcclDeregisterGlobalMem(handle));
        }
        prepare(&rank, 30).unwrap();
    });
}

#[test]
fn three_ranks_reach_each_other_and_a_batch_is_checked() {
    let [a, b, d] = linked("mesh", 0);
    put(&a.rank, 2, &[op((&a.buffer, 0), (&d.buffer, 1), 2)]).unwrap();
    let mut get = op((&a.buffer, 3), (&b.buffer, 0), 1);
    ok!(HcclBatchGet(a.rank.comm, 1, &mut get, 1, a.rank.stream.0));
    a.rank.stream.sync().unwrap();
    assert_eq!(
        (a.buffer.read(), d.buffer.read()),
        (vec![0, 0, 0, 1], vec![2, 0, 0, 2])
    );

    let good = op((&a.buffer, 0), (&b.buffer, 0), 1);
    put(&a.rank, 1, &[good; 256]).unwrap();
    fails(put(&a.rank, 1, &[good; 257]), R::HCCL_E_PARA, &["256"]);
    fails(put(&a.rank, 0, &[good]), R::HCCL_E_PARA, &["itself"]);
    fails(put(&a.rank, 3, &[good]), R::HCCL_E_PARA, &["no rank 3"]);
    fails(
        put(&a.rank, 1, &[HcclOneSideOpDesc { count: 0, ..good }]),
        R::HCCL_E_PARA,
        &[],
    );
    fails(
        put(&a.rank, 1, &[op((&a.buffer, 3), (&b.buffer, 0), 2)]),
        R::HCCL_E_INTERNAL,
        &["this rank"],
    );
    fails(
        c!(HcclBatchGet(a.rank.comm, 1, &mut get, 1, ptr::null_mut())),
        R::HCCL_E_PTR,
        &[],
    );
    a.rank.stream.sync().unwrap();
}

#[test]
fn only_the_host_leaves_earlier_descriptors_queued_after_a_miss() {
    for (expansion, code, first) in [
        (HOST_EXPANSION, R::HCCL_E_INTERNAL, 0),
        (AI_CPU_EXPANSION, R::HCCL_E_PARA, 1),
    ] {
        let [a, b] = linked(&format!("miss {expansion}"), expansion);
        let ops = [0, 3].map(|index| op((&a.buffer, 0), (&b.buffer, index), 2));
        fails(put(&a.rank, 1, &ops), code, &["descriptor 1", "rank 1"]);
        a.rank.stream.sync().unwrap();
        assert_eq!(b.buffer.read(), [first, first, 1, 1]);
    }
}

#[test]
fn regions_are_fixed_at_prepare_and_only_deregistration_revokes() {
    let [a, b] = linked("frozen", 0);
    ok!(aclrtSetDevice(0));
    let late = Buffer::filled(9, 4);
    let handle = register(late.at, 16).unwrap();
    ok!(HcclCommBindMem(a.rank.comm, handle));
    prepare(&a.rank, 30).unwrap();
    fails(
        put(&a.rank, 1, &[op((&late, 0), (&b.buffer, 0), 1)]),
        R::HCCL_E_INTERNAL,
        &["before"],
    );
    ok!(HcclCommUnbindMem(a.rank.comm, handle));
    ok!(HcclDeregisterGlobalMem(handle));

    let mut get = op((&a.buffer, 0), (&b.buffer, 0), 2);
    let mut run = || {
        c!(HcclBatchGet(a.rank.comm, 1, &mut get, 1, a.rank.stream.0))
            .map(|()| a.rank.stream.sync())
    };
    on(&b, |b| ok!(HcclCommUnbindMem(b.rank.comm, b.handle)));
    assert_eq!((run(), a.buffer.read()), (Ok(Ok(())), vec![1, 1, 0, 0]));
    on(&b, |b| ok!(HcclDeregisterGlobalMem(b.handle)));
    fails(
        run().unwrap(),
        ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
        &["deregistered"],
    );
    assert_eq!(a.buffer.read(), [-1, -1, 0, 0]);
}

#[test]
fn a_put_fails_once_the_peer_has_freed_the_region_or_destroyed_its_end() {
    for clue in ["freed", "destroyed"] {
        let [a, mut b] = linked(clue, 0);
        let batch = [op((&a.buffer, 0), (&b.buffer, 0), 4)];
        on(&b, |b| match clue {
            "freed" => ok!(aclrtFree(b.buffer.at)),
            _ => {
                ok!(HcclCommUnbindMem(b.rank.comm, b.handle));
                ok!(HcclCommDestroy(b.rank.comm));
            }
        });
        if clue == "freed" {
            b.buffer.at = ptr::null_mut();
        } else {
            b.rank.comm = ptr::null_mut();
        }
        put(&a.rank, 1, &batch).unwrap();
        fails(
            a.rank.stream.sync(),
            ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
            &[clue],
        );
    }
}

fn exchange(
    rank: &Rank,
    ours: &mut [HcclMemDesc],
    room: usize,
) -> Result<Vec<HcclMemDesc>, (i32, String)> {
    let mut theirs = vec![HcclMemDesc::default(); room];
    let mut count = 0;
    let list = |descs: &mut [HcclMemDesc]| HcclMemDescs {
        array: descs.as_mut_ptr(),
        arrayLength: descs.len() as u32,
    };
    let mut local = list(ours);
    let mut remote = list(&mut theirs);
    c!(HcclExchangeMemDesc(
        rank.comm,
        1 - rank.rank,
        &mut local,
        30,
        &mut remote,
        &mut count
    ))?;
    theirs.truncate(count as usize);
    Ok(theirs)
}

#[test]
fn the_per_peer_calls_work_on_an_ordinary_communicator() {
    let met = std::sync::Barrier::new(2);
    group(2, |rank| {
        let comm = rank.comm;
        let peer = 1 - rank.rank;
        let buffer = Buffer::filled(rank.rank as i32, 2);
        let mut ours = HcclMemDesc::default();
        let mut remote = HcclMem::default();
        fails(
            exchange(&rank, &mut [], 0),
            R::HCCL_E_NOT_FOUND,
            &["HcclRegisterMem"],
        );
        fails(
            c!(HcclDeregisterMem(comm, &mut ours)),
            R::HCCL_E_NOT_FOUND,
            &[],
        );
        let mut register = |kind, size| {
            c!(HcclRegisterMem(
                comm, peer, kind, buffer.at, size, &mut ours
            ))
        };
        for (kind, size) in [(2, 8), (0, 0), (0, (64 << 30) + 1)] {
            fails(register(kind, size), R::HCCL_E_PARA, &[]);
        }
        register(0, 8).and(register(0, 8)).unwrap();
        fails(register(0, 4), R::HCCL_E_INTERNAL, &["overlap"]);
        fails(
            c!(HcclEnableMemAccess(comm, &mut ours, &mut remote)),
            R::HCCL_E_INTERNAL,
            &["no link"],
        );

        let mut theirs = exchange(&rank, &mut [ours], 4).unwrap()[0];
        ok!(HcclEnableMemAccess(comm, &mut theirs, &mut remote));
        assert_eq!(remote.size, 8);
        let batch = [HcclOneSideOpDesc {
            localAddr: buffer.at,
            remoteAddr: remote.addr.wrapping_byte_add(4),
            count: 1,
            dataType: I32,
        }];
        put(&rank, peer, &batch).and(rank.stream.sync()).unwrap();
        met.wait();
        assert_eq!(buffer.read(), [rank.rank as i32, peer as i32]);

        ok!(HcclDisableMemAccess(comm, &mut theirs));
        fails(
            c!(HcclDisableMemAccess(comm, &mut theirs)),
            R::HCCL_E_INTERNAL,
            &[],
        );
        fails(put(&rank, peer, &batch), R::HCCL_E_PARA, &["one region"]);
        ok!(HcclDeregisterMem(comm, &mut ours));
        ok!(HcclDeregisterMem(comm, &mut ours));
        fails(
            c!(HcclDeregisterMem(comm, &mut ours)),
            R::HCCL_E_NOT_FOUND,
            &[],
        );
        met.wait();
    });
}

#[test]
fn an_exchange_passes_bytes_through_and_says_when_it_would_overrun() {
    let ends = linked::<2>("exchange", 0);
    threads(2, |rank| {
        let for_rank = |target: u32, filler| {
            let mut desc = HcclMemDesc {
                desc: [filler; 512],
            };
            desc.desc[4..8].copy_from_slice(&target.to_ne_bytes().map(|byte| byte as _));
            desc
        };
        let end = &ends[rank as usize].rank;
        let peer = 1 - rank;
        let got = exchange(end, &mut [for_rank(peer, 7), for_rank(u32::MAX, 8)], 2).unwrap();
        assert_eq!(
            [got[0].desc, got[1].desc],
            [for_rank(rank, 7).desc, for_rank(u32::MAX, 8).desc]
        );
        fails(
            exchange(end, &mut [for_rank(5, 0)], 1),
            R::HCCL_E_INTERNAL,
            &["for rank 5"],
        );
        fails(
            exchange(end, &mut [for_rank(peer, 0); 2], 1),
            R::HCCL_E_INTERNAL,
            &["array of 1"],
        );
    });
}

#[test]
fn a_remap_needs_ranges_and_does_nothing_without_roce() {
    let [mut a, _b] = linked("remap", 0);
    let mut unregistered = mem(a.buffer.at.wrapping_byte_add(16), 4);
    fails(
        c!(HcclRemapRegistedMemory(
            &mut a.rank.comm,
            &mut unregistered,
            1,
            0
        )),
        R::HCCL_E_PARA,
        &[],
    );
    ok!(HcclRemapRegistedMemory(
        &mut a.rank.comm,
        &mut unregistered,
        1,
        1
    ));
}
