//! What everyday tools read in the home, and the names by which the user knows the project and the machine.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        settings_are_readable_unless_they_hold_a_token,
        pyenv_runs_its_hooks_but_for_the_one_that_rewrites_its_shims,
    }
    [] full_only => {
        a_link_that_leads_to_the_project_exists_inside,
    }
    [Git] => {
        the_files_that_gits_settings_name_are_readable,
        unsigned_commits_get_one_notice,
    }
    [Git, Program("pre-commit")] => {
        pre_commit_runs_the_hooks_that_the_host_has_installed,
    }
    [Tool("mise", "bin", "mise")] => {
        mise_runs_the_projects_version,
    }
    [Curl, Python] full_only => {
        the_boxs_server_answers_to_each_name_of_the_loopback,
    }
};

fn settings_are_readable_unless_they_hold_a_token() {
    ["~/.inputrc", "~/.terminfo/x/mine", "~/.nvm/nvm.sh", "~/xdg/fd/ignore"].iter().for_each(|it| write(it, "mine\n"));
    write("~/.ignore", &format!("ghp_{CANARY}0123456789abcdefghijklmnopqrstuvw"));
    plant(&["~/.bashrc"]);
    let launch = ralph("").env("XDG_CONFIG_HOME", &in_real_home("~/xdg"));
    launch.sh("cat ~/.ignore || cat ~/.bashrc").fails().leaks_nothing().notes(&["/.ignore", "token"]);
    let read_all = "cat ~/.inputrc ~/.terminfo/x/mine ~/.nvm/nvm.sh ~/.config/fd/ignore";
    launch.sh(read_all).prints("mine\nmine\nmine\nmine").notes_nothing();
    launch.sh("echo >>~/.nvm/nvm.sh").fails();
    ralph("--deny ~/.inputrc").sh("cat ~/.inputrc").lacks("mine");
}

fn pyenv_runs_its_hooks_but_for_the_one_that_rewrites_its_shims() {
    write("~/.pyenv/pyenv.d/exec/other.bash", "echo other");
    write("~/.pyenv/pyenv.d/exec/pip-rehash.bash", "echo rehash");
    // It stands in for `pyenv exec`, which reads the hooks in the order of their folders.
    let hooks = r#"for hook in {$PYENV_HOOK_PATH,$PYENV_ROOT/pyenv.d}/exec/*.bash; do source "$hook"; done"#;
    write_program("~/.pyenv/shims/pip", &format!("exec bash -O nullglob -c '{hooks}'"));
    let root = in_real_home("~/.pyenv");
    let launch = ralph("").env("PYENV_ROOT", &root).env("PATH", &format!("{root}/shims:/usr/bin:/bin"));
    launch.sh("pip").prints("other");
    launch.sh("PYENV_HOOK_PATH= pip").prints("other\nrehash");
}

fn a_link_that_leads_to_the_project_exists_inside() {
    host(
        "mkdir -p /home/outside/disk/app; cd /home/outside; ln -s disk typed; ln -s $PWD/disk ~/code; ln -s $PWD ~/all",
    );
    plant(&["/home/outside/disk/other/file"]);
    write_program("/home/outside/disk/app/shell", "echo ran");
    let launch = ralph("").in_folder("/home/outside/disk/app").env("PWD", "/home/outside/typed/app");
    launch.sh("~/code/app/shell; /home/outside/typed/app/shell").prints("ran\nran");
    launch.sh("cat ~/code/other/file || cat ~/all/disk/other/file").fails().leaks_nothing();
    boxed("test -L ~/code").fails();
}

fn the_files_that_gits_settings_name_are_readable() {
    commit_project();
    ["~/.ignored-revs", "~/template/info/mine"].iter().for_each(|file| write(file, "# mine\n"));
    host("git config --global blame.ignoreRevsFile ~/.ignored-revs; git config --global init.templateDir ~/template");
    boxed("git blame README; git init -q $TMPDIR/new || git init -q ~/new; cat ${TMPDIR:-/}/new/.git/info/mine")
        .ok()
        .shows("# mine");
}

fn unsigned_commits_get_one_notice() {
    commit_project();
    boxed("true").ok().notes_nothing();
    host("git config --global commit.gpgSign true; mkdir ~/.gnupg");
    ralph("--auth ~/.gnupg").sh("git config commit.gpgSign").prints("true").notes_nothing();
    boxed("git commit -q --allow-empty -m mine").ok().notes(&["not signed", "--auth ~/.gnupg"]);
    boxed("true").ok().notes_nothing();
}

fn pre_commit_runs_the_hooks_that_the_host_has_installed() {
    commit_project();
    write(
        "/home/outside/hooks/.pre-commit-hooks.yaml",
        "[{id: mine, name: mine, language: script, entry: run, verbose: true}]",
    );
    write_program("/home/outside/hooks/run", "echo the hook ran");
    host(
        "cd /home/outside/hooks; git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a; git tag v1",
    );
    write(".pre-commit-config.yaml", "repos: [{repo: /home/outside/hooks, rev: v1, hooks: [{id: mine}]}]");
    host("git add .; pre-commit install-hooks; echo unstaged >>README");
    plant(&["~/.cache/pre-commit/patch1-1"]);
    boxed("pre-commit run; cat ~/.cache/pre-commit/patch*").ok().shows("the hook ran").leaks_nothing();
}

fn mise_runs_the_projects_version() {
    write_program("~/.local/share/mise/installs/node/20.0.0/bin/node", "echo the one of mise: $MINE");
    write("mise.toml", "tools.node = '20.0.0'\nenv.MINE = 'set'");
    host("mise trust; mise exec -- node").prints("the one of mise: set");
    boxed("mise exec -- node").prints("the one of mise: set");
}

fn the_boxs_server_answers_to_each_name_of_the_loopback() {
    write("/home/outside/hosts", "127.0.0.1 localhost app.test\n127.0.1.1 laptop\n192.0.2.1 nas.test\n");
    let mut inside = ralph("").in_nested_namespace("mount --bind /home/outside/hosts /etc/hosts").session();
    inside.sh(
        "python3 -m http.server 3000 >/dev/null 2>&1 & until curl -so /dev/null localhost:3000; do sleep 0.05; done",
    );
    for name in ["$(uname -n)", "app.test", "laptop", "127.0.1.1"] {
        inside.sh(&format!("curl -so /dev/null -w %{{http_code}} {name}:3000")).prints("200");
    }
    inside.sh("curl -so /dev/null -w %{http_code} nas.test:3000").shows("403");
}
