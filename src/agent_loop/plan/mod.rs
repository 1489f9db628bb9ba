//! A plan: the list of tasks that a loop works through. It is a Markdown file with checkboxes, or a `prd.json`.

mod markdown;
mod order;
mod prd;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::order::Order;

/// The agent can write the plan, and each task takes far more memory than its text.
const MAX_TASKS: usize = 50_000;
const MAX_TITLE_CHARS: usize = 120;

/// Why a plan can't be used. Each text follows the file's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("it is in UTF-16; save it as UTF-8")]
    Utf16,
    #[error("it is not a valid prd.json: {0}")]
    Json(String),
    #[error("it has no task; write each like `- [ ] the task`, or under `userStories` in a prd.json")]
    Empty,
    #[error("a code fence is never closed, so it may hide tasks")]
    OpenFence,
    #[error("two tasks have the id {0}")]
    DuplicateId(String),
    #[error("{task} depends on {id}, but no task has that id")]
    UnknownId { task: String, id: String },
    #[error("its tasks depend on each other in a cycle: {}", .0.join(" needs "))]
    Cycle(Vec<String>),
    #[error("it has over {0} tasks; split it")]
    TooManyTasks(usize),
    #[error("the task {0} is longer than 64 KiB; move its details to another file")]
    LongTask(String),
}

#[derive(Default)]
pub struct Plan {
    bytes: Vec<u8>,
    pub is_markdown: bool,
    has_open_fence: bool,
    pub tasks: Vec<Task>,
}

#[derive(Default)]
pub struct Task {
    /// Identifies the task even after others have been added to the plan, or removed.
    pub key: String,
    /// What the user calls it: a story's id, or its number in a Markdown plan.
    pub id: String,
    pub title: String,
    /// All that the plan says about it.
    pub text: String,
    /// Its own checkbox, and then those of its steps.
    checkboxes: Vec<Checkbox>,
    /// It waits for the tasks of all lower stages.
    stage: usize,
    depends_on: Vec<String>,
    /// A lower one starts sooner.
    priority: Option<f64>,
}

struct Checkbox {
    is_ticked: bool,
    /// Putting the text in place of these bytes ticks it.
    tick: (Range<usize>, &'static str),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Checkboxes {
    pub ticked: usize,
    pub total: usize,
}

impl Plan {
    pub fn parse(bytes: Vec<u8>) -> Result<Self, Problem> {
        let has_zero = |parity| bytes.iter().skip(parity).step_by(2).take(4).all(|byte| *byte == 0) && bytes.len() >= 4;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || has_zero(0) || has_zero(1) {
            return Err(Problem::Utf16);
        }
        let text = normalized(&bytes);
        let start = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
        let inside_brace = text[start..].trim_start().strip_prefix('{').map(str::trim_start);
        Ok(match inside_brace.is_some_and(|rest| !rest.starts_with(['{', '%'])) {
            true => Self { tasks: prd::tasks(&text, start)?, bytes, ..Self::default() },
            false => {
                let (tasks, has_open_fence) = markdown::tasks(&text, start)?;
                Self { bytes, is_markdown: true, has_open_fence, tasks }
            }
        })
    }

    pub fn checkboxes(&self) -> Checkboxes {
        let all = || self.tasks.iter().flat_map(|task| &task.checkboxes);
        // A fence that is never closed may hide open tasks, so it counts as one itself.
        Checkboxes {
            ticked: all().filter(|it| it.is_ticked).count(),
            total: all().count() + usize::from(self.has_open_fence),
        }
    }

    /// Names what is left to do, in the order in which it should be done.
    pub fn open_titles(&self) -> Vec<String> {
        let mut open: Vec<&Task> = self.tasks.iter().filter(|task| !task.is_ticked()).collect();
        open.sort_by(|one, other| one.rank().total_cmp(&other.rank()));
        let names = open.into_iter().map(|task| self.name_of(task));
        names.chain(self.has_open_fence.then(|| Problem::OpenFence.to_string())).collect()
    }

