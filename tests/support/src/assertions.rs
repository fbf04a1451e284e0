//! Assertions on errors.

use std::fmt::{Debug, Display};

use acl::{ErrorKind, Result};

/// One phrase that a message must hold, or several.
pub trait Phrases {
    /// All of them.
    fn all(&self) -> Vec<&str>;
}

impl Phrases for &str {
    fn all(&self) -> Vec<&str> {
        vec![self]
    }
}

impl Phrases for &String {
    fn all(&self) -> Vec<&str> {
        vec![self]
    }
}

impl Phrases for &[&str] {
    fn all(&self) -> Vec<&str> {
        self.to_vec()
    }
}

impl<const N: usize> Phrases for &[&str; N] {
    fn all(&self) -> Vec<&str> {
        self.to_vec()
    }
}

/// Requires `text` to hold all of `phrases`.
#[track_caller]
pub fn assert_mentions(text: &impl Display, phrases: impl Phrases) {
    let text = text.to_string();
    for phrase in phrases.all() {
        assert!(text.contains(phrase), "no {phrase:?} in: {text}");
    }
}

/// Requires a failure of `kind` whose text holds all of `phrases`.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, phrases: impl Phrases) {
    let error = outcome.expect_err("it should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error, phrases);
}

/// [`assert_fails`], with the kind `InvalidInput`.
#[track_caller]
pub fn assert_invalid<T: Debug>(outcome: Result<T>, phrases: impl Phrases) {
    assert_fails(outcome, ErrorKind::InvalidInput, phrases);
}
