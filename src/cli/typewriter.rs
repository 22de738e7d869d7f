//! Prints generated text on standard output as it comes.

use std::io::{self, IsTerminal, Write};

use crate::jobs::{Event, Monitor};

use crate::cli::console::Console;
use crate::progress::printable;

/// A terminal is shown the prompt too, and no control characters. A pipe gets the text as it is.
pub struct Typewriter<'a> {
    console: &'a mut Console,
    /// Until the first text comes.
    prompt: Option<&'a str>,
    written: io::Result<()>,
}

impl<'a> Typewriter<'a> {
    pub fn new(console: &'a mut Console, prompt: &'a str) -> Self {
        Self { console, prompt: Some(prompt), written: Ok(()) }
    }

    /// Ends the line, and tells whether everything could be printed.
    pub fn finish(mut self) -> io::Result<()> {
        if self.prompt.is_none() {
            self.print("\n");
        }
        self.written
    }

    fn print(&mut self, text: &str) {
        let (mut out, prompt) = (io::stdout(), self.prompt.take().unwrap_or_default());
        let shown = match out.is_terminal() {
            true => {
                [prompt, text].concat().split('\t').map(printable).collect::<Vec<_>>().join("\t")
            }
            false => text.into(),
        };
        if self.written.is_ok() {
            self.written = out.write_all(shown.as_bytes()).and_then(|()| out.flush());
        }
    }
}

impl Monitor for Typewriter<'_> {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Text(text) => self.print(text),
            _ => self.console.observe(event),
        }
    }

    fn should_stop(&mut self) -> bool {
        self.written.is_err()
    }
}
