//! The ranks that a collective runs over: all, or some, numbered from 0.

use crate::error::Result;
use crate::link::Link;
use crate::transport::{Incoming, Lane, Outgoing, Transport};

#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub link: &'a Link,
    pub lane: Lane,
    /// This rank's number in the group.
    pub rank: usize,
    pub size: usize,
    transport: &'a dyn Transport,
    /// The transport's number for each member, where that differs from the group's.
    members: Option<&'a [usize]>,
}

impl<'a> Group<'a> {
    pub fn world(link: &'a Link, lane: Lane) -> Self {
        let transport = &*link.transport;
        Self { link, lane, rank: link.rank, size: link.size, transport, members: None }
    }

    /// These ranks of the world, or `None` if this rank is not among them.
    pub fn of(link: &'a Link, lane: Lane, members: &'a [usize]) -> Option<Self> {
        let rank = members.iter().position(|&member| member == link.rank)?;
        Some(Self { rank, size: members.len(), members: Some(members), ..Self::world(link, lane) })
    }

    /// The same group over a transport that connects just its members.
    pub fn over(self, transport: &'a dyn Transport) -> Self {
        Self { transport, members: None, ..self }
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }

    /// Leaves out empty messages, and those between this rank and itself.
    pub fn exchange<'s, 'r>(
        &self,
        sends: impl IntoIterator<Item = Outgoing<'s>>,
        receives: impl IntoIterator<Item = Incoming<'r>>,
    ) -> Result<()> {
        let moves = |peer: usize, bytes: &[u8]| peer != self.rank && !bytes.is_empty();
        let address = |peer: usize| self.members.map_or(peer, |members| members[peer]);
        let sends = sends.into_iter().filter(|(to, bytes)| moves(*to, bytes));
        let receives = receives.into_iter().filter(|(from, buffer)| moves(*from, buffer));
        let sends: Vec<_> = sends.map(|(to, bytes)| (address(to), bytes)).collect();
        let mut receives: Vec<_> = receives.map(|(from, to)| (address(from), to)).collect();
        self.link.exchange(self.transport, self.lane, &sends, &mut receives)
    }
}
