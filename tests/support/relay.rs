//! Makes a TCP port of one namespace appear in another.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use super::netns::Netns;

/// Accepts connections until it is dropped.
pub struct Relay {
    listener: TcpListener,
    accepting: Option<JoinHandle<()>>,
}

impl Relay {
    /// Listens on every address of `from`, and connects to the loopback of `to`.
    pub fn start(from: &Netns, to: &Netns, port: u16) -> Self {
        let listener = from.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)));
        let listener = listener.expect("a free port");
        let (clone, to) = (listener.try_clone().expect("a socket"), to.clone());
        let accepting = thread::spawn(move || {
            while let Ok((near, _)) = clone.accept() {
                // The client sees a server that has gone as a closed connection.
                let far = to.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)));
                let _ = far.and_then(|far| join(near, far));
            }
        });
        Self { listener, accepting: Some(accepting) }
    }
}

fn join(near: TcpStream, far: TcpStream) -> io::Result<()> {
    for (mut input, mut output) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
        output.set_nodelay(true)?;
        thread::spawn(move || {
            let _ = io::copy(&mut input, &mut output);
            output.shutdown(Shutdown::Both)
        });
    }
    Ok(())
}

impl Drop for Relay {
    fn drop(&mut self) {
        // Wakes the thread that waits in `accept`.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.accepting.take().map(JoinHandle::join);
    }
}
