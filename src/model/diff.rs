//! The least edit between two lists of items.

use super::HashMap;
use super::object::Item;

/// What happens to one item on the way from the live list to the wanted one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// The live item, which stays.
    Keep(&'a Item),
    Remove(&'a Item),
    Add(&'a Item),
}

/// Walks both lists in order. It keeps a longest common subsequence where the items are
/// distinct, and some common subsequence where they repeat.
pub fn steps<'a>(live: &'a [Item], want: &'a [Item]) -> Vec<Step<'a>> {
    let mut steps = Vec::with_capacity(live.len().max(want.len()));
    let (mut from, mut to) = (0, 0);
    for (in_live, in_want) in common(live, want) {
        steps.extend(live[from..in_live].iter().map(Step::Remove));
        steps.extend(want[to..in_want].iter().map(Step::Add));
        steps.push(Step::Keep(&live[in_live]));
        (from, to) = (in_live + 1, in_want + 1);
    }
    steps.extend(live[from..].iter().map(Step::Remove));
    steps.extend(want[to..].iter().map(Step::Add));
    steps
}

/// Rising pairs of positions at which the two lists agree.
pub fn common(live: &[Item], want: &[Item]) -> Vec<(usize, usize)> {
    let same = |(a, b): &(&Item, &Item)| a.hash == b.hash;
    let head = live.iter().zip(want).take_while(same).count();
    let tail = live[head..].iter().rev().zip(want[head..].iter().rev()).take_while(same).count();
    let (live_end, want_end) = (live.len() - tail, want.len() - tail);

    let mut places: HashMap<u64, Vec<usize>> = HashMap::default();
    if head < live_end {
        for index in (head..want_end).rev() {
            places.entry(want[index].hash).or_default().push(index);
        }
    }
    let matches: Vec<_> = (head..live_end)
        .filter_map(|index| Some((index, places.get_mut(&live[index].hash)?.pop()?)))
        .collect();

    let mut pairs: Vec<_> = (0..head).map(|index| (index, index)).collect();
    pairs.extend(longest_rising(&matches));
    pairs.extend((0..tail).map(|offset| (live_end + offset, want_end + offset)));
    pairs
}

/// The longest run of `pairs` whose second halves rise, by patience sorting.
fn longest_rising(pairs: &[(usize, usize)]) -> Vec<(usize, usize)> {
    let mut pile_tops: Vec<usize> = Vec::new();
    let mut before = Vec::with_capacity(pairs.len());
    for (index, pair) in pairs.iter().enumerate() {
        let pile = pile_tops.partition_point(|&top| pairs[top].1 < pair.1);
        before.push(pile.checked_sub(1).map(|previous| pile_tops[previous]));
        match pile_tops.get_mut(pile) {
            Some(top) => *top = index,
            None => pile_tops.push(index),
        }
    }
    let chain = std::iter::successors(pile_tops.last().copied(), |&index| before[index]);
    let mut run: Vec<_> = chain.map(|index| pairs[index]).collect();
    run.reverse();
    run
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::test_runner::TestRunner;

    use super::*;

    fn items(text: &[u8]) -> Vec<Item> {
        text.iter().map(|byte| Item::rule(0, &[*byte])).collect()
    }

    #[test]
    fn a_moved_rule_costs_one_removal_and_one_addition() {
        let (live, want) = (items(b"bcdea"), items(b"abcde"));
        let edits: Vec<_> =
            steps(&live, &want).into_iter().filter(|s| !matches!(s, Step::Keep(_))).collect();
        assert_eq!(edits, [Step::Add(&want[0]), Step::Remove(&live[4])]);
    }

    #[test]
    fn steps_consume_the_live_list_and_produce_the_wanted_one() {
        let list = || vec(0..5u8, 0..9);
        let result = TestRunner::deterministic().run(&(list(), list()), |(live, want)| {
            let (live, want) = (items(&live), items(&want));
            let (mut before, mut after) = (Vec::new(), Vec::new());
            for step in steps(&live, &want) {
                if let Step::Keep(item) | Step::Remove(item) = step {
                    before.push(item.clone());
                }
                if let Step::Keep(item) | Step::Add(item) = step {
                    after.push(item.clone());
                }
            }
            assert_eq!((before, after), (live, want));
            Ok(())
        });
        result.unwrap();
    }
}
