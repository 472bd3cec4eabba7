//! Reads the API's protobuf encoding, which takes half the bytes of its JSON.
//!
//! A message becomes the JSON value that the server would have sent, less the fields that nfmend
//! does not use. So `objects` stays the only description of what they mean.

use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use self::Field::{Flag, Labels, List, Message, Number, Text};
use super::objects::{Change, Page};
use super::transport::MAX_ANSWER_BYTES;

/// The start of every object, ahead of an envelope whose field 2 is the object itself.
const MAGIC: &[u8; 4] = b"k8s\0";
const ENVELOPE_CONTENT: u64 = 2;

/// The fields to read, each with its number in Kubernetes' `generated.proto` and its name in JSON.
pub type Schema = &'static [(u64, &'static str, Field)];

pub enum Field {
    Text,
    Number,
    Flag,
    Labels,
    Message(Schema),
    List(&'static Field),
}

const METADATA: Field = Message(&[
    (1, "name", Text),
    (3, "namespace", Text),
    (6, "resourceVersion", Text),
    (11, "labels", Labels),
]);
const LIST_METADATA: Schema = &[(2, "resourceVersion", Text), (3, "continue", Text)];
const LABEL: Schema = &[(1, "key", Text), (2, "value", Text)];
const PORTS: Field = List(&Message(&[
    (1, "name", Text),
    (2, "protocol", Text),
    (3, "port", Number),
    (5, "nodePort", Number),
]));
const SERVICE_SPEC: Schema = &[
    (1, "ports", PORTS),
    (3, "clusterIP", Text),
    (5, "externalIPs", List(&Text)),
    (11, "externalTrafficPolicy", Text),
    (12, "healthCheckNodePort", Number),
    (18, "clusterIPs", List(&Text)),
    (22, "internalTrafficPolicy", Text),
];
const LOAD_BALANCER: Schema =
    &[(1, "ingress", List(&Message(&[(1, "ip", Text), (3, "ipMode", Text)])))];
const PLACES: Field = List(&Message(&[(1, "name", Text)]));
const ENDPOINT: Schema = &[
    (1, "addresses", List(&Text)),
    (
        2,
        "conditions",
        Message(&[(1, "ready", Flag), (2, "serving", Flag), (3, "terminating", Flag)]),
    ),
    (6, "nodeName", Text),
    (8, "hints", Message(&[(1, "forZones", PLACES), (2, "forNodes", PLACES)])),
];
const NODE_STATUS: Schema = &[(
    4,
    "conditions",
    List(&Message(&[(1, "type", Text), (2, "status", Text), (5, "reason", Text)])),
)];

pub const SERVICE: Schema = &[
    (1, "metadata", METADATA),
    (2, "spec", Message(SERVICE_SPEC)),
    (3, "status", Message(&[(1, "loadBalancer", Message(LOAD_BALANCER))])),
];
pub const SLICE: Schema = &[
    (1, "metadata", METADATA),
    (2, "endpoints", List(&Message(ENDPOINT))),
    (3, "ports", PORTS),
    (4, "addressType", Text),
];
pub const NODE: Schema = &[(1, "metadata", METADATA), (3, "status", Message(NODE_STATUS))];
/// The server's account of a failure.
pub const STATUS: Schema = &[(3, "message", Text), (6, "code", Number)];

/// What follows a field's number.
enum Head {
    Number(u64),
    /// That many bytes.
    Bytes(u64),
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the API server sent malformed protobuf")
}

/// `None` at the end of the input.
fn varint(input: &mut impl Read) -> io::Result<Option<u64>> {
    let (mut value, mut byte) = (0, [0]);
    for shift in (0..64).step_by(7) {
        if input.read(&mut byte)? == 0 {
            return if shift == 0 { Ok(None) } else { Err(malformed()) };
        }
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(Some(value));
        }
    }
    Err(malformed())
}

fn head(input: &mut impl Read) -> io::Result<Option<(u64, Head)>> {
    let Some(tag) = varint(input)? else { return Ok(None) };
    let head = match tag & 7 {
        0 => Head::Number(varint(input)?.ok_or_else(malformed)?),
        1 => Head::Bytes(8),
        2 => Head::Bytes(varint(input)?.ok_or_else(malformed)?),
        5 => Head::Bytes(4),
        _ => return Err(malformed()),
    };
    Ok(Some((tag >> 3, head)))
}

/// The next field's number, and its value as a number and as bytes.
fn next_field<'a>(input: &mut &'a [u8]) -> io::Result<Option<(u64, u64, &'a [u8])>> {
    Ok(match head(input)? {
        None => None,
        Some((number, Head::Number(value))) => Some((number, value, &[])),
        Some((number, Head::Bytes(length))) => {
            let length = usize::try_from(length).map_err(|_| malformed())?;
            Some((number, 0, input.split_off(..length).ok_or_else(malformed)?))
        }
    })
}

fn bytes_of(mut message: &[u8], wanted: u64) -> io::Result<&[u8]> {
    while let Some((number, _, bytes)) = next_field(&mut message)? {
        if number == wanted {
            return Ok(bytes);
        }
    }
    Err(malformed())
}

fn to_json(mut message: &[u8], schema: Schema) -> io::Result<Value> {
    let mut fields = Map::new();
    while let Some((number, value, bytes)) = next_field(&mut message)? {
        if let Some((_, name, field)) = schema.iter().find(|(known, ..)| *known == number) {
            merge(fields.entry(*name).or_insert(Value::Null), field, value, bytes)?;
        }
    }
    Ok(fields.into())
}

