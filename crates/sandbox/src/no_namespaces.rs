//! The set-up that the landlock and seatbelt backends share. They can't mount, so HOME and TMPDIR point at the private
//! folders, and symlinks there lead to the granted paths. The proxy listens on the host's loopback.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use policy::{BackendPaths, Policy, Tier};
use sys::{Channel, disk};

use super::init::{Command, Init};
use super::mount_points::MountPoints;
use super::{Error, ExitStatus, InitRequest, Launch, Running, Sockets, Starting, failed, listen};

pub struct RunSetup {
    /// The run's temporary folder, which contains `temp` and `generated`.
    pub folder: PathBuf,
    pub temp: PathBuf,
    pub generated: PathBuf,
    pub proxy_port: u16,
    proxy: TcpListener,
    pub credentials: String,
    pub command: Command,
    /// For each symlink, the private folder that holds it, its path in that folder, and its target.
    links: Vec<(PathBuf, PathBuf, PathBuf)>,
}

impl RunSetup {
    pub fn new(policy: &Policy, scratch: &Path) -> Result<Self, Error> {
        // The box connects to the host's loopback directly, so the proxy can't inspect those connections.
        if let Some(rule) = policy.network.needs_to_read_loopback() {
            return Err(Error::Requires(rule, "full isolation"));
        }
        let proxy = listen((Ipv4Addr::LOCALHOST, 0).into()).map_err(failed("listen on the loopback for the proxy"))?;
        let address = proxy.local_addr().map_err(failed("listen on the loopback for the proxy"))?;
        let credentials = format!("box:{}", random_hex::<16>()?);
        // The name is short, because the path of a socket in this folder is limited to about 100 bytes.
        let folder = scratch.join(random_hex::<4>()?);
        let (temp, generated) = (folder.join("t"), folder.join("etc"));
        let mut env = policy.environment(&BackendPaths {
            temp: &temp,
            generated: &generated,
            proxy: &format!("http://{credentials}@{address}"),
        });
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

    /// Forks init, which creates the run's folders and then calls `confined` with the pty's path.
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
            // With another name, init survives `pkill -9 ralph-box` and can still end the box.
            #[cfg(target_os = "linux")]
            rustix::thread::set_name(c"box-init").map_err(failed("name init"))?;
            init.wait_for(InitRequest::Mount)?;
            // Init creates and removes the folder, because init keeps running if the launcher is killed.
            let _folder = RunFolder::make(&self.folder).map_err(failed("make the run's temp folder"))?;
            self.create_files(policy).map_err(failed("prepare the private folders"))?;
            let terminal = init.open_terminal(None)?;
            confined(init, &init_channel, terminal)
        };
        let init = sys::fork(|| Init::main(&init_channel, None, launch, set_up)).map_err(failed("start the box"))?;
        drop(init_channel);
        let running = Running { init, run_folder: Some(self.folder.clone()), channel };
        let sockets = Sockets { proxy, credentials: Some(self.credentials.clone()), direct: Vec::new(), inside: None };
        Ok(Starting { running, has_pty: launch.pty.is_some(), sockets: Box::new(|_| Ok(sockets)), overmounts: None })
    }

    fn create_files(&self, policy: &Policy) -> io::Result<()> {
        disk::private_folders().create(&self.temp)?;
        let folder = disk::open(&self.folder, disk::HANDLE)?;
        for (path, parts) in policy.generated(&self.generated) {
            let place = path.strip_prefix(&self.folder).unwrap_or(&path);
            crate::write_parts(&mut File::from(MountPoints::default().prepare(&folder, place)?.open_file()?), &parts)?;
        }
        for (private, place, content) in &self.links {
            // An earlier box may have removed the permissions from its own home.
            disk::set_mode(private, rustix::fs::Mode::RWXU)?;
            MountPoints::default().prepare(&disk::open(private, disk::HANDLE)?, place)?.make_link(content)?;
        }
        Ok(())
    }
}

/// Plans a symlink for each granted path inside a folder that a private folder replaces, such as the home.
fn links(policy: &Policy) -> Vec<(PathBuf, PathBuf, PathBuf)> {
    let granted =
        policy.files.rules().filter(|(_, rule)| rule.tier != Tier::Denied).map(|(path, _)| (path, path.to_owned()));
    let target =
        |at: &Path, content| policy.stored_seed(content).unwrap_or_else(|| at.with_file_name("").join(content));
    let on_the_way = policy.files.links.iter().map(|(at, content)| (at.as_path(), target(at, content)));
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

/// A run's temporary folder. It is locked while the run lasts, and removed when this is dropped.
struct RunFolder<'a> {
    path: &'a Path,
    _lock: File,
}

impl<'a> RunFolder<'a> {
    /// Creates and locks the folder. It first removes the folders of runs whose init was killed.
    fn make(path: &'a Path) -> io::Result<Self> {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        disk::private_folders().create(parent)?;
        let parent_lock = File::open(parent)?;
        parent_lock.lock()?;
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

/// Removes the folders that ended runs have left in `scratch`, and returns how many there were.
pub fn remove_dead_folders(scratch: &Path) -> usize {
    File::open(scratch).and_then(|parent_lock| parent_lock.lock().map(|()| remove_unlocked(scratch))).unwrap_or(0)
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
    Ok(hex::encode(bytes))
}
