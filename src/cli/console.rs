//! The command's monitor. It shows worker 0's job, answers signals, and keeps a supervisor informed.

use std::ops::{Deref, DerefMut};

use crate::cli::{signals, supervisor};
use crate::jobs::{Event, Monitor, ProgressDisplay};

#[derive(Default)]
pub struct Console {
    pub rank: usize,
    display: ProgressDisplay,
}

impl Console {
    pub fn catch_interrupts(&self) {
        if let Err(cause) = signals::catch_interrupts() {
            self.say(format_args!("note: Ctrl-C will end it without saving: {cause}"));
        }
    }
}

impl Monitor for Console {
    fn observe(&mut self, event: Event<'_>) {
        if let Event::Started { .. } = event {
            // Until now there was nothing to save, and a signal could end the process.
            self.catch_interrupts();
        }
        match event {
            Event::Skipped(_) => self.display.observe(event),
            _ if self.rank > 0 => {}
            Event::Claimed(run) => supervisor::report(Some(run)),
            Event::Saved { .. } => supervisor::report(None),
            _ => self.display.observe(event),
        }
    }

    fn should_stop(&mut self) -> bool {
        signals::interrupted()
    }
}

impl Deref for Console {
    type Target = ProgressDisplay;

    fn deref(&self) -> &ProgressDisplay {
        &self.display
    }
}

impl DerefMut for Console {
    fn deref_mut(&mut self) -> &mut ProgressDisplay {
        &mut self.display
    }
}
