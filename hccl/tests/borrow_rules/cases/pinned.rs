use hccl::{DeviceBuffer, PinnedBuffer, Result, Stream};

fn write_during_a_copy(stream: &Stream, mut host: PinnedBuffer<u8>, mut x: DeviceBuffer<u8>) -> Result<()> {
    let bytes = host.as_mut_slice()?;
    stream.copy(&host, &mut x)?;
    bytes[0] = 1;
    Ok(())
}

fn read_during_a_copy(stream: &Stream, mut host: PinnedBuffer<u8>, x: DeviceBuffer<u8>) -> Result<u8> {
    let bytes = host.as_slice()?;
    stream.copy(&x, &mut host)?;
    Ok(bytes[0])
}

fn main() {}
