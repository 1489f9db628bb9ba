//! Finds the marker with which an agent says that the work is done.

use super::lines::Tail;

pub const DEFAULT: &str = "<promise>COMPLETE</promise>";

/// Whether `answer` gives the marker. `until` is the user's own marker, which must be the whole of the last line. The
/// default one is too odd to appear by chance, so it may end any line, with or without Markdown's marks around it.
///
/// The prompt usually contains the marker too, and an agent that only echoes the prompt is not done. So a line does not
/// count if the prompt has it beside the same neighbour.
pub fn is_given(answer: &Tail, until: Option<&str>, prompt: &[u8]) -> bool {
    let prompt = String::from_utf8_lossy(prompt);
    let lines = |text| str::lines(text).map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>();
    let (answer, prompt) = (lines(answer.text()), lines(&prompt));
    let has_marker = |line: &str| match until {
        Some(marker) => line == marker,
        None => line.trim_end_matches(['*', '_', '`', ' ']).ends_with(DEFAULT),
    };
    let repeats =
        |at: Option<usize>, original: &str| at.and_then(|at| answer.get(at)).is_some_and(|it| it.ends_with(original));
    let is_echo = |at: usize| {
        (0..prompt.len()).filter(|&from| has_marker(prompt[from]) && repeats(Some(at), prompt[from])).any(|from| {
            match from {
                0 => prompt.get(1).is_none_or(|next| repeats(Some(at + 1), next)),
                _ => repeats(at.checked_sub(1), prompt[from - 1]),
            }
        })
    };
    let first = if until.is_some() { answer.len().saturating_sub(1) } else { 0 };
    (first..answer.len()).any(|at| has_marker(answer[at]) && !is_echo(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(text: &str, until: Option<&str>, prompt: &str) -> bool {
        let mut answer = Tail::default();
        answer.push(text);
        is_given(&answer, until, prompt.as_bytes())
    }

    #[test]
    fn the_users_marker_counts_only_as_the_last_line_of_an_answer() {
        for (text, expected) in [
            ("work\n DONE \n\n", true),
            ("DONE\nmore", false),
            ("not DONE", false),
            ("**DONE**", false),
            ("  End with\n  DONE", false),
            ("DONE", true),
            ("> End with\nDONE\n", false),
        ] {
            assert_eq!(counts(text, Some("DONE"), "End with\nDONE\n"), expected, "{text}");
        }
    }

    #[test]
    fn the_default_marker_may_end_any_line_that_is_no_echo() {
        let with_marker = |text: &str| text.replace('M', DEFAULT);
        for prompt in ["Work.\nThen say:\nM\nThanks.", "When done, say `M`", "M\nis what you say.", "Work.\nSay M"] {
            let prompt = with_marker(prompt);
            for text in ["M", "All done. M", "**M**", "`M`\n\nI changed two files.", "```\nM\n```"] {
                assert!(counts(&with_marker(text), None, &prompt), "{text} after {prompt}");
            }
            for text in [&prompt, "I will say M when done.", "Complete"] {
                assert!(
                    !counts(&if text == prompt { prompt.clone() } else { with_marker(text) }, None, &prompt),
                    "{text}"
                );
            }
        }
    }
}
