//! Moves boxes of a tensor between workers, a stretch of each message at a time.
//!
//! A stretch that lies in one piece travels from where it is to where it belongs. Any other is packed or unpacked
//! while it is in cache, so a large tensor needs no second copy.

use std::ops::Range;
use std::slice;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwise_comm::{Error, Exchanger, copy};
use shardwise_cpu::Tensor;
use shardwise_graph::DType;
use shardwise_graph::ops::{Piece, ReduceKind, Route};

/// The bytes of a stretch: at most so many for one worker, and about so many for all together.
const LONGEST_STRETCH: usize = 256 << 10;
const ALL_STRETCHES: usize = 4 << 20;

/// Memory for the stretches on their way, which is kept from run to run.
#[derive(Default)]
pub(crate) struct Staging {
    outgoing: Vec<u32>,
    incoming: Vec<u32>,
}

/// One worker's part in a route, on memory.
pub(crate) struct Messages {
    rank: usize,
    stretch: usize,
    /// By worker, and the incoming ones in the order in which they are first needed.
    outgoing: Vec<Message>,
    incoming: Vec<Message>,
    /// Unless the messages can be unpacked as they come: the message and the box of each piece, in their order.
    order: Option<Vec<(usize, usize)>>,
    fill: Option<(*mut [f32], f32)>,
}

// SAFETY: its addresses are used only in `run`, whose caller vouches for them on that thread.
unsafe impl Send for Messages {}

/// The boxes for one worker, or from it.
struct Message {
    worker: usize,
    boxes: Vec<Runs>,
    bytes: usize,
}

/// A box of a tensor, as unbroken runs in row-major order.
struct Runs {
    start: *mut u8,
    /// The bytes of a run, and the count and stride of each dimension over the runs, the innermost first.
    run: usize,
    dims: Vec<(usize, usize)>,
    /// Its place in its message.
    place: Range<usize>,
    combine: Option<ReduceKind>,
}

/// Whether the order of a route's pieces is kept by taking a stretch of each in turn.
fn is_streamed(Route { receives, .. }: &Route) -> bool {
    let mut workers: Vec<_> = receives.iter().map(|it| it.worker).collect();
    workers.sort_unstable();
    let are_terms = workers.windows(2).all(|it| it[0] != it[1])
        && receives.iter().all(|it| it.ranges == receives[0].ranges);
    are_terms || receives.iter().all(|it| it.combine.is_none())
}

/// The most memory that `route` takes beside its tensors.
pub(crate) fn staging_bytes(route: &Route) -> usize {
    let [sent, received] = [&route.sends, &route.receives]
        .map(|it| it.iter().map(Piece::elements).sum::<usize>() * route.result.dtype.size());
    sent.min(ALL_STRETCHES)
        + if is_streamed(route) { received.min(ALL_STRETCHES) } else { received }
}

impl Messages {
    pub fn new(route: &Route, from: &Tensor, to: &Tensor, workers: usize) -> Self {
        let rank = route.rank;
        let is_in_place = route.own_offset(&from.ty).is_some_and(|offset| {
            from.data.0 == to.data.0.wrapping_add(offset * to.ty.dtype.size())
        });
        let moves = |piece: &&Piece| !is_in_place || piece.worker != rank;
        let (outgoing, _) = Message::all(route.sends.iter().filter(moves), from, workers);
        let (incoming, order) = Message::all(route.receives.iter().filter(moves), to, workers);
        let fill = route.fill.map(|value| {
            assert_eq!(to.ty.dtype, DType::F32, "only padding and partial results leave gaps");
            (std::ptr::slice_from_raw_parts_mut(to.data.0.cast(), to.ty.elements()), value)
        });
        let stretch = LONGEST_STRETCH.min(ALL_STRETCHES / workers / 64 * 64);
        Self {
            rank,
            stretch,
            outgoing,
            incoming,
            order: (!is_streamed(route)).then_some(order),
            fill,
        }
    }

