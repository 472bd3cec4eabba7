//! Guarded rules in a list that they share with other people's.

use crate::model::diff::common;
use crate::model::object::Item;

fn position(items: &[Item], wanted: &Item) -> Option<usize> {
    items.iter().position(|item| item.hash == wanted.hash)
}

/// Whether a list has a rule with the same content.
pub fn contains(items: &[Item], wanted: &Item) -> bool {
    position(items, wanted).is_some()
}

/// The items of `live` that are copies of `guarded` ones.
pub fn among(live: &[Item], guarded: &[Item]) -> Vec<Item> {
    live.iter().filter(|item| contains(guarded, item)).cloned().collect()
}

/// The most `guarded` items that can stay where they are, by their positions in both lists.
/// Of two that were swapped, the one that kept its place among the others stays.
fn survivors(live: &[Item], guarded: &[Item], layout: &[Item]) -> Vec<(usize, usize)> {
    let in_order = |mut places: Vec<usize>| {
        places.retain(|&place| contains(guarded, &live[place]));
        let items: Vec<_> = places.iter().map(|&place| live[place].clone()).collect();
        let pairs = common(&items, guarded).into_iter();
        pairs.map(|(nth, rank)| (places[nth], rank)).collect::<Vec<_>>()
    };
    let most = in_order((0..live.len()).collect());
    let unmoved = in_order(common(live, layout).into_iter().map(|(place, _)| place).collect());
    if unmoved.len() == most.len() { unmoved } else { most }
}

/// Returns `live` with exactly the `guarded` items, in their order, and all others untouched.
///
/// A lost item goes beside the nearest of its neighbours in `layout` that survives. With none
/// left it goes first if `goes_first`, else last. Items that are not `mendable` are left as
/// they are, present or not.
pub fn merge_jumps(
    live: &[Item],
    guarded: &[Item],
    layout: &[Item],
    mendable: impl Fn(&Item) -> bool,
    goes_first: impl Fn(&Item) -> bool,
) -> Vec<Item> {
    let guarded: Vec<_> = guarded.iter().filter(|item| mendable(item)).cloned().collect();
    let kept = survivors(live, &guarded, layout);

    // Each slot holds an item and, for a guarded one, its position in `guarded`.
    let rank_of = |index| kept.iter().find(|(place, _)| *place == index).map(|(_, rank)| *rank);
    let mut slots: Vec<(Item, Option<usize>)> = (0..live.len())
        .map(|index| (index, rank_of(index)))
        .filter(|(index, rank)| rank.is_some() || !contains(&guarded, &live[*index]))
        .map(|(index, rank)| (live[index].clone(), rank))
        .collect();

    for (rank, item) in guarded.iter().enumerate() {
        if kept.iter().any(|(_, present)| *present == rank) {
            continue;
        }
        let earliest = slots
            .iter()
            .rposition(|(_, other)| other.is_some_and(|other| other < rank))
            .map_or(0, |index| index + 1);
        let latest = slots
            .iter()
            .position(|(_, other)| other.is_some_and(|other| other > rank))
            .unwrap_or(slots.len());
        let find = |neighbour: Option<&Item>| {
            let neighbour = neighbour?;
            slots.iter().position(|(item, _)| item.hash == neighbour.hash)
        };
        let beside = position(layout, item).and_then(|home| {
            (1..layout.len()).find_map(|distance| {
                let before = home.checked_sub(distance).and_then(|index| layout.get(index));
                find(before).map(|index| index + 1).or_else(|| find(layout.get(home + distance)))
            })
        });
        let place = beside.unwrap_or(if goes_first(item) { 0 } else { slots.len() });
        // An operator's ACCEPT or DROP ahead of the jump only works if it stays ahead.
        let ahead = &layout[..position(layout, item).unwrap_or(0)];
        let last_ahead = ahead.iter().filter_map(|rule| find(Some(rule))).max();
        let place = last_ahead.map_or(place, |index| place.max(index + 1));
        slots.insert(place.min(latest).max(earliest), (item.clone(), Some(rank)));
    }
    slots.into_iter().map(|(item, _)| item).collect()
}

#[cfg(test)]
mod tests {
    use proptest::sample::subsequence;
    use proptest::strategy::Strategy;
    use proptest::test_runner::TestRunner;

    use super::*;

    /// Capitals are guarded.
    fn mended(layout: &str, live: &str, first: bool) -> String {
        let items =
            |text: &str| text.bytes().map(|byte| Item::rule(0, &[byte])).collect::<Vec<_>>();
        let guarded = items(&layout.replace(char::is_lowercase, ""));
        let merged = merge_jumps(&items(live), &guarded, &items(layout), |_| true, |_| first);
        merged.iter().map(|item| item.body[0] as char).collect()
    }

    #[test]
    fn a_lost_jump_goes_back_beside_its_neighbours() {
        assert_eq!(mended("aJb", "xaby", true), "xaJby");
        assert_eq!(mended("JKb", "xb", true), "xJKb");
        assert_eq!(mended("JaK", "a", true), "JaK");
        assert_eq!(mended("axJb", "ba", true), "baJ");
    }

    #[test]
    fn without_neighbours_it_goes_where_its_owner_would_put_it() {
        assert_eq!(mended("aJK", "xy", true), "JKxy");
        assert_eq!(mended("aJK", "xy", false), "xyJK");
    }

    #[test]
    fn any_damage_is_mended_without_moving_a_foreign_rule() {
        let chain = |rules: &str| {
            let rules = subsequence(Vec::from_iter(rules.chars()), 0..=rules.len());
            rules.prop_shuffle().prop_map(String::from_iter)
        };
        let result = TestRunner::deterministic().run(
            &(chain("JKLabc"), chain("JJKLabcxy")),
            |(layout, live)| {
                let mut live = live;
                live.retain(|rule| rule.is_lowercase() || layout.contains(rule));
                let after = mended(&layout, &live, true);
                assert_eq!(
                    after.replace(char::is_lowercase, ""),
                    layout.replace(char::is_lowercase, "")
                );
                assert_eq!(
                    after.replace(char::is_uppercase, ""),
                    live.replace(char::is_uppercase, "")
                );
                Ok(())
            },
        );
        result.unwrap();
    }

    #[test]
    fn copies_and_swaps_are_undone_around_other_peoples_rules() {
        assert_eq!(mended("Ja", "JaJ", true), "Ja");
        assert_eq!(mended("JKa", "KaJ", true), "JKa");
    }
}
