//! What differs between CANN releases.

use std::fmt;

use super::Chip;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    V8_1,
    V8_5,
    V9_0,
    V9_1,
    Master,
    /// A future release with this version number. It behaves as master.
    Newer([u8; 3]),
}

impl Release {
    const KNOWN: [Self; 5] = [Self::V8_1, Self::V8_5, Self::V9_0, Self::V9_1, Self::Master];

    pub(crate) fn parse(name: &str) -> Result<Self, String> {
        let known = Self::KNOWN
            .into_iter()
            .find(|release| release.to_string().eq_ignore_ascii_case(name));
        let newer = || {
            let parts = name.split('.').map(|part| part.parse().ok());
            let numbers: [u8; 3] = parts.collect::<Option<Vec<_>>>()?.try_into().ok()?;
            let fits = numbers.iter().all(|&number| number < 100);
            (fits && numbers > [9, 0, 0]).then_some(Self::Newer(numbers))
        };
        let remedy =
            "set it to 8.1.RC1, 8.5.0, 9.0.0, 9.1.0, master, or a later version such as 10.0.0";
        known.or_else(newer).ok_or_else(|| remedy.into())
    }

    /// Major, minor and patch of the runtime package.
    pub(crate) fn numbers(self) -> [i32; 3] {
        match self {
            Self::V8_1 => [8, 1, 0],
            Self::V8_5 => [8, 5, 0],
            Self::V9_0 => [9, 0, 0],
            Self::V9_1 => [9, 1, 0],
            Self::Master => [9, 2, 0],
            Self::Newer(numbers) => numbers.map(i32::from),
        }
    }

    /// The minor number of `aclrtGetVersion`.
    pub(crate) fn api_level(self) -> i32 {
        match self {
            Self::V8_1 => 13,
            Self::V8_5 => 16,
            _ => 17,
        }
    }

    pub(crate) fn config_capability(self, chip: Chip) -> u32 {
        let capability = match self {
            Self::V8_1 => 5,
            Self::V8_5 => 11,
            _ => 12,
        };
        match chip {
            Chip::A950 => capability.min(10),
            _ => capability,
        }
    }

    /// The latest version of `HcclCommConfig` that it reads.
    pub(crate) fn config_version(self) -> u32 {
        match self {
            Self::V8_1 => 5,
            Self::V8_5 => 8,
            _ => 10,
        }
    }

    pub(crate) fn copies_zero_bytes(self) -> bool {
        self >= Self::V9_1
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::V8_1 => f.write_str("8.1.RC1"),
            Self::Master => f.write_str("master"),
            _ => f.write_str(&self.numbers().map(|part| part.to_string()).join(".")),
        }
    }
}
