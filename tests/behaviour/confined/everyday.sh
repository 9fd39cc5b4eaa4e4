# shellcheck shell=bash disable=SC2016,SC2088,SC2317
# An everyday session with each toolchain. `home_NAME` sets the user's home up with the tool's own
# commands, and may fetch from a server on the loopback. `work_NAME` is the session, which has no network,
# and `after_NAME` is what the user then sees. The arguments are the name, and `inside` or `outside`.
set -e

SERVER=http://127.0.0.1:8000
OPTIONS=()

serve() {
    mkdir -p ~/served
    python3 -m http.server -d ~/served -b 127.0.0.1 8000 >/dev/null 2>&1 &
    until curl -sf $SERVER >/dev/null; do sleep 0.05; done
}

commit_all() {
    git add -A && git commit -qm "$1"
}

git_user() {
    git config --global user.name Ada
    git config --global user.email ada@example.com
    git config --global init.defaultBranch main
    git config --global protocol.file.allow always
    export GIT_AUTHOR_DATE=2020-01-01T00:00:00Z GIT_COMMITTER_DATE=2020-01-01T00:00:00Z
}

home_git() {
    git_user
    git config --global alias.last 'log -1 --format=%s'
    git config --global merge.conflictStyle diff3
    git config --global pull.rebase true
    git config --global 'includeIf.gitdir:~/project/work/.path' '~/.gitconfig-work'
    git config --file ~/.gitconfig-work user.email ada@work.example.com
    mkdir -p ~/.config/git ~/remotes && echo '*.swp' >~/.config/git/ignore
    git init -q --bare ~/remotes/origin && git init -q && echo a >a && commit_all First
    git remote add origin ~/remotes/origin && git push -q origin main
    OPTIONS=(--set terminal.confined_writable=../remotes)
}
work_git() {
    git switch -c one origin/main && echo b >a && touch a.swp && commit_all Second && git last
    git switch -qc two && git push -qu origin two && git branch -m two three && git branch -vv
    git remote rename origin other && git remote add origin ~/remotes/new && git config user.name 'Ada L' && git remote -v
    echo c >a && touch new && git stash -u && git stash pop -q && git clean -fd && commit_all Third
    git switch -q main && echo d >a && commit_all Fourth
    git merge three || cat a
    git merge --abort && git rebase -q -X theirs three && git gc -q && git branch -D one
    git init -q work/inner && git -C work/inner config user.email
    git clone -q . work/clone && git -C work/clone status -sb && rm -rf work
    git sparse-checkout set docs && git sparse-checkout disable && git status --short
}
after_git() {
    git config --local --list | sort && git log --all --format='%h %an %ae %s' && git fsck --no-dangling && ls -A
}

home_git_lfs() {
    git_user && git lfs install >/dev/null && git init -q && git lfs track '*.bin' >/dev/null
    seq 50000 >a.bin && commit_all First && git switch -qc other && seq 9 >a.bin && commit_all Second
}
work_git_lfs() {
    git switch -q main && wc -c a.bin && touch a.bin && git status --short
    seq 70000 >b.bin && commit_all Third && git cat-file -s HEAD:b.bin && git lfs ls-files
    git clone -q . clone && wc -c clone/b.bin && ls clone/.git/hooks/p*[^e] && rm -rf clone
}
after_git_lfs() {
    git status --short && git lfs fsck
}

home_submodules() {
    git_user && git init -q ~/lib && (cd ~/lib && echo a >a && commit_all First)
    git init -q && git submodule -q add ~/lib one && git submodule -q add ~/lib two && commit_all First
    git submodule -q deinit two
    OPTIONS=(--set terminal.confined_readable=../lib)
}
work_submodules() {
    (cd one && git switch -qc mine && echo b >a && commit_all Second && git checkout -q main && git checkout -q mine)
    git submodule -q update --init two && git submodule -q add ~/lib three && commit_all Second
    git rm -q two && git submodule status && git status --short
}
after_submodules() {
    git submodule status && git -C three log --oneline && git config --local --list | sort
}

home_in_a_submodule() {
    home_submodules && cd one && OPTIONS=()
}
work_in_a_submodule() {
    git switch -qc mine origin/main && echo b >a && commit_all Second && git status -sb
}

