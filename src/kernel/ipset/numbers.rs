//! Turns an ipset's name into the number by which iptables rules know it, and back.

use std::io;

use super::client::SO_IP_SET;
use crate::kernel::polled::sockopt::OptionSocket;
use crate::model::key::{Family, Name};
use crate::wire::references::NO_IPSET;
use crate::wire::xtables::entry::before_nul;

const IP_SET_OP_GET_BYNAME: u32 = 6;
const IP_SET_OP_GET_BYINDEX: u32 = 7;
const IPSET_PROTOCOL_MIN: u32 = 6;
const IPSET_MAXNAMELEN: usize = 32;

/// Asks as iptables does, on a socket that it opens at the first question.
#[derive(Default)]
pub struct Numbers(Option<OptionSocket>);

impl Numbers {
    pub fn name(&mut self, number: u16) -> io::Result<Option<Name>> {
        let answer = self.ask(IP_SET_OP_GET_BYINDEX, &number.to_ne_bytes())?.unwrap_or_default();
        Ok(Some(before_nul(&answer)).filter(|name| !name.is_empty()).map(Name::from))
    }

    pub fn number(&mut self, name: &Name) -> io::Result<Option<u16>> {
        let answer = self.ask(IP_SET_OP_GET_BYNAME, name.as_bytes())?;
        let number = answer.map(|[low, high, ..]| u16::from_ne_bytes([low, high]));
        Ok(number.filter(|&number| number != NO_IPSET))
    }

    /// Sends a `struct ip_set_req_get_set`. `None` if the module is not loaded.
    fn ask(&mut self, operation: u32, set: &[u8]) -> io::Result<Option<[u8; IPSET_MAXNAMELEN]>> {
        let socket = match &mut self.0 {
            Some(socket) => socket,
            none => none.insert(OptionSocket::open(Family::Ipv4)?),
        };
        let mut request =
            [&operation.to_ne_bytes(), &IPSET_PROTOCOL_MIN.to_ne_bytes(), set].concat();
        request.resize(8 + IPSET_MAXNAMELEN, 0);
        let is_loaded = socket.get_if_loaded(SO_IP_SET, &mut request)?;
        Ok(request.last_chunk().copied().filter(|_| is_loaded))
    }
}
