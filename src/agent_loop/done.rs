//! Whether the work is said to be done.

use super::lines::Tail;

/// A command that only repeats its prompt, or the end of it, has not answered.
pub fn ends_in(answer: &Tail, marker: &str, prompt: &[u8]) -> bool {
    let prompt = String::from_utf8_lossy(prompt);
    let lines = |text| str::lines(text).map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>();
    let (said, asked) = (lines(answer.text()), lines(&prompt));
    let [earlier @ .., last] = said.as_slice() else { return false };
    let repeats = |pair: &[&str]| pair[1] == marker && earlier.last().is_some_and(|line| line.ends_with(pair[0]));
    *last == marker && asked != [marker] && !asked.windows(2).any(repeats)
}

/// How many of a Markdown plan's boxes are ticked, and how many it has. Those in a block of code are examples.
pub fn boxes(plan: &[u8]) -> (usize, usize) {
    let (plan, mut ticked, mut all) = (String::from_utf8_lossy(plan), 0, 0);
    let mut fence: Option<&str> = None;
    for line in plan.lines().map(after_markers) {
        let (mark, rest) = line.split_at(line.len() - line.trim_start_matches(['`', '~']).len());
        match fence {
            Some(opener) => fence = fence.filter(|_| !mark.starts_with(opener) || !rest.trim().is_empty()),
            None if (mark.starts_with("```") && !rest.contains('`')) || mark.starts_with("~~~") => fence = Some(mark),
            None => {
                let cells = line.split('|').take(if line.starts_with('|') { usize::MAX } else { 1 });
                let starts = cells.filter_map(|cell| cell.trim_start().strip_prefix('[')?.split_once(']'));
                for (inside, _) in
                    starts.filter(|(inside, rest)| inside.chars().count() <= 1 && !rest.starts_with(['(', '[', ':']))
                {
                    (ticked, all) = (ticked + usize::from(inside.eq_ignore_ascii_case("x")), all + 1);
                }
            }
        }
    }
    // A block that is never closed must not hide what is left to do.
    (ticked, all + usize::from(fence.is_some()))
}

pub fn is_ticked(boxes: Option<(usize, usize)>) -> bool {
    boxes.is_some_and(|(ticked, all)| all > 0 && ticked == all)
}

/// Without the marks of lists, quotations and headings.
fn after_markers(line: &str) -> &str {
    line.trim_start_matches(|letter: char| {
        letter.is_whitespace() || letter.is_ascii_digit() || "\u{feff}>#-*+.)".contains(letter)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_list_has_boxes_and_code_has_none() {
        let plan =
            "# Plan\r\n- [x] a\r\n  * [X] b\n1. [ ] c\n> + [~] d\n- [x](link)\n- [note] e\n```md\n- [ ] f\n```\n[ ] g";
        assert_eq!(boxes(plan.as_bytes()), (2, 5));
        for open in
            ["```a```\n- [ ] b\n```c```", "- ```sh\n  a\n  ```\n- [ ] b", "## [ ] b", "- - [ ] b", "| b | [ ] |"]
        {
            assert_eq!(boxes(format!("- [x] a\n{open}").as_bytes()), (1, 2), "{open}");
        }
        assert_eq!(boxes(b"- [x] a\n```\n- [ ] b"), (1, 2));
    }

    #[test]
    fn the_marker_counts_only_as_the_last_line_of_an_answer() {
        for (text, expected) in [
            ("work\n DONE \n\n", true),
            ("DONE\nmore", false),
            ("not DONE", false),
            ("  End with\n  DONE", false),
            ("DONE", true),
            ("> End with\nDONE\n", false),
        ] {
            let mut answer = Tail::default();
            answer.push(text);
            assert_eq!(ends_in(&answer, "DONE", b"End with\nDONE\n"), expected, "{text}");
        }
    }
}