home_worktrees() {
    git_user && git init -q && echo a >a && commit_all First && git worktree add -q ../owners
    # An earlier session made these two.
    session 'git worktree add -q ../fix && git worktree add -q inner'
}
work_worktrees() {
    for tree in ../fix inner; do (cd $tree && echo "$tree" >a && commit_all "In $tree"); done
    git worktree remove inner && git gc -q
}
after_worktrees() {
    git log --all --format=%s | sort && git -C ../owners status --short
}

home_subdirectory() {
    git_user && git init -q && mkdir web api && echo a | tee web/a >api/b && echo .env >.gitignore
    commit_all First && echo changed >api/b && touch api/.env api/new && cd web
}
work_subdirectory() {
    git status --short && git switch -qc mine && echo b >a && git commit -qm Second a && git show --stat --format=%s
}
after_subdirectory() {
    git status -sb
}

home_hook_managers() {
    git_user && git init -q ~/hooks && (cd ~/hooks &&
        echo '- {id: a, name: Counts, entry: wc -l, language: system, verbose: true, files: ^a$}' >.pre-commit-hooks.yaml &&
        commit_all First && git tag v1)
    git init -q && echo 'repos: [{repo: /home/ada/hooks, rev: v1, hooks: [id: a]}]' >.pre-commit-config.yaml
    printf 'output: [execution_out]\ncommit-msg: {commands: {a: {run: "head -1 {1}"}}}\n' >lefthook.yml
    lefthook install >/dev/null && pre-commit install --install-hooks >/dev/null && commit_all First >/dev/null 2>&1
}
work_hook_managers() {
    echo a >a && commit_all Second 2>&1 | grep -v duration && git log --format=%s
}

home_account() {
    :
}
work_account() {
    whoami && id -gn && ssh -G example.com </dev/null 2>/dev/null | grep -i '^user \|mine'
    node -p 'os.userInfo().homedir' && python3 -c 'import getpass; print(getpass.getuser())'
}

home_rust() {
    git_user && RUSTUP_INIT_SKIP_PATH_CHECK=yes rustup-init -qy --default-toolchain none --no-modify-path >/dev/null 2>&1
    PATH=~/.cargo/bin:$PATH && rustup -q toolchain link mine /mnt/rust && rustup -q default mine
    cargo new -q --lib ~/lib && (cd ~/lib && commit_all First)
    cargo init -q && cargo add -q --git file:///home/ada/lib && cargo fetch -q && rm -rf ~/lib
    echo 'fn main() { println!("{}", lib::add(1, 2)) }' >src/main.rs
}
work_rust() {
    cargo run -q --offline && cargo install -q --offline --debug --path . && project
}

home_go() {
    mkdir -p ~/served/example.com/lib/@v ~/source/example.com/lib@v1.0.0 && serve
    (cd ~/source && echo 'module example.com/lib' | tee example.com/lib@v1.0.0/go.mod >~/served/example.com/lib/@v/v1.0.0.mod &&
        echo 'package lib; const Answer = 42' >example.com/lib@v1.0.0/lib.go &&
        python3 -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1], "w"); [z.write(it) for it in sys.argv[2:]]' \
            ~/served/example.com/lib/@v/v1.0.0.zip example.com/*/*)
    echo '{"Version":"v1.0.0"}' >~/served/example.com/lib/@v/v1.0.0.info
    go env -w GOPROXY=$SERVER GONOSUMDB=example.com GOFLAGS=-buildvcs=false
    echo 'package main; import "example.com/lib"; func main() { println(lib.Answer) }' >main.go
    go mod init app 2>/dev/null && go get example.com/lib@v1.0.0 2>/dev/null
}
work_go() {
    go env GOFLAGS && go install . && ~/go/bin/app
}

# NAME: puts a wheel with a program of that name on the server's index.
wheel() {
    mkdir -p ~/served/simple/"$1" ~/source/"$1-1.dist-info"
    (cd ~/source && echo "def main(): print('$1 runs')" >"$1.py" &&
        printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1\n' "$1" >"$1-1.dist-info/METADATA" &&
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >"$1-1.dist-info/WHEEL" &&
        printf '[console_scripts]\n%s = %s:main\n' "$1" "$1" >"$1-1.dist-info/entry_points.txt" &&
        echo "$1-1.dist-info/RECORD,," >"$1-1.dist-info/RECORD" &&
        python3 -m zipfile -c ~/served/simple/"$1/$1-1-py3-none-any.whl" "$1.py" "$1-1.dist-info")
    PATH=~/.local/bin:$PATH
}

