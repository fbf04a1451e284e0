//! Moves blocks of torch's KV cache between two processes.

use std::time::Duration;

use hccl::{
    Device, Secret,
    link::{self, LinkBuilder, PagedCache, Region, RemoteCache, Transfer},
};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyBytes};

use crate::{Closable, detached, torch};

const NAME: &str = "kv";

/// A paged KV cache in torch's memory, registered for transfer.
#[pyclass(frozen, weakref)]
pub struct KvCache {
    cache: Closable<PagedCache>,
    device: Device,
}

#[pymethods]
impl KvCache {
    /// Registers a tensor of shape `(layers, 2, blocks, ...)` that starts on a 2 MiB boundary.
    #[new]
    fn new(py: Python, tensor: Bound<PyAny>) -> PyResult<Py<Self>> {
        let memory = torch::buffer(&tensor)?.into_shared();
        let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
        let [_, per_layer, blocks, block @ ..] = shape.as_slice() else {
            let message = format!("the shape is {shape:?}, not (layers, 2, blocks, ...)");
            return Err(PyValueError::new_err(message));
        };
        let block_len: usize = block.iter().product();
        let device = memory.device();
        let cache = detached(py, || {
            let _region = Region::register(NAME, &memory)?;
            let tensors: Vec<_> = memory.view().chunks(blocks * block_len)?.collect();
            let layers = tensors
                .chunks(*per_layer)
                .map(|layer| layer.iter().copied());
            PagedCache::new(NAME, layers, block_len)
        })?;
        let cache = Closable::new(cache);
        torch::closed_at_exit(py, Self { cache, device })
    }

    /// Listens for peers, which can read and write the whole cache once they prove `secret`.
    fn listen(&self, py: Python, address: &str, secret: &str) -> PyResult<Py<Listener>> {
        let listener = detached(py, || {
            let (builder, cache) = self.builder()?;
            let listener = builder.listen(address, &Secret::new(secret)?)?;
            Ok(Listener {
                address: listener.local_addr().to_string(),
                open: Closable::new((listener, cache)),
            })
        })?;
        torch::closed_at_exit(py, listener)
    }

    /// Connects to a peer that listens.
    fn connect(&self, py: Python, address: &str, secret: &str) -> PyResult<Py<Link>> {
        let link = detached(py, || {
            let (builder, cache) = self.builder()?;
            Link::new(builder.connect(address, &Secret::new(secret)?)?, cache)
        })?;
        torch::closed_at_exit(py, link)
    }

    /// Lets go of the tensor. Links that are open keep it until they close.
    fn close(&self, py: Python) {
        py.detach(|| drop(self.cache.take()));
    }
}

impl KvCache {
    fn builder(&self) -> hccl::Result<(LinkBuilder, PagedCache)> {
        let builder = link::Link::builder(self.device);
        self.cache
            .with(|cache| Ok((builder.with_cache(cache), cache.clone())))
    }
}

/// Gives a link for each peer that connects.
#[pyclass(frozen, weakref)]
pub struct Listener {
    /// Where it listens, as `IP:PORT`.
    #[pyo3(get)]
    address: String,
    open: Closable<(link::Listener, PagedCache)>,
}

#[pymethods]
impl Listener {
    /// Waits for the next peer.
    #[pyo3(signature = (timeout = Duration::from_secs(120)))]
    fn accept(&self, py: Python, timeout: Duration) -> PyResult<Py<Link>> {
        let accept = |(listener, cache): &(link::Listener, PagedCache)| {
            Link::new(listener.accept(timeout)?, cache.clone())
        };
        torch::closed_at_exit(py, detached(py, || self.open.with(accept))?)
    }

    /// Stops listening. The links that it has given stay open.
    fn close(&self, py: Python) {
        py.detach(|| drop(self.open.take()));
    }
}

/// A connection between two caches.
#[pyclass(frozen, weakref)]
pub struct Link {
    open: Closable<Ends>,
    device: Device,
}

struct Ends {
    link: link::Link,
    ours: PagedCache,
    theirs: RemoteCache,
}

#[pymethods]
impl Link {
    /// Writes our blocks over the peer's, in every layer, after torch's work on its current stream.
    fn push(&self, py: Python, ours: Vec<usize>, theirs: Vec<usize>) -> PyResult<()> {
        self.transfer(py, |it| it.link.push(&it.ours, &ours, &it.theirs, &theirs))
    }

    /// Like `push`, the other way.
    fn pull(&self, py: Python, ours: Vec<usize>, theirs: Vec<usize>) -> PyResult<()> {
        self.transfer(py, |it| it.link.pull(&it.ours, &ours, &it.theirs, &theirs))
    }

    /// Sends `message` once the transfers so far have landed.
    fn notify(&self, py: Python, message: &[u8]) -> PyResult<()> {
        detached(py, || self.open.with(|it| it.link.notify(message)))
    }

    /// Waits for the peer's next message.
    #[pyo3(signature = (timeout = Duration::from_secs(120)))]
    fn notification(&self, py: Python, timeout: Duration) -> PyResult<Py<PyBytes>> {
        let message = detached(py, || self.open.with(|it| it.link.notification(timeout)))?;
        Ok(PyBytes::new(py, &message).unbind())
    }

    /// Lets both ends' transfers finish, and disconnects.
    fn close(&self, py: Python) -> PyResult<()> {
        detached(py, || self.open.take().map_or(Ok(()), |it| it.link.close()))
    }
}

impl Link {
    fn new(link: link::Link, ours: PagedCache) -> hccl::Result<Self> {
        let theirs = link.remote_cache(NAME)?;
        let device = link.device();
        let open = Closable::new(Ends { link, ours, theirs });
        Ok(Self { open, device })
    }

    /// Puts a transfer after the stream's work so far, and blocks until it has landed.
    ///
    /// The stream could wait for it instead. But after a failure it would wait until it is
    /// aborted, and torch would never learn why.
    fn transfer(
        &self,
        py: Python,
        start: impl FnOnce(&Ends) -> hccl::Result<Transfer> + Send,
    ) -> PyResult<()> {
        let stream = torch::current_stream(py, self.device)?;
        let ordered = |ends: &Ends| {
            ends.link.wait_event(&stream.record()?)?;
            start(ends)?.wait()
        };
        detached(py, || self.open.with(ordered))
    }
}
