//! The communicator, on arrays that Python lends it.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardwise::comm::{
    self, Bucket, Canceller, Communicator, Compression, GroupId, Options, TransportKind,
};

use crate::errors::of_comm;
use crate::waiting::{POLL, interruptibly};

/// The memory of a buffer that a [`Pending`] holds. The thread that reduces never touches Python.
struct Loan {
    memory: NonNull<[f32]>,
    _lender: Arc<()>,
}

// SAFETY: a loan is the only access to its memory, as with a `&mut [f32]`, which is `Send`.
unsafe impl Send for Loan {}

impl AsMut<[f32]> for Loan {
    fn as_mut(&mut self) -> &mut [f32] {
        // SAFETY: the buffer is writable, overlaps no other of its bucket, and is not released before
        // the bucket is done. Buckets are reduced one at a time, and starting one reads only lengths.
        unsafe { self.memory.as_mut() }
    }
}

#[pyfunction]
pub fn random_group() -> String {
    GroupId::random().to_string()
}

/// Equal for processes that can share memory.
#[pyfunction]
pub fn machine() -> Option<String> {
    comm::machine()
}

/// Raises unless `text` names a compression.
#[pyfunction]
pub fn check_compression(text: &str) -> PyResult<()> {
    text.parse::<Compression>().map(drop).map_err(of_comm)
}

/// One rank's end of a group.
#[pyclass(frozen, module = "shardwise._native")]
pub struct World {
    /// None once it is closed.
    shared: Arc<Mutex<Option<Communicator>>>,
    pub canceller: Canceller,
    /// A forked process inherits the memory, but not the threads.
    process: u32,
    /// Each loan that is out holds a clone.
    lender: Arc<()>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    local_rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    transport: &'static str,
}

#[pymethods]
impl World {
    /// Joins at `place`, which is a rank, a size and a group's id, or else where a launcher says.
    #[new]
    #[pyo3(signature = (place, limit, timeout, transport=None))]
    fn new(
        py: Python<'_>,
        place: Option<(usize, usize, String)>,
        limit: usize,
        timeout: f64,
        transport: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.transport = match transport {
            None => None,
            Some("shm") => Some(TransportKind::Shm),
            Some("mpi") => Some(TransportKind::Mpi),
            Some(other) => {
                return Err(PyValueError::new_err(format!(
                    "`{other}` is no transport; use shm or mpi"
                )));
            }
        };
        options.fusion_limit = limit;
        options.timeout = (Duration::try_from_secs_f64(timeout).ok().filter(|it| !it.is_zero()))
            .ok_or_else(|| {
                PyValueError::new_err(format!(
                    "a timeout is a positive number of seconds, not {timeout}"
                ))
            })?;
        let join = move || match place {
            Some((rank, size, group)) => Communicator::join(rank, size, &group.into(), &options),
            None => Communicator::from_env(&options),
        };
        let world = interruptibly(py, join)?.map_err(of_comm)?;
        let (rank, local_rank, size) = (world.rank(), world.local_rank(), world.size());
        let (transport, canceller) = (world.transport(), world.canceller());
        Ok(Self {
            shared: Arc::new(Mutex::new(Some(world))),
            canceller,
            process: std::process::id(),
            lender: Arc::default(),
            rank,
            local_rank,
            size,
            transport,
        })
    }

    /// Starts to sum `arrays` in place.
    #[pyo3(signature = (arrays, compression, accumulation))]
    fn start(
        &self,
        py: Python<'_>,
        arrays: Vec<PyBuffer<f32>>,
        compression: &str,
        accumulation: Option<PyBuffer<f32>>,
    ) -> PyResult<Pending> {
        self.check_process()?;
        let (count, mut buffers) = (arrays.len(), arrays);
        buffers.extend(accumulation);
        let mut loans = memory_of(&buffers)?
            .into_iter()
            .map(|memory| Loan { memory, _lender: self.lender.clone() });
        let mut bucket = Bucket::from_iter(loans.by_ref().take(count));
        (bucket.compression, bucket.accumulation) =
            (compression.parse().map_err(of_comm)?, loans.next());
        let started = py.detach(|| lock(&self.shared).as_mut().map(|world| world.start(bucket)));
        let started = Mutex::new(Some(started.ok_or_else(closed)?));
        Ok(Pending { started, buffers, canceller: self.canceller.clone() })
    }

