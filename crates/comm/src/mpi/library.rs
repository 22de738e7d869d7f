//! Loads an MPI library of either ABI, and starts it.
//!
//! Open MPI's handles are pointers and MPICH's are ints. Both are held as a word here: on the
//! little-endian 64-bit targets that this runs on, an int argument is the low half of its register or
//! stack slot, and an int result the low half of a zeroed word.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use libloading::os::unix::{Library as Loaded, RTLD_GLOBAL, RTLD_NOW};

use crate::error::{Error, Result};
use crate::launcher::Launcher;

/// Names the library to load, in place of the usual ones.
const OVERRIDE: &str = "SHARDWISE_MPI_LIBRARY";
#[cfg(not(target_os = "macos"))]
const OPEN_MPI: &[&str] = &["libmpi.so.40"];
#[cfg(not(target_os = "macos"))]
const MPICH: &[&str] = &["libmpich.so.12", "libmpi.so.12", "libmpi_cray.so.12"];
// The loader of macOS does not look where Homebrew installs on Arm.
#[cfg(target_os = "macos")]
const OPEN_MPI: &[&str] = &["libmpi.40.dylib", "/opt/homebrew/lib/libmpi.40.dylib"];
#[cfg(target_os = "macos")]
const MPICH: &[&str] = &["libmpi.12.dylib", "/opt/homebrew/lib/libmpi.12.dylib"];
/// `MPI_THREAD_SERIALIZED` and `MPI_THREAD_MULTIPLE`, in both.
const SERIALIZED: c_int = 2;
const MULTIPLE: c_int = 3;
/// Holds the longest version or error string of either.
const TEXT: usize = 8192;

pub type Handle = usize;
type Transfer =
    unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle) -> c_int;

macro_rules! functions {
    ($($field:ident = $name:literal: $type:ty,)*) => {
        struct Functions { $($field: $type,)* }

        impl Functions {
            fn find(library: &Loaded) -> Result<Self, libloading::Error> {
                // SAFETY: these are the standard's signatures, and the library is never unloaded.
                unsafe { Ok(Self { $($field: *library.get($name)?,)* }) }
            }
        }
    };
}

functions! {
    version = "MPI_Get_library_version": unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int,
    explain = "MPI_Error_string": unsafe extern "C" fn(c_int, *mut c_char, *mut c_int) -> c_int,
    initialized = "MPI_Initialized": unsafe extern "C" fn(*mut c_int) -> c_int,
    finalized = "MPI_Finalized": unsafe extern "C" fn(*mut c_int) -> c_int,
    init = "MPI_Init_thread": unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int,
    thread_level = "MPI_Query_thread": unsafe extern "C" fn(*mut c_int) -> c_int,
    finalize = "MPI_Finalize": unsafe extern "C" fn() -> c_int,
    rank = "MPI_Comm_rank": unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    size = "MPI_Comm_size": unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    duplicate = "MPI_Comm_dup": unsafe extern "C" fn(Handle, *mut Handle) -> c_int,
    set_handler = "MPI_Comm_set_errhandler": unsafe extern "C" fn(Handle, Handle) -> c_int,
    send = "MPI_Isend": Transfer,
    receive = "MPI_Irecv": Transfer,
    test = "MPI_Test": unsafe extern "C" fn(*mut Handle, *mut c_int, Handle) -> c_int,
}

struct Constants {
    world: Handle,
    byte: Handle,
    errors_return: Handle,
    status_ignore: Handle,
}

impl Constants {
    const MPICH: Self = Self {
        world: 0x4400_0000,
        byte: 0x4c00_010d,
        errors_return: 0x5400_0001,
        status_ignore: 1,
    };

    fn open_mpi(library: &Loaded) -> Result<Self, libloading::Error> {
        // SAFETY: only the symbol's address is taken, and nothing is read through it.
        let address = |name: &str| unsafe { library.get::<*mut u8>(name).map(|at| *at as Handle) };
        Ok(Self {
            world: address("ompi_mpi_comm_world")?,
            byte: address("ompi_mpi_byte")?,
            errors_return: address("ompi_mpi_errors_return")?,
            status_ignore: 0,
        })
    }
}

