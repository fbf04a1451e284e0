//! What a case is made of.

use std::fmt::Debug;

use hccl::{Comm, Error, ErrorKind, Result, Stream};

/// It passes on `Ok`. An error of kind `Unsupported` says that this install lacks the feature, and
/// any other is a failure.
pub struct Case {
    /// `feature/what`.
    pub name: &'static str,
    pub body: Body,
}

pub enum Body {
    Once(fn(usize) -> Result<()>),
    OnRanks(fn(&Comm, &Stream) -> Result<()>),
}

impl Case {
    /// A case that runs once, with no communicator open. It is told how many devices it may use.
    pub const fn once(name: &'static str, body: fn(usize) -> Result<()>) -> Self {
        Self {
            name,
            body: Body::Once(body),
        }
    }

    /// A case that runs on every rank, of which there may be just one. If it is unsupported, it
    /// must be so on all of them.
    pub const fn on_ranks(name: &'static str, body: fn(&Comm, &Stream) -> Result<()>) -> Self {
        Self {
            name,
            body: Body::OnRanks(body),
        }
    }
}

/// Fails with the first element of `got` that is not as wanted.
pub fn expect<T: PartialEq + Debug>(
    what: &str,
    got: &[T],
    wanted: impl IntoIterator<Item = T>,
) -> Result<()> {
    let wanted = Vec::from_iter(wanted);
    let problem = match got
        .iter()
        .zip(&wanted)
        .position(|(got, wanted)| got != wanted)
    {
        Some(index) => format!(
            "element {index} is {:?}, not {:?}",
            got[index], wanted[index]
        ),
        None if got.len() != wanted.len() => {
            format!("{} elements, not {}", got.len(), wanted.len())
        }
        None => return Ok(()),
    };
    Err(Error::other(format!("{what}: {problem}")))
}

/// Makes a case unsupported on a single device.
pub fn need_peer(ranks: usize) -> Result<()> {
    match ranks {
        1 => Err(Error::new(ErrorKind::Unsupported, "it needs two devices")),
        _ => Ok(()),
    }
}

/// The length of one rank's part: odd, and longer than a page.
pub const PART: usize = 1031;

/// Element `index` of a rank's input. Sums of these are exact in f32.
pub fn input_at(rank: usize, index: usize) -> f32 {
    (index % 509 + 512 * rank) as f32
}

/// The first `len` elements of a rank's input.
pub fn data(rank: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| input_at(rank, index)).collect()
}

/// The sum of all ranks' inputs at `index`.
pub fn total(ranks: usize, index: usize) -> f32 {
    (0..ranks).map(|rank| input_at(rank, index)).sum()
}

#[cfg(test)]
mod tests {
    use super::expect;

    #[test]
    fn a_wrong_or_missing_element_is_a_failure() {
        let message = |got: &[i32]| expect("x", got, 0..3).unwrap_err().to_string();
        assert!(expect("x", &[0, 1, 2], 0..3).is_ok());
        assert!(message(&[0, 1, 5]).contains("x: element 2 is 5, not 2"));
        assert!(message(&[0, 1]).contains("x: 2 elements, not 3"));
    }
}
