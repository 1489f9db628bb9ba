#!/bin/sh
# Runs in a box, in the private copy of one task of a parallel loop.
#
#   start  checks out the tip of the loop's branch.
#   merge  commits the task's work, puts it on top of the tip, and prints the resulting commit. If that leaves
#          conflicts, it prints their files and exits with 3.
#
# ralph-box has put the branch's new objects and the plan into .git. $plan is empty if the plan is outside the project.
set -eu
action=$1 tip=$2 branch=$3 plan=$4 title=$5
top=$(git rev-parse --show-toplevel)
cd "$top"
export GIT_LITERAL_PATHSPECS=1 GIT_EDITOR=true

# The project's hooks and the user's habits must not stop or change the merge. The check is what judges it.
git() {
    command git -c core.hooksPath=/dev/null -c core.quotePath=false -c commit.gpgSign=false -c rerere.enabled=false \
        -c rebase.autoSquash=false -c rebase.updateRefs=false -c merge.verifySignatures=false -c gc.auto=0 \
        -c lfs.skipDownloadErrors=true -c merge.ralph-box-ours.driver=true "$@"
}

# An index of the files that were untracked before the task began. They are the user's, unless the task changes them.
untracked() {
    (GIT_INDEX_FILE=.git/ralph-box-untracked && export GIT_INDEX_FILE && git -c core.splitIndex=false "$@")
}

fail() {
    echo "$1" >&2
    exit 1
}

# Turns paths into patterns that match only them.
patterns() {
    LC_ALL=C sed 's/[][*?\\ ]/\\&/g; s,^,/,'
}

# The user may have made the plan read-only.
write_plan() {
    [ -z "$plan" ] || cat .git/ralph-box-plan >"$plan" || true
}

untracked_in_submodules() {
    # shellcheck disable=SC2016
    [ ! -f .gitmodules ] || git submodule -q foreach --recursive \
        'git ls-files --others --exclude-standard | while IFS= read -r file; do printf "%s\n" "$displaypath/$file"; done'
}

start() {
    rm -rf .git/rebase-merge .git/rebase-apply .git/sequencer
    git for-each-ref --format='^%(objectname)' refs/heads refs/stash >.git/ralph-box-known
    git checkout -qf -B "$branch" "$tip"
    [ ! -f .gitmodules ] || git submodule -q update --force --no-fetch --recursive || true
    untracked_in_submodules >.git/ralph-box-in-submodules || true
    write_plan
    mkdir -p .git/info
    git ls-files -z --others --exclude-standard >.git/ralph-box-list
    untracked update-index --add --info-only -z --stdin <.git/ralph-box-list
    { echo && LC_ALL=C tr '\0' '\n' <.git/ralph-box-list | patterns; } >>.git/info/exclude
    # ralph-box writes the plan itself. Prompts for ralph have every task append its notes to progress.txt.
    printf '\nprogress.txt merge=union\n' >>.git/info/attributes
    [ -z "$plan" ] || printf '%s\n' "$plan" | patterns | sed 's/\\ /?/g; s/$/ merge=ralph-box-ours/' >>.git/info/attributes
}

# Stages the plan only if the branch tracks it.
stage_plan() {
    if [ -z "$plan" ]; then
        return
    elif git cat-file -e "$tip:$plan" 2>/dev/null; then
        git add -f -- "$plan"
    else
        git rm -qf --cached --ignore-unmatch -- "$plan"
    fi
}

# A file with conflict markers is resolved once they are gone. Any other conflict, as in a binary or a deleted file, is
# resolved only when the agent has staged its choice.
exit_if_conflicts_are_left() {
    touch .git/ralph-box-marked
    unmerged=$(git diff --name-only --diff-filter=U)
    [ -n "$unmerged" ] || [ -s .git/ralph-box-marked ] || return 0
    marked=$(printf '%s\n' "$unmerged" | sort -u - .git/ralph-box-marked | while IFS= read -r file; do
        ! grep -qsE '^(<<<<<<<|>>>>>>>) ' -- "$file" || printf '%s\n' "$file"
    done)
    printf '%s\n' "$marked" >>.git/ralph-box-marked
    left=$({ printf '%s\n' "$marked" && printf '%s\n' "$unmerged" | grep -avxFf .git/ralph-box-marked; } | grep -a . || true)
    [ -z "$left" ] || { printf '%s\n' "$left" && exit 3; }
    rm .git/ralph-box-marked
}

