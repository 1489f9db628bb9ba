//! A model that evaluates a profile as Seatbelt is reported to. It tests our understanding of Seatbelt, not macOS.

use std::collections::{BTreeSet, HashMap};
use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use super::Profile;
use super::path_table::DATA_VOLUME;

/// The operations that `(deny default)` leaves allowed.
const OPEN_BY_DEFAULT: [&str; 6] =
    ["file-clone", "file-link", "file-map-executable", "iokit-get-properties", "nvram*", "process-info*"];

#[derive(Debug)]
enum Form {
    Word(String),
    List(Vec<Form>),
}

impl Form {
    fn word(&self) -> Option<&str> {
        if let Self::Word(word) = self { Some(word) } else { None }
    }

    fn list(&self) -> Option<&[Self]> {
        if let Self::List(list) = self { Some(list) } else { None }
    }
}

fn read(text: &mut Peekable<Chars<'_>>) -> Vec<Form> {
    let mut forms = Vec::new();
    while let Some(next) = text.next() {
        match next {
            ')' => break,
            '(' => forms.push(Form::List(read(text))),
            ';' => while text.next_if(|&next| next != '\n').is_some() {},
            '"' => forms.push(Form::Word(text.by_ref().take_while(|&next| next != '"').collect())),
            ' ' | '\n' => {}
            first => {
                let rest = std::iter::from_fn(|| text.next_if(|next| !" \n()".contains(*next)));
                forms.push(Form::Word([first].into_iter().chain(rest).collect()));
            }
        }
    }
    forms
}

pub struct Model {
    forms: Vec<Form>,
    parameters: HashMap<String, String>,
}

impl Model {
    pub fn new(profile: &Profile) -> Self {
        let parameters = profile.parameters.iter().map(|(key, value)| (key.clone(), value.to_string_lossy().into()));
        Self { forms: read(&mut profile.text.chars().peekable()), parameters: parameters.collect() }
    }

