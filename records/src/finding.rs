//! What a comparison of records has found.

use serde::{Deserialize, Serialize};

/// The kinds of finding. Causes come before their usual effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FindingKind {
    /// A rank's process has died.
    Died,
    /// Ranks have made different calls.
    Mismatch,
    /// Calls wait for each other.
    Cycle,
    /// A call waits for ranks that have not made it, and that wait for nothing themselves.
    Missing,
    /// A rank has left without doing its part of a call.
    Left,
    /// A call waits for ranks that are themselves waiting in other calls.
    Behind,
}

/// One reason why calls do not finish.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// What sort of reason it is.
    pub kind: FindingKind,
    /// A sentence for the user, without its full stop.
    pub text: String,
    /// The ranks whose calls it keeps from finishing, each as its group and its number there.
    pub affected: Vec<(u64, usize)>,
    /// The calls that the text names.
    #[serde(skip)]
    pub sites: Vec<Site>,
}

/// A call among the records that were compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// The index of the record.
    pub record: usize,
    /// The index of the entry within it.
    pub entry: usize,
}

impl FindingKind {
    /// Whether waiting longer cannot help.
    pub fn is_certain(self) -> bool {
        matches!(self, Self::Died | Self::Mismatch | Self::Left)
    }
}
