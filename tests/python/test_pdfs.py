"""`read_file` on PDFs that ReportLab writes, and on some whose objects are spelled out here."""

import io
import random

import pytest
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfgen.canvas import Canvas
from support import eventually, png, read

import errand

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "a.pdf")


def stream(data):
    return f"<</Length {len(data)}>>\nstream\n{data}\nendstream"


def write_page(path, content, font=HELVETICA, sixth="null"):
    """A PDF of one page, whose font is /F."""
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R"
        "/Resources<</Font<</F 5 0 R>>>>>>",
        stream(content),
        font,
        sixth,
    ]
    file, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    file += f"xref\n0 7\n{table}trailer\n<</Size 7/Root 1 0 R>>\nstartxref\n{len(file)}\n%%EOF\n"
    with open(path, "w") as out:
        out.write(file)


def cid_font(ordering, more=""):
    system = f"/CIDSystemInfo<</Registry(Adobe)/Ordering({ordering})/Supplement 2>>"
    about = "/FontDescriptor<</Type/FontDescriptor/FontName/Some/Flags 4>>"
    inner = f"<</Type/Font/Subtype/CIDFontType0/BaseFont/Some{system}{about}/DW 1000>>"
    start = "<</Type/Font/Subtype/Type0/BaseFont/Some/Encoding/Identity-H"
    return f"{start}/DescendantFonts[{inner}]{more}>>"


def body(session, path):
    return read(session, path)[0].removeprefix("--- page 1 ---\n")


@pytest.mark.parametrize(
    ("font", "text"), [("STSong-Light", "你好\uff0c世界"), ("HeiseiMin-W3", "日本語のテキスト")]
)
def test_a_predefined_cmap_needs_no_table_of_its_own(session, path, font, text):
    pdfmetrics.registerFont(UnicodeCIDFont(font))
    canvas = Canvas(path)
    canvas.setFont(font, 12)
    canvas.drawString(50, 700, text)
    canvas.save()
    assert body(session, path) == text


def test_the_glyphs_of_adobe_japan1_are_known(session, path):
    write_page(path, f"BT /F 12 Tf 50 700 Td <{3284:04x}{3722:04x}> Tj ET", cid_font("Japan1"))
    assert body(session, path) == "日本"


def test_glyphs_with_no_names_are_marked(session, path):
    write_page(path, "BT /F 12 Tf 50 700 Td <00050006> Tj ET", cid_font("Identity"))
    text, notice = read(session, path)
    assert text.endswith("\ufffd\ufffd")
    assert "(1) have characters that their fonts do not name" in notice


def test_arabic_comes_in_the_order_of_reading(session, path):
    # From the left, in the letters' joined shapes: "year 2024 peace", with a ligature in the last.
    drawn = "\ufee1\ufefc\ufeb3 2024 \ufee1\ufe8e\ufecb"
    pairs = "".join(f"<{ord(it):04x}><{ord(it):04x}>" for it in set(drawn))
    ranges = "1 begincodespacerange <0000><ffff> endcodespacerange"
    table = f"begincmap {ranges} {len(set(drawn))} beginbfchar {pairs} endbfchar endcmap"
    content = f"BT /F 12 Tf 50 700 Td <{drawn.encode('utf-16-be').hex()}> Tj ET"
    write_page(path, content, cid_font("Identity", "/ToUnicode 6 0 R"), stream(table))
    assert body(session, path) == "عام 2024 سلام"


def test_a_form_gives_its_values_and_its_comments(session, path):
    canvas = Canvas(path)
    canvas.drawString(50, 700, "Name:")
    canvas.acroForm.textfield(name="name", value="Ann Müller", x=100, y=690)
    canvas.acroForm.textfield(name="unfilled", x=100, y=640)
    canvas.acroForm.checkbox(name="c1", tooltip="I agree", checked=True, x=100, y=600)
    canvas.textAnnotation("Check this")
    canvas.save()
    fields = "[field] name: Ann Müller\n[field] I agree: Yes"
    assert body(session, path) == f"Name:\n{fields}\n[comment] Check this"


