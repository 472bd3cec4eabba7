//! Native rules in the syntax of `nft list`.
//!
//! A statement with anything that is not understood prints as its expressions' names in brackets,
//! and its rule then ends in a hash. So rules that do different things never print alike.

mod headers;
mod loads;
mod matches;
mod nat;
mod protocols;
mod sets;
mod statements;
mod symbols;
#[cfg(test)]
mod tests;
mod text;
mod values;

use self::protocols::{Layer, Protocols};
use super::expr::{self, Expr};
use super::wire;
use crate::model::key::{Family, printable};
use crate::model::object::Item;
use crate::rules::placeholder;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

struct Printer {
    family: Family,
    protocols: Protocols,
    statements: Vec<String>,
}

pub fn rule(family: Family, item: &Item) -> String {
    let mut printer = Printer { family, protocols: Protocols::of(family), statements: Vec::new() };
    let raw: Vec<_> = wire::expressions(&item.body).collect();
    let mut is_complete = true;
    for (expr, run) in expr::statements(&item.body, &raw) {
        if printer.statement(&expr).is_none() {
            let names: Vec<_> = run.iter().map(|(name, _)| printable(name)).collect();
            printer.protocols.keep_dependencies();
            printer.statements.push(format!("[{}]", names.join(" ")));
            is_complete = false;
        }
    }
    if let Some(userdata) = Attrs(&item.body).get(NFTA_RULE_USERDATA) {
        let comment = text::comment(userdata.data);
        is_complete &= comment.is_some();
        printer.statements.extend(comment);
    }
    if !is_complete || printer.statements.is_empty() {
        printer.statements.push(placeholder::hash(item));
    }
    printer.statements.join(" ")
}

impl Printer {
    /// Adds a statement's text, or nothing if it is not understood in full.
    fn statement(&mut self, expr: &Expr<'_>) -> Option<()> {
        let text = match expr {
            Expr::Compare(value, operator, bytes) => {
                return self.comparison(value, *operator, bytes);
            }
            Expr::Range { value, first, last, negated } => {
                let field = self.field(value)?;
                format!("{} {}{}", field.name, not(*negated), field.range(first, last)?)
            }
            Expr::Member { lookup, negated } => self.lookup(lookup, not(*negated), &[])?,
            Expr::VerdictMap(lookup) => self.lookup(lookup, "vmap ", &[])?,
            Expr::Verdict(verdict) => text::verdict(verdict)?,
            Expr::Assign { target, value, attrs } => self.assignment(target, value, attrs)?,
            Expr::Nat(nat) => self.nat(nat)?,
            Expr::Update { lookup, data, attrs } => self.set_update(lookup, data, attrs)?,
            Expr::Plain(name, attrs) => self.action(name, attrs)?,
            Expr::Unread => return None,
        };
        self.push(text, None);
        Some(())
    }

    /// Adds a statement in place of the matches that it implies. With a layer, it is itself a
    /// match that a later statement may imply.
    fn push(&mut self, text: String, layer: Option<Layer>) {
        let implied = self.protocols.take_implied();
        self.statements.truncate(self.statements.len().saturating_sub(implied));
        self.statements.push(text);
        match layer {
            Some(layer) => self.protocols.add_dependency(layer),
            None => self.protocols.keep_dependencies(),
        }
    }
}

fn not(negated: bool) -> &'static str {
    if negated { "!= " } else { "" }
}
