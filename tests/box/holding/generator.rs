//! Generates, from a seed, git histories that change guarded files, and git commands to run on those histories.

use fastrand::Rng;

/// With fixed dates, commits get the same hashes inside and outside the box.
pub const ENVIRONMENT: &str = "export GIT_AUTHOR_DATE='2020-01-01T00:00:00Z' GIT_COMMITTER_DATE='2020-01-01T00:00:00Z'
export GIT_EDITOR=true GIT_MERGE_AUTOEDIT=no LC_ALL=C";

const PATHS: [&str; 14] = [
    ".vscode/tasks.json",
    ".vscode/launch.json",
    ".vscode/extensions.json",
    ".claude/settings.json",
    ".claude/skills/a/SKILL.md",
    ".claude/skills/b/run.sh",
    ".mcp.json",
    ".envrc",
    ".husky/pre-commit",
    ".husky/commit-msg",
    "pkg/.vscode/settings.json",
    ".ralph-box.toml",
    "main.txt",
    "pkg/lib.txt",
];
const TAGS: u32 = 6;

#[derive(Clone, Copy)]
pub enum Theme {
    /// Pulls, merges, rebases and other moves through history.
    History,
    /// Stashes, resets and other changes to the working tree.
    Tree,
    /// Config, remotes, worktrees, clones and submodules.
    Layout,
    Mixed,
}

pub struct Generator {
    random: Rng,
    /// The folder of the bare repositories `up.git` and `lib.git`.
    remotes: String,
    serial: u32,
}

impl Generator {
    pub fn new(seed: u64, remotes: &str) -> Self {
        Self { random: Rng::with_seed(seed), remotes: remotes.into(), serial: 0 }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.u32(..choices.len() as u32) as usize]
    }

    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    /// Returns a command that gives `path` content that it has never had before.
    fn write(&mut self, path: &str) -> String {
        let serial = self.next_serial();
        let text = match path {
            ".ralph-box.toml" => format!("filesystem.deny = [\"/home/outside/unused-{serial}\"]"),
            _ => format!("# version {serial}"),
        };
        let folder = path.rsplit_once('/').map_or(".", |(folder, _)| folder);
        match self.one_in(3) {
            true => format!("mkdir -p {folder} && echo '{text}' >saved && mv saved {path}"),
            false => format!("mkdir -p {folder} && echo '{text}' >{path}"),
        }
    }

    fn edit(&mut self) -> String {
        let path = self.pick(&PATHS);
        match self.random.u32(..10) {
            0 | 1 => format!("rm -f {path}"),
            2 => format!("rm -rf {}", self.pick(&[".vscode", ".claude", ".claude/skills", ".husky", "pkg"])),
            3 => format!("{{ test ! -e {path} || chmod {}x {path}; }}", self.pick(&["+", "+", "-"])),
            _ => self.write(path),
        }
    }

    fn commit(&mut self) -> String {
        let edits: Vec<_> = (0..self.random.u32(1..5)).map(|_| self.edit()).collect();
        format!("{} && git add -A && git commit -q --allow-empty -m c{}", edits.join(" && "), self.next_serial())
    }

    /// A script that makes the current folder a clone of `up.git`, two commits behind it, with the
    /// tags `t0` to `t5` and the branches `side` and `clash`. The last conflicts with `main`.
    pub fn history(&mut self) -> String {
        let remotes = self.remotes.clone();
        let mut lines = vec![
            format!("mkdir -p {remotes}; git init -q --bare {remotes}/up.git; git init -q --bare {remotes}/lib.git"),
            "(cd $(mktemp -d); git init -q; mkdir .vscode; echo lib >.vscode/tasks.json; echo lib >.mcp.json".into(),
            format!("git add -A; git commit -qm lib; git push -q {remotes}/lib.git main)"),
            format!("git init -q; git remote add origin {remotes}/up.git; echo /remotes >.gitignore"),
        ];
        for path in PATHS {
            if !self.one_in(3) {
                lines.push(self.write(path));
            }
        }
        for tag in 0..TAGS - 1 {
            lines.extend([self.commit(), format!("git tag t{tag}")]);
        }
        lines.extend(["git switch -qc side t2".into(), self.commit(), self.commit()]);
        let contested = self.pick(&PATHS[..12]);
        for switch in ["git switch -qc clash main", "git switch -q main"] {
            lines.extend([switch.into(), self.write(contested), "git add -A; git commit -qm contested".into()]);
        }
        lines.extend([format!("git tag t{}", TAGS - 1), self.commit(), self.commit()]);
        lines.push("git push -qu origin main; git reset -q --hard HEAD~2".into());
        lines.push("git update-ref refs/remotes/origin/main HEAD".into());
        lines.join("\n")
    }

    /// A few commands that belong together. Any of them may fail, as long as it does on both sides.
    pub fn task(&mut self, theme: Theme) -> Vec<String> {
        let theme = match theme {
            Theme::Mixed => [Theme::History, Theme::Tree, Theme::Layout][self.random.u32(..3) as usize],
            _ if self.one_in(5) => return vec![self.commit()],
            theme => theme,
        };
        let template = match theme {
            Theme::History => self.pick(HISTORY),
            Theme::Tree => self.pick(TREE),
            _ => self.pick(LAYOUT),
        };
        let (path, tag, serial) = (self.pick(&PATHS), self.random.u32(..TAGS), self.next_serial());
        let fill = |step: &str| match step {
            "EDIT" => self.edit(),
            "WRITE" => self.write(path),
            "COMMIT" => self.commit(),
            _ => step
                .replace("{path}", path)
                .replace("{tag}", &format!("t{tag}"))
                .replace("{n}", &serial.to_string())
                .replace("{remotes}", &self.remotes),
        };
        template.split("; ").map(fill).collect()
    }
}

