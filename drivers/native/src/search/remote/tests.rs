use std::io::Cursor;
use std::sync::Mutex;

use super::super::sections::garbled;
use super::*;
use errand_contract::SearchMode;

/// A target that gives set answers, with `|` for the separator, and notes what it is asked.
struct Scripted {
    answers: Mutex<Vec<String>>,
    asked: Mutex<Vec<String>>,
}

impl Scripted {
    fn answer(&self, verb: &str, paths: Vec<u8>, separator: &str) -> Result<Reader> {
        self.asked.lock().unwrap().push(format!("{verb} {}", String::from_utf8(paths).unwrap()));
        let answer = self.answers.lock().unwrap().remove(0);
        Ok(Box::pin(Cursor::new(answer.replace('|', separator))))
    }
}

#[async_trait]
impl Target for Scripted {
    async fn walk(&self, walk: Walk) -> Result<Reader> {
        self.answer("walk", walk.dirs.join(&b' '), "\0")
    }

    async fn scan(&self, scan: Scan) -> Result<Reader> {
        self.answer("scan", scan.files.join(&b' '), &scan.mark)
    }

    async fn survey(&self, scan: Scan) -> Result<Reader> {
        self.answer("survey", scan.files.join(&b' '), &scan.mark)
    }
}

async fn run(answers: &[&str]) -> (Result<SearchResult>, Vec<String>) {
    let answers = Mutex::new(answers.iter().map(ToString::to_string).collect());
    let target = Scripted { answers, asked: Mutex::default() };
    let outcome = search(&target, &SearchRequest::new("/r", "hit", SearchMode::Files)).await;
    (outcome, target.asked.into_inner().unwrap())
}

#[tokio::test]
async fn a_small_tree_takes_two_round_trips() {
    let (found, asked) = run(&["D/r/|fb|da|D/r/a/|fc|Z|", "W0|hit|L1|7:hit\n|Z|"]).await;
    assert_eq!(asked, ["walk /r", "scan /r/a/c /r/b"]);
    assert_eq!(found.unwrap().total_lines, 2);
}

#[tokio::test]
async fn the_rest_of_an_ignored_directory_is_never_asked_for() {
    let first = "D/r/|2big|dbig|dsrc|D/r/big/|fa|ddeep|Z|";
    let (found, asked) = run(&[first, "D/r/src/|fa|Z|", "W0|hit|Z|"]).await;
    assert_eq!(asked, ["walk /r", "walk /r/src/", "scan /r/src/a"]);
    assert_eq!(found.unwrap().files[0].path, "src/a");
}

#[tokio::test]
async fn a_cut_or_senseless_answer_is_an_error_and_never_a_short_result() {
    let answers: [&[&str]; 8] = [
        &["D/r/|fa|"],
        &["fa|Z|"],
        &["D/r/|f../a|Z|"],
        &["A/elsewhere/far/|1a|D/r/|fa|Z|"],
        &["D/r/|da|Z|", "D/other/|Z|"],
        &["D/r/|fa|Z|", "W0|hit|"],
        &["D/r/|fa|Z|", "W1|hit|Z|"],
        &["D/r/|fa|Z|", "|"],
    ];
    for answers in answers {
        assert_eq!(run(answers).await.0.unwrap_err().to_string(), garbled().to_string());
    }
}

#[tokio::test]
async fn a_short_answer_cannot_make_the_host_hold_much() {
    let names: String = (0..200).map(|number| format!("f{number}|")).collect();
    let answer = format!("D/{}/|{names}Z|", "r".repeat(1_000_000));
    assert_eq!(run(&[&answer]).await.0.unwrap_err().kind(), ErrorKind::TooLarge);
}
