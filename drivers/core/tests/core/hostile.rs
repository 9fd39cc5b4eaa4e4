//! Guests that break the protocol. The test plays the target, over a stream in memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use errand_core::conformance::accepts_frames;
use errand_core::{
    Backend, Channel, ErrorKind, ExecRequest, Exit, Facts, Result, RunDir, Transport, connect,
};
use errand_fixtures::{Suite, eventually};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};

use crate::{assert_says, request, tests};

const DATA: u8 = 1;
const CREDIT: u8 = 3;
const PING: u8 = 5;
const STARTED: u8 = 6;
const EXITED: u8 = 7;

pub fn add(suite: &mut Suite) {
    tests!(suite:
        a_guest_that_breaks_the_protocol_is_lost,
        a_silent_guest_is_lost_and_its_call_is_in_doubt,
        no_sequence_of_frames_panics,
    );
}

struct Played {
    channel: Mutex<Option<Channel>>,
    closed: AtomicBool,
}

#[async_trait]
impl Transport for Played {
    async fn spawn(&self, _: &[String]) -> Result<Channel> {
        Ok(self.channel.lock().expect("no panic").take().expect("one spawn"))
    }

    fn describe(&self, _: &mut Facts) {}

    async fn close(&self) -> Result<()> {
        self.closed.store(true, Ordering::Relaxed);
        Ok(())
    }
}

/// A backend, and the stream on which to speak as its guest.
async fn played(patience: Duration) -> (Arc<dyn Backend>, DuplexStream, Arc<Played>) {
    let ((stdin, heard), (mut guest, stdout)) = (duplex(1 << 16), duplex(1 << 16));
    let channel = Mutex::new(Some(Channel::over_pipes(stdin, stdout, tokio::io::empty())));
    let transport = Arc::new(Played { channel, closed: AtomicBool::new(false) });
    let greet = async {
        let (mut heard, mut line) = (BufReader::new(heard), String::new());
        heard.read_line(&mut line).await.expect("the probe");
        tokio::spawn(async move { tokio::io::copy(&mut heard, &mut tokio::io::sink()).await });
        let marker = line.split(' ').nth(2).expect("a marker");
        let report = [marker, "/s", "Linux", "/", "/", "/python3", "", marker, "guest", ""];
        guest.write_all(report.join("\0").as_bytes()).await.expect("the host reads");
    };
    let mut request = request();
    request.patience = patience;
    let (backend, ()) = tokio::join!(connect(transport.clone(), &request), greet);
    (backend.expect("it connects"), guest, transport)
}

fn frame(stream: u32, kind: u8, lane: u8, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).expect("a small frame");
    [&length.to_be_bytes()[..], &stream.to_be_bytes(), &[kind, lane], payload].concat()
}

async fn a_guest_that_breaks_the_protocol_is_lost() {
    // All but the last are sent over and over, so that only a refusal ends it.
    for (bytes, complaint) in [
        (b"Segmentation fault\n".to_vec(), "an unknown kind"),
        (vec![255, 255, 255, 255, 0, 0, 0, 1, DATA, 0], "an impossible size"),
        (frame(1, DATA, 0, b""), "an impossible size"),
        (frame(1, DATA, 9, b"x"), "an unknown lane"),
        (frame(77, DATA, 0, b"x"), "an unknown stream"),
        (frame(1, DATA, 0, &[0; 60_000]), "more than it had credit for"),
        (frame(1, DATA, 2, &[0; 60_000]), "more than it had credit for"),
        (frame(1, CREDIT, 0, &[0, 0, 0, 1]), "bytes that it never got"),
        (frame(0, PING, 0, b""), "an answer to no ping"),
        (frame(1, STARTED, 0, &[0; 4]), "out of order"),
        (frame(1, DATA, 3, &[255; 8]), "a letter past the limit"),
    ] {
        let (backend, mut guest, _) = played(Duration::from_secs(600)).await;
        let mut request = ExecRequest::new(["true"]);
        request.run_dir.insert(RunDir::new("/s")).mailbox = true;
        let started = frame(1, STARTED, 0, &[0, 0, 0, 9]);
        let (process, _) = tokio::join!(biased; backend.exec(request), guest.write_all(&started));
        let process = process.expect("it starts");
        // A flood of letters could run out of credit before the first is opened.
        while guest.write_all(&bytes).await.is_ok() && !complaint.contains("letter") {}
        assert_eq!(process.control.wait().await.exit, Exit::Lost);
        let error = backend.exec(ExecRequest::new(["true"])).await.err().expect("it is lost");
        assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::Lost, false));
        assert_says(error, complaint);
    }
}

async fn a_silent_guest_is_lost_and_its_call_is_in_doubt() {
    let (backend, _guest, transport) = played(Duration::from_secs(2)).await;
    let error = backend.exec(ExecRequest::new(["true"])).await.err().expect("it is lost");
    assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::Lost, true));
    assert_says(error, "terminal.silence_seconds");
    assert!(backend.is_lost());
    drop(backend);
    eventually("the transport is closed", async || transport.closed.load(Ordering::Relaxed)).await;
}

async fn no_sequence_of_frames_panics() {
    let orderly = [frame(1, STARTED, 0, &[0; 4]), frame(1, EXITED, 0, &[0; 3])];
    assert!(accepts_frames(&orderly.concat()) && !accepts_frames(&orderly[1]));
    let one =
        (1..4u32, 1..10u8, 0..4u8, any::<[u8; 4]>()).prop_map(|(stream, kind, lane, bytes)| {
            frame(stream, kind, lane, &bytes[..[0, 2, 0, 4, 0, 0, 4, 3, 4, 4][usize::from(kind)]])
        });
    let config = Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let verdict = TestRunner::new(config).run(&prop::collection::vec(one, 1..12), |frames| {
        // Nothing that follows a violation can mend it.
        let whole = accepts_frames(&frames.concat());
        prop_assert!(!whole || accepts_frames(&frames[..frames.len() / 2].concat()));
        Ok(())
    });
    verdict.expect("the property holds");
}
