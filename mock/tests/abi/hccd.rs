//! libhccd keeps one checksum of its table per process, so these tests take turns.

use std::{
    ffi::{CString, c_int},
    net::Ipv4Addr,
    ptr::null_mut,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use cann_sys::*;

use crate::harness::*;

const PARA: HcclResult = HcclResult::HCCL_E_PARA;
const UNWRITTEN: HcclStatus = HcclStatus {
    srcRank: 99,
    tag: 99,
    error: 99,
    cancelled: 99,
    count: 99,
};

fn table(id: &str) -> String {
    let address = Ipv4Addr::from(127 << 24 | std::process::id());
    let ranks = r#"[{"rank_id": "0"}, {"rank_id": "1", "port": "16667"}]"#;
    let nodes = format!(r#"[{{"node_addr": "{address}", "ranks": {ranks}}}]"#);
    format!(r#"{{"version": "1.1", "collective_id": "{id}", "node_list": {nodes}}}"#)
}

fn init(table: &str, rank: u32) -> Result<HcclComm, (i32, String)> {
    let text = CString::new(table).unwrap();
    let mut comm = null_mut();
    let attr = CommAttr {
        mode: WorkMode::HCCL_MODE_NORMAL,
        deviceId: 0,
    };
    c!(HcclInitComm(text.as_ptr(), rank, &attr, &mut comm)).map(|()| comm)
}

struct Pair {
    comms: [HcclComm; 2],
    _turn: MutexGuard<'static, ()>,
}

impl Pair {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let comms = [0, 1].map(|rank| init(&table("pair"), rank).unwrap());
        Self { comms, _turn }
    }

    fn send(&self, data: &[i32], tag: c_int) -> Result<HcclRequest, (i32, String)> {
        let start = data.as_ptr().cast_mut().cast();
        let mut request = null_mut();
        c!(HcclIsend(
            start,
            data.len() as c_int,
            I32,
            1,
            tag,
            self.comms[0],
            &mut request
        ))
        .map(|()| request)
    }

    fn probe(
        &self,
        peer: c_int,
        tag: c_int,
    ) -> Result<(bool, HcclMessage, HcclStatus), (i32, String)> {
        let mut flag = 9;
        let mut message = null_mut();
        let mut status = UNWRITTEN;
        c!(HcclImprobe(
            peer,
            tag,
            self.comms[1],
            &mut flag,
            &mut message,
            &mut status
        ))?;
        Ok((flag == 1, message, status))
    }

    fn take(&self, tag: c_int) -> (HcclMessage, HcclStatus) {
        let (_, message, status) = eventually(|| self.probe(0, tag).ok().filter(|found| found.0));
        (message, status)
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.comms
            .iter()
            .for_each(|&comm| ok!(HcclFinalizeComm(comm)));
    }
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed().as_millis() < DEADLINE as u128);
        thread::sleep(Duration::from_micros(100));
    }
}

fn receive(buffer: &mut [i32], mut message: HcclMessage) -> Result<HcclRequest, (i32, String)> {
    let start = buffer.as_mut_ptr().cast();
    let mut request = null_mut();
    c!(HcclImrecv(
        start,
        buffer.len() as c_int,
        I32,
        &mut message,
        &mut request
    ))
    .map(|()| request)
}

fn fields(status: HcclStatus) -> [c_int; 5] {
    [
        status.srcRank,
        status.tag,
        status.error,
        status.cancelled,
        status.count,
    ]
}

/// The call's outcome, and the index and status of each request that it lists.
fn test(requests: &mut [HcclRequest]) -> (Outcome, Vec<(c_int, [c_int; 5])>) {
    let count = requests.len();
    let mut done = 0;
    let mut indices = vec![0; count];
    let mut statuses = vec![UNWRITTEN; count];
    let outcome = c!(HcclTestSome(
        count as c_int,
        requests.as_mut_ptr(),
        &mut done,
        indices.as_mut_ptr(),
        statuses.as_mut_ptr()
    ));
    let listed = indices.into_iter().zip(statuses.into_iter().map(fields));
    (outcome, listed.take(done as usize).collect())
}

fn wait(requests: &mut [HcclRequest]) -> (Outcome, Vec<(c_int, [c_int; 5])>) {
    eventually(|| Some(test(requests)).filter(|(_, listed)| !listed.is_empty()))
}

