//! The environment, read once.

use std::{
    env,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    acl::visible_devices,
    error::Fail,
    faults::Faults,
    platform::{Chip, Release},
};

pub(crate) const MAX_DEVICES: u32 = 1024;

pub(crate) struct Settings {
    /// The physical id of each device that the process sees, by logical id.
    pub(crate) visible: Vec<u32>,
    /// Why the process sees no device, if it sees none.
    pub(crate) no_device: Option<Fail>,
    pub(crate) soc: String,
    pub(crate) chip: Chip,
    pub(crate) release: Release,
    /// Whether a release was named. If none was, the mock has the calls of all.
    pub(crate) exact_symbols: bool,
    /// If set, it replaces both of HCCL's timeouts.
    pub(crate) timeout: Option<Duration>,
    /// If set, it replaces the release's limit on the registered regions of a device.
    pub(crate) regions: Option<u32>,
    pub(crate) faults: Option<Arc<Faults>>,
}

impl Settings {
    pub(crate) fn exports(&self, library: cann_sys::Library, call: &str) -> bool {
        !self.exact_symbols || self.release.exports(library, call)
    }
}

/// The release that `mock/install --release` laid these libraries out as.
pub(crate) static INSTALLED_AS: OnceLock<Release> = OnceLock::new();

static SETTINGS: OnceLock<Result<Settings, String>> = OnceLock::new();
/// It is apart from the rest, since every call reads it several times.
static AS_HARDWARE: AtomicBool = AtomicBool::new(false);

pub(crate) fn load() -> Result<&'static Settings, String> {
    SETTINGS.get_or_init(read).as_ref().map_err(String::clone)
}

#[inline]
pub(crate) fn settings() -> &'static Settings {
    let loaded = SETTINGS.get().and_then(|settings| settings.as_ref().ok());
    loaded.expect("`api` hands out no function until the settings have loaded")
}

/// Whether failures spread, come late and have no explanation, as on the device.
#[inline]
pub(crate) fn as_hardware() -> bool {
    AS_HARDWARE.load(Relaxed)
}

/// A variable's value, exactly as it is set.
pub(crate) fn raw_variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().into_owned())
}

/// A variable's value, without the spaces around it. An empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = raw_variable(name)?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn parsed<T>(name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let parse = |value: String| parse(&value).map_err(|remedy| format!("{name}={value}: {remedy}"));
    variable(name).map(parse).transpose()
}

fn number(text: &str, most: u32) -> Result<u32, String> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (1..=most).contains(number));
    number.ok_or_else(|| format!("set it to a whole number from 1 to {most}"))
}

fn is_hardware(mode: &str) -> Result<bool, String> {
    match mode.to_ascii_lowercase().as_str() {
        "hardware" => Ok(true),
        "default" => Ok(false),
        _ => Err("set it to hardware or default".into()),
    }
}

fn release(name: &str) -> Result<Release, String> {
    match (Release::parse(name)?, INSTALLED_AS.get()) {
        (named, Some(&installed)) if named != installed => Err(format!(
            "these libraries were installed as {installed}; unset it, or run mock/install again \
             with --release {named}"
        )),
        (named, _) => Ok(named),
    }
}

fn read() -> Result<Settings, String> {
    let devices = parsed("HCCL_MOCK_DEVICES", |text| number(text, MAX_DEVICES))?.unwrap_or(8);
    let soc = parsed("HCCL_MOCK_SOC", |soc| {
        Ok((soc.to_owned(), Chip::parse(soc)?))
    })?;
    let (soc, chip) = soc.unwrap_or(("Ascend910_9391".into(), Chip::A3));
    let timeout = parsed("HCCL_MOCK_TIMEOUT_MS", |text| number(text, u32::MAX))?;
    let release = parsed("HCCL_MOCK_RELEASE", release)?.or(INSTALLED_AS.get().copied());
    let as_hardware = parsed("HCCL_MOCK_MODE", is_hardware)?.unwrap_or(false);
    AS_HARDWARE.store(as_hardware, Relaxed);
    let visible = visible_devices(devices);
    Ok(Settings {
        no_device: visible.as_ref().err().cloned(),
        visible: visible.unwrap_or_default(),
        soc,
        chip,
        release: release.unwrap_or(Release::V9_0),
        exact_symbols: release.is_some(),
        timeout: timeout.map(|milliseconds| Duration::from_millis(milliseconds.into())),
        regions: parsed("HCCL_MOCK_REGIONS", |text| number(text, u32::MAX))?,
        faults: parsed("HCCL_MOCK_FAULT", Faults::parse)?,
    })
}
