//! What is installed, found out without opening a device.

use std::{collections::BTreeMap, env, fmt};

use hccl::{Backend, Feature, Result, Runtime};
use serde::Serialize;

use super::{layout::Layout, scrub};

/// The variables whose values are shown. Of other relevant variables, only the names are.
const SHOWN_VARIABLES: &[&str] = &[
    "ASCEND_HOME_PATH",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_TOOLKIT_HOME",
    "ASCEND_VISIBLE_DEVICES",
    "ATB_HOME_PATH",
    "HCCL_BUFFSIZE",
    "HCCL_CONNECT_TIMEOUT",
    "HCCL_DETERMINISTIC",
    "HCCL_EXEC_TIMEOUT",
    "HCCL_INTRA_PCIE_ENABLE",
    "HCCL_INTRA_ROCE_ENABLE",
    "HCCL_MOCK_DEVICES",
    "HCCL_MOCK_FAULT",
    "HCCL_MOCK_RELEASE",
    "HCCL_MOCK_SOC",
    "HCCL_MOCK_TIMEOUT_MS",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_RDMA_SL",
    "HCCL_RDMA_TC",
    "HCCL_RS_BACKEND",
    "HCCL_RS_TIMEOUT_MS",
];

#[derive(Serialize)]
pub struct Install {
    /// The version of the report's format.
    version: u32,
    hccl_rs: &'static str,
    arch: &'static str,
    backend: Option<String>,
    paths: Vec<String>,
    release: Option<String>,
    soc: Option<String>,
    chip: Option<String>,
    pub devices: Vec<DeviceIds>,
    features: BTreeMap<String, bool>,
    layout: Layout,
    environment: BTreeMap<String, String>,
    /// Why the libraries or the devices cannot be used.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct DeviceIds {
    logical_id: usize,
    physical_id: Option<u32>,
}

impl Install {
    pub fn inspect() -> Self {
        let mut install = Self {
            version: 1,
            hccl_rs: env!("CARGO_PKG_VERSION"),
            arch: env::consts::ARCH,
            backend: None,
            paths: Vec::new(),
            release: None,
            soc: None,
            chip: None,
            devices: Vec::new(),
            features: BTreeMap::new(),
            layout: Layout::check(),
            environment: environment(),
            error: None,
        };
        install.error = install
            .load()
            .err()
            .map(|error| scrub::message(&error.to_string()));
        install
    }

    fn load(&mut self) -> Result<()> {
        let runtime = Runtime::get()?;
        self.backend = Some(runtime.backend().to_string());
        let paths = runtime.paths().iter();
        self.paths = paths
            .map(|path| scrub::home(&path.to_string_lossy()))
            .collect();
        self.release = runtime.release().map(Into::into);
        self.soc = runtime.soc_name().map(Into::into);
        self.chip = runtime.chip().map(|chip| chip.to_string());
        for &feature in Feature::ALL {
            self.features
                .insert(feature.to_string(), runtime.supports(feature));
        }
        for device in runtime.devices()? {
            self.devices.push(DeviceIds {
                logical_id: device.logical_id().0,
                physical_id: device.physical_id().ok().map(|id| id.0),
            });
        }
        // If there is no device, this error says what to check.
        hccl::Device::new(0).map(drop)
    }

    pub fn is_sound(&self) -> bool {
        self.error.is_none() && !matches!(self.layout, Layout::Differs { .. })
    }

    fn features(&self, present: bool) -> String {
        let names = self.features.iter().filter(|&(_, &has)| has == present);
        Vec::from_iter(names.map(|(name, _)| name.as_str())).join(", ")
    }
}

fn environment() -> BTreeMap<String, String> {
    let describe = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let name = name.into_string().ok()?;
        let value = if SHOWN_VARIABLES.contains(&name.as_str()) {
            scrub::home(&value.to_string_lossy())
        } else {
            "(set)".into()
        };
        let prefixes = ["ASCEND_", "ATB_HOME", "HCCL_", "LCCL_", "RANK_TABLE"];
        prefixes
            .iter()
            .any(|prefix| name.starts_with(prefix))
            .then_some((name, value))
    };
    env::vars_os().filter_map(describe).collect()
}

impl fmt::Display for Install {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = |value: &Option<String>| value.clone().unwrap_or("unknown".into());
        let mut rows = vec![("hccl-rs", format!("{} on {}", self.hccl_rs, self.arch))];
        if let Some(backend) = &self.backend {
            let is_mock = *backend == Backend::Mock.to_string();
            let note = if is_mock {
                " (the CPU stands in for the NPUs)"
            } else {
                ""
            };
            let paths = if self.paths.is_empty() {
                "built in".into()
            } else {
                self.paths.join("\n")
            };
            let cards = self.devices.iter().filter_map(|card| card.physical_id);
            let devices = match Vec::from_iter(cards.map(|id| id.to_string())).join(", ") {
                cards if cards.is_empty() => self.devices.len().to_string(),
                cards => format!("{} (cards {cards})", self.devices.len()),
            };
            let family = self
                .chip
                .as_deref()
                .unwrap_or("a family that this version does not know");
            rows.extend([
                ("backend", format!("{backend}{note}")),
                ("libraries", paths),
                ("release", known(&self.release)),
                ("chip", format!("{} ({family})", known(&self.soc))),
                ("devices", devices),
                ("features", self.features(true)),
                ("absent", self.features(false)),
            ]);
        }
        let variables = self
            .environment
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        rows.extend([
            ("layout", self.layout.to_string()),
            ("variables", Vec::from_iter(variables).join("\n")),
            ("ERROR", self.error.clone().unwrap_or_default()),
        ]);
        let rows = rows.iter().filter(|(_, text)| !text.is_empty());
        let lines =
            rows.map(|(name, text)| format!("{name:<11}{}", text.replace('\n', "\n           ")));
        f.write_str(&Vec::from_iter(lines).join("\n"))
    }
}
