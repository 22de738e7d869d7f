//! Memory on a GPU, and the ways in which values reach it.

use std::sync::{Arc, OnceLock};
use std::{fmt, thread};

use crate::Result;
use crate::driver::{Driver, Place, Queue};

/// Memory that never moves. Dropping it waits for the work that may use it.
pub struct Allocation {
    driver: Arc<dyn Driver>,
    place: Place,
    address: u64,
    bytes: usize,
}

impl Allocation {
    pub(crate) fn new(driver: &Arc<dyn Driver>, place: Place, bytes: usize) -> Result<Self> {
        let address = driver.allocate(place, bytes.max(1))?;
        Ok(Self { driver: driver.clone(), place, address, bytes })
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Fills the start of this memory, after the steps that are queued.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.bytes);
        // SAFETY: both ranges are borrowed until the wait is over.
        unsafe {
            self.driver.copy(Queue::Steps, bytes.as_ptr() as u64, self.address, bytes.len())
        }?;
        self.driver.wait(Queue::Steps)
    }

    /// # Safety
    /// The memory is pinned, and no copy that uses it is queued.
    pub(crate) unsafe fn on_host(&mut self) -> &mut [u8] {
        // SAFETY: pinned memory is the host's, and was zeroed when it was allocated. No queued copy
        // uses it, and `&mut self` rules out another slice.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` got the address from `allocate` with this place, and only this frees it.
        unsafe { self.driver.free(self.place, self.address) }
    }
}

/// A tensor that lasts from run to run. The host has a copy only while it reads or changes it.
pub struct State {
    memory: Allocation,
    copy: OnceLock<Vec<f32>>,
    copy_is_newer: bool,
}

impl State {
    pub(crate) fn new(memory: Allocation) -> Self {
        Self { memory, copy: OnceLock::new(), copy_is_newer: false }
    }

    /// Where it lies on the GPU.
    pub fn address(&self) -> u64 {
        self.memory.address
    }

    /// Its values after the steps that are queued.
    pub fn values(&self) -> Result<&[f32]> {
        if let Some(values) = self.copy.get() {
            return Ok(values);
        }
        let Allocation { driver, address, bytes, .. } = &self.memory;
        let mut values = vec![0.0; bytes.div_ceil(size_of::<f32>())];
        // SAFETY: both ranges live until the wait is over.
        unsafe { driver.copy(Queue::Steps, *address, values.as_mut_ptr() as u64, *bytes) }?;
        driver.wait(Queue::Steps)?;
        Ok(self.copy.get_or_init(|| values))
    }

    /// Its values, whose changes reach the GPU when it [settles](Self::settle).
    pub fn values_mut(&mut self) -> Result<&mut [f32]> {
        self.values()?;
        self.copy_is_newer = true;
        Ok(self.copy.get_mut().expect("the values were just read"))
    }

    /// Replaces all its values.
    pub fn set(&mut self, values: &[f32]) -> Result<()> {
        (self.copy, self.copy_is_newer) = (OnceLock::new(), false);
        self.memory.write(bytemuck::cast_slice(values))
    }

    /// Leaves the GPU with the only copy, as a run needs.
    pub fn settle(&mut self) -> Result<()> {
        match self.copy.take() {
            Some(values) if self.copy_is_newer => self.set(&values),
            _ => Ok(()),
        }
    }
}

/// An input on its way to the GPU: through pinned memory, into a buffer outside the arena.
pub struct Upload {
    driver: Arc<dyn Driver>,
    threads: usize,
    /// Pinned, and on the device.
    buffers: Option<[Allocation; 2]>,
    bytes: usize,
}

impl Upload {
    pub(crate) fn new(driver: Arc<dyn Driver>, threads: usize) -> Self {
        Self { driver, threads, buffers: None, bytes: 0 }
    }

    /// The size of what was last sent.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Starts sending `bytes`, and returns once they are in pinned memory.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        /// Less than this is not worth a thread.
        const SHARE: usize = 4 << 20;
        /// More than these gain nothing on the memory's speed.
        const MAX_THREADS: usize = 8;
        self.bytes = 0;
        self.driver.wait(Queue::Uploads)?;
        let [pinned, on_device] = match &mut self.buffers {
            Some(buffers) if buffers[0].bytes >= bytes.len() => buffers,
            buffers => {
                *buffers = None;
                let new = |place| Allocation::new(&self.driver, place, bytes.len());
                buffers.insert([new(Place::Pinned)?, new(Place::Device)?])
            }
        };
        let share = bytes.len().div_ceil(self.threads.clamp(1, MAX_THREADS)).max(SHARE);
        let (driver, distance) = (&*self.driver, on_device.address.wrapping_sub(pinned.address));
        let send = |(from, through): (&[u8], &mut [u8])| {
            through.copy_from_slice(from);
            let start = through.as_ptr() as u64;
            // SAFETY: both buffers wait for the queue before they are written again or freed.
            unsafe { driver.copy(Queue::Uploads, start, start.wrapping_add(distance), from.len()) }
        };
        // SAFETY: this buffer is the pinned one, and the wait above has ended its earlier copies.
        let through = unsafe { &mut pinned.on_host()[..bytes.len()] };
        let mut shares = bytes.chunks(share).zip(through.chunks_mut(share));
        thread::scope(|scope| {
            let own = shares.next();
            let others: Vec<_> = shares.map(|share| scope.spawn(|| send(share))).collect();
            own.map_or(Ok(()), send)?;
            others.into_iter().try_for_each(|other| other.join().expect("a copy does not panic"))
        })?;
        self.bytes = bytes.len();
        Ok(())
    }

    /// Queues a copy to `address` among the steps.
    ///
    /// # Safety
    /// The memory at `address` has room for what was sent, and lives until the steps are waited
    /// for.
    pub(crate) unsafe fn deliver(&self, driver: &Arc<dyn Driver>, address: u64) -> Result<()> {
        let Some([_, on_device]) = &self.buffers else { return Ok(()) };
        if !Arc::ptr_eq(driver, &self.driver) {
            return Err(crate::CudaError::Unsupported("an upload is from another engine".into()));
        }
        driver.put_first(Queue::Uploads)?;
        // SAFETY: the target has room for these bytes and outlives the copy. The buffer waits for
        // the copy before it is freed, and `put_first` holds the next `send` back until then.
        unsafe { driver.copy(Queue::Steps, on_device.address, address, self.bytes) }?;
        driver.put_first(Queue::Steps)
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Upload of {} bytes", self.bytes)
    }
}
