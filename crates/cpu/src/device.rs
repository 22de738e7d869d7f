use std::fmt;
use std::time::Instant;

use shardwise_graph::Precision;
use shardwise_graph::fused::Fused;

use crate::contract::Multiplier;
use crate::isa::with_simd;
use crate::kernels::{self, Target};
use crate::threads::{ForkJoin, Pool};
use crate::work::{Context, Scratch, Split, Work, task_count};
use crate::{Address, Buffer, CpuError, Isa, Tensor, bandwidth, contract, cores};

/// The CPU as a device: an instruction set, threads, and their scratch memory.
pub struct Cpu {
    isa: Isa,
    pool: Pool,
    scratch: Buffer,
    scratch_sizes: Scratch,
}

/// One unit of work, ready to run on the tensors that it was prepared for.
pub struct Kernel {
    work: Box<dyn Work>,
    scratch: Scratch,
}

impl Cpu {
    /// The most threads that a pool may have.
    pub const MAX_THREADS: usize = 1024;

    /// Starts the threads. By default the instruction set is the one that `SHARDWISE_ISA` names, or
    /// else the best, and there is a thread for each of the [`cores`]. With a
    /// `lender` it starts none, and has its helpers only [`with_helpers`](Self::with_helpers).
    pub fn new(
        isa: Option<Isa>,
        threads: Option<usize>,
        lender: Option<ForkJoin>,
    ) -> Result<Self, CpuError> {
        Self::with_pool(isa, threads, |threads| Pool::new(threads, lender))
    }

    /// Works as so many threads would, but on this one alone. [`now`](Self::now) tells how long they would take.
    pub fn simulated(isa: Option<Isa>, threads: Option<usize>) -> Result<Self, CpuError> {
        Self::with_pool(isa, threads, |threads| Ok(Pool::simulated(threads)))
    }

    fn with_pool(
        isa: Option<Isa>,
        threads: Option<usize>,
        pool: impl FnOnce(usize) -> std::io::Result<Pool>,
    ) -> Result<Self, CpuError> {
        let isa = isa.map_or_else(Isa::choose, Ok)?;
        if !isa.is_supported() {
            return Err(CpuError::UnsupportedIsa(isa));
        }
        let threads = threads.unwrap_or_else(|| cores().min(Self::MAX_THREADS));
        if !(1..=Self::MAX_THREADS).contains(&threads) {
            return Err(CpuError::ThreadCount(threads));
        }
        let pool = pool(threads).map_err(CpuError::Spawn)?;
        Ok(Self { isa, pool, scratch: Buffer::default(), scratch_sizes: Scratch::default() })
    }

    /// Does `work` with all threads at hand, whether they are its own or lent.
    pub fn with_helpers<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        match self.pool.invitation() {
            Some(invitation) => invitation.host(|| work(self)),
            None => work(self),
        }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Whether its threads are [`simulated`](Self::simulated).
    pub fn is_simulated(&self) -> bool {
        self.pool.is_simulated()
    }

    /// The time, which under [`simulated`](Self::simulated) passes as if the threads were real.
    pub fn now(&self) -> Instant {
        self.pool.now()
    }

    /// Chooses the algorithm and the blocking for `work`. They depend on shapes, the instruction
    /// set and the number of threads alone, and they fix the order of every sum.
    pub fn prepare(&self, work: &Fused<Tensor>, precision: Precision) -> Kernel {
        let work = with_simd!(self.isa, |s| {
            let multiplier = Multiplier::choose(s, self.isa, precision);
            kernels::prepare(Target { s, multiplier, threads: self.threads() }, work)
        });
        let work = work.expect("`new` has checked the instruction set");
        Kernel { scratch: work.scratch(), work }
    }

    /// The scratch memory that `kernels` need, over all threads.
    pub fn scratch_bytes(&self, kernels: &[Kernel]) -> usize {
        self.bytes_for(
            kernels.iter().fold(Scratch::default(), |sizes, kernel| sizes.max(kernel.scratch)),
        )
    }

    fn bytes_for(&self, sizes: Scratch) -> usize {
        size_of::<f32>() * (sizes.shared + self.threads() * sizes.per_thread)
    }

    /// Makes the scratch memory large enough for `kernels`.
    pub fn reserve(&mut self, kernels: &[Kernel]) -> Result<(), CpuError> {
        let sizes =
            kernels.iter().fold(self.scratch_sizes, |sizes, kernel| sizes.max(kernel.scratch));
        if sizes != self.scratch_sizes {
            self.scratch = Buffer::zeroed(self.bytes_for(sizes))?;
            self.scratch_sizes = sizes;
        }
        Ok(())
    }

    /// Runs `kernel`, which must have been [reserved](Self::reserve) for.
    ///
    /// # Safety
    /// The kernel's tensors are alive, have the shapes that their op requires, and are used by
    /// nobody else. A result overlaps an operand only as
    /// [`Access::ReadInStep`](shardwise_graph::fused::Access::ReadInStep) allows.
    pub unsafe fn run(&mut self, kernel: &Kernel) {
        let sizes = self.scratch_sizes;
        assert_eq!(sizes.max(kernel.scratch), sizes, "scratch memory was not reserved");
        if self.isa.is_stand_in() {
            // Stand-ins are for tests, where NaN shows a kernel that counts on what it finds here.
            // SAFETY: `reserve` has made it this large.
            unsafe { self.scratch.address().0.write_bytes(u8::MAX, self.bytes_for(sizes)) };
        }
        self.pool.enter_kernel(std::ptr::from_ref(kernel).addr());
        let mut context = Context { pool: &mut self.pool, memory: self.scratch.address(), sizes };
        // SAFETY: the kernel's tensors are alive and unshared, and its scratch memory is reserved.
        unsafe { kernel.work.run(&mut context) }
    }

    /// Copies between slices of one length, on all threads.
    pub fn copy(&mut self, from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        let split = Split::new(from.len(), 64, task_count(from.len() / 8, self.threads()));
        let to = Address(to.as_mut_ptr());
        self.pool.run(split.parts, &|index, _| {
            let (part, to) = (split.part(index), to);
            // SAFETY: the parts are disjoint and inside both slices.
            unsafe {
                to.0.add(part.start)
                    .copy_from_nonoverlapping(from[part.clone()].as_ptr(), part.len())
            };
        });
    }

    /// The speed of the register tile on all threads, with its operands in cache.
    pub fn measure_peak_gflops(&mut self, precision: Precision) -> f64 {
        with_simd!(self.isa, |s| contract::measure_peak_gflops(
            s,
            Multiplier::choose(s, self.isa, precision),
            &mut self.pool
        ))
        .expect("`new` has checked the instruction set")
    }

    /// The time in which all threads can read `tensors` once.
    pub fn measure_read_seconds(&mut self, tensors: &[&[f32]]) -> f64 {
        with_simd!(self.isa, |s| bandwidth::measure_read_seconds(s, tensors, &mut self.pool))
            .expect("`new` has checked the instruction set")
    }
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} threads of {}", self.threads(), self.isa)
    }
}
