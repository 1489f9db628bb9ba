//! `ralph-box completions`.

use std::io::Write;

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command, CommandFactory, ValueEnum};
use clap_complete::Shell;

use super::{allow, clean, diff, doctor, help, init, log, looping, policy, ps, run, stop, trust, undo, why};
use crate::config;
use crate::resolve::HostEnv;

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
    let mut text = Vec::new();
    let mut complete = |shell| clap_complete::generate(shell, &mut with_choices(whole()), "ralph-box", &mut text);
    match arguments.kind {
        Kind::Bash => {
            complete(Shell::Bash);
            // clap_complete takes the dash in our name for a subcommand's in some places, and not in others.
            text = String::from_utf8_lossy(&text).replace("ralph__subcmd__box", "ralph__box").into();
        }
        Kind::Zsh => complete(Shell::Zsh),
        Kind::Fish => complete(Shell::Fish),
        Kind::Man => text = manual(whole()).unwrap_or_default(),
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
        help::Arguments::command(),
    ];
    let shorten = |command: Command| {
        let name = command.get_name().trim_start_matches("ralph-box ").to_owned();
        command.name(&*name.leak())
    };
    run::Arguments::command().disable_help_subcommand(true).subcommands(subcommands.map(shorten))
}

/// Lists the values to offer for `--profile` and `help`. The commands that really parse a command line don't get these
/// lists, so they accept any name, and a launch does not have to read the folder of profiles.
fn with_choices(command: Command) -> Command {
    let user_folder = HostEnv::read().ok().map(|host_env| host_env.config_paths().user);
    // clap_complete does not escape a value for every shell, so an odd file name could become code in the script.
    let is_plain = |name: &String| {
        name.starts_with(char::is_alphanumeric) && name.chars().all(|it| it.is_alphanumeric() || "._-".contains(it))
    };
    let names = config::profile_names(user_folder.as_deref()).into_iter().filter(is_plain);
    let profiles: Vec<&'static str> = names.map(|name| &*name.leak()).collect();
    let add_choices = |argument: Arg| match argument.get_id().as_str() {
        "profile" => argument.value_parser(PossibleValuesParser::new(&profiles)),
        "subcommand" => argument.value_parser(PossibleValuesParser::new(help::subcommand_names())),
        _ => argument,
    };
    command.mut_args(add_choices).mut_subcommands(|subcommand| subcommand.mut_args(add_choices))
}

/// One page, with a section for each subcommand that lists the options of its own.
fn manual(command: Command) -> std::io::Result<Vec<u8>> {
    let (mut page, top) = (Vec::new(), clap_mangen::Man::new(command.clone()));
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    top.render_options_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        let is_shared = |option: &Arg| command.get_arguments().any(|top| top.get_id() == option.get_id());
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
        for name in super::help::subcommand_names() {
            assert!(whole.find_subcommand(name).is_some(), "{name}");
            assert!(include_str!("help.txt").contains(&format!("\n  {name} ")), "{name}");
        }
        whole.debug_assert();
    }
}
