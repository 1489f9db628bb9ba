//! A run's log, which is written as JSON lines and split into parts of 10 MB. A loop and all its boxes append to one
//! log.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use policy::Secret;
use rustix::fs::OFlags;
use serde_json::{Value, json};
use sys::disk;
use text::tokens;

use super::{Error, State, failed, make_folder};
use crate::report;

pub const VERSION: u32 = 1;
/// The size at which a part is full. The line that reaches this size is the part's last, so all writers agree on when
/// to move to the next part.
const PART_SIZE: u64 = 10_000_000;
/// How many of the latest parts are kept. The first part is always kept too, because it has the policy.
const PARTS_KEPT: u32 = 9;
/// The limit on the bytes in one string, so that a box can't fill a part with a single line.
const MAX_TEXT: usize = 4096;

/// The location of one run's log.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogLocation {
    /// The run's id. Ids sort by the time at which their runs started.
    pub run: String,
    folder: PathBuf,
}

impl LogLocation {
    /// Chooses the id for a new run, whose log will be in `folder`.
    pub fn new(folder: PathBuf) -> Self {
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let digits: String = now.chars().filter(char::is_ascii_digit).collect();
        let (day, time) = digits.split_at(8);
        Self { run: format!("{day}-{time}-{}", std::process::id()), folder }
    }

    /// Returns the logs in `folder`, oldest first.
    pub fn all_in(folder: &Path) -> Vec<Self> {
        let names = disk::list(folder).unwrap_or_default().into_iter().filter_map(|(name, _)| name.into_string().ok());
        let runs =
            names.filter_map(|name| Some(name.strip_suffix(".jsonl").filter(|run| !run.contains('.'))?.to_owned()));
        let mut places: Vec<Self> = runs.map(|run| Self { run, folder: folder.to_owned() }).collect();
        places.sort();
        places
    }

    pub fn part(&self, number: u32) -> PathBuf {
        self.folder.join(if number == 0 {
            format!("{}.jsonl", self.run)
        } else {
            format!("{}.{number}.jsonl", self.run)
        })
    }

    /// The file with a loop's report.
    pub fn report(&self) -> PathBuf {
        self.folder.join(format!("{}.report", self.run))
    }

    /// The folder with the transcripts of a loop's agents.
    pub fn transcripts(&self) -> PathBuf {
        self.folder.join(format!("{}.transcripts", self.run))
    }

    /// Returns the numbers of the parts that exist, in order.
    pub fn parts(&self) -> Vec<u32> {
        let number = |name: &str| match name.strip_prefix(&self.run)?.strip_suffix(".jsonl")? {
            "" => Some(0),
            rest => rest.strip_prefix('.')?.parse().ok(),
        };
        let mut parts: Vec<u32> = disk::list(&self.folder)
            .unwrap_or_default()
            .iter()
            .filter_map(|(name, _)| number(name.to_str()?))
            .collect();
        parts.sort_unstable();
        parts
    }

    /// Returns the events in one part.
    pub fn events(&self, part: u32) -> impl Iterator<Item = Value> + use<> {
        let lines = File::open(self.part(part)).into_iter().flat_map(|file| BufReader::new(file).lines());
        lines.map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok())
    }

    /// Returns the folder in which the run's first box started. The `start` event has to be searched for, since a loop
    /// writes a few lines before it.
    pub fn start_folder(&self) -> Option<String> {
        self.events(0).find(|event| event["event"] == "start")?["folder"].as_str().map(String::from)
    }

    /// Returns the newest event of this kind, if it is near the end of the log.
    pub fn last_event(&self, kind: &str) -> Option<Value> {
        let (mut file, mut end) = (File::open(self.part(self.parts().pop()?)).ok()?, Vec::new());
        let start = file.metadata().ok()?.len().saturating_sub(64 << 10);
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut end)).ok()?;
        let mut events =
            end.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Value>(line).ok());
        events.find(|event| event["event"] == kind)
    }

    pub fn started_in(&self, folders: &[&Path]) -> bool {
        self.start_folder().is_some_and(|start| folders.iter().any(|it| start == tokens::mask(&it.to_string_lossy())))
    }

    fn open(&self, number: u32) -> io::Result<File> {
        disk::open_file(&self.part(number), OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)
    }
}

pub struct Log {
    pub place: LogLocation,
    secrets: Vec<Secret>,
    /// The current part and its number. It is `None` if nothing is to be written, as after a failure.
    part: Mutex<Option<(File, u32)>>,
}

impl Log {
    pub fn open(place: LogLocation, secrets: Vec<Secret>) -> Result<Self, Error> {
        make_folder(&place.folder)?;
        let file = place.open(0).map_err(failed(&place.folder))?;
        Ok(Self { place, secrets, part: Mutex::new(Some((file, 0))) })
    }