    /// # Safety
    /// Both tensors are alive, and apart unless the operand is its own box of the result. Nothing writes the operand meanwhile, and nothing else uses the result.
    pub unsafe fn run(&self, link: Exchanger, staging: &mut Staging) -> Result<(), Error> {
        let is_streamed = self.order.is_none();
        let mut packed = rooms(&mut staging.outgoing, &self.outgoing, self.stretch);
        let most = if is_streamed { self.stretch } else { usize::MAX };
        let mut arrived = rooms(&mut staging.incoming, &self.incoming, most);
        if let Some((values, value)) = self.fill {
            // SAFETY: the result is dense f32, and nothing else uses it.
            unsafe { &mut *values }.fill(value);
        }
        let longest = self.outgoing.iter().chain(&self.incoming).map(|it| it.bytes).max();
        for start in (0..longest.unwrap_or(0)).step_by(self.stretch) {
            let stretch = |it: &Message| start.min(it.bytes)..(start + self.stretch).min(it.bytes);
            let sends = self.outgoing.iter().zip(&mut packed).map(|(message, room)| {
                let (range, room) = (stretch(message), &mut room[..stretch(message).len()]);
                // SAFETY: the boxes lie within the operand, which is alive and not written.
                (message.worker, unsafe { message.read(range, room) })
            });
            let sends: Vec<_> = sends.collect();
            let own = sends.iter().find(|it| it.0 == self.rank).map_or(&[][..], |it| it.1);
            let direct = |it: &Message| it.in_one_piece(&stretch(it)).filter(|_| is_streamed);
            let receives = self.incoming.iter().zip(&mut arrived).map(|(message, room)| {
                let range = stretch(message);
                let target = match direct(message) {
                    // SAFETY: these bytes of the result are in no other box that is copied.
                    Some(start) => unsafe { slice::from_raw_parts_mut(start, range.len()) },
                    None if is_streamed => &mut room[..range.len()],
                    None => &mut room[range],
                };
                if message.worker == self.rank && (!is_streamed || direct(message).is_some()) {
                    copy(own, target);
                }
                (message.worker, target)
            });
            link.exchange(sends.iter().copied(), receives)?;
            for (message, room) in self.incoming.iter().zip(&arrived) {
                if is_streamed && direct(message).is_none() {
                    let bytes = if message.worker == self.rank { own } else { room };
                    // SAFETY: the boxes lie within the result, which nothing else uses.
                    unsafe { message.write(stretch(message), bytes) };
                }
            }
        }
        for &(message, number) in self.order.iter().flatten() {
            let place = self.incoming[message].boxes[number].place.clone();
            // SAFETY: the box lies within the result, which nothing else uses.
            unsafe { self.incoming[message].write(place.clone(), &arrived[message][place]) };
        }
        Ok(())
    }
}

/// Divides `memory` among `messages`, each of which gets at `most` so many bytes.
fn rooms<'a>(memory: &'a mut Vec<u32>, messages: &[Message], most: usize) -> Vec<&'a mut [u8]> {
    let lengths = messages.iter().map(|it| it.bytes.min(most).next_multiple_of(4));
    memory.resize(memory.len().max(lengths.clone().sum::<usize>() / 4), 0);
    let mut rest = cast_slice_mut(memory);
    lengths.map(|len| rest.split_off_mut(..len).expect("it was resized to fit")).collect()
}

