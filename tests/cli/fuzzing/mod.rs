//! Every parser on a few seeded mutations of valid input. `fuzz/run` takes the same targets further.

mod mutation;
mod targets;

use std::panic::catch_unwind;

use self::mutation::mutate;
use self::targets::{TARGETS, Target};

const MUTATIONS: usize = 2000;

#[test]
fn damaged_input_is_refused_or_read_soundly() {
    for &Target { name, seeds, read } in TARGETS {
        let (seeds, folder) = (seeds(), tempfile::tempdir().unwrap());
        let read = |bytes: &[u8]| {
            catch_unwind(|| read(bytes, folder.path()))
                .unwrap_or_else(|_| panic!("{name} panicked on b\"{}\"", bytes.escape_ascii()))
        };
        for seed in &seeds {
            assert_eq!(read(seed), Ok(()), "{name}: b\"{}\"", seed.escape_ascii());
        }
        let mut random = fastrand::Rng::with_seed(1);
        let damaged = seeds.iter().cycle().map(|seed| mutate(seed, &seeds, &mut random));
        let refused = damaged.take(MUTATIONS).filter(|bytes| read(bytes).is_err()).count();
        // Mutations that all end alike would be testing only the first line of a parser.
        assert!((1..MUTATIONS).contains(&refused), "{name} refused {refused} of {MUTATIONS}");
    }
}
