//! Keeps the meaning of rules that refer to an ipset or a link by its number.
//!
//! A read notes the name behind each number. A repair gives a rule the number that its ipset has
//! now, and leaves out whatever would mean something else than before.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use super::ipset::Numbers;
use super::netlink::socket::Socket;
use super::route::links;
use crate::model::key::{Key, Name};
use crate::model::object::{Item, Object, Version, items_of};
use crate::model::update::{ApplyError, Edit};
use crate::wire::references::{self, ipset_at, ipset_fields};
use crate::wire::route::Link;

/// Why an item cannot be written as it was meant.
#[derive(Debug, thiserror::Error)]
enum Unresolved {
    #[error("a rule needs ipset {0}, which does not exist; it returns when the set does")]
    NoIpset(Name),
    #[error("a rule is left out: it was gone before nfmend could tell which ipset it matches")]
    UnknownIpset,
    #[error("what refers to link {0} by its index is left out, as that link has another index now")]
    MovedLink(Name),
    #[error("cannot look up what a rule refers to: {0}")]
    Unreadable(#[from] io::Error),
}

/// Asks the kernel for names and numbers. Its answers are good for one read or one repair.
#[derive(Default)]
struct Directory {
    ipsets: Numbers,
    links: Option<Vec<Link>>,
}

impl Directory {
    fn links(&mut self) -> io::Result<&[Link]> {
        if self.links.is_none() {
            self.links = Some(links::all(&mut Socket::open(None, 0)?)?);
        }
        Ok(self.links.as_deref().unwrap_or_default())
    }

    /// A rule with the names that its ipsets have now. `None` if it has none, or one is gone.
    fn name_ipsets(&mut self, key: &Key, rule: &Item) -> io::Result<Option<Item>> {
        let mut names = Vec::new();
        for field in ipset_fields(key, &rule.body) {
            let Some(name) = self.ipsets.name(ipset_at(&rule.body, field))? else {
                return Ok(None);
            };
            names.push(name);
        }
        Ok((!names.is_empty()).then(|| references::rule_with_ipsets(key, rule, &names)))
    }

    /// An item with the names that its links have now. `None` if it has none.
    fn name_links(&mut self, key: &Key, object: &Object, item: &Item) -> io::Result<Option<Item>> {
        let mut names = Vec::new();
        for index in references::links(key, object, &item.body) {
            let link = self.links()?.iter().find(|link| link.index == index);
            names.push(link.map(|link| link.name.clone()).unwrap_or_default());
        }
        if names.is_empty() {
            return Ok(None);
        }
        let body = references::body_with_names(key, &item.body, &names).into();
        Ok(Some(Item { body, ..item.clone() }))
    }

    /// An item as it must be written now. `None` if that is as it is.
    fn resolve(
        &mut self,
        key: &Key,
        object: &Object,
        item: &Item,
    ) -> Result<Option<Item>, Unresolved> {
        let (names, fields) = (references::names(key, &item.body), ipset_fields(key, &item.body));
        if fields.is_empty() {
            if !names.is_empty() {
                self.check_links(&references::links(key, object, &item.body), &names)?;
            }
            return Ok(None);
        }
        if names.len() != fields.len() {
            return Err(Unresolved::UnknownIpset);
        }
        let mut numbers = Vec::new();
        for name in names.into_iter().map(Name::from) {
            numbers.push(self.ipsets.number(&name)?.ok_or(Unresolved::NoIpset(name))?);
        }
        let mut body = item.body.to_vec();
        references::set_ipsets(&mut body, &fields, numbers);
        Ok(Some(Item { body: body.into(), ..item.clone() }))
    }

