//! A mistake in one of CANN's variables is named, with its remedy.

use hccl::{Device, ErrorKind::*};
use test_support::{assert_fails, process::alone};

/// Each test has an init fail with these variables, and mention the clues.
macro_rules! refused {
    ($($test:ident: $variables:expr => $kind:ident, $clues:expr;)*) => {
        $(#[test]
        fn $test() {
            alone(&$variables, || {
                assert_fails(hccl::spawn(2, |_| Ok(())), $kind, &$clues);
                Ok(())
            });
        })*
    };
}

refused! {
    an_empty_value: [("HCCL_BUFFSIZE", "")]
        => InvalidInput, ["HCCL_BUFFSIZE is \"\"", "so unset it"];
    a_value_from_a_file_with_windows_line_ends: [("HCCL_RDMA_SL", "4\r")]
        => InvalidInput, ["HCCL_RDMA_SL is \"4\\r\"", "line ends"];
    a_misspelt_mode: [("HCCL_OP_EXPANSION_MODE", "AICPU")]
        => InvalidInput, ["HCCL_OP_EXPANSION_MODE is \"AICPU\"", "AI_CPU"];
    roce_turned_off_alone: [("HCCL_INTRA_ROCE_ENABLE", "0")]
        => InvalidInput, ["HCCL_INTRA_ROCE_ENABLE is \"0\"", "or unset both"];
    an_address_of_another_host: [("HCCL_IF_IP", "192.0.2.7")]
        => InvalidInput, ["HCCL_IF_IP is \"192.0.2.7\"", "ip address"];
    a_refusal_with_no_error_id: [("HCCL_RDMA_QPS_PER_CONNECTION", "64")]
        => InvalidInput, ["HCCL_RDMA_QPS_PER_CONNECTION is \"64\"", "1 to 32"];
    no_visible_device: [("ASCEND_RT_VISIBLE_DEVICES", "")]
        => Unavailable, ["is empty, which hides every device"];
    devices_out_of_order: [("ASCEND_RT_VISIBLE_DEVICES", "3,2")]
        => Unavailable, ["is \"3,2\"", "ascending"];
}

#[test]
fn a_device_behind_a_space_is_explained() {
    alone(&[("ASCEND_RT_VISIBLE_DEVICES", "0, 1")], || {
        assert_eq!(Device::all()?.len(), 1);
        let clues = ["is \"0, 1\"", "up to the first space"];
        assert_fails(Device::new(1), InvalidInput, &clues);
        Ok(())
    });
}
