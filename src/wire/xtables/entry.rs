//! One rule as the kernel lays it out: `struct ipt_entry` or `ip6t_entry`, matches and a target.
//!
//! An item's body is such an entry without its counters and its jump's offset, followed by the
//! name of the chain that it jumps to. It may have notes behind its target, which are nfmend's own.

use std::ops::Range;

use crate::model::key::Family;

pub const DROP: i32 = -1;
pub const ACCEPT: i32 = -2;
pub const RETURN: i32 = -5;

/// A match's or target's size, name and revision.
const PART_HEADER: usize = 32;
const VERDICT_TARGET: usize = PART_HEADER + 8;
const LABEL_TARGET: usize = PART_HEADER + 32;

/// The size of an entry before its matches.
pub fn header(family: Family) -> usize {
    if family == Family::Ipv6 { 168 } else { 112 }
}

/// Where an entry holds the offset of its target, and then its own size.
fn offsets(family: Family) -> usize {
    if family == Family::Ipv6 { 140 } else { 88 }
}

/// The kernel's back pointer and the counters, which change by themselves.
pub fn volatile(family: Family) -> Range<usize> {
    offsets(family) + 4..header(family)
}

pub fn before_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn size_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

/// A match or a target.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    /// Where its header starts in the entry.
    pub at: usize,
    pub name: &'a [u8],
    pub revision: u8,
    pub data: &'a [u8],
}

impl<'a> Part<'a> {
    fn read(bytes: &'a [u8], at: usize) -> Option<Self> {
        let (header, data) =
            bytes.get(at..at + size_at(bytes, at)?)?.split_at_checked(PART_HEADER)?;
        Some(Self { at, name: before_nul(&header[2..31]), revision: header[31], data })
    }

    pub fn data_range(&self) -> Range<usize> {
        self.at + PART_HEADER..self.at + PART_HEADER + self.data.len()
    }
}

/// One rule of a legacy table: its header, matches and target.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    family: Family,
    pub bytes: &'a [u8],
    pub target: Part<'a>,
}

impl<'a> Entry<'a> {
    /// The entry that `bytes` starts with, and what follows it.
    pub fn split(family: Family, bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let target = size_at(bytes, offsets(family)).filter(|&at| at >= header(family))?;
        let (bytes, rest) = bytes.split_at_checked(size_at(bytes, offsets(family) + 2)?)?;
        Some((Self { family, bytes, target: Part::read(bytes, target)? }, rest))
    }

    pub fn matches(self) -> impl Iterator<Item = Part<'a>> {
        let bytes = &self.bytes[..self.target.at];
        let first = Part::read(bytes, header(self.family));
        std::iter::successors(first, move |part| Part::read(bytes, part.data_range().end))
    }

    /// A standard target's verdict: negative, or the offset of the entry to go on with.
    pub fn verdict(&self) -> Option<i32> {
        if !self.target.name.is_empty() {
            return None;
        }
        let bytes = self.target.data.first_chunk()?;
        Some(i32::from_ne_bytes(*bytes))
    }

    /// Where `verdict` is held.
    pub fn verdict_range(&self) -> Range<usize> {
        self.target.at + PART_HEADER..self.target.at + PART_HEADER + 4
    }

    /// The name of the chain that this entry opens. The table's last entry has one too.
    pub fn label(&self) -> Option<&'a [u8]> {
        (self.target.name == b"ERROR").then(|| before_nul(self.target.data))
    }

    /// What a stored entry holds behind its target.
    pub fn notes(&self) -> &'a [u8] {
        &self.bytes[self.target.data_range().end..]
    }

    /// Appends the entry with other notes. With none, it is as the kernel takes it.
    pub fn put_with_notes(&self, notes: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&self.bytes[..self.target.data_range().end]);
        out.extend_from_slice(notes);
        set_offsets(self.family, &mut out[start..], self.target.at);
    }

    /// Appends the entry, with one of its matches left out.
    pub fn put_without(&self, part: Part<'_>, out: &mut Vec<u8>) {
        let (start, cut) = (out.len(), part.at..part.data_range().end);
        out.extend_from_slice(&self.bytes[..cut.start]);
        out.extend_from_slice(&self.bytes[cut.end..]);
        set_offsets(self.family, &mut out[start..], self.target.at - cut.len());
    }
}

fn set_offsets(family: Family, entry: &mut [u8], target: usize) {
    let sizes = [(target as u16).to_ne_bytes(), (entry.len() as u16).to_ne_bytes()];
    entry[offsets(family)..][..4].copy_from_slice(sizes.as_flattened());
}

/// The sizes of the entries that open and close a chain.
pub fn label_size(family: Family) -> usize {
    header(family) + LABEL_TARGET
}

pub fn verdict_size(family: Family) -> usize {
    header(family) + VERDICT_TARGET
}

pub fn put_label(family: Family, name: &[u8], out: &mut Vec<u8>) {
    put_bare(family, b"ERROR", LABEL_TARGET, &name[..name.len().min(31)], out);
}

pub fn put_verdict(family: Family, verdict: i32, out: &mut Vec<u8>) {
    put_bare(family, b"", VERDICT_TARGET, &verdict.to_ne_bytes(), out);
}

/// Appends an entry that matches every packet.
fn put_bare(family: Family, target: &[u8], size: usize, data: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + header(family) + size, 0);
    set_offsets(family, &mut out[start..], header(family));
    let part = &mut out[start + header(family)..];
    part[..2].copy_from_slice(&(size as u16).to_ne_bytes());
    part[2..][..target.len()].copy_from_slice(target);
    part[PART_HEADER..][..data.len()].copy_from_slice(data);
}
