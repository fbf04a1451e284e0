//! Registration, and what a builder refuses.

use hccl::{
    Device, ErrorKind, Feature, Result, Runtime,
    link::{Extent, Link, PagedCache, Path, Region},
};
use test_support::{assert_fails, assert_invalid, roles};

use crate::fixture::*;

const HUGE_PAGE: usize = 2 << 20;
const HOST_PAGE: usize = 64 << 10;

#[test]
fn an_identical_range_is_shared_and_counted() -> Result<()> {
    let a = End::new(0, 32)?;
    let b = End::new(1, 32)?;
    drop(Region::register("again", &a.memory)?);
    let alias = Region::register("alias", &a.memory)?;
    let builder = a.builder().with_region(&alias).with_region(&a.region);
    let (_near, far) = link(&builder, &b.builder())?;
    drop(alias);
    assert_eq!(far.remote_region("alias")?.byte_len(), 32);
    assert_works(&far, &b, &a);
    Ok(())
}

#[test]
fn an_overlap_names_both_regions_until_the_first_is_gone() -> Result<()> {
    let memory = Device::new(0)?.alloc_aligned::<u8>(2 * HUGE_PAGE)?;
    let upper = Region::register("upper", &memory.share(HUGE_PAGE..)?)?;
    let _neighbour = Region::register("lower", &memory.share(..HUGE_PAGE)?)?;
    let head = memory.share(HUGE_PAGE..HUGE_PAGE + 1)?;
    assert_invalid(
        Region::register("head", &head),
        &["\"head\"", "overlaps", "\"upper\""],
    );
    assert_invalid(Region::register("all", &memory), &["\"all\"", "\"upper\""]);
    drop(upper);
    assert_eq!(Region::register("head", &head)?.byte_len(), 1);
    Ok(())
}

#[test]
fn misaligned_empty_and_nameless_memory_is_refused() -> Result<()> {
    let memory = Device::new(0)?.alloc_aligned::<u8>(1024)?;
    assert_invalid(
        Region::register("x", &memory.share(64..)?),
        &["2 MiB", "alloc_aligned"],
    );
    assert_invalid(Region::register("x", &memory.share(..0)?), &["empty"]);
    assert_invalid(Region::register("", &memory), &["name"]);
    Ok(())
}

#[test]
fn shared_host_memory_starts_on_the_largest_page_and_a_host_region_must() -> Result<()> {
    for len in [1, 100, HOST_PAGE, 3 * HUGE_PAGE] {
        let memory = Device::new(0)?.alloc_shared_host::<u8>(len)?;
        assert_eq!(memory.as_raw().addr() % HOST_PAGE, 0);
        assert!(memory.to_vec()? == vec![0; len]);
        Region::register_host("whole", &memory)?;
    }
    let memory = Device::new(0)?.alloc_shared_host::<u8>(2 * HOST_PAGE)?;
    for start in [64, 4096] {
        let region = Region::register_host("part", &memory.share(start..)?);
        assert_invalid(region, &["64 KiB", "alloc_shared_host"]);
    }
    Region::register_host("part", &memory.share(HOST_PAGE..)?).map(drop)
}

#[test]
fn three_hundred_tensors_travel_as_views_of_one_region() -> Result<()> {
    let a = End::new(0, 300 * 8)?;
    let b = End::new(1, 300 * 8)?;
    let cache = |end: &End| PagedCache::new("c", end.memory.view().chunks(8)?.map(|t| [t]), 4);
    let ours = cache(&a)?;
    let theirs = cache(&b)?;
    let (near, _far) = link(&a.builder(), &b.builder().with_cache(&theirs))?;
    assert_eq!(near.remote_regions().count(), 1);
    near.push(&ours, &[0, 1], &near.remote_cache("c")?, &[1, 0])?
        .wait()?;
    let swapped = |tensor: &[u8]| [&tensor[4..], &tensor[..4]].concat();
    assert_eq!(
        b.read(),
        Vec::from_iter(a.read().chunks(8).flat_map(swapped))
    );
    Ok(())
}

#[test]
fn the_region_limit_follows_the_release_and_the_setting() {
    let role = "regions::role_over_the_limit";
    roles::run(role, &[("HCCL_MOCK_RELEASE", "8.5.0"), ("LIMIT", "256")]);
    roles::run(role, &[("HCCL_MOCK_REGIONS", "3"), ("LIMIT", "3")]);
}

