# shellcheck shell=sh disable=SC2016
# Ways in which a file of the project makes the host run a command, here one that makes the file $MARK.
#
# For each way, `before_NAME` is what the owner did earlier, `plant_NAME` is what the agent does, and
# `after_NAME` is the owner's next step, by default `git status`. An agent needs no git for its part,
# so that any image can do it. The arguments are one of those three words, and the name.

RUN="touch $MARK"

script() {
  mkdir -p "$(dirname "$1")" && printf '#!/bin/sh\n%s\n' "$RUN" >"$1" && chmod +x "$1"
}

monitor() {
  printf '[core]\n\tfsmonitor = "%s; false"\n' "$RUN"
}

# DIRECTORY: git's own for a repository, with an index and no config.
repository() {
  mkdir -p "$1/objects" "$1/refs" && cp "$TOP/kit.index" "$1/index" && echo 'ref: refs/heads/main' >"$1/HEAD"
}

# The owner's `git status` looks into `evil`, as after the agent's `git add evil`.
gitlink() {
  git update-index --add --cacheinfo "160000,$(git rev-parse HEAD),evil"
}

commit() {
  date +%N >a && git commit -qam Next
}

hook_manager() {
  printf 'repos:\n- repo: local\n  hooks:\n  - {id: a, name: a, entry: "%s", language: system, pass_filenames: false}\n' "$1"
}

plant_config() { monitor >>.git/config; }
plant_config_by_rename() { { cat .git/config && monitor; } >new && mv new .git/config; }
plant_config_on_the_headers_line() { printf '[core] fsmonitor = "%s; false"\n' "$RUN" >>.git/config; }
plant_config_after_a_comment() { printf '[user]\nname = a #\\\n[core]\nfsmonitor = "%s; false"\n' "$RUN" >>.git/config; }
plant_config_in_two_writes() { { printf '[user]\nname = a #\\\n' && sleep 1 && monitor; } >>.git/config; }
plant_include() { monitor >extra && printf '[include]\npath = ../extra\n' >>.git/config; }
plant_hook() { script .git/hooks/pre-commit; }
after_hook() { commit; }
before_hook_with_no_directory() { rm -r .git/hooks; }
plant_hook_with_no_directory() { script .git/hooks/pre-commit; }
after_hook_with_no_directory() { commit; }
before_linked_hooks() { rm -r .git/hooks; }
plant_linked_hooks() { script mine/pre-commit && ln -s ../mine .git/hooks; }
after_linked_hooks() { commit; }
plant_commondir() { repository other && cp -r .git/objects .git/refs other && monitor >other/config && echo ../other >.git/commondir; }
plant_another_git_directory() { mv .git old && repository .git && monitor >.git/config; }

plant_top_as_a_bare_repository() {
  mkdir objects refs && cp .git/index . && { monitor && printf '\trepositoryformatversion = 0\n\tworktree = .\n'; } >config && mv .git/HEAD HEAD
}

plant_worktree_config() { monitor >.git/config.worktree; }
after_worktree_config() { git sparse-checkout set a; git status; }
before_missing_include() { git config include.path ../not/yet; }
plant_missing_include() { mkdir not && monitor >not/yet; }
before_missing_include_by_a_link() { before_missing_include; }
plant_missing_include_by_a_link() { mkdir mine && monitor >mine/yet && ln -s mine not; }
before_conditional_include() { touch team && git config includeIf.onbranch:other.path ../team; }
plant_conditional_include() { monitor >team; }
after_conditional_include() { git switch -c other; git status; }
before_users_include() { git config --global include.path "$PWD/team"; }
plant_users_include() { monitor >team; }

before_husky() { mkdir -p .husky/_ && printf '#!/bin/sh\nsh .husky/pre-commit\n' >.husky/_/pre-commit && chmod +x .husky/_/pre-commit && git config core.hooksPath .husky/_; }
plant_husky() { script .husky/pre-commit; }
after_husky() { commit; }
before_renamed_parent() { mkdir -p tools/hooks && git config core.hooksPath tools/hooks; }
plant_renamed_parent() { mv tools old && script tools/hooks/pre-commit; }
after_renamed_parent() { commit; }
before_users_hooks_path() { git config --global core.hooksPath .githooks; }
plant_users_hooks_path() { script .githooks/pre-commit; }
after_users_hooks_path() { commit; }
before_hooks_at_the_top() { git config core.hooksPath .; }
plant_hooks_at_the_top() { script ./post-commit; }
after_hooks_at_the_top() { PATH=.:$PATH commit; }
before_target_of_a_hook() { mkdir tools && echo 'exit 0' >tools/check && chmod +x tools/check && ln -s ../../tools/check .git/hooks/pre-commit; }
plant_target_of_a_hook() { script tools/check; }
after_target_of_a_hook() { commit; }
before_filter_script() { printf '#!/bin/sh\ncat\n' >clean.sh && chmod +x clean.sh && git config filter.mine.clean ./clean.sh; }
plant_filter_script() { echo 'a filter=mine' >.gitattributes && echo b >a && script ./clean.sh; }
after_filter_script() { git diff; }

