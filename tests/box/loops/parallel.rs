//! `loop --jobs`: the order of the tasks, their merges, and the budget that they share.

use super::*;
use crate::budgets::as_claude;
use crate::looping::{COUNT, with_script};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        tasks_run_side_by_side_stage_by_stage_and_the_checkout_is_untouched,
        stories_follow_their_priorities_and_dependencies,
        a_conflict_and_a_check_that_fails_after_the_merge_go_back_to_the_worker,
        no_work_is_dropped_without_the_agents_choice,
        a_task_that_keeps_failing_is_set_aside_and_the_others_go_on,
        the_users_untracked_files_stay_off_the_branch_unless_a_task_changes_them,
        two_shards_share_a_plan_and_their_branches_merge,
        the_workers_share_one_budget,
        a_plan_that_cannot_work_is_refused_before_anything_runs,
        a_second_loop_goes_on_where_the_branch_is,
    }
    [Git, Program("git-lfs")] => {
        a_linked_worktree_gets_large_files_from_a_start_in_a_subfolder,
    }
};

fn tasks_run_side_by_side_stage_by_stage_and_the_checkout_is_untouched() {
    write("PLAN.md", "# First\n- [ ] one\n  in detail\n- [x] old\n- [ ] two\n\n# Then\n- [ ] three\n");
    write("PROMPT.md", "Work.\n");
    commit_project();
    host(&format!("echo edited >>README; mkdir {OUTSIDE}/meeting"));
    let state = "git status -s; git diff; git rev-parse HEAD; git symbolic-ref HEAD; ls -A";
    let before = host(state).stdout;
    // Neither of the first two can finish unless the other runs too. Each ticks its task, and gives no marker.
    let script = format!(
        r#"set -e; name=$(echo "$RALPH_BOX_TASK" | sed -n '1s/.* //p'); cat >$name.prompt; ls >$name.seen
        cd {OUTSIDE}/meeting; : >$name; until [ -e one ] && [ -e two ]; do sleep 0.05; done; cd - >/dev/null
        sed -i "s/\[ \] $name/[x] $name/" PLAN.md"#
    );
    let run = with_script(looped(&format!("--jobs 4 --plan PLAN.md --rw {OUTSIDE}/meeting")), &script).ok();
    let run = run.shows("3 of 3 tasks merged onto ralph/").notes(&["uncommitted changes to README"]);
    assert_eq!(run.stderr.contains("no private ports"), on_landlock());
    assert_eq!(host(state).stdout, before);
    host(
        "git branch -m $(git for-each-ref --format='%(refname:short)' refs/heads/ralph) night; git fsck --no-dangling",
    );
    let mut subjects = merged_subjects();
    subjects[..2].sort();
    assert_eq!(subjects, ["one", "two", "three"]);
    host("git show night:PLAN.md | grep -c '\\[x\\]'; git show night:README").prints("4\nfirst");
    host("git show night:three.seen").shows("one.prompt").shows("two.prompt");
    let prompt = host("git show night:one.prompt").stdout;
    assert!(prompt.starts_with("Work.\n") && prompt.ends_with("\n- [ ] one\n  in detail\n"), "{prompt}");
    ralph("copy list").run().ok().lacks("task-");
}

fn stories_follow_their_priorities_and_dependencies() {
    project_with("ac b c d");
    host("sed -i 's/\"priority\": 3/\"priority\": -1/' prd.json");
    let commits = "echo $id >>progress.txt; git add -A; git commit -qm \"own $id\"";
    with_script(in_parallel("--jobs 1"), &finishing(commits)).ok();
    assert_eq!(merged_subjects(), ["own d", "own b", "own c", "own a"]);
    host("git show night:prd.json | grep -c '\"passes\": true'").prints("4");
}

