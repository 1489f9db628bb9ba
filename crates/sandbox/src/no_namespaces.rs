//! What the backends without namespaces share. HOME and TMPDIR point at the private folders, links there lead to
//! what is granted, and the proxy listens on the host's loopback.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use policy::{Places, Policy, Tier};
use sys::{Channel, disk};

use super::init::{Command, Init};
use super::mount_points::Spots;
use super::{Error, ExitStatus, InitRequest, Launch, Running, Sockets, Starting, failed, listen};

pub struct Layout {
    /// The run's own folder. It holds the next two.
    folder: PathBuf,
    pub temp: PathBuf,
    pub generated: PathBuf,
    pub proxy_port: u16,
    proxy: TcpListener,
    credentials: String,
    pub command: Command,
    /// Each link's private folder, place in it and content.
    links: Vec<(PathBuf, PathBuf, PathBuf)>,
}

impl Layout {
    pub fn new(policy: &Policy, scratch: &Path) -> Result<Self, Error> {
        // The box dials the host's loopback itself.
        if let Some(rule) = policy.network.needs_to_read_loopback() {
            return Err(Error::Lacks(rule, "full isolation"));
        }
        let proxy = listen((Ipv4Addr::LOCALHOST, 0).into()).map_err(failed("listen on the loopback for the proxy"))?;
        let address = proxy.local_addr().map_err(failed("listen on the loopback for the proxy"))?;
        let credentials = format!("box:{}", random_hex::<16>()?);
        // Short, because a socket's path in it has room for about 100 bytes.
        let folder = scratch.join(random_hex::<4>()?);
        let (temp, generated) = (folder.join("t"), folder.join("etc"));
        let mut env = policy.environment(&Places {
            temp: &temp,
            generated: &generated,
            proxy: &format!("http://{credentials}@{address}"),
        });
        // With no resolver of the box's own, this is the only way out for Node's `fetch`.
        env.entry("NODE_USE_ENV_PROXY".into()).or_insert("1".into());
        // tmux ignores TMPDIR.
        env.entry("TMUX_TMPDIR".into()).or_insert(temp.clone().into());
        env.extend(
            policy
                .private
                .iter()
                .filter_map(|private| Some((private.variable.clone()?.into(), private.stored.clone().into()))),
        );
        let command = Command { arguments: policy.command.clone(), env, folder: policy.folder.clone().into() };
        Ok(Self {
            folder,
            temp,
            generated,
            proxy_port: address.port(),
            proxy,
            credentials,
            command,
            links: links(policy),
        })
    }

    pub fn mount_points(&self) -> Vec<PathBuf> {
        self.links.iter().map(|(folder, place, _)| folder.join(place)).collect()
    }

    /// `confined` runs in init, with the folders made and with the pty's path.
    pub fn launch(
        &self,
        policy: &Policy,
        launch: &Launch<'_>,
        confined: impl FnOnce(Init<'_>, &Channel, Option<PathBuf>) -> Result<Option<ExitStatus>, Error>,
    ) -> Result<Starting, Error> {
        let (channel, init_channel) = crate::channel_pair()?;
        let proxy = self.proxy.try_clone().map_err(failed("listen on the loopback for the proxy"))?;
        adopt_orphans()?;
        let set_up = |mut init: Init<'_>| {
            adopt_orphans()?;
            // So that `pkill -9 ralph-box` leaves init to end the box.
            #[cfg(target_os = "linux")]
            rustix::thread::set_name(c"box-init").map_err(failed("name init"))?;
            init.wait_for(InitRequest::Mount)?;
            // Init makes and removes it, since init is there even after the launcher was killed.
            let _folder = RunFolder::make(&self.folder).map_err(failed("make the run's temp folder"))?;
            self.furnish(policy).map_err(failed("prepare the private folders"))?;
            let terminal = init.open_terminal(None)?;
            confined(init, &init_channel, terminal)
        };
        let init = sys::fork(|| Init::main(&init_channel, None, launch, set_up)).map_err(failed("start the box"))?;
        drop(init_channel);
        let running = Running { init, unmounted: Some(self.folder.clone()), channel };
        let sockets = Sockets { proxy, credentials: Some(self.credentials.clone()), direct: Vec::new(), inside: None };
        Ok(Starting { running, has_pty: launch.pty.is_some(), sockets: Box::new(|_| Ok(sockets)), overmounts: None })
    }

