//! One thread's search of one position to one depth.
//!
//! Threads all search the same tree. One that finds another busy with a move puts that move off until
//! it has tried the rest, and then finds the answer in the table (Weill's ABDADA, 1996).

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arrayvec::ArrayVec;

use super::endgame::{self, Endgame, stability_bound, weighed};
use super::table::{Entry, Table};
use super::{Depth, Scored};
use crate::clock::Stop;
use crate::nnue::{DISC, Estimate, Nnue};
use crate::rules::{Board, Square, bitboards, squares};
use crate::simd::{Simd, compiled_for};

/// More than any score.
pub const BEYOND: i32 = 65 * DISC;
/// Positions between two looks at the clock.
const POLL: u64 = 1024;
/// Threads share out the moves of a search of this many plies, or of these empty squares to the end.
const SHARED_FROM: (u32, u32) = (5, 13);
const BUSY_SLOTS: usize = 1 << 12;
/// How fast a search's error falls with its first plies.
const SETTLING: f32 = 0.15;
/// A bare estimate needs this much more margin to prune, as it overlooks every threat.
const UNSEARCHED: f32 = 1.5;

/// What the threads of one search have in common.
pub struct Shared<'a> {
    net: &'a Nnue,
    table: &'a Table,
    /// The checks of the positions that are being searched. Empty for a single thread.
    busy: Vec<AtomicU64>,
    pub is_over: AtomicBool,
    pub nodes: AtomicU64,
    pub evaluations: AtomicU64,
}

impl<'a> Shared<'a> {
    pub fn new(net: &'a Nnue, table: &'a Table, has_threads: bool) -> Self {
        let busy = (0..if has_threads { BUSY_SLOTS } else { 0 }).map(|_| 0.into()).collect();
        Self { net, table, busy, is_over: false.into(), nodes: 0.into(), evaluations: 0.into() }
    }
}

/// A board with the net's opinion of it.
#[derive(Clone, Copy)]
pub struct Node {
    pub board: Board,
    pub estimate: Estimate,
}

#[derive(Clone, Copy)]
struct Child {
    node: Node,
    square: Square,
    /// The least is tried first.
    cost: i32,
    was_put_off: bool,
}

/// Its searches give None once they are stopped.
pub struct Worker<'a, S> {
    s: S,
    shared: &'a Shared<'a>,
    pub stop: Stop<'a>,
    pub nodes: u64,
    /// Those of them that needed no net.
    endgame_nodes: u64,
    pub most_nodes: u64,
    next_poll: u64,
    pub root_empties: u32,
    /// The root's last move to have beaten the window's lower end.
    pub root_best: Option<Scored>,
}

impl<S> Drop for Worker<'_, S> {
    fn drop(&mut self) {
        self.shared.nodes.fetch_add(self.nodes, Relaxed);
        self.shared.evaluations.fetch_add(self.nodes - self.endgame_nodes, Relaxed);
    }
}

impl<'a, S: Simd> Worker<'a, S> {
    pub fn new(s: S, shared: &'a Shared<'a>) -> Self {
        let (stop, root_empties, root_best) = (Stop::default(), 0, None);
        Self {
            s,
            shared,
            stop,
            nodes: 0,
            endgame_nodes: 0,
            most_nodes: u64::MAX,
            next_poll: 0,
            root_empties,
            root_best,
        }
    }

    #[inline(always)]
    pub fn look_at(&mut self, board: Board) -> Node {
        self.nodes += 1;
        let (s, net) = (self.s, self.shared.net);
        Node { board, estimate: compiled_for!(s, net.estimate(s, board)) }
    }

    #[inline(always)]
    fn child(&mut self, board: Board, square: Square, depth: Depth) -> Child {
        let board = board.turning(square, bitboards::flips(self.s, board.own, board.other, square));
        if depth > Depth(2) {
            self.s.prefetch(self.shared.table.bucket(Table::key(board)));
        }
        Child { node: self.look_at(board), square, cost: 0, was_put_off: false }
    }

    pub fn hint(&self, board: Board) -> Option<Square> {
        self.shared.table.get(Table::key(board)).map(|it| it.best)
    }

    /// The score if it is between `alpha` and `beta`, and otherwise a bound.
    #[inline(always)]
    fn score(&mut self, node: &Node, depth: Depth, alpha: i32, beta: i32) -> Option<i32> {
        match depth {
            Depth(0) => Some(node.estimate.score),
            _ => compiled_for!(self.s, self.search(node, depth, alpha, beta)),
        }
    }

