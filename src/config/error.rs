//! What can be wrong with a setting, whether it comes from the file, the environment or a flag.

use crate::model::key::{printable, shorten};

const MAX_QUOTED_BYTES: usize = 120;
const MAX_MESSAGE_BYTES: usize = 400;

/// A value that its setting cannot take.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} {problem}")]
pub struct BadValue {
    value: String,
    problem: String,
}

impl BadValue {
    /// `problem` goes on from the quoted value, and ends with the mend.
    pub fn new(value: &str, problem: impl Into<String>) -> Self {
        Self { value: shorten(value.to_owned(), MAX_QUOTED_BYTES), problem: problem.into() }
    }
}

/// A mistake in the config file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct FileError {
    line: usize,
    message: String,
}

impl FileError {
    pub(super) fn new(line: usize, message: &str) -> Self {
        Self { line, message: shorten(printable(message.as_bytes()), MAX_MESSAGE_BYTES) }
    }
}
