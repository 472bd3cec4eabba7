//! Pods that answer with their name, and single requests to them.

use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::netns::Netns;
use super::wait::patience;

pub const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: pod\r\n\r\n";

/// Less than TCP's first retransmission, so that a retry cannot hide a lost packet.
pub fn answer_time() -> Duration {
    patience(0.9)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reply {
    /// Such as `pod-0`.
    pub pod: String,
    /// The source address that the pod saw.
    pub source: IpAddr,
}

impl Reply {
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let parsed = || {
            let (pod, source) = str::from_utf8(bytes).ok()?.lines().last()?.split_once(' ')?;
            Some(Self { pod: pod.into(), source: source.parse().ok()? })
        };
        parsed().ok_or(ErrorKind::UnexpectedEof.into())
    }
}

/// Answers each TCP segment (in HTTP) and each UDP datagram with `NAME SOURCE`, until dropped.
pub struct Responder {
    _alive: PipeWriter,
}

impl Responder {
    pub fn start(netns: &Netns, name: &str, port: u16) -> Self {
        let any = (Ipv6Addr::UNSPECIFIED, port);
        let (tcp, udp) = netns.enter(|| (TcpListener::bind(any), UdpSocket::bind(any)));
        let (tcp, udp) = (tcp.expect("a free TCP port"), udp.expect("a free UDP port"));
        net::listen(&tcp, 4096).expect("a longer backlog");
        tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).expect("sockets");
        let (dropped, alive) = io::pipe().expect("a pipe");
        let name = name.to_owned();
        thread::spawn(move || serve(&name, &tcp, &udp, dropped.as_fd()));
        Self { _alive: alive }
    }
}

fn serve(name: &str, tcp: &TcpListener, udp: &UdpSocket, dropped: BorrowedFd) {
    let line = |peer: SocketAddr| format!("{name} {}\n", peer.ip().to_canonical());
    let mut streams: Vec<(TcpStream, SocketAddr)> = Vec::new();
    let mut buffer = [0; 2048];
    loop {
        let open = streams.iter().map(|(stream, _)| stream.as_fd());
        let watched = [dropped, tcp.as_fd(), udp.as_fd()].into_iter().chain(open);
        let mut fds: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut fds, None);
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[0] {
            return;
        }
        let mut readable = ready[3..].iter();
        streams.retain_mut(|(stream, peer)| {
            if readable.next() != Some(&true) {
                return true;
            }
            let body = line(*peer);
            let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            matches!(stream.read(&mut buffer), Ok(1..))
                && stream.write_all(reply.as_bytes()).is_ok()
        });
        while ready[1]
            && let Ok(accepted) = tcp.accept()
        {
            streams.push(accepted);
        }
        while ready[2]
            && let Ok((_, peer)) = udp.recv_from(&mut buffer)
        {
            let _ = udp.send_to(line(peer).as_bytes(), peer);
        }
    }
}

/// One request on an open TCP connection or a connected UDP socket.
pub fn ask(socket: impl AsFd) -> io::Result<Reply> {
    net::send(&socket, REQUEST, net::SendFlags::NOSIGNAL)?;
    let mut buffer = [0; 512];
    let length = rustix::io::read(&socket, &mut buffer)?;
    Reply::parse(&buffer[..length])
}

impl Netns {
    /// A socket on a source port that was not used lately, so that no old conntrack entry decides
    /// its fate. The calling thread must be inside.
    pub(super) fn socket(&self, to: SocketAddr, kind: SocketType, flags: SocketFlags) -> OwnedFd {
        let (family, any): (_, IpAddr) = match to {
            SocketAddr::V4(_) => (AddressFamily::INET, Ipv4Addr::UNSPECIFIED.into()),
            SocketAddr::V6(_) => (AddressFamily::INET6, Ipv6Addr::UNSPECIFIED.into()),
        };
        let socket = net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None);
        let socket = socket.expect("a socket; is the limit on open files too low?");
        let bound = (0..1000).any(|_| {
            let port = 10_400 + self.ports.fetch_add(1, Ordering::Relaxed) % 55_000;
            net::bind(&socket, &SocketAddr::new(any, port as u16)).is_ok()
        });
        assert!(bound, "no free source port");
        // Closing with a reset keeps ports and conntrack entries from piling up.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).expect("SO_LINGER");
        socket
    }

    fn connected(&self, to: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
        let socket = self.enter(|| self.socket(to, kind, SocketFlags::empty()));
        for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
            sockopt::set_socket_timeout(&socket, direction, Some(answer_time()))?;
        }
        match net::connect(&socket, &to) {
            // An ICMP error that comes back within `connect` is only noted, and ends no wait.
            Err(rustix::io::Errno::INPROGRESS) => Err(sockopt::socket_error(&socket)?
                .err()
                .map_or(ErrorKind::TimedOut.into(), Into::into)),
            other => Ok(other.map(|()| socket)?),
        }
    }

    pub fn connect(&self, to: impl Into<SocketAddr>) -> io::Result<TcpStream> {
        self.connected(to.into(), SocketType::STREAM).map(TcpStream::from)
    }

    /// One UDP flow, for [`ask`].
    pub fn connect_udp(&self, to: impl Into<SocketAddr>) -> io::Result<UdpSocket> {
        self.connected(to.into(), SocketType::DGRAM).map(UdpSocket::from)
    }

    /// One request on a new TCP connection.
    pub fn get(&self, to: impl Into<SocketAddr>) -> Option<Reply> {
        self.connect(to).and_then(ask).ok()
    }

    /// One request on a new UDP flow.
    pub fn get_udp(&self, to: impl Into<SocketAddr>) -> Option<Reply> {
        self.connect_udp(to).and_then(ask).ok()
    }
}