home_uv() {
    wheel alpha && wheel beta && serve && export UV_DEFAULT_INDEX=$SERVER/simple
    uvx -q alpha >/dev/null && uv -q tool install beta
}
work_uv() {
    export UV_OFFLINE=1
    uvx -q alpha && beta && uv -q init --vcs none && uv -q add alpha && uv run -q alpha
    uv -q tool install alpha && alpha && uv -q tool uninstall beta && uv tool list
}

home_pip() {
    wheel alpha && wheel beta && wheel gamma && cp ~/served/simple/*/*.whl .
    PIP_NO_INDEX=1 && PIP_FIND_LINKS=$(python3 -c 'import ensurepip; print(*ensurepip.__path__)')/_bundled
    export PIP_NO_INDEX PIP_FIND_LINKS
    pip install -q --user alpha-*.whl && pipx install -q ./beta-*.whl
}
work_pip() {
    alpha && beta && pip install -q --user gamma-*.whl && gamma
    python3 -m venv .venv && .venv/bin/pip install -q --no-index alpha-*.whl && .venv/bin/alpha
    python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1]))'
}

home_poetry() {
    wheel alpha && wheel beta && cp ~/served/simple/*/*.whl .
    printf '[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = "^3"\n' >pyproject.toml
    poetry config keyring.enabled false && poetry add -q ./alpha-*.whl
}
work_poetry() {
    poetry run alpha && poetry add -q ./beta-*.whl && poetry run beta
}

