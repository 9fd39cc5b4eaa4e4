"""`patch` on notebooks. Jupyter's own library writes them, and says what each must become."""

import json
import random

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from support import read


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ipynb"


@pytest.fixture
def notebook(path):
    failure = new_output("error", ename="E", evalue="", traceback=["----> 2 print(total)", "E"])
    cells = [
        new_markdown_cell("# Café"),
        new_code_cell('total = "a"\nprint(total)', execution_count=3, outputs=[failure]),
        new_code_cell("", metadata={"tags": ["last"]}),
    ]
    made = new_notebook(cells=cells, metadata={"size": 1e-07})
    nbformat.write(made, path)
    return made


def patch(session, path, old, new, **more):
    return session.call("patch", {"path": str(path), "old_string": old, "new_string": new, **more})


def assert_holds(path, notebook):
    """The file is, byte for byte, what Jupyter would save. Only a new cell's id is errand's."""
    found = nbformat.read(path, 4)
    nbformat.validate(found)
    for cell, own in zip(notebook.cells, found.cells, strict=True):
        cell.id = own.id if cell.id == "new" else cell.id
    assert path.read_text() == nbformat.writes(notebook) + "\n"


def test_a_line_is_added_by_the_text_that_was_shown(session, path, notebook):
    # The traceback has the old text too.
    result = patch(session, path, "print(total)", 'print(total)\nprint("\\n", "é")')
    notebook.cells[1].source += '\nprint("\\n", "é")'
    assert_holds(path, notebook)
    assert '\n+print("\\n", "é")\n' in result["diff"]


def test_a_hunk_may_have_headings_and_outputs_as_context(session, path, notebook):
    hunks = " print(total)\n+x = 1\n --- error ---\n@@\n --- cell 3: code ---\n+y = 2"
    result = session.call("patch", {"patch": f"*** Update File: {path}\n{hunks}"})
    assert result["success"], result
    notebook.cells[1].source += "\nx = 1"
    notebook.cells[2].source = "y = 2"
    assert_holds(path, notebook)


@pytest.mark.parametrize("number", ["new", "3"])
def test_a_heading_adds_a_cell_and_outputs_stay_with_theirs(session, path, notebook, number):
    patch(session, path, "print(total)", f"print(total)\n--- cell {number}: code ---\na\nb")
    notebook.cells.insert(2, new_code_cell("a\nb", id="new"))
    assert_holds(path, notebook)


@pytest.mark.parametrize("outputs", ["", "\n", "\n--- error ---\n----> 2 print(total)\nE\n"])
def test_a_cell_goes_with_its_heading(session, path, notebook, outputs):
    patch(session, path, f'--- cell 2: code [3] ---\ntotal = "a"\nprint(total){outputs}', "")
    del notebook.cells[1]
    assert_holds(path, notebook)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("----> 2", "----> 9", "changes the outputs of cell 2"),
        ("# Café", "# Café\n--- stdout ---\n1", "outputs come only from running"),
        ("cell 2: code [3]", "cell 2: markdown", "changes the heading of cell 2"),
        ("--- cell 1", "title\n--- cell 1", "is in no cell"),
        ("# Café\n", "# Tea", "runs into a heading"),
        ('"nbformat": 4,', '"nbformat": 4', "no valid notebook"),
        ('"cell_type": "markdown"', '"cell_type": "code"', "`execution_count` is missing"),
        ('"nbformat": 4,', "", "`nbformat` is missing"),
        ('"# Café"', "42", "the source is not text"),
        ("total", "sum", "2 matches (lines 4, 5)"),
    ],
)
def test_what_would_damage_it_is_refused(session, path, notebook, old, new, words):
    assert words in patch(session, path, old, new)["error"]
    assert_holds(path, notebook)


def test_a_word_that_no_cell_has_is_not_replaced_in_the_json(session, path, notebook):
    assert patch(session, path, "tags", "labels", replace_all=True)["error_kind"] == "no_match"
    assert_holds(path, notebook)


def test_a_cell_is_known_by_its_heading_and_not_by_its_source(session, path):
    def ran(source):
        return new_code_cell(source, outputs=[new_output("stream", text=f"ran {source[-1]}")])

    notebook = new_notebook(cells=[ran("a = 1"), ran("a = 2")])
    nbformat.write(notebook, path)
    hunks = "-a = 2\n+a = 1\n@@\n --- cell 1: code ---\n-a = 1\n+a = 2"
    assert session.call("patch", {"patch": f"*** Update File: {path}\n{hunks}"})["success"]
    patch(session, path, "a = 1", "b\n--- cell new: code ---\na = 1")
    notebook.cells[0].source, notebook.cells[1].source = "a = 2", "b"
    notebook.cells.append(new_code_cell("a = 1", id="new"))
    assert_holds(path, notebook)


def test_its_json_can_still_be_edited(session, path, notebook):
    patch(session, path, '"last"', '"final"')
    notebook.cells[2].metadata.tags = ["final"]
    # After a raw read, an edit that fits both forms is taken for JSON.
    session.call("read_file", {"path": str(path), "raw": True})
    patch(session, path, "# Café", '# \\"Tea\\"')
    notebook.cells[0].source = '# "Tea"'
    assert_holds(path, notebook)


@pytest.mark.parametrize(
    "save",
    [
        json.dumps,
        lambda it: json.dumps(it, separators=(",", ":")),
        lambda it: "\ufeff" + json.dumps(it, indent=2).replace("\n", "\r\n"),
        lambda it: json.dumps(it, indent="\t") + "\n\n",
    ],
)
def test_another_programs_layout_stays(session, path, save):
    def saved(word):
        cells = [{"source": f"a\n{word}", "cell_type": "raw"}]
        cells += [{"cell_type": "raw", "source": ["é\n", word], "x": [2**70, "\ud800"]}]
        return save({"nbformat": 4, "cells": cells}).encode()

    path.write_bytes(saved("old"))
    assert patch(session, path, "old", "new", replace_all=True)["replacements"] == 2
    assert path.read_bytes() == saved("new")


def test_any_edit_of_a_source_is_that_edit(session, path):
    chance = random.Random(1)
    pieces = ["a", " ", "\n", "\n", '"', "\\", "\\n", "é", "😀", "\t", "--- x ---", "[", ","]

    def text():
        return "".join(chance.choices(pieces, k=chance.randrange(6)))

    for _ in range(150):
        cells = [
            new_code_cell(text(), outputs=[new_output("stream", text=f"{text()}MARK{text()}")])
            for _ in range(3)
        ]
        edited, new = chance.choice(cells), f"<{text()}>"
        edited.source += "MARK" + text()
        notebook = new_notebook(cells=cells)
        nbformat.write(notebook, path)
        assert patch(session, path, "MARK", new)["success"]
        edited.source = edited.source.replace("MARK", new)
        assert_holds(path, notebook)


def test_a_long_output_is_cut_with_a_marker(session, path):
    output = new_output("stream", text="".join(f"{it}\n" for it in range(6000)))
    cells = [new_code_cell("loop()", outputs=[output]), new_markdown_cell("Next")]
    nbformat.write(new_notebook(cells=cells), path)
    text = read(session, path, limit=500)[0]
    assert "\n58\n[5901 lines of output are left out here; `raw` has them]\n5960\n" in text
    assert text.endswith("5999\n--- cell 2: markdown ---\nNext")
