//! These tests run real git for both the user and the box. Whatever it does between `begin` and `finish` is the box's.

use std::process::Command;

use super::*;

const TASKS: &str = ".vscode/tasks.json";
const PRELUDE: &str = r#"set -e
save() { mkdir -p .vscode; printf %s "$1" > .vscode/tasks.json; git add -A; git commit -qm "$1"; }
other() { echo "$1" > other; git add -A; git commit -qm "$1"; }
object() { git rev-parse "$1" | sed 's|..|.git/objects/&/|'; }
"#;

struct Fixture {
    _temp: tempfile::TempDir,
    home: PathBuf,
    root: PathBuf,
}

impl Fixture {
    fn new(script: &str) -> Self {
        Self::with("", script)
    }

    fn with(flags: &str, script: &str) -> Self {
        let temp = tempfile::tempdir().unwrap();
        let home = temp.path().canonicalize().unwrap();
        std::fs::write(home.join(".gitconfig"), "[user]\nname = U\nemail = u@example.com\n").unwrap();
        std::fs::create_dir(home.join("project")).unwrap();
        let fixture = Self { _temp: temp, root: home.join("project"), home };
        fixture.sh(&format!("git init -qb main {flags}; {script}"));
        fixture
    }

    fn sh(&self, script: &str) {
        let mut command = Command::new("sh");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", &self.home);
        command.env("GIT_CONFIG_NOSYSTEM", "1").current_dir(&self.root).args(["-c", &format!("{PRELUDE}{script}")]);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    fn repository(&self) -> Repository {
        Repository::at(&self.root).unwrap()
    }

    fn begin(&self) -> History {
        History::begin(&Records::at(self.home.join("state")), &self.repository())
    }

    fn run(&self, script: &str) -> Vec<NewCommit> {
        let history = self.begin();
        self.sh(script);
        history.finish(&|path| path.starts_with(".vscode"))
    }

    /// Returns the words in `contents` that a new run accepts as content that the user committed.
    fn known(&self, contents: &str) -> String {
        let mut history = self.begin();
        let known = known(&mut history, contents);
        history.finish(&|_| false);
        known
    }
}

fn file(content: &str) -> Blob<'_> {
    Blob { content: content.as_bytes(), is_link: false, is_executable: false }
}

fn known(history: &mut History, contents: &str) -> String {
    let knows = |content: &&str| history.knows(TASKS.as_ref(), file(content), Duration::from_secs(20)).unwrap();
    contents.split(' ').filter(knows).collect::<Vec<_>>().join(" ")
}

#[test]
fn branches_and_tags_are_known_under_both_hashes_packed_or_not() {
    for hash in ["sha1", "sha256"] {
        let fixture = Fixture::with(
            &format!("--object-format={hash}"),
            "save a; git checkout -q --detach; save tag; git tag -am v v1; git checkout -q --detach main; save remote
             git update-ref refs/remotes/o/x HEAD; git checkout -qb side main; save side; git checkout -q main; save b",
        );
        assert_eq!(fixture.known("a b tag side remote never"), "a b tag side");
        assert_eq!(fixture.run("save box; git gc -q").len(), 1);
        assert_eq!(fixture.known("a b tag side remote box"), "a b tag side");
    }
}

#[test]
fn the_kind_must_match() {
    let fixture = Fixture::new("save a; ln -s a link; other x");
    let mut history = fixture.begin();
    let mut knows = |path: &str, blob| history.knows(path.as_ref(), blob, QUERY_TIMEOUT).unwrap();
    assert!(knows(TASKS, file("a")) && !knows(TASKS, Blob { is_executable: true, ..file("a") }));
    assert!(knows("link", Blob { is_link: true, ..file("a") }) && !knows("link", file("a")));
}

#[test]
fn a_commit_on_top_of_a_boxs_does_not_launder_it() {
    let fixture = Fixture::new("save a");
    let new = fixture.run("save box; other x");
    assert_eq!(new.iter().map(|commit| &commit.paths[..]).collect::<Vec<_>>(), [[PathBuf::from(TASKS)]]);
    fixture.sh(&format!("test $(git rev-parse {}) = $(git rev-parse HEAD~1)", new[0].id));
    fixture.sh("other y; git tag top; save b");
    assert_eq!(fixture.known("a box b"), "a b");
    fixture.run("git rev-parse top > .git/shallow; rm -f $(object top~1)");
    assert_eq!(fixture.known("box b"), "b");
}

#[test]
fn commits_of_a_live_or_crashed_run_are_not_the_users() {
    let fixture = Fixture::new("save a");
    let mut live = fixture.begin();
    fixture.sh("save live");
    assert_eq!(known(&mut live, "a live"), "a");
    assert_eq!(fixture.known("a live"), "a");
    fixture.sh("save crashed");
    drop(live);
    drop(fixture.begin());
    assert_eq!(fixture.known("a live crashed"), "a");
    fixture.sh("save b");
    assert_eq!(fixture.known("a live crashed b"), "a b");
}

