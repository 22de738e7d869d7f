//! Tensors that are reduced together, and their way through the fusion buffer.

use std::fmt;
use std::str::FromStr;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::calls::{Call, Kind};
use crate::collectives::{Collectives, split};
use crate::copy::copy;
use crate::element::{Op, Sealed};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::link::Link;
use crate::narrow::{Format, Narrow};
use crate::sparse::{Selection, Sparse};
use crate::transport::Lane;

/// What a rank sends in place of its f32 values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Compression {
    /// The values themselves.
    #[default]
    None,
    /// f16, scaled by a power of two for each block so that nothing overflows. Sums are in f32.
    F16,
    /// bf16. Sums are in f32.
    Bf16,
    /// The values whose magnitude is at least this.
    Threshold(f32),
    /// The ⌈fraction · n⌉ largest in magnitude of the bucket's n values. Earlier ones win ties.
    TopK(f64),
}

impl Compression {
    fn check(self) -> Result<Self> {
        match self {
            Self::Threshold(least) if !(0.0..f32::INFINITY).contains(&least) => {
                Err(Error::Invalid(format!("a threshold is finite and at least 0, not {least}")))
            }
            Self::TopK(fraction) if !(fraction > 0.0 && fraction <= 1.0) => Err(Error::Invalid(
                format!("top-k takes a fraction above 0 and at most 1, not {fraction}"),
            )),
            _ => Ok(self),
        }
    }
}

/// Reads `none`, `f16`, `bf16`, `threshold:X` or `topk:FRACTION`.
impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = match (text, text.split_once(':')) {
            ("none", _) => Some(Self::None),
            ("f16", _) => Some(Self::F16),
            ("bf16", _) => Some(Self::Bf16),
            (_, Some(("threshold", least))) => least.parse().ok().map(Self::Threshold),
            (_, Some(("topk", fraction))) => fraction.parse().ok().map(Self::TopK),
            _ => None,
        };
        let unknown = || format!("`{text}` is not none, f16, bf16, threshold:X or topk:FRACTION");
        parsed.ok_or_else(|| Error::Invalid(unknown()))?.check()
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::F16 => f.write_str("f16"),
            Self::Bf16 => f.write_str("bf16"),
            Self::Threshold(least) => write!(f, "threshold:{least}"),
            Self::TopK(fraction) => write!(f, "topk:{fraction}"),
        }
    }
}

/// Tensors to all-reduce in place, in the background. Collect them now, and
/// [`start`](crate::Communicator::start) the bucket later.
///
/// `B` is anything that lends a `[f32]`: a `Vec`, a slice, or a handle to a foreign array.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bucket<B> {
    /// Neighbours that fit the fusion buffer together travel as one.
    pub tensors: Vec<B>,
    /// Compression needs [`Op::Sum`].
    pub op: Op,
    /// What is sent.
    pub compression: Compression,
    /// Error feedback, as long as all the tensors together. It is added to them first, and then
    /// takes what compression left out.
    pub accumulation: Option<B>,
}

impl<B> Default for Bucket<B> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<B> FromIterator<B> for Bucket<B> {
    fn from_iter<I: IntoIterator<Item = B>>(tensors: I) -> Self {
        let tensors = tensors.into_iter().collect();
        Self { tensors, op: Op::Sum, compression: Compression::None, accumulation: None }
    }
}

impl<B> Bucket<B> {
    /// A plain sum of one tensor.
    pub fn of(tensor: B) -> Self {
        Self::from_iter([tensor])
    }

    /// Collects one more tensor.
    pub fn push(&mut self, tensor: B) {
        self.tensors.push(tensor);
    }

    /// Sets the op.
    pub fn op(self, op: Op) -> Self {
        Self { op, ..self }
    }

