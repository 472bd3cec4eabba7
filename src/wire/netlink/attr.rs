//! Netlink attributes, read in place and written into a growing buffer.

pub const NLA_F_NESTED: u16 = 0x8000;
const NLA_TYPE_MASK: u16 = 0x3fff;
const HEADER: usize = 4;

pub const fn align(length: usize) -> usize {
    length.next_multiple_of(4)
}

/// One attribute: its type and its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attr<'a> {
    /// The type without its flags.
    pub kind: u16,
    /// The nested and byte-order flags.
    pub flags: u16,
    pub data: &'a [u8],
}

impl<'a> Attr<'a> {
    pub fn nested(self) -> Attrs<'a> {
        Attrs(self.data)
    }

    /// The bytes before the first NUL.
    pub fn text(self) -> &'a [u8] {
        self.data.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn array<const N: usize>(self) -> Option<[u8; N]> {
        self.data.try_into().ok()
    }

    pub fn be32(self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn be64(self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }
}

/// A run of attributes. Iteration ends at the first malformed one.
#[derive(Clone, Debug, Default)]
pub struct Attrs<'a>(pub &'a [u8]);

impl<'a> Attrs<'a> {
    pub fn get(&self, kind: u16) -> Option<Attr<'a>> {
        self.clone().find(|attr| attr.kind == kind)
    }

    pub fn text(&self, kind: u16) -> Option<&'a [u8]> {
        self.get(kind).map(Attr::text)
    }

    pub fn be16(&self, kind: u16) -> Option<u16> {
        self.get(kind)?.array().map(u16::from_be_bytes)
    }

    pub fn be32(&self, kind: u16) -> Option<u32> {
        self.get(kind)?.be32()
    }

    pub fn be64(&self, kind: u16) -> Option<u64> {
        self.get(kind)?.be64()
    }

    /// The attributes inside one; none if it is absent.
    pub fn inside(&self, kind: u16) -> Attrs<'a> {
        self.get(kind).map(Attr::nested).unwrap_or_default()
    }
}

impl<'a> Iterator for Attrs<'a> {
    type Item = Attr<'a>;

    fn next(&mut self) -> Option<Attr<'a>> {
        let &[l0, l1, t0, t1] = self.0.first_chunk()?;
        let (length, kind) =
            (usize::from(u16::from_ne_bytes([l0, l1])), u16::from_ne_bytes([t0, t1]));
        let data = self.0.get(HEADER..length)?;
        self.0 = self.0.get(align(length)..).unwrap_or_default();
        Some(Attr { kind: kind & NLA_TYPE_MASK, flags: kind & !NLA_TYPE_MASK, data })
    }
}

/// Appends attributes to a buffer.
pub trait Put {
    /// Writes an attribute whose payload `fill` appends. One over 64 KiB gets a length of zero,
    /// which ends the run for any reader, rather than a length that has wrapped.
    fn put_with(&mut self, kind: u16, fill: impl FnOnce(&mut Self));

    fn put(&mut self, kind: u16, data: &[u8]);

    fn put_text(&mut self, kind: u16, text: &[u8]);

    fn put_attr(&mut self, attr: Attr<'_>) {
        self.put(attr.kind | attr.flags, attr.data);
    }

    fn put_be32(&mut self, kind: u16, value: u32) {
        self.put(kind, &value.to_be_bytes());
    }

    fn put_be64(&mut self, kind: u16, value: u64) {
        self.put(kind, &value.to_be_bytes());
    }

    fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        self.put_with(kind | NLA_F_NESTED, fill);
    }
}

impl Put for Vec<u8> {
    fn put_with(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.len();
        self.extend_from_slice(&[0, 0]);
        self.extend_from_slice(&kind.to_ne_bytes());
        fill(self);
        let length = self.len() - start;
        self[start..start + 2].copy_from_slice(&u16::try_from(length).unwrap_or(0).to_ne_bytes());
        self.resize(start + align(length), 0);
    }

    fn put(&mut self, kind: u16, data: &[u8]) {
        self.put_with(kind, |out| out.extend_from_slice(data));
    }

    fn put_text(&mut self, kind: u16, text: &[u8]) {
        self.put_with(kind, |out| {
            out.extend_from_slice(text);
            out.push(0);
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::{any, prop_assert_eq};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    #[test]
    fn any_nested_list_reads_back() {
        let config =
            Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let lists = vec((0..=NLA_TYPE_MASK, vec(any::<u8>(), 0..40)), 0..8);
        let result = TestRunner::new(config).run(&lists, |list| {
            let mut out = Vec::new();
            out.nest(1, |out| list.iter().for_each(|(kind, data)| out.put(*kind, data)));
            let read = Attrs(&out).inside(1).map(|attr| (attr.kind, attr.data.to_vec()));
            prop_assert_eq!(Vec::from_iter(read), list);
            Ok(())
        });
        result.unwrap();
    }

    #[test]
    fn written_attributes_read_back() {
        let mut out = Vec::new();
        out.put_text(1, b"nat");
        out.nest(2, |inner| {
            inner.put(1, &[9]);
            inner.put_be32(2, 7);
        });
        let attrs = Attrs(&out);
        assert_eq!(attrs.text(1), Some(&b"nat"[..]));
        assert_eq!(attrs.inside(2).be32(2), Some(7));
    }

    #[test]
    fn a_bad_length_ends_the_run() {
        for length in [0u16, 3, 200] {
            let bytes = [length.to_ne_bytes(), [1, 0], [0, 0], [0, 0]].concat();
            assert_eq!(Attrs(&bytes).count(), 0);
        }
    }
}
