//! Explains a missing device by `ASCEND_RT_VISIBLE_DEVICES`.

use crate::{Error, internal::prelude::*};

/// Adds the variable's value, if it is set. The runtime ends the list at a mistake, and reports
/// nothing as long as one id came before it.
pub(crate) fn with_visible_devices(error: Error) -> Error {
    match std::env::var_os("ASCEND_RT_VISIBLE_DEVICES") {
        None => error,
        Some(value) if value.is_empty() => error
            .with_hint("ASCEND_RT_VISIBLE_DEVICES is empty, which hides every device: unset it"),
        Some(value) => error.with_hint(format!(
            "ASCEND_RT_VISIBLE_DEVICES is {value:?}, and CANN takes ids in ascending order, \
             separated by commas, up to the first space, quote or unknown id"
        )),
    }
}
