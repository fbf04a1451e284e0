//! Links that a release, a server or a network does not allow.

use std::{net::Ipv4Addr, sync::OnceLock, thread};

use hccl::{
    Device, ErrorKind, Result,
    link::{Link, LinkBuilder, Path, Region},
};
use test_support::{
    assert_fails, assert_mentions,
    process::{TestProcess, alone, next_line, role},
};

use crate::{fixture::*, tables};

const CANN_8_5: &[(&str, &str)] = &[("HCCL_MOCK_RELEASE", "8.5.0")];
const A2: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend910B3");
const PCIE: (&str, &str) = ("HCCL_MOCK_FAULT", "pcie");
const FORCED_ROCE: (&str, &str) = ("HCCL_INTRA_ROCE_ENABLE", "1");
/// What HCCL does when a device's address is stale.
const PREPARE_TIMES_OUT: (&str, &str) = ("HCCL_MOCK_FAULT", "fail call=HcclCommPrepare code=9");

#[test]
fn on_8_5_a_second_device_is_refused_at_once_and_links_from_its_own_process() -> Result<()> {
    if role().as_deref() == Some("peer") {
        let end = End::new(1, 8)?;
        let link = end.builder().connect(next_line().unwrap(), &secret())?;
        link.put(&end.memory, &link.remote_region("kv")?, whole(8))?
            .wait()?;
        link.notify(b"landed")?;
        return link.close();
    }
    alone(CANN_8_5, || {
        let first = End::new(0, 8)?;
        let second = End::new(1, 8)?.builder();
        let listener = listen(&first.builder());
        let address = listener.local_addr();
        let clues = ["CANN 8.5", "give device 1 a process of its own"];
        let kind = ErrorKind::Unsupported;
        assert_fails(second.connect(address, &secret()), kind, &clues);
        assert_fails(second.listen("127.0.0.1:0", &secret()), kind, &clues);
        assert_fails(
            second.pair(&tables::one_server(&[0, 1]), 1, 0),
            kind,
            &clues,
        );

        let mut peer = TestProcess::start("peer", CANN_8_5);
        peer.send_line(&address.to_string());
        let link = listener.accept(TIMEOUT)?;
        assert_eq!(link.notification(TIMEOUT)?, b"landed");
        assert_eq!(first.read(), pattern(1, 8));
        link.close()?;
        peer.finish();
        Ok(())
    });
    Ok(())
}

#[test]
fn on_8_5_a_refused_rank_ends_the_accept_of_another() {
    alone(CANN_8_5, || {
        let listener = listen(&End::new(0, 8)?.builder());
        let accepted = OnceLock::new();
        let outcome = hccl::spawn(2, |comm| match comm.rank() {
            0 => {
                accepted.get_or_init(|| listener.accept(TIMEOUT).map(drop));
                Ok(())
            }
            _ => {
                let builder = End::new(1, 8)?.builder();
                builder.connect(listener.local_addr(), &secret()).map(drop)
            }
        });
        assert_fails(outcome, ErrorKind::Unsupported, "a process of its own");
        assert_fails(
            accepted.into_inner().unwrap(),
            ErrorKind::Poisoned,
            "CANN 8.5",
        );
        Ok(())
    });
}

#[test]
fn on_8_5_the_region_limit_counts_all_devices() {
    alone(CANN_8_5, || {
        let register = |n: usize| {
            let memory = Device::new(n % 2)?.alloc_shared_host::<u8>(1)?;
            Region::register_host("tensor", &memory)
        };
        let _regions = (0..256).map(register).collect::<Result<Vec<_>>>()?;
        let clue = "region 257 of this process";
        assert_fails(register(256), ErrorKind::Unavailable, clue);
        Ok(())
    });
}

/// An end on `card`, whose address ends in 10 + `card`.
fn builder_with_ip(card: u8) -> Result<LinkBuilder> {
    let ip = Ipv4Addr::new(192, 0, 2, 10 + card);
    Ok(End::new(card.into(), 8)?
        .builder()
        .with_device_ip(ip.into()))
}

/// What the caller on card 3 gets from a listener on card 2.
fn connect_3_to_2() -> Result<Link> {
    let listener = listen(&builder_with_ip(2)?);
    let address = listener.local_addr();
    thread::spawn(move || listener.accept(TIMEOUT));
    builder_with_ip(3)?.connect(address, &secret())
}

#[test]
fn a2_cards_without_hccs_are_named_with_the_remedy() {
    alone(&[A2, PCIE], || {
        let clues = ["cards 2 and 3", "no HCCS", "HCCL_INTRA_ROCE_ENABLE=1"];
        assert_mentions(&connect_3_to_2().unwrap_err(), &clues);
        let paired = builder_with_ip(2)?.pair(&tables::one_server(&[2, 3]), 0, 1);
        assert_fails(paired, ErrorKind::Unsupported, &clues);
        Ok(())
    });
}

#[test]
fn a2_cards_without_hccs_link_over_forced_roce() {
    alone(&[A2, PCIE, FORCED_ROCE], || {
        assert_eq!(connect_3_to_2()?.path(), Path::Roce);
        Ok(())
    });
}

#[test]
fn a_timeout_over_roce_names_both_addresses_and_their_sources() {
    alone(&[FORCED_ROCE, PREPARE_TIMES_OUT], || {
        let by_address = [
            "card 2 of server 127.0.0.1 at 192.0.2.12 (from `with_device_ip`)",
            "card 3 of server 127.0.0.1 at 192.0.2.13 (from `with_device_ip`)",
            "hccn_tool",
        ];
        assert_mentions(&connect_3_to_2().unwrap_err(), &by_address);
        let by_table = [
            "card 0 of server node0 at 192.0.2.1 (from the rank table)",
            "card 1 of server node1 at 192.0.2.2 (from the rank table)",
        ];
        let paired = End::new(0, 8)?.builder().pair(&tables::two_pods(), 0, 1);
        assert_fails(paired, ErrorKind::Timeout, &by_table);
        Ok(())
    });
}
