#!/usr/bin/env python3
"""Checks what errand reads of real pages and PDFs, which are found under the given directories.

Every heading, table cell and line of code in a page's main part must be in errand's text. A PDF's
text is compared with that of `pdftotext`. Set ERRAND_BINARY to the errand that is to be checked.
"""

import argparse
import functools
import http.server
import random
import re
import subprocess
import sys
import threading
import unicodedata
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))

import errand

VOID = set("area base br col embed hr img input link meta source track wbr".split())
INLINE = set(
    "a abbr acronym b big cite code del dfn em font i ins kbd mark nobr q s samp small span strike"
    " strong sub sup tt u var wbr".split()
)
HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
# The shares of pdftotext's letters and words that errand's text may lack. The two join hyphenated
# words, formulas and raised text differently.
MOST_LETTERS, MOST_WORDS = 0.002, 0.03


class Parts(HTMLParser):
    """Finds a page's headings, cells and code, with a parser that is not errand's."""

    def __init__(self) -> None:
        super().__init__()
        # Each open element, with what it means for the text in it.
        self.open: list[tuple[str, str]] = []
        self.found: list[tuple[str, bool, list[str]]] = []
        self.has_main = False

    def within(self, meaning: str) -> bool:
        return any(it == meaning for _, it in self.open)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        role, is_hidden = dict(attrs).get("role"), dict(attrs).get("aria-hidden") == "true"
        if tag not in INLINE:
            self.handle_data("\n" if tag in ("br", "div") or not self.within("code") else "")
        meaning = ""
        is_a_tooltip = dict(attrs).get("class") == "ttc"  # Doxygen has these among its code.
        if tag in ("script", "style", "template", "button", "svg") or is_hidden or is_a_tooltip:
            meaning = "unread"
        elif tag == "main" or role == "main":
            meaning, self.has_main = "main", True
        elif tag in ("nav", "header", "footer") or role in ("navigation", "banner", "contentinfo"):
            meaning = "" if self.within("main") else "unread"
        elif tag in HEADINGS or tag in ("td", "th", "pre"):
            meaning = {"td": "cell", "th": "cell", "pre": "code"}.get(tag, "heading")
            self.found.append((meaning, self.within("main"), []))
        if tag not in VOID:
            self.open.append((tag, meaning))

    def handle_endtag(self, tag: str) -> None:
        names = [name for name, _ in self.open]
        if tag in names:
            closed = self.open[len(names) - 1 - names[::-1].index(tag) :]
            del self.open[-len(closed) :]
            if any(it in ("cell", "code", "heading") for _, it in closed):
                self.found.append(("cell" if self.within("cell") else "", self.within("main"), []))
        if tag == "div" or (tag not in INLINE and not self.within("code")):
            self.handle_data("\n")

    def handle_data(self, data: str) -> None:
        if self.found and not self.within("unread"):
            self.found[-1][2].append(data)


def words(text: str) -> str:
    """The text's words between spaces, without the marks that Markdown may add inside one."""
    return " ".join(["", *re.findall(r"[^\W_]+", re.sub(r"[*`\[\]^~\\=\"]", "", text)), ""])


def missing_from(html: str, markdown: str) -> tuple[int, list[str]]:
    """How many parts the page has, and those that `markdown` lacks."""
    parser = Parts()
    parser.feed(html)
    target = r"\((?:<[^>\n]*>|\w+:(?:[^\s()]|\([^\s()]*\))*)(?: \"(?:[^\"\\]|\\.)*\")?\)"
    prose = re.sub(rf"!\[(?:[^\]\\]|\\.)*\]{target}|<br>", " ", markdown)
    prose, literal = words(re.sub(rf"\]{target}", "", prose)), words(markdown)
    count, missing = 0, []
    for kind, is_in_main, pieces in parser.found:
        if not kind or (parser.has_main and not is_in_main):
            continue
        for line in filter(str.strip, "".join(pieces).replace("\xa0", " ").splitlines()):
            count += 1
            if kind == "code":
                # One line of code in a table's cell has its bars escaped, and no indentation.
                in_a_cell = "`" + line.strip().replace("|", "\\|") + "`"
                is_there = line.rstrip() in markdown or in_a_cell in markdown
            else:
                is_there = words(line) in prose or words(line) in literal
            missing += [] if is_there else [f"{kind}: {line!r:.200}"]
    return count, missing


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def check_pages(session: errand.Session, root: Path, pages: list[Path]) -> list[str]:
    handler = functools.partial(Quiet, directory=str(root))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        faults, total = [], 0
        for page in pages:
            url = f"http://127.0.0.1:{server.server_port}/{quote(str(page.relative_to(root)))}"
            result = session.call("web_extract", {"urls": [url]})["results"][0]
            whole = result.get("full_content_path")
            text = Path(whole).read_text() if whole else result["content"]
            # What is not UTF-8 is left out of the comparison by becoming a gap between words.
            count, missing = missing_from(page.read_text(errors="replace"), text)
            missing = [it for it in missing if "\ufffd" not in it]
            total += count
            if missing and "final_url" not in result:
                faults.append(f"{page}: {result['error'] or len(missing)}, as {missing[0]}")
        server.shutdown()
    print(f"{root.name}: {len(pages)} pages with {total} parts, {len(faults)} pages lack some")
    return faults


def share_missing(pattern: str, wanted: str, found: str) -> float:
    def count(text: str) -> Counter[str]:
        joined = re.sub(r"[-\xad‐]\n+", "", unicodedata.normalize("NFKC", text).replace("^", ""))
        return Counter(re.findall(pattern, joined))

    return (count(wanted) - count(found)).total() / max(1, count(wanted).total())


def check_pdf(session: errand.Session, path: Path) -> list[str]:
    lines: list[str] = []
    page: dict[str, object] = {"next_offset": 1}
    while "next_offset" in page:
        arguments = {"path": str(path), "offset": page["next_offset"], "limit": 2000}
        page = session.call("read_file", arguments)
        lines += [line.partition("|")[2] for line in str(page["content"]).split("\n")]
    found = "\n".join(line for line in lines if not line.startswith("--- page "))
    wanted = subprocess.run(["pdftotext", path, "-"], capture_output=True, text=True).stdout
    letters = share_missing(r"[^\W_]", wanted, found)
    # Each Chinese or Japanese character counts as a word.
    whole_words = share_missing(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", wanted, found)
    report = f"{path.name}: {letters:.2%} of the letters and {whole_words:.2%} of the words differ"
    print(report)
    return [report] if letters > MOST_LETTERS or whole_words > MOST_WORDS else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--pages", type=int, default=20, help="how many of each directory")
    parser.add_argument("--pdf-bytes", type=int, default=20_000_000, help="skip larger PDFs")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    faults, pages, pdfs = [], 0, 0
    config = {"terminal": {"backend": "local"}, "web": {"private_hosts": ["127.0.0.1"]}}
    with errand.Session(config, overrides={"web.timeout": 300}) as session:
        for root in map(Path.resolve, options.directories):
            files = sorted(it for it in root.rglob("*") if it.is_file() and not it.is_symlink())
            every = [it for it in files if it.suffix == ".html"]
            chosen = random.Random(options.seed).sample(every, min(options.pages, len(every)))
            faults += check_pages(session, root, chosen) if chosen else []
            pages += len(chosen)
            for file in files:
                if file.suffix == ".pdf" and file.stat().st_size <= options.pdf_bytes:
                    faults += check_pdf(session, file)
                    pdfs += 1
    print(*faults, f"{pages} pages, {pdfs} PDFs, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