    #[inline(always)]
    fn search(&mut self, node: &Node, depth: Depth, mut alpha: i32, mut beta: i32) -> Option<i32> {
        let (Node { board, estimate }, empties) = (*node, node.board.empties());
        if depth.reaches_the_end() {
            // Only whole discs are left to tell apart.
            let window = (alpha.div_euclid(DISC), -(-beta).div_euclid(DISC));
            if empties <= endgame::MOST_EMPTIES {
                let mut endgame = Endgame::new(self.s, board);
                let score = endgame.solve(board, window.0, window.1);
                self.nodes += endgame.nodes;
                self.endgame_nodes += endgame.nodes;
                return Some(score * DISC);
            }
            let inside = board.size.mask();
            if let Some(most) =
                stability_bound(self.s, board.other, board.empty(), inside, window.0)
            {
                return Some(most * DISC);
            }
        }
        if estimate.moves == 0 {
            let moves = bitboards::moves(self.s, board.other, board.own, board.empty());
            let estimate = Estimate { score: -estimate.score, moves, ..estimate };
            let depth = if moves == 0 { Depth(0) } else { depth };
            return Some(-self.score(
                &Node { board: board.passed(), estimate },
                depth,
                -beta,
                -alpha,
            )?);
        }
        let prunes = beta == alpha + 1 && depth != Depth::EXACT;
        if prunes && let Some(bound) = self.cut(node, depth, 0, beta)? {
            return Some(bound);
        }
        if depth == Depth(1) {
            return Some(self.best_estimate(node, beta));
        }
        if self.nodes >= self.next_poll {
            self.next_poll = self.nodes + POLL;
            if self.nodes >= self.most_nodes || self.stop.is_due() {
                return None;
            }
        }

        let (key, nodes) = (Table::key(board), self.nodes);
        let known = self.shared.table.get(key);
        if let Some(Entry { lower, upper, .. }) = known.filter(|it| it.depth >= depth) {
            if lower >= beta || lower == upper {
                return Some(lower);
            } else if upper <= alpha {
                return Some(upper);
            } else if depth == Depth::EXACT {
                (alpha, beta) = (alpha.max(lower - 1), beta.min(upper + 1));
            }
        }
        if prunes
            && let Some(shallow) = shallower(depth, empties)
            && let Some(bound) = self.cut(node, depth, shallow, beta)?
        {
            return Some(bound);
        }
        let hint = known.map(|it| it.best);
        let Scored { square: best, score } =
            self.best_of(node, estimate.moves, hint, depth, alpha, beta)?;
        let lower = if score > alpha { score } else { -BEYOND };
        let upper = if score < beta { score } else { BEYOND };
        self.shared.table.put(key, Entry { lower, upper, depth, best }, self.nodes - nodes);
        Some(score)
    }

    /// Buro's ProbCut (1995): a bound, if a search of `shallow` plies is so far from `beta` that one to
    /// `depth` would hardly end on the other side of it. The net says how far off it tends to be here.
    #[inline(always)]
    fn cut(&mut self, node: &Node, depth: Depth, shallow: u32, beta: i32) -> Option<Option<i32>> {
        let (Estimate { score, spread, .. }, empties) = (node.estimate, node.board.empties());
        // The share of the net's squared error that is left after so many plies.
        let left =
            |plies: u32| (1.0 - plies as f32 / empties as f32) / (1.0 + SETTLING * plies as f32);
        let error = spread as f32 * (left(shallow) - left(depth.plies(empties))).sqrt();
        let margin = (depth.margin() * error * if shallow == 0 { UNSEARCHED } else { 1.0 }) as i32;
        // A final score is even.
        let step = if depth.reaches_the_end() { 2 * DISC } else { 1 };
        let (high, low) = (beta + margin, beta - 1 - margin);
        if score >= beta
            && high < BEYOND
            && self.score(node, Depth::of(shallow), high - 1, high)? >= high
        {
            return Some(Some(-(-beta).div_euclid(step) * step));
        }
        if score < beta
            && low > -BEYOND
            && self.score(node, Depth::of(shallow), low, low + 1)? <= low
        {
            return Some(Some((beta - 1).div_euclid(step) * step));
        }
        Some(None)
    }

    /// A search of one ply.
    #[inline(always)]
    fn best_estimate(&mut self, node: &Node, beta: i32) -> i32 {
        // Corners are most often good enough, and the squares beside them least.
        const ORDER: [u64; 3] =
            [0x8100_0000_0000_0081, 0x3c3c_ffff_ffff_3c3c, 0x42c3_0000_0000_c342];
        let (mut best, mut moves) = (-BEYOND, node.estimate.moves);
        while moves != 0 && best < beta {
            let first = |set: u64, others: u64| if moves & set != 0 { moves & set } else { others };
            let square = Square::first_of(first(ORDER[0], first(ORDER[1], moves)));
            moves ^= square.bit();
            best = best.max(-self.child(node.board, square, Depth(1)).node.estimate.score);
        }
        best
    }

