//! The families of Ascend chips.

use std::fmt;

/// A family of chips, as far as it decides what HCCL can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Chip {
    /// Ascend 310P, in Atlas inference cards.
    Ascend310P,
    /// Atlas A2: Ascend 910B1 to 910B4.
    A2,
    /// Atlas A3: Ascend 910_93.
    A3,
    /// Ascend 950.
    Ascend950,
}

impl Chip {
    pub(crate) fn of_soc(name: &str) -> Option<Self> {
        let model = name.strip_prefix("Ascend")?;
        // A bare "910B" is the first-generation 910.
        let families = [
            ("310P", Self::Ascend310P),
            ("910B1", Self::A2),
            ("910B2", Self::A2),
            ("910B3", Self::A2),
            ("910B4", Self::A2),
            ("910_93", Self::A3),
            ("950", Self::Ascend950),
        ];
        let (_, chip) = families
            .iter()
            .find(|(start, _)| model.starts_with(start))?;
        Some(*chip)
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ascend310P => "Ascend 310P",
            Self::A2 => "Atlas A2",
            Self::A3 => "Atlas A3",
            Self::Ascend950 => "Ascend 950",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Chip;

    #[test]
    fn soc_names_give_their_family() {
        for (name, chip) in [
            ("Ascend910B2C", Some(Chip::A2)),
            ("Ascend910B4-1", Some(Chip::A2)),
            ("Ascend910_9391", Some(Chip::A3)),
            ("Ascend310P3", Some(Chip::Ascend310P)),
            ("Ascend950PR_9599", Some(Chip::Ascend950)),
            ("Ascend910B", None),
            ("Ascend310B1", None),
            ("", None),
        ] {
            assert_eq!(Chip::of_soc(name), chip, "{name}");
        }
    }
}