fn a_conflict_and_a_check_that_fails_after_the_merge_go_back_to_the_worker() {
    project_with("a b c d");
    // a and b change one line. c and d each pass the check, but not together.
    let script = format!(
        r#"{COUNT}; prompt=$(cat); echo $id >>progress.txt
        case $id$n in
        [ab]1) echo $id >README ;;
        [ab]2) echo "$prompt" | grep -x README; echo left as it is ;;
        [ab]*) grep -c '^<<<<<<<' README; echo both >README ;;
        [cd]1) : >clash-$id ;;
        [cd]*) echo "$prompt" | grep 'too many: 2'; rm clash-$id ;;
        esac"#
    );
    let check = "n=$(ls | grep -c clash); [ $n -lt 2 ] || { echo too many: $n; false; }";
    let run = with_script(in_parallel("--jobs 4 --check").flag(check), &finishing(&script)).ok();
    let run = run.notes(&["iteration 1", "a conflict in README"]).notes(&["iteration 2", "a conflict in README"]);
    run.notes(&["the check failed", "too many: 2"]).shows("] README\n").shows("] 1\n").shows("7 iterations,");
    host("git show night:README; git ls-tree --name-only night | grep -c clash").prints("both\n1");
    host("git show night:progress.txt | sort -u | xargs").prints("a b c d");
    host("git show night:prd.json | grep -c '\"passes\": true'").prints("4");
}

fn no_work_is_dropped_without_the_agents_choice() {
    project_with("a b");
    let once = |work: &str| format!("{COUNT}; [ $n != 1 ] || {{ {work}; }}");
    for (work, cause, merged) in [
        (r"printf '\0%s' $id >binary", "a conflict in binary", 1),
        ("[ $id = a ] && rm README || echo more >>README", "a conflict in README", 1),
        ("git switch -qc side; : >$id; git add $id; git commit -qm $id; git switch -q -", "another branch", 0),
        ("echo $id >README; git stash -q", "a stash", 0),
        (r"git commit -qm $id --allow-empty; git rebase -q -x false HEAD~1; : >$id", "a rebase is under way", 0),
    ] {
        let run = with_script(in_parallel("--jobs 2 --max-failures 2"), &finishing(&once(work)));
        run.exits(1).shows(&format!("{merged} of 2 tasks merged")).shows(cause);
        host("git branch -qD night || :");
    }
    let chooses = format!(r"{}; git add binary", once(r"printf '\0%s' $id >binary"));
    with_script(in_parallel("--jobs 2"), &finishing(&chooses)).ok().shows("3 iterations,");
}

fn a_task_that_keeps_failing_is_set_aside_and_the_others_go_on() {
    project_with("a b ca d e");
    host("echo mine >>README");
    let script = finishing(
        "case $id in a) date +%N >broken ;; d) exit 3 ;; e) echo stuck >>progress.txt; echo >>prd.json; exit ;; *) : >$id ;; esac",
    );
    let run = with_script(in_parallel("--jobs 2 --max-failures 2 --check").flag("! ls broken"), &script).exits(1);
    let run = run
        .shows("1 of 5 tasks merged, and 3 set aside")
        .shows("Task a is set aside, since its work was sent back 2 times (the check failed");
    run.shows("the agent exited with 3").shows("3 iterations in a row changed nothing").shows("waits for a");
    assert_eq!(merged_subjects(), ["b: Story b"]);
    let copy = json_of("log --report --json")["summary"]["set_aside"][0]["copy"].take();
    ralph("copy diff").flag(copy.as_str().unwrap()).run().ok().shows("b/broken").lacks("README");

    with_script(looped("--resume"), &finishing("rm -f broken; : >$id")).ok().shows("5 of 5 tasks merged");
    host("git ls-tree --name-only night | xargs").prints("PROMPT.md README a b c d e prd.json progress.txt");
}

fn the_users_untracked_files_stay_off_the_branch_unless_a_task_changes_them() {
    write("private/tracked", "1");
    commit_project();
    write_prd("a b");
    plant(&[".env"]);
    host("echo mine >'my [notes]'; echo mine >draft; rm ~/.gitconfig; git config user.useConfigOnly true");
    write_program(".git/hooks/pre-commit", "exit 1");
    let script = finishing("cat 'my [notes]'; [ $id = a ] || echo more >>draft; git add -A");
    let run = with_script(in_parallel("--jobs 2 --deny private"), &script).ok().shows("[a] mine");
    run.shows("commit or stash your own changes to draft")
        .notes(&["[a]", "merged, but it changed no file"])
        .notes(&["does not track the plan"]);
    host("git diff --name-status HEAD night").prints("A\tdraft");
}

