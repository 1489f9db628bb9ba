//! The fuzz target for the parsers of an agent's output and of its plan.

use proxy::fuzz::same_in_pieces;

use super::checkboxes::Checkboxes;
use super::lines::{LineSplitter, strip_controls};
use super::marker;
use super::output::Turn;
use crate::config::agent::Output;

/// Treats `bytes` as an agent's output in every format, and then as a plan. It panics if a parser breaks a promise.
pub fn output(bytes: &[u8]) {
    let lines = same_in_pieces(bytes, |pieces| {
        let (mut lines, mut found) = (LineSplitter::default(), Vec::new());
        for piece in pieces.chain([&[][..]]) {
            lines.feed(piece, |line, is_whole| found.push((line.to_owned(), is_whole)));
        }
        found
    });
    for format in [Output::Claude, Output::Codex, Output::Gemini, Output::Opencode, Output::Aider, Output::Text] {
        let mut turn = Turn::default();
        for shown in lines.iter().filter_map(|(line, is_whole)| turn.read(format, line, *is_whole)) {
            assert!(strip_controls(&shown).chars().all(|letter| !crate::report::is_control(letter) || letter == '\t'));
        }
        assert!(turn.cost.is_none_or(|cost| cost.is_finite() && cost >= 0.0));
        assert!(!marker::ends_answer(&turn.answer, "DONE", turn.answer.text().as_bytes()), "an echo counted as done");
    }
    let Checkboxes { ticked, total } = Checkboxes::in_plan(&[bytes, b"\n- [ ] more"].concat());
    assert!(ticked < total, "earlier text hides an open checkbox");
}