#[test]
fn commits_left_aside_stay_the_boxs_when_the_user_takes_them() {
    let fixture = Fixture::new("save a; git checkout -q --detach; save fetched; git update-ref refs/remotes/o/u HEAD");
    fixture.sh("git checkout -q main");
    fixture.run(
        "git checkout -q --detach; save dangling; git rev-parse HEAD > ../dangling; git checkout -q main
         for it in one two; do printf $it > .vscode/tasks.json; git stash -q; done
         git checkout -q --detach; save remote; git update-ref refs/remotes/o/x HEAD; git checkout -q main",
    );
    fixture.sh("n=1; for it in $(cat ../dangling) stash@{0} stash@{1} o/x o/u; do git branch $n $it; n=1$n; done");
    assert_eq!(fixture.known("a dangling one two remote fetched"), "a fetched");
}

#[test]
fn a_commit_that_is_hidden_until_a_later_run_is_not_the_users() {
    let fixture = Fixture::new("save a; git branch old");
    fixture.run("save box; other x; mv $(object HEAD) ../hidden; echo $(object HEAD) > ../name");
    fixture.run("mv ../hidden $(cat ../name); git branch parent HEAD~1");
    assert_eq!(fixture.known("a box"), "a");
}

#[test]
fn a_branch_behind_a_link_is_not_overlooked() {
    let fixture = Fixture::new("save a");
    fixture.run("save box; mv .git/refs/heads/main ../main; ln -s $HOME/main .git/refs/heads/main; rm -r .git/logs");
    assert_eq!(fixture.known("a box"), "");
    fixture.sh("rm .git/refs/heads/main; cp ../main .git/refs/heads/main");
    assert_eq!(fixture.known("a box"), "a");
}

#[test]
fn forged_and_replaced_objects_do_not_count() {
    let fixture = Fixture::new("save a; save b");
    let mut history = fixture.begin();
    fixture.sh("save box; git replace HEAD~2 HEAD; cp -f $(object HEAD:.vscode) $(object HEAD~1:.vscode)");
    assert_eq!(known(&mut history, "a box"), "a");
}

#[test]
fn a_reader_that_hangs_knows_nothing() {
    let fixture = Fixture::new("save a");
    let mut history = fixture.begin();
    fixture.sh("save box; mkfifo .git/objects/info/alternates");
    assert_eq!(known(&mut history, "a box"), "");
    history.finish(&|_| false);
    fixture.sh("rm .git/objects/info/alternates");
    assert_eq!(fixture.known("a box"), "a");
}

#[test]
fn shallow_clones_and_alternates_work() {
    for (flags, expected) in [("--depth 1", "b"), ("--shared", "a b")] {
        let mut fixture = Fixture::new("save a; save b; other x");
        let from = if flags == "--shared" { "$PWD" } else { "file://$PWD" };
        fixture.sh(&format!("git clone -q {flags} {from} ../clone"));
        fixture.root = fixture.home.join("clone");
        fixture.run("save box");
        assert_eq!(fixture.known("a b box"), expected);
    }
}

#[test]
fn a_removal_needs_a_head_of_the_users() {
    let fixture = Fixture::new("other x; save a; git worktree add -q --detach ../linked HEAD~1");
    let (main, linked) = (fixture.repository(), Repository::at(&fixture.home.join("linked")).unwrap());
    let mut history = fixture.begin();
    assert!(history.head_lacks(&linked, TASKS.as_ref()) && !history.head_lacks(&main, TASKS.as_ref()));
    assert!(history.changed_since_launch().is_empty());
    fixture.sh("git rm -qr .vscode; other y");
    assert!(!history.head_lacks(&main, TASKS.as_ref()));
    assert_eq!(history.changed_since_launch(), [TASKS, "other"].map(PathBuf::from));
    fixture.sh("git checkout -q HEAD~2");
    assert!(history.head_lacks(&main, TASKS.as_ref()));
}

#[test]
fn a_search_goes_on_where_its_budget_ran_out() {
    let fixture = Fixture::new("save a; save b; save c; save d");
    let mut history = fixture.begin();
    let answers: Vec<_> = (0..30).map(|_| history.knows(TASKS.as_ref(), file("a"), Duration::ZERO)).collect();
    assert_eq!((answers[0], answers[29]), (None, Some(true)));
}

#[test]
fn the_first_commit_may_be_a_boxs() {
    let fixture = Fixture::new("true");
    assert_eq!(fixture.run("save box").len(), 1);
    fixture.sh("save a");
    assert_eq!(fixture.known("box a"), "a");
}

#[test]
#[ignore = "a measurement"]
fn cost_of_a_run_that_moves_no_ref() {
    let fixture = Fixture::new("save a; git branch side; git tag v1");
    let (records, repository) = (Records::at(fixture.home.join("state")), fixture.repository());
    let (mut begins, mut finishes) = (Vec::new(), Vec::new());
    for _ in 0..1001 {
        let started = Instant::now();
        let history = History::begin(&records, &repository);
        let begun = started.elapsed();
        history.finish(&|_| true);
        finishes.push(started.elapsed() - begun);
        begins.push(begun);
    }
    begins.sort();
    finishes.sort();
    println!("median of begin: {:?}, of finish: {:?}", begins[500], finishes[500]);
}
