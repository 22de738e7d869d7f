//! The workers that a device sums with, and their collectives on the host's memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::cast_slice_mut;
use shardwise_comm::{Bucket, Communicator, Compression, TransportKind};

use crate::Result;
use crate::launch::{Exchange, Span};

/// A communicator that a device shares with its program.
#[derive(Clone)]
pub struct Group(Arc<Mutex<Communicator>>);

impl Group {
    /// Shares `communicator`.
    pub fn new(communicator: Arc<Mutex<Communicator>>) -> Self {
        Self(communicator)
    }

    /// Whether GPUs take NCCL: they do unless one of the host's transports was asked for.
    pub fn uses_nccl(&self) -> bool {
        let world = self.lock();
        world.options().transport.map_or(world.size() > 1, |it| it == TransportKind::Nccl)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Communicator> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes `exchange` on copies of its `spans`, which lie end to end in `data`.
    pub(crate) fn exchange(
        &self,
        exchange: &Exchange,
        spans: &[Span],
        mut data: &mut [u32],
    ) -> Result<()> {
        let mut world = self.lock();
        let (rank, size) = (world.rank(), world.size());
        Ok(match exchange {
            &Exchange::Reduce(op) => world.all_reduce::<f32>(cast_slice_mut(data), op),
            Exchange::SparseSum => world.scope(|world| {
                let all_but_zeros = Compression::Threshold(f32::from_bits(1));
                world.start(Bucket::of(cast_slice_mut(data)).compress(all_but_zeros));
                Ok(())
            }),
            Exchange::Gather => world.all_gather(data, &vec![data.len() / size; size]),
            Exchange::Messages { to, from } => {
                let mut parts =
                    spans.iter().filter_map(|span| data.split_off_mut(..span.bytes / 4));
                let mut sends: Vec<_> =
                    to.iter().zip(&mut parts).map(|(&to, part)| (to, &*part)).collect();
                let mut receives: Vec<_> = from.iter().copied().zip(parts).collect();
                let own = sends
                    .extract_if(.., |it| it.0 == rank)
                    .zip(receives.extract_if(.., |it| it.0 == rank));
                own.for_each(|(sent, received)| received.1.copy_from_slice(sent.1));
                world.exchange(&sends, &mut receives)
            }
        }?)
    }
}
