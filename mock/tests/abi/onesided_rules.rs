//! Which devices, tables and host memory HCCL can link, by release and by chip.

use std::{ffi::c_void, process, ptr};

use cann_sys::{HcclResult as R, *};

use crate::{
    harness::*,
    onesided::{init, init_from, linked, op, prepare, put, register},
    processes::under,
};

const RELEASES: [&[(&str, &str)]; 2] = [
    &[("HCCL_MOCK_RELEASE", "8.5.0")],
    &[("HCCL_MOCK_RELEASE", "9.0.0")],
];

#[test]
fn on_8_5_only_the_first_device_of_a_process_connects() {
    under(&RELEASES, |release| {
        // It has no peer to wait for, and makes device 0 the first.
        let mut alone = init("first", 0, 1, 0).unwrap();
        prepare(&alone, 1).unwrap();
        alone.destroy().unwrap();
        let seconds = [1, 30][release];
        let outcomes = threads(2, |rank| {
            prepare(&init("second", rank, 2, 0).unwrap(), seconds)
        });
        let [first, second] = outcomes.try_into().unwrap();
        if release == 0 {
            fails(first, R::HCCL_E_TIMEOUT, &["rank 1", "did not connect"]);
            fails(second, R::HCCL_E_TIMEOUT, &["first device", "device 1"]);
        } else {
            first.and(second).unwrap();
        }
    });
}

#[test]
fn on_8_5_all_devices_of_a_process_share_256_regions() {
    under(&RELEASES, |release| {
        let fill = |device| {
            ok!(aclrtSetDevice(device));
            let buffer = Buffer::filled(0, 256);
            for byte in 0..128 {
                register(buffer.at.wrapping_byte_add(byte), 1).unwrap();
            }
            buffer
        };
        let buffers = [fill(0), fill(1)];
        let one_more = register(buffers[1].at.wrapping_byte_add(128), 1);
        if release == 0 {
            fails(one_more, R::HCCL_E_UNAVAIL, &["this process", "256"]);
        } else {
            one_more.unwrap();
        }
    });
}

fn malloc_host(bytes: usize) -> *mut c_void {
    let mut memory = ptr::null_mut();
    ok!(aclrtMallocHost(&mut memory, bytes));
    memory
}

#[test]
fn pinned_memory_is_aligned_to_4_kib_and_never_to_64_kib() {
    let _stream = Stream::on(0);
    let sizes = [1, 4032, 4096, 65_536, 2 << 20].repeat(8);
    for memory in Vec::from_iter(sizes.into_iter().map(malloc_host)) {
        assert_eq!(memory.addr() % 4096, 0);
        assert_ne!(memory.addr() % 65_536, 0);
        ok!(aclrtFreeHost(memory));
    }
}

#[test]
fn a_host_region_must_start_on_a_page() {
    threads(2, |rank| {
        let rank = init("host-page", rank, 2, 0).unwrap();
        let memory = malloc_host(65_536 + 16);
        let prepare_with = |addr| {
            let type_ = HcclMemType::HCCL_MEM_TYPE_HOST;
            let mut handle = ptr::null_mut();
            let mem = HcclMem {
                type_,
                addr,
                size: 16,
            };
            ok!(HcclRegisterGlobalMem(&mem, &mut handle));
            ok!(HcclCommBindMem(rank.comm, handle));
            let outcome = prepare(&rank, 30);
            ok!(HcclCommUnbindMem(rank.comm, handle));
            ok!(HcclDeregisterGlobalMem(handle));
            outcome
        };
        fails(
            prepare_with(memory.wrapping_byte_add(64)),
            R::HCCL_E_RUNTIME,
            &["page boundary"],
        );
        prepare_with(memory.map_addr(|at| at.next_multiple_of(65_536))).unwrap();
        ok!(aclrtFreeHost(memory));
    });
}

