//! Lenient parsing of names: `all-reduce`, `AllReduce` and hccl_test's `all_reduce_test` are equal.

use std::ffi::OsStr;
use std::marker::PhantomData;

use clap::builder::{PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};

/// A choice on the command line.
pub trait Named: ValueEnum + Send + Sync + 'static {
    /// What errors call this choice.
    const WHAT: &str;

    fn name(&self) -> String {
        let value = self.to_possible_value();
        value
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }
}

fn normalise(name: &str) -> String {
    let name = name.trim().to_lowercase();
    name.trim_end_matches("_test").replace(['-', '_', ' '], "")
}

fn values<T: Named>() -> impl Iterator<Item = PossibleValue> {
    T::value_variants().iter().filter_map(T::to_possible_value)
}

fn parse<T: Named>(text: &str) -> Result<T, String> {
    let matches_text = |value: PossibleValue| {
        let mut names = value.get_name_and_aliases();
        names.any(|name| normalise(name) == normalise(text))
    };
    let mut variants = T::value_variants().iter();
    let found = variants.find(|variant| variant.to_possible_value().is_some_and(matches_text));
    found.cloned().ok_or_else(|| {
        let names: Vec<_> = T::value_variants().iter().map(T::name).collect();
        format!("no such {}; choose one of {}", T::WHAT, names.join(", "))
    })
}

/// The parser for a [`Named`], which also lists the choices in `--help`.
#[derive(Clone)]
pub struct Lenient<T>(PhantomData<T>);

pub fn lenient<T>() -> Lenient<T> {
    Lenient(PhantomData)
}

impl<T: Named> TypedValueParser for Lenient<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        text: &OsStr,
    ) -> Result<T, clap::Error> {
        parse::<T>.parse_ref(command, arg, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(values::<T>()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::op::Op;

    #[test]
    fn spellings_of_other_tools_are_understood() {
        for (text, op) in [
            ("allreduce", Op::AllReduce),
            ("AllReduce", Op::AllReduce),
            ("all_reduce_test", Op::AllReduce),
            ("all_gatherv_test", Op::AllGatherV),
            ("AlltoAllVC", Op::AllToAllVc),
            ("alltoallv", Op::AllToAllV),
            ("Bcast", Op::Broadcast),
            ("sendrecv", Op::BatchSendRecv),
            ("pingpong", Op::PingPong),
        ] {
            assert_eq!(parse(text), Ok(op), "{text}");
        }
        for text in ["", "all", "all-reduc"] {
            assert!(
                parse::<Op>(text)
                    .unwrap_err()
                    .contains("one of all-reduce, reduce,")
            );
        }
    }
}
