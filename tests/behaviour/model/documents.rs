//! `read_file` on PDFs and notebooks.

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_fixtures::{Suite, Target};
use serde_json::json;

use super::pictures::png;
use crate::harness::{Place, assert_has, on, spine, text};
use crate::web::extract::pdf;

pub fn add(suite: &mut Suite) {
    let targets = [spine(), &[Target::Busybox]].concat();
    on!(suite, &targets, a_pdf_gives_its_pages, a_notebook_gives_its_cells);
    on!(suite, &[Target::Local], documents_that_cannot_be_read_say_why);
}

async fn a_pdf_gives_its_pages(target: Target) {
    let place = Place::new(target).await;
    let file = pdf(&["BT /F 12 Tf 50 700 Td (One) Tj ET", "BT /F 12 Tf 50 700 Td (Two) Tj ET"]);
    place.raw("cat >a.pdf", file.as_bytes()).await;
    let first = place.ok("read_file", json!({"path": "a.pdf", "limit": 3})).await;
    assert_eq!(first["content"], "1|--- page 1 ---\n2|One\n3|");
    assert_eq!(
        (&first["extracted_document"], &first["file_size"]),
        (&json!(true), &json!(file.len()))
    );
    assert_has(&first["notice"], "do not write it back");
    let rest =
        place.ok("read_file", json!({"path": "a.pdf", "offset": first["next_offset"]})).await;
    assert_eq!(
        (&rest["content"], &rest["truncated"]),
        (&json!("4|--- page 2 ---\n5|Two"), &json!(false))
    );
    let back =
        place.call("write_file", json!({"path": "a.pdf", "content": "--- page 1 ---\nUno"})).await;
    assert_has(&back["error"], "would destroy the file");
    assert_eq!(place.raw("cat a.pdf", b"").await, file.as_bytes());
}

async fn a_notebook_gives_its_cells(target: Target) {
    let place = Place::new(target).await;
    let plot =
        json!({"text/plain": ["<Figure>"], "image/png": BASE64_STANDARD.encode(png(4, 4)) + "\n"});
    let file = json!({"nbformat": 4, "cells": [
        {"cell_type": "markdown", "source": "# Café"},
        {"cell_type": "code", "execution_count": 7, "source": ["print(1)\n", "f()"], "outputs": [
            {"output_type": "stream", "name": "stdout", "text": ["\r0%", "\r1\n"]},
            {"output_type": "error", "ename": "E", "evalue": "no", "traceback": ["\u{1b}[31mE\u{1b}[0m: no"]},
            {"output_type": "display_data", "data": plot},
        ]},
    ]});
    let file = format!("{file:#}");
    place.raw("cat >a.ipynb", file.as_bytes()).await;
    let all = place.ok("read_file", json!({"path": "a.ipynb"})).await;
    let lines: Vec<_> =
        text(&all["content"]).lines().filter_map(|line| Some(line.split_once('|')?.1)).collect();
    let expected = "--- cell 1: markdown ---\n# Café\n--- cell 2: code [7] ---\nprint(1)\nf()\n--- stdout ---\n1\n\
        --- error ---\nE: no\n--- output ---\n<Figure>\n[image/png]";
    assert_eq!((lines.join("\n"), all.images()[0].data()), (expected.into(), &png(4, 4)[..]));
    assert!(
        place.ok("read_file", json!({"path": "a.ipynb", "limit": 11})).await.images().is_empty()
    );

    let back = place.call("write_file", json!({"path": "a.ipynb", "content": expected})).await;
    assert_has(&back["error"], "would destroy the file");
    let raw = place.ok("read_file", json!({"path": "a.ipynb", "raw": true})).await;
    assert_eq!((text(&raw["content"]), raw.get("extracted_document")), (&*file, None));
    let back = place.ok("write_file", json!({"path": "a.ipynb", "content": file})).await;
    assert_eq!(back.get("notice"), None);

    place.ok("read_file", json!({"path": "a.ipynb"})).await;
    place
        .ok("patch", json!({"path": "a.ipynb", "old_string": "f()", "new_string": "f(\"a\")"}))
        .await;
    assert_eq!(place.raw("cat a.ipynb", b"").await, file.replace("f()", r#"f(\"a\")"#).as_bytes());
}

async fn documents_that_cannot_be_read_say_why(target: Target) {
    let place = Place::new(target).await;
    let read = async |path: &str, content: &str| {
        place.raw(&format!("cat >{path}"), content.as_bytes()).await;
        place.call("read_file", json!({"path": path})).await
    };
    let torn = read("a.ipynb", "<<<<<<< HEAD").await;
    assert_eq!(torn["content"], "1|<<<<<<< HEAD");
    assert_has(&torn["notice"], "its cells cannot be read");
    assert_has(&read("scan.pdf", &pdf(&[""])).await["notice"], "(1) have no text");
    assert_has(&read("endless.pdf", &pdf(&["/X Do"])).await["notice"], "(1) have no text");
    let cut = read("b.pdf", &pdf(&["BT ET"])[..90]).await;
    assert_has(&cut["error"], "b.pdf is not text, and cannot be read");
}
