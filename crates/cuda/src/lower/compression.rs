//! A sum over the workers that sends less than its values.
//!
//! A graph's messages have fixed sizes. 16 bits and the top k so save what they do on the host, and
//! a threshold saves bytes only where the transport can leave out zeros.

use shardwise_comm::{Compression, Op};

use super::{Lowering, THREADS};
use crate::launch::{Exchange, Instance, Region, Tensor, Word};

/// The values of a `Chunk`, and its size with their scale.
const CHUNK: usize = 8 * THREADS;
const CHUNK_BYTES: usize = 2 * CHUNK + 16;
const CUT_BYTES: usize = 8;
const TALLY_BYTES: usize = 4 * (1 + 256);
const ENTRY_BYTES: usize = 8;

impl Lowering {
    /// Sums the workers' `kept` into `totals`, and leaves in it what was not sent. Both are dense f32.
    pub(crate) fn compressed_sum(&mut self, kept: &Tensor, totals: &Tensor) {
        match self.compression {
            Compression::F16 => self.narrow_sum(kept, totals, "f16"),
            Compression::Bf16 => self.narrow_sum(kept, totals, "bf16"),
            Compression::TopK(fraction) => self.sum_of_largest(kept, totals, fraction),
            Compression::Threshold(least) => {
                self.sifted_sum(kept, totals, least, Exchange::SparseSum)
            }
            Compression::None => self.sifted_sum(kept, totals, 0.0, Exchange::Reduce(Op::Sum)),
            other => unreachable!("{other} has no kernels"),
        }
    }

    fn narrow_sum(&mut self, kept: &Tensor, totals: &Tensor, element: &str) {
        const HEADER: &str = "compress_narrow.cuh";
        let (count, rank, ranks) = (kept.elements(), self.target.rank, self.target.ranks);
        let part = count.div_ceil(CHUNK * ranks);
        let [chunks, terms] = [(); 2].map(|()| self.scratch(ranks * part * CHUNK_BYTES));
        let start = |name: &str, values: &Tensor| {
            let instance = Instance::new(format!("{name}<{element}>")).writes(values);
            instance.integers([count]).word(Word::Writes(chunks))
        };
        let parts = |all: Region| {
            let bytes = part * CHUNK_BYTES;
            (0..ranks).map(move |owner| Region { offset: owner * bytes, bytes, ..all })
        };
        self.kernel(HEADER, start("EncodeTerms", kept), [ranks * part, 1]);
        let (to, from) = ((0..ranks).collect(), (0..ranks).collect());
        self.collective(Exchange::Messages { to, from }, parts(chunks).chain(parts(terms)));
        let sum = start("SumTerms", kept).word(Word::Reads(terms)).integers([rank, ranks]);
        self.kernel(HEADER, sum, [part, 1]);
        self.collective(Exchange::Gather, [chunks]);
        self.kernel(HEADER, start("DecodeTotals", totals), [count.div_ceil(CHUNK), 1]);
    }

    fn sum_of_largest(&mut self, kept: &Tensor, totals: &Tensor, fraction: f64) {
        const HEADER: &str = "compress_sparse.cuh";
        let (count, rank, ranks) = (kept.elements(), self.target.rank, self.target.ranks);
        let (k, blocks) = ((fraction * count as f64).ceil() as usize, self.stretches(count));
        let (cut, tallies) = (self.scratch(CUT_BYTES), self.scratch(blocks * TALLY_BYTES));
        for shift in [24, 16, 8, 0] {
            let counting = Instance::new("CountDigits").reads(kept).integers([count, shift]);
            let counting = counting.word(Word::Reads(cut)).word(Word::Writes(tallies));
            self.kernel(HEADER, counting, [blocks, 1]);
            let choice = Instance::new("ChooseDigit").word(Word::Reads(tallies));
            self.kernel(
                HEADER,
                choice.integers([blocks, shift, k]).word(Word::Writes(cut)),
                [1, 1],
            );
        }
        let entries = self.scratch(ranks * k * ENTRY_BYTES);
        let own = Region { offset: rank * k * ENTRY_BYTES, bytes: k * ENTRY_BYTES, ..entries };
        let taking = Instance::new("TakeLargest").writes(kept).integers([count]);
        let words = [Word::Reads(cut), Word::Reads(tallies), Word::Writes(own)];
        self.kernel(HEADER, words.into_iter().fold(taking, Instance::word), [blocks, 1]);
        self.collective(Exchange::Gather, [entries]);
        let sum = Instance::new("SumEntries").word(Word::Reads(entries)).integers([k, ranks]);
        self.kernel(HEADER, sum.writes(totals).integers([count]), [blocks, 1]);
    }

    fn sifted_sum(&mut self, kept: &Tensor, totals: &Tensor, least: f32, exchange: Exchange) {
        let count = kept.elements();
        let sift = Instance::new("Sift").writes(kept).writes(totals).integers([count]).real(least);
        self.kernel("compress_sparse.cuh", sift, [self.stretches(count), 1]);
        self.collective(exchange, [totals.region()]);
    }

    /// The blocks among which `count` values are divided.
    fn stretches(&self, count: usize) -> usize {
        count.div_ceil(4 * THREADS).min(4 * self.target.multiprocessors)
    }
}
