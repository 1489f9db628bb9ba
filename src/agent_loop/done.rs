//! Whether the work is said to be done.

use super::lines::Tail;

/// A command that only repeats its prompt has not answered.
pub fn ends_in(answer: &Tail, marker: &str, prompt: &[u8]) -> bool {
    let (text, prompt) = (answer.text().trim(), String::from_utf8_lossy(prompt));
    let is_echo = text.ends_with(prompt.trim()) || (answer.is_full() && prompt.trim().ends_with(text));
    !is_echo && text.lines().next_back().map(str::trim) == Some(marker)
}

/// How many of a Markdown plan's boxes are ticked, and how many it has. Those in a block of code are examples.
pub fn boxes(plan: &[u8]) -> (usize, usize) {
    let (mut ticked, mut all, mut fence) = (0, 0, None);
    for line in String::from_utf8_lossy(plan).lines() {
        let line = line.trim_start_matches(['\u{feff}', ' ', '\t', '>']);
        let mark = ["```", "~~~"].into_iter().find(|mark| line.starts_with(mark) && !line[3..].contains("` "));
        if mark.is_some() && (fence.is_none() || fence == mark) {
            fence = fence.xor(mark);
        }
        let item =
            line.trim_start_matches(|letter: char| letter.is_ascii_digit()).strip_prefix(['-', '*', '+', '.', ')']);
        let inside = item.and_then(|item| item.trim_start().strip_prefix('[')?.split_once(']'));
        let inside = inside.filter(|(inside, rest)| inside.chars().count() <= 1 && !rest.starts_with(['(', '[']));
        match inside {
            Some(("x" | "X", _)) if fence.is_none() => (ticked, all) = (ticked + 1, all + 1),
            Some(_) if fence.is_none() => all += 1,
            _ => {}
        }
    }
    // A block that is never closed must not hide what is left to do.
    (ticked, all + usize::from(fence.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_list_has_boxes_and_code_has_none() {
        let plan =
            "# Plan\r\n- [x] a\r\n  * [X] b\n1. [ ] c\n> + [~] d\n- [x](link)\n- [note] e\n```md\n- [ ] f\n```\n[ ] g";
        assert_eq!(boxes(plan.as_bytes()), (2, 4));
        assert_eq!(boxes(b"- [x] a\n```\n- [ ] b"), (1, 2));
    }

    #[test]
    fn the_marker_counts_only_as_the_last_line_of_an_answer() {
        for (text, expected) in
            [("work\n DONE \n\n", true), ("DONE\nmore", false), ("not DONE", false), ("> End with\nDONE\n", false)]
        {
            let mut answer = Tail::default();
            answer.push(text);
            assert_eq!(ends_in(&answer, "DONE", b"End with\nDONE\n"), expected, "{text}");
        }
    }
}
