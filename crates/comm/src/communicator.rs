//! The calls that a program makes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};

use crate::background::{Background, Pending, Scope};
use crate::bucket::Bucket;
use crate::calls::{Announcements, CARRIED, Call, CallChecker, Kind};
use crate::collectives::{self, Collectives, resize, split};
use crate::element::{Element, Op};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::heartbeat::Heartbeat;
use crate::join::Options;
use crate::launcher::Place;
use crate::link::Link;
use crate::machines::Machines;
use crate::transport::{Incoming, Lane, Outgoing, Transport};

/// One rank's end of a group. Dropping it finishes the buckets that were started, and leaves.
pub struct Communicator {
    place: Place,
    options: Options,
    background: Background,
    heartbeat: Option<Heartbeat>,
    link: Arc<Link>,
    checker: Arc<CallChecker>,
    announcements: Announcements,
    scratch: Vec<u64>,
}

/// What one rank has done since it joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes given to other ranks, headers included, counted once for each rank that got them.
    pub bytes_sent: u64,
    /// The time for which calls and waits kept the program from its work.
    pub waited: Duration,
}

/// Stops a communicator from another thread.
#[derive(Clone)]
pub struct Canceller(Weak<Link>);

impl Canceller {
    /// Makes its present and later calls fail. To the other ranks it has left.
    pub fn cancel(&self) {
        if let Some(link) = self.0.upgrade() {
            link.fail(Error::Cancelled);
        }
    }
}

/// Sends and receives messages on whose lengths both ends agree already.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Exchanger<'a>(Group<'a>);

impl Exchanger<'_> {
    /// Makes all the sends and receives at once. Each list names a rank at most once.
    pub fn exchange<'s, 'r>(
        &self,
        sends: impl IntoIterator<Item = Outgoing<'s>>,
        receives: impl IntoIterator<Item = Incoming<'r>>,
    ) -> Result<()> {
        self.0.exchange(sends, receives)
    }
}

impl Communicator {
    /// A communicator over a transport of the caller's own.
    pub fn over(transport: Box<dyn Transport>, place: Place, options: &Options) -> Result<Self> {
        place.check()?;
        Ok(Self {
            place,
            options: options.clone(),
            background: Background::new()?,
            heartbeat: None,
            link: Arc::new(Link::new(transport, place.rank, place.size, options.timeout)),
            checker: Arc::default(),
            announcements: Announcements::default(),
            scratch: Vec::new(),
        })
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// This rank's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.place.local_rank
    }

    pub(crate) fn set_local_rank(&mut self, local_rank: usize) {
        self.place.local_rank = local_rank;
    }

    /// Takes effect between two buckets, and so at the same one on every rank.
    pub(crate) fn set_machines(&mut self, machines: Machines) -> Result<()> {
        let set = self.background.run::<()>(&self.link, move |link, _| {
            let again = |_| Error::Invalid("the ranks have been placed on machines already".into());
            link.machines.set(machines).map(|()| Bucket::default()).map_err(again)
        });
        set.wait().map(drop)
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.place.size
    }

