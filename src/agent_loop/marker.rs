//! Finds the marker with which an agent says that the work is done.

use super::lines::Tail;

/// Whether the last line of `answer` is `marker`. The prompt usually contains the marker too, and an agent that only
/// echoes the prompt is not done. So the marker does not count if it follows the same line as it does in the prompt.
pub fn ends_answer(answer: &Tail, marker: &str, prompt: &[u8]) -> bool {
    let prompt = String::from_utf8_lossy(prompt);
    let lines = |text| str::lines(text).map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>();
    let (answer, prompt) = (lines(answer.text()), lines(&prompt));
    let [earlier @ .., last] = answer.as_slice() else { return false };
    let is_echoed = |pair: &[&str]| pair[1] == marker && earlier.last().is_some_and(|line| line.ends_with(pair[0]));
    *last == marker && prompt != [marker] && !prompt.windows(2).any(is_echoed)
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(ends_answer(&answer, "DONE", b"End with\nDONE\n"), expected, "{text}");
        }
    }
}
