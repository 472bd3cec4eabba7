//! What an incident changed, in few enough lines for the journal.

use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::incident::{Diff, ObjectDiff, Sample};
use crate::model::object::{Item, Object, items_of};

const MAX_LINES: usize = 40;
/// Leaves room for what the found rules replaced.
const MAX_FOUND_LINES: usize = 30;
/// One flush looks like any other, and must not push older incidents out of the journal.
const MAX_LOST_LINES: usize = 10;
const MAX_LINE_CHARS: usize = 400;

/// A line of the diff, not yet printed.
struct Line<'a> {
    sample: &'a Sample,
    /// The kernel had it. Otherwise it was expected, and missing.
    is_found: bool,
    holder: &'a Object,
    /// `None` for the object's own declaration.
    item: Option<&'a Item>,
}

/// `object_count` is how many objects drifted, sampled or not.
pub fn diff(decoder: &dyn RuleDecoder, samples: &[Sample], object_count: usize) -> Option<Diff> {
    let mut samples: Vec<_> = samples.iter().collect();
    samples.sort_by_key(|sample| (!sample.is_edit, &sample.key));
    let all: Vec<_> = samples.into_iter().flat_map(lines).collect();
    let mut found_room = all.iter().filter(|line| line.is_found).count().min(MAX_FOUND_LINES);
    let (mut missing_room, mut lost_room) = (MAX_LINES - found_room, MAX_LOST_LINES);
    let mut diff = Diff::default();
    for line in &all {
        let fits = match (line.is_found, line.sample.is_edit) {
            (true, _) => take(&mut found_room),
            (false, true) => take(&mut missing_room),
            (false, false) => take(&mut lost_room) && take(&mut missing_room),
        };
        if !fits {
            diff.omitted_lines += 1;
            continue;
        }
        let (object, text) = (line.sample.key.to_string(), show(decoder, line));
        match diff.objects.last_mut().filter(|last| last.object == object) {
            Some(last) => last.lines.push(text),
            None => diff.objects.push(ObjectDiff {
                object,
                remains: line.sample.found.is_some(),
                lines: vec![text],
            }),
        }
    }
    diff.omitted_objects = object_count.saturating_sub(diff.objects.len());
    (!diff.objects.is_empty()).then_some(diff)
}

fn take(room: &mut usize) -> bool {
    let had_room = *room > 0;
    *room = room.saturating_sub(1);
    had_room
}

fn lines(sample: &Sample) -> Vec<Line<'_>> {
    let (expected, found) = (sample.expected.as_deref(), sample.found.as_deref());
    let mut edits = Vec::new();
    // A shared chain's policy is not guarded.
    if expected.zip(found).is_none_or(|(one, other)| sample.is_owned && one.attrs != other.attrs) {
        edits.extend([(false, None), (true, None)]);
    }
    for step in steps(items_of(sample.expected.as_ref()), items_of(sample.found.as_ref())) {
        match step {
            Step::Remove(item) => edits.push((false, Some(item))),
            Step::Add(item) => edits.push((true, Some(item))),
            Step::Keep(_) => {}
        }
    }
    let line = |(is_found, item)| {
        Some(Line { sample, is_found, holder: if is_found { found? } else { expected? }, item })
    };
    edits.into_iter().filter_map(line).collect()
}

fn show(decoder: &dyn RuleDecoder, line: &Line<'_>) -> String {
    let text = match line.item {
        Some(item) => decoder.show_item(&line.sample.key, line.holder, item),
        None => decoder.show_object(&line.sample.key, line.holder),
    };
    shorten(format!("{} {text}", if line.is_found { '+' } else { '-' }))
}

/// Cuts the middle out, because a rule's target comes last.
fn shorten(text: String) -> String {
    let (length, half) = (text.chars().count(), MAX_LINE_CHARS / 2);
    if length <= MAX_LINE_CHARS {
        return text;
    }
    text.chars().take(half - 1).chain(['…']).chain(text.chars().skip(length - half)).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::key::{Backend, Family, Key, Kind, Scope};

    struct Text;

    impl RuleDecoder for Text {
        fn show_object(&self, key: &Key, _: &Object) -> String {
            key.to_string()
        }

        fn show_item(&self, _: &Key, _: &Object, item: &Item) -> String {
            String::from_utf8_lossy(&item.body).into()
        }
    }

    fn sample(name: &str, expected: &[String], found: &[String]) -> Sample {
        let chain = |rules: &[String]| {
            let items = rules.iter().map(|rule| Item::rule(0, rule.as_bytes())).collect();
            Some(Arc::new(Object { items, ..Object::default() }))
        };
        Sample {
            key: Scope::new(Backend::IptablesNft, Family::Ipv4, "nat").key(Kind::Chain, name),
            expected: chain(expected),
            found: chain(found),
            is_owned: true,
            is_edit: !found.is_empty(),
        }
    }

    fn rules(word: &str, count: usize) -> Vec<String> {
        (0..count).map(|number| format!("{word} {number}")).collect()
    }

    #[test]
    fn one_edit_comes_before_a_flush_and_the_rest_is_counted() {
        let samples =
            [sample("A", &rules("lost", 500), &[]), sample("Z", &rules("a", 1), &rules("b", 1))];
        let diff = diff(&Text, &samples, 9).unwrap();
        assert_eq!(diff.objects[0].lines, ["- a 0", "+ b 0"]);
        assert_eq!(diff.objects[1].lines.len(), MAX_LOST_LINES);
        assert_eq!((diff.omitted_lines, diff.omitted_objects), (500 - MAX_LOST_LINES, 7));
    }

    #[test]
    fn found_rules_outlast_those_that_they_replaced_and_keep_their_target() {
        let mut found = rules("found", 100);
        found[0] = format!("{} to 203.0.113.66", "é".repeat(5000));
        let diff = diff(&Text, &[sample("A", &rules("lost", 100), &found)], 1).unwrap();
        let lines = &diff.objects[0].lines;
        assert_eq!((lines.len(), diff.omitted_lines), (MAX_LINES, 200 - MAX_LINES));
        assert_eq!(lines.iter().filter(|line| line.starts_with('+')).count(), MAX_FOUND_LINES);
        assert!(lines.iter().all(|line| line.chars().count() <= MAX_LINE_CHARS));
        assert!(lines.iter().any(|line| line.ends_with("to 203.0.113.66")));
    }
}
