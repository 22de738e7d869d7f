//! The private parsers, for fuzzing. Each gives its refusal, and panics if what it took is unsound.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::formats::{ggf, obf};
use crate::net::{Compute, Model, Server, Shape};
use crate::protocols::{Engine, Session, read_line};
use crate::rules::Colour;
use crate::search::{Strength, Thinker};
use crate::serve::{Request, Response};

/// The commands are under test and not the play, so the smallest net will do.
static THINKER: LazyLock<Thinker> = LazyLock::new(|| {
    let shape = Shape { blocks: 0, channels: 1 };
    let tensors = Model::parameters(shape).iter().map(|it| vec![0.1; it.elements()]).collect();
    let server = Server::start(&Compute { threads: Some(1), ..Compute::default() });
    Thinker::new(Arc::new(server.expect("a CPU is there")), Model::new(shape, tensors))
});

/// Games come back the same once they are written.
pub fn ggf(bytes: &[u8]) -> Result<(), String> {
    for record in ggf::parse(&String::from_utf8_lossy(bytes))? {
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
    let (mut thinker, mut outcome) = (THINKER.twin(), Ok(()));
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
    let (mut engine, mut outcome) = (Engine::new(THINKER.twin(), Strength::default()), Ok(()));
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