    /// Sets the compression.
    pub fn compress(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Sets the accumulation.
    pub fn accumulate(self, accumulation: B) -> Self {
        Self { accumulation: Some(accumulation), ..self }
    }

    pub(crate) fn map<C>(self, mut convert: impl FnMut(B) -> C) -> Bucket<C> {
        let Self { tensors, op, compression, accumulation } = self;
        let tensors = tensors.into_iter().map(&mut convert).collect();
        Bucket { tensors, op, compression, accumulation: accumulation.map(convert) }
    }

    pub(crate) fn slices(&mut self) -> Bucket<&mut [f32]>
    where
        B: AsMut<[f32]>,
    {
        Bucket {
            tensors: self.tensors.iter_mut().map(B::as_mut).collect(),
            op: self.op,
            compression: self.compression,
            accumulation: self.accumulation.as_mut().map(B::as_mut),
        }
    }
}

impl Bucket<&mut [f32]> {
    /// Checks the bucket, and says what the other ranks must agree on.
    pub(crate) fn call(&self, fusion_limit: usize) -> Result<Call> {
        let lengths = self.tensors.iter().map(|tensor| tensor.len());
        let len: usize = lengths.clone().sum();
        // Ranks may sparsify by different amounts.
        let wire = match self.compression.check()? {
            Compression::None => 0,
            Compression::F16 => 1,
            Compression::Bf16 => 2,
            Compression::Threshold(_) | Compression::TopK(_) => 3,
        };
        let problem = match self.accumulation.as_ref().map(|kept| kept.len()) {
            Some(kept) if kept != len => {
                format!("an accumulation of {kept} values does not fit a bucket of {len}")
            }
            _ if wire != 0 && self.op != Op::Sum => "only a sum can be compressed".into(),
            _ if wire == 3 && u32::try_from(len).is_err() => {
                format!("a sparsified bucket has fewer than 2³² values, not {len}")
            }
            _ => {
                let call = Call::reducing::<f32>(Kind::Bucket, len, self.op);
                return Ok(call.with([wire, fusion_limit]).with(lengths));
            }
        };
        Err(Error::Invalid(problem))
    }
}

/// Reduces buckets, with buffers that are kept from one to the next.
#[derive(Default)]
pub(crate) struct Reducer {
    fused: Vec<f32>,
    scratch: Vec<u64>,
    narrow: Narrow,
    sparse: Sparse,
}

impl Reducer {
    pub fn reduce(&mut self, link: &Link, bucket: Bucket<&mut [f32]>, limit: usize) -> Result<()> {
        let Bucket { mut tensors, op, compression, mut accumulation } = bucket;
        let Self { fused, scratch, narrow, sparse } = self;
        if let Some(kept) = &mut accumulation {
            let parts = split(kept, tensors.iter().map(|tensor| tensor.len()));
            for (tensor, part) in tensors.iter_mut().zip(parts) {
                tensor.iter_mut().zip(part).for_each(|(x, kept)| *x += std::mem::take(kept));
            }
        }
        let mut all = Collectives { group: Group::world(link, Lane::Bulk), scratch };
        let format = match compression {
            Compression::None => None,
            Compression::F16 => Some(Format::F16),
            Compression::Bf16 => Some(Format::Bf16),
            Compression::Threshold(least) => {
                return sparse.sum(&mut all, &mut tensors, accumulation, Selection::AtLeast(least));
            }
            Compression::TopK(fraction) => {
                return sparse.sum(&mut all, &mut tensors, accumulation, Selection::Top(fraction));
            }
        };
        in_groups(&mut tensors, fused, limit, |data| match format {
            None => all.all_reduce(cast_slice_mut(data), f32::fold(op)),
            Some(format) => {
                let kept = accumulation.as_mut().and_then(|rest| rest.split_off_mut(..data.len()));
                let Some(machines) = all.machines_for(size_of_val(data)) else {
                    return narrow.sum(all.group, format, data, kept);
                };
                // Only what crosses between machines is worth rounding.
                machines.all_reduce(
                    &mut all,
                    cast_slice_mut(data),
                    f32::fold(op),
                    |all, part, own| {
                        narrow.sum(
                            all.group,
                            format,
                            cast_slice_mut(part),
                            kept.map(|kept| &mut kept[own]),
                        )
                    },
                )
            }
        })
    }
}

/// Has `reduce` work on runs of tensors that fit `limit` together. A lone tensor is not copied.
fn in_groups(
    mut tensors: &mut [&mut [f32]],
    fused: &mut Vec<f32>,
    limit: usize,
    mut reduce: impl FnMut(&mut [f32]) -> Result<()>,
) -> Result<()> {
    while !tensors.is_empty() {
        let totals = tensors.iter().scan(0, |total, tensor| {
            *total += tensor.len();
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= limit).count().max(1);
        let group;
        (group, tensors) = tensors.split_at_mut(count);
        if let [lone] = group {
            reduce(lone)?;
            continue;
        }
        let lengths: Vec<_> = group.iter().map(|tensor| tensor.len()).collect();
        let len = lengths.iter().sum();
        if fused.len() < len {
            *fused = vec![0.0; len];
        }
        for (tensor, part) in group.iter().zip(split(fused, lengths.iter().copied())) {
            copy(cast_slice(tensor), cast_slice_mut(part));
        }
        reduce(&mut fused[..len])?;
        for (tensor, part) in group.iter_mut().zip(split(fused, lengths)) {
            copy(cast_slice(part), cast_slice_mut(tensor));
        }
    }
    Ok(())
}
