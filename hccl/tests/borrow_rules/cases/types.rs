use hccl::{Device, LogicalId, SharedHostBuffer};

fn logical_id_as_physical(id: LogicalId) {
    let _ = Device::from_physical_id(id);
}

fn slice_of_what_peers_write(host: SharedHostBuffer<u8>) {
    let _: &[u8] = &host;
}

fn main() {}