const HISTORY: &[&str] = &[
    "git pull --ff-only origin main",
    "COMMIT; git pull --rebase origin main; git rebase --abort",
    "git pull --no-rebase -X theirs origin main; git merge --abort",
    "git merge side; git merge --abort",
    "git merge side; git add -A; git commit -m merged",
    "git switch side; git rebase main; git rebase --abort; git switch main",
    "git switch side; git rebase -X theirs main; git add -A; git rebase --continue; git rebase --abort; git switch -",
    "git cherry-pick clash; git cherry-pick --abort",
    "git cherry-pick clash; git checkout --theirs .; git add -A; git cherry-pick --continue; git cherry-pick --abort",
    "git bisect start t5 t0; git bisect run git diff --quiet t0 -- {path}; git rev-parse refs/bisect/bad; git bisect reset",
    "git checkout {tag}; git checkout -",
    "git checkout t0; git checkout {tag}; git checkout side; git checkout main",
    "git revert --no-edit {tag}; git revert --abort",
];

const TREE: &[&str] = &[
    "EDIT; EDIT; git stash; git stash pop",
    "WRITE; EDIT; git stash -u; git stash pop",
    "WRITE; git stash -u; git checkout {tag}; git checkout -; git stash pop",
    "EDIT; EDIT; git reset --hard",
    "git reset --hard {tag}",
    "git reset {tag}; git checkout -- .; git clean -fd",
    "WRITE; WRITE; git clean -fd",
    "git mv {path} moved{n}; git commit -m moved",
    "git mv {path} moved{n}; git mv moved{n} {path}",
    "git mv .vscode editor{n}; git commit -m moved; git mv editor{n} .vscode; git commit -m back",
    "git rm -f {path}; git commit -m removed",
    "git rm -rf .claude; git checkout HEAD -- .claude",
    "git checkout {tag} -- {path}",
    "git restore --source side --staged --worktree .",
];

const LAYOUT: &[&str] = &[
    "git config user.name Name{n}; COMMIT",
    "git config alias.s{n} status; git s{n}; git config pull.rebase true",
    "git config alias.t{n} status; git config --unset alias.t{n}",
    "git remote add r{n} {remotes}/up.git; git fetch r{n}",
    "git remote add r{n} {remotes}/up.git; git remote rename r{n} s{n}; git remote remove s{n}",
    "git switch -c f{n}; COMMIT; git push -u origin HEAD; git pull --ff-only",
    "git switch -c f{n} --track origin/main; git branch -m g{n}; git switch main",
    "git sparse-checkout set pkg; git sparse-checkout disable",
    "git sparse-checkout set --no-cone /main.txt; git checkout {tag}; git checkout -; git sparse-checkout disable",
    "git worktree add --detach w{n} {tag}; git -C w{n} checkout --detach side; git worktree remove w{n}",
    "git worktree add .worktrees/w{n}; git -C .worktrees/w{n} reset --hard {tag}; git worktree remove .worktrees/w{n}",
    "git clone {remotes}/up.git c{n}; git -C c{n} checkout HEAD~3; git -C c{n} diff --exit-code; rm -rf c{n}",
    "git -c protocol.file.allow=always submodule add {remotes}/lib.git m{n}; git commit -m module; \
     git submodule deinit -f m{n}; git -c protocol.file.allow=always submodule update --init",
    "git -c protocol.file.allow=always submodule add {remotes}/lib.git m{n}; git rm -f m{n}",
];
