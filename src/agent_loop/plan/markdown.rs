//! Finds the tasks in a Markdown plan.
//!
//! Missing an open checkbox would end the loop with work left to do, so this accepts more than GitHub's task lists do.
//! A checkbox may start any line, list item, heading or table cell, and any mark but `x`, as in `[~]`, leaves it open.
//! Checkboxes in code blocks and comments are samples, and don't count.

use std::collections::HashMap;
use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

use super::{Checkbox, MAX_TASKS, Problem, Task, title_of};

/// The agent can write the plan, and it is parsed outside any box. The Markdown parser needs up to 64 times the text's
/// size in memory, and its time grows with the depth of nesting times the number of lines. So both are limited.
const MAX_PARSED_BYTES: usize = 256 << 10;
const MAX_LINE_PREFIX_BYTES: usize = 256;

/// Groups lines into tasks. A task has its checkbox's line and what is indented beneath it, and each heading starts a
/// new stage.
#[derive(Default)]
struct Outline {
    tasks: Vec<Task>,
    stage: usize,
    /// While the last task can still grow: the indentation of its line, or `None` if that is a heading.
    open: Option<Option<usize>>,
    follows_blank: bool,
    /// How many tasks have had each title.
    titles: HashMap<String, usize>,
}

/// Returns the tasks, and whether a code fence is left open. The Markdown begins at the byte `start` of `plan`.
pub fn tasks(plan: &str, start: usize) -> Result<(Vec<Task>, bool), Problem> {
    let plan = &plan[start..];
    let (code, comments) = samples(plan);
    let (mut code, mut comments) = (code.into_iter().peekable(), comments.into_iter().peekable());
    let (mut outline, mut open_fence, mut line_end) = (Outline::default(), None, 0);
    for line in plan.split_inclusive('\n') {
        line_end += line.len();
        let text = without_prefix(line);
        let text_start = line_end - text.len();
        let [is_code, is_comment] = [&mut code, &mut comments].map(|ranges| {
            while ranges.next_if(|range| range.end <= text_start).is_some() {}
            ranges.peek().is_some_and(|range| range.contains(&text_start))
        });
        // Fences are matched here and not by the parser. In CommonMark a closing fence that is indented too far does
        // not close its block, and that slip would hide every task after it.
        let (fence, rest) = text.split_at(text.len() - text.trim_start_matches(['`', '~']).len());
        match open_fence {
            Some(opening) if fence.starts_with(opening) && rest.trim().is_empty() => open_fence = None,
            Some(_) => {}
            None if is_comment => {}
            None if (fence.starts_with("```") && !rest.contains('`')) || fence.starts_with("~~~") => {
                open_fence = Some(fence)
            }
            None if is_code => {}
            None => outline.read(line, text, start + text_start),
        }
        outline.keep(line);
        if outline.tasks.len() > MAX_TASKS {
            return Err(Problem::TooManyTasks(MAX_TASKS));
        }
    }
    Ok((outline.tasks, open_fence.is_some()))
}

impl Outline {
    /// `text` is `line` without its prefix, and starts at the byte `offset` of the plan.
    fn read(&mut self, line: &str, text: &str, offset: usize) {
        let unindented = line.trim_start_matches([' ', '\t', '>']);
        let indent = line[..line.len() - unindented.len()].chars().map(|it| if it == '\t' { 4 } else { 1 }).sum();
        let (checkboxes, title) = checkboxes(text, offset);
        let is_heading = unindented.starts_with('#') && unindented.trim_start_matches('#').starts_with([' ', '\t']);
        let is_underline = !self.follows_blank
            && self.open.is_none()
            && ['=', '-']
                .iter()
                .any(|mark| unindented.starts_with(*mark) && unindented.trim_end().chars().all(|it| it == *mark));
        let is_beneath = match self.open {
            Some(Some(own)) => indent > own || (checkboxes.is_empty() && !is_heading && !self.follows_blank),
            Some(None) => !is_heading,
            None => false,
        };
        match self.tasks.last_mut().filter(|_| is_beneath || unindented.trim().is_empty()) {
            Some(task) => task.checkboxes.extend(checkboxes),
            None => {
                self.stage += usize::from(is_heading || is_underline);
                self.open = (!checkboxes.is_empty()).then_some((!is_heading).then_some(indent));
                if !checkboxes.is_empty() {
                    self.add(title_of(&title), checkboxes);
                }
            }
        }
    }

    fn add(&mut self, title: String, checkboxes: Vec<Checkbox>) {
        let repeats = self.titles.entry(title.clone()).or_default();
        *repeats += 1;
        let (key, id) = (format!("{title} ({repeats})"), (self.tasks.len() + 1).to_string());
        self.tasks.push(Task { key, id, title, checkboxes, stage: self.stage, ..Task::default() });
    }

