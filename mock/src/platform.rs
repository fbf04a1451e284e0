//! What differs between chips and between releases.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chip {
    /// The first-generation 910.
    A1,
    A2,
    A3,
    P310,
    A950,
}

impl Chip {
    pub(crate) fn parse(soc: &str) -> Result<Self, String> {
        match soc.strip_prefix("Ascend").unwrap_or_default() {
            "910" | "910A" | "910B" | "910ProA" | "910ProB" | "910PremiumA" => Ok(Self::A1),
            model if model.starts_with("910B") => Ok(Self::A2),
            model if model.starts_with("910_93") => Ok(Self::A3),
            model if model.starts_with("310P") => Ok(Self::P310),
            model if model.starts_with("950") => Ok(Self::A950),
            _ => Err(
                "name a chip, such as Ascend910B3, Ascend910_9391, Ascend310P3 or Ascend950".into(),
            ),
        }
    }

    /// How many streams a device has, the default one included.
    pub(crate) fn streams(self) -> u32 {
        match self {
            Self::A1 => 2048,
            Self::P310 => 1024,
            Self::A2 | Self::A3 | Self::A950 => 1984,
        }
    }

    /// The bytes of memory that the mock gives a device.
    pub(crate) fn memory(self) -> usize {
        64 << 30
    }

    /// What `aclrtMalloc` takes for a request of `bytes`.
    pub(crate) fn padded(self, bytes: usize) -> Option<usize> {
        let guard = if self == Self::A950 { 0 } else { 32 };
        bytes.checked_next_multiple_of(32)?.checked_add(guard)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    V8_1,
    V8_5,
    V9_0,
    Master,
}

impl Release {
    const ALL: [Self; 4] = [Self::V8_1, Self::V8_5, Self::V9_0, Self::Master];

    pub(crate) fn parse(name: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|release| release.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("set it to one of {}", Self::ALL.map(Self::name).join(", ")))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::V8_1 => "8.1.RC1",
            Self::V8_5 => "8.5.0",
            Self::V9_0 => "9.0.0",
            Self::Master => "master",
        }
    }

    /// Major, minor and patch of the runtime package.
    pub(crate) fn numbers(self) -> [i32; 3] {
        match self {
            Self::V8_1 => [8, 1, 0],
            Self::V8_5 => [8, 5, 0],
            Self::V9_0 => [9, 0, 0],
            Self::Master => [9, 1, 0],
        }
    }

    /// The minor number of `aclrtGetVersion`.
    pub(crate) fn api_level(self) -> i32 {
        match self {
            Self::V8_1 => 13,
            Self::V8_5 => 16,
            Self::V9_0 | Self::Master => 17,
        }
    }

    pub(crate) fn copies_zero_bytes(self) -> bool {
        self == Self::Master
    }
}
