//! Ranks as threads.

use crate::{
    Comm, Config, Device, Result, RootInfo,
    comm::names,
    internal::{ThreadRanks, first_devices},
    watch::Watch,
};

/// Runs `body` on `size` threads, as ranks on devices 0 to `size - 1`, and returns their results in
/// rank order.
///
/// The first error or panic poisons the group, so that the other ranks' waits end, and is returned.
///
/// # Errors
/// - `InvalidInput`: `size` is 0, or above the number of devices.
/// - Those of [`Comm::from_root_info`].
/// - The first error of `body` on any rank, or `Panic` if it panicked.
/// - The failure of queued work that `body` dropped without waiting for it.
///
/// # Examples
/// ```
/// let ranks = hccl::spawn(3, |comm| Ok(comm.rank()))?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # Ok::<(), hccl::Error>(())
/// ```
pub fn spawn<R: Send>(size: usize, body: impl Fn(Comm) -> Result<R> + Sync) -> Result<Vec<R>> {
    spawn_with(&first_devices(size)?, &Config::new(), body)
}

/// Like [`spawn`], with rank `i` on `devices[i]`, and with options.
///
/// # Errors
/// As for [`spawn`], and `InvalidInput` if a device is listed twice.
pub fn spawn_with<R: Send>(
    devices: &[Device],
    config: &Config,
    body: impl Fn(Comm) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let size = devices.len();
    let _span = tracing::info_span!("spawn", size).entered();
    config.to_c()?;
    let timeout = config.timeout()?;
    if let Some(&first) = devices.first() {
        let cards = devices.iter().filter_map(|it| it.physical_id().ok());
        crate::comm::check_mesh_order(first, cards.map(|card| ((), card.0)))?;
    }
    // If one rank were refused, the others' inits would go on waiting for it, and block their
    // devices.
    if let Some(name) = &config.name {
        names::require_released(name, devices, timeout)?;
    }
    let ranks = ThreadRanks::lock(devices, timeout).map_err(|error| config.name_timeout(error))?;
    let root = RootInfo::within(devices[0], timeout).map_err(|error| config.name_timeout(error))?;
    let watch = Watch::of_threads(size);
    let init = |info, guard| {
        let comm = Comm::init_by_root_info(&root, info, config, Some(guard))?;
        let state = comm.state().clone();
        watch.iter().for_each(|watch| watch.add(&state));
        comm.join_watch(watch.clone());
        Ok((comm, state))
    };
    ranks.run(init, body)
}
