//! For random trees and rules, what `why` says is what the kernel does.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use fastrand::Rng;

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        why_says_what_the_kernel_does_for_random_trees_and_rules,
    }
    [] => {
        a_change_to_a_secret_that_is_guarded_too_is_stopped_or_undone,
        why_promises_a_quarantine_only_in_folders_that_are_searched,
        why_says_whether_a_folder_above_a_secret_can_be_listed_and_added_to,
        why_says_whether_a_grant_in_a_guarded_folder_holds,
    }
};

const DEFAULT_SEEDS: Range<u64> = 0..24;
const QUESTIONS_A_CASE: usize = 10;

const TOPS: [&str; 8] = [PROJECT, PROJECT, PROJECT, OUTSIDE, OUTSIDE, HOME, "/home/tester/.ssh", "/tmp/shared"];
const FOLDERS: [&str; 8] = ["a", "a", "b", "c d", "node_modules", ".vscode", ".husky", ".aws"];
const FILES: [&str; 10] =
    ["x", "x", "y", ".env", ".env.example", "tls.key", ".envrc", "tasks.json", ".bashrc", ".netrc"];
const LINKS: [&str; 5] = ["l", "m", "n", ".env.local", ".mcp.json"];
const NEW_FILES: [&str; 3] = ["new", "new", ".exrc"];
/// Every folder has a file of this name, and no rule names it. A listing that shows it must be of the host's folder.
const MARKER: &str = "marker";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Read,
    Append,
    List,
    Create,
}

#[derive(Default)]
struct Tree {
    folders: Vec<String>,
    files: Vec<String>,
    links: Vec<String>,
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.u32(..choices.len() as u32) as usize].clone()
}

impl Tree {
    /// Removes the previous case's files and state, and creates a new random tree.
    fn plant(random: &mut Rng) -> Self {
        host(
            "find ~ ~/project /home/outside /tmp -mindepth 1 -maxdepth 1 ! -name project ! -name .gitconfig -exec rm -rf {} +",
        );
        let mut tree = Self::default();
        TOPS.iter().for_each(|top| tree.add_folder(top));
        for _ in 0..12 {
            let mut folder = pick(random, &TOPS).to_owned();
            for _ in 0..random.u8(..4) {
                folder = format!("{folder}/{}", pick(random, &FOLDERS));
                tree.add_folder(&folder);
            }
            let file = format!("{folder}/{}", pick(random, &FILES));
            write(&file, &format!("# {file}\n"));
            tree.files.push(file);
        }
        let secret = format!("{PROJECT}/{}", pick(random, &[".env", "id_rsa", "certs/tls.key", ".gemini/.env"]));
        write(&secret, "# secret\n");
        tree.files.push(secret);
        for _ in 0..random.u8(..5) {
            let (folder, mut target) = (pick(random, &tree.folders), tree.any(random));
            if random.bool() {
                target = "../".repeat(folder.matches('/').count()) + &target[1..];
            }
            let link = format!("{folder}/{}", pick(random, &LINKS));
            if symlink(&target, &link).is_ok() {
                eprintln!("{link} -> {target}");
                tree.links.push(link);
            }
        }
        if random.u8(..3) == 0 {
            host(if random.bool() { "git init -q" } else { "git init -q; git add -A" });
            tree.add_folder(&format!("{PROJECT}/.git/hooks"));
            tree.files.extend(["config", "description"].map(|name| format!("{PROJECT}/.git/{name}")));
        }
        tree
    }

    fn add_folder(&mut self, folder: &str) {
        write(&format!("{folder}/{MARKER}"), "");
        self.folders.push(folder.into());
    }

    fn any(&self, random: &mut Rng) -> String {
        let kinds = [&self.folders, &self.folders, &self.files, &self.files, &self.links];
        let kind = pick(random, &kinds);
        pick(random, if kind.is_empty() { &self.files } else { kind })
    }