# NAME: puts a package with a program of that name on the server's registry.
package() {
    mkdir -p ~/source/package ~/served
    echo "{\"name\": \"$1\", \"version\": \"1.0.0\", \"bin\": {\"$1\": \"cli.js\"}}" >~/source/package/package.json
    printf '#!/usr/bin/env node\nconsole.log("%s runs")\n' "$1" >~/source/package/cli.js && chmod +x ~/source/package/cli.js
    mkdir -p ~/source/package/.vscode && echo '{}' >~/source/package/.vscode/settings.json
    tar -C ~/source -czf ~/served/"$1.tgz" package
    local dist
    dist="{\"tarball\": \"$SERVER/$1.tgz\", \"integrity\": \"sha512-$(openssl sha512 -binary ~/served/"$1.tgz" | base64 -w0)\"}"
    echo "{\"name\": \"$1\", \"dist-tags\": {\"latest\": \"1.0.0\"}, \"time\": {\"1.0.0\": \"2020-01-01T00:00:00Z\"}, \"versions\":
        {\"1.0.0\": {\"name\": \"$1\", \"version\": \"1.0.0\", \"bin\": {\"$1\": \"cli.js\"}, \"dist\": $dist}}}" >~/served/"$1"
    echo '{"name": "app"}' >package.json && npm config set registry $SERVER
}

home_npm() {
    package alpha && package beta && serve && npm config set prefix ~/.npm-global && PATH=~/.npm-global/bin:$PATH
    npm install -s --no-audit alpha && npm install -sg beta
}
work_npm() {
    npm ci -s --offline --no-audit && npx alpha && beta && npm install -sg --offline alpha && alpha
}

home_pnpm() {
    package alpha && package beta && serve && pnpm -s add alpha beta && pnpm -s remove beta
}
work_pnpm() {
    pnpm -s add --offline beta && pnpm exec beta && rm -rf node_modules && pnpm -s install --offline && pnpm exec alpha && test ! -e .pnpm-store
}

home_yarn() {
    package alpha && serve && touch yarn.lock
    printf 'npmRegistryServer: %s\nunsafeHttpWhitelist: [127.0.0.1]\nenableTelemetry: false\n' $SERVER >.yarnrc.yml
    yarn add alpha >/dev/null
}
work_yarn() {
    yarn install --immutable >/dev/null && yarn alpha
}

home_bun() {
    package alpha && serve && bun add --silent alpha && rm -r node_modules
}
work_bun() {
    bun install --silent --frozen-lockfile && bun run --silent alpha
}

home_deno() {
    serve && echo 'export const answer = 42' >~/served/lib.js
    echo "import { answer } from '$SERVER/lib.js'; console.log(answer)" >main.js && deno -q cache -I main.js
}
work_deno() {
    deno -q run -I --cached-only main.js
}

# Puts a release of Node on the server, which tells that it is the one that runs.
node_release() {
    local name
    name=node-v1.2.3-linux-$(node -p process.arch)
    mkdir -p ~/served/v1.2.3 ~/source/"$name"/bin && printf '#!/bin/sh\necho v1.2.3\n' >~/source/"$name"/bin/node
    chmod +x ~/source/"$name"/bin/node && tar -C ~/source -cJf ~/served/v1.2.3/"$name.tar.xz" "$name"
}

home_fnm() {
    node_release && serve && export XDG_RUNTIME_DIR=/tmp/run && mkdir "$XDG_RUNTIME_DIR"
    fnm install --progress never --node-dist-mirror $SERVER 1.2.3 >/dev/null && eval "$(fnm env --shell bash)"
}
work_fnm() {
    node --version
}

home_mise() {
    node_release && mkdir -p ~/.local/share/mise/installs/node && mv ~/source/node-* ~/.local/share/mise/installs/node/1.2.3
    export MISE_OFFLINE=1 && mise use -qg node@1.2.3 && mise reshim && PATH=~/.local/share/mise/shims:$PATH
    printf '[env]\nMINE = "set"\n' >mise.toml && mise trust -q
}
work_mise() {
    node --version && mise exec -- printenv MINE
}

# A Nix profile is a chain of links into a store. No daemon is at hand, so this one is laid out by hand.
home_profile_links() {
    mkdir -p ~/store/hello/bin ~/.local/state/nix/profiles && printf '#!/bin/sh\necho hello\n' >~/store/hello/bin/hello
    chmod +x ~/store/hello/bin/hello && ln -s ~/store/hello ~/.local/state/nix/profiles/profile
    ln -s .local/state/nix/profiles/profile ~/.nix-profile && PATH=~/.nix-profile/bin:$PATH
}
work_profile_links() {
    hello
}

home_ruby() {
    for name in alpha beta; do
        mkdir -p lib && echo "puts '$name runs'" >lib/$name.rb
        echo "Gem::Specification.new('$name', '1') { _1.summary = 'A'; _1.authors = ['A']; _1.files = ['lib/$name.rb'] }" >$name.gemspec
        gem build --silent $name.gemspec
    done
    rm -r lib && gem install --silent --user-install --local alpha-1.gem
}
work_ruby() {
    ruby -ralpha -e '' && gem install --silent --user-install --local beta-1.gem && ruby -rbeta -e ''
}

home_java() {
    mkdir -p ~/.m2/repository/org/example/parent/1
    local head='<project><modelVersion>4.0.0</modelVersion>' name='<groupId>org.example</groupId><artifactId>parent</artifactId><version>1</version>'
    echo "$head$name<packaging>pom</packaging></project>" >~/.m2/repository/org/example/parent/1/parent-1.pom
    echo "$head<parent>$name</parent><artifactId>app</artifactId></project>" >pom.xml
}
work_java() {
    echo 'class A { public static void main(String[] all) { System.out.println(System.getProperty("user.home")); } }' >A.java
    mvn -q -o validate && java A.java
}

home_c() {
    echo 'int main(void) { int answer = 42; return answer - 42; }' >a.c
}
work_c() {
    make -s CFLAGS=-g a && gdb -q -batch -ex 'break main' -ex run -ex 'bt' ./a | grep -v ^Using
    strace -e trace=exit_group ./a
}

home_browser() {
    echo '<script>document.write(6 * 7)</script>' >a.html
}
work_browser() {
    chromium --headless --disable-background-networking --dump-dom "file://$PWD/a.html" 2>/dev/null
}

# COMMAND: runs it as a session's.
session() {
    if [ "$PLACE" = inside ]; then
        errand --backend confined "${OPTIONS[@]}" exec -- bash -ec "$1"
    else
        bash -ec "$1"
    fi
}

PLACE=$2
"home_$1" >&2
for server in $(jobs -p); do kill "$server"; done
# `&&` hides a failure from `set -e`, so each line of a session is checked.
session "exec 2>&1; $(declare -f commit_all)
$(sed -n "/^work_$1() {/,/^}/{/^  /s/$/ || exit/p}" "$0")" 2>&1
if declare -F "after_$1" >/dev/null; then "after_$1" 2>&1; fi