#[test]
fn a_message_is_read_when_it_is_received_and_only_then_is_its_send_over() {
    let pair = Pair::new();
    let mut data = [1, 2, 3];
    let mut target = [0; 4];
    let (found, message, status) = pair.probe(0, 7).unwrap();
    assert_eq!(
        (found, message, fields(status)),
        (false, null_mut(), [-1, -1, -1, 99, -1])
    );

    let mut sends = [null_mut(), pair.send(&data, 7).unwrap()];
    let (message, status) = pair.take(7);
    let mut count = 0;
    ok!(HcclGetCount(
        &status,
        HcclDataType::HCCL_DATA_TYPE_INT8,
        &mut count
    ));
    assert_eq!((count, fields(status)), (3, [0, 7, 0, 99, 3]));
    assert_eq!(test(&mut sends), (Ok(()), vec![]));

    unsafe { (&raw mut data[0]).write_volatile(9) };
    fails(
        receive(&mut target[..2], message),
        PARA,
        &["12 bytes", "past its end"],
    );
    let mut receives = [receive(&mut target, message).unwrap()];
    fails(receive(&mut [0; 4], message), PARA, &["no live message"]);
    assert_eq!(wait(&mut receives), (Ok(()), vec![(0, [0, 7, 0, 99, 99])]));
    assert_eq!(wait(&mut sends), (Ok(()), vec![(1, [0, 7, 0, 99, 99])]));
    assert_eq!(
        (target, sends, receives),
        ([9, 2, 3, 0], [null_mut(); 2], [null_mut()])
    );
}

#[test]
fn a_full_link_returns_e_again_until_a_send_is_over() {
    let pair = Pair::new();
    let mut sends = Vec::from_iter((0..1023).map(|_| pair.send(&[], 1).unwrap()));
    fails(pair.send(&[], 1), HcclResult::HCCL_E_AGAIN, &["1023 sends"]);
    pair.send(&[], 2).unwrap();
    wait(&mut [receive(&mut [], pair.take(1).0).unwrap()])
        .0
        .unwrap();
    assert_eq!(wait(&mut sends).1[0].0, 0);
    pair.send(&[], 1).unwrap();
}

#[test]
fn a_failed_request_is_listed_and_stays() {
    let mut pair = Pair::new();
    let mut sends = [pair.send(&[], 3).unwrap()];
    let (message, _) = pair.take(3);
    ok!(HcclFinalizeComm(std::mem::take(&mut pair.comms[1])));
    fails(receive(&mut [], message), PARA, &["finalised"]);
    let (outcome, listed) = wait(&mut sends);
    fails(outcome, 1041, &["rank 1"]);
    assert!(listed == [(0, [0, 3, 14, 99, 99])] && !sends[0].is_null());
}

#[test]
fn wrong_arguments_get_the_librarys_codes() {
    let pair = Pair::new();
    let mut bytes = [0u8; 8];
    let comm = pair.comms[0];
    let start = bytes.as_mut_ptr().cast();
    let mut request = null_mut();
    let internal = HcclResult::HCCL_E_INTERNAL;
    fails(
        init(&table("x").replace("1.1", "1.0"), 0),
        internal,
        &["version"],
    );
    fails(
        init(&table("x").replace(r#""1""#, "1"), 0),
        internal,
        &["rank_id", "string"],
    );
    fails(
        init(&table("pair"), 0),
        HcclResult::HCCL_E_UNAVAIL,
        &["16666"],
    );
    fails(pair.probe(-1, 0), PARA, &["no wildcard"]);
    fails(
        c!(HcclIsend(null_mut(), 1, I32, 1, 0, comm, &mut request)),
        PARA,
        &[],
    );
    fails(
        c!(HcclIsend(start, -1, I32, 1, 0, comm, &mut request)),
        PARA,
        &[],
    );
    fails(
        c!(HcclIsend(start, 1, I32, 2, 0, comm, &mut request)),
        PARA,
        &["no rank 2"],
    );
    let unknown = c!(HcclIsend(
        start,
        1,
        HcclDataType(200),
        1,
        0,
        comm,
        &mut request
    ));
    fails(unknown, HcclResult::HCCL_E_NOT_SUPPORT, &[]);
    fails(
        receive(&mut [], null_mut()),
        HcclResult::HCCL_E_PTR,
        &["message"],
    );
    assert!(c!(HcclGetRankSize(comm, &mut 0)).is_err());

    fails(c!(HcclRegisterMemory(comm, start, 0)), PARA, &["size"]);
    (0..2).for_each(|_| ok!(HcclRegisterMemory(comm, start, 8)));
    (0..2).for_each(|_| ok!(HcclUnregisterMemory(comm, start)));
    fails(
        c!(HcclUnregisterMemory(comm, start)),
        PARA,
        &["no registered region"],
    );
}
