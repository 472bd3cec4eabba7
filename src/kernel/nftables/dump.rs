//! Reading nf_tables.

use std::io;

use rustix::net::netlink::NETFILTER;

use super::draft::Draft;
use super::session::Session;
use super::wire::{self, element, msg, rule};
use crate::kernel::netlink::attr::Put;
use crate::kernel::netlink::message::{DUMP, Message};
use crate::kernel::netlink::socket::Socket;
use crate::model::key::{Key, Scope};
use crate::model::object::Ruleset;
use crate::model::{HashMap, HashSet};

type Wanted<'a> = &'a dyn Fn(&Scope) -> bool;

/// Dumps everything of one type: in all tables, in `scope`, or in one named object of it.
fn dump(
    socket: &mut Socket,
    operation: u16,
    scope: Option<&Scope>,
    name: Option<(u16, &Key)>,
    each: impl FnMut(Message<'_>),
) -> io::Result<()> {
    let fill = |out: &mut Vec<u8>| {
        wire::put_header(out, scope.map_or(0, |scope| wire::family_number(scope.family)));
        if let Some(scope) = scope {
            out.put_text(wire::TABLE_NAME, scope.table.as_bytes());
        }
        if let Some((attribute, key)) = name {
            out.put_text(attribute, key.name.as_bytes());
        }
    };
    socket.request(wire::message_type(operation), DUMP, fill, each)
}

/// The wanted tables as of one generation. It gives `ErrorKind::Interrupted` as soon as anyone
/// commits. `live` lends the bodies of unchanged rules, which saves memory.
pub fn once(
    session: &mut Session,
    live: &Ruleset,
    wanted: Wanted<'_>,
) -> io::Result<(u32, Ruleset)> {
    let generation = session.generation()?;
    session.settle()?;
    let draft = everything(live, wanted);
    // A transaction that is still open shifts the kernel's place in a dump, with no warning.
    session.settle()?;
    if session.generation()? != generation {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let draft = draft?;
    if draft.incomplete {
        return Err(io::Error::other(
            "the kernel's dump of nf_tables refers to objects that it lacks",
        ));
    }
    let objects = draft.finish(live).into_iter().filter_map(|(key, version)| Some((key, version?)));
    Ok((generation, objects.collect()))
}

/// Like `once`, with a few more tries while commits interrupt it.
pub fn persistently(
    session: &mut Session,
    live: &Ruleset,
    wanted: Wanted<'_>,
) -> io::Result<(u32, Ruleset)> {
    const TRIES: usize = 20;
    for _ in 0..TRIES {
        match once(session, live, wanted) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
    Err(io::Error::new(io::ErrorKind::Interrupted, "nf_tables keeps changing while it is read"))
}

fn everything(live: &Ruleset, wanted: Wanted<'_>) -> io::Result<Draft> {
    let socket = &mut Socket::open(Some(NETFILTER), 0)?.disposable();
    let mut draft = Draft::for_dump();
    for operation in
        [msg::GET_TABLE, msg::GET_CHAIN, msg::GET_SET, msg::GET_OBJECT, msg::GET_FLOWTABLE]
    {
        dump(socket, operation, None, None, |reply| draft.take(&reply, live, wanted))?;
    }
    for set in draft.sets() {
        let name = Some((element::LIST_SET, &set));
        dump(socket, msg::GET_ELEMENTS, Some(&set.scope), name, |reply| {
            draft.take(&reply, live, wanted)
        })?;
    }
    for table in draft.tables() {
        // A transaction that is open meanwhile, and then fails, can have rules listed twice.
        let mut handles = HashSet::default();
        dump(socket, msg::GET_RULE, Some(&table), None, |reply| {
            if handles.insert(reply.attrs(wire::HEADER).be64(rule::HANDLE)) {
                draft.take(&reply, live, wanted);
            }
        })?;
    }
    Ok(draft)
}

/// Asks the kernel for the order of the chains in which a commit's events left it open.
pub fn settle_order(draft: &mut Draft) -> io::Result<()> {
    /// Beyond this many, one dump of the table is cheaper than one per chain.
    const MOST_SINGLE_DUMPS: usize = 256;

    let mut by_table: HashMap<Scope, Vec<Key>> = HashMap::default();
    for key in draft.unsure_of_order() {
        by_table.entry(key.scope.clone()).or_default().push(key);
    }
    for (scope, chains) in by_table {
        let mut socket = Socket::open(Some(NETFILTER), 0)?;
        let mut ranks = HashMap::default();
        let mut rank = |chain: Option<&Key>| {
            let name = chain.map(|key| (rule::CHAIN, key));
            let result = dump(&mut socket, msg::GET_RULE, Some(&scope), name, |reply| {
                if let Some(handle) = reply.attrs(wire::HEADER).be64(rule::HANDLE) {
                    let next = ranks.len();
                    ranks.entry(handle).or_insert(next);
                }
            });
            // An interrupted dump may skip rules, but lists none out of order.
            result.or_else(|error| match error.kind() {
                io::ErrorKind::Interrupted | io::ErrorKind::NotFound => Ok(()),
                _ => Err(error),
            })
        };
        if chains.len() > MOST_SINGLE_DUMPS {
            rank(None)?;
        } else {
            chains.iter().try_for_each(|chain| rank(Some(chain)))?;
        }
        chains.iter().for_each(|chain| draft.reorder(chain, &ranks));
    }
    Ok(())
}