    pub fn name_of(&self, task: &Task) -> String {
        if self.is_markdown && !task.title.is_empty() {
            task.title.clone()
        } else {
            format!("{}: {}", task.id, task.title)
        }
    }

    pub fn find(&self, key: &str) -> Option<&Task> {
        self.tasks.iter().find(|task| task.key == key)
    }

    /// Returns the plan's file with the tasks at these positions ticked. No other byte changes.
    pub fn with_ticks(&self, positions: &[usize]) -> Vec<u8> {
        let checkboxes =
            positions.iter().filter_map(|position| self.tasks.get(*position)).flat_map(|it| &it.checkboxes);
        let mut ticks: Vec<_> = checkboxes.filter(|it| !it.is_ticked).map(|it| it.tick.clone()).collect();
        ticks.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
        ticks.dedup();
        let mut bytes = self.bytes.clone();
        ticks.into_iter().for_each(|(range, text)| drop(bytes.splice(range, text.bytes())));
        bytes
    }
}

/// Turns lone carriage returns into line feeds, and zero bytes and those that are not UTF-8 into question marks. Every
/// byte keeps its position.
fn normalized(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks().flat_map(|chunk| [chunk.valid().to_owned(), "?".repeat(chunk.invalid().len())]);
    let text: String = chunks.collect();
    text.split("\r\n").map(|part| part.replace('\r', "\n").replace('\0', "?")).collect::<Vec<_>>().join("\r\n")
}

fn title_of(text: &str) -> String {
    crate::report::printable(&text.split_whitespace().collect::<Vec<_>>().join(" "))
        .chars()
        .take(MAX_TITLE_CHARS)
        .collect()
}

impl Task {
    pub fn is_ticked(&self) -> bool {
        self.checkboxes.iter().all(|checkbox| checkbox.is_ticked)
    }

    /// Whether an agent has ticked it since it was `earlier`. Ticking its own checkbox is enough.
    pub fn is_ticked_since(&self, earlier: &Self) -> bool {
        let own = |task: &Self| task.checkboxes.first().is_some_and(|checkbox| checkbox.is_ticked);
        self.is_ticked() || (own(self) && !own(earlier))
    }

    fn rank(&self) -> f64 {
        self.priority.unwrap_or(f64::INFINITY)
    }
}

impl Checkboxes {
    /// A plan with no checkboxes is never finished.
    pub fn are_all_ticked(self) -> bool {
        self.total > 0 && self.ticked == self.total
    }

    /// Formats a number of checkboxes for a message.
    pub fn format_count(count: usize) -> String {
        format!("{count} {}", if count == 1 { "checkbox" } else { "checkboxes" })
    }
}

impl fmt::Display for Checkboxes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} of {} ticked", self.ticked, Self::format_count(self.total))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tick_changes_no_other_byte() {
        for (before, after) in [
            (
                &b"\xef\xbb\xbf- [ ] a\r- [] caf\xe9\r  - [~] step\r"[..],
                &b"\xef\xbb\xbf- [ ] a\r- [x] caf\xe9\r  - [x] step\r"[..],
            ),
            (
                b"\xef\xbb\xbf{\"userStories\": [{\"id\": 1},\r\n\t{\"id\": 2, \"passes\" : false }]}",
                b"\xef\xbb\xbf{\"userStories\": [{\"id\": 1},\r\n\t{\"id\": 2, \"passes\" : true }]}",
            ),
            (br#"{"userStories":[{"id":1},{"id":2}]}"#, br#"{"userStories":[{"id":1},{"passes": true, "id":2}]}"#),
        ] {
            assert_eq!(Plan::parse(before.to_vec()).unwrap().with_ticks(&[1, 1]), after);
        }
    }

    #[test]
    fn utf16_is_named_with_or_without_its_mark() {
        for bytes in [&b"\xff\xfe-\0 \0[\0"[..], b"\xfe\xff\0-", b"-\0 \0[\0 \0]\0", b"\0-\0 \0[\0 "] {
            assert_eq!(Plan::parse(bytes.to_vec()).err(), Some(Problem::Utf16));
        }
    }
}