    fn keep(&mut self, line: &str) {
        self.follows_blank = line.trim().is_empty();
        self.tasks.last_mut().filter(|_| self.open.is_some()).into_iter().for_each(|task| task.text.push_str(line));
    }
}

/// Finds the checkbox at the start of `text`, or at the start of each cell if it is a table row. It also returns the rest
/// of the text.
fn checkboxes(text: &str, mut offset: usize) -> (Vec<Checkbox>, String) {
    let (mut found, mut words) = (Vec::new(), Vec::new());
    for cell in text.splitn(if text.starts_with('|') { usize::MAX } else { 1 }, '|') {
        let parts = cell.trim_start().strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let is_checkbox = |(mark, rest): &(&str, &str)| mark.chars().count() <= 1 && !rest.starts_with(['(', '[', ':']);
        match parts.filter(is_checkbox) {
            Some((mark, rest)) => {
                let end = offset + cell.len() - rest.len() - 1;
                found.push(Checkbox { is_ticked: mark.eq_ignore_ascii_case("x"), tick: (end - mark.len()..end, "x") });
                words.push(rest);
            }
            None => words.push(cell),
        }
        offset += cell.len() + 1;
    }
    (found, words.join(" "))
}

/// Returns the byte ranges of the indented code blocks and of the comments, each in order. It takes a CommonMark parser
/// to tell the former from nested lists. Beyond the limits above none is found, so samples count as tasks and no task is
/// missed.
fn samples(plan: &str) -> (Vec<Range<usize>>, Vec<Range<usize>>) {
    let (start, mut code, mut comments) = (&plan[..plan.floor_char_boundary(MAX_PARSED_BYTES)], Vec::new(), Vec::new());
    if start.split(['\r', '\n']).any(|line| line.len() - without_prefix(line).len() > MAX_LINE_PREFIX_BYTES) {
        return (code, comments);
    }
    for (event, range) in Parser::new(start).into_offset_iter() {
        match event {
            Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)) => code.push(range),
            // A comment that is never closed hides nothing.
            Event::Start(Tag::HtmlBlock) | Event::InlineHtml(_) => {
                let mut from = range.start;
                while let Some(opening) = start[from..range.end].find("<!--").map(|at| from + at)
                    && let Some(length) = start[opening..range.end].find("-->")
                {
                    from = opening + length + "-->".len();
                    comments.push(opening..from);
                }
            }
            _ => {}
        }
    }
    (code, comments)
}

/// Strips the indentation, and the markers of lists, block quotes and headings.
fn without_prefix(line: &str) -> &str {
    line.trim_start_matches(|letter: char| {
        letter.is_whitespace() || letter.is_ascii_digit() || "\u{feff}>#-*+.)".contains(letter)
    })
}

#[cfg(test)]
mod tests {
    use super::super::Plan;
    use super::*;

    fn count(plan: &str) -> (usize, usize) {
        let checkboxes = Plan::parse(plan.into()).unwrap().checkboxes();
        (checkboxes.ticked, checkboxes.total)
    }

    #[test]
    fn a_task_has_its_steps_and_notes_and_each_heading_starts_a_stage() {
        let plan = "# One\n- [ ] a\n  more\n  - [x] step\n\n  ```\n  # code\n  ```\n- [ ] a\n\nProse.\n\nTwo\n---\n\
            | b | [x] |\n| c | [ ] |\n## [ ] d\nHow.\n- [ ] step\n";
        let tasks = Plan::parse(plan.into()).unwrap().tasks;
        let found: Vec<_> =
            tasks.iter().map(|it| (it.key.as_str(), it.stage, it.text.trim().lines().count())).collect();
        assert_eq!(found, [("a (1)", 1, 7), ("a (2)", 1, 1), ("b (1)", 2, 1), ("c (1)", 2, 1), ("d (1)", 3, 3)]);
    }

    #[test]
    fn comments_hide_samples_and_every_line_ending_ends_a_line() {
        for plan in [
            "<!--\n- [ ] sample\n\n```\n-->\n- [x] a\n- [ ] b",
            "- [x] a <!-- like:\n  [ ] sample -->\n- [ ] b",
            "- [x] a\n<!-- never closed\n- [ ] b",
            "- [x] `<!--`\n- [ ] `-->`",
            "# Plan\r\r    - [ ] sample\r\r- [x] a\r- [ ] b\r",
        ] {
            assert_eq!(count(plan), (1, 2), "{plan}");
        }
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