    /// A link that is simply gone is no obstacle: its index matches nothing, as it did before.
    fn check_links(&mut self, indexes: &[u32], names: &[&[u8]]) -> Result<(), Unresolved> {
        for (&index, &name) in indexes.iter().zip(names).filter(|(_, name)| !name.is_empty()) {
            let mut links = self.links()?.iter();
            if links.any(|link| (link.index == index) != (link.name.as_bytes() == name)) {
                return Err(Unresolved::MovedLink(name.into()));
            }
        }
        Ok(())
    }
}

/// An object that was just read, with the names behind its items' numbers. `None` if it needs none.
///
/// An ipset keeps its number only while a rule uses it. So a name counts if the rule is still in
/// the kernel after the look-up, or if the `earlier` version of the chain had that very rule.
pub fn with_names(
    key: &Key,
    object: &Object,
    earlier: &[Item],
    mut is_in_kernel: impl FnMut(&Item) -> bool,
) -> io::Result<Option<Object>> {
    let (mut directory, mut named, mut unsure) = (Directory::default(), Vec::new(), Vec::new());
    for (at, item) in object.items.iter().enumerate() {
        if !references::names(key, &item.body).is_empty() {
            continue;
        }
        match directory.name_ipsets(key, item)? {
            Some(rule) if earlier.iter().any(|old| old.body == rule.body) => named.push((at, rule)),
            Some(rule) => unsure.push((at, rule)),
            None => named.extend(directory.name_links(key, object, item)?.map(|item| (at, item))),
        }
    }
    named.extend(unsure.into_iter().filter(|(_, rule)| is_in_kernel(rule)));
    if named.is_empty() {
        return Ok(None);
    }
    let mut object = object.clone();
    for (at, item) in named {
        object.items[at] = item;
    }
    Ok(Some(object))
}

/// Makes one store's repairs mean what the lost rules meant.
#[derive(Default)]
pub struct Resolver {
    /// Restored rules whose ipset lost its number to another while the repair was on its way, by
    /// chain and fingerprint. The next repair of that chain takes them out.
    misdirected: Vec<(Key, u64)>,
}

impl Resolver {
    /// The plan with today's numbers, less the items that have none. An edit of which nothing is
    /// left is refused.
    pub fn resolve<'a>(&self, plan: &'a [Edit]) -> Result<Cow<'a, [Edit]>, ApplyError> {
        let (mut directory, mut resolved) = (Directory::default(), Cow::Borrowed(plan));
        let (mut keys, mut reason) = (Vec::new(), String::new());
        for (at, edit) in plan.iter().enumerate() {
            match self.resolve_edit(edit, &mut directory) {
                Ok(None) => {}
                Ok(want) => resolved.to_mut()[at].want = want,
                Err(error) => {
                    keys.push(edit.key.clone());
                    reason = error.to_string();
                }
            }
        }
        if keys.is_empty() { Ok(resolved) } else { Err(ApplyError::Objects { keys, reason }) }
    }

    /// What to want in place of `edit.want`, if anything.
    fn resolve_edit(&self, edit: &Edit, directory: &mut Directory) -> Result<Version, Unresolved> {
        let Some(want) = &edit.want else { return Ok(None) };
        let (key, live) = (&edit.key, items_of(edit.live.as_ref()));
        let (mut changed, mut failure) = (Vec::new(), None);
        for (at, item) in want.items.iter().enumerate() {
            match directory.resolve(key, want, item) {
                Ok(None) => {}
                Ok(resolved) => changed.push((at, resolved)),
                Err(_) if live.iter().any(|present| present.hash == item.hash) => {}
                Err(error) => {
                    changed.push((at, None));
                    failure = Some(error);
                }
            }
        }
        if changed.is_empty() {
            return Ok(None);
        }
        let mut items: Vec<_> = want.items.iter().cloned().map(Some).collect();
        for (at, item) in changed {
            items[at] = item;
        }
        let mut items: Vec<_> = items.into_iter().flatten().collect();
        // Half a policy may drop what the whole accepts. But a built-in chain holds others' jumps.
        let lacks_ipset = !matches!(failure, None | Some(Unresolved::MovedLink(_)));
        let is_held = lacks_ipset && !want.is_base_chain;
        if is_held {
            items = live.to_vec();
        }
        items.retain(|item| !self.misdirected.iter().any(|it| it.1 == item.hash && it.0 == *key));
        let want = want.with_items(items);
        let is_idle = edit.live.as_ref().map_or(is_held, |live| live.same_content(&want));
        match failure {
            Some(error) if is_idle => Err(error),
            _ => Ok(Some(Arc::new(want))),
        }
    }

    /// What the kernel holds after it has taken this edit of a resolved plan.
    pub fn confirm(&mut self, edit: &Edit) -> Version {
        self.misdirected.retain(|(key, _)| *key != edit.key);
        let (mut directory, mut chain) = (Directory::default(), edit.want.clone()?);
        for (at, rule) in items_of(edit.want.as_ref()).iter().enumerate() {
            if !references::names(&edit.key, &rule.body).is_empty()
                && let Ok(Some(landed)) = directory.name_ipsets(&edit.key, rule)
                && landed.hash != rule.hash
            {
                self.misdirected.push((edit.key.clone(), landed.hash));
                Arc::make_mut(&mut chain).items[at] = landed;
            }
        }
        Some(chain)
    }
}