    fn furnish(&self, policy: &Policy) -> io::Result<()> {
        disk::private_folders().create(&self.temp)?;
        let folder = disk::open(&self.folder, disk::HANDLE)?;
        for (path, text) in policy.generated(&self.generated) {
            let place = path.strip_prefix(&self.folder).unwrap_or(&path);
            File::from(Spots::default().at(&folder, place)?.open_file()?).write_all(&text)?;
        }
        for (private, place, content) in &self.links {
            // An earlier box may have closed its own home.
            disk::set_mode(private, rustix::fs::Mode::RWXU)?;
            Spots::default().at(&disk::open(private, disk::HANDLE)?, place)?.make_link(content)?;
        }
        Ok(())
    }
}

/// A link for each granted path that lies in a folder which a private one stands in for.
fn links(policy: &Policy) -> Vec<(PathBuf, PathBuf, PathBuf)> {
    let granted =
        policy.files.rules().filter(|(_, rule)| rule.tier != Tier::Denied).map(|(path, _)| (path, path.to_owned()));
    let on_the_way = policy.files.links.iter().map(|(at, content)| (at.as_path(), at.with_file_name("").join(content)));
    let replaced = || policy.private.iter().filter_map(|private| Some((private.replaces.as_deref()?, &private.stored)));
    let wanted: BTreeMap<&Path, PathBuf> =
        on_the_way.chain(granted).chain(replaced().map(|(at, stored)| (at, stored.clone()))).collect();
    let mut links = Vec::new();
    for (top, stored) in replaced() {
        for (at, content) in &wanted {
            let nearest = at.ancestors().skip(1).find(|above| wanted.contains_key(above));
            if let (true, Ok(place)) = (nearest == Some(top), at.strip_prefix(top)) {
                links.push((stored.clone(), place.to_owned(), content.clone()));
            }
        }
    }
    links
}

/// Locked while its run lasts, and removed when dropped.
struct RunFolder<'a> {
    path: &'a Path,
    _lock: File,
}

impl<'a> RunFolder<'a> {
    /// Also removes the folders of runs whose init was killed.
    fn make(path: &'a Path) -> io::Result<Self> {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        disk::private_folders().create(parent)?;
        let turn = File::open(parent)?;
        turn.lock()?;
        remove_unlocked(parent);
        disk::private_folders().recursive(false).create(path)?;
        let lock = File::open(path)?;
        lock.lock().map(|()| Self { path, _lock: lock })
    }
}

impl Drop for RunFolder<'_> {
    fn drop(&mut self) {
        disk::remove_tree(self.path);
    }
}

/// Removes the folders in `scratch` of runs that are gone, and counts them.
pub fn remove_dead_folders(scratch: &Path) -> usize {
    File::open(scratch).and_then(|turn| turn.lock().map(|()| remove_unlocked(scratch))).unwrap_or(0)
}

fn remove_unlocked(scratch: &Path) -> usize {
    let folders = disk::list(scratch).unwrap_or_default().into_iter().map(|(name, _)| scratch.join(name));
    let dead = folders.filter(|path| File::open(path).is_ok_and(|folder| folder.try_lock().is_ok()));
    dead.inspect(|path| disk::remove_tree(path)).count()
}

fn adopt_orphans() -> Result<(), Error> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).map_err(failed("adopt the box's orphans"))?;
    Ok(())
}

fn random_hex<const BYTES: usize>() -> Result<String, Error> {
    let mut bytes = [0; BYTES];
    File::open("/dev/urandom")
        .and_then(|mut source| source.read_exact(&mut bytes))
        .map_err(failed("read random bytes"))?;
    Ok(hex::encode(&bytes))
}
