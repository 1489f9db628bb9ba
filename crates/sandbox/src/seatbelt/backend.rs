//! Starts a box on macOS. Init stays outside the profile, and ends the box when the command or the launcher exits.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use policy::Policy;
use rustix::process::{Pid, Signal};

use super::members::{self, ProcessTable};
use super::profile::{self, Inputs};
use super::sandbox_exec::{self, SANDBOX_EXEC};
use crate::init::{Command, Init, InitHooks};
use crate::no_namespaces::RunSetup;
use crate::{Error, ExitStatus, Launch, Plan, PlanSummary, Starting, processes};

struct SeatbeltPlan {
    setup: RunSetup,
    summary: PlanSummary,
}

pub fn plan(policy: &Policy, scratch: &Path) -> Result<impl Plan + use<>, Error> {
    let setup = RunSetup::new(policy, scratch)?;
    let (mount_points, log_tag) = (setup.mount_points(), Some(run_name(&setup.folder)));
    Ok(SeatbeltPlan { summary: PlanSummary { mount_points, log_tag, ..PlanSummary::default() }, setup })
}

fn run_name(run_folder: &Path) -> String {
    format!("ralph-box.{}", run_folder.file_name().unwrap_or_default().display())
}

/// Kills what is left of a box whose init is gone.
pub fn end_orphans(run_folder: &Path) {
    members::signal_all(&System, &run_name(run_folder), Signal::KILL);
}

impl Plan for SeatbeltPlan {
    fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error> {
        let RunSetup { folder, temp, generated, proxy_port, command, .. } = &self.setup;
        self.setup.launch(policy, &launch, |init: Init<'_>, _, tty: Option<PathBuf>| {
            let (run, tty, proxy_port) = (&run_name(folder), tty.as_deref(), *proxy_port);
            let streams = [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()]
                .map(|stream| sys::disk::real_path(&stream.try_clone_to_owned().ok()?).ok());
            let streams = &streams.into_iter().flatten().filter(|path| path.is_file()).collect::<Vec<_>>();
            let profile = profile::generate(&Inputs { policy, run, temp, generated, proxy_port, tty, streams })?;
            let arguments = sandbox_exec::wrap(SANDBOX_EXEC.as_ref(), &profile, &command.arguments);
            init.report_ready()?;
            let child = init.start(|| Ok((Command { arguments, ..command.clone() }, || Ok(()))))?;
            let ending = init.run_until_exit(child, &mut SeatbeltHooks { run })?;
            if let Some(ExitStatus::Exited(status)) = ending {
                sandbox_exec::check_status(SANDBOX_EXEC.as_ref(), &profile, status)?;
            }
            Ok(ending)
        })
    }
}

struct SeatbeltHooks<'a> {
    run: &'a str,
}

impl InitHooks for SeatbeltHooks<'_> {
    fn pids(&self) -> Vec<i32> {
        System.pids().into_iter().filter(|&pid| members::is_member(&System, self.run, pid)).collect()
    }

    fn signal_all(&self, signal: Signal) {
        // This reaches the command even before sandbox-exec has applied the profile.
        processes::signal_box(signal);
        members::signal_all(&System, self.run, signal);
    }
}

struct System;

impl ProcessTable for System {
    fn pids(&self) -> Vec<i32> {
        sys::all_processes()
    }

    fn may_look_up(&self, pid: i32, service: &str) -> Option<bool> {
        sys::may_look_up(pid, service)
    }

    fn signal(&self, pid: i32, signal: Signal) {
        let _ = Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, signal));
    }
}