fn two_shards_share_a_plan_and_their_branches_merge() {
    write("PLAN.md", "- [ ] a\n- [ ] b\n- [ ] c\n");
    project_with("a b ca d ec f");
    for (plan, shares) in [("prd.json", ["a c e", "b d f"]), ("PLAN.md", ["1 3", "2"])] {
        let shard = |number: usize| {
            host(&format!("rm -rf ~/{number}; git clone -q . ~/{number}"));
            let launch = looped(&format!("--plan {plan} --jobs 2 --shard {number}/2 --branch part"));
            with_script(launch.in_folder(&format!("~/{number}")), &finishing(": >$id")).ok();
            host(&format!("git -C ~/{number} diff --name-only --diff-filter=A HEAD part | xargs"))
                .prints(shares[number - 1]);
        };
        std::thread::scope(|scope| drop([1, 2].map(|number| scope.spawn(move || shard(number)))));
        host("cd ~/1; git merge -q part; git pull -q --no-rebase --no-edit ~/2 part");
    }
    with_script(in_parallel("--shard 9/9"), "echo ran").ok().shows("no open task").lacks("ran\n");
}

fn the_workers_share_one_budget() {
    project_with("a b c d");
    with_script(in_parallel("--jobs 3 --max-iterations 2"), &finishing(": >$id")).exits(2).shows("2 iterations,");
    assert_eq!(merged_subjects().len(), 2);
    // Each turn spends all that it is told it may.
    let spends =
        r#"sleep 1; result "\"is_error\":true,\"total_cost_usd\":$(echo "$@" | sed 's/.*usd=\([^ ]*\).*/\1/')""#;
    as_claude("--plan prd.json --jobs 4 --max-cost 8 --max-failures 1", spends)
        .exits(2)
        .shows(", $8.00,")
        .lacks("set aside");
    let silent = format!(r#"result '"result":"{DONE}"'"#);
    as_claude("--plan prd.json --jobs 1 --max-cost 8", &silent)
        .exits(2)
        .shows("reported no cost")
        .shows("1 iteration,");
}

fn a_plan_that_cannot_work_is_refused_before_anything_runs() {
    write_prd("a");
    in_parallel("").refuses(&["not a git repository"]);
    host("git init -q");
    in_parallel("").refuses(&["no commit yet"]);
    commit_project();
    host("git branch taken; git worktree add -q ../elsewhere");
    for (flags, words) in [
        ("--jobs 2", "need a plan"),
        ("--jobs 2 --plan missing.md", "no such file"),
        ("--jobs 2 --plan README", "it has no task"),
        ("--jobs 0", "from 1 to 64"),
        ("--shard 0/2", "the first shard is 1/4"),
        ("--jobs 2 --plan prd.json --publish 8080", "publish"),
        ("--jobs 2 --plan prd.json --no-copy", "a copy for each task"),
        ("--plan prd.json --branch a..b", "not a valid name"),
        ("--plan prd.json --branch taken/more", "can't have both"),
        ("--plan prd.json --branch elsewhere", "is checked out"),
    ] {
        looped(flags).refuses(&[words]);
    }
    for (stories, words) in [("", "it has no task"), ("ab ba", "cycle: a needs b needs a"), ("a bx", "b depends on x")]
    {
        write_prd(stories);
        in_parallel("").refuses(&[words]);
    }
    host("git branch | wc -l").prints("3");
}

fn a_second_loop_goes_on_where_the_branch_is() {
    project_with("a b");
    with_script(in_parallel("--max-iterations 1"), &finishing(": >$id")).exits(2);
    with_script(in_parallel(""), &finishing("test -e a && : >$id")).ok().shows("1 of 1 task merged");
    assert_eq!(merged_subjects(), ["a: Story a", "b: Story b"]);
}

fn a_linked_worktree_gets_large_files_from_a_start_in_a_subfolder() {
    host("git init -q; git lfs install --skip-repo; git lfs track '*.bin'; mkdir app");
    write("app/PROMPT.md", "Work.");
    write("app/my plan.md", "- [ ] a\n- [ ] b\n");
    commit_project();
    host("git worktree add -q ~/linked");
    let launch = looped("--jobs 2 --branch night --plan").flag("my plan.md").in_folder("~/linked/app");
    with_script(launch, &finishing("echo large-$id >$id.bin")).ok();
    host("git merge -q night; cat app/*.bin app/my*; git lfs ls-files | wc -l")
        .prints("large-1\nlarge-2\n- [x] a\n- [x] b\n2");
}
