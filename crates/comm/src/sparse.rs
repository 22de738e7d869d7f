//! A sum of each rank's largest values, with the rest kept for later: Aji and Heafield, "Sparse
//! Communication for Distributed Gradient Descent" (2017).

use crate::collectives::{Collectives, split};
use crate::error::Result;

pub enum Selection {
    AtLeast(f32),
    Top(f64),
}

/// Orders as `|x|` does, with NaN above all, so that a NaN is sent rather than hidden.
fn magnitude(x: f32) -> u32 {
    x.abs().to_bits()
}

#[derive(Default)]
pub struct Sparse {
    magnitudes: Vec<u32>,
    /// For each rank, the index and the bits of each value that it sends, by rising index.
    entries: Vec<Vec<[u32; 2]>>,
}

impl Sparse {
    pub fn sum(
        &mut self,
        all: &mut Collectives,
        tensors: &mut [&mut [f32]],
        kept: Option<&mut [f32]>,
        selection: Selection,
    ) -> Result<()> {
        let (least, mut ties) = self.cut(tensors, selection);
        self.entries.resize(all.group.size, Vec::new());
        let own = &mut self.entries[all.group.rank];
        own.clear();
        let mut start = 0;
        for tensor in &*tensors {
            for (index, &x) in tensor.iter().enumerate().filter(|(_, x)| magnitude(**x) >= least) {
                if magnitude(x) > least || ties > 0 {
                    ties -= usize::from(magnitude(x) == least);
                    own.push([(start + index) as u32, x.to_bits()]);
                }
            }
            start += tensor.len();
        }
        if let Some(kept) = kept {
            let parts = split(kept, tensors.iter().map(|tensor| tensor.len()));
            for (part, tensor) in parts.into_iter().zip(&*tensors) {
                // One overflowed step must not spoil all later ones.
                let finite = tensor.iter().map(|&x| if x.is_finite() { x } else { 0.0 });
                part.iter_mut().zip(finite).for_each(|(kept, x)| *kept = x);
            }
            own.iter().for_each(|&[index, _]| kept[index as usize] = 0.0);
        }

        all.all_gather_uneven(&mut self.entries)?;

        tensors.iter_mut().for_each(|tensor| tensor.fill(0.0));
        for entries in &self.entries {
            let (mut entries, mut start) = (entries.iter().peekable(), 0);
            for tensor in &mut *tensors {
                let end = start + tensor.len();
                while let Some(&[index, bits]) = entries.next_if(|entry| (entry[0] as usize) < end)
                {
                    tensor[index as usize - start] += f32::from_bits(bits);
                }
                start = end;
            }
        }
        Ok(())
    }

    /// The least magnitude that is sent, and how many values of just that magnitude are.
    fn cut(&mut self, tensors: &[&mut [f32]], selection: Selection) -> (u32, usize) {
        let fraction = match selection {
            Selection::AtLeast(least) => return (magnitude(least), usize::MAX),
            Selection::Top(fraction) => fraction,
        };
        self.magnitudes.clear();
        for tensor in tensors {
            self.magnitudes.extend(tensor.iter().map(|&x| magnitude(x)));
        }
        let len = self.magnitudes.len();
        let k = (fraction * len as f64).ceil() as usize;
        if k == 0 {
            return (u32::MAX, 0);
        }
        // Linear time, in the worst case too.
        let (_, &mut least, above) = self.magnitudes.select_nth_unstable(len - k);
        (least, 1 + above.iter().filter(|&&other| other == least).count())
    }
}
