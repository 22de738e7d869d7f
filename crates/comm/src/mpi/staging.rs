//! The buffers that MPI sends from and receives into.
//!
//! They are reused, since a fresh one costs a page fault for every 4 KB, which is more than the copy.

/// The most bytes that are kept between exchanges.
const KEPT: usize = 64 << 20;

/// Idle buffers, by the logarithm of their length, which is a power of two.
#[derive(Default)]
pub struct Staging {
    idle: [Vec<Vec<u8>>; u32::BITS as usize],
    bytes: usize,
}

impl Staging {
    /// A buffer of at least `len` bytes, with any contents.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let len = len.next_power_of_two();
        let reused = self.idle[len.ilog2() as usize].pop().inspect(|_| self.bytes -= len);
        reused.unwrap_or_else(|| vec![0; len])
    }

    pub fn give_back(&mut self, buffer: Vec<u8>) {
        if self.bytes + buffer.len() > KEPT {
            // Lengths that are out of use must not keep the present ones out for good.
            *self = Self::default();
        }
        self.bytes += buffer.len();
        self.idle[buffer.len().ilog2() as usize].push(buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_reused_as_they_are_and_their_total_is_bounded() {
        let mut staging = Staging::default();
        let mut buffer = staging.take(1000);
        buffer[0] = 7;
        staging.give_back(buffer);
        assert_eq!((staging.take(900)[0], staging.bytes), (7, 0));

        let buffers: Vec<_> = (0..40).map(|_| staging.take(4 << 20)).collect();
        buffers.into_iter().for_each(|buffer| staging.give_back(buffer));
        assert!(staging.idle.iter().flatten().map(Vec::len).sum::<usize>() <= KEPT);
    }
}
