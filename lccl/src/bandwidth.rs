//! Timing a collective.

use std::time::{Duration, Instant};

use hccl::{ReduceOp, Result, Stream};

use crate::Lccl;

impl Lccl {
    /// The time that `calls` rounds of `call` and a synchronize of `stream` take on the slowest
    /// rank. Every rank calls it, they start together, and all get the same figure.
    ///
    /// LCCL declares a `BandwidthTest`, but has no code for it. This replaces it, and times
    /// any operation.
    ///
    /// # Errors
    /// The first error of `call`, or of a wait for `stream`.
    ///
    /// # Examples
    /// ```
    /// lccl::spawn(2, |lccl| {
    ///     let stream = lccl.device().new_stream()?;
    ///     let mut buffer = stream.zeros::<u8>(1 << 16)?;
    ///     let time = lccl.bandwidth_test(&stream, 10, |s| lccl.broadcast(s, &mut buffer, 0))?;
    ///     println!("{:.2} GB/s", (10 << 16) as f64 / time.as_secs_f64() / 1e9);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "BandwidthTest")]
    pub fn bandwidth_test(
        &self,
        stream: &Stream,
        calls: usize,
        mut call: impl FnMut(&Stream) -> Result<()>,
    ) -> Result<Duration> {
        self.barrier(stream)?;
        stream.synchronize()?;
        let start = Instant::now();
        for _ in 0..calls {
            call(stream)?;
            stream.synchronize()?;
        }
        let seconds = start.elapsed().as_secs_f32();
        let (own, all) = self.scratch.barrier.split_at_mut(1)?;
        // Each element of the barrier's buffer has room for two of f32.
        let mut own = own.cast::<f32>()?;
        let mut slowest = all.into_slice(..1)?.cast::<f32>()?;
        stream.upload_into(&[seconds; 2], &mut own)?;
        self.all_reduce(stream, &own, &mut slowest, ReduceOp::Max)?;
        Duration::try_from_secs_f32(stream.download(&slowest)?[0]).map_err(hccl::Error::other)
    }
}
