//! Reading our own environment variables.

/// A variable's value without the spaces around it, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let text = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}
