use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::encoding::decode;
use super::super::v4a::{self, Fault, Hunk, Operation};
use super::Strategy::*;
use super::{Edited, Refusal, Scope};

fn replace(text: &str, old: &str, new: &str, scope: Scope) -> Result<Edited, Refusal> {
    super::replace(text, old, new, scope, &|| false)
}

fn apply_hunks(text: &str, hunks: &[Hunk]) -> Result<Edited, Refusal> {
    super::apply_hunks(text, hunks, &|| false)
}

fn parse(patch: &str) -> Result<Vec<Operation<'_>>, Fault> {
    v4a::parse(patch, &Default::default())
}

#[test]
fn each_step_matches_and_writes_in_the_manner_of_the_file() {
    #[rustfmt::skip]
    let rows = [
        (Exact, "a\nb\n", "b", "c", "a\nc\n"),
        (Exact, "a\r\nb\r\n", "a", "a\nz", "a\r\nz\r\nb\r\n"),
        (Exact, "a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        (Exact, "a\r\nb\r\n", "a\r\n", "a\n", "a\nb\r\n"),
        (Exact, "a\rb\r", "a\nb", "a\nz\nb", "a\rz\rb\r"),
        (Exact, "a\rb", "\r", "\n", "a\nb"),
        (LineTrimmed, "a\r\nb\r\n", "\nb", "", "a\r\n"),
        (LineTrimmed, "go a\r\nb\nc\r\n", "a\nb\nc", "a\nB\nc", "go a\r\nB\nc\r\n"),
        (LineTrimmed, "a\r\nb\r\n a\r\n b\r\n", " a\n b", " a\n c", "a\r\nb\r\n a\r\n c\r\n"),
        (LineTrimmed, "  if a:  \n    b\n", "if a:\n  b\n", "if a:\n  b\n  c\n", "  if a:  \n    b\n    c\n"),
        (LineTrimmed, "\tif a:\n\t\tb\n", "    if a:\n        b", "    if a:\n        if c:\n            b\nz", "\tif a:\n\t\tif c:\n\t\t\tb\nz\n"),
        (LineTrimmed, "\tb\n", "    b", "    if a:\n        b", "\tif a:\n\t\tb\n"),
        (LineTrimmed, "    if a:\n        b\n", "if a:\n  b", "if a:\n  if c:\n    b", "    if a:\n        if c:\n            b\n"),
        (LineTrimmed, "    if a: \n        b\n", "if a:\n        b", "if z:\n        b\n    c", "    if z: \n        b\n    c\n"),
        (LineTrimmed, "a\n\tb\nc\n", "  b\n", "", "a\nc\n"),
        (WhitespaceNormalized, "f(x  =\t1, y)\n", "x = 1", "x = 2", "f(x  =\t2, y)\n"),
        (WhitespaceNormalized, "a  b  c\n", " b c", " d c", "a  d  c\n"),
        (IndentationFlexible, "x = f(a,\n      b) + 1\n", "f(a,\nb)", "f(a,\nc)", "x = f(a,\n      c) + 1\n"),
        (EscapeNormalized, "a\n\tb\n", r"a\n\tb", r"a\n\tc", "a\n\tc\n"),
        (EscapeNormalized, "a\n\tb\n", "a\n\\tb", "a\n\\tc\n\\td", "a\n\tc\n\td\n"),
        (EscapeNormalized, "\tp(\"\\n\")\nb", "\\tp(\"\\\\n\")\nb", "\\tq(\"\\\\t\")\nb", "\tq(\"\\t\")\nb"),
        (EscapeNormalized, "a\\\\b\nc", r"a\\b\nc", r"a\\b\nd", "a\\\\b\nd"),
        (EscapeNormalized, "a\nb", r"a\nb", "a\nc", "a\nc"),
        (Exact, "a\n", "a", r"\t\\", "\\t\\\\\n"),
        (TrimmedBoundary, "x\na\ny", "\n\na\n\n", "\n\nb\n\n", "x\nb\ny"),
        (UnicodeNormalized, "“It’s” — a\u{a0}b… one\n", "\"It's\" -- a b... one", "\"It's\" -- a b... two", "“It’s” — a\u{a0}b… two\n"),
        (UnicodeNormalized, "Zoe\u{308} = 1\n", "Zoë = 1", "Zoë = 2", "Zoe\u{308} = 2\n"),
        (UnicodeNormalized, "Zoë = 1\n", "Zoe\u{308} = 1", "Zoe\u{308} = 2", "Zoë = 2\n"),
        (UnicodeNormalized, "a — b\n", "a - b", "a - c", "a — c\n"),
        (UnicodeNormalized, "say \"a\"\n", "say “a”", "say “b”", "say \"b\"\n"),
    ];
    for (strategy, text, old, new, expected) in rows {
        let edited = replace(text, old, new, Scope::One).unwrap();
        assert_eq!(
            (edited.text.as_str(), edited.strategy),
            (expected, strategy),
            "{old:?} in {text:?}"
        );
    }
}

#[test]
fn different_words_never_match() {
    for (text, old) in [
        ("a\nrate = 15\nb\n", "a\nrate = 75\nb"),
        ("max = 1\n", "  x = 1"),
        ("x = 15\n", "x  = 1"),
        ("a b\n", "ab"),
        ("a  café\n", "a cafe"),
        ("a  cafe\u{301}\n", "a cafe"),
        ("côte\n", "coté"),
        ("i--\n", "i-\n"),
        ("x = a + b\n", "x = a\n"),
        ("a\n", " \n \n"),
    ] {
        assert!(matches!(replace(text, old, "z", Scope::One), Err(Refusal::NoMatch(_))), "{old:?}");
    }
}

#[test]
fn escapes_that_may_be_meant_as_written_are_refused() {
    for (text, old, new) in [
        ("a\n\tb\n", "a\n\\tb", "a\n\\tprint(\"\\n\")"),
        ("a\n\tb\n", r"a\n\tb", "a\n\tprint(\"\\n\")"),
        ("\tb\n", r"\tb", "\tprint(\"\\t\")"),
        ("\tb\n", r"\tb", r"\tmatch(\d\\)"),
    ] {
        assert!(matches!(replace(text, old, new, Scope::One), Err(Refusal::Other(_))), "{new:?}");
    }
    assert_eq!(patched("a\n\tb\n", " a\n-\\tb\n+\\tc\n").unwrap(), "a\n\tc\n");
    assert!(patched("\tb\n", "-\\tb\n+\\tprint(\"\\n\")\n").is_err());
}

#[test]
fn a_loose_match_is_found_at_any_offset() {
    for filler in ["x", " ", "é", " \r\n", "a  b\t…\n"] {
        for count in 0..70 {
            let file = |word: &str| format!("{}\n“a”  {word} \r\nz", filler.repeat(count));
            let edited = replace(&file("b"), "\"a\" b", "\"a\" c", Scope::One).unwrap();
            assert_eq!(edited.text, file("c"));
        }
    }
}

#[test]
fn no_hunk_is_tried_once_nobody_waits() {
    let patch = format!("*** Update File: f\n{}", "@@\n+a\n".repeat(1000));
    let Operation::Update { hunks, .. } = parse(&patch).unwrap().remove(0) else { panic!() };
    let asked = std::cell::Cell::new(0);
    let stop = || asked.replace(asked.get() + 1) >= 10;
    assert!(super::apply_hunks("", &hunks, &stop).unwrap().text.lines().count() <= 10);
}

#[test]
fn matches_that_overlap_are_ambiguous() {
    assert!(matches!(replace("x\nx\nx\n", "x\nx", "y", Scope::One), Err(Refusal::Ambiguous(_))));
    assert_eq!(replace("aaaaa", "aa", "b", Scope::All).unwrap().text, "bba");
}

#[test]
fn each_match_of_many_is_indented_as_its_own_place() {
    let edited = replace("\tf( a)\n\t\tf( a)\n", "f(  a)", "g()\nh()", Scope::All).unwrap();
    assert_eq!(edited.text, "\tg()\n\th()\n\t\tg()\n\t\th()\n");
}

fn patched(text: &str, hunks: &str) -> Result<String, Refusal> {
    let patch = format!("*** Update File: f\n{hunks}");
    let Operation::Update { hunks, .. } = parse(&patch).unwrap().remove(0) else { panic!() };
    apply_hunks(text, &hunks).map(|edited| edited.text)
}

const TWINS: &str = "class A:\n def f():\n  x\n def ff():\n  x\nclass B:\n def f():\n  x\n";

#[test]
fn hints_and_the_end_marker_pick_among_duplicates() {
    for (head, tail, which) in [
        ("@@ class A:\n", "", 0),
        ("@@ def ff(): @@\n", "", 1),
        ("@@ -4,2 +4,2 @@ def ff\n", "", 1),
        ("@@ class B\n@@  def f\n", "", 2),
        ("@@ class A\n@@  def f\n", "", 0),
        ("@@\n class B:\n@@\n", "", 2),
        ("", "*** End of File\n", 2),
    ] {
        let mut expected = TWINS.to_owned();
        let at = TWINS.match_indices('x').nth(which).unwrap().0;
        expected.replace_range(at..=at, "y");
        assert_eq!(
            patched(TWINS, &format!("{head}-  x\n+  y\n{tail}")).unwrap(),
            expected,
            "{head}"
        );
    }
    for head in ["", "@@\n", "@@ def f():\n", "@@ class C:\n"] {
        let result = patched(TWINS, &format!("{head}-  x\n+  y\n"));
        assert!(matches!(result, Err(Refusal::Ambiguous(_))), "{head}: {result:?}");
    }
}

#[test]
fn hunks_are_taken_as_models_write_them() {
    for (text, hunks, expected) in [
        ("a\n\nb\n", " a\n\n-b\n+c\n\n", "a\n\nc\n"),
        ("a\nb\n", "a\n\n-b\n+c\n", "a\nc\n"),
        ("a\nb", "-b\n+c\n\\ No newline at end of file\n", "a\nc"),
        ("a\r\nb", "+c\n", "a\r\nb\r\nc"),
        ("a\rb\r", " a\n-b\n+c\n+d\n", "a\rc\rd\r"),
        ("", "+c\n", "c\n"),
        ("a\r\nb\r\n", "@@ a @@\n+c\n", "a\r\nc\r\nb\r\n"),
        ("ba\na\n", "-a\n+c\n", "ba\nc\n"),
        ("a\nb\n", "@@\n-b\n+B\n@@\n-a\n+A\n", "A\nB\n"),
        ("a\nb\n", "@@ b\n a\n-b\r\n+c\r\n", "a\nc\n"),
        ("***\nb\n", "***\n-b\n", "***\n"),
        ("x\nx\nx\n", " x\n-x\n+y\n*** End of File", "x\nx\ny\n"),
        ("\ta\n\tb\n", "-  a\n+  c\n+  d\n", "\tc\n\td\n\tb\n"),
    ] {
        assert_eq!(patched(text, hunks).unwrap(), expected, "{hunks:?}");
    }
}

#[test]
fn a_patch_that_would_lose_a_change_is_refused() {
    for patch in [
        "",
        "-a\n+b\n*** Delete File: f",
        "*** Add File: f\nno plus",
        "*** Add File:\n+a",
        "*** Update File: f\n a",
        "*** Move to: g",
        "** Delete File: g\n*** Delete File: f",
        "*** Delete File g\n*** Delete File: f",
        "*** Delete: g\n*** Delete File: f",
        "*** Delete File: f\n### Delete File: g",
        "*** Delete File: f\nDelete file: g",
        "*** Delete File: f\n\u{200b}*** Delete File: g",
        "*** Delete File: f\n*** End Patch\n> *** Move to: g",
        "*** Delete File: f\n  *** Remove File: g",
        "*** Move File: f",
        "*** Update File: f\n+a\n*** Rename File: g",
        "*** Update File: f\n+a\n*** End Patch\n+b",
    ] {
        assert!(parse(patch).is_err(), "{patch:?}");
    }
}

const SCRAPS: &str = r"(a|b|é|\\n| |\t|\n|\r\n|\r|—|-|…|\.|\u{a0}|“)";

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        cases: 1000,
        ..Default::default()
    })]

    #[test]
    fn a_patch_changes_no_byte_outside_its_match(
        before in prop::collection::vec(any::<u8>(), 0..30),
        after in prop::collection::vec(any::<u8>(), 0..30),
        indent in "[ \t]{0,3}", gap in "[ \t]{1,3}", tail in " {0,2}\r?",
    ) {
        let file = |word: &str| {
            let block = format!("\n{indent}first{gap}line{tail}\n{indent}the{gap}{word}{tail}\n");
            [b"#", &before[..], block.as_bytes(), &after].concat()
        };
        let (text, encoding) = decode(&file("old"));
        let edited = replace(&text, "first line\nthe old", "first line\nthe new", Scope::One);
        prop_assert_eq!(encoding.encode(&edited.unwrap().text), Ok(file("new")));
    }

    #[test]
    fn a_match_has_the_letters_of_the_old_text(
        text in prop::string::string_regex(&format!("{SCRAPS}{{0,14}}")).unwrap(),
        old in prop::string::string_regex(&format!("{SCRAPS}{{1,4}}")).unwrap(),
        new in prop::string::string_regex(&format!("{SCRAPS}{{0,4}}")).unwrap(),
    ) {
        let letters = |text: &str| text.matches(['a', 'b', 'é']).count();
        if let Ok(edited) = replace(&text, &old, &new, Scope::All) {
            let (gone, come) = (letters(&old), letters(&new));
            let expected = letters(&text) + edited.replacements * come - edited.replacements * gone;
            prop_assert_eq!(letters(&edited.text), expected);
        }
    }

    #[test]
    fn no_v4a_patch_panics(
        text in prop::string::string_regex(&format!("{SCRAPS}{{0,14}}")).unwrap(),
        patch in r"(\*\*\* Update File: f\n)?((\*\*\* (Add File:|Move to:|Move File: a ->|End of File)|@@|[-+ ]|[-+ ]|)[ab é@\r—]{0,2}\n){0,6}",
    ) {
        for operation in parse(&patch).unwrap_or_default() {
            if let Operation::Update { hunks, .. } = operation {
                let _ = apply_hunks(&text, &hunks);
            }
        }
    }
}