    /// As [`score`](Self::score) over some `moves`, of which there is one at least.
    #[inline(always)]
    pub fn best_of(
        &mut self,
        node: &Node,
        moves: u64,
        hint: Option<Square>,
        depth: Depth,
        alpha: i32,
        beta: i32,
    ) -> Option<Scored> {
        compiled_for!(self.s, {
            let (mut alpha, board, empties) = (alpha, node.board, node.board.empties());
            let (mut children, mut unranked) = (ArrayVec::<Child, 64>::new(), moves);
            // The hint is often good enough, and then no other move need be looked at.
            if let Some(hint) = hint.filter(|it| moves & it.bit() != 0) {
                children.push(self.child(board, hint, depth));
                unranked ^= hint.bit();
            }
            let is_shared = !self.shared.busy.is_empty()
                && depth.plies(empties)
                    >= if depth.reaches_the_end() { SHARED_FROM.1 } else { SHARED_FROM.0 };
            let (mut best, mut at) =
                (Scored { square: Square::first_of(moves), score: -BEYOND }, 0);
            let next = depth.after_a_move();
            loop {
                if at == children.len() {
                    if unranked == 0 {
                        break;
                    }
                    for square in squares(std::mem::take(&mut unranked)) {
                        children.push(self.child(board, square, depth));
                    }
                    if let Some(refutation) = self.rank(&mut children[at..], depth, alpha, beta)? {
                        best = refutation;
                        break;
                    }
                }
                let Child { node: child, square, was_put_off, .. } = children[at];
                let mut slot = None;
                if is_shared && at > 0 {
                    let check = Table::key(child.board).check;
                    let busy = slot.insert(&self.shared.busy[check as usize % BUSY_SLOTS]);
                    if busy.swap(check, Relaxed) == check && !was_put_off {
                        children[at].was_put_off = true;
                        children[at..].rotate_left(1);
                        continue;
                    }
                }
                // A later move need only be shown to be no better.
                let mut score =
                    if at > 0 { -self.score(&child, next, -alpha - 1, -alpha)? } else { alpha };
                if at == 0 || alpha < score && score < beta {
                    score = -self.score(&child, next, -beta, -alpha)?;
                }
                slot.inspect(|it| it.store(0, Relaxed));
                if score > best.score {
                    best = Scored { square, score };
                    if score > alpha && empties == self.root_empties {
                        self.root_best = Some(best);
                    }
                    if score >= beta {
                        break;
                    }
                    alpha = alpha.max(score);
                }
                at += 1;
            }
            Some(best)
        })
    }

    /// Sorts the moves from the most promising. Gives one that the table shows to reach `beta`.
    #[inline(always)]
    fn rank(
        &mut self,
        children: &mut [Child],
        depth: Depth,
        alpha: i32,
        beta: i32,
    ) -> Option<Option<Scored>> {
        let plies = depth.plies(children[0].node.board.empties() + 1);
        if plies >= if depth.reaches_the_end() { endgame::MOST_EMPTIES + 2 } else { 5 } {
            for &Child { node, square, .. } in &*children {
                let known = self.shared.table.get(Table::key(node.board));
                if let Some(it) =
                    known.filter(|it| it.depth >= depth.after_a_move() && -it.upper >= beta)
                {
                    return Some(Some(Scored { square, score: -it.upper }));
                }
            }
        }
        // To the end, a move that leaves few replies is proved sooner than a slightly better one.
        let (shallow, for_a_reply) = match depth {
            Depth::EXACT => (plies.saturating_sub(14) / 2, 3 * DISC),
            _ if depth.reaches_the_end() => (plies.saturating_sub(14) / 2, 2 * DISC),
            _ => (plies.saturating_sub(6) / 3, 0),
        };
        // Beyond this window, one move is as good or as bad as another.
        let (low, high) = ((-beta - 8 * DISC).max(-BEYOND), (-alpha + 8 * DISC).min(BEYOND));
        for child in children.iter_mut() {
            let score = self.score(&child.node, Depth::of(shallow), low, high)?;
            child.cost = score + for_a_reply * weighed(child.node.estimate.moves);
        }
        children.sort_unstable_by_key(|it| it.cost);
        Some(None)
    }
}

/// The plies of the search that may stand in for one to `depth`.
#[inline(always)]
fn shallower(depth: Depth, empties: u32) -> Option<u32> {
    let plies = depth.plies(empties);
    let shallow =
        if depth.reaches_the_end() { plies.saturating_sub(11) / 2 } else { plies * 9 / 20 };
    (shallow > 0).then_some(shallow)
}
