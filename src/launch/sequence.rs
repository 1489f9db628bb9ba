//! The order of a launch, from top to bottom.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::signal::Signal::SIGHUP;
use policy::Limits;
use project::guard::{self, Setup};
use sandbox::{ExitStatus, Kind, LimitExceeded, ResourceLimits, Started};
use tracing::debug;

use super::head_start::{self, HeadStart};
use super::{Error, Job, Summary, copy_update, notices};
use crate::config::Config;
use crate::config::ports::Published;
use crate::report::{self, Level, Reporter, ScreenBusy};
use crate::resolve::{self, Resolution, RunRequest};
use crate::state::State;
use crate::supervisor::{
    Covered, IdleMonitor, Menu, OFFER_INTERVAL, Offers, Parent, ProxyProcess, ProxySettings, Relay, Role, RunLog,
    RunState, SignalGuard, Supervisor, TrafficLog, crash, failed,
};

/// Runs one box with the backend `kind`. `forbidden` is why full isolation could not be used, if it has been tried.
pub fn run(job: &Job<'_>, kind: Kind, forbidden: Option<&sandbox::Error>) -> Result<Summary, Error> {
    let Job { config, host_env, ref request, level, role, .. } = *job;
    let (state, limits) = (host_env.state(), resolve::limits(config, request));

    // 1. Start init, unless a head start has. It makes the namespaces while we make the policy.
    let mut head_start = job.head_start.take().unwrap_or_else(HeadStart::none);
    if kind != Kind::Full || (Limits { timeout: None, ..limits }) != Limits::default() {
        head_start.discard_init();
    }
    let HeadStart { watcher, terminal, init } = head_start;
    let (watcher, resource_limits) = (Arc::new(watcher), ResourceLimits::new(limits, kind)?);
    let mut launch = head_start::launch(request, &watcher, terminal.as_ref(), &resource_limits);
    launch.early_init = init.or_else(|| (kind == Kind::Full).then(|| launch.start_init())).transpose()?;

    // 2. Make the policy and the backend's plan, once the files that a killed run had moved are back.
    guard::recover(&state.records());
    let request = &RunRequest { lacks_mounts: kind != Kind::Full, ..request.clone() };
    let mut resolution = resolve::resolve(config, request, host_env, &state, &watcher)?;
    resolution.refuse_crash_leftovers(host_env)?;
    let plan = sandbox::plan(kind, &resolution.policy, &state.scratch())?;
    let mut warnings = notices::before_start(job, &resolution, kind, plan.summary(), forbidden);
    warnings.extend(resource_limits.notice.clone());
    debug!(?kind, rules = resolution.policy.files.rules().count(), "made the policy and the plan");

    // 3. All input is good, so store what resolving has learnt, and hand init the plan.
    save(&mut resolution, &state)?;
    let (policy, project) = (&resolution.policy, &resolution.project);
    let mut starting = plan.launch(policy, launch)?;
    let (published, parent) = (publish_ports(config, kind)?, watch_parent(job)?);

    // 4. Let init mount. The files that it covers are watched first, so that no save of the host's is missed.
    let covered = Covered::watch(&plan.summary().covered, policy, &watcher);
    let project_lock = project.enter(&policy.private, &plan.summary().mount_points)?;
    // A private copy has state of its own, but what the user was told or has answered belongs to the project.
    let whole_project = state.project(&resolution.root);
    let agent_files = resolution.agent.prepare(&whole_project, &mut warnings);
    resolution.stand_in_files.iter().for_each(|file| state.put_stand_ins(file).unwrap_or_else(report::print));
    starting.allow_mounts()?;

    // 5. Open the log and set up the guards.
    let record = RunLog::open(policy, &state, project, role)?;
    let setup = Setup {
        policy,
        files: resolution.host_files.clone(),
        undone: &plan.summary().undone,
        covered: plan.summary().covered.len(),
        repository: resolution.repository.take(),
        records: &state.records(),
        is_trusted_since: trust_check(state.clone()),
        watcher: watcher.clone(),
        unwatched: std::mem::take(&mut resolution.unwatched),
        overmounts: starting.overmounts.take().map(|init| Box::new(init) as _),
    };
    let mut monitor = IdleMonitor::new(setup, covered, &state)?;
    warnings.extend(monitor.take_warnings());

    let init = starting.init_pid();

    // 6. Start the command. Signals are caught only now, so that Ctrl-C ends any wait above.
    let start = || -> Result<_, Error> {
        let modes = terminal.as_ref().map(|terminal| &terminal.spec().modes);
        let on_crash = crash::catch(monitor.run_path(), init, modes).map_err(failed("prepare for a crash"))?;
        Ok((on_crash, SignalGuard::begin().map_err(failed("catch signals"))?, starting.finish()?))
    };
    let (on_crash, mut signal_guard, Started { running, pty, sockets }) = match start() {
        Ok(started) => started,
        Err(error) => {
            monitor.cancel(&project_lock);
            return Err(error);
        }
    };
    signal_guard.keep();
    debug!("started the command");
    // Only now, so that a failed start prints one line.
    warnings.retain(|_| matches!(role, Role::Run | Role::RunWithLog(_) | Role::Step { is_first: true, .. }));
    warnings.iter().for_each(report::print);
    let is_in_copy = resolution.copy_update.is_some();
    record.start(policy, if is_in_copy { &policy.files } else { monitor.files() }, kind, &warnings);

    // 7. Serve the box until it ends. From here on no failure may return early, since the box must be swept.
    let running = Arc::new(running);
    let relayed = terminal.zip(pty).map(|(terminal, pty)| terminal.relay(pty)).transpose();
    let (relay, relayed) =
        relayed.map_or_else(|cause| (None, Err(failed("relay the terminal")(cause))), |it| (it, Ok(())));
    let screen_busy = relay.as_ref().map_or_else(|| Arc::new(|| false) as ScreenBusy, Relay::screen_busy);
    let reporter = Arc::new(Reporter::new(level, screen_busy));
    let usage = job.usage.and_then(|channel| channel.try_clone().ok());
    let offers = Offers::new(config, policy.network.clone(), whole_project);
    let traffic = Arc::new(TrafficLog::new(record.log.clone(), reporter.clone(), usage, offers, agent_files));
    if let Some((relay, settings)) = relay.as_ref().zip(resolution.agent.menu.take()) {
        relay.set_menu(Menu { settings, launcher: record.control_socket.client(), traffic: traffic.clone() });
    }
    let settings = ProxySettings { published, ..std::mem::take(&mut resolution.proxy) };
    let mut proxy = ProxyProcess::new(policy.network.clone(), settings, sockets, traffic.clone(), running.clone());
    let mut monitor = monitor.start(running.clone(), reporter.clone(), record.log.clone());
    let (mut seen, is_step) = (RunState::default(), matches!(role, Role::Step { .. }));
    release_streams();
    let supervisor = Supervisor {
        running: &running,
        signals: &signal_guard.signals,
        parent,
        relay: relay.as_ref(),
        reporter: &reporter,
        deadline: limits.timeout.map(|timeout| Instant::now() + timeout.0),
        is_step,
        record: &record,
        traffic: &traffic,
        proxy: &mut proxy,
        updates: job.updates,
        seen: &mut seen,
        init,
        next_offer_scan: relay.as_ref().map(|_| Instant::now() + OFFER_INTERVAL),
    };
    let served = relayed.and_then(|()| supervisor.serve(&mut monitor));
    if !matches!(served, Ok(Some(_))) {
        running.kill();
    }

    // 8. Make the last sweep. It comes before anything that waits on the network or the terminal.
    let is_swept = monitor.finish(&project_lock);
    debug!(is_swept, "the box has ended");
    drop(on_crash);
    let proxied = proxy.finish().map_err(Error::Proxy);
    let has_terminal = relay.is_some();
    drop((relay, watcher));
    traffic.agent_files.iter().for_each(|files| files.remove());
    reporter.finish();
    if has_terminal && level >= Level::Notice {
        resolution.agent.name_conversation();
    }

    // 9. Say how it ended.
    let excess = resource_limits.ran_out_of_memory().then_some(LimitExceeded::Memory).or(seen.excess);
    let ending = served.map_err(Error::from).and_then(|ending| {
        let ending = ending.unwrap_or(ExitStatus::Signalled(SIGHUP as i32));
        let ending = excess.map_or(ending, |excess| notices::limit_exceeded(excess, limits, is_step));
        is_swept.then_some(ending).ok_or(Error::Unguarded).and_then(|ending| proxied.map(|()| ending))
    });
    ending.iter().copied().for_each(notices::name_bad_system_call);
    if forbidden.is_some() && !is_step && level >= Level::Notice {
        ending.iter().for_each(|ending| notices::name_closed_temp_folders(*ending, policy));
    }
    let reason = ending.as_ref().err().map(Error::to_string);
    record.exit(ending.as_ref().ok().copied(), excess, reason.as_deref().or(seen.reason));
    let log_tag = plan.summary().log_tag.clone();
    // This process exits next, which frees memory much sooner than dropping it would. Init lingers until then, so
    // that it is the one to close the watcher, which is slow.
    std::mem::forget((running, plan, resolution));
    let traffic = traffic.traffic().clone();
    Ok(Summary { ending: ending?, excess, traffic, looks: seen.looks, log_tag })
}