#[test]
fn a2_cards_without_hccs_link_only_if_roce_is_forced() {
    let a2 = ("HCCL_MOCK_SOC", "Ascend910B3");
    let pcie = ("HCCL_MOCK_FAULT", "pcie");
    let forced = ("HCCL_INTRA_ROCE_ENABLE", "1");
    under(&[&[a2, pcie], &[a2, pcie, forced]], |case| {
        threads(2, |rank| {
            let table = table_of_two(["a", "a"], 2, "");
            let outcome = prepare(&init_from(&table, &own("pcie"), rank, 2, 0).unwrap(), 30);
            match case {
                0 => fails(outcome, R::HCCL_E_NOT_SUPPORT, &["PCIe"]),
                _ => outcome.unwrap(),
            }
        });
    });
}

#[test]
fn one_thread_puts_from_two_devices() {
    let [a, b] = linked("one-thread", 0);
    // Registering makes HCCL remember device 0 for this thread.
    ok!(aclrtSetDevice(0));
    assert_eq!(register(a.buffer.at, 16), Ok(a.handle));
    put(&a.rank, 1, &[op((&a.buffer, 0), (&b.buffer, 0), 1)]).unwrap();
    a.rank.stream.sync().unwrap();
    put(&b.rank, 0, &[op((&b.buffer, 3), (&a.buffer, 3), 1)]).unwrap();
    b.rank.stream.sync().unwrap();
    assert_eq!(a.buffer.read(), [0, 0, 0, 1]);
    assert_eq!(b.buffer.read(), [0, 1, 1, 1]);
}

/// A name that no other run of the test has.
fn own(name: &str) -> String {
    format!("{name}-{}", process::id())
}

/// Cards 0 and 1 on these servers. Card 1's address ends in `last_byte`.
fn table_of_two(servers: [&str; 2], last_byte: u8, extra_keys: &str) -> String {
    let device = |rank, byte| {
        format!(r#"{{"device_id": "{rank}", "rank_id": "{rank}", "device_ip": "192.0.2.{byte}"}}"#)
    };
    let server = |id, devices| format!(r#"{{"server_id": "{id}", "device": [{devices}]}}"#);
    let list = match servers {
        [a, b] if a == b => server(a, [device(0, 1), device(1, last_byte)].join(",")),
        [a, b] => [server(a, device(0, 1)), server(b, device(1, last_byte))].join(","),
    };
    format!(r#"{{{extra_keys} "status": "completed", "version": "1.0", "server_list": [{list}]}}"#)
}

#[test]
fn peers_need_the_same_addresses_but_not_the_same_table() {
    under(&[&[("HCCL_MOCK_SOC", "Ascend910B3")]], |_| {
        let link = |name, tables: [String; 2], seconds| {
            threads(2, |rank| {
                let end = init_from(&tables[rank as usize], &own(name), rank, 2, 0).unwrap();
                prepare(&end, seconds)
            })
        };
        // HCCS does not use `device_ip`, and RoCE does not use the server's name.
        let count = r#""server_count": "1","#;
        let hccs = [(2, ""), (3, count)].map(|(ip, keys)| table_of_two(["a", "a"], ip, keys));
        assert_eq!(link("hccs", hccs, 30), [Ok(()), Ok(())]);
        let roce = [["a", "b"], ["c", "d"]].map(|servers| table_of_two(servers, 2, ""));
        assert_eq!(link("roce", roce, 30), [Ok(()), Ok(())]);
        let stale = [2, 3].map(|ip| table_of_two(["a", "b"], ip, ""));
        for outcome in link("stale", stale, 1) {
            fails(outcome, R::HCCL_E_TIMEOUT, &["addresses"]);
        }
    });
}

#[test]
fn on_a3_a_link_without_super_device_ids_connects_only_over_roce() {
    under(&[&[], &[("HCCL_INTRA_ROCE_ENABLE", "1")]], |case| {
        threads(2, |rank| {
            let table = table_of_two(["a", "a"], 2, "");
            let outcome = prepare(&init_from(&table, &own("no-ids"), rank, 2, 0).unwrap(), 30);
            match case {
                0 => fails(outcome, R::HCCL_E_TIMEOUT, &["super_device_id"]),
                _ => outcome.unwrap(),
            }
        });
    });
}
