//! Keeps the `writer` label to few and harmless values, since any program can choose its name.

use std::collections::BTreeSet;

pub const UNKNOWN: &str = "unknown";
pub const OTHER: &str = "other";
const MAX_WRITERS: usize = 32;
const MAX_LABEL_CHARS: usize = 64;

/// The writers that have a series of their own.
#[derive(Default)]
pub struct WriterLabels(BTreeSet<String>);

impl WriterLabels {
    pub fn label(&mut self, writer: &str) -> String {
        let safe = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
        let label: String = writer.chars().take(MAX_LABEL_CHARS).map(safe).collect();
        if label.is_empty() || label == UNKNOWN {
            return UNKNOWN.into();
        }
        if self.0.len() < MAX_WRITERS {
            self.0.insert(label.clone());
        }
        if self.0.contains(&label) { label } else { OTHER.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_safe_and_few() {
        let mut labels = WriterLabels::default();
        assert_eq!(labels.label("a\"} 1\né"), "a___1__");
        let all: BTreeSet<_> = (0..500).map(|number| labels.label(&format!("w{number}"))).collect();
        assert!(all.len() == MAX_WRITERS && all.contains(OTHER), "{all:?}");
        assert_eq!(["w1", "w499", UNKNOWN].map(|it| labels.label(it)), ["w1", OTHER, UNKNOWN]);
    }
}
