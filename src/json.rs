//! What `--json` prints.
//!
//! Each output is a struct, because its keys then come in the order of the fields. `json!` would
//! sort them.

use serde::Serialize;

/// `value` as one line, with no line feed.
pub fn to_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the outputs have only string keys")
}