    /// Reads what `ralph-box policy --seatbelt` prints. No value there may need more escaping than a backslash.
    pub fn of_printed(text: &str) -> Self {
        let parameter = |line: &str| {
            let (key, value) = line.strip_prefix("; ")?.split_once(" = \"")?;
            Some((key.into(), value.strip_suffix('"')?.replace(r"\\", r"\").into()))
        };
        Self::new(&Profile { text: text.into(), parameters: text.lines().map_while(parameter).collect() })
    }

    /// Returns the bytes of the values that each rule names.
    pub fn rule_sizes(&self) -> Vec<usize> {
        let size = |filter: &Form| self.parameters.get(filter.list()?.get(1)?.word()?).map(String::len);
        self.rules().map(|(_, rest)| rest.iter().filter_map(size).sum()).collect()
    }

    /// `subject` is a path or a name, or a socket's end such as `remote tcp localhost:80`.
    pub fn allows(&self, operation: &str, subject: &str) -> bool {
        let covers = |named: &str| named.strip_suffix('*').is_some_and(|start| operation.starts_with(start));
        let names_it = |named: &str| named == operation;
        let last = |is_meant: &dyn Fn(&str) -> bool| {
            self.rules().rev().find_map(|(allows, rest)| {
                let mut filters =
                    rest.iter().filter_map(Form::list).filter(|it| it[0].word() != Some("with")).peekable();
                let applies = rest.iter().filter_map(Form::word).any(is_meant)
                    && (filters.peek().is_none() || filters.any(|filter| self.matches(filter, subject)));
                applies.then_some(allows)
            })
        };
        let is_open = || OPEN_BY_DEFAULT.iter().any(|open| names_it(open) || covers(open));
        last(&names_it)
            .or_else(|| last(&covers))
            .or_else(|| is_open().then_some(true))
            .unwrap_or_else(|| last(&|named| named == "default").unwrap_or(true))
    }

    /// The kinds of filter in the rules that allow `operation`. A rule without one counts as `any`.
    pub fn filters_allowing(&self, operation: &str) -> BTreeSet<&str> {
        let mut kinds = BTreeSet::new();
        for (_, rest) in
            self.rules().filter(|(allows, rest)| *allows && rest.iter().any(|form| form.word() == Some(operation)))
        {
            let own: Vec<&str> = rest.iter().filter_map(|form| form.list()?[0].word()).collect();
            kinds.extend(if own.is_empty() { vec!["any"] } else { own });
        }
        kinds
    }

    fn rules(&self) -> impl DoubleEndedIterator<Item = (bool, &[Form])> {
        self.forms.iter().filter_map(|form| match form.list()? {
            [Form::Word(action), rest @ ..] if action == "allow" || action == "deny" => Some((action == "allow", rest)),
            _ => None,
        })
    }

    fn value<'a>(&'a self, form: &'a Form) -> &'a str {
        match form {
            Form::Word(word) => word,
            Form::List(param) => &self.parameters[self.value(&param[1])],
        }
    }

    fn matches(&self, filter: &[Form], subject: &str) -> bool {
        let argument = || self.value(&filter[1]);
        let parameter = || self.parameters[argument()].as_str();
        let spellings = || [parameter().to_owned(), format!("{DATA_VOLUME}{}", parameter())];
        match filter[0].word().unwrap() {
            "literal" | "path-literal" | "global-name" | "local-name" | "ipc-posix-name" | "sysctl-name" | "target" => {
                subject == argument()
            }
            "sysctl-name-prefix" | "ipc-posix-name-prefix" => subject.starts_with(argument()),
            "subpath" => Path::new(subject).starts_with(argument()),
            "regex" => is_match(argument(), subject),
            "box-entry" => spellings().iter().any(|path| subject == path),
            "box-tree" => spellings().iter().any(|path| Path::new(subject).starts_with(path)),
            "box-any-case" => is_match(parameter(), subject),
            "require-all" => filter[1..].iter().all(|part| self.matches(part.list().unwrap(), subject)),
            "ioctl-command" => subject == "TIOCSTI",
            "extension" | "xpc-service-name-prefix" => false,
            end @ ("local" | "remote") => {
                subject.strip_prefix(&format!("{end} {} ", argument())).is_some_and(|address| match &filter[2] {
                    Form::List(path) => self.matches(path, address),
                    Form::Word(own) => own.strip_suffix('*').map_or(address == own, |host| address.starts_with(host)),
                })
            }
            unknown => panic!("the model has no filter {unknown}"),
        }
    }
}

/// Matches the subset of regular expressions that profiles use. Any other unescaped operator fails the test.
fn is_match(pattern: &str, text: &str) -> bool {
    matches_start(pattern.strip_prefix('^').unwrap().as_bytes(), text.as_bytes())
}

fn matches_start(pattern: &[u8], text: &[u8]) -> bool {
    let find = |wanted: u8| pattern.iter().position(|&byte| byte == wanted).unwrap();
    let (set, rest) = match pattern {
        [] => return true,
        [b'$'] => return text.is_empty(),
        [b'(', ..] => {
            let (group, rest) = (&pattern[1..find(b')')], &pattern[find(b')') + 1..]);
            let (skipped, rest) = rest.strip_prefix(b"?").map_or((None, rest), |rest| (Some(&[][..]), rest));
            let mut choices = group.split(|&byte| byte == b'|').chain(skipped);
            return choices.any(|choice| matches_start(&[choice, rest].concat(), text));
        }
        [b'[', ..] => (&pattern[1..find(b']')], &pattern[find(b']') + 1..]),
        [b'\\', ..] => pattern[1..].split_at(1),
        [byte, ..] if b"^$.|?*+)]{}".contains(byte) => panic!("a bare {}", *byte as char),
        _ => pattern.split_at(1),
    };
    let Some((first, text)) = text.split_first() else { return false };
    let in_set = set.contains(first) || set.windows(3).any(|to| to[1] == b'-' && (to[0]..=to[2]).contains(first));
    in_set
        && match rest.strip_prefix(b"+") {
            Some(rest) => matches_start(rest, text) || matches_start(pattern, text),
            None => matches_start(rest, text),
        }
}
