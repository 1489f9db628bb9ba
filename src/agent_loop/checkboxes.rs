//! Counts the checkboxes in a Markdown plan.
//!
//! Missing an open checkbox would end the loop with work left to do, so this accepts more than GitHub's task lists do.
//! A checkbox may start any line, list item, heading or table cell, and any mark but `x`, as in `[~]`, leaves it open.
//! Checkboxes in code blocks are samples, and don't count.

use std::fmt;
use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

/// The agent can write the plan, and it is parsed outside any box. The Markdown parser needs up to 64 times the text's
/// size in memory, and its time grows with the depth of nesting times the number of lines. So both are limited.
const MAX_PARSED_BYTES: usize = 256 << 10;
const MAX_LINE_PREFIX_BYTES: usize = 256;

#[derive(Clone, Copy, Default)]
pub struct Checkboxes {
    pub ticked: usize,
    pub total: usize,
}

impl Checkboxes {
    pub fn in_plan(plan: &[u8]) -> Self {
        let plan = String::from_utf8_lossy(plan);
        let plan = plan.trim_start_matches('\u{feff}');
        let mut indented_code = indented_code_blocks(plan).into_iter().peekable();
        let (mut found, mut open_fence, mut line_end) = (Self::default(), None, 0);
        for line in plan.split_inclusive('\n') {
            line_end += line.len();
            let text = without_prefix(line);
            let text_start = line_end - text.len();
            while indented_code.next_if(|block| block.end <= text_start).is_some() {}
            // Fences are matched here and not by the parser. In CommonMark a closing fence that is indented too far
            // does not close its block, and that slip would hide every task after it.
            let (fence, rest) = text.split_at(text.len() - text.trim_start_matches(['`', '~']).len());
            match open_fence {
                Some(opening) if fence.starts_with(opening) && rest.trim().is_empty() => open_fence = None,
                Some(_) => {}
                None if (fence.starts_with("```") && !rest.contains('`')) || fence.starts_with("~~~") => {
                    open_fence = Some(fence);
                }
                None if indented_code.peek().is_some_and(|block| block.contains(&text_start)) => {}
                None => found.add_line(text),
            }
        }
        // A fence that is never closed may hide open tasks, so it counts as one itself.
        found.total += usize::from(open_fence.is_some());
        found
    }

    /// A plan with no checkboxes is never finished.
    pub fn are_all_ticked(self) -> bool {
        self.total > 0 && self.ticked == self.total
    }

    /// Formats a number of checkboxes for a message.
    pub fn format_count(count: usize) -> String {
        format!("{count} {}", if count == 1 { "checkbox" } else { "checkboxes" })
    }

    /// Counts the checkbox at the start of `text`, or at the start of each cell if it is a table row.
    fn add_line(&mut self, text: &str) {
        let cells = text.split('|').take(if text.starts_with('|') { usize::MAX } else { 1 });
        for (mark, rest) in cells.filter_map(|cell| cell.trim_start().strip_prefix('[')?.split_once(']')) {
            let is_link = rest.starts_with(['(', '[', ':']);
            if mark.chars().count() <= 1 && !is_link {
                self.ticked += usize::from(mark.eq_ignore_ascii_case("x"));
                self.total += 1;
            }
        }
    }
}

impl fmt::Display for Checkboxes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} of {} ticked", self.ticked, Self::format_count(self.total))
    }
}

/// Returns the byte ranges of the indented code blocks, in order. It takes a CommonMark parser to tell them from nested
/// lists. Beyond the limits above no block is found, so samples count as tasks and no task is missed.
fn indented_code_blocks(plan: &str) -> Vec<Range<usize>> {
    let start = &plan[..plan.floor_char_boundary(MAX_PARSED_BYTES)];
    if start.split(['\r', '\n']).any(|line| line.len() - without_prefix(line).len() > MAX_LINE_PREFIX_BYTES) {
        return Vec::new();
    }
    let is_indented_code = |event: &Event<'_>| matches!(event, Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)));
    Parser::new(start).into_offset_iter().filter(|(event, _)| is_indented_code(event)).map(|(_, range)| range).collect()
}

/// Strips the indentation, and the markers of lists, block quotes and headings.
fn without_prefix(line: &str) -> &str {
    line.trim_start_matches(|letter: char| {
        letter.is_whitespace() || letter.is_ascii_digit() || "\u{feff}>#-*+.)".contains(letter)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(plan: &str) -> (usize, usize) {
        let Checkboxes { ticked, total } = Checkboxes::in_plan(plan.as_bytes());
        (ticked, total)
    }

    #[test]
    fn every_kind_of_list_has_checkboxes_and_fenced_code_has_none() {
        let plan =
            "# Plan\r\n- [x] a\r\n  * [X] b\n1. [ ] c\n> + [~] d\n- [x](link)\n- [note] e\n```md\n- [ ] f\n```\n[ ] g";
        assert_eq!(count(plan), (2, 5));
        for open in [
            "```a```\n- [ ] b\n```c```",
            "- ```sh\n  a\n  ```\n- [ ] b",
            "```\na\n    ```\n- [ ] b",
            "```\n- [ ] b",
            "## [ ] b",
            "- - [ ] b",
            "| b | [ ] |",
        ] {
            assert_eq!(count(&format!("- [x] a\n{open}")), (1, 2), "{open}");
        }
    }

    #[test]
    fn a_sample_in_indented_code_does_not_count() {
        for plan in [
            "Write tasks like this:\n\n    - [ ] sample\n\n    - [x] sample\n\n- [x] a",
            "# Format\r\n\t- [ ] sample\r\n- [x] a\r\n",
            "- [x] a\n\n      - [ ] sample",
            ">     [ ] sample\n\n- [x] a",
        ] {
            assert_eq!(count(plan), (1, 1), "{plan}");
        }
    }

    #[test]
    fn an_indented_task_that_is_not_code_counts() {
        for plan in [
            "- [x] a\n    - [ ] b",
            "- [x] a\n\n    - [ ] b",
            "\u{feff}- [x] a\n\n\t- [ ] b",
            "1. Stage\n\n    - [x] a\n\n        - [ ] b",
            "Tasks:\n    - [x] a\n    - [ ] b",
            "<details>\n    - [x] a\n    - [ ] b\n</details>",
        ] {
            assert_eq!(count(plan), (1, 2), "{plan}");
        }
    }

    #[test]
    fn beyond_the_parsers_limits_samples_count_and_no_task_is_missed() {
        let end = "\n\nText\n\n    - [ ] sample\n\n- [ ] a";
        assert_eq!(count(end), (0, 1));
        assert_eq!(count(&("x".repeat(MAX_PARSED_BYTES) + end)), (0, 2));
        // The parser would take many seconds over this one.
        assert_eq!(count(&(">".repeat(80_000) + &"x\n".repeat(80_000) + end)), (0, 2));
    }
}
