//! The private parsers, for fuzzing. Each gives its refusal, and panics if what it took is unsound.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use crate::compute::Compute;
use crate::formats::{ggf, obf, parse_games};
use crate::model::Model;
use crate::nnue::Nnue;
use crate::protocols::{Engine, Session, read_line};
use crate::rules::Colour;
use crate::serve::{Request, Response};
use crate::thinker::{Strength, Thinker, Thinkers};

static THINKER: LazyLock<Thinker> = LazyLock::new(|| {
    let (compute, model) = (Compute::default(), Model::Nnue(Nnue::embedded()));
    let started = Thinkers::new(&compute).and_then(|mut it| it.start(model));
    started.expect("an NNUE needs no device")
});

/// Games of any format come back the same once they are written. `path` is where they would be.
pub fn games(bytes: &[u8], path: &Path) -> Result<(), String> {
    for record in parse_games(bytes, path)? {
        record.clock();
        assert_eq!(ggf::parse(&record.to_string()), Ok(vec![record]));
    }
    Ok(())
}

/// Positions come back the same once they are written.
pub fn obf(bytes: &[u8]) -> Result<(), String> {
    for (_, position) in obf::parse(&String::from_utf8_lossy(bytes))? {
        let squares: String = position.rows(['X', 'O', '-']).collect();
        let turn = if position.turn == Colour::Black { 'X' } else { 'O' };
        assert_eq!(obf::parse(&format!("{squares} {turn};")), Ok(vec![(1, position)]));
    }
    Ok(())
}

/// Each reply is one block, or the controller would lose count of them.
pub fn gtp(mut bytes: &[u8]) -> Result<(), String> {
    let mut session = Session::new(Strength::default(), Some(Duration::ZERO));
    let (mut thinker, mut outcome) = (THINKER.twin(1, Some(0)), Ok(()));
    while let Some(line) = read_line(&mut bytes).map_err(|cause| cause.to_string())? {
        let Some(reply) = session.reply(&line, &mut thinker) else { continue };
        assert_eq!(reply.find("\n\n"), Some(reply.len() - 2), "{reply:?}");
        if !reply.starts_with('=') {
            assert!(reply.starts_with('?'), "{reply:?}");
            outcome = Err(reply);
        }
    }
    outcome
}

/// Each answer and each refusal is one line.
pub fn nboard(mut bytes: &[u8]) -> Result<(), String> {
    let (mut engine, mut outcome) =
        (Engine::new(THINKER.twin(1, Some(0)), Strength::default()), Ok(()));
    let mut say = |text: String| assert!(!text.contains('\n'), "{text:?}");
    while let Some(line) = read_line(&mut bytes).map_err(|cause| cause.to_string())? {
        engine.hurry();
        if let Err(cause) = engine.obey(&line, &mut say) {
            say(cause.to_string());
            outcome = Err(cause.to_string());
        }
    }
    outcome
}

/// A request means the same in whatever pieces it arrives.
pub fn http(bytes: &[u8]) -> Result<(), String> {
    let [in_large_pieces, in_small_pieces] = [4096, 16].map(|size| {
        let mut pieces = bytes.chunks(size);
        Request::parse(|arrived| {
            let piece = pieces.next().ok_or_else(|| Response::text("408 Request Timeout", ""));
            piece.map(|piece| arrived.extend(piece))
        })
    });
    assert_eq!(in_large_pieces, in_small_pieces);
    let request = in_large_pieces.map_err(|refusal| format!("{refusal:?}"))?;
    std::hint::black_box(request.cookie("othello"));
    Ok(())
}
