//! Native rules in the syntax of `nft list`, from their raw expressions.
//!
//! The rule IR is of no use here: it drops what does not matter to a packet's path. A statement is
//! a run of expressions that load registers, and one that uses them all. One with anything that is
//! not understood prints as its expressions' names in brackets, and its rule then ends in a hash.
//! So rules that do different things never print alike.

mod headers;
mod loads;
mod matches;
mod nat;
mod protocols;
mod registers;
mod sets;
mod statements;
mod symbols;
#[cfg(test)]
mod tests;
mod text;
mod values;

use self::protocols::{Layer, Protocols};
use self::registers::Registers;
use super::wire;
use crate::model::key::{Family, printable};
use crate::model::object::Item;
use crate::rules::placeholder;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

/// An expression's name and attributes.
type Expression<'a> = (&'a [u8], Attrs<'a>);

struct Printer<'a> {
    family: Family,
    body: &'a [u8],
    registers: Registers<'a>,
    protocols: Protocols,
    statements: Vec<String>,
}

pub fn rule(family: Family, item: &Item) -> String {
    let mut printer = Printer {
        family,
        body: &item.body,
        registers: Registers::default(),
        protocols: Protocols::of(family),
        statements: Vec::new(),
    };
    let expressions: Vec<_> = wire::expressions(&item.body).collect();
    let mut is_complete = true;
    for statement in expressions.chunk_by(continues) {
        if printer.statement(statement).is_none() {
            let names: Vec<_> = statement.iter().map(|(name, _)| printable(name)).collect();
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

/// Whether two expressions in a row belong to one statement.
fn continues(first: &Expression<'_>, next: &Expression<'_>) -> bool {
    // `nft` writes a range as two comparisons.
    loads::destination(first).is_some() || first.0 == b"cmp" && next.0 == b"cmp"
}

/// `None` if there is an attribute other than these, and than empty ones, which are padding.
fn only(attrs: &Attrs<'_>, kinds: &[u16]) -> Option<()> {
    attrs.clone().all(|attr| kinds.contains(&attr.kind) || attr.data.is_empty()).then_some(())
}

impl<'a> Printer<'a> {
    /// Adds a statement's text, or nothing if it is not understood in full.
    fn statement(&mut self, mut expressions: &[Expression<'a>]) -> Option<()> {
        self.registers = Registers::default();
        while let [first, rest @ ..] = expressions
            && let Some(register) = loads::destination(first)
        {
            let value = self.load(first)?;
            self.registers.put(register, value)?;
            expressions = rest;
        }
        let text = match expressions {
            [(b"cmp", attrs)] => return self.comparison(attrs),
            [(b"cmp", low), (b"cmp", high)] => self.bounds(low, high)?,
            [(b"range", attrs)] => self.range(attrs)?,
            [(b"lookup", attrs)] => self.lookup(attrs)?,
            [(b"dynset", attrs)] => self.set_update(attrs)?,
            [(b"nat", attrs)] => self.nat(attrs)?,
            [(b"masq", attrs)] => self.port_nat("masquerade", attrs, nat::MASQ)?,
            [(b"redir", attrs)] => self.port_nat("redirect", attrs, nat::REDIR)?,
            [(name, attrs)] => self.action(name, attrs)?,
            _ => return None,
        };
        self.push(text)
    }

    /// Adds a statement that has used every register, in place of the matches that it implies.
    fn push(&mut self, text: String) -> Option<()> {
        self.replace_implied(text)?;
        self.protocols.keep_dependencies();
        Some(())
    }

    /// Like `push`, for a match that a later statement may imply.
    fn push_dependency(&mut self, text: String, layer: Layer) -> Option<()> {
        self.replace_implied(text)?;
        self.protocols.add_dependency(layer);
        Some(())
    }

    fn replace_implied(&mut self, text: String) -> Option<()> {
        if !self.registers.is_empty() {
            return None;
        }
        let implied = self.protocols.take_implied();
        self.statements.truncate(self.statements.len().saturating_sub(implied));
        self.statements.push(text);
        Some(())
    }
}