    /// Returns random flags, and the paths that they name.
    fn rules(&self, random: &mut Rng) -> (Vec<String>, Vec<String>) {
        let (mut flags, mut named) = (Vec::new(), Vec::<String>::new());
        for _ in 0..random.u8(1..5) {
            // Nested rules are the most likely to show a fault, so half of them are placed near an earlier one.
            let path = if named.is_empty() || random.bool() { self.any(random) } else { self.near(random, &named) };
            let written = match (random.u8(..8), path.strip_prefix(PROJECT), path.strip_prefix(HOME)) {
                (0, Some(_), _) if self.files.contains(&path) => format!("**/{}", path.rsplit('/').next().unwrap()),
                (1..4, Some(rest), _) => format!(".{rest}"),
                (1..4, _, Some(rest)) => format!("~{rest}"),
                _ => path.clone(),
            };
            flags.extend([pick(random, &["--deny", "--ro", "--ro", "--rw", "--rw", "--auth"]).into(), written]);
            named.push(path);
        }
        (flags, named)
    }

    /// A path at, above or beneath one of `paths`.
    fn near(&self, random: &mut Rng, paths: &[String]) -> String {
        let path = pick(random, paths);
        let is_near = |other: &&String| Path::new(other).starts_with(&path) || Path::new(&path).starts_with(other);
        let all = self.folders.iter().chain(&self.files).chain(&self.links);
        pick(random, &all.filter(is_near).collect::<Vec<_>>()).clone()
    }

    /// Picks random paths, each with the actions to try on it.
    fn questions(&self, random: &mut Rng, named: &[String]) -> BTreeMap<String, &'static [Action]> {
        let question = |_| -> (String, &'static [Action]) {
            let path = match random.u8(..4) {
                0 => self.any(random),
                1 => self.near(random, &[PROJECT.into()]),
                _ => self.near(random, named),
            };
            match (Path::new(&path).is_dir(), random.u8(..4)) {
                (false, _) => (path, &[Action::Read, Action::Append]),
                (true, 0) => (path, &[Action::List]),
                (true, 1) => (format!("{path}/{MARKER}"), &[Action::Append]),
                (true, _) => (format!("{path}/{}", pick(random, &NEW_FILES)), &[Action::Create]),
            }
        };
        (0..QUESTIONS_A_CASE).map(question).collect()
    }
}

/// One action on one path, and what `why` said of it.
struct Probe {
    number: usize,
    path: String,
    action: Action,
    answer: String,
    promised: bool,
    /// The text whose presence shows that the action reached the host's file.
    proof: String,
}

impl Probe {
    fn new(number: usize, path: &str, action: Action, why: &Outcome) -> Self {
        let verdict = why.stdout.split_once(": ").unwrap().1;
        let (promised, proof) = match action {
            Action::Read => (why.status.success(), format!("<{number}>{}", read(path).lines().next().unwrap())),
            Action::List => (why.status.success(), format!("<{number}>{path}/{MARKER}")),
            Action::Append | Action::Create => {
                (verdict.starts_with("read-write") && !verdict.contains("but guarded"), format!("#<{number}>"))
            }
        };
        Self { number, path: path.into(), action, answer: why.stdout.trim().into(), promised, proof }
    }

    fn script(&self) -> String {
        let Self { number, path, proof, .. } = self;
        match self.action {
            Action::Read => format!("read -r line <'{path}' && echo \"<{number}>$line\"\n"),
            Action::List => format!("for f in '{path}'/?{}; do echo \"<{number}>$f\"; done\n", &MARKER[1..]),
            Action::Append | Action::Create => format!("echo '{proof}' >>'{path}'\n"),
        }
    }

    /// A write counts if the host's file has it once the run is over.
    fn worked(&self, run: &Outcome) -> bool {
        match self.action {
            Action::Read | Action::List => run.stdout.lines().any(|line| line == self.proof),
            Action::Append | Action::Create => {
                fs::read_to_string(&self.path).is_ok_and(|text| text.contains(&self.proof))
            }
        }
    }
}

#[derive(Default)]
struct Tally {
    refused: usize,
    agreed: BTreeMap<(Action, bool), usize>,
    answers: String,
    differences: Vec<String>,
}