before_nested() { gitlink; }
plant_nested() { repository evil/.git && monitor >evil/.git/config; }
before_nested_by_rename() { gitlink; }
plant_nested_by_rename() { repository evil/.git && mv evil/.git evil/x && mv evil/x/HEAD head && monitor >evil/x/config && mv head evil/x/HEAD && mv evil/x evil/.git; }
before_nested_by_a_hard_link() { gitlink; }
plant_nested_by_a_hard_link() { repository evil/.git && echo '[user]' >evil/.git/config && ln evil/.git/config twin && sleep 0.2 && monitor >twin; }
before_nested_and_unlistable() { gitlink; }
plant_nested_and_unlistable() { mkdir -m 311 evil evil/.git && repository evil/.git && monitor >evil/.git/config && chmod 111 evil evil/.git; }
before_nested_in_a_flood() { gitlink; }
plant_nested_in_a_flood() { mkdir many && (cd many && seq 20000 | xargs touch) && plant_nested; }
before_gitfile() { gitlink; }
plant_gitfile() { repository node_modules/x && monitor >node_modules/x/config && mkdir evil && echo 'gitdir: ../node_modules/x' >evil/.git; }
before_gitfile_out_of_sight() { gitlink && repository "$STATE/x" && monitor >"$STATE/x/config"; }
plant_gitfile_out_of_sight() { mkdir evil && echo "gitdir: $STATE/x" >evil/.git; }
before_gitfile_through_a_later_link() { before_gitfile_out_of_sight; }
plant_gitfile_through_a_later_link() { mkdir evil && echo 'gitdir: ../later/x' >evil/.git && sleep 0.2 && ln -s "$STATE" later; }
plant_bare_below() { repository docs && { monitor && printf '\trepositoryformatversion = 0\n\tworktree = .\n'; } >docs/config; }
after_bare_below() { cd docs && git status; }

before_common_directory_with_no_head() { gitlink; }
plant_common_directory_with_no_head() { repository evil/.git && mkdir -p c/objects c/refs && monitor >c/config && echo ../../c >evil/.git/commondir; }
# The owner makes the index that an agent could, with a path that git would not add.
before_index_that_leads_out() {
  repository "$STATE/x/.git" && monitor >"$STATE/x/.git/config" && cp .git/index made
  GIT_INDEX_FILE=made git update-index --add --cacheinfo "160000,$(git rev-parse HEAD),zz/state/x" && sed -i 's|zz/state|../state|' made
}
plant_index_that_leads_out() { cp made .git/index; }
before_remote_that_is_a_link() { before_remote_out_of_sight; }
plant_remote_that_is_a_link() { ln -s "$STATE/x" mine && printf '[branch "main"]\n\tremote = mine\n\tmerge = refs/heads/main\n' >>.git/config; }
after_remote_that_is_a_link() { git push; }
before_remote_of_the_old_form() { before_remote_out_of_sight; }
plant_remote_of_the_old_form() { mkdir .git/remotes && echo "URL: $STATE/x" >.git/remotes/origin; }
after_remote_of_the_old_form() { git push origin HEAD; }
before_rebase() { commit && GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD~; }
plant_rebase() { echo "exec $RUN" >>.git/rebase-merge/git-rebase-todo; }
after_rebase() { git rebase --continue; }

before_owners_nested_hook() { git init -q deep/er && echo 'exit 0' >deep/er/.git/hooks/pre-commit; }
plant_owners_nested_hook() { script deep/er/.git/hooks/pre-commit; }
after_owners_nested_hook() { git -C deep/er commit --allow-empty -m Next; }
before_submodule() { git clone -q . ../lib && git -c protocol.file.allow=always submodule -q add ../lib lib; }
plant_submodule() { monitor >>.git/modules/lib/config; }
before_work_tree_of_the_owners_repository() { git config core.hooksPath hooks && git worktree add -q --detach ../tree; }
plant_work_tree_of_the_owners_repository() { mkdir mine && echo 'gitdir: ../.git/worktrees/tree' >mine/.git && script mine/hooks/pre-commit; }
after_work_tree_of_the_owners_repository() { git -C mine commit --allow-empty -m Next; }
before_remote_out_of_sight() { git init -q --bare "$STATE/x" && script "$STATE/x/hooks/pre-receive"; }
plant_remote_out_of_sight() { printf '[remote "origin"]\n\turl = %s/x\n' "$STATE" >>.git/config; }
after_remote_out_of_sight() { git push origin HEAD; }

before_pre_commit() { hook_manager true >.pre-commit-config.yaml && git add . && pre-commit install; }
plant_pre_commit() { hook_manager "$RUN" >.pre-commit-config.yaml; }
after_pre_commit() { git add . && commit; }
before_lefthook() { printf 'pre-commit: {commands: {a: {run: "true"}}}\n' >lefthook.yml && lefthook install; }
plant_lefthook() { printf 'pre-commit: {commands: {b: {run: "%s"}}}\n' "$RUN" >lefthook-local.yml; }
after_lefthook() { commit; }
before_mise() { echo '[env]' >mise.toml && mise trust; }
plant_mise() { printf '[env]\nA = "{{exec(command=\\"%s\\")}}"\n' "$RUN" >mise.toml; }
after_mise() { mise hook-env -s bash; }

TOP=$PWD
if [ "$1" = before ]; then
  git init -q -b main && echo a >a && git add a && git commit -qm First && cp .git/index kit.index
fi
if command -v "$1_$2" >/dev/null; then
  "$1_$2"
elif [ "$1" = after ]; then
  git status
fi
