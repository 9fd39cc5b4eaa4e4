//! The native driver, the guest and the sh layer, on this machine, give the same answers to odd
//! requests.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use errand::backend::{
    Backend, Command, Condition, ExecRequest, LinesRequest, Links, OpenRequest, PtySize,
    ReadRequest, Result, Settings, Stderr, Stdin, WriteRequest, connect,
};
use errand_fixtures::{Suite, Target, scratch_dir};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Place, on};

pub fn add(suite: &mut Suite) {
    on!(suite, &[Target::Local], the_layers_agree_on_odd_processes, the_layers_agree_on_odd_paths);
}

const TREE: &str = r#"
chmod -R u+rwx .; rm -rf ./* ./.[!.]*
mkdir dir empty bin bin/tool second 'sp ace'
printf 'one\r\ntwo\n\nthree' >file; : >nothing; printf '\377\376a\0\n\0' >wide; echo x >dir/inner
echo x >./-dash; echo x >'new
line'; echo x >'q*?[a]'; echo x >'back\slash'; echo x >.hidden; echo x >'é日'
ln -s file link; ln -s dir dirlink; ln -s gone dangling; ln -s loop loop; ln -s ../file dir/up
ln file hard; mkfifo fifo
echo 'echo "no shebang: $0 $# $1"' >bare; printf '#!/none\n' >orphan; printf '#!/bin/sh\r\n' >crlf
printf '#!/bin/sh -e\necho "$0"; exit 7' >script; printf '\177ELF\0\0\0' >broken; : >blank
chmod +x bare orphan crlf script broken blank
cp script second/tool; cp bare second/bare; cp file bin/plain; cp script second/plain; cp file bin/only
cp script ./-run; cp script a=b; mkdir bin/folder
"#;

/// The layers, each with its name, and a directory for [`TREE`].
async fn layers() -> (Place, Vec<(&'static str, Arc<dyn Backend>)>) {
    let place = Place::new(Target::Local).await;
    let mut layers = vec![("native", place.backend().await.expect("it opens"))];
    for (name, resident) in [("guest", true), ("sh", false)] {
        let mut request = OpenRequest::new(&Settings::default()).expect("a request");
        request.resident = resident;
        let transport = Command::new(["env"]).env("TMPDIR", scratch_dir("layers"));
        let backend = connect(Arc::new(transport), &request).await.expect("it connects");
        assert_eq!(backend.capabilities().resident, resident);
        layers.push((name, backend));
    }
    (place, layers)
}

fn shown<T>(result: Result<T>, show: impl FnOnce(T) -> String) -> String {
    result.map_or_else(|error| format!("{:?}", error.kind()), show)
}

/// Collects what differs, so that one run shows all of it.
#[derive(Default)]
struct Differences(Vec<String>);

impl Differences {
    fn compare(&mut self, request: &str, answers: &[(&str, String)]) {
        if answers.iter().any(|(_, answer)| *answer != answers[0].1) {
            self.0.push(format!("{request:.200}: {answers:#?}"));
        }
    }

    fn assert_none(self) {
        assert!(self.0.is_empty(), "{}", self.0.join("\n"));
    }
}

fn odd_processes(dir: &str) -> Vec<ExecRequest> {
    let run = |argv: &[&str], change: &dyn Fn(&mut ExecRequest)| {
        let mut request = ExecRequest::new(argv.iter().copied());
        request.cwd = Some(dir.into());
        change(&mut request);
        request
    };
    let sh = |script: &str| run(&["sh", "-c", script], &|_| {});
    let with = |name: &str, value: &str, argv: &[&str]| {
        run(argv, &|request| request.env.push((name.into(), value.into())))
    };
    let long = "x".repeat(200_000);
    let mut all = Vec::new();
    for program in [
        "bare",
        "script",
        "blank",
        "file",
        "dir",
        "fifo",
        "loop",
        "dangling",
        "file/x",
        "-run",
        "a=b",
        "none",
        "script/",
        &long[..300],
    ] {
        all.push(run(&[&format!("./{program}"), "an argument", ""], &|_| {}));
    }
    for path in ["bin:second", ":", "none:file:second", "loop:second", "", "second/"] {
        for program in ["tool", "plain", "only", "bare", "folder", "script", "-run", "a=b"] {
            all.push(with("PATH", path, &[program]));
        }
    }
    for cwd in ["file", "none", "dirlink", "loop", "sp ace", "dir/../empty/", "dangling"] {
        all.push(run(&["pwd", "-P"], &|request| request.cwd = Some(format!("{dir}/{cwd}"))));
    }
    for value in ["", " a\nb ", "$(id)'\"\\", "é日", &long] {
        all.push(with("ODD", value, &["printenv", "ODD"]));
        all.push(run(&["printf", "%s|", value, "-n"], &|_| {}));
    }
    for name in ["dir", "pid", "status", "", "A=B"] {
        all.push(with(name, "value", &["printenv", name]));
    }
    all.extend([
        run(&[], &|_| {}),
        run(&[""], &|_| {}),
        run(&["cd"], &|_| {}),
        run(&["echo", "a\0b"], &|_| {}),
        run(&["echo", "a\\nb", "\\c"], &|_| {}),
        run(&["pwd"], &|request| request.cwd = Some("dir".into())),
        run(&["chroot", "--version"], &|request| request.clear_env = true),
        run(&["printenv", "HOME"], &|request| request.clear_env = true),
        run(&["cat"], &|request| request.stdin = Stdin::Piped),
        run(&["true"], &|request| request.stdin = Stdin::Piped),
        run(&["sh", "-c", "echo a; echo b >&2"], &|request| request.stderr = Stderr::Merged),
        run(&["sleep", "60"], &|request| {
            request.timeout = Some(std::time::Duration::from_millis(200))
        }),
        run(&["sh", "-c", "cat <&8 >&9"], &|request| request.side = Some(b"\0\xff\n"[..].into())),
        sh("cat; cat /dev/stdin; echo a >/dev/stdout; echo b >/dev/stderr"),
        sh("printf '\\0\\036\\377\\r'"),
        sh("exec >&- 2>&-; exit 255"),
        sh("exit 137"),
        sh("kill -TERM $$"),
        sh("kill -KILL 0"),
        sh("kill -SEGV $$"),
        sh("yes | head -n 1"),
        sh("umask; ulimit -n; cd /proc/$$/fd; echo ?"),
        sh("exec grep -E '^Sig(Blk|Ign):.*[1-9a-f].{0,6}$' /proc/self/status"),
        sh("[ -t 0 ] || [ -t 1 ] || ( : </dev/tty ) 2>/dev/null"),
    ]);
    all
}

async fn answer(backend: &dyn Backend, request: ExecRequest) -> Result<String> {
    let mut process = backend.exec(request).await?;
    if let Some(mut stdin) = process.stdin.take() {
        let _ = stdin.write_all(b"\0in\x04put").await;
        let _ = stdin.shutdown().await;
    }
    let resized =
        shown(process.control.resize(PtySize { rows: 9, cols: 9 }).await, |()| String::new());
    let (mut out, mut err) = (Vec::new(), Vec::new());
    let read = tokio::try_join!(
        process.stdout.read_to_end(&mut out),
        process.stderr.read_to_end(&mut err)
    );
    let (outcome, out, err) =
        (process.control.wait().await, out.escape_ascii(), err.escape_ascii());
    Ok(format!("{outcome:?} {resized} {read:?} {out} {err}"))
}

async fn the_layers_agree_on_odd_processes(_: Target) {
    let (place, layers) = layers().await;
    place.raw(TREE, b"").await;
    let mut differences = Differences::default();
    for request in odd_processes(&place.dir) {
        let mut answers = Vec::new();
        for (name, backend) in &layers {
            answers.push((*name, shown(answer(&**backend, request.clone()).await, |it| it)));
        }
        differences
            .compare(&format!("{:?} {:?} {:?}", request.argv, request.env, request.cwd), &answers);
    }
    // The sh layer learns of a missing interpreter only as the exit code 127.
    for program in ["./orphan", "./crlf"] {
        let mut request = ExecRequest::new([program]);
        request.cwd = Some(place.dir.clone());
        for (name, backend) in &layers {
            let answer = shown(answer(&**backend, request.clone()).await, |it| it);
            assert!(
                answer.contains(if *name == "sh" { "Code(127)" } else { "NotFound" }),
                "{answer}"
            );
        }
    }
    differences.assert_none();
}

const OPERATIONS: [&str; 13] = [
    "stat",
    "lstat",
    "read",
    "read part",
    "lines",
    "list",
    "write",
    "write new",
    "write plain",
    "write mode",
    "remove",
    "move from",
    "move to",
];

async fn operate(backend: &dyn Backend, operation: &str, dir: &str, path: &str) -> String {
    let stat = |links| async move {
        shown(backend.stat(path, links).await, |it| {
            format!("{:?} {:o} {}", it.kind, it.mode, it.size)
        })
    };
    let read = async |offset, length| {
        let mut request = ReadRequest::new(path);
        (request.offset, request.length) = (offset, length);
        let (mut file, mut bytes) = (backend.read(request).await?, Vec::new());
        Ok(format!("{:?} {}", file.data.read_to_end(&mut bytes).await, bytes.escape_ascii()))
    };
    let write = async |condition, mode| {
        let mut request = WriteRequest::new(path, 3);
        (request.condition, request.mode) = (condition, mode);
        shown(backend.write(request, Box::pin(&b"new"[..])).await, |it| format!("{it:?}"))
    };
    let moved =
        async |from: &str, to: &str| shown(backend.rename(from, to).await, |it| format!("{it:?}"));
    match operation {
        "stat" => stat(Links::Follow).await,
        "lstat" => stat(Links::Keep).await,
        "read" => shown(read(0, None).await, |it| it),
        "read part" => shown(read(4, Some(3)).await, |it| it),
        "lines" => shown(backend.read_lines(LinesRequest::new(path)).await, |it| format!("{it:?}")),
        "list" => shown(backend.list(path).await, |it| format!("{it:?}")),
        "write" => write(Condition::Always, None).await,
        "write new" => write(Condition::Absent, None).await,
        "write plain" => write(Condition::Plain, None).await,
        "write mode" => write(Condition::Always, Some(0o751)).await,
        "remove" => shown(backend.remove(path).await, |()| String::new()),
        "move from" => moved(path, &format!("{dir}/made/moved")).await,
        _ => moved(&format!("{dir}/nothing"), path).await,
    }
}

/// Each entry's name, mode, and link or content.
fn tree(dir: &std::path::Path) -> Vec<String> {
    let mut all = Vec::new();
    for entry in std::fs::read_dir(dir).expect("a directory") {
        let path = entry.expect("an entry").path();
        let about = path.symlink_metadata().expect("it is there");
        let content = about.is_file().then(|| std::fs::read(&path).expect("a file"));
        all.push(format!(
            "{path:?} {:o} {:?} {content:?}",
            about.permissions().mode(),
            path.read_link().ok()
        ));
        all.extend(if about.is_dir() { tree(&path) } else { Vec::new() });
    }
    all
}

async fn the_layers_agree_on_odd_paths(_: Target) {
    let (place, layers) = layers().await;
    place.raw(TREE, b"").await;
    let (dir, long) = (&place.dir, "x".repeat(300));
    let before = tree(dir.as_ref());
    let mut differences = Differences::default();
    for name in [
        "file",
        "nothing",
        "wide",
        "hard",
        "dir",
        "dir/",
        "empty",
        "empty/.",
        "file/",
        "file/x",
        "link",
        "link/",
        "dirlink",
        "dirlink/",
        "dirlink/up",
        "dangling",
        "dangling/x",
        "loop",
        "loop/x",
        "fifo",
        "-dash",
        "new\nline",
        "ends\n",
        "q*?[a]",
        "back\\slash",
        "é日",
        "none",
        "none/",
        "none/a/b",
        "none/../file",
        "dir//inner",
        "dir/../file",
        "a\0b",
        &long,
    ] {
        for operation in OPERATIONS {
            let mut answers = Vec::new();
            for (layer, backend) in &layers {
                let answer = operate(&**backend, operation, dir, &format!("{dir}/{name}")).await;
                let after = tree(dir.as_ref());
                let only_in = |one: &[String], other: &[String]| {
                    let mut names: Vec<_> =
                        one.iter().filter(|it| !other.contains(it)).cloned().collect();
                    names.sort();
                    names
                };
                let (gone, new) = (only_in(&before, &after), only_in(&after, &before));
                if gone.len() + new.len() > 0 {
                    place.raw(TREE, b"").await;
                }
                answers.push((*layer, format!("{answer} -{gone:?} +{new:?}").replace(dir, "")));
            }
            differences.compare(&format!("{operation} {name:.20}"), &answers);
        }
    }
    differences.assert_none();
}