/// Lists and labels arrive one entry at a time.
fn merge(slot: &mut Value, field: &Field, value: u64, bytes: &[u8]) -> io::Result<()> {
    match field {
        Text => *slot = String::from_utf8_lossy(bytes).into(),
        Number => *slot = value.cast_signed().into(),
        Flag => *slot = (value != 0).into(),
        Message(schema) => *slot = to_json(bytes, schema)?,
        Labels => {
            let label = to_json(bytes, LABEL)?;
            let [key, text] = ["key", "value"].map(|it| label[it].as_str().unwrap_or_default());
            slot[key] = text.into();
        }
        List(each) => {
            let mut entry = Value::Null;
            merge(&mut entry, each, value, bytes)?;
            match slot {
                Value::Array(entries) => entries.push(entry),
                _ => *slot = Value::Array(vec![entry]),
            }
        }
    }
    Ok(())
}

fn decode<T: DeserializeOwned>(message: &[u8], schema: Schema) -> io::Result<T> {
    Ok(serde_json::from_value(to_json(message, schema)?)?)
}

/// One object in its envelope.
pub fn object<T: DeserializeOwned>(bytes: &[u8], schema: Schema) -> io::Result<T> {
    let envelope = bytes.strip_prefix(MAGIC).ok_or_else(malformed)?;
    decode(bytes_of(envelope, ENVELOPE_CONTENT)?, schema)
}

/// One event of a watch, without the length that precedes it.
pub fn change<T: DeserializeOwned>(event: &[u8], schema: Schema) -> io::Result<Change<T>> {
    let content = bytes_of(bytes_of(event, 2)?, 1)?;
    Ok(match bytes_of(event, 1)? {
        b"ADDED" | b"MODIFIED" => Change::Put(object(content, schema)?),
        b"DELETED" => Change::Removed(object(content, schema)?),
        b"BOOKMARK" => Change::Bookmark(object::<Page<()>>(content, schema)?.metadata),
        b"ERROR" => Change::Failed(object(content, STATUS)?),
        _ => return Err(malformed()),
    })
}

/// A list, of which only one item's bytes are in memory at a time.
pub fn page<T: DeserializeOwned>(mut input: impl Read, schema: Schema) -> io::Result<Page<T>> {
    let (mut magic, mut buffer) = ([0; 4], Vec::new());
    input.read_exact(&mut magic)?;
    let length = loop {
        match head(&mut input)?.filter(|_| magic == *MAGIC).ok_or_else(malformed)? {
            (ENVELOPE_CONTENT, Head::Bytes(length)) => break length,
            (_, head) => read_bytes(&mut input, &head, &mut buffer)?,
        }
    };
    let mut list = input.take(length);
    let mut page = Page { metadata: Default::default(), items: Vec::new() };
    while let Some((number, head)) = head(&mut list)? {
        read_bytes(&mut list, &head, &mut buffer)?;
        match number {
            1 => page.metadata = decode(&buffer, LIST_METADATA)?,
            2 => page.items.push(decode(&buffer, schema)?),
            _ => {}
        }
    }
    if list.limit() > 0 { Err(malformed()) } else { Ok(page) }
}

fn read_bytes(input: &mut impl Read, head: &Head, buffer: &mut Vec<u8>) -> io::Result<()> {
    let length = if let Head::Bytes(length) = *head { length } else { 0 };
    buffer.clear();
    input.take(length.min(MAX_ANSWER_BYTES as u64)).read_to_end(buffer)?;
    if buffer.len() as u64 == length { Ok(()) } else { Err(malformed()) }
}

#[cfg(test)]
mod tests {
    use super::super::objects::Slice;
    use super::*;

    fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
        [&[number << 3 | 2, u8::try_from(bytes.len()).unwrap()], bytes].concat()
    }

    fn list() -> Vec<u8> {
        let label = [field(1, b"kubernetes.io/service-name"), field(2, b"web")].concat();
        let endpoint = [field(1, b"10.1.0.1"), field(2, &[1 << 3, 0]), field(4, b"unused")];
        let slice = [
            field(1, &field(11, &label)),
            field(2, &endpoint.concat()),
            field(3, &[3 << 3, 0x90, 0x3f]),
        ];
        let list = [field(1, &field(2, b"7")), field(2, &slice.concat())].concat();
        [MAGIC.to_vec(), field(1, b"type"), field(2, &list)].concat()
    }

    #[test]
    fn a_list_is_read_whole_or_not_at_all() {
        let bytes = list();
        let Page { metadata, items } = page::<Slice>(&bytes[..], SLICE).unwrap();
        let [slice] = &items[..] else { panic!("{items:?}") };
        assert_eq!((&*metadata.resource_version, slice.ports[0].port), ("7", 8080));
        assert_eq!(slice.metadata.labels.service.as_deref(), Some("web"));
        assert_eq!(slice.endpoints[0].address.0, Some([10, 1, 0, 1].into()));
        assert_eq!(slice.endpoints[0].conditions.ready, Some(false));
        for length in 0..bytes.len() {
            assert!(page::<Slice>(&bytes[..length], SLICE).is_err(), "cut at {length}");
        }
    }

    #[test]
    fn mangled_bytes_never_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = list();
            let place = random.usize(..bytes.len());
            bytes[place] = random.u8(..);
            let _ = page::<Slice>(&bytes[..], SLICE);
            let _ = change::<Slice>(&bytes[place..], SLICE);
        }
    }
}