fn save(resolution: &mut Resolution, state: &State) -> Result<(), Error> {
    resolution.crashes.drain(..).try_for_each(|crash| crash.dismiss())?;
    state.add_to_path_history(std::mem::take(&mut resolution.new_in_path_history))?;
    resolution.copy_update.iter().try_for_each(copy_update::carry_out)?;
    resolution.index_cache.iter().for_each(|index_cache| resolution.project.keep_index_cache(index_cache));
    resolution.folder_cache.iter().for_each(|folder_cache| resolution.project.keep_folder_cache(folder_cache));
    // A box may have damaged its home, which harms only its own browser.
    let _ = resolution
        .nss_modules
        .as_ref()
        .map(|text| resolution.project.copy_settings(resolve::NSS_MODULES.as_ref(), Some(text)));
    Ok(resolution.binary_copy.iter().try_for_each(|copy| state.copy_binary(copy))?)
}

/// Without a network of its own, the box listens on the host's loopback itself.
fn publish_ports(config: &Config, kind: Kind) -> Result<Vec<(TcpListener, u16)>, Error> {
    let ports: BTreeSet<_> = config.list(|layer| &layer.network.publish).copied().collect();
    if let Some(&port) = ports.iter().find(|port| kind != Kind::Full && port.on_host != port.in_box) {
        return Err(Error::PublishedElsewhere(port));
    }
    let publish = |Published { on_host, in_box }| match sandbox::listen((Ipv4Addr::LOCALHOST, on_host).into()) {
        Ok(listener) => Ok((listener, in_box)),
        Err(cause) => Err(Error::Publish { on_host, in_box, cause }),
    };
    ports.into_iter().filter(|_| kind == Kind::Full).map(publish).collect()
}

/// `None` if the box is to outlive the parent. A loop's box ends with the loop, whatever the loop outlives.
fn watch_parent(job: &Job<'_>) -> Result<Option<Parent>, Error> {
    let stays = (job.keep_running || sys::is_ignored(SIGHUP)) && matches!(job.role, Role::Run | Role::RunWithLog(_));
    Ok(if stays { None } else { Parent::watch().map_err(failed("watch the parent process"))? })
}

fn trust_check(state: State) -> guard::TrustCheck {
    Box::new(move |start, path, text| {
        let digest = crate::config::Document::new(path, text.into()).digest();
        state.trusts_since(start, path, &digest).unwrap_or(false)
    })
}

/// So that the other end of a pipe sees the command close it. The relay has its own copies of the terminal.
fn release_streams() {
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        let _ = rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null));
    }
}
