//! The variables that libhccl reads at an operation. It can refuse what the init has taken.

use std::sync::LazyLock;

use super::{Reader, syntax};
use crate::{
    engine::Kind,
    error::Result,
    platform::{Chip, Release},
    settings::settings,
};

const ENV: Reader = Reader::EmptyIsUnset;

#[inline]
pub(in crate::hccl) fn check_operation(kind: Kind) -> Result {
    static OUTCOME: LazyLock<Result> = LazyLock::new(read);
    match &*OUTCOME {
        Err(fail) if reads_variables(kind) => Err(fail.clone()),
        _ => Ok(()),
    }
}

/// Whether libhccl reads them for this operation, before it hands the work to libhcomm.
#[cold]
fn reads_variables(kind: Kind) -> bool {
    let chip = settings().chip;
    match settings().release {
        Release::V8_1 => false,
        Release::V8_5 => kind == Kind::Scatter,
        Release::V9_0 => kind != Kind::Barrier,
        _ if chip == Chip::A950 => true,
        _ => {
            let mode = ENV.get("HCCL_OP_EXPANSION_MODE");
            let is_own_scatter = matches!(
                (chip, mode.as_deref()),
                (Chip::A3, None | Some("AI_CPU" | "HOST_TS"))
                    | (Chip::A2, Some("HOST" | "HOST_TS"))
            );
            kind == Kind::Scatter && is_own_scatter
        }
    }
}

/// Leaves out the variables of which every init takes no more than libhccl does.
fn read() -> Result {
    let is_9_1 = settings().release >= Release::V9_1;
    ENV.determinism(settings().chip != Chip::A950 || is_9_1)?;
    ENV.links_within_server()?;
    ENV.word_of_any_case("HCCL_INTER_HCCS_DISABLE", &["false", "true"])?;
    ENV.retry_levels()?;
    ENV.debug_topics()?;
    if !is_9_1 {
        return Ok(());
    }
    Reader::EmptyIsValue.parse(
        "HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO",
        "a number such as 0.5",
        |value| syntax::decimal(value, usize::MAX),
    )?;
    let expected = "items of the form KEY:VALUE, with inconsistent_check on, first or off";
    ENV.check("HCCL_DFS_CONFIG", expected, |value| {
        syntax::is_blank_or(&value.to_ascii_lowercase(), |text| {
            text.split(',').all(|item| match item.split_once(':') {
                Some(("inconsistent_check", value)) => matches!(value, "on" | "first" | "off"),
                Some((_, value)) => !value.contains(':'),
                None => false,
            })
        })
    })
}
