//! The default deadline, and the setting that a timeout names.

use std::time::Duration;

use hccl::{Comm, Config, Device, ErrorKind, Result, RootInfo, Runtime, RuntimeConfig, testing};
use test_support::{assert_fails, process::alone};

fn assert_default(seconds: u64) -> Result<()> {
    let expected = Duration::from_secs(seconds);
    assert_eq!(Runtime::get()?.timeout(), expected);
    assert_eq!(Device::new(0)?.new_stream()?.timeout(), expected);
    assert_eq!(hccl::spawn(1, |comm| Ok(comm.timeout()))?, [expected]);
    Ok(())
}

#[test]
fn the_default_outlasts_a_raised_connect_timeout() {
    let variables = [("HCCL_RS_TIMEOUT_MS", ""), ("HCCL_CONNECT_TIMEOUT", "900")];
    alone(&variables, || assert_default(990));
}

#[test]
fn the_default_is_not_lowered() {
    let variables = [("HCCL_RS_TIMEOUT_MS", ""), ("HCCL_EXEC_TIMEOUT", "68")];
    alone(&variables, || assert_default(600));
}

#[test]
fn no_execution_timeout_means_no_default_deadline() {
    let variables = [("HCCL_RS_TIMEOUT_MS", ""), ("HCCL_EXEC_TIMEOUT", "0")];
    alone(&variables, || {
        assert!(Runtime::get()?.timeout() > Duration::from_secs(100 * 365 * 24 * 3600));
        hccl::spawn(2, |comm| {
            let stream = comm.device().new_stream()?;
            comm.barrier(&stream)?;
            pollster::block_on(stream.completion()?)?;
            stream.synchronize()
        })?;
        Ok(())
    });
}

#[test]
fn the_default_follows_a_communicators_execution_timeout() {
    alone(&[("HCCL_RS_TIMEOUT_MS", "")], || {
        let earlier = Device::new(0)?.new_stream()?;
        let config = Config::new().with_execution_timeout(Duration::from_secs(3600));
        Comm::from_devices(&[earlier.device()], &config)?;
        assert_eq!(earlier.timeout(), Duration::from_secs(3690));
        assert_default(3690)
    });
}

#[test]
fn our_own_variable_wins() {
    let variables = [("HCCL_RS_TIMEOUT_MS", "20000"), ("HCCL_EXEC_TIMEOUT", "0")];
    alone(&variables, || assert_default(20));
}

#[test]
fn the_programs_choice_wins() {
    alone(&[("HCCL_CONNECT_TIMEOUT", "7200")], || {
        Runtime::init(&RuntimeConfig::new().with_timeout(Duration::from_secs(21)))?;
        assert_default(21)
    });
}

#[track_caller]
fn names(outcome: Result<()>, setting: &str) {
    assert_fails(outcome, ErrorKind::Timeout, setting);
}

fn join_alone(device: usize, config: Config) -> Result<()> {
    let device = Device::new(device)?;
    Comm::from_root_info(&RootInfo::new(device)?, 0, 2, device, &config).map(drop)
}

#[test]
fn a_timeout_names_the_setting_that_ended_it() {
    alone(&[("HCCL_RS_TIMEOUT_MS", "300")], || {
        let stream = Device::new(0)?.new_stream()?;
        let (open, gate) = std::sync::mpsc::channel::<()>();
        testing::kernel(&stream, "stuck", &[], move |_| Ok(_ = gate.recv()))?;
        names(stream.synchronize(), "HCCL_RS_TIMEOUT_MS");
        names(stream.completion()?.wait(), "HCCL_RS_TIMEOUT_MS");
        let brief = Duration::from_millis(5);
        names(stream.synchronize_timeout(brief), "that this wait");
        stream.set_timeout(brief);
        names(
            pollster::block_on(stream.completion()?),
            "`Stream::set_timeout`",
        );
        drop(open);
        names(join_alone(1, Config::new()), "HCCL_RS_TIMEOUT_MS");
        Ok(())
    });
}

#[test]
fn an_init_names_the_configs_timeout_or_hccls() {
    alone(&[("HCCL_MOCK_TIMEOUT_MS", "1500")], || {
        let within = |millis| Config::new().with_timeout(Duration::from_millis(millis));
        names(join_alone(2, within(5)), "`Config::with_timeout`");
        names(join_alone(3, within(60_000)), "HCCL_CONNECT_TIMEOUT");
        Ok(())
    });
}

#[test]
fn a_collective_names_hccls_timeout() {
    alone(&[("HCCL_EXEC_TIMEOUT", "2")], || {
        let comms = crate::connected(2, Comm::barrier)?;
        let stream = comms[0].device().new_stream()?;
        comms[0].barrier(&stream)?;
        names(stream.synchronize(), "HCCL_EXEC_TIMEOUT");
        Ok(())
    });
}

#[test]
fn links_and_endpoints_name_their_own_settings() {
    alone(&[], || {
        let brief = Duration::from_millis(50);
        // It accepts connections, and never answers.
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = silent.local_addr().unwrap();
        let secret = hccl::Secret::new("a secret of this test")?;

        let config = hccl::messaging::Config::new().with_timeout(brief);
        let endpoint = hccl::messaging::Endpoint::connect(address, &secret, &config);
        assert_fails(endpoint, ErrorKind::Timeout, "`Config::with_timeout`");

        let device = Device::new(0)?;
        let region =
            hccl::link::Region::register("kv", &device.alloc::<u8>(2 << 20)?.into_shared())?;
        let builder = hccl::link::Link::builder(device).with_region(&region);
        let link = builder.with_timeout(brief).connect(address, &secret);
        assert_fails(link, ErrorKind::Timeout, "`LinkBuilder::with_timeout`");
        Ok(())
    });
}
