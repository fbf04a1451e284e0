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
    #[serde(with = "by_group")]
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

/// Writes a group's long id only once, since a finding may go to every rank of a large job.
mod by_group {
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(
        ranks: &[(u64, usize)],
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let runs = ranks.chunk_by(|a, b| a.0 == b.0);
        to.collect_seq(runs.map(|run| (run[0].0, Vec::from_iter(run.iter().map(|it| it.1)))))
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(
        from: D,
    ) -> Result<Vec<(u64, usize)>, D::Error> {
        let runs = Vec::<(u64, Vec<usize>)>::deserialize(from)?.into_iter();
        let ranks =
            runs.flat_map(|(group, ranks)| ranks.into_iter().map(move |rank| (group, rank)));
        Ok(ranks.collect())
    }
}