    /// Opens the same log again, for a child process that has closed this one's file.
    pub fn reopen(&self) -> Result<Self, Error> {
        Self::open(self.place.clone(), self.secrets.clone())
    }

    /// Returns a log that discards all its events.
    pub fn unwritten(place: LogLocation) -> Self {
        Self { place, secrets: Vec::new(), part: Mutex::new(None) }
    }

    /// Appends an event, with any secrets masked. `fields` must be a JSON object. A failure to write is reported once,
    /// and does not stop the run.
    pub fn record(&self, event: &str, mut fields: Value) {
        self.mask(&mut fields);
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut line = json!({"version": VERSION, "time": time, "event": event});
        line.as_object_mut().into_iter().zip(fields.as_object_mut()).for_each(|(line, fields)| line.append(fields));
        let mut text = String::new();
        for letter in line.to_string().chars() {
            // JSON does not escape DEL or the control characters above it. Escape them here, or a terminal that showed
            // the log would act on them.
            if report::is_control(letter) {
                text.push_str(&format!("\\u{:04x}", u32::from(letter)))
            } else {
                text.push(letter)
            }
        }
        text.push('\n');
        let mut part = self.part.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Err(cause)) = part.as_mut().map(|part| self.append(part, text.as_bytes())) {
            *part = None;
            report::print(format_args!("cannot write the run's log ({cause}), so it ends here; free some space"));
        }
    }

    fn append(&self, (file, number): &mut (File, u32), line: &[u8]) -> io::Result<()> {
        // Move on to the newest part. Another writer may have advanced by several parts since our last line.
        while file.metadata()?.len() >= PART_SIZE {
            *number = self.place.parts().last().copied().unwrap_or(0).max(*number + 1);
            *file = self.place.open(*number)?;
            let _ =
                number.checked_sub(PARTS_KEPT).filter(|&old| old > 0).map(|old| disk::remove(&self.place.part(old)));
        }
        file.write_all(line)
    }

    /// Replaces the run's secrets, and whatever looks like a token, with `***`.
    pub fn masked(&self, text: &str) -> String {
        let secrets = self.secrets.iter().filter(|secret| secret.is_distinct());
        let text = secrets.fold(text.to_owned(), |text, secret| text.replace(secret.reveal(), "***"));
        // The search takes quadratic time, so a long text is cut into pieces, between words where possible.
        let (mut masked, mut rest) = (String::new(), text.as_str());
        while rest.len() > MAX_TEXT {
            let most = rest.floor_char_boundary(MAX_TEXT);
            let (piece, later) = rest.split_at(rest[..most].rfind(['"', ',', '\\']).map_or(most, |end| end + 1));
            masked.push_str(&tokens::mask(piece));
            rest = later;
        }
        masked + &tokens::mask(rest)
    }

    fn mask(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                // A secret that the cut would split must still be found.
                *text = self.masked(&text[..text.floor_char_boundary(4 * MAX_TEXT)]);
                text.truncate(text.floor_char_boundary(MAX_TEXT));
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.mask(field)),
            _ => {}
        }
    }
}

impl Drop for Log {
    /// Removes the log if it is empty, so that a box that never started leaves none.
    fn drop(&mut self) {
        if disk::stat(&self.place.part(0)).is_ok_and(|stat| stat.st_size == 0) {
            let _ = disk::remove(&self.place.part(0));
        }
    }
}

impl State {
    /// Returns the logs of all projects, oldest first.
    pub fn logs(&self) -> Vec<LogLocation> {
        let mut places: Vec<LogLocation> =
            self.projects().iter().flat_map(|project| LogLocation::all_in(&project.logs())).collect();
        places.sort();
        places
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_first_part_and_its_latest() {
        let temp = tempfile::tempdir().unwrap();
        let log = Log::open(LogLocation::new(temp.path().canonicalize().unwrap()), Vec::new()).unwrap();
        for number in 0..12 {
            log.record("filler", json!({}));
            log.place.open(number).unwrap().set_len(PART_SIZE).unwrap();
        }
        assert_eq!(log.place.parts(), [0, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
    }

    #[test]
    fn the_writers_of_one_log_keep_its_lines_in_order() {
        let temp = tempfile::tempdir().unwrap();
        let place = LogLocation::new(temp.path().canonicalize().unwrap());
        let open = || Log::open(place.clone(), Vec::new()).unwrap();
        let (whole, step) = (open(), open());
        place.open(0).unwrap().set_len(PART_SIZE - 200).unwrap();
        step.record("long", json!({"text": "x".repeat(1000)}));
        step.record("first", json!({}));
        whole.record("second", json!({}));
        open().record("third", json!({}));
        let lines = std::fs::read_to_string(place.part(1)).unwrap();
        let events: Vec<Value> =
            lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["event"].take()).collect();
        assert_eq!(events, ["first", "second", "third"]);
    }
}
