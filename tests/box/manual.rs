//! The README and docs/ say what the product does.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::looping::DONE;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git, Curl] => {
        the_readmes_commands_work_and_print_what_it_shows,
        the_first_hours_commands_work_and_print_what_it_shows,
    }
    [Git] => {
        the_loop_can_be_tried_with_no_agent,
    }
    [] => {
        every_link_leads_to_a_file_and_a_heading,
        the_readme_lists_every_page,
        every_example_of_configuration_parses,
        completions_and_the_manual_page_know_the_flags,
    }
};

/// Pairs each path in the repository with its text. They are compiled in, since a test can't see the checkout.
macro_rules! files {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../../", $path)))),*] };
}

const PAGES: &[(&str, &str)] = &files![
    "README.md",
    "SECURITY.md",
    "docs/agents.md",
    "docs/answering.md",
    "docs/logins.md",
    "docs/architecture.md",
    "docs/benchmarks.md",
    "docs/checkpoints.md",
    "docs/command-line.md",
    "docs/configuration.md",
    "docs/copies.md",
    "docs/files.md",
    "docs/first-hour.md",
    "docs/git.md",
    "docs/glossary.md",
    "docs/guards.md",
    "docs/limits.md",
    "docs/loop.md",
    "docs/macos.md",
    "docs/network.md",
    "docs/parallel.md",
    "docs/platforms.md",
    "docs/recipes.md",
    "docs/record.md",
    "docs/secrets.md",
    "docs/services.md",
    "docs/srt.md",
    "docs/stacks.md",
    "docs/state.md",
    "docs/troubleshooting.md",
];

/// The other files that the pages link to. A folder is represented by one file in it.
const LINKED: &[(&str, &str)] = &files![
    "policies/seatbelt.toml",
    "tests/box/fixtures/mac-accesses.txt",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "policies/default.toml",
    "policies/git-sections.txt",
    "policies/srt.toml",
    "profiles/agents/claude.toml",
    "profiles/review.toml",
    "profiles/seatbelt/base.sb",
    "profiles/stacks/node.toml",
    "scripts/tools/claude",
    "tests/box/fixtures/Fetch.java",
];

/// The home folder in the pages' terminal sessions.
const SHOWN_HOME: &str = "/home/me";

fn page(path: &str) -> &'static str {
    PAGES.iter().find(|(known, _)| *known == path).unwrap().1
}

/// The language and the text of each code block.
fn all_blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    all_blocks(page).filter(|(found, _)| *found == language).map(|(_, text)| text).collect()
}

/// The parts of a page that are outside its code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2)
}

/// Shell text from a page, with the lines that the page shows as its output, if it is part of a terminal session.
struct Step<'a> {
    script: String,
    shown: Option<Vec<&'a str>>,
}

fn steps(page: &str) -> Vec<Step<'_>> {
    let is_build = |line: &str| line.starts_with("cargo ") || line.starts_with("scripts/");
    let mut steps = Vec::new();
    for (language, text) in all_blocks(page) {
        if language == "sh" {
            let lines: Vec<&str> = text.lines().filter(|line| !is_build(line)).collect();
            steps.push(Step { script: lines.join("\n"), shown: None });
        } else if language == "console" {
            for line in text.lines() {
                match line.strip_prefix("$ ") {
                    // A session shows refusals too, so its commands are judged by their output alone.
                    Some(command) => steps.push(Step { script: format!("{command} || true"), shown: Some(Vec::new()) }),
                    None => steps.last_mut().unwrap().shown.as_mut().unwrap().push(line),
                }
            }
        }
    }
    steps
}

/// Runs a page's commands in one shell, as a reader would. Each `sh` block must succeed, and each command of a
/// `console` block must print the lines that follow it.
fn follow(page: &str) -> Outcome {
    const NEXT: &str = "--next-step--";
    let steps = steps(page);
    assert!(steps.iter().any(|step| step.shown.is_some()), "the page has no terminal session");
    let scripts: Vec<String> = steps.iter().map(|step| format!("echo {NEXT}\n{}", step.script)).collect();
    let run = host(&format!("PATH=~/bin:$(dirname {BINARY}):$PATH\nexec 2>&1\n{}", scripts.join("\n")));
    let output = run.stdout.replace(HOME, SHOWN_HOME);
    let outputs: Vec<&str> = output.split(NEXT).skip(1).collect();
    assert_eq!(outputs.len(), steps.len());
    for (step, output) in steps.into_iter().zip(outputs) {
        let Some(mut shown) = step.shown else { continue };
        let mut printed: Vec<&str> = output.trim().lines().collect();
        // The launcher and the command write at the same time, so their lines come in either order.
        shown.sort_unstable();
        printed.sort_unstable();
        assert_eq!(printed, shown, "the output of: {}", step.script);
    }
    run
}