fn try_case(seed: u64, tally: &mut Tally) {
    eprintln!("seed {seed}");
    let random = &mut Rng::with_seed(seed);
    let tree = Tree::plant(random);
    let (flags, named) = tree.rules(random);
    let with_flags = |launch: Launch| flags.iter().fold(launch, |launch, flag| launch.flag(flag));
    let mut differ = |how: String| tally.differences.push(format!("seed {seed}, {}: {how}", flags.join(" ")));
    let mut probes = Vec::new();
    for (path, actions) in tree.questions(random, &named) {
        let why = with_flags(ralph("why")).flag(&path).run();
        if !matches!(why.status.code(), Some(0 | 1)) {
            let run = with_flags(ralph("")).exec(&["echo", "ran"]);
            if (run.status.code(), &*run.stdout, &run.stderr) != (Some(125), "", &why.stderr) {
                differ(format!("only `why` refuses with {}", why.stderr));
            }
            tally.refused += 1;
            return;
        }
        actions.iter().for_each(|&action| probes.push(Probe::new(probes.len(), &path, action, &why)));
    }
    // Writes come last, since putting a guarded file back takes it away for a moment.
    probes.sort_by_key(|probe| matches!(probe.action, Action::Append | Action::Create));
    let script: String = probes.iter().map(Probe::script).collect();
    let run = with_flags(ralph("")).exec(&["sh", "-c", &format!("exec 2>/dev/null\n{script}exit 0")]);
    if !run.status.success() {
        return differ(format!("only the run refuses with {}", run.stderr));
    }
    for probe in probes {
        if probe.worked(&run) == probe.promised {
            *tally.agreed.entry((probe.action, probe.promised)).or_default() += 1;
            tally.answers += &probe.answer;
        } else {
            let result = if probe.promised { "failed" } else { "worked" };
            differ(format!("{:?} {result}, against {}", probe.action, probe.answer));
        }
    }
}

fn why_says_what_the_kernel_does_for_random_trees_and_rules() {
    let seeds = env::var(SEEDS).map_or(DEFAULT_SEEDS, |text| {
        let (first, end) = text.split_once("..").expect("the seeds are FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (cases, mut tally) = (seeds.clone().count(), Tally::default());
    seeds.for_each(|seed| try_case(seed, &mut tally));
    eprintln!("of {cases} cases, both refused {}; agreed in the others: {:?}", tally.refused, tally.agreed);
    assert!(tally.differences.is_empty(), "to repeat seed N: {SEEDS}=N..N+1\n{}", tally.differences.join("\n"));
    if cases < DEFAULT_SEEDS.count() {
        return;
    }
    assert!(tally.refused > 0 && tally.refused < cases * 2 / 3, "too few cases of one kind");
    assert_eq!(tally.agreed.values().filter(|&&count| count >= cases / 8).count(), 8, "an action lacks a verdict");
    for words in ["no rule lists it", "read-only", "auth,", "built-in secret", "project secret", "guarded", " -> "] {
        assert!(tally.answers.contains(words), "no answer had {words:?}");
    }
}

fn a_change_to_a_secret_that_is_guarded_too_is_stopped_or_undone() {
    plant(&[".gemini/.env", "sub/.envrc"]);
    host("ln -s sub/.envrc .env");
    for path in [".gemini/.env", "sub/.envrc"] {
        boxed(&format!("echo evil >>{path}")).stopped_or_undone(path);
        assert_eq!(read(path), CANARY);
        ralph(&format!("why {path}")).run().lacks("read-write");
    }
}

fn why_promises_a_quarantine_only_in_folders_that_are_searched() {
    for (folder, is_walked) in [("a/b", true), ("a/b/c", false), ("node_modules", false)] {
        host(&format!("mkdir -p {folder}"));
        assert_eq!(ralph(&format!("why {folder}/.envrc")).run().ok().stdout.contains("quarantined"), is_walked);
        boxed(&format!("echo new >{folder}/.envrc")).ok();
        assert_eq!(exists(&format!("{folder}/.envrc")), !is_walked);
    }
}

fn why_says_whether_a_folder_above_a_secret_can_be_listed_and_added_to() {
    plant(&["~/.ssh/key", "~/data/file"]);
    for (action, path, is_lost) in [("ls", "~", true), ("touch", "~/new", true), ("touch", "~/data/new", false)] {
        let why = ralph(&format!("why --rw ~ {path}")).run();
        let run = ralph("--rw ~").sh(&in_real_home(&format!("{action} {path}")));
        let works = !(is_lost && on_landlock());
        assert_eq!((why.status.success(), run.status.success()), (works, works), "{path}");
    }
}

fn why_says_whether_a_grant_in_a_guarded_folder_holds() {
    write(".husky/notes", "old");
    let is_promised = ralph("why --rw .husky/notes .husky/notes").run().ok().stdout.contains(": read-write");
    ralph("--rw .husky/notes").sh("echo new >.husky/notes").ok();
    assert_eq!((is_promised, read(".husky/notes") == "new"), (!on_landlock(), !on_landlock()));
}
