//! Comparisons of a field with a value, a prefix or a range.

use super::symbols::TCP_FLAGS;
use super::values::{Field, Type};
use super::{Printer, loads};
use crate::rules::ir;
use crate::rules::nft::expr::{Bitwise, Payload, Value};
use crate::wire::nftables::uapi::*;

/// By `enum nft_cmp_ops`.
const OPERATORS: [&str; 6] = ["==", "!=", "<", "<=", ">", ">="];

impl Printer {
    pub(super) fn comparison(
        &mut self,
        value: &Value<'_>,
        operator: u32,
        bytes: &[u8],
    ) -> Option<()> {
        if let (&Value::Payload(payload), bitwise) = value.split() {
            if payload.length != bytes.len() {
                return None;
            }
            if let Some(address) = self.protocols.address(&payload)
                && let Some(text) = prefix(&address, bitwise, operator, bytes)
            {
                self.push(text, None);
                return Some(());
            }
            if bitwise.is_none() && operator == NFT_CMP_EQ {
                return self.adjacent_fields(payload, bytes);
            }
        }
        match self.operand(value)? {
            (field, None) => self.plain_comparison(&field, operator, bytes)?,
            (field, Some(bitwise)) => self.push(masked(field, bitwise, operator, bytes)?, None),
        }
        Some(())
    }

    /// `nft` merges the matches of fields that lie end to end.
    fn adjacent_fields(&mut self, mut payload: Payload, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let field =
                self.protocols.first_field(&payload).or_else(|| self.protocols.field(&payload))?;
            let (value, rest) = bytes.split_at_checked(field.length)?;
            self.plain_comparison(&field, NFT_CMP_EQ, value)?;
            (payload.offset, payload.length, bytes) =
                (payload.offset + value.len(), rest.len(), rest);
        }
        Some(())
    }

    fn plain_comparison(&mut self, field: &Field, operator: u32, bytes: &[u8]) -> Option<()> {
        let name = &field.name;
        let text = match operator {
            NFT_CMP_EQ | NFT_CMP_NEQ
                if field.kind == Type::Address && bytes.len() < field.length =>
            {
                prefix(field, None, operator, bytes)?
            }
            // Flags without an operator mean any of them.
            NFT_CMP_EQ if !matches!(field.kind, Type::Flags(_)) => {
                format!("{name} {}", field.value(bytes)?)
            }
            _ => explicit(field, operator, bytes)?,
        };
        let number = field.number(bytes).and_then(|number| i32::try_from(number).ok());
        let layer = match number {
            Some(number) if operator == NFT_CMP_EQ => self.protocols.learn(name, number),
            _ => None,
        };
        self.push(text, layer);
        Some(())
    }
}

fn explicit(field: &Field, operator: u32, bytes: &[u8]) -> Option<String> {
    // The kernel compares byte by byte.
    if operator > NFT_CMP_NEQ && field.is_host_order {
        return None;
    }
    Some(format!("{} {} {}", field.name, OPERATORS.get(operator as usize)?, field.member(bytes)?))
}

/// A match of an address with a network. One of whole bytes is compared without a mask.
fn prefix(
    field: &Field,
    bitwise: Option<Bitwise<'_>>,
    operator: u32,
    bytes: &[u8],
) -> Option<String> {
    let not = ["", "!= "].get(operator as usize)?;
    let mut mask = match bitwise {
        Some(bitwise) if bitwise.is_mask() && bitwise.mask.len() == bytes.len() => {
            bitwise.mask.to_vec()
        }
        None if bytes.len() < field.length => vec![0xff; bytes.len()],
        _ => return None,
    };
    let mut network = bytes.to_vec();
    mask.resize(field.length, 0);
    network.resize(field.length, 0);
    let length = ipnet::ip_mask_to_prefix(ir::address(&mask)?).ok()?;
    let is_inside = network.iter().zip(&mask).all(|(byte, mask)| byte & !mask == 0);
    is_inside.then_some(format!("{} {not}{}/{length}", field.name, ir::address(&network)?))
}

fn masked(field: Field, bitwise: Bitwise<'_>, operator: u32, bytes: &[u8]) -> Option<String> {
    let name = &field.name;
    if field.kind == Type::Address
        && let Some(text) = prefix(&field, Some(bitwise), operator, bytes)
    {
        return Some(text);
    }
    if matches!(field.kind, Type::Flags(_)) && bitwise.is_mask() && operator <= NFT_CMP_NEQ {
        let (mask, is_equal) = (field.value(bitwise.mask)?, operator == NFT_CMP_EQ);
        if field.number(bytes)? == 0 {
            return Some(format!("{name} {}{mask}", if is_equal { "! " } else { "" }));
        }
        if field.kind == Type::Flags(TCP_FLAGS) {
            let not = if is_equal { "" } else { "!= " };
            return Some(format!("{name} {not}{} / {mask}", field.value(bytes)?));
        }
    }
    explicit(&loads::with_operation(field, bitwise)?, operator, bytes)
}
