//! Lays out the menu's pages. All text goes through [`printable`], since much of it comes from the box.

use super::Key;
use crate::report::printable;

/// The user's terminal, while the menu has it.
pub trait Console {
    /// Its columns and rows.
    fn size(&self) -> (usize, usize);
    fn write(&mut self, text: &str);
    /// Waits for a key. Returns `None` if the menu has to close.
    fn next_key(&mut self) -> Option<Key>;
}

/// Each line comes with whether it is highlighted.
pub struct Page(Vec<(String, bool)>);

impl Page {
    /// The chosen row is shown whole, since the end of a host's name is what matters.
    pub fn list(
        (columns, height): (usize, usize),
        rows: &[String],
        chosen: usize,
        answers: &str,
        result: &str,
    ) -> Self {
        let plain = |text: &str| wrap(text, columns).into_iter().map(|line| (line, false));
        let footer: Vec<_> =
            ["", answers, "Up and Down choose   q back to the agent", result].into_iter().flat_map(plain).collect();
        let mut lines: Vec<_> = ["ralph-box", ""].into_iter().flat_map(plain).collect();
        let room = height.saturating_sub(footer.len() + lines.len()).max(1);
        let mut shown = Vec::new();
        for (index, row) in rows.iter().enumerate().skip(chosen.saturating_sub(room / 3)) {
            let parts =
                wrap(row, columns.saturating_sub(2)).into_iter().take(if index == chosen { usize::MAX } else { 1 });
            shown.extend(
                parts.map(|part| (format!("{} {part}", if index == chosen { '>' } else { ' ' }), index == chosen)),
            );
        }
        lines.extend(shown.into_iter().take(room).chain(footer));
        Self(lines)
    }

    pub fn text((columns, height): (usize, usize), title: &str, text: &[String]) -> Vec<Self> {
        let lines: Vec<String> = text.iter().flat_map(|line| wrap(&line.replace('\t', "    "), columns)).collect();
        let parts: Vec<&[String]> = lines.chunks(height.saturating_sub(3).max(1)).collect();
        let page = |(number, part): (usize, &&[String])| {
            let keys = if number + 1 == parts.len() {
                "t trust   d discard   q back"
            } else {
                "Space more   d discard   q back"
            };
            let title = wrap(title, columns).into_iter().take(1).map(|line| (line, true));
            Self(title.chain(part.iter().map(|line| (line.clone(), false))).chain([(keys.into(), true)]).collect())
        };
        parts.iter().enumerate().map(page).collect()
    }

    pub fn show(&self, console: &mut dyn Console) {
        let line =
            |(text, is_highlighted): &(String, bool)| format!("\x1b[{}m{text}\x1b[m", u8::from(*is_highlighted) * 7);
        console.write(&format!("\x1b[H\x1b[J{}", self.0.iter().map(line).collect::<Vec<_>>().join("\r\n")));
    }
}

/// A character that is not ASCII counts as two columns, so that no line is ever too wide.
fn wrap(text: &str, columns: usize) -> Vec<String> {
    let (mut lines, mut line, mut width) = (Vec::new(), String::new(), 0);
    for letter in printable(text).chars() {
        let own = if letter.is_ascii() { 1 } else { 2 };
        if width + own > columns.max(2) {
            lines.push(std::mem::take(&mut line));
            width = 0;
        }
        line.push(letter);
        width += own;
    }
    lines.push(line);
    lines
}
