//! Decodes a list as it arrives. The watch cache sends all objects in one answer, which is many
//! times the size of what nfmend keeps of them.

use std::io::{self, BufReader, Read};

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::client::Failure;
use crate::report::metrics::ApiFailure;

const MAX_QUEUED_CHUNKS: usize = 4;

/// `None` if the body is longer than `max_bytes`.
pub async fn decode<T: DeserializeOwned + Send + 'static>(
    mut body: Body,
    max_bytes: usize,
) -> Result<Option<T>, Failure> {
    let (sender, queued) = mpsc::channel(MAX_QUEUED_CHUNKS);
    let reader = BufReader::new(Chunks { queued, current: Bytes::new() });
    let decoder = tokio::task::spawn_blocking(move || serde_json::from_reader(reader));
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::new(ApiFailure::Unreachable, &error))?;
        let chunk = frame.into_data().unwrap_or_default();
        length += chunk.len();
        if length > max_bytes {
            return Ok(None);
        }
        // A decoder that has stopped says why below.
        if sender.send(chunk).await.is_err() {
            break;
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_answer_within_the_limit_is_decoded() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let run = |text: &str, max_bytes| {
            runtime.block_on(decode::<Vec<u32>>(text.as_bytes().to_vec().into(), max_bytes))
        };
        let numbers = Vec::from_iter(0..10_000);
        let text = serde_json::to_string(&numbers).unwrap();
        assert_eq!(run(&text, text.len()).unwrap(), Some(numbers));
        assert_eq!(run(&text, text.len() - 1).unwrap(), None);
        assert!(run(&text[..text.len() - 1], text.len()).is_err());
    }
}
