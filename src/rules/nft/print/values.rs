//! How the bytes that a field is compared with, or set to, are written.

use super::symbols::{self, Symbols};
use super::text;
use crate::rules::{ir, sets};
use crate::wire::path::hardware_address;

const LOOPBACK_INDEX: u128 = 1;

/// How a field's value is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Integer,
    Hex,
    Mark,
    /// A traffic class, as `major:minor`.
    Class,
    Address,
    EtherAddress,
    InterfaceIndex,
    /// Text that is padded with NULs, or a prefix that is not.
    Text,
    Named(Symbols),
    Flags(Symbols),
}

/// Something of the packet or its connection, as a register holds it.
#[derive(Clone)]
pub struct Field {
    pub name: String,
    pub kind: Type,
    /// In bytes.
    pub length: usize,
    pub is_host_order: bool,
    /// The bits below a field that does not end with a byte.
    pub shift: u32,
}

impl Field {
    pub fn network_order(name: impl Into<String>, kind: Type, length: usize) -> Self {
        Self { name: name.into(), kind, length, is_host_order: false, shift: 0 }
    }

    pub fn host_order(name: impl Into<String>, kind: Type, length: usize) -> Self {
        Self { is_host_order: length > 1, ..Self::network_order(name, kind, length) }
    }

    pub fn number(&self, bytes: &[u8]) -> Option<u128> {
        if bytes.len() != self.length || bytes.len() > size_of::<u128>() {
            return None;
        }
        let append = |number: u128, byte: &u8| number << 8 | u128::from(*byte);
        let number = if self.is_host_order && cfg!(target_endian = "little") {
            bytes.iter().rev().fold(0, append)
        } else {
            bytes.iter().fold(0, append)
        };
        (number.trailing_zeros() >= self.shift).then(|| number >> self.shift)
    }

    pub fn value(&self, bytes: &[u8]) -> Option<String> {
        if self.kind == Type::Text {
            return string(bytes, self.length);
        }
        // Versions of `nft` compare one byte of a boolean, or all four.
        let is_wide_boolean =
            self.kind == Type::Named(symbols::PRESENCE) && bytes.get(1..) == Some(&[0; 3]);
        let number = self.number(if is_wide_boolean { &bytes[..1] } else { bytes })?;
        Some(match self.kind {
            Type::Hex => format!("{number:#x}"),
            Type::Mark => format!("{number:#010x}"),
            Type::Class => format!("{:x}:{:x}", number >> 16, number & 0xffff),
            Type::Address => ir::address(bytes)?.to_string(),
            Type::EtherAddress => hardware_address(bytes),
            Type::InterfaceIndex if number == LOOPBACK_INDEX => "\"lo\"".into(),
            Type::Named(names) => {
                symbols::find(names, number).map_or_else(|| number.to_string(), String::from)
            }
            Type::Flags(_) if number == 0 => "0x0".into(),
            Type::Flags(names) => text::flags(number.try_into().ok()?, names)?.join(","),
            Type::Integer | Type::InterfaceIndex | Type::Text => number.to_string(),
        })
    }

    /// Like `value`, where a comma would end it.
    pub fn member(&self, bytes: &[u8]) -> Option<String> {
        let value = self.value(bytes)?;
        Some(if matches!(self.kind, Type::Flags(_)) { value.replace(',', " | ") } else { value })
    }

    /// From `first` to `last`, written as a value or a prefix if it is one.
    pub fn interval(&self, first: &[u8], last: &[u8]) -> Option<String> {
        if first == last {
            return self.member(first);
        }
        if self.kind == Type::Text {
            let length = first.iter().position(|&byte| byte == 0)?;
            let (prefix, rest) = last.split_at_checked(length)?;
            let is_prefix = first.starts_with(prefix) && rest.iter().all(|&byte| byte == 0xff);
            return if is_prefix { self.value(prefix) } else { None };
        }
        match &sets::networks(first, last)[..] {
            [network] if self.kind == Type::Address => Some(network.to_string()),
            _ => self.range(first, last),
        }
    }

    pub fn range(&self, first: &[u8], last: &[u8]) -> Option<String> {
        // The kernel compares byte by byte.
        if self.is_host_order {
            return None;
        }
        if matches!(self.kind, Type::Named(_)) {
            return Some(format!("{}-{}", self.number(first)?, self.number(last)?));
        }
        Some(format!("{}-{}", self.member(first)?, self.member(last)?))
    }
}

fn string(bytes: &[u8], length: usize) -> Option<String> {
    let (name, padding) = bytes.split_at(bytes.iter().take_while(|&&byte| byte != 0).count());
    if padding.iter().any(|&byte| byte != 0) || name.ends_with(b"*") {
        None
    } else if padding.is_empty() && name.len() < length {
        text::quoted(&[name, b"*"].concat())
    } else {
        text::quoted(name)
    }
}
