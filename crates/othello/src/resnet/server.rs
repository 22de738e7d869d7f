//! Gathers the boards of many games into batches, for any number of nets.
//!
//! On a CPU each thread has an engine of its own: a net this small runs faster as whole batches
//! side by side than as one batch with a barrier after each layer.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use super::cache::{Cache, turned_back};
use super::lane::Lane;
use super::{Evaluation, Resnet};
use crate::compute::Compute;
use crate::library::{Device, Engine};
use crate::rules::{Board, Symmetry};
use crate::{Error, Result};

struct Request {
    model: Arc<Resnet>,
    boards: Vec<Board>,
    /// Whether it may share a batch with others.
    is_shared: bool,
    reply: mpsc::SyncSender<Result<Vec<Evaluation>, String>>,
}

#[derive(Default)]
struct Queue {
    /// None once the server has stopped.
    requests: Mutex<Option<VecDeque<Request>>>,
    changed: Condvar,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Option<VecDeque<Request>>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the oldest request, and adds those that can share its batch.
    fn take(&self, mut room: usize) -> Option<Vec<Request>> {
        let waited =
            self.changed.wait_while(self.lock(), |it| it.as_ref().is_some_and(VecDeque::is_empty));
        let mut guard = waited.unwrap_or_else(PoisonError::into_inner);
        let requests = guard.as_mut()?;
        let kind = |it: &Request| (Arc::as_ptr(&it.model), it.boards[0].size);
        let (wanted, mut taken) = (kind(&requests[0]), Vec::new());
        for request in std::mem::take(requests) {
            let may_join = request.is_shared || taken.is_empty();
            if may_join && kind(&request) == wanted && request.boards.len() <= room {
                room = if request.is_shared { room - request.boards.len() } else { 0 };
                taken.push(request);
            } else {
                requests.push_back(request);
            }
        }
        Some(taken)
    }

    fn close(&self) {
        *self.lock() = None;
        self.changed.notify_all();
    }
}

/// Closes the queue when a lane ends, so that even its panic leaves nobody waiting.
struct Closing(Arc<Queue>);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub struct Server {
    queue: Arc<Queue>,
    lanes: Vec<JoinHandle<()>>,
    batch: usize,
}

impl Server {
    pub fn start(compute: &Compute) -> Result<Self> {
        compute.check()?;
        let mut server = Self {
            queue: Arc::new(Queue {
                requests: Mutex::new(Some(VecDeque::new())),
                ..Queue::default()
            }),
            lanes: Vec::new(),
            batch: compute.batch(),
        };
        for _ in 0..if compute.device == Device::Cpu { compute.threads() } else { 1 } {
            let (started, outcome) = mpsc::channel();
            let (queue, compute) = (Closing(server.queue.clone()), compute.clone());
            let lane = move || match Engine::new(compute.engine(1)) {
                Ok(engine) => {
                    let precision = compute.precision_on(&engine);
                    let _ = started.send(Ok(()));
                    serve(Lane::new(engine, precision, compute.batch()), &queue.0, compute.batch());
                }
                Err(cause) => drop(started.send(Err(Error::from(cause)))),
            };
            let spawned = thread::Builder::new().name("net".into()).spawn(lane);
            server
                .lanes
                .push(spawned.map_err(|it| Error::Failed(format!("cannot start a thread: {it}")))?);
            outcome.recv().map_err(|_| stopped())??;
        }
        Ok(server)
    }

    /// Runs `model` on boards of one size that it does not [recall](Resnet::recall), and waits.
    pub fn compute(&self, model: &Arc<Resnet>, boards: &[Board]) -> Result<Vec<Evaluation>> {
        self.run(model, boards, &model.cache, true)
    }

    /// As [`compute`](Self::compute), in batches of their own and into the caller's `cache`. A batch's
    /// size decides its rounding, so only this gives results that other callers cannot change.
    pub fn compute_apart(
        &self,
        model: &Arc<Resnet>,
        boards: &[Board],
        cache: &Cache,
    ) -> Result<Vec<Evaluation>> {
        self.run(model, boards, cache, false)
    }

