//! What the mock cannot interrupt never writes into memory that has a new owner.

use std::{
    ffi::{c_int, c_void},
    sync::{
        atomic::{AtomicPtr, Ordering::SeqCst},
        mpsc,
    },
};

use cann_sys::*;
use rustix::{param::page_size, process::Signal};

use crate::{harness::*, onesided::*, processes::*};

/// Integers enough for ranks to write into each other's buffers.
const LEN: usize = 1 << 18;

/// Frees `buffer` and allocates again. Nothing that `finish` lets end may change the new memory,
/// and then the old must be given out again.
fn outlives(buffer: Buffer, finish: impl FnOnce()) {
    let address = buffer.at;
    drop(buffer);
    let successors = [(); 4].map(|()| Buffer::filled(0, LEN));
    finish();
    for successor in &successors {
        assert!(successor.read().iter().all(|&value| value == 0));
    }
    drop(successors);
    eventually(|| {
        let buffers = [(); 4].map(|()| Buffer::filled(0, LEN));
        let holds = |new: &Buffer| address.addr().wrapping_sub(new.at.addr()) < 4 * LEN;
        buffers.iter().any(holds)
    });
}

#[test]
fn an_abandoned_kernel() {
    let ways: [fn(&Stream); 4] = [
        |stream| ok!(aclrtStreamAbort(stream.0)),
        |stream| ok!(aclrtDestroyStreamForce(stream.0)),
        |_| ok!(aclrtDeviceTaskAbort(0, 0)),
        |_| ok!(aclrtResetDeviceForce(0)),
    ];
    under(&[&[DEFAULT], &[HARDWARE]], |_| {
        for abandon in ways {
            let stream = Stream::on(0);
            let x = Buffer::filled(0, LEN);
            let (open, opened) = mpsc::channel::<()>();
            let (progress, steps) = mpsc::channel();
            launch(&stream, &[&x], move |host| {
                progress.send(()).unwrap();
                let _ = opened.recv();
                unsafe { host.read().write_bytes(9, 4 * LEN) };
                progress.send(()).unwrap();
                0
            });
            eventually(|| steps.try_recv().is_ok());
            abandon(&stream);
            ok!(aclrtSetDevice(0));
            outlives(x, || {
                drop(open);
                eventually(|| steps.try_recv().is_ok());
            });
        }
    });
}

/// A buffer of ones. This process freezes when it first reads a page three quarters into it.
fn freezing_buffer(stream: &Stream) -> Buffer {
    static PAGE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn freeze(_: c_int) {
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::mprotect(
                PAGE.load(SeqCst),
                page_size(),
                libc::PROT_READ | libc::PROT_WRITE,
            );
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        }
    }
    let buffer = Buffer::filled(1, LEN);
    launch(stream, &[&buffer], |host| unsafe {
        let page = host
            .read()
            .byte_add(3 * LEN)
            .map_addr(|at| at & !(page_size() - 1));
        PAGE.store(page, SeqCst);
        libc::signal(libc::SIGSEGV, freeze as extern "C" fn(c_int) as usize);
        libc::mprotect(page, page_size(), libc::PROT_NONE)
    });
    stream.sync().unwrap();
    buffer
}

fn resume(peer: ChildProcess) {
    peer.signal(Signal::CONT);
    peer.succeeds();
}

/// Both ranks repeat `operation`, since with one CPU either may do all of a collective's work.
fn frozen_in(operation: fn(&Rank, &Buffer)) {
    let owner = |mut me: Rank, peer: ChildProcess| {
        let x = Buffer::filled(0, LEN);
        eventually(|| {
            if me.stream.is_idle().unwrap() {
                operation(&me, &x);
            }
            peer.has_frozen()
        });
        ok!(aclrtStreamAbort(me.stream.0));
        me.destroy().unwrap();
        outlives(x, || resume(peer));
    };
    pair(&[DEFAULT], owner, |me| {
        let x = freezing_buffer(&me.stream);
        eventually(|| {
            operation(&me, &x);
            me.stream.sync().is_err()
        });
    });
}

#[test]
fn a_peer_that_resumes_in_a_collective() {
    frozen_in(|me, x| me.sum(x).unwrap());
}

#[test]
fn a_peer_that_resumes_in_a_send() {
    frozen_in(|me, x| match me.rank {
        0 => me.recv(x, 1),
        _ => me.send(x, 0),
    });
}

/// Memory is guarded only once the abort has reached the running task.
#[test]
fn an_abort_reaches_a_collective_whose_peer_froze_before_it_shared_its_heap() {
    let owner = |me: Rank, peer: ChildProcess| {
        let x = Buffer::filled(0, LEN);
        let gate = gate(&me.stream);
        me.sum(&x).unwrap();
        eventually(|| peer.has_frozen());
        drop(gate);
        // The worker has then begun the collective, as a rule.
        std::thread::sleep(std::time::Duration::from_millis(50));
        ok!(aclrtStreamAbort(me.stream.0));
        fill(&me.stream, &x, 0);
        ok!(aclrtSynchronizeStreamWithTimeout(me.stream.0, DEADLINE / 2));
        resume(peer);
    };
    pair(&[DEFAULT], owner, |me| {
        let x = Buffer::filled(0, LEN);
        me.sum(&x).unwrap();
        me.stream.hangs();
        unsafe { libc::raise(libc::SIGSTOP) };
        me.stream.sync().unwrap_err();
    });
}

#[test]
fn a_peer_that_resumes_in_a_put() {
    let expose = |me: &Rank, x: &Buffer| {
        let handle = register(x.at, 4 * LEN as u64).unwrap();
        ok!(HcclCommBindMem(me.comm, handle));
        prepare(me, 30).unwrap();
        handle
    };
    let owner = |me: Rank, peer: ChildProcess| {
        let x = Buffer::filled(0, LEN);
        let handle = expose(&me, &x);
        let address = Buffer::of(&bytemuck::cast::<usize, [i32; 2]>(x.at.addr()));
        me.send(&address, 1);
        me.stream.sync().unwrap();
        eventually(|| peer.has_frozen());
        ok!(HcclCommUnbindMem(me.comm, handle));
        fails(
            c!(HcclDeregisterGlobalMem(handle)),
            HcclResult::HCCL_E_AGAIN,
            &["frozen"],
        );
        outlives(x, || resume(peer));
        ok!(HcclDeregisterGlobalMem(handle));
    };
    pair(&[DEFAULT], owner, |me| {
        let x = freezing_buffer(&me.stream);
        let address = Buffer::filled(0, 2);
        expose(&me, &x);
        me.recv(&address, 0);
        me.stream.sync().unwrap();
        let address = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&address.read()));
        let mut whole = op((&x, 0), (&x, 0), LEN as u64);
        whole.remoteAddr = std::ptr::without_provenance_mut(address);
        ok!(HcclBatchPut(me.comm, 0, &mut whole, 1, me.stream.0));
        // The copy was under way before the owner took the region back.
        let _ = me.stream.sync();
    });
}
