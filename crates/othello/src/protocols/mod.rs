//! A net as an engine for other programs.

mod gtp;
mod nboard;
mod time_control;

use std::io::{self, BufRead, Read};

pub use self::gtp::{Session, gtp};
pub use self::nboard::{Engine, nboard};
use crate::compute::Compute;
use crate::players::Spec;
use crate::thinker::{Strength, Thinker, Thinkers};
use crate::{Error, Result};

/// A record of the longest game is a few kilobytes.
const MAX_LINE: u64 = 1 << 20;

/// Which net plays, and how.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// `default`, or a run.
    pub player: Spec,
    /// How hard it thinks, until it is told otherwise.
    pub strength: Strength,
    /// Where it runs.
    pub compute: Compute,
}

impl EngineOptions {
    pub(crate) fn thinker(&self) -> Result<Thinker> {
        self.strength.check()?;
        let not_a_net = || {
            Error::Usage(format!("`{}` is no net; name `default` or a run's folder", self.player))
        };
        let model = self.player.model()?.ok_or_else(not_a_net)?;
        Thinkers::new(&self.compute)?.start(model)
    }
}

/// None at the end of `input`.
pub fn read_line(input: &mut impl BufRead) -> Result<Option<String>> {
    let mut line = Vec::new();
    match input.take(MAX_LINE).read_until(b'\n', &mut line) {
        Ok(0) => Ok(None),
        Ok(read) if read as u64 == MAX_LINE => {
            Err(Error::Failed("a command is longer than 1 MB".into()))
        }
        Ok(_) => Ok(Some(encoding_rs::UTF_8.decode_with_bom_removal(&line).0.into())),
        Err(cause) => Err(Error::Failed(format!("cannot read a command: {cause}"))),
    }
}

/// False if the other program has gone.
fn send(output: &mut impl io::Write, text: &str) -> Result<bool> {
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("cannot write an answer: {cause}")))
        }
        sent => Ok(sent.is_ok()),
    }
}