    fn run(
        &self,
        model: &Arc<Resnet>,
        boards: &[Board],
        cache: &Cache,
        is_shared: bool,
    ) -> Result<Vec<Evaluation>> {
        let (images, symmetries): (Vec<_>, Vec<_>) =
            boards.iter().map(|&board| Symmetry::canonical(board)).unzip();
        let mut replies = Vec::new();
        for part in images.chunks(self.batch) {
            let (reply, receiver) = mpsc::sync_channel(1);
            let request = Request { model: model.clone(), boards: part.into(), is_shared, reply };
            self.queue.lock().as_mut().ok_or_else(stopped)?.push_back(request);
            self.queue.changed.notify_one();
            replies.push(receiver);
        }
        let mut evaluations = Vec::with_capacity(boards.len());
        for reply in replies {
            evaluations.extend(reply.recv().map_err(|_| stopped())?.map_err(Error::Failed)?);
        }
        for (index, evaluation) in evaluations.iter_mut().enumerate() {
            if !(evaluation.logits.iter().sum::<f32>() + evaluation.value + evaluation.margin)
                .is_finite()
            {
                return Err(Error::Failed(
                    "the net's output is not a number; its weights are damaged".into(),
                ));
            }
            cache.put(images[index], *evaluation);
            *evaluation = turned_back(evaluation, boards[index], symmetries[index]);
        }
        Ok(evaluations)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.queue.close();
        self.lanes.drain(..).for_each(|lane| drop(lane.join()));
    }
}

fn serve(mut lane: Lane, queue: &Queue, batch: usize) {
    while let Some(requests) = queue.take(batch) {
        let boards: Vec<_> = requests.iter().flat_map(|it| &it.boards).copied().collect();
        let mut all = lane.run(&requests[0].model, &boards).map(Vec::into_iter);
        for Request { boards, reply, .. } in requests {
            let own = all.as_mut().map(|all| all.take(boards.len()).collect());
            let _ = reply.send(own.map_err(|cause| cause.to_string()));
        }
    }
}

fn stopped() -> Error {
    Error::Failed("the thread that runs the net has stopped".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::library::Precision;
    use crate::resnet::Shape;
    use crate::rules::{Game, Size, squares};

    #[test]
    fn callers_of_several_nets_and_sizes_get_what_each_would_alone() {
        let trained = Resnet::untrained(Shape { blocks: 2, channels: 16 });
        let scaled = |factor: f32| {
            Resnet::new(
                trained.shape,
                trained.tensors.iter().map(|it| it.iter().map(|x| x * factor).collect()).collect(),
            )
        };
        let compute = Compute {
            threads: Some(2),
            batch: Some(8),
            precision: Some(Precision::F32),
            ..Compute::default()
        };
        let (shared, alone) = (Server::start(&compute).unwrap(), Server::start(&compute).unwrap());
        // The second pair of nets takes over the first one's slots.
        for nets in [[1.0, 0.9], [0.8, 1.0]].map(|it| it.map(scaled)) {
            thread::scope(|scope| {
                for caller in 0..8 {
                    let (net, size) =
                        (&nets[caller % 2], Size::try_from(6 + caller / 4 * 2).unwrap());
                    let (shared, compute) = (&shared, &compute);
                    scope.spawn(move || {
                        let game = Game::random(
                            size,
                            2 + 2 * caller,
                            &mut fastrand::Rng::with_seed(caller as u64),
                        );
                        let boards: Vec<_> = game.positions().iter().map(|it| it.board).collect();
                        let alone = Server::start(&Compute { threads: Some(1), ..compute.clone() })
                            .unwrap();
                        for (&board, found) in
                            boards.iter().zip(shared.compute(net, &boards).unwrap())
                        {
                            let wanted = alone.compute(net, &[board]).unwrap()[0];
                            assert!((found.value - wanted.value).abs() < 1e-3);
                            assert!(
                                found
                                    .logits
                                    .iter()
                                    .zip(wanted.logits)
                                    .all(|(a, b)| (a - b).abs() < 1e-2)
                            );
                        }
                    });
                }
            });
        }

        let board = Game::random(Size::EIGHT, 15, &mut fastrand::Rng::with_seed(12)).now().board;
        assert_eq!(trained.recall(board), None);
        let first = alone.compute(&trained, &[board]).unwrap()[0];
        for symmetry in Symmetry::all() {
            let again = trained.recall(symmetry.board(board)).unwrap();
            let at = |square| again.logits[symmetry.square(square, board.size).index()];
            assert!(squares(board.moves()).all(|it| at(it) == first.logits[it.index()]));
        }
    }
}