impl Message {
    /// The messages that `pieces` of `tensor` make, and for each piece its message and its number there.
    fn all<'a>(
        pieces: impl Iterator<Item = &'a Piece>,
        tensor: &Tensor,
        workers: usize,
    ) -> (Vec<Self>, Vec<(usize, usize)>) {
        let (mut messages, mut numbers) = (Vec::new(), vec![None; workers]);
        let add = |&Piece { worker, ref ranges, combine }: &Piece| {
            let number = *numbers[worker].get_or_insert_with(|| {
                messages.push(Self { worker, boxes: Vec::new(), bytes: 0 });
                messages.len() - 1
            });
            let message = &mut messages[number];
            let runs = Runs { combine, ..Runs::new(tensor, ranges, message.bytes) };
            message.bytes = runs.place.end;
            message.boxes.push(runs);
            (number, message.boxes.len() - 1)
        };
        let order = pieces.map(add).collect();
        (messages, order)
    }

    /// Visits the memory of the bytes `range` of this message: an address, a length and how it combines.
    fn walk(&self, range: Range<usize>, mut visit: impl FnMut(*mut u8, usize, Option<ReduceKind>)) {
        let mut at = range.start;
        for runs in &self.boxes[self.boxes.partition_point(|it| it.place.end <= range.start)..] {
            while at < range.end.min(runs.place.end) {
                let (start, rest) = runs.locate(at);
                let len = rest.min(range.end - at);
                visit(start, len, runs.combine);
                at += len;
            }
            if at == range.end {
                break;
            }
        }
    }

    /// The address of the bytes `range`, if they are one run that is copied.
    fn in_one_piece(&self, range: &Range<usize>) -> Option<*mut u8> {
        let runs = self.boxes.get(self.boxes.partition_point(|it| it.place.end <= range.start))?;
        let (start, rest) = runs.locate(range.start);
        (rest >= range.len() && runs.combine.is_none()).then_some(start)
    }

    /// The bytes `range`, where they lie or else packed into `room`.
    ///
    /// # Safety
    /// The boxes are alive and not written for as long as `room` is borrowed.
    unsafe fn read<'a>(&self, range: Range<usize>, room: &'a mut [u8]) -> &'a [u8] {
        if let Some(start) = self.in_one_piece(&range) {
            // SAFETY: the run lies within a box.
            return unsafe { slice::from_raw_parts(start, range.len()) };
        }
        let mut used = 0;
        self.walk(range, |start, len, _| {
            // SAFETY: the run lies within a box.
            copy(unsafe { slice::from_raw_parts(start, len) }, &mut room[used..][..len]);
            used += len;
        });
        room
    }

    /// Copies or combines the first of `bytes` into the bytes `range`.
    ///
    /// # Safety
    /// The boxes are alive, and nothing else uses them.
    unsafe fn write(&self, range: Range<usize>, mut bytes: &[u8]) {
        self.walk(range, |start, len, combine| {
            let theirs = bytes.split_off(..len).expect("both ends agree");
            // SAFETY: the run lies within a box.
            let own = unsafe { slice::from_raw_parts_mut(start, len) };
            let Some(kind) = combine else { return copy(theirs, own) };
            let pairs = cast_slice_mut::<_, f32>(own).iter_mut().zip(cast_slice::<_, f32>(theirs));
            match kind {
                ReduceKind::Sum => pairs.for_each(|(total, next)| *total += next),
                ReduceKind::Max => pairs
                    .filter(|(most, next)| **next > **most || next.is_nan())
                    .for_each(|(most, next)| *most = *next),
            }
        });
    }
}

impl Runs {
    /// The box `ranges` of `tensor`, at the byte `first` of its message.
    fn new(tensor: &Tensor, ranges: &[Range<usize>], first: usize) -> Self {
        let element = tensor.ty.dtype.size();
        let (mut start, mut stride, mut run, mut dims) =
            (tensor.data.0, element, element, Vec::new());
        for (from_last, (range, &size)) in ranges.iter().zip(&tensor.ty.shape).rev().enumerate() {
            start = start.wrapping_add(range.start * stride);
            if dims.is_empty() && run == stride {
                run *= range.len();
            } else if range.len() > 1 {
                dims.push((range.len(), stride));
            }
            stride *= if from_last == 0 { tensor.pitch } else { size };
        }
        let bytes = dims.iter().fold(run, |bytes, (count, _)| bytes * count);
        Self { start, run, dims, place: first..first + bytes, combine: None }
    }

    /// The address of the byte `at` of the message, and how many follow it there.
    fn locate(&self, at: usize) -> (*mut u8, usize) {
        let (mut number, within) =
            ((at - self.place.start) / self.run, (at - self.place.start) % self.run);
        let mut start = self.start.wrapping_add(within);
        for &(count, stride) in &self.dims {
            (start, number) = (start.wrapping_add(number % count * stride), number / count);
        }
        (start, self.run - within)
    }
}

/// Copies all of `tensor` to `dense`.
///
/// # Safety
/// The tensor is alive, and `dense` is apart from it.
pub(crate) unsafe fn pack(tensor: &Tensor, dense: &mut [u8]) {
    let all: Vec<_> = tensor.ty.shape.iter().map(|&size| 0..size).collect();
    let message =
        Message { worker: 0, boxes: vec![Runs::new(tensor, &all, 0)], bytes: dense.len() };
    let mut rest = &mut *dense;
    message.walk(0..message.bytes, |start, len, _| {
        // SAFETY: the run lies within the tensor.
        let run = unsafe { slice::from_raw_parts(start, len) };
        copy(run, rest.split_off_mut(..len).expect("it is as large"));
    });
}
