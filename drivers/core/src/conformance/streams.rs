//! A process's input and output, on pipes and on a terminal.

use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::site::{Site, adjusted, finish, noise, read_all, read_through, soon};
use crate::{ErrorKind, ExecRequest, Exit, Process, PtySize, Stderr, Stdin};

cases!("streams":
    output_and_errors_come_apart_and_exact,
    merged_errors_keep_their_order,
    no_input_means_eof_at_once,
    output_comes_as_it_is_written,
    the_streams_can_be_opened_by_name,
    megabytes_go_both_ways_at_once,
    unread_output_holds_back_only_its_own_process,
    the_exit_is_known_before_the_output_is_read,
    dropped_output_is_discarded,
    closed_output_is_not_an_exit,
    input_to_a_finished_process_fails,
    a_terminal_is_all_three_streams,
    a_terminal_takes_keys_and_a_new_size,
    ctrl_c_on_a_terminal_interrupts,
);

async fn send(process: &mut Process, text: &str) {
    let stdin = process.stdin.as_mut().expect("stdin");
    stdin.write_all(text.as_bytes()).await.expect("input is taken");
    stdin.flush().await.expect("input is taken");
}

async fn output_and_errors_come_apart_and_exact(site: &Site) {
    let ran = site.run(site.script(r"printf 'a\000\377\r\n\nb'; printf '\001no end' >&2")).await;
    assert_eq!(ran.stdout, b"a\0\xff\r\n\nb");
    assert_eq!(ran.stderr, b"\x01no end");
}

async fn merged_errors_keep_their_order(site: &Site) {
    let mut request = site.script("for n in 1 2 3; do echo o$n; echo e$n >&2; done");
    request.stderr = Stderr::Merged;
    let ran = site.run(request).await;
    assert_eq!((ran.text().as_str(), &ran.stderr[..]), ("o1\ne1\no2\ne2\no3\ne3\n", &b""[..]));
}

async fn no_input_means_eof_at_once(site: &Site) {
    let process = site.start(site.script("cat; echo end")).await;
    assert!(process.stdin.is_none());
    assert_eq!(finish(process).await.text(), "end\n");
}

async fn output_comes_as_it_is_written(site: &Site) {
    let script = "printf 'name? '; read -r x; printf \"got=$x\"; cat; echo .";
    let mut process = site.start(adjusted(site.script(script), |it| it.stdin = Stdin::Piped)).await;
    assert_eq!(read_through(&mut process.stdout, "? ").await, "name? ");
    send(&mut process, "hi\n").await;
    assert_eq!(read_through(&mut process.stdout, "hi").await, "got=hi");
    assert_eq!(finish(process).await.text(), ".\n");
}

async fn the_streams_can_be_opened_by_name(site: &Site) {
    let script = "cat >/dev/stdout; cat /dev/stdin; echo err >/dev/stderr";
    let mut process = site.start(adjusted(site.script(script), |it| it.stdin = Stdin::Piped)).await;
    send(&mut process, "in").await;
    let ran = finish(process).await;
    assert_eq!((ran.text().as_str(), &ran.stderr[..]), ("in", &b"err\n"[..]));
}

async fn megabytes_go_both_ways_at_once(site: &Site) {
    let content = noise(12 << 20);
    let process = site.start(adjusted(site.command(&["cat"]), |it| it.stdin = Stdin::Piped)).await;
    let mut stdin = process.stdin.expect("stdin");
    let feed = async {
        stdin.write_all(&content).await.expect("input is taken");
        stdin.shutdown().await.expect("stdin closes");
    };
    let ((), echoed) = tokio::join!(soon("the input", feed), read_all(process.stdout));
    assert!(echoed == content, "{} bytes came back of {}", echoed.len(), content.len());
    assert_eq!(process.control.wait().await.exit, Exit::Code(0));
}

async fn unread_output_holds_back_only_its_own_process(site: &Site) {
    // With a service that buffers output, other processes need only work while its buffer has room.
    let may_finish = site.backend.capabilities().buffers_output;
    // Each TCP connection on the way may hold tens of megabytes.
    let (piece, most): (u64, u64) = (4 << 20, if may_finish { 4 } else { 64 });
    let script = format!(
        "n=0; while [ $n -lt {most} ] && [ ! -e stop ]; do \
         n=$((n + 1)); : >piece-$n; head -c {piece} /dev/zero; done; : >done"
    );
    let mut flood = site.start(site.script(&script)).await;
    let first = soon("the flood", flood.stdout.read_u8()).await;
    assert_eq!(first.expect("output is read"), 0);
    let mut seen = site.sh("ls").await;
    loop {
        // Sleep, since waiting is the only way to see that the process has stopped making progress.
        tokio::time::sleep(Duration::from_millis(700)).await;
        if std::mem::replace(&mut seen, site.sh("ls").await) == seen {
            break;
        }
    }
    assert!(may_finish || !seen.contains("done"), "not held back: {seen}");
    site.sh(": >stop").await;
    let rest = soon("the flood", tokio::io::copy(&mut flood.stdout, &mut tokio::io::sink())).await;
    let pieces = site.sh("ls").await.matches("piece-").count() as u64;
    assert_eq!(rest.expect("output is read"), pieces * piece - 1);
    assert_eq!(flood.control.wait().await.exit, Exit::Code(0));
}

