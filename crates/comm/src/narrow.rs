//! A sum that travels in 16 bits and is added in f32.
//!
//! Each rank sums one part and sends it back, so a value is rounded twice: once as a term and once
//! in the total. An accumulation takes both errors.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::collectives::{even_parts, split};
use crate::error::Result;
use crate::group::Group;

/// The most values in one message. They share a scale.
const PART: usize = 1 << 16;
/// Values converted at a time, on the stack.
const BLOCK: usize = 1024;

#[derive(Clone, Copy)]
pub enum Format {
    F16,
    Bf16,
}

fn power_of_two(exponent: i16) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

impl Format {
    /// Writes the scale's exponent, and then the scaled values.
    fn encode(self, values: &[f32], message: &mut Vec<u16>) {
        message.resize(1 + values.len(), 0);
        let (head, body) = message.split_at_mut(1);
        if let Self::Bf16 = self {
            head[0] = 0;
            return body.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values);
        }
        // The largest finite value goes to [2¹⁴, 2¹⁵), from where it cannot round to infinity.
        let exponents = values.iter().map(|x| (x.to_bits() >> 23 & 0xff) as i16);
        let largest =
            exponents.map(|biased| if biased == 0xff { 0 } else { biased }).fold(0, i16::max);
        let exponent = (14 + 127 - largest).min(126);
        head[0] = exponent as u16;
        let (scale, mut scaled) = (power_of_two(exponent), [0.0; BLOCK]);
        for (values, bits) in values.chunks(BLOCK).zip(body.chunks_mut(BLOCK)) {
            scaled.iter_mut().zip(values).for_each(|(scaled, x)| *scaled = x * scale);
            bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&scaled[..values.len()]);
        }
    }

    /// Calls `visit` with each of `targets` and the message's value in its place.
    fn decode<T>(
        self,
        message: &[u16],
        mut targets: impl Iterator<Item = T>,
        visit: impl Fn(T, f32),
    ) {
        let (scale, mut block) = (power_of_two(-(message[0] as i16)), [0.0; BLOCK]);
        for bits in message[1..].chunks(BLOCK) {
            let values = &mut block[..bits.len()];
            match self {
                Self::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(values),
                Self::Bf16 => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(values),
            }
            values.iter().zip(&mut targets).for_each(|(x, target)| visit(target, x * scale));
        }
    }

    /// Encodes `values`, and adds what that loses to `kept`.
    fn encode_keeping(self, values: &[f32], message: &mut Vec<u16>, kept: Option<&mut [f32]>) {
        self.encode(values, message);
        let Some(kept) = kept else { return };
        self.decode(message, kept.iter_mut().zip(values), |(kept, exact), sent| {
            // One overflowed step must not spoil all later ones.
            *kept += if sent.is_finite() { exact - sent } else { 0.0 };
        });
    }
}

/// A message for and from each rank.
#[derive(Default)]
pub struct Narrow {
    outgoing: Vec<Vec<u16>>,
    incoming: Vec<Vec<u16>>,
}

impl Narrow {
    pub fn sum(
        &mut self,
        group: Group,
        format: Format,
        data: &mut [f32],
        kept: Option<&mut [f32]>,
    ) -> Result<()> {
        let (Self { outgoing, incoming }, rank) = (self, group.rank);
        outgoing.resize(group.size, Vec::new());
        incoming.resize(group.size, Vec::new());
        let mut kept = kept.map(|kept| kept.chunks_mut(PART * group.size));
        for stretch in data.chunks_mut(PART * group.size) {
            let len = stretch.len();
            let cut = |stretch| split(stretch, even_parts(len, group.size));
            let mut parts = cut(stretch);
            let mut kept = kept.as_mut().and_then(Iterator::next).map(cut);

            for (owner, (part, message)) in parts.iter().zip(&mut *outgoing).enumerate() {
                format.encode_keeping(part, message, kept.as_mut().map(|kept| &mut *kept[owner]));
            }
            incoming.iter_mut().for_each(|term| term.resize(outgoing[rank].len(), 0));
            group.exchange(
                outgoing.iter().map(|message| cast_slice(message)).enumerate(),
                incoming.iter_mut().map(|term| cast_slice_mut(term)).enumerate(),
            )?;
            std::mem::swap(&mut incoming[rank], &mut outgoing[rank]);
            format.decode(&incoming[0], parts[rank].iter_mut(), |total, x| *total = x);
            for term in &incoming[1..] {
                format.decode(term, parts[rank].iter_mut(), |total, x| *total += x);
            }

            // The outgoing messages have the parts' lengths, so they take the totals.
            let total = &mut incoming[rank];
            format.encode_keeping(parts[rank], total, kept.as_mut().map(|kept| &mut *kept[rank]));
            group.exchange(
                group.peers().map(|peer| (peer, cast_slice(total))),
                outgoing.iter_mut().map(|total| cast_slice_mut(total)).enumerate(),
            )?;
            std::mem::swap(total, &mut outgoing[rank]);
            for (part, total) in parts.into_iter().zip(&*outgoing) {
                format.decode(total, part.iter_mut(), |value, x| *value = x);
            }
        }
        Ok(())
    }
}
