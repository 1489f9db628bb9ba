//! The one place where a ralph-box command is built.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

use super::backend::{AUTO, backend};
use super::world::BINARY;
use super::{Outcome, Running, Signal, expand, write};

/// Every script prints this first, so that a box that never started is not mistaken for one that blocked the script.
const STARTED: &str = "box-started\n";

#[derive(Clone, Default)]
pub struct Launch {
    wrapper: Vec<String>,
    flags: Vec<String>,
    variables: Vec<(String, String)>,
    folder: Option<String>,
}

/// A launch of ralph-box with `flags`. They are split at white space, and no shell expands them.
pub fn ralph(flags: &str) -> Launch {
    Launch { flags: flags.split_whitespace().map(String::from).collect(), ..Launch::default() }
}

/// Runs a script in a box with no flags.
#[track_caller]
pub fn boxed(script: &str) -> Outcome {
    ralph("").sh(script)
}

impl Launch {
    /// Adds one argument as it is.
    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.into());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn in_folder(mut self, folder: &str) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// Starts the launcher through another program.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrapper.extend(wrapper.iter().map(|&word| word.into()));
        self
    }

    /// Starts the launcher from a host script, in which it is `"$@"`.
    pub fn under_shell(self, script: &str) -> Self {
        self.under(&["sh", "-c", script, "sh"])
    }

    /// Starts the launcher with a system call made to fail, as in `seccomp:error=EPERM`.
    pub fn with_fault(self, fault: &str) -> Self {
        let inject = format!("inject={fault}");
        self.under(&["strace", "-f", "-o", "/dev/null", "-e", &inject])
    }

    /// Starts the launcher in new user and mount namespaces. The script `set_up` runs there first, with all
    /// capabilities.
    pub fn in_nested_namespace(self, set_up: &str) -> Self {
        // Checking the uid map first proves that the namespace is new, so that `set_up` can't change the real machine.
        let script = format!(
            r#"set -e; grep -q ' 1$' /proc/self/uid_map; {set_up}; exec setpriv --inh-caps=-all --ambient-caps=-all "$@""#
        );
        self.under(&["unshare", "--map-current-user", "--mount", "--keep-caps"]).under_shell(&script)
    }

    /// Starts the launcher on a machine whose managed file holds `text`.
    pub fn managed(self, text: &str) -> Self {
        write("/home/outside/managed/ralph-box/managed.toml", text);
        self.with_own_etc()
    }

    /// Starts the launcher on a machine whose /etc has the entries of /home/outside/managed, and no CA bundle.
    pub fn with_own_etc(self) -> Self {
        // The real /etc has no `ralph-box` folder to mount on, so it is replaced by a tmpfs of links to its entries.
        self.in_nested_namespace(
            "old=$(mktemp -d /var/tmp/etc.XXXX); mount --rbind /etc $old; mount -t tmpfs etc /etc
            ln -s $old/* /etc
            rm -f /etc/ralph-box /etc/gitconfig /etc/hosts /etc/resolv.conf /etc/nsswitch.conf /etc/passwd /etc/ssl
            rm -f /etc/pki /etc/ssh
            cp -rL $old/hosts $old/resolv.conf $old/nsswitch.conf $old/passwd /home/outside/managed/* /etc
            mkdir /etc/ssl; cp $old/ssl/openssl.cnf /etc/ssl",
        )
    }

    pub fn with_no_namespace_quota(self) -> Self {
        self.in_nested_namespace("echo 0 >/proc/sys/user/max_user_namespaces")
    }

    fn words(&self) -> Vec<&str> {
        let wrapper = self.wrapper.iter().map(String::as_str);
        let mut flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
        let place = match flags.first().copied() {
            Some("why" | "policy" | "loop") => Some(1),
            Some("trust" | "init" | "srt" | "ps" | "log" | "allow" | "stop" | "clean" | "diff" | "undo" | "copy") => {
                None
            }
            _ => Some(0),
        };
        if let Some(place) = place.filter(|_| backend() != AUTO) {
            flags.splice(place..place, ["--isolation", backend()]);
        }
        wrapper.chain([BINARY]).chain(flags).collect()
    }

    /// The command up to `--`, to be typed into a shell.
    pub fn typed(&self) -> String {
        let variables = self.variables.iter().map(|(k, v)| format!("{k}='{v}' "));
        let words = self.words().into_iter().map(|word| format!("'{word}' "));
        variables.chain(words).collect::<String>() + "--"
    }

    fn command(&self) -> Command {
        let words = self.words();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).envs(self.variables.clone());
        if let Some(folder) = &self.folder {
            command.current_dir(expand(folder));
        }
        command.stdin(Stdio::piped());
        command
    }

    /// Runs ralph-box with the flags and no command.
    #[track_caller]
    pub fn run(&self) -> Outcome {
        Running::spawn(&mut self.command()).finish()
    }

    #[track_caller]
    pub fn exec(&self, argv: &[impl AsRef<OsStr>]) -> Outcome {
        self.spawn(argv).finish()
    }

    #[track_caller]
    pub fn spawn(&self, argv: &[impl AsRef<OsStr>]) -> Running {
        Running::spawn(self.command().arg("--").args(argv))
    }

    /// Starts `sh -e` on a script, and returns once the box runs.
    #[track_caller]
    pub fn start(&self, script: &str) -> Running {
        let running = self.spawn_script(script);
        running.wait_for_stdout(STARTED);
        running
    }

    fn spawn_script(&self, script: &str) -> Running {
        self.spawn(&["sh", "-ec", &format!("echo {STARTED}{script}")])
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        let mut outcome = self.spawn_script(script).finish();
        assert!(outcome.stdout.contains(STARTED), "the box did not start");
        outcome.stdout = outcome.stdout.replacen(STARTED, "", 1);
        outcome
    }

    /// Runs a Python program; `args` is shell text.
    #[track_caller]
    pub fn python(&self, program: &str, args: &str) -> Outcome {
        self.sh(&format!("python3 - {args} <<'END'\n{program}\nEND"))
    }

    /// Asserts that the launcher refuses with `words`, and that the command never starts.
    #[track_caller]
    pub fn refuses(&self, words: &[&str]) {
        self.exec(&["echo", "ran"]).refused(words);
    }

    /// Starts a box that stays up, so that the test can act on the host between the box's commands.
    #[track_caller]
    pub fn session(&self) -> Session {
        Session { running: self.start("exec sh"), commands: 0 }
    }
}

pub struct Session {
    pub running: Running,
    commands: usize,
}

impl Session {
    /// Both of the script's streams arrive as `stdout`.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> Outcome {
        self.commands += 1;
        let end = format!(" end-{}\n", self.commands);
        let before = self.running.stdout().len();
        let line = format!("(set -e\n{script}\n) </dev/null 2>&1; echo \" $?\"{end}");
        self.running.send_line(line.trim_end());
        self.running.wait_for_stdout(&end);
        let all = self.running.stdout();
        let reply = all[before..].strip_suffix(&end).unwrap();
        let (output, code) = reply.rsplit_once(' ').unwrap();
        Outcome {
            status: ExitStatus::from_raw(code.parse::<i32>().unwrap() << 8),
            stdout: output.into(),
            stderr: String::new(),
        }
    }

    /// Runs `script` and then kills the launcher. The launcher is suspended first, so that it can't react to the
    /// script.
    #[track_caller]
    pub fn crash_after(mut self, script: &str) {
        self.running.signal(Signal::STOP);
        self.sh(script).ok();
        self.running.signal(Signal::KILL);
        self.running.finish();
    }

    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.running.finish().ok()
    }
}