    /// The transport's name: `shm`, `mpi`, or `none` in a world of one.
    pub fn transport(&self) -> &'static str {
        self.link.transport.name()
    }

    /// The settings that it joined with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Adds what a device has sent on its own, as a GPU does through NCCL, to the counters.
    #[doc(hidden)]
    pub fn count_sent(&self, bytes: u64) {
        self.link.bytes_sent.fetch_add(bytes, Relaxed);
    }

    /// The bytes sent and the time spent waiting so far.
    pub fn counters(&self) -> Counters {
        Counters {
            bytes_sent: self.link.bytes_sent.load(Relaxed),
            waited: Duration::from_nanos(self.link.nanoseconds_waited.load(Relaxed)),
        }
    }

    /// A handle that interrupts this communicator's waits for good.
    pub fn canceller(&self) -> Canceller {
        Canceller(Arc::downgrade(&self.link))
    }

    /// From now on, lets the other ranks see whether this process is busy: whether it computes,
    /// reads or writes. That is for those that wait [`patiently`](Self::patiently).
    pub fn start_heartbeat(&mut self) -> Result<()> {
        if self.heartbeat.is_none() && self.size() > 1 {
            self.heartbeat = Some(Heartbeat::start(Arc::clone(&self.link), self.options.timeout)?);
        }
        Ok(())
    }

    /// Makes `calls` that may have to wait for another rank's long work. Their time-out starts anew
    /// with each [heartbeat](Self::start_heartbeat) of a rank that they wait for.
    pub fn patiently<T>(&mut self, calls: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.link.set_patient(true);
        let result = calls(self);
        self.link.set_patient(before);
        result
    }

    /// Starts to all-reduce a bucket in the background. Buckets finish in the order of their starts.
    pub fn start<B: AsMut<[f32]> + Send + 'static>(&mut self, mut bucket: Bucket<B>) -> Pending<B> {
        let (checker, limit) = (Arc::clone(&self.checker), self.options.fusion_limit);
        let call = bucket.slices().call(limit);
        let number = call.map(|call| checker.enqueue(call, &[]));
        let is_refused = number.is_err();
        let pending = self.background.run(&self.link, move |link, reducer| {
            checker.check(link, number?, &mut Announcements::default())?;
            reducer.reduce(link, bucket.slices(), limit)?;
            Ok(bucket)
        });
        if is_refused {
            self.announce_refusal();
        }
        pending
    }

    /// Starts `job` in the background, in one order with the buckets. It exchanges with ranks that start a
    /// matching job at the same place in theirs. Nothing checks that: it is for messages that one program has
    /// planned for all ranks. The bucket that it gives is empty.
    #[doc(hidden)]
    pub fn start_exchanges<B: Send + 'static>(
        &mut self,
        job: impl FnOnce(Exchanger) -> Result<()> + Send + 'static,
    ) -> Pending<B> {
        self.background.run(&self.link, move |link, _| {
            job(Exchanger(Group::world(link, Lane::Bulk))).map(|()| Bucket::default())
        })
    }

    /// As [`start_exchanges`](Self::start_exchanges), but on this thread, and past any buckets.
    #[doc(hidden)]
    pub fn run_exchanges(&mut self, job: impl FnOnce(Exchanger) -> Result<()>) -> Result<()> {
        self.link.blocking(|| job(Exchanger(Group::world(&self.link, Lane::Direct))))
    }

    /// Runs `work`, which may start buckets of borrowed tensors, and then waits for those.
    ///
    /// A tensor must outlive the scope, and cannot be touched before it ends:
    ///
    /// ```compile_fail,E0597
    /// # use shardwise_comm::*;
    /// # let mut world = Communicator::from_env(&Options::default()).unwrap();
    /// world.scope(|world| {
    ///     let mut short_lived = [1.0];
    ///     world.start(Bucket::of(&mut short_lived[..]));
    ///     Ok::<(), Error>(())
    /// });
    /// ```
    pub fn scope<'a, T, E: From<Error>>(
        &'a mut self,
        work: impl FnOnce(&mut Scope<'a>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut scope = Scope::new(self);
        let result = work(&mut scope);
        let waited = scope.wait();
        result.and_then(|value| Ok(waited.map(|()| value)?))
    }

    /// Combines `data` across the ranks, in place. Like all the blocking calls, it runs on this
    /// thread and passes any buckets that are on their way.
    pub fn all_reduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        let call = Call::reducing::<T>(Kind::AllReduce, data.len(), op);
        let (data, fold) = (cast_slice_mut(data), T::fold(op));
        if data.len() > CARRIED {
            return self.collective(Ok(call), &[], |all, _| all.all_reduce(data, fold));
        }
        self.agree(Ok(call), data)?;
        for (rank, term) in self.announcements.carried().enumerate() {
            let term = &term[..data.len()];
            if rank == 0 { data.copy_from_slice(term) } else { fold.apply(data, term) }
        }
        Ok(())
    }

    /// Cuts `data` into `parts`, a length for each rank, and combines each on its own rank. Returns
    /// this rank's part. The others are left as they were.
    pub fn reduce_scatter<'d, T: Element>(
        &mut self,
        data: &'d mut [T],
        parts: &[usize],
        op: Op,
    ) -> Result<&'d mut [T]> {
        let call = Call::reducing::<T>(Kind::ReduceScatter, data.len(), op);
        self.collective(self.with_parts(call, data.len(), parts), &[], |all, _| {
            all.reduce_scatter(&mut split_bytes(data, parts), T::fold(op))
        })?;
        Ok(split(data, parts.iter().copied()).swap_remove(self.rank()))
    }

    /// Cuts `data` into `parts`, a length for each rank, and fills each from its rank.
    pub fn all_gather<T: Pod>(&mut self, data: &mut [T], parts: &[usize]) -> Result<()> {
        let call = Call::new(Kind::AllGather, size_of_val(data));
        let call = self.with_parts(call, data.len(), parts);
        if call.is_err() || parts.iter().any(|len| len * size_of::<T>() > CARRIED) {
            return self
                .collective(call, &[], |all, _| all.all_gather(&mut split_bytes(data, parts)));
        }
        let mut parts = split_bytes(data, parts);
        self.agree(call, parts[self.rank()])?;
        fill(&mut parts, self.announcements.carried());
        Ok(())
    }

    /// Returns every rank's `part`, where no rank knows the others' lengths.
    pub fn all_gather_uneven<T: Pod>(&mut self, part: &[T]) -> Result<Vec<Vec<T>>> {
        let mut parts = vec![Vec::new(); self.size()];
        parts[self.rank()] = part.to_vec();
        let call = Call::new(Kind::AllGatherUneven, 0).with([size_of::<T>()]);
        // The call carries the part's length, and then the part if that fits.
        const LENGTH: usize = size_of::<u64>();
        let fits = |bytes: &[u8]| LENGTH + bytes.len() <= CARRIED;
        let own = Some(cast_slice(part)).filter(|own| fits(own)).unwrap_or_default();
        let carried = [&(part.len() as u64).to_ne_bytes(), own].concat();
        self.collective(Ok(call), &carried, |all, announced| {
            let lengths = announced.carried().map(|data| pod_read_unaligned(&data[..LENGTH]));
            let mut parts = resize(&mut parts, lengths);
            if !parts.iter().all(|part| fits(part)) {
                return all.all_gather(&mut parts);
            }
            fill(&mut parts, announced.carried().map(|data| &data[LENGTH..]));
            Ok(())
        })?;
        Ok(parts)
    }

    /// Gives every rank the `data` of `root`.
    pub fn broadcast<T: Pod>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        let call = match root < self.size() {
            true => Ok(Call::new(Kind::Broadcast, size_of_val(data)).with([root])),
            false => Err(Error::Invalid(format!("there is no rank {root} among {}", self.size()))),
        };
        let data = cast_slice_mut(data);
        if data.len() > CARRIED {
            return self.collective(call, &[], |all, _| all.broadcast(data, root));
        }
        self.agree(call, if self.rank() == root { data } else { &[] })?;
        fill(&mut [data], self.announcements.carried().skip(root));
        Ok(())
    }

    /// Returns once every rank has called it. It does not wait for buckets.
    pub fn barrier(&mut self) -> Result<()> {
        // Agreeing on the call is all that it takes.
        self.agree(Ok(Call::new(Kind::Barrier, 0)), &[])
    }

    /// Sends to a rank, and waits for it to [`receive`](Self::receive).
    pub fn send<T: Pod>(&mut self, data: &[T], to: usize) -> Result<()> {
        self.exchange(&[(to, data)], &mut [])
    }

    /// Fills `data` from a rank that [`send`](Self::send)s as many bytes.
    pub fn receive<T: Pod>(&mut self, data: &mut [T], from: usize) -> Result<()> {
        self.exchange(&[], &mut [(from, data)])
    }

    /// Sends to some ranks and receives from some, all at once, as for a halo or a ring. Each rank
    /// that is named must name this one in one call of its own, the other way round.
    pub fn exchange<T: Pod>(
        &mut self,
        sends: &[(usize, &[T])],
        receives: &mut [(usize, &mut [T])],
    ) -> Result<()> {
        let sends: Vec<_> = sends.iter().map(|&(to, data)| (to, cast_slice(data))).collect();
        let mut receives: Vec<_> =
            receives.iter_mut().map(|(from, data)| (*from, cast_slice_mut(data))).collect();
        self.link.blocking(|| collectives::direct(&self.link, &sends, &mut receives))
    }

    /// An invalid call is announced too, or the other ranks would wait for it. That is left to the
    /// background, so that the caller has its error at once.
    fn announce_refusal(&self) {
        let checker = Arc::clone(&self.checker);
        let number = checker.enqueue(Call::new(Kind::Refused, 0), &[]);
        drop(self.background.run::<()>(&self.link, move |link, _| {
            checker.check(link, number, &mut Announcements::default()).map(|()| Bucket::default())
        }));
    }

    /// A collective that ends with the announcements, which then hold what each rank `carried`.
    fn agree(&mut self, call: Result<Call>, carried: &[u8]) -> Result<()> {
        self.collective(call, carried, |_, _| Ok(()))
    }

    fn collective(
        &mut self,
        call: Result<Call>,
        carried: &[u8],
        work: impl FnOnce(&mut Collectives, &Announcements) -> Result<()>,
    ) -> Result<()> {
        let call = call.inspect_err(|_| self.announce_refusal())?;
        let Self { link, checker, announcements, scratch, .. } = self;
        link.blocking(|| {
            checker.check(link, checker.enqueue(call, carried), announcements)?;
            let group = Group::world(link, Lane::Urgent);
            work(&mut Collectives { group, scratch }, announcements)
        })
    }

    fn with_parts(&self, call: Call, len: usize, parts: &[usize]) -> Result<Call> {
        let total = parts.iter().try_fold(0usize, |total, &part| total.checked_add(part));
        if parts.len() == self.size() && total == Some(len) {
            return Ok(call.with(parts.iter().copied()));
        }
        let size = self.size();
        Err(Error::Invalid(format!("the parts {parts:?} do not cut {len} values for {size} ranks")))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.link.fail(Error::Cancelled);
        }
    }
}

/// Fills each of `parts` from the start of the data that a rank's call carried.
fn fill<'a>(parts: &mut [&mut [u8]], carried: impl Iterator<Item = &'a [u8]>) {
    parts
        .iter_mut()
        .zip(carried)
        .for_each(|(part, data)| part.copy_from_slice(&data[..part.len()]));
}

fn split_bytes<'a, T: Pod>(data: &'a mut [T], parts: &[usize]) -> Vec<&'a mut [u8]> {
    split(cast_slice_mut(data), parts.iter().map(|len| len * size_of::<T>()))
}
