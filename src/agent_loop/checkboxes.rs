//! Counts the checkboxes in a Markdown plan.
//!
//! Missing an open checkbox would end the loop with work left to do, so this accepts more than GitHub's task lists do.
//! A checkbox may start any line, list item, heading or table cell, and any mark but `x`, as in `[~]`, leaves it open.
//! Checkboxes in fenced code blocks are samples, and don't count.

use std::fmt;

#[derive(Clone, Copy, Default)]
pub struct Checkboxes {
    pub ticked: usize,
    pub total: usize,
}

impl Checkboxes {
    pub fn in_plan(plan: &[u8]) -> Self {
        let plan = String::from_utf8_lossy(plan);
        let (mut found, mut open_fence) = (Self::default(), None);
        for line in plan.split_inclusive('\n') {
            let text = without_prefix(line);
            let (fence, rest) = text.split_at(text.len() - text.trim_start_matches(['`', '~']).len());
            match open_fence {
                Some(opening) if fence.starts_with(opening) && rest.trim().is_empty() => open_fence = None,
                Some(_) => {}
                None if (fence.starts_with("```") && !rest.contains('`')) || fence.starts_with("~~~") => {
                    open_fence = Some(fence);
                }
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
}
