//! The README and docs/ say what the product does.

use std::fs;

use crate::looping::DONE;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        the_readmes_commands_work,
        the_loop_can_be_tried_with_no_agent,
    }
    [] => {
        every_example_of_configuration_parses,
        completions_and_the_manual_page_know_the_flags,
    }
};

macro_rules! pages {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../docs/", $name, ".md")))),*] };
}

const README: &str = include_str!("../../README.md");
const PAGES: &[(&str, &str)] = &pages![
    "agents",
    "architecture",
    "benchmarks",
    "checkpoints",
    "command-line",
    "configuration",
    "files",
    "git",
    "guards",
    "limits",
    "loop",
    "network",
    "platforms",
    "recipes",
    "record",
    "secrets",
    "services",
    "srt",
    "stacks",
    "state"
];

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

fn the_readmes_commands_work() {
    let result = format!(r#"{{"type":"result","result":"{DONE}","total_cost_usd":1}}"#);
    write_program("~/bin/claude", &format!("echo turn >>turns; echo '{result}'"));
    write_program("job", "cat ~/data/file || cat /home/tester/data/file");
    for (path, text) in [("PROMPT.md", "Work."), ("PLAN.md", "- [ ] one"), ("~/data/file", "the data")] {
        write(path, text);
    }
    let commands = blocks(README, "sh").into_iter().flat_map(str::lines).filter(|line| line.starts_with("ralph-box"));
    let script = commands.collect::<Vec<_>>().join("\n");
    let run = host(&format!("PATH=~/bin:$(dirname {BINARY}):$PATH\n{script}"));
    run.shows("Done: ").shows("the data").shows("held");
    assert_eq!(read("turns"), "turn");
}

fn the_loop_can_be_tried_with_no_agent() {
    let mut examples = PAGES.iter().flat_map(|(_, page)| blocks(page, "sh"));
    let example = examples.find(|example| example.contains(">PROMPT.md")).unwrap();
    host(&format!("PATH=$(dirname {BINARY}):$PATH\n{example}")).shows("Done: ");
    assert_eq!(read("notes").lines().count(), 1);
}

fn every_example_of_configuration_parses() {
    for line in README.lines().filter_map(|line| line.strip_prefix("| [")?.split_once("(docs/")) {
        assert!(PAGES.iter().any(|(name, _)| line.1.starts_with(&format!("{name}.md)"))), "{line:?} is not read here");
    }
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
