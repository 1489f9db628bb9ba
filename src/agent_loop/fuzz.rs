//! The fuzz target for the parsers of an agent's output and of its plan.

use proxy::fuzz::same_in_pieces;

use super::lines::{LineSplitter, strip_controls};
use super::marker;
use super::output::Turn;
use super::plan::{Order, Plan};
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
        for until in [Some("DONE"), None] {
            assert!(!marker::is_given(&turn.answer, until, turn.answer.text().as_bytes()), "an echo counted as done");
        }
    }
    if let Ok(plan) = Plan::parse([bytes, b"\n- [ ] more"].concat()) {
        assert!(!plan.checkboxes().are_all_ticked(), "earlier text hides an open checkbox");
    }
    if let Ok(plan) = Plan::parse(bytes.into())
        && let Ok(order) = Order::of(&plan)
    {
        assert!(Plan::parse(plan.with_ticks(&order.by_priority)).is_ok(), "a tick broke the plan");
    }
}
