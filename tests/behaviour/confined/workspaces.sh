# shellcheck shell=bash
# shellcheck disable=SC2016  # The quoted scripts are for the sandbox's shell.
# What an owner does with copies of a project. Each function is a test, which starts in a repository
# with the file `a`. Its name starts with the backends that it is for. $N is a name for a workspace.
set -eEuo pipefail
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR

errand() { "$ERRAND" "$@"; }
wrap() { errand wrap --name "$N" -- sh -ec "$1"; }
# These exit, since `set -e` passes over a failure before `&&`.
is() { [[ $1 == "$2" ]] || { echo "expected: $2"$'\n'"found: $1" >&2 && exit 1; }; }
has() { [[ $1 == *"$2"* ]] || { echo "expected: $2"$'\n'"in: $1" >&2 && exit 1; }; }
lacks() { [[ $1 != *"$2"* ]] || { echo "not expected: $2"$'\n'"in: $1" >&2 && exit 1; }; }
fails() { ! "$@" 2>&1; }
await() { until "$@"; do sleep 0.05; done; }
shows() { [[ $(errand workspace diff "$1" 2>&1) == *"$2"* ]]; }
is_idle() { [[ $(errand workspace list --json) != *'"in_use":true'* ]]; }
# Every name, mode, time and byte of the project.
project() { tar -c --sort=name . | cksum; }
commit() { git add -A && git commit -qm "$1"; }
lines() { seq 9 >lines && commit Lines; }