/// A started MPI. It lives in a mutex, since it is called by one thread at a time.
pub struct Library {
    /// Its file and version, for messages.
    pub description: String,
    /// Whether the program has started MPI for calls of its own, which no other call may overlap.
    pub is_borrowed: bool,
    functions: Functions,
    constants: Constants,
}

static LIBRARY: OnceLock<Result<Mutex<Library>>> = OnceLock::new();
/// Set once the job is lost. `MPI_Finalize` waits for all ranks, so it is then left out, which has
/// the launcher end them.
pub static ABANDONED: AtomicBool = AtomicBool::new(false);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn text(fill: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut bytes = [0u8; TEXT + 1];
    fill(bytes.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}

impl Library {
    /// The process's one MPI, started on first use.
    pub fn get(launcher: Launcher) -> Result<&'static Mutex<Self>> {
        let start = || Self::find(launcher).and_then(Self::start).map(Mutex::new);
        LIBRARY.get_or_init(start).as_ref().map_err(Error::clone)
    }

    fn find(launcher: Launcher) -> Result<Self> {
        if cfg!(not(all(target_endian = "little", target_pointer_width = "64"))) {
            return Err(Error::System("MPI needs a little-endian 64-bit machine".into()));
        }
        let chosen = std::env::var(OVERRIDE).ok();
        let (names, package) = match launcher {
            Launcher::OpenMpi => (OPEN_MPI.to_vec(), "Open MPI (Debian: openmpi-bin)"),
            Launcher::Mpich => (MPICH.to_vec(), "MPICH (Debian: mpich)"),
            _ if std::env::var_os("PMIX_RANK").is_some() => ([OPEN_MPI, MPICH].concat(), "an MPI"),
            _ => ([MPICH, OPEN_MPI].concat(), "an MPI"),
        };
        let mut causes = Vec::new();
        for name in chosen.as_deref().map_or(names, |name| vec![name]) {
            match Self::load(name) {
                Ok(library) => return Ok(library),
                Err(cause) => causes.push(
                    std::error::Error::source(&cause)
                        .map_or(cause.to_string(), ToString::to_string),
                ),
            }
        }
        Err(Error::System(format!(
            "cannot load MPI ({}): install {package}, or set {OVERRIDE} to the library's path",
            causes.join("; ")
        )))
    }

    fn load(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: an MPI library's initialisers have no preconditions, and it is never unloaded.
        // Open MPI's plugins need its symbols to be global.
        let library = unsafe { Loaded::open(Some(name), RTLD_NOW | RTLD_GLOBAL)? };
        let functions = Functions::find(&library)?;
        // SAFETY: `text` gives `TEXT` bytes, which hold the longest version, and this call may
        // come before the start.
        let version = text(|text, len| unsafe { (functions.version)(text, len) });
        let is_mpich = ["MPICH", "Intel(R) MPI", "MVAPICH"].iter().any(|kin| version.contains(kin));
        let constants = if is_mpich { Constants::MPICH } else { Constants::open_mpi(&library)? };
        std::mem::forget(library);
        let words: Vec<_> =
            version.split(['\n', ',']).take(1).flat_map(str::split_whitespace).collect();
        let description = format!("{name} ({})", words.join(" "));
        Ok(Self { description, is_borrowed: false, functions, constants })
    }

    /// Starts MPI, unless the program has. Whoever starts it also ends it.
    fn start(self) -> Result<Self> {
        let (mut running, mut level) = (0, 0);
        // SAFETY: the pointers are to live ints, and the arguments of `main` may be null.
        unsafe {
            self.check((self.functions.initialized)(&mut running))?;
            if running == 0 {
                self.check((self.functions.init)(null_mut(), null_mut(), SERIALIZED, &mut level))?;
                finalize_at_exit();
            }
            self.check((self.functions.thread_level)(&mut level))?;
        }
        if level < SERIALIZED {
            let name = &self.description;
            return Err(Error::System(format!("{name} runs without MPI_THREAD_SERIALIZED")));
        }
        Ok(Self { is_borrowed: running != 0 && level < MULTIPLE, ..self })
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: `text` gives `TEXT` bytes, which hold the longest error string.
        let cause = text(|text, len| unsafe { (self.functions.explain)(code, text, len) });
        Err(Error::System(format!("{} failed: {cause}", self.description)))
    }

    /// Fails once the program has ended MPI, after which any other call would abort it.
    fn alive(&self) -> Result<()> {
        let mut ended = 0;
        // SAFETY: the pointer is to a live int, and this call may come at any time.
        self.check(unsafe { (self.functions.finalized)(&mut ended) })?;
        if ended == 0 { Ok(()) } else { Err(Error::System("MPI has been finalized".into())) }
    }

    pub fn rank_and_size(&self) -> Result<(usize, usize)> {
        self.alive()?;
        let (mut rank, mut size) = (0, 0);
        // SAFETY: MPI runs, and the pointers are to live ints.
        unsafe {
            self.check((self.functions.rank)(self.constants.world, &mut rank))?;
            self.check((self.functions.size)(self.constants.world, &mut size))?;
        }
        Ok((rank as usize, size as usize))
    }

    /// A copy of the world, whose messages meet nobody else's and whose errors are returned.
    pub fn private_world(&self) -> Result<Handle> {
        self.alive()?;
        let mut world = 0;
        // SAFETY: MPI runs, and a word has room for a handle.
        unsafe {
            self.check((self.functions.duplicate)(self.constants.world, &mut world))?;
            self.check((self.functions.set_handler)(world, self.constants.errors_return))?;
        }
        Ok(world)
    }

    /// Starts a send or a receive, and returns its request.
    ///
    /// # Safety
    ///
    /// `world` came from [`private_world`](Self::private_world). `bytes` is shorter than 2 GB, and is
    /// neither freed nor used until the request has [`finished`](Self::finished).
    pub unsafe fn post(
        &self,
        world: Handle,
        sending: bool,
        bytes: &mut [u8],
        peer: usize,
        tag: c_int,
    ) -> Result<Handle> {
        self.alive()?;
        let transfer = if sending { self.functions.send } else { self.functions.receive };
        let (start, len, mut request) = (bytes.as_mut_ptr(), bytes.len() as c_int, 0);
        let byte = self.constants.byte;
        // SAFETY: MPI runs, and `&self` holds its mutex. `world` is a live handle, `len` has not wrapped,
        // and MPI has the buffer to itself until the request finishes, as this function requires.
        self.check(unsafe { transfer(start, len, byte, peer as c_int, tag, world, &mut request) })?;
        Ok(request)
    }

    /// Lets MPI work, and tells whether a request is done.
    ///
    /// # Safety
    ///
    /// `request` came from [`post`](Self::post), and only this function has changed it.
    pub unsafe fn finished(&self, request: &mut Handle) -> Result<bool> {
        self.alive()?;
        let mut done = 0;
        // SAFETY: MPI runs, and `&self` holds its mutex. A request from `post` is live until this call
        // replaces it by the null request, which may be tested again.
        self.check(unsafe {
            (self.functions.test)(request, &mut done, self.constants.status_ignore)
        })?;
        Ok(done != 0)
    }
}

/// Ends MPI if the process exits with success. A rank that fails must not wait for the others.
fn finalize_at_exit() {
    extern "C" fn finalize() {
        if let (Some(Ok(library)), false) = (LIBRARY.get(), ABANDONED.load(Relaxed)) {
            let library = lock(library);
            if library.alive().is_ok() {
                super::presence::settle(&library);
                // SAFETY: MPI runs, and every later call first checks that it still does.
                unsafe { (library.functions.finalize)() };
            }
        }
    }
    #[cfg(target_env = "gnu")]
    {
        extern "C" fn exiting(status: c_int, _: *mut c_void) {
            if status == 0 {
                finalize();
            }
        }
        unsafe extern "C" {
            fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        // SAFETY: the hook is a function of this program, so it lives until the exit, and it does not
        // read its null argument.
        unsafe { on_exit(exiting, null_mut()) };
    }
    #[cfg(not(target_env = "gnu"))]
    // SAFETY: the hook is a function of this program, so it lives until the exit.
    unsafe {
        libc::atexit(finalize)
    };
}
