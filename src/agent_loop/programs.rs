//! Looks for programs in a box before a loop starts, so that a missing one is not found only hours later.

use std::ffi::OsString;

use super::{Error, LoopContext};
use crate::config::Config;
use crate::launch::{self, Job};
use crate::report;
use crate::resolve::{HostEnv, RunRequest, shell};
use crate::supervisor::Role;

/// Prints the position of each argument that is no command.
const SCRIPT: &str = r#"n=0; for name; do command -v -- "$name" >/dev/null || echo $n; n=$((n + 1)); done"#;

/// It is only a warning, since the set-up or the agent may be about to install or write the program.
pub fn warn_of_missing_check(context: &LoopContext<'_>) -> Result<(), Error> {
    let Some(check) = &context.settings.check else { return Ok(()) };
    for program in missing(&context.shell_config, context.host_env, &programs_of(check))? {
        report::print(format_args!(
            "the check needs {}, which the box does not have yet; unless the loop adds it, correct --check or grant its \
             folder with --ro",
            program.display()
        ));
    }
    Ok(())
}

/// A loop in the foreground finds this out by running the agent.
pub fn require_agent(context: &LoopContext<'_>) -> Result<(), Error> {
    let has_set_up = context.shell_config.value(|layer| layer.setup.as_ref()).is_some();
    let program = Vec::from_iter(context.request.command.first().filter(|_| !has_set_up).cloned());
    let missing = missing(&context.agent_config, context.host_env, &program)?;
    missing.first().map_or(Ok(()), |program| Err(Error::NoAgent(program.display().to_string())))
}

fn missing(config: &Config, host_env: &HostEnv, programs: &[OsString]) -> Result<Vec<OsString>, Error> {
    if programs.is_empty() {
        return Ok(Vec::new());
    }
    let request =
        RunRequest { command: [&shell(SCRIPT), &["sh".into()][..], programs].concat(), ..RunRequest::default() };
    let (_, output) = launch::output(&Job { role: Role::HelperJob, ..Job::new(config, host_env, request) })?;
    Ok(String::from_utf8_lossy(&output)
        .lines()
        .filter_map(|line| programs.get(line.parse::<usize>().ok()?).cloned())
        .collect())
}

/// Returns the programs that shell text starts, as far as that is plain to see.
fn programs_of(script: &str) -> Vec<OsString> {
    let plain = script.split(['\'', '"', '`', '$', '(', '{', '\\', '#', '<']).next().unwrap_or_default();
    let commands = plain.split([';', '|', '\n']).flat_map(|part| part.split("&&"));
    let words = commands.filter_map(|command| command.split_whitespace().find(|word| !word.contains('=')));
    // After these, a name may mean something else than it does now.
    let certain =
        words.take_while(|word| !["cd", ".", "source", "export", "case"].contains(word) && !plain.contains("PATH="));
    certain
        .filter(|word| word.chars().all(|it| it.is_alphanumeric() || "/._-+".contains(it)))
        .map(OsString::from)
        .collect()
}

#[test]
fn the_programs_of_a_check_are_found_without_a_guess() {
    for (script, programs) in [
        ("pnpm tset", &["pnpm"][..]),
        ("CI=1 npm test 2>&1 | tail && ./lint; cd web && ./other", &["npm", "tail", "./lint"]),
        ("sh -c 'a; b'", &["sh"]),
        (". .venv/bin/activate && pytest", &[]),
    ] {
        assert_eq!(programs_of(script), programs);
    }
}
