//! A small tmpfs that a test can fill, by default at the state folder. It is mounted in a namespace that launches join.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use super::{HOME, Launch, PROJECT, Running, empty};

const BLOCK: usize = 4096;

/// How much free space to leave on the disk.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    Blocks(usize),
    Files(usize),
}

pub struct SmallDisk {
    _holder: Running,
    pid: String,
    /// The path of the disk as seen from outside its namespace.
    pub root: String,
}

impl SmallDisk {
    pub fn mount() -> Self {
        Self::mount_at(&format!("{HOME}/.local/state"))
    }

    pub fn mount_at(at: &str) -> Self {
        let script = format!(
            "mkdir -p {at}; mount -t tmpfs -o size=4m,nr_inodes=800 small {at}; exec setpriv --inh-caps=-all --ambient-caps=-all sh -c 'echo $$; read end'"
        );
        let mut command = Command::new("unshare");
        command.args(["--map-current-user", "--mount", "--keep-caps", "sh", "-ec", &script]).stdin(Stdio::piped());
        let holder = Running::spawn(&mut command);
        holder.wait_for_stdout("\n");
        let pid = holder.stdout().trim().to_owned();
        Self { root: format!("/proc/{pid}/root{at}"), pid, _holder: holder }
    }

    pub fn holds(&self, launch: Launch) -> Launch {
        launch.under(&["nsenter", "-t", &self.pid, "-U", "-m", "--preserve-credentials", "env", "-C", PROJECT])
    }

    pub fn wipe(&self) {
        empty(&self.root);
    }

    pub fn leave(&self, room: Room) {
        let filler = |number: usize| format!("{}/filler/{number}", self.root);
        fs::create_dir_all(format!("{}/filler", self.root)).unwrap();
        match room {
            Room::Blocks(count) => {
                let mut file = File::create(filler(0)).unwrap();
                while file.write_all(&[0; BLOCK]).is_ok() {}
                file.set_len(file.metadata().unwrap().len() - (count * BLOCK) as u64).unwrap();
            }
            Room::Files(count) => {
                let made = (0..).take_while(|&number| File::create(filler(number)).is_ok()).count();
                (made - count..made).for_each(|number| fs::remove_file(filler(number)).unwrap());
            }
        }
    }

    pub fn free(&self) {
        empty(&format!("{}/filler", self.root));
    }
}