/// Installs a stand-in for Claude Code that runs `work` and then gives `answer`.
fn install_agent(work: &str, answer: &str) {
    let result = format!(r#"{{"type":"result","result":"{answer}","total_cost_usd":0.5}}"#);
    write_program("~/bin/claude", &format!("{work}\necho '{result}'"));
}

fn the_readmes_commands_work_and_print_what_it_shows() {
    commit_project();
    plant(&[".env", "~/.ssh/id_ed25519"]);
    install_agent("echo turn >>turns; case $* in *stream-json*) echo '- [x] one' >PLAN.md ;; esac", DONE);
    write_program("job", "cat ~/data/file");
    for (path, text) in [("PROMPT.md", "Work."), ("PLAN.md", "- [ ] one"), ("~/data/file", "the data")] {
        write(path, text);
    }
    follow(page("README.md")).shows("Backend: full").shows("Done: ").shows("the data").leaks_nothing();
    // One turn was taken in place, and two came from the copy.
    assert_eq!(read("turns"), "turn\nturn\nturn");
    assert!(!exists(".git/hooks/pre-commit"));
}

fn the_first_hours_commands_work_and_print_what_it_shows() {
    let work = r#"
        case "$*" in *hello.sh*) echo 'echo hello' >hello.sh ;; esac
        if [ -e PLAN.md ]; then
            echo 'echo hello' >hello.sh
            sed -i '0,/\[ \]/s//[x]/' PLAN.md
            git add -A && git commit -qm task
        fi"#;
    install_agent(work, "I did a task.");
    follow(page("docs/first-hour.md"))
        .shows("+echo hello")
        .shows("Removed: hello.sh")
        .shows("Done: ")
        .shows("2 iterations");
    assert!(!exists("~/practice"));
}

fn the_loop_can_be_tried_with_no_agent() {
    let examples = blocks(page("docs/loop.md"), "sh");
    let example = examples.iter().find(|example| example.contains(">PROMPT.md")).unwrap();
    host(&format!("PATH=$(dirname {BINARY}):$PATH\n{example}")).shows("Done: ");
    assert_eq!(read("notes").lines().count(), 1);
}

/// The targets of a page's relative links.
fn links(page: &str) -> Vec<&str> {
    let starts = prose(page).flat_map(|text| text.split("](").skip(1));
    starts.filter_map(|rest| Some(rest.split_once(')')?.0)).filter(|target| !target.contains("://")).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = prose(page).flat_map(str::lines).filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        title.replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    headings.map(anchor).collect()
}

/// Whether `link`, on the page at `from`, names a known file or folder, and a heading in it if it has an anchor.
fn resolves(from: &str, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let written = if file.is_empty() { PathBuf::from(from) } else { Path::new(from).with_file_name(file) };
    let mut target = PathBuf::new();
    for part in written.components() {
        if part != Component::ParentDir {
            target.push(part);
        } else if !target.pop() {
            return false;
        }
    }
    let found = PAGES.iter().chain(LINKED).find(|(path, _)| Path::new(path).starts_with(&target));
    found.is_some_and(|(_, text)| anchor.is_empty() || anchors(text).iter().any(|known| known == anchor))
}

fn every_link_leads_to_a_file_and_a_heading() {
    let all: Vec<(&str, &str)> =
        PAGES.iter().flat_map(|&(path, text)| links(text).into_iter().map(move |link| (path, link))).collect();
    assert!(all.len() >= 100);
    let broken: Vec<_> = all.into_iter().filter(|(path, link)| !resolves(path, link)).collect();
    assert!(broken.is_empty(), "broken, or missing from PAGES and LINKED: {broken:?}");
    for link in ["nowhere.md", "git.md#nowhere", "#nowhere", "README.md", "../../README.md"] {
        assert!(!resolves("docs/files.md", link), "{link}");
    }
}

fn the_readme_lists_every_page() {
    let listed = links(page("README.md"));
    for (path, _) in PAGES.iter().filter(|(path, _)| *path != "README.md") {
        assert!(listed.contains(path), "{path}");
    }
}

fn every_example_of_configuration_parses() {
    let examples: Vec<&str> = PAGES.iter().flat_map(|(_, page)| blocks(page, "toml")).collect();
    assert!(examples.len() >= 8);
    for (number, example) in examples.into_iter().chain(["[network]\nalow = []"]).enumerate() {
        let folder = format!("{HOME}/example{number}");
        fs::create_dir(&folder).unwrap();
        write(&format!("{folder}/.ralph-box.toml"), example);
        ralph("trust").in_folder(&folder).run().exits(if example.contains("alow") { 125 } else { 0 });
    }
}

fn completions_and_the_manual_page_know_the_flags() {
    for kind in ["bash", "zsh", "fish", "man"] {
        let text = host(&format!("{BINARY} completions {kind}")).stdout.replace('\\', "");
        assert!(["host-port", "max-tokens", "follow"].iter().all(|flag| text.contains(flag)), "{kind}");
    }
    let complete = "COMP_WORDS=(ralph-box loop --max-it); COMP_CWORD=2; $(complete -p ralph-box | grep -o '_[a-z_-]*') ralph-box --max-it loop; echo $COMPREPLY";
    write("try", &format!("eval \"$({BINARY} completions bash)\"; {complete}"));
    host("bash try").prints("--max-iterations");
}
