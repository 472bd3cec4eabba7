//! Decodes lists and watches as they arrive, in whichever encoding the server chose. The watch
//! cache sends all objects in one answer, which is many times the size of what nfmend keeps of them.

use std::io::{self, BufReader, Read};

use bytes::{Buf, Bytes, BytesMut};
use flate2::read::GzDecoder;
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::client::Failure;
use super::objects::{self, ApiError, Change, Page};
use super::protobuf::{self, Schema};
use super::transport::MAX_ANSWER_BYTES;
use crate::report::metrics::ApiFailure;

/// For the `Accept` header.
pub const ENCODINGS: &str = "application/vnd.kubernetes.protobuf, application/json";
const MAX_QUEUED_CHUNKS: usize = 4;
/// Lists shrink to about a tenth. This bounds one that is made to shrink more.
const MAX_INFLATION: u64 = 30;

fn is_protobuf(response: &Response<Body>) -> bool {
    let kind = response.headers().get(CONTENT_TYPE);
    kind.is_some_and(|it| it.as_bytes().starts_with(b"application/vnd.kubernetes.protobuf"))
}

/// What a failed request's answer says.
pub async fn failure(response: Response<Body>) -> Failure {
    let (code, is_protobuf) = (response.status().as_u16(), is_protobuf(&response));
    let bytes = response.into_body().collect_bytes().await.unwrap_or_default();
    let said = if is_protobuf {
        protobuf::object(&bytes, protobuf::STATUS).unwrap_or_default()
    } else {
        serde_json::from_slice(&bytes).unwrap_or_default()
    };
    ApiError { code, ..said }.into()
}

/// `None` if more than `max_bytes` arrive.
pub async fn page<T: DeserializeOwned + Send + 'static>(
    response: Response<Body>,
    schema: Schema,
    max_bytes: usize,
) -> Result<Option<Page<T>>, Failure> {
    let (sender, queued) = mpsc::channel(MAX_QUEUED_CHUNKS);
    let chunks = Chunks { queued, current: Bytes::new() };
    let is_gzip = response.headers().get(CONTENT_ENCODING).is_some_and(|it| it == "gzip");
    let is_protobuf = is_protobuf(&response);
    let decoder = tokio::task::spawn_blocking(move || {
        let input: Box<dyn Read> =
            if is_gzip { Box::new(GzDecoder::new(chunks)) } else { Box::new(chunks) };
        let input = BufReader::new(input.take(max_bytes as u64 * MAX_INFLATION));
        if is_protobuf {
            protobuf::page(input, schema)
        } else {
            Ok(serde_json::from_reader(input)?)
        }
    });
    let (mut body, mut length) = (response.into_body(), 0);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::new(ApiFailure::Unreachable, &error))?;
        let chunk = frame.into_data().unwrap_or_default();
        length += chunk.len();
        if length > max_bytes {
            return Ok(None);
        }
        // A decoder that has failed says why below. Reading on keeps the connection usable.
        let _ = sender.send(chunk).await;
    }
    drop(sender);
    let decoded = decoder.await.map_err(|error| Failure::new(ApiFailure::Server, &error))?;
    Ok(Some(decoded?))
}

struct Chunks {
    queued: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.queued.blocking_recv() else { return Ok(0) };
            self.current = chunk;
        }
        (&mut self.current).reader().read(buffer)
    }
}

/// An open watch.
pub struct Changes {
    body: Body,
    is_protobuf: bool,
    unread: BytesMut,
    /// No line ends before this place in `unread`.
    searched: usize,
}

impl Changes {
    pub fn new(response: Response<Body>) -> Self {
        let is_protobuf = is_protobuf(&response);
        Self { body: response.into_body(), is_protobuf, unread: BytesMut::new(), searched: 0 }
    }

    /// `None` at the watch's clean end.
    pub async fn next<T: DeserializeOwned>(
        &mut self,
        schema: Schema,
    ) -> Result<Option<Change<T>>, Failure> {
        loop {
            match self.take_event() {
                Some(event) if self.is_protobuf => {
                    return Ok(Some(protobuf::change(&event, schema)?));
                }
                Some(line) if line.trim_ascii().is_empty() => continue,
                Some(line) => return Ok(Some(objects::change(&line)?)),
                None if self.unread.len() > MAX_ANSWER_BYTES => {
                    return Err(Failure::said(
                        ApiFailure::Server,
                        "a watch sent an endless object",
                    ));
                }
                None => {}
            }
            match self.body.frame().await {
                None if self.unread.is_empty() => return Ok(None),
                None => {
                    let detail = "a watch ended in the middle of an object";
                    return Err(Failure::said(ApiFailure::Unreachable, detail));
                }
                Some(Err(error)) => return Err(Failure::new(ApiFailure::Unreachable, &error)),
                Some(Ok(frame)) => {
                    self.unread.extend_from_slice(&frame.into_data().unwrap_or_default())
                }
            }
        }
    }

    /// In protobuf each event comes after its length, and in JSON on a line of its own.
    fn take_event(&mut self) -> Option<BytesMut> {
        if self.is_protobuf {
            let (length, rest) = self.unread.split_first_chunk()?;
            let length = rest.get(..u32::from_be_bytes(*length) as usize)?.len();
            return Some(self.unread.split_to(4 + length).split_off(4));
        }
        let searched = std::mem::replace(&mut self.searched, self.unread.len());
        let end = searched + self.unread[searched..].iter().position(|&byte| byte == b'\n')?;
        self.searched = 0;
        Some(self.unread.split_to(end + 1))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;
    use serde_json::json;

    use super::*;

    fn decode(bytes: &[u8], encoding: &str, max_bytes: usize) -> Result<Option<Vec<u32>>, Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let response = Response::builder().header(CONTENT_ENCODING, encoding);
        let response = response.body(bytes.to_vec().into()).unwrap();
        Ok(runtime.block_on(page(response, &[], max_bytes))?.map(|page| page.items))
    }

    #[test]
    fn only_a_whole_answer_within_the_limit_is_decoded() {
        let numbers = Vec::from_iter(0..10_000);
        let text = json!({ "metadata": {}, "items": numbers }).to_string().into_bytes();
        let mut compressed = GzEncoder::new(Vec::new(), Compression::fast());
        compressed.write_all(&text).unwrap();
        for (bytes, encoding) in [(compressed.finish().unwrap(), "gzip"), (text, "identity")] {
            assert_eq!(decode(&bytes, encoding, bytes.len()).unwrap().as_ref(), Some(&numbers));
            assert_eq!(decode(&bytes, encoding, bytes.len() - 1).unwrap(), None);
            assert!(decode(&bytes[..bytes.len() / 2], encoding, bytes.len()).is_err());
        }
    }
}
