//! What the registers hold while one statement is read. Each value can be taken once.

use super::values::Field;
use crate::rules::nft::wire::word;
use crate::wire::netlink::attr::Attrs;

/// `(value & mask) ^ xor`
#[derive(Clone, Copy)]
pub struct Bitwise<'a> {
    pub mask: &'a [u8],
    pub xor: &'a [u8],
}

impl Bitwise<'_> {
    pub fn is_mask(&self) -> bool {
        self.xor.iter().all(|&byte| byte == 0)
    }
}

/// Bytes of a header. Their use tells whether they are a field, a part of one or several.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub base: u32,
    pub offset: usize,
    pub length: usize,
    pub bitwise: Option<Bitwise<'a>>,
}

pub enum Value<'a> {
    Constant(&'a [u8]),
    Payload(Payload<'a>),
    Field(Field, Option<Bitwise<'a>>),
    /// What the `lookup` expression with these attributes finds for a key.
    Mapped(Vec<Field>, Attrs<'a>),
}

/// Values by their place, which is counted in 32-bit words.
#[derive(Default)]
pub struct Registers<'a>(Vec<(usize, Value<'a>)>);

impl Value<'_> {
    fn words(&self) -> usize {
        let length = match self {
            Self::Constant(bytes) => bytes.len(),
            Self::Payload(payload) => payload.length,
            Self::Field(field, _) => field.length,
            Self::Mapped(..) => 1,
        };
        length.div_ceil(4).max(1)
    }
}

impl<'a> Registers<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if it overwrites a value that has not been used.
    pub fn put(&mut self, register: u32, value: Value<'a>) -> Option<()> {
        let at = word(register)?;
        if self
            .0
            .iter()
            .any(|(held, other)| at < held + other.words() && *held < at + value.words())
        {
            return None;
        }
        self.0.push((at, value));
        Some(())
    }

    pub fn holds(&self, register: u32) -> bool {
        self.0.iter().any(|(held, _)| Some(*held) == word(register))
    }

    pub fn take(&mut self, register: u32) -> Option<Value<'a>> {
        self.take_at(word(register)?)
    }

    fn take_at(&mut self, at: usize) -> Option<Value<'a>> {
        let index = self.0.iter().position(|(held, _)| *held == at)?;
        Some(self.0.remove(index).1)
    }

    /// The values that lie end to end from `register` on.
    pub fn take_concatenation(&mut self, register: u32) -> Option<Vec<Value<'a>>> {
        let (mut at, mut values) = (word(register)?, Vec::new());
        while let Some(value) = self.take_at(at) {
            at += value.words();
            values.push(value);
        }
        (!values.is_empty()).then_some(values)
    }
}
