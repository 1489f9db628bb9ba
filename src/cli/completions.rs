//! `ralph-box completions`.

use std::io::Write;

use clap::{Command, CommandFactory, ValueEnum};
use clap_complete::Shell;

use super::{allow, clean, diff, doctor, init, log, looping, policy, ps, run, stop, trust, undo, why};

/// Prints the completions for a shell, or the manual page.
#[derive(clap::Parser)]
#[command(name = "ralph-box completions")]
pub struct Arguments {
    #[arg(value_name = "SHELL")]
    kind: Kind,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Bash,
    Zsh,
    Fish,
    Man,
}

pub fn run(arguments: &Arguments) -> u8 {
    let (mut command, mut text) = (whole(), Vec::new());
    let mut complete = |shell| clap_complete::generate(shell, &mut command, "ralph-box", &mut text);
    match arguments.kind {
        Kind::Bash => {
            complete(Shell::Bash);
            // clap_complete takes the dash in our name for a subcommand's in some places, and not in others.
            text = String::from_utf8_lossy(&text).replace("ralph__subcmd__box", "ralph__box").into();
        }
        Kind::Zsh => complete(Shell::Zsh),
        Kind::Fish => complete(Shell::Fish),
        Kind::Man => text = manual(command).unwrap_or_default(),
    }
    u8::from(std::io::stdout().write_all(&text).is_err())
}

/// A launch parses only its own part of this.
fn whole() -> Command {
    let subcommands = [
        looping::Arguments::command(),
        diff::Arguments::command(),
        undo::Arguments::command(),
        init::Arguments::command(),
        trust::Arguments::command(),
        why::Arguments::command(),
        policy::Arguments::command(),
        ps::Arguments::command(),
        log::Arguments::command(),
        allow::Arguments::command(),
        stop::Arguments::command(),
        clean::Arguments::command(),
        doctor::Arguments::command(),
        Command::new("srt").about("Takes the command line and settings of srt"),
        Arguments::command(),
    ];
    let shorten = |command: Command| {
        let name = command.get_name().trim_start_matches("ralph-box ").to_owned();
        command.name(&*name.leak())
    };
    run::Arguments::command().disable_help_subcommand(true).subcommands(subcommands.map(shorten))
}

/// One page, with a section for each subcommand that lists the options of its own.
fn manual(command: Command) -> std::io::Result<Vec<u8>> {
    let (mut page, top) = (Vec::new(), clap_mangen::Man::new(command.clone()));
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    top.render_options_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        let is_shared = |option: &clap::Arg| command.get_arguments().any(|top| top.get_id() == option.get_id());
        let own = subcommand.clone().mut_args(|option| if is_shared(&option) { option.hide(true) } else { option });
        let (man, mut body) = (clap_mangen::Man::new(own.disable_help_flag(true)), Vec::new());
        man.render_description_section(&mut body)?;
        man.render_options_section(&mut body)?;
        writeln!(page, ".SH RALPH-BOX {}", subcommand.get_name().to_uppercase())?;
        let mut lines = body.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.starts_with(b".SH"));
        lines.try_for_each(|line| page.write_all(line))?;
    }
    let statuses = include_str!("help.txt").rsplit("Exit status: ").next().unwrap_or_default();
    writeln!(page, ".SH EXIT STATUS\n{statuses}\n.SH SEE ALSO\nThe manual, in docs/ of the release.")?;
    Ok(page)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_subcommand_is_completed_and_in_the_help() {
        let whole = super::whole();
        for name in super::super::RESERVED.split(' ') {
            assert!(whole.find_subcommand(name).is_some(), "{name}");
            assert!(include_str!("help.txt").contains(&format!("\n  {name} ")), "{name}");
        }
        whole.debug_assert();
    }
}