every_work_is_reviewed_merged_and_undone() {
    lines && echo secret >.git/info/exclude && echo mine >secret && echo draft >draft
    mkdir -p node_modules/x && echo real >node_modules/x/i.js
    before=$(project)
    said=$(fails wrap 'test "$(cat secret draft)" = "$(printf "mine\ndraft")"
        sed -i 1s/1/one/ lines; git rm -q a; git commit -qam Work
        printf "#!/bin/sh\necho hooked >hooked\n" >.git/hooks/post-commit; chmod +x .git/hooks/post-commit
        git config core.pager "touch ~/ran"; git commit -q --allow-empty -m More; test -f hooked
        mkdir -p node_modules/x; echo fake >node_modules/x/i.js; printf "\0\1" >"two words"; ln -s lines link; exit 3')
    has "$said" "errand workspace apply $N"
    is "$(project)" "$before"
    has "$(errand workspace list)" "added hooked, link, two words; modified lines; deleted a; new commits on"
    has "$(errand workspace diff "$N" --stat lines)" "lines | +1 -1"
    errand workspace diff "$N" | git apply --check

    sed -i 9s/9/nine/ lines && git commit -qm Mine lines && echo later >>draft
    cp -a . ../mine
    has "$(errand workspace apply "$N")" "Its commits are on the branch errand/$N."
    is "$(sed -n '1p;9p' lines | xargs) $(readlink link) $(cat node_modules/x/i.js)" "one nine lines real"
    is "$(git log --format='%s by %an' -2 "errand/$N" | tr '\n' ,)" 'More by A "Test" User,Work by A "Test" User,'
    diff -r .git/hooks ../mine/.git/hooks
    cmp .git/config ../mine/.git/config
    git fsck --no-dangling
    is "$(errand workspace list --json)" "[]"

    errand undo
    diff -r --no-dereference -x .git . ../mine
    is "$(git branch --list 'errand/*')" ""
    # The work is not lost, and the copy can go on.
    wrap 'grep -q one lines; git log -1 --format=%s | grep -q More'
    errand workspace discard "$N"
    has "$(fails errand workspace diff "$N")" "has no workspace"
}

every_copy_outlives_errands_sigkill() {
    "$ERRAND" wrap --name "$N" -- sh -c 'echo early >early; sleep 600' &
    await shows "$N" +early
    has "$(fails errand workspace discard "$N")" "in use"
    kill -9 $! && await is_idle
    wrap 'grep -q early early; echo late >late'
    errand workspace apply "$N"
    is "$(cat early late | xargs)" "early late"
}

every_three_copies_work_at_once() {
    lines
    for n in 1 5 9; do
        # Each ends only when its input does, which is when all have done their work.
        mkfifo "../$n"
        errand wrap --name "$N$n" -- sh -ec "sed -i ${n}s/$/!/ lines; git commit -qam $n; cat" <"../$n" &
    done
    exec 3>../1 4>../5 5>../9
    for n in 1 5 9; do await shows "$N$n" "New commits"; done
    exec 3>&- 4>&- 5>&-
    wait
    for n in 1 5 9; do errand workspace apply "$N$n"; done
    is "$(xargs <lines)" "1! 2 3 4 5! 6 7 8 9!"
    is "$(git branch --list 'errand/*' | wc -l)" 3
}

sessions_have_a_copy_with_the_setting() {
    call() { errand --set terminal.workspace=copy --set "terminal.sandbox=$N" call --compact "$@"; }
    mkdir sub && echo b >sub/b && commit Sub && cd sub
    has "$(call terminal '{"command": "cat b ../a"}')" $'b\na'
    # With no work in it, the copy follows the project.
    echo newer >b && commit Newer
    has "$(call terminal '{"command": "cat b; git log -1 --format=%s; git status -s"}')" $'newer\nNewer'
    has "$(call write_file '{"path": "c", "content": "c\n"}')" "added sub/c"
    echo newest >b
    has "$(call terminal '{"command": "cat b c; echo d >d"}')" $'newer\nc'
    errand --set terminal.workspace=copy --set "terminal.sandbox=$N" undo
    errand workspace apply "$N"
    is "$(echo ./*) $(cat b)" "./b ./c newest"
}

docker_a_copy_outlives_its_container_and_its_volumes() {
    wrap 'echo work >work; git add work; git commit -qm Work'
    errand sandbox list --json | grep -o "\"name\":\"${N}[^\"]*" | cut -d\" -f4 | sort -u | xargs "$ERRAND" sandbox rm --data --force
    has "$(errand workspace diff "$N")" +work
    has "$(wrap 'git log -1 --format=%s; git status -s; echo more >more' 2>&1)" "back from its last checkpoint"
    errand workspace apply "$N"
    is "$(cat work more | xargs) $(git log -1 --format=%s "errand/$N")" "work more Work"
}

docker_a_throwaway_sandbox_leaves_its_work_on_the_host() {
    export TERMINAL_CONTAINER_PERSISTENT=false TERMINAL_DOCKER_MOUNT_CWD_TO_WORKSPACE=true
    wrap 'test ! -e /workspace/a; echo 1 >one'
    wrap 'cp one two'
    errand workspace apply "$N"
    is "$(cat one two | xargs)" "1 1"
    has "$(fails errand --set "terminal.docker_volumes=[\"$PWD:/p\"]" wrap -- true)" "would let the sandbox change the project"
}

ssh_a_copy_that_cannot_be_reached_is_kept() {
    dir=$(wrap 'echo 1 >one; pwd')
    # As a job would that outlives its session.
    errand exec -- sh -c "echo 2 >$dir/two"
    has "$(errand --backend local workspace apply "$N" 2>&1)" "The copy stays, since its sandbox could not be reached"
    [[ -e one && ! -e two ]]
    errand workspace apply "$N"
    is "$(cat two)" 2
    errand exec -- test ! -e "$dir"
}

confined_a_conflict_changes_nothing_until_markers_are_asked_for() {
    lines && printf '\0a' >binary
    wrap 'sed -i 5s/5/theirs/ lines; printf "\0b" >binary; echo new >new; git add new; git commit -qm New'
    sed -i 5s/5/ours/ lines && printf '\0c' >binary
    before=$(project)
    has "$(fails errand workspace apply "$N")" "both changed: binary, lines"
    is "$(project)" "$before"
    has "$(fails errand workspace apply "$N" -- neww)" "no change to bring at neww"
    errand workspace apply "$N" -- new
    is "$(git branch --list 'errand/*')" ""
    has "$(fails errand workspace apply --markers "$N")" "Not applied: binary"
    is "$(sed -n 5,9p lines | xargs) $(tr -d '\0' <binary)" "<<<<<<< project ours ======= theirs >>>>>>> copy c"
    has "$(errand workspace diff "$N" --stat)" "1 changed"
}

confined_what_the_host_would_run_comes_only_by_name() {
    mkdir -p tools/hooks .venv/lib fixture && echo 'home = /' >.venv/pyvenv.cfg && git config core.hooksPath tools/hooks
    echo old >.mcp.json && echo 'ref: refs/heads/x' >fixture/HEAD && ln -s ../other beside
    wrap 'mkdir .vscode sub sub/.GIT fixture/objects fixture/refs; rm .mcp.json beside; mkdir beside
        for f in .vscode/tasks.json tools/hooks/pre-commit .venv/lib/x.pth sub/.GIT/config sub/ok fixture/config beside/file; do
            echo x >$f; done
        ln -s ../.. sub/up; ln -s .git/hooks in; echo x >suid; chmod 6777 suid
        printf "\033]0;title\007\n" >"$(printf "odd\033[2Jname")"; git add -f .vscode; git commit -qm Tasks'
    said=$(fails errand workspace apply "$N")
    for path in .mcp.json .vscode/tasks.json tools/hooks/pre-commit fixture/config fixture/refs sub/up in; do
        has "$said" "Not applied: $path ("
    done
    has "$said" "changes protected files or caches, so read it before you check it out: .vscode/tasks.json"
    lacks "$said$(errand workspace list; errand workspace diff "$N" --stat)" $'\e'
    is "$(find .mcp.json .venv .vscode fixture in sub tools ! -type d -print0 2>/dev/null | xargs -0)" ".mcp.json .venv/pyvenv.cfg fixture/HEAD sub/ok"
    is "$(stat -c %a suid) $(cat ../other/file beside/file | xargs)" "755 private words x"
    fails errand workspace apply "$N" -- .
    errand workspace apply "$N" -- .vscode sub/up
    [[ -f .vscode/tasks.json && -L sub/up && ! -e tools/hooks/pre-commit ]]
}

confined_objects_that_git_would_refuse_stay_out() {
    wrap 'blob=$(echo x | git hash-object -w --stdin)
        inner=$(printf "100644 blob $blob\tconfig\n" | git mktree)
        git update-ref HEAD "$(git commit-tree -p HEAD -m Bad "$(printf "040000 tree $inner\t.git\n" | git mktree)")"
        git config uploadpack.packObjectsHook "touch $HOME/ran"; echo fine >fine'
    has "$(fails errand workspace apply "$N")" "commits cannot be fetched"
    [[ ! -e fine && ! -e ~/ran && -z $(git branch --list 'errand/*') ]]
    errand workspace apply "$N" -- .
    is "$(cat fine)" fine && git fsck --no-dangling
}

confined_no_link_leads_a_checkpoint_out_of_the_copy() {
    mkdir d && echo public >d/file
    wrap 'for _ in $(seq 1500); do mv d e; ln -s "$HOME/other" d; rm d; mv e d; echo >>d/file; done' &
    while kill -0 $! 2>/dev/null; do lacks "$(errand workspace diff "$N" 2>&1)" "private words"; done
    wait $!
    fails grep -r 'private words' "$STATE/checkpoints"
}

confined_hidden_files_and_keys_are_not_copied() {
    mkdir -p app node_modules && echo private | tee app/key.pem node_modules/own.pem ignored >/dev/null
    echo ignored >.gitignore && echo MY_KEY=sk-0123456789 >app/.env && echo shared >node_modules/x && cd app
    export MY_KEY=sk-0123456789 TERMINAL_CONFINED_HIDDEN='["*.pem", "../node_modules/own.pem"]'
    said=$(errand --set 'wrap.profiles={"sh": {"keys": {"MY_KEY": {"hosts": ["api.test"]}}}}' wrap -- \
        sh -c 'cat ../a ../node_modules/* key.pem ../ignored .env 2>&1; echo "$MY_KEY"; echo own >../ignored' 2>&1)
    has "$said" $'a\ncat:' && has "$said" shared && has "$said" "app/.env (it holds the value of MY_KEY)"
    lacks "$said" private && lacks "$said" "$MY_KEY"
    has "$(fails errand workspace apply sh)" "kept from the sandbox"
    is "$(cat ../ignored key.pem .env | xargs)" "private private MY_KEY=$MY_KEY"
}

confined_caches_are_warm_and_stay_the_copys_own() {
    mkdir -p out data vendor/node_modules && printf 'Signature: 8a477f597d28d172789f06886806bc55\n' >out/CACHEDIR.TAG
    echo tracked >vendor/node_modules/t && git add vendor && echo loose >vendor/node_modules/u
    touch -d 2020-01-01 a . && echo built >out/a && echo rows >data/big
    copy() { errand --set 'checkpoints.exclude=["data/"]' wrap --name "$N" -- sh -ec "$1"; }
    is "$(copy 'date -r a +%Y; cat out/a data/big vendor/node_modules/*; echo again >out/a
        echo more >data/new; echo edited >vendor/node_modules/t' | xargs)" "2020 built rows tracked loose"
    # What the owner has built since from another version must not pass for the copy's.
    echo newer >a && echo newer >out/b
    is "$(copy 'cat out/a data/new; test a -nt out/b && cat a' | xargs)" "again more a"
    has "$(fails errand workspace apply "$N")" "Not applied: data (no checkpoint holds it"
    is "$(cat out/a data/* vendor/node_modules/t | xargs)" "built rows edited"
    has "$(errand workspace list)" "$N"
}

confined_a_stash_keeps_the_copy_and_each_branch_comes() {
    git branch "errand/$N" "$(git commit-tree -m Other "HEAD^{tree}")"
    wrap 'git checkout -qb fix/x; git commit -q --allow-empty -m Side; git checkout -q --detach HEAD~
        git commit -q --allow-empty -m Loose; echo b >a; git stash -q'
    has "$(fails errand workspace apply "$N")" "a stash"
    is "$(git for-each-ref --format='%(subject) %(refname:short)' refs/heads/errand | xargs)" \
        "Other errand/$N Loose errand/$N-2 Side errand/$N-fix-x"
    wrap 'git stash pop -q'
    errand workspace apply "$N"
    is "$(cat a) $(errand workspace list --json) $(git branch --list 'errand/*' | wc -l)" "b [] 3"
}

confined_work_in_gits_own_files_is_never_taken_for_none() {
    keeps() { # SCRIPT, and what is said of it
        has "$(wrap "$1" 2>&1)" "$2"
        has "$(fails errand workspace apply "$N")" "The copy stays" && errand workspace discard "$N" && git reset -q --hard
    }
    lines && git checkout -qb other && echo o >a && commit Other && git checkout -q - && echo m >a && commit Main
    keeps 'git tag v1' refs/tags/v1
    keeps 'git worktree add -q ../beside; echo w >../beside/w' "work tree $HOME/beside, which is outside the copy"
    keeps 'echo precious >>lines; git rebase --autostash other || :' "an unfinished rebase"
    has "$(wrap 'git checkout -q HEAD~; git checkout -qb plain HEAD@{1}' 2>&1)" "Nothing changed"
    wrap 'git worktree add -q --detach in; cd in; git commit -q --allow-empty -m Apart'
    errand workspace apply "$N"
    is "$(git log -1 --format=%s "errand/$N-worktrees-in-HEAD")" Apart
}

both_a_repository_that_the_project_tracks_is_files() {
    git clone -q --bare --no-local . fixture.git && touch fixture.git/refs/.keep && commit Fixture
    wrap 'test -z "$(git status -s)"; echo new >fixture.git/description; git -C fixture.git config core.pager evil'
    has "$(fails errand workspace apply "$N" -- fixture.git/description fixture.git/config)" "Not applied: fixture.git/config"
    is "$(git status -s)" " M fixture.git/description"
}

confined_an_undo_gives_back_only_the_copys_own_work() {
    copy() { errand --set terminal.workspace=copy --set "terminal.sandbox=$N" exec -- sh -ec "$1"; }
    copy 'touch a; git status -s; git checkout -q "$(git branch --show-current)"'
    echo b >b
    mkfifo ../input
    copy 'cp b n; cat' <../input &
    exec 3>../input && await shows "$N" +b
    step=$(errand workspace apply "$N" | sed -n 's/.*errand undo //p')
    exec 3>&- && wait $!
    echo mine >u && copy 'test -f u'
    rm u
    errand undo "$step"
    is "$(errand workspace diff "$N" --stat | xargs)" "n | +1 -0 1 changed, +1 -0"
}

both_a_linked_work_tree_with_a_submodule_stands_alone() {
    git init -q ../lib && git -C ../lib commit -q --allow-empty -m Lib
    git -c protocol.file.allow=always submodule -q add ../lib && commit Lib && git worktree add -q ../tree && cd ../tree
    git -c protocol.file.allow=always submodule -q update --init
    wrap 'test -z "$(git status -s)"; test "$(git branch --show-current)" = tree; cd lib; echo l >l; git add l
        git -c user.name=A -c user.email=a@example.test commit -qm Inner; cd ..; git commit -qam Outer'
    errand workspace apply "$N"
    is "$(git log -1 --format=%s "errand/$N") $(git -C lib log -1 --format=%s "errand/$N") $(cat lib/l)" "Outer Inner l"
    git fsck --no-dangling
}

both_a_shallow_clone_and_a_plain_directory_get_their_commits() {
    lines && git clone -q --depth 1 "file://$PWD" ../shallow && cd ../shallow
    wrap 'git commit -q --allow-empty -m Deep' && errand workspace apply "$N"
    is "$(git log --format=%s "errand/$N" | xargs)" "Deep Lines"
    mkdir ../plain && cd ../plain
    wrap 'git init -q; git config core.pager evil; echo x >x; git add x; git -c user.name=A -c user.email=a@example.test commit -qm Start'
    errand workspace apply "$N"
    is "$(git log --format=%s "errand/$N") $(cat x)" "Start x" && fails git config core.pager
}

confined_a_sweep_spares_what_a_copy_needs() {
    lines && wrap 'sed -i 1s/1/one/ lines' && sed -i 9s/9/nine/ lines
    rm -r "$STATE"/workspaces/*/project "$STATE"/workspaces/*/.mark
    touch -d '2 days ago' "$STATE/checkpoints/size"
    (cd ../other && errand --set checkpoints.retention_days=0.000000001 checkpoint create)
    errand workspace apply "$N"
    is "$(sed -n '1p;9p' lines | xargs)" "one nine"
}

confined_a_busy_name_gets_a_number_and_hosts_are_told() {
    mkfifo ../input
    errand wrap -- sh -c 'echo 1 >one; cat; getent hosts first.test; getent hosts second.test || :' <../input >../said 2>&1 &
    exec 3>../input && await shows sh +1
    has "$(errand wrap -- sh -c 'test ! -e one && echo 2 >two' 2>&1)" "workspace apply sh-2"
    errand allow first.test
    exec 3>&- && wait $!
    has "$(cat ../said)" "It has no network." && has "$(cat ../said)" "These hosts were refused: second.test."
    has "$(errand wrap -- true 2>&1)" "Nothing changed" && lacks "$(errand workspace list)" true
    errand wrap -- no-such-program || is $? 127
    has "$(cd ~ && fails errand wrap -- true)" "holds all of your files"
    has "$(fails errand --set terminal.worksapce=copy exec true)" terminal.workspace
}

confined_direct_work_has_the_command_that_undoes_it() {
    rm "$ERRAND_CONFIG" && unset ERRAND_CONFIG && rm ~/.config/errand/config.yaml
    said=$(errand wrap --direct -- sh -c 'echo b >a' 2>&1)
    is "$(cat a)" b && eval "${said##*$'\n'}"
    is "$(cat a)" a
}

confined_the_users_settings_are_given_and_never_overwrite_others() {
    agent() { errand --set 'wrap.profiles={"sh": {"settings": ["~/.agent"]}}' "$@"; }
    mkdir ~/.agent && echo 1 | tee ~/.agent/one ~/.agent/two >/dev/null
    is "$(agent wrap -- sh -c 'cat ~/.agent/*; echo own >~/.agent/two' | xargs)" "1 1"
    echo 2 | tee ~/.agent/one ~/.agent/two >/dev/null
    is "$(agent wrap -- sh -c 'cat ~/.agent/*' | xargs)" "2 own"
    has "$(fails errand --set 'wrap.profiles={"sh": {"settings": ["../x"]}}' wrap -- sh)" "not below the home"
}
