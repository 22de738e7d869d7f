//! Each visitor's game.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::protocols::Session;

/// Once there is no room, a game that has rested this long gives way to a new one.
const ABANDONED: Duration = Duration::from_secs(30 * 60);

/// A browser is known by the cookie that came with the page, and a script without one by its address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Visitor {
    Cookie(u128),
    Address(IpAddr),
}

pub struct Visitors {
    games: HashMap<Visitor, (Instant, Arc<Mutex<Session>>)>,
    room: usize,
}

impl Visitors {
    pub fn new(room: usize) -> Self {
        Self { games: HashMap::new(), room }
    }

    /// The visitor's game, or a `fresh` one. None if there is no room for that.
    pub fn game(
        &mut self,
        visitor: Visitor,
        now: Instant,
        fresh: impl FnOnce() -> Session,
    ) -> Option<Arc<Mutex<Session>>> {
        if self.games.len() >= self.room && !self.games.contains_key(&visitor) {
            let (&oldest, _) = (self.games.iter().min_by_key(|(_, (used, _))| *used))
                .filter(|(_, (used, _))| now - *used >= ABANDONED)?;
            self.games.remove(&oldest);
        }
        let (used, game) =
            self.games.entry(visitor).or_insert_with(|| (now, Arc::new(Mutex::new(fresh()))));
        *used = now;
        Some(game.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_abandoned_game_makes_room() {
        let (mut visitors, start) = (Visitors::new(2), Instant::now());
        let mut visit = |id, minute: u64| {
            let now = start + Duration::from_secs(60 * minute);
            visitors.game(Visitor::Cookie(id), now, || Session::new(Default::default(), None))
        };
        let (first, second) = (visit(1, 0).unwrap(), visit(2, 1).unwrap());
        assert!(visit(3, 2).is_none());
        assert!(Arc::ptr_eq(&first, &visit(1, 20).unwrap()));
        assert!(visit(3, 40).is_some());
        assert_eq!((Arc::strong_count(&first), Arc::strong_count(&second)), (2, 1));
    }
}
