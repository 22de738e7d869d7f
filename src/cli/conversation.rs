//! `generate --chat` with no prompt: each line of standard input is a message, and gets a reply.

use std::error::Error;
use std::io::{self, IsTerminal};

use super::console::Console;
use super::typewriter::Typewriter;
use super::{check_printed, print, results};
use crate::jobs::Chat;

/// With `json`, each reply is one line of JSON.
pub fn hold(mut chat: Chat, json: bool, console: &mut Console) -> Result<(), Box<dyn Error>> {
    let is_typed = io::stdin().is_terminal();
    let invite = || is_typed.then(|| eprint!("> "));
    if is_typed {
        console.say("Type a message and press Enter. Ctrl-D ends the conversation.");
    }
    invite();
    for line in io::stdin().lines() {
        match line.map_err(|cause| format!("cannot read the message: {cause}"))?.trim() {
            "" => {}
            message if json => {
                print(&chat.send(message, console)?, json, results::generation, console)?
            }
            message => {
                let mut typewriter = Typewriter::new(console, "");
                let reply = chat.send(message, &mut typewriter);
                if let failed @ Err(_) = typewriter.finish() {
                    return check_printed(failed);
                } else if !reply?.reached_end {
                    console.say("note: the reply was cut at --max-tokens");
                }
            }
        }
        invite();
    }
    Ok(())
}
