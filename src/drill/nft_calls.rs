//! The drill's `nft` commands. No I/O.

use std::net::SocketAddr;

use nftables::expr::{Expression, Meta, MetaKey, NamedExpression};
use nftables::schema::{FlushObject, NfCmd, NfListObject, Rule, Table};
use nftables::stmt::{Match, NAT, Operator, Statement};
use nftables::types::NfFamily;
use serde::Serialize;
use serde_json::json;

use super::call::Call;
use crate::model::key::{Family, Key, Scope};

pub fn flush_ruleset() -> Call {
    call(NfCmd::Flush(FlushObject::Ruleset(None)), "flush ruleset".into())
}

pub fn flush_table(scope: &Scope) -> Call {
    let typed = format!("flush table {} {}", scope.family, scope.table);
    call(NfCmd::Flush(FlushObject::Table(table(scope))), typed)
}

pub fn delete_table(scope: &Scope) -> Call {
    let typed = format!("delete table {} {}", scope.family, scope.table);
    call(NfCmd::Delete(NfListObject::Table(table(scope))), typed)
}

pub fn delete_rule(chain: &Key, handle: u64) -> Call {
    let typed = format!("delete rule {}", position(chain, handle));
    call(NfCmd::Delete(NfListObject::Rule(rule(chain, handle))), typed)
}

/// Replaces a rule with one that sends all TCP to `to`.
pub fn replace_with_dnat(chain: &Key, handle: u64, to: SocketAddr, comment: &'static str) -> Call {
    let is_tcp = Statement::Match(Match {
        left: Expression::Named(NamedExpression::Meta(Meta { key: MetaKey::L4proto })),
        right: Expression::String("tcp".into()),
        op: Operator::EQ,
    });
    let dnat = Statement::DNAT(Some(NAT {
        addr: Some(Expression::String(to.ip().to_string().into())),
        port: Some(Expression::Number(to.port().into())),
        family: None,
        flags: None,
    }));
    let (expr, position) = (vec![is_tcp, dnat].into(), position(chain, handle));
    let typed = format!("replace rule {position} meta l4proto tcp dnat to {to} comment {comment}");
    let rule = Rule { expr, comment: Some(comment.into()), ..rule(chain, handle) };
    // The crate's `NfCmd::Replace` leaves out the "rule" key, without which `nft` refuses it.
    call(json!({ "replace": NfListObject::Rule(rule) }), typed)
}

fn call(command: impl Serialize, typed: String) -> Call {
    Call::Nft { json: json!({ "nftables": [command] }).to_string(), typed }
}

fn table(scope: &Scope) -> Table<'static> {
    let family = if scope.family == Family::Ipv6 { NfFamily::IP6 } else { NfFamily::IP };
    Table { family, name: scope.table.to_string().into(), handle: None }
}

/// Without a handle, which the crate keeps in 32 bits, `nft` refuses the command.
fn rule(chain: &Key, handle: u64) -> Rule<'static> {
    let Table { family, name, .. } = table(&chain.scope);
    let (chain, handle) = (chain.name.to_string().into(), handle.try_into().ok());
    Rule { family, table: name, chain, handle, ..Rule::default() }
}

fn position(chain: &Key, handle: u64) -> String {
    format!("{} {} {} handle {handle}", chain.scope.family, chain.scope.table, chain.name)
}