#[test]
#[ignore = "a role that another test starts"]
fn role_over_the_limit() -> Result<()> {
    let limit: usize = roles::setting("LIMIT").parse().unwrap();
    let memory = Device::new(0)?.alloc_shared_host::<u8>((limit + 1) * HOST_PAGE)?;
    let register = |n: usize| {
        let start = n * HOST_PAGE;
        Region::register_host(&format!("tensor {n}"), &memory.share(start..=start)?)
    };
    let mut regions = (0..limit).map(register).collect::<Result<Vec<_>>>()?;
    let clues = [&format!("region {}", limit + 1), "register one buffer"];
    assert_fails(register(limit), ErrorKind::Unavailable, &clues);
    regions.pop();
    register(limit).map(drop)
}

#[test]
fn an_old_release_and_ascend_950_report_the_feature_unavailable() {
    let role = "regions::role_unavailable";
    roles::run(
        role,
        &[
            ("HCCL_MOCK_RELEASE", "8.1.RC1"),
            ("CLUE", "CANN 8.5 or later"),
        ],
    );
    roles::run(
        role,
        &[("HCCL_MOCK_SOC", "Ascend950"), ("CLUE", "Ascend 950")],
    );
}

#[test]
#[ignore = "a role that another test starts"]
fn role_unavailable() -> Result<()> {
    let device = Device::new(0)?;
    let clue = roles::setting("CLUE");
    assert!(!Runtime::get()?.supports(Feature::OneSided));
    let region = Region::register("kv", &device.alloc_aligned::<u8>(1)?);
    assert_fails(region, ErrorKind::Unsupported, clue.as_str());
    let link = Link::builder(device).connect("127.0.0.1:0", &secret());
    assert_fails(link, ErrorKind::Unsupported, clue.as_str());
    Ok(())
}

#[test]
fn on_a2_host_memory_needs_roce() {
    let role = "regions::role_host_memory";
    let a2 = ("HCCL_MOCK_SOC", "Ascend910B3");
    let pcie = ("HCCL_INTRA_PCIE_ENABLE", "1");
    roles::run(role, &[a2, pcie, ("HCCL_INTRA_ROCE_ENABLE", "0")]);
    roles::run(role, &[a2, ("HCCL_INTRA_ROCE_ENABLE", "1")]);
    roles::run(role, &[a2, ("HCCL_INTRA_ROCE_ENABLE", "01")]);
}

#[test]
#[ignore = "a role that another test starts"]
fn role_host_memory() -> Result<()> {
    let a = End::new(0, 4)?;
    let b = End::new(1, 4)?;
    let mut host = a.stream.device().alloc_shared_host::<u8>(8)?;
    let builder = a
        .builder()
        .with_region(&Region::register_host("host", &host)?)
        .with_device_ip([192, 0, 2, 1].into());
    let (near, far) = link(&builder, &b.builder().with_device_ip([192, 0, 2, 2].into()))?;
    let got = near.get(&mut host, &near.remote_region("kv")?, whole(4));
    if roles::setting("HCCL_INTRA_ROCE_ENABLE") == "0" {
        assert_fails(got, ErrorKind::Unsupported, &["local host memory"]);
        assert_works(&near, &a, &b);
        return Ok(());
    }
    got?.wait()?;
    far.put(
        &b.memory,
        &far.remote_region("host")?,
        [Extent::new(0, 4, 4)],
    )?
    .wait()?;
    assert_eq!(
        (far.path(), host.to_vec()?),
        (Path::Roce, pattern(1, 4).repeat(2))
    );
    Ok(())
}

#[test]
fn memory_that_was_registered_after_connecting_is_refused() -> Result<()> {
    let (_ends, link, _far) = pair(8)?;
    let late = End::new(0, 8)?;
    let put = link.put(&late.memory, &link.remote_region("kv")?, whole(8));
    assert_invalid(put, &["no region of this link", "before connecting"]);
    assert_invalid(link.remap(&late.memory), &["no region of this link"]);
    link.check()
}

#[test]
fn a_wrong_builder_is_refused_before_any_peer_is_sought() -> Result<()> {
    let a = End::new(0, 8)?;
    let twin = End::new(0, 8)?;
    let b = End::new(1, 8)?;
    for (builder, clue) in [
        (Link::builder(Device::new(0)?), "needs a region"),
        (a.builder().with_region(&b.region), "of device 1"),
        (a.builder().with_region(&twin.region), "the same name"),
        (a.builder().with_rdma_traffic_class(130), "multiple of 4"),
        (a.builder().with_rdma_service_level(8), "above 7"),
    ] {
        assert_invalid(builder.listen("127.0.0.1:0", &secret()), &[clue]);
    }
    assert_invalid(
        a.builder().listen("127.0.0.1", &secret()),
        &["a host and a port"],
    );
    let taken = listen(&a.builder());
    let again = a.builder().listen(taken.local_addr(), &secret());
    assert_fails(again, ErrorKind::Unavailable, &["listening on"]);
    Ok(())
}
