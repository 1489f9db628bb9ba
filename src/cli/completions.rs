//! `ralph-box completions`: generates shell completions and the manual page.

use std::io::Write;

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command, CommandFactory, ValueEnum};
use clap_complete::Shell;

use super::{allow, clean, copy, diff, doctor, help, init, log, looping, policy, ps, run, stop, trust, undo, why};
use crate::config;
use crate::resolve::HostEnv;

/// Prints the completions for a shell, or the manual page.
#[derive(clap::Parser)]
#[command(name = "ralph-box completions")]
pub struct Arguments {
    #[arg(value_name = "SHELL")]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Bash,
    Zsh,
    Fish,
    Man,
}

pub fn run(arguments: &Arguments) -> u8 {
    let mut text = Vec::new();
    let mut complete =
        |shell| clap_complete::generate(shell, &mut with_choices(full_command()), "ralph-box", &mut text);
    match arguments.format {
        Format::Bash => {
            complete(Shell::Bash);
            // In some places clap_complete takes the dash in "ralph-box" for the start of a subcommand, and in others
            // it does not. Make the names agree.
            text = String::from_utf8_lossy(&text).replace("ralph__subcmd__box", "ralph__box").into();
        }
        Format::Zsh => complete(Shell::Zsh),
        Format::Fish => {
            complete(Shell::Fish);
            // The script looks for a subcommand with `argparse`, which fails while an option still lacks its value.
            // That must count as "no subcommand yet", or nothing would be offered after `ralph-box --profile`.
            text = String::from_utf8_lossy(&text).replacen("    or return\n", "    or return 0\n", 1).into();
        }
        Format::Man => text = manual(full_command()).unwrap_or_default(),
    }
    u8::from(std::io::stdout().write_all(&text).is_err())
}

/// Describes the command line with all of its subcommands. `dispatch` builds only the one that it needs, which is
/// quicker.
fn full_command() -> Command {
    let subcommands = [
        looping::Arguments::command(),
        copy::Arguments::command(),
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
        Command::new("srt").about("Runs a command with the flags and settings of srt"),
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

/// Renders one manual page. Each subcommand gets a section, which leaves out the options that it shares with a plain
/// run.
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
        for verb in subcommand.get_subcommands() {
            writeln!(body, ".SS {}\n{}", verb.get_name(), verb.get_about().unwrap_or_default())?;
            let own = verb.clone().mut_args(|option| if is_shared(&option) { option.hide(true) } else { option });
            clap_mangen::Man::new(own.disable_help_flag(true)).render_options_section(&mut body)?;
        }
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
        let full_command = super::full_command();
        for name in super::help::subcommand_names() {
            assert!(full_command.find_subcommand(name).is_some(), "{name}");
            assert!(include_str!("help.txt").contains(&format!("\n  {name} ")), "{name}");
        }
        full_command.debug_assert();
    }
}
