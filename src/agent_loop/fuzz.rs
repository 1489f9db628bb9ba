//! The fuzz target for what an agent prints, and for its plan.

use proxy::fuzz::however_cut;

use super::done;
use super::lines::{Lines, plain};
use super::output::Turn;
use crate::config::agent::Output;

pub fn output(bytes: &[u8]) {
    let lines = however_cut(bytes, |pieces| {
        let (mut lines, mut found) = (Lines::default(), Vec::new());
        for piece in pieces.chain([&[][..]]) {
            lines.feed(piece, |line, is_whole| found.push((line.to_owned(), is_whole)));
        }
        found
    });
    for format in [Output::Claude, Output::Codex, Output::Gemini, Output::Opencode, Output::Aider, Output::Text] {
        let mut turn = Turn::default();
        for shown in lines.iter().filter_map(|(line, is_whole)| turn.read(format, line, *is_whole)) {
            assert!(plain(&shown).chars().all(|letter| !crate::report::is_control(letter) || letter == '\t'));
        }
        assert!(turn.cost.is_none_or(|cost| cost.is_finite() && cost >= 0.0));
        assert!(!done::ends_in(&turn.answer, "DONE", turn.answer.text().as_bytes()), "an echo is no answer");
    }
    let (ticked, all) = done::boxes(&[bytes, b"\n- [ ] more"].concat());
    assert!(ticked < all, "what comes before hides an open box");
}