def test_scanned_pages_are_named(session, path):
    canvas = Canvas(path)
    for number in range(1, 7):
        if number == 3:
            canvas.drawString(50, 700, "Typed")
        else:
            canvas.drawImage(ImageReader(io.BytesIO(png())), 0, 0, 600, 800)
        if number == 6:
            canvas.drawString(50, 20, "Scanned by an app")
        canvas.showPage()
    canvas.save()
    text, notice = read(session, path)
    assert "--- page 3 ---\nTyped" in text
    assert "(1-2, 4-5) have no text" in notice
    assert "(6) have pictures and hardly any text" in notice


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[(W) 80 (ord) -280 (gap) -3000 (column)] TJ", "Word gap       column"),
        ("(10) Tj /F 8 Tf 5 Ts (6) Tj", "10^6"),
        ("(bell) Tj 0.3 0 Td (bell) Tj", "bell"),
        ("2 Tr (outlined) Tj", "outlined"),
        ("3 Tr (recognised) Tj", "recognised"),
        ("60 0 Td (right) Tj -60 0 Td (left) Tj", "left      right"),
        ("(2) Tj /F 8 Tf 5 Ts (3) Tj /F 12 Tf 0 Ts (5) Tj /F 8 Tf -2 Ts (7) Tj", "2^3 5_7"),
        ("(shadow) Tj 1.5 -1.5 Td (shadow) Tj", "shadow"),
        ("2 Tc (WIDE SET 12 345) Tj", "WIDE SET 12 345"),
        ("[(12) -125 (34)] TJ", "12 34"),
        ("(one) Tj 0 -14 Td (two) Tj 0 -30 Td (three) Tj", "one\ntwo\n\nthree"),
        ("0 1 -1 0 50 50 Tm (up) Tj 0 -14 Td (wards) Tj", "up\nwards"),
        ("/Span<</ActualText(fi)>>BDC (XYZ) Tj EMC (ne) Tj", "fine"),
        ("[(f) (\\310) 444 (ur)] TJ", "für"),
    ],
)
def test_glyphs_become_words_and_lines(session, path, content, expected):
    write_page(path, f"BT /F 12 Tf 50 700 Td {content} ET")
    assert body(session, path) == expected


def test_a_cell_stays_under_its_heading(session, path):
    canvas = Canvas(path)
    rows = [("Item", "Debit", "Credit"), ("Rent", "500", ""), ("", "7", "600"), ("Pay", "", "8")]
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            canvas.drawString(50 + 60 * column, 700 - 14 * row, cell)
    canvas.save()
    expected = ["".join(cell.ljust(10) for cell in cells).rstrip() for cells in rows]
    assert body(session, path).split("\n") == expected


def test_code_keeps_its_indentation(session, path):
    code = "def f(x):\n    if x:\n        return  1"
    canvas = Canvas(path)
    text = canvas.beginText(50, 700)
    text.setFont("Courier", 10)
    text.textLines(code, trim=0)
    canvas.drawText(text)
    canvas.save()
    assert body(session, path) == code


def test_a_password_and_a_missing_end_are_named(session, path):
    canvas = Canvas(path, encrypt="secret")
    canvas.drawString(50, 700, "Hidden")
    canvas.save()
    assert "needs a password" in session.call("read_file", {"path": path})["error"]
    write_page(path, "BT /F 12 Tf (Start) Tj ET")
    with open(path, "rb+") as file:
        file.truncate(file.read().index(b"xref"))
    assert "may be cut short" in read(session, path)[1]


def write_long(path, pages, word):
    canvas, chance = Canvas(path), random.Random(1)
    for _ in range(pages):
        for line in range(40):
            canvas.drawString(50, 780 - 14 * line, f"{word} {chance.random()} " * 3)
        canvas.showPage()
    canvas.save()


def test_paging_parses_once_and_sees_a_change(path, tmp_path, monkeypatch):
    def parsers_work():
        """The page faults of errand's children that have ended."""
        with open(f"/proc/{errand._link.links[-1].process.pid}/stat") as file:
            return int(file.read().rpartition(")")[2].split()[8])

    # A session in another directory gets an errand of its own.
    monkeypatch.chdir(tmp_path)
    write_long(path, 30, "old")
    with errand.Session() as session:
        session.call("read_file", {"path": __file__})
        before = parsers_work()
        read(session, path, limit=10)
        one = eventually(lambda: max(0, parsers_work() - before - 50))
        for offset in range(100, 1100, 100):
            assert "old" in read(session, path, offset=offset, limit=10)[0]
        assert parsers_work() - before < 3 * one
        write_long(path, 30, "new")
        assert "new" in read(session, path, limit=10)[0]


def test_the_pages_that_time_leaves_unread_are_named(path):
    # Each page is little more than a call of the same form, which is slow to draw.
    canvas = Canvas(path)
    canvas.beginForm("slow")
    for _ in range(200):
        canvas.drawString(50, 700, "word " * 20)
    canvas.endForm()
    for _ in range(10_000):
        canvas.doForm("slow")
        canvas.showPage()
    canvas.save()
    with errand.Session(overrides={"web.timeout": 15}) as session:
        text, notice = read(session, path, limit=3)
    assert "word" in text
    assert "-10000) were not reached within web.timeout" in notice
