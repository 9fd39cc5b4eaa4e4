"""`read_file` on the office files that Python's usual libraries write."""

import datetime
import zipfile

import docx
import openpyxl
import pptx
import xlsxwriter
import xlwt
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from support import read


def test_a_workbook_gives_each_cell_at_its_address(session, tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Sales"
    sheet.append(["East", 1234.5678, datetime.date(2024, 2, 29)])
    sheet.append([None, 12345678901234, "a|b\nc"])
    sheet["B1"].number_format = "0.0"
    sheet["B9"], sheet["AA9"] = "=SUM(B1:B2)", datetime.datetime(2024, 1, 2, 3, 4, 5)
    other = book.create_sheet("Notes")
    other.sheet_state, other["C3"] = "hidden", datetime.time(9, 30)
    book.save(tmp_path / "a.xlsx")
    assert read(session, tmp_path / "a.xlsx")[0].split("\n") == [
        "--- sheet 1: Sales ---",
        "| | A | B | C | AA |",
        "|---|---|---|---|---|",
        "| 1 | East | 1234.5678 | 2024-02-29 |  |",
        "| 2 |  | 12345678901234 | a\\|b<br>c |  |",
        "| 9 |  | =SUM(B1:B2) |  | 2024-01-02 03:04:05 |",
        "--- sheet 2: Notes (hidden) ---",
        "| | C |",
        "|---|---|",
        "| 3 | 9:30:00 |",
    ]


def test_a_far_cell_and_a_formula_that_was_saved_as_zero(session, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_formula("A1", '=B1&"|"')
        sheet.write_formula("A2", "=1+2", value=3)
        sheet.write("XFD1048576", "far")
    rows = ['| 1 | =B1&"\\|" (saved as 0) |  |', "| 2 | 3 |  |", "| 1048576 |  | far |"]
    assert read(session, tmp_path / "a.xlsx")[0].split("\n")[3:] == rows


def test_symbols_comments_and_equations_are_not_lost_in_silence(session, tmp_path):
    file = docx.Document()
    paragraph = file.add_paragraph("5 ")
    for xml in (
        f'<w:r {nsdecls("w")}><w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t></w:r>',
        f"<m:oMath {nsdecls('m')}><m:r><m:t>x</m:t></m:r></m:oMath>",
    ):
        paragraph._p.append(parse_xml(xml))
    file.add_comment(paragraph.runs, text="Too little", author="Ann")
    file.save(tmp_path / "a.docx")
    text, notice = read(session, tmp_path / "a.docx")
    assert "5 \u03bcg" in text
    assert "Too little" in text
    assert "equations have lost their layout" in notice


def test_an_old_workbook_is_read_too(session, tmp_path):
    book = xlwt.Workbook()
    book.add_sheet("Old").write(1, 1, "café")
    book.save(tmp_path / "a.xls")
    assert read(session, tmp_path / "a.xls")[0].endswith("| 2 | café |")


def test_a_text_gives_its_headings_tables_and_long_paragraphs(session, tmp_path):
    file, long = docx.Document(), "some words " * 500 + "end"
    file.sections[0].header.paragraphs[0].text = "Draft"
    file.add_heading("Café", 1)
    file.add_paragraph(long)
    table = file.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(1, 0)).text = "East"
    table.cell(0, 1).text, table.cell(1, 2).text = "1", "7"
    file.save(tmp_path / "a.docx")
    text, notice = read(session, tmp_path / "a.docx")
    for part in ("Draft", "# Café", long, "| East | 1 |  |", "|  |  | 7 |"):
        assert part in text
    assert "do not write it back" in notice
    back = session.call("write_file", {"path": str(tmp_path / "a.docx"), "content": text})
    assert "would destroy the file" in back["error"]


def test_slides_give_their_notes(session, tmp_path):
    file = pptx.Presentation()
    slide = file.slides.add_slide(file.slide_layouts[1])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Plan", "Speak slowly"
    file.save(tmp_path / "a.pptx")
    text = read(session, tmp_path / "a.pptx")[0]
    assert "# Plan" in text
    assert "Speak slowly" in text


def test_what_cannot_be_read_says_why(session, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr("other", "x")
    (tmp_path / "a.doc").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    for name, words in (("a.docx", "it is damaged"), ("a.doc", "soffice")):
        assert words in session.call("read_file", {"path": str(tmp_path / name)})["error"]
    (tmp_path / "text.xls").write_text("a,b")
    assert read(session, tmp_path / "text.xls") == ("a,b", "")
