use std::{sync::mpsc, time::Duration};

use hccl::{Comm, Config, Element, Operand, Result, SharedBuffer, Stream, View, ViewMut, testing};

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// What a buffer holds where nothing may write.
pub const GAP: i32 = -1;

/// Runs `body` on each rank, with a compute stream.
pub fn ranks<R: Send>(size: usize, body: impl Fn(Comm, &Stream) -> Result<R> + Sync) -> Vec<R> {
    let outcome = hccl::spawn(size, |comm| {
        let stream = comm.device().new_stream()?;
        stream.set_timeout(TIMEOUT);
        body(comm, &stream)
    });
    outcome.unwrap()
}

/// Another group of the same ranks.
pub fn twin(comm: &Comm) -> Result<Comm> {
    let all = Vec::from_iter(0..comm.size());
    Ok(comm.sub_group(&all, &Config::new())?.expect("a member"))
}

pub fn shared<T: Element>(stream: &Stream, data: &[T]) -> Result<SharedBuffer<T>> {
    Ok(stream.upload(data)?.into_shared())
}

pub fn gaps(stream: &Stream, len: usize) -> Result<SharedBuffer<i32>> {
    shared(stream, &vec![GAP; len])
}

/// Queues a kernel that writes `data`.
pub fn produce<T: Element>(stream: &Stream, mut to: ViewMut<'_, T>, data: Vec<T>) -> Result<()> {
    let operands = [Operand::output(&mut to)];
    testing::kernel(stream, "produce", &operands, move |m| m.write(0, &data))
}

/// Queues a kernel that reads `from`, and gives a way to learn what it saw.
pub fn consume<T: Element>(
    stream: &Stream,
    from: View<'_, T>,
) -> Result<impl FnOnce() -> Vec<T> + use<T>> {
    let (sender, receiver) = mpsc::channel();
    testing::kernel(stream, "consume", &[Operand::input(&from)], move |m| {
        let _ = sender.send(m.read(0)?);
        Ok(())
    })?;
    Ok(move || receiver.recv_timeout(TIMEOUT).unwrap())
}

/// Holds `stream` up until the result is dropped.
pub fn hold(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (sender, receiver) = mpsc::channel();
    testing::kernel(stream, "hold", &[], move |_| {
        let _ = receiver.recv_timeout(TIMEOUT);
        Ok(())
    })?;
    Ok(sender)
}
