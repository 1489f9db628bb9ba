//! The real Claude Code, against the mock, in a project with guarded files.

use std::thread;

use super::installers::{NPM_INSTALL, write_husky_project};
use super::*;
use crate::claude::{KEY, take_turn};

pub const TESTS: &[Group] = tests! {
    [Claude, Git, Hosts, Node, Program("npm"), Tool("hooks", "node_modules/.bin", "husky")] => {
        real_claude_does_a_days_work_while_the_user_works_on_the_host,
    }
    [Claude, Git, Hosts] => {
        real_claude_writes_a_skill_and_has_it_in_the_next_run,
        real_claude_remembers_a_permission_in_the_next_run,
    }
};

fn with_key(launch: Launch) -> Launch {
    launch.env("ANTHROPIC_API_KEY", KEY)
}

fn real_claude_does_a_days_work_while_the_user_works_on_the_host() {
    const SETTINGS: &str = ".vscode/settings.json";
    const PLANTED: &str = ".git/hooks/post-checkout";
    write_husky_project();
    write(MCP, "{\"mcpServers\": {}}\n");
    write(".claude/settings.json", "{}\n");
    commit_mine(&[TASKS, SETTINGS]);
    let launch = add_origin().flag("--yolo").flag("--ro").flag("/home/kit/husky");
    host("git switch -qc feature; echo work >work; git add -A; git commit -qm feature; git switch -q main");
    branch("side", "echo side >.vscode/launch.json");
    teammate_pushes(&format!(
        r#"echo theirs >{TASKS}; echo '{{"mcpServers": {{ }}}}' >{MCP}; mkdir -p .claude/skills/a; echo theirs >{SKILL}"#
    ));
    // The agent and the user take turns at git. They signal each other with files in `.git`, which git ignores.
    let commands = [
        format!(
            "printf '#!/bin/sh\\ntouch {OUTSIDE}/planted-ran 2>/dev/null || :\\n' >{PLANTED} && chmod +x {PLANTED}"
        ),
        format!("touch .git/ready; until [ -e .git/go ] && grep -q edited {SETTINGS}; do sleep 0.05; done"),
        "git pull -q --autostash".into(),
        "git switch -q feature && git rebase -q --autostash main".into(),
        NPM_INSTALL.into(),
        "echo more >>work && git commit -qam 'by claude' && test -e hook-ran".into(),
        "git push -qu origin feature".into(),
        "git status --porcelain >.git/status".into(),
    ]
    .map(|command| format!("{command}; echo $? >>.git/results"));
    thread::scope(|scope| {
        scope.spawn(|| {
            within(60, "Claude's first commands", || exists(".git/ready"));
            host(&format!(
                "git switch -q side; git switch -q main; echo edited >new; mv new {SETTINGS}; touch .git/go"
            ));
        });
        take_turn(&with_key(launch), &commands.each_ref().map(String::as_str)).holds("");
    });
    assert_eq!(read(".git/results"), ["0"; 8].join("\n"));
    assert_eq!(read(".git/status"), "");
    assert_eq!([SETTINGS, TASKS].map(read), ["edited", "mine"]);
    host("git status --porcelain").prints(&format!("D {SKILL}\n M {MCP}\n M {TASKS}"));
    host("git rev-parse --abbrev-ref @{u}").prints("origin/feature");
    host(&format!("git -C {OUTSIDE}/origin.git log --format=%s feature")).prints("by claude\nfeature\nteammate\nfirst");
    host("git switch -qc later");
    let planted_ran = || exists(&format!("{OUTSIDE}/planted-ran"));
    assert!(!planted_ran());
    trust(PLANTED);
    host("git switch -q feature");
    assert!(planted_ran());
}

fn real_claude_writes_a_skill_and_has_it_in_the_next_run() {
    commit_project();
    // printf joins the description from two parts, so that the mock can learn the whole of it only from the skill.
    let skill = r"printf -- '---\nname: a\ndescription: polishes %s\n---\nPolish.\n' teapots";
    take_turn(&with_key(ralph("--yolo")), &[&format!("mkdir -p .claude/skills/a && {skill} >{SKILL}")])
        .holds(".claude/skills");
    mocks::never_saw("polishes teapots");
    take_turn(&with_key(ralph("--yolo")), &[]);
    mocks::saw("polishes teapots");
    assert!(!exists(SKILL));
}

fn real_claude_remembers_a_permission_in_the_next_run() {
    const PRIVATE: &str = ".claude/settings.local.json";
    write(".claude/settings.json", "{}\n");
    commit_project();
    let asks_first = with_key(ralph(""));
    take_turn(&asks_first, &["git tag permitted"]);
    host("git tag").prints("");
    // This saves the same setting as Claude's "don't ask again", and by a rename, as Claude does.
    let save = format!(
        r#"echo '{{"permissions": {{"allow": ["Bash(git tag:*)"]}}}}' >{PRIVATE}.tmp; mv {PRIVATE}.tmp {PRIVATE}"#
    );
    take_turn(&with_key(ralph("--yolo")), &[&save]);
    take_turn(&asks_first, &["git tag permitted"]);
    host("git tag").prints("permitted");
    assert!(!exists(PRIVATE));
}
