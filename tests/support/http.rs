//! Plain HTTP to a node's loopback, and Prometheus's text format.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use super::netns::Netns;
use super::wait::patience;

impl Netns {
    /// The status and body of a GET to 127.0.0.1 inside.
    pub fn http(&self, port: u16, path: &str) -> io::Result<(u16, String)> {
        let mut stream = self.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)))?;
        stream.set_read_timeout(Some(patience(30.0)))?;
        // Version 1.0 rules out a chunked answer.
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let parsed = response.split_once("\r\n\r\n").and_then(|(head, body)| {
            Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
        });
        parsed.ok_or_else(|| io::Error::other(format!("not HTTP: {response:?}")))
    }
}

/// One scrape.
#[derive(Clone, Debug)]
pub struct Metrics(pub String);

impl Metrics {
    /// The values of the series of `name` that have these labels.
    pub fn values(&self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let value = |line: &str| {
            let (found, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let has = |(key, value): &(&str, &str)| {
                ['{', ','].iter().any(|lead| found.contains(&format!("{lead}{key}=\"{value}\"")))
            };
            let matches = (found.is_empty() || found.starts_with('{')) && labels.iter().all(has);
            matches.then(|| value.parse().ok())?
        };
        self.0.lines().filter_map(value).collect()
    }

    /// Their sum. At least one must exist, so that a misspelt name cannot pass for zero.
    #[track_caller]
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let values = self.values(name, labels);
        assert!(!values.is_empty(), "no series {name} with {labels:?}");
        values.iter().sum()
    }
}