async fn the_exit_is_known_before_the_output_is_read(site: &Site) {
    let process = site.start(site.script("head -c 12000 /dev/zero; echo late >&2; exit 5")).await;
    let (first, second) =
        soon("the exit", async { tokio::join!(process.control.wait(), process.control.wait()) })
            .await;
    assert_eq!((first.exit, second.exit), (Exit::Code(5), Exit::Code(5)));
    tokio::time::sleep(Duration::from_millis(150)).await;
    let ran = finish(process).await;
    assert_eq!((ran.stdout.len(), &ran.stderr[..]), (12000, &b"late\n"[..]));
    assert_eq!(ran.outcome.exit, Exit::Code(5));
}

async fn dropped_output_is_discarded(site: &Site) {
    let script = "head -c 3000000 /dev/zero && head -c 3000000 /dev/zero >&2";
    let Process { control, stdout, stderr, .. } = site.start(site.script(script)).await;
    drop((stdout, stderr));
    assert_eq!(soon("the exit", control.wait()).await.exit, Exit::Code(0));
}

async fn closed_output_is_not_an_exit(site: &Site) {
    let ran = site.run(site.script("exec >&- 2>&-; sleep 0.3; exit 7")).await;
    assert_eq!(ran.outcome.exit, Exit::Code(7));
}

async fn input_to_a_finished_process_fails(site: &Site) {
    let process = site.start(adjusted(site.command(&["true"]), |it| it.stdin = Stdin::Piped)).await;
    assert_eq!(soon("the exit", process.control.wait()).await.exit, Exit::Code(0));
    let mut stdin = process.stdin.expect("stdin");
    let block = vec![0; 1 << 20];
    soon("the failure of a write", async { while stdin.write_all(&block).await.is_ok() {} }).await;
}

/// Starts `request` on a terminal, or sees it refused by a backend that has none.
async fn on_terminal(site: &Site, mut request: ExecRequest) -> Option<Process> {
    request.pty = Some(PtySize { rows: 31, cols: 97 });
    if site.backend.capabilities().pty {
        return Some(site.start(request).await);
    }
    let refused = site.backend.exec(request).await.err().expect("a refusal");
    assert_eq!(refused.kind(), ErrorKind::Unsupported);
    site.skip("the backend has no terminal");
    None
}

async fn a_terminal_is_all_three_streams(site: &Site) {
    let script = "test -t 0 && test -t 1 && test -t 2 && stty size </dev/tty; echo \"$V\" >&2
        cat <&8 >&9; exit 4";
    let mut request = site.script(script);
    (request.env, request.side) = (vec![("V".into(), "é'".into())], Some(Bytes::from("a\n\x03")));
    let Some(process) = on_terminal(site, request).await else { return };
    assert_eq!(read_all(process.stdout).await, "31 97\r\né'\r\n".as_bytes());
    let outcome = soon("the exit", process.control.wait()).await;
    assert_eq!((outcome.exit, &outcome.side[..]), (Exit::Code(4), &b"a\n\x03"[..]));
}

async fn a_terminal_takes_keys_and_a_new_size(site: &Site) {
    let script = "echo ready; while read -r x; do echo \"$x: $(stty size).\"; done; echo eof";
    let Some(mut process) = on_terminal(site, site.script(script)).await else { return };
    read_through(&mut process.stdout, "ready\r\n").await;
    send(&mut process, "hi\n").await;
    assert_eq!(read_through(&mut process.stdout, ".\r\n").await, "hi\r\nhi: 31 97.\r\n");
    process.control.resize(PtySize { rows: 40, cols: 120 }).await.expect("the size changes");
    let resized = async {
        loop {
            send(&mut process, "now\n").await;
            if read_through(&mut process.stdout, ".\r\n").await.ends_with("40 120.\r\n") {
                break;
            }
        }
    };
    soon("the new size", resized).await;
    process.stdin.as_mut().expect("stdin").shutdown().await.expect("stdin closes");
    read_through(&mut process.stdout, "eof\r\n").await;
    assert_eq!(soon("the exit", process.control.wait()).await.exit, Exit::Code(0));
}

async fn ctrl_c_on_a_terminal_interrupts(site: &Site) {
    let script = "trap 'echo caught; exit 9' INT; echo ready; while :; do sleep 0.1; done";
    let Some(mut process) = on_terminal(site, site.script(script)).await else { return };
    read_through(&mut process.stdout, "ready\r\n").await;
    send(&mut process, "\x03").await;
    read_through(&mut process.stdout, "caught").await;
    assert_eq!(soon("the exit", process.control.wait()).await.exit, Exit::Code(9));
}
