//! What a device computes with, as the runtime's platform files give it.

use super::Chip;

pub(crate) struct Cores {
    pub(crate) ai_cpus: i64,
    pub(crate) ai_cores: i64,
    pub(crate) vector_cores: i64,
    pub(crate) l2_bytes: i64,
}

impl Cores {
    /// A model that is not listed has the figures of its family's usual one.
    pub(crate) fn of(chip: Chip, soc: &str) -> Self {
        let [ai_cpus, ai_cores, vector_cores, l2_mib] =
            match (chip, soc.trim_start_matches("Ascend")) {
                (_, "910B3" | "910_9372") => [6, 20, 40, 192],
                (_, "910B4") => [6, 20, 40, 96],
                (_, "910B4-1" | "910_9362" | "910_9363") => [6, 20, 40, 168],
                (Chip::A2 | Chip::A3, _) => [6, 24, 48, 192],
                (_, "910B") => [6, 30, 0, 32],
                (_, "910ProB") => [4, 30, 0, 32],
                (Chip::A1, _) => [4, 32, 0, 32],
                (_, "310P1") => [8, 10, 8, 16],
                (Chip::P310, _) => [7, 8, 7, 16],
                (Chip::A950 | Chip::Unknown, _) => [6, 36, 72, 128],
            };
        Self {
            ai_cpus,
            ai_cores,
            vector_cores,
            l2_bytes: l2_mib << 20,
        }
    }
}
