//! Turns signals into a request to stop, so that a run can save first.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// Launchers such as `timeout` pass one signal on twice, which is not a user insisting.
const ECHO: Duration = Duration::from_secs(1);

static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on Ctrl-C and SIGTERM ask to stop, and a second Ctrl-C ends the process at once.
pub fn catch_interrupts() -> io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&STOP))?;
    }
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let watch = move || {
        let mut first = None;
        for signal in signals.forever() {
            if first.get_or_insert_with(Instant::now).elapsed() > ECHO && signal == SIGINT {
                let _ = emulate_default_handler(signal);
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(watch).map(drop)
}

pub fn interrupted() -> bool {
    STOP.load(Ordering::Relaxed)
}

/// Makes a write past `ulimit -f` fail as on a full disk, where it would kill the process.
pub fn survive_file_size_limit() {
    signal_hook::flag::register(SIGXFSZ, Default::default()).expect("SIGXFSZ can be caught");
}