# The copy is removed after the merge, so work that is only on another branch would be lost.
exit_if_work_is_elsewhere() {
    ! git diff --name-only "$tip" HEAD | grep -qvxF -- "$plan" || return 0
    elsewhere=$(git rev-list -1 --ignore-missing --branches --glob='refs/stas[h]' --stdin ^HEAD <.git/ralph-box-known)
    [ -z "$elsewhere" ] || fail "this branch has no change, but another branch or a stash has; bring the work here, or delete it"
}

commit_work() {
    write_plan
    git add -A
    untracked update-index -q --refresh >/dev/null || true
    untracked diff-files -z --name-only --diff-filter=M | git update-index --add -z --stdin
    stage_plan
    if [ -f .git/MERGE_HEAD ]; then
        git commit -q --no-edit --cleanup=strip
    elif ! git diff --cached --quiet; then
        # A tick alone goes into the task's own last commit.
        others=$(git diff --cached --name-only | grep -vxF -- "$plan" || true)
        if [ -z "$others" ] && ! git merge-base --is-ancestor HEAD "$tip"; then
            git commit -q --amend --no-edit --allow-empty
        else
            git commit -qm "$title"
        fi
    fi
    left=$(git status --porcelain --untracked-files=no --ignore-submodules=untracked)
    new=$(untracked_in_submodules | grep -avxFf .git/ralph-box-in-submodules || true)
    if [ -n "$left$new" ]; then
        printf '%s\n' "$left" "$new" >&2
        fail "these changes can't be committed; a change inside a submodule can't be a part of a task"
    fi
}

# Git can't abort a rebase that was killed while it wrote its state. All the work had been committed by then.
drop_broken_rebase() {
    [ -d .git/rebase-merge ] || return 0
    rm -rf .git/rebase-merge
    git checkout -qf "$(cat .git/ralph-box-rebasing)" --
}

abort_own_rebase() {
    [ ! -f .git/ralph-box-rebasing ] || git rebase --abort 2>/dev/null || drop_broken_rebase
    rm -f .git/ralph-box-rebasing
}

# A rebase keeps the branch's history straight. But it would meet again the conflicts that a merge has resolved.
put_on_tip() {
    ! git merge-base --is-ancestor "$tip" HEAD || return 0
    if [ -z "$(git rev-list --merges "$tip..HEAD")" ]; then
        { git symbolic-ref -q --short HEAD || git rev-parse HEAD; } >.git/ralph-box-rebasing
        git rebase -q --merge "$tip" >/dev/null 2>&1 || true
        abort_own_rebase
    fi
    ! git merge -q --ff --no-edit -m "Merge the other tasks into: $title" "$tip" >&2 || return 0
    exit_if_conflicts_are_left
    fail "git can't merge the other tasks into this one"
}

if ! git var GIT_COMMITTER_IDENT >/dev/null 2>&1; then
    export GIT_AUTHOR_NAME=ralph-box GIT_AUTHOR_EMAIL=ralph-box@localhost
    export GIT_COMMITTER_NAME=ralph-box GIT_COMMITTER_EMAIL=ralph-box@localhost
fi
# Nothing else runs in this copy, so a lock was left by a git that was killed.
rm -f .git/*.lock ".git/refs/heads/$branch.lock"
git unpack-objects -q <.git/ralph-box-pack
if [ "$action" = start ]; then
    start
else
    abort_own_rebase
    if [ -d .git/rebase-merge ] || [ -d .git/rebase-apply ]; then
        fail "a rebase is under way; finish it, or abort it"
    fi
    exit_if_conflicts_are_left
    commit_work
    put_on_tip
    commit_work
    exit_if_work_is_elsewhere
    git rev-parse HEAD
fi