    /// Every rank's `part`.
    fn gather(&self, py: Python<'_>, part: Vec<u8>) -> PyResult<Vec<Vec<u8>>> {
        self.blocking(py, move |world| world.all_gather_uneven(&part).map_err(of_comm))
    }

    #[getter]
    fn bytes_sent(&self, py: Python<'_>) -> PyResult<u64> {
        py.detach(|| lock(&self.shared).as_ref().map(|world| world.counters().bytes_sent))
            .ok_or_else(closed)
    }

    /// Leaves the group at once.
    fn cancel(&self) -> PyResult<()> {
        self.check_process().map(|()| self.canceller.cancel())
    }

    /// Leaves the group, once the sums that were started are done.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.check_process()?;
        let shared = self.shared.clone();
        interruptibly(py, move || drop(lock(&shared).take()))
            .inspect_err(|_| self.canceller.cancel())
    }
}

impl World {
    fn check_process(&self) -> PyResult<()> {
        match self.process == std::process::id() {
            true => Ok(()),
            false => Err(PyValueError::new_err(
                "a communicator does not survive a fork; make it in the child",
            )),
        }
    }

    /// Takes the communicator out, which leaves this closed.
    pub fn take(&self) -> PyResult<Communicator> {
        lock(&self.shared).take().ok_or_else(closed)
    }

    /// Makes a call that waits for the other ranks. An interrupt stops the communicator for good.
    pub fn blocking<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Communicator) -> PyResult<T> + Send + 'static,
    ) -> PyResult<T> {
        self.check_process()?;
        let shared = self.shared.clone();
        let ended = interruptibly(py, move || call(lock(&shared).as_mut().ok_or_else(closed)?));
        ended.inspect_err(|_| self.canceller.cancel())?
    }
}

impl Drop for World {
    /// Finishing a sum that nobody waits for could block the interpreter for the whole time-out.
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.shared.clone());
        } else if Arc::strong_count(&self.lender) > 1 {
            self.canceller.cancel();
        }
    }
}

/// A sum on its way. It keeps the arrays alive, and their memory in its place.
#[pyclass(frozen, module = "shardwise._native")]
pub struct Pending {
    started: Mutex<Option<comm::Pending<Loan>>>,
    buffers: Vec<PyBuffer<f32>>,
    canceller: Canceller,
}

#[pymethods]
impl Pending {
    /// An interrupt stops the communicator for good, as the other ranks cannot be told to start over.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let is_ready = || lock(&self.started).as_mut().is_none_or(|it| it.ready_within(POLL));
        while !py.detach(is_ready) {
            py.check_signals().inspect_err(|_| self.canceller.cancel())?;
        }
        py.detach(|| lock(&self.started).take().map_or(Ok(()), |it| it.wait().map(drop)))
            .map_err(of_comm)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if lock(&self.started).as_mut().is_some_and(|it| !it.ready_within(Duration::ZERO)) {
            // The thread may still write to them.
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}

fn memory_of(buffers: &[PyBuffer<f32>]) -> PyResult<Vec<NonNull<[f32]>>> {
    let lend = |buffer: &PyBuffer<f32>| match buffer.as_slice_ptr() {
        Some(memory) if !buffer.readonly() => Ok(memory),
        None if buffer.item_count() == 0 => Ok(NonNull::from(&mut [][..])),
        _ => Err(PyValueError::new_err("an array must be writable and contiguous")),
    };
    let mut spans: Vec<_> = buffers
        .iter()
        .map(|it| (it.buf_ptr() as usize, it.len_bytes()))
        .filter(|it| it.1 > 0)
        .collect();
    spans.sort_unstable();
    if spans.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0) {
        return Err(PyValueError::new_err("two of the arrays share memory; give each only once"));
    }
    buffers.iter().map(lend).collect()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn closed() -> PyErr {
    PyValueError::new_err("the communicator is closed")
}
