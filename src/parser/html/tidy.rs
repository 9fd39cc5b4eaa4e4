//! Removes the parts of a page that are not content. It also rewrites markup that Markdown cannot
//! express, whose text the converter would otherwise run together.

use dom_query::{NodeData, NodeRef, Selection};

/// Where an element is.
#[derive(Clone, Copy, Default)]
struct ElementContext {
    /// In the page's main part or in an article, where everything is kept.
    is_in_main: bool,
    /// Whether a header or a footer here belongs to the site rather than to a card or a section.
    /// That is so directly in the body, or outside the main part of a page that has one.
    is_the_sites: bool,
    page_has_main: bool,
}

/// What an element holds, at any depth.
#[derive(Clone, Copy, Default)]
struct Contents {
    /// The page's main part.
    main: bool,
    /// The page's first heading.
    title: bool,
    /// Content that cannot fit on one line of Markdown: a table, several lines of code, or a
    /// heading over paragraphs.
    block: bool,
    heading: bool,
}

pub(super) fn tidy(body: &NodeRef) {
    let page_has_main = Selection::from(*body).select_single("main, [role=main]").exists();
    tidy_children(body, ElementContext { is_in_main: false, is_the_sites: true, page_has_main });
}

fn tidy_children(parent: &NodeRef, place: ElementContext) -> Contents {
    let mut all = Contents::default();
    for child in parent.element_children() {
        let one = tidy_element(&child, place);
        all.main |= one.main;
        all.title |= one.title;
        all.block |= one.block;
        all.heading |= one.heading;
    }
    all
}

fn tidy_element(element: &NodeRef, place: ElementContext) -> Contents {
    let (name, role) = (element.node_name().unwrap_or_default(), element.attr_or("role", ""));
    let (name, role) = (&*name, &*role);
    if let Some(text) = text_in_place_of(element, name) {
        element.replace_with(&element.tree.new_text(text));
        return Contents::default();
    }
    if is_never_read(element, name) {
        element.remove_from_parent();
        return Contents::default();
    }
    // Doxygen writes its code as a `div` for each line.
    let is_line = |child: NodeRef| child.has_class("line");
    let is_preformatted = has_style(element, "white-space:pre")
        && matches!(name, "div" | "code")
        && element.text().trim().contains('\n');
    if name == "pre"
        || is_preformatted
        || element.has_class("fragment") && element.first_element_child().is_some_and(is_line)
    {
        return Contents { block: make_plain_code(element), ..Contents::default() };
    }
    // A tooltip mostly repeats its link, and would double the length of an index.
    if matches!(name, "a" | "abbr" | "acronym") {
        element.remove_attr("title");
    }
    let is_main = name == "main" || role == "main";
    let inside = ElementContext {
        is_in_main: place.is_in_main || is_main || name == "article",
        is_the_sites: place.is_the_sites && place.page_has_main && name == "div",
        ..place
    };
    let mut contents = tidy_children(element, inside);
    // Never remove an element that holds the main part: an unclosed tag can contain the whole rest
    // of the page.
    if !place.is_in_main && !contents.main && is_around_the_content(name, role, place, contents) {
        element.remove_from_parent();
        return Contents::default();
    }
    match name {
        "table" => {
            if contents.block || matches!(role, "presentation" | "none") {
                make_blocks_of_cells(element);
            }
            // With no caption, the converter may take it for a layout, and run its cells together.
            if element.has_name("table")
                && !element.first_element_child().is_some_and(|it| it.has_name("caption"))
            {
                element.prepend_child(&element.tree.new_element("caption"));
            }
            contents.block = true;
        }
        "td" => contents.block |= contents.heading && element.element_children().len() > 1,
        "h1" | "h2" | "h3" | "h4" | "h5" | "h6" => {
            (contents.heading, contents.title) = (true, name == "h1");
        }
        "a" if element.attr("href").is_some_and(|target| target.starts_with('#')) => {
            // A link within the page leads nowhere in Markdown. If it is only a symbol, it is a
            // permalink, and is removed.
            if matches!(element.text().trim(), "¶" | "§" | "#" | "🔗") {
                element.remove_from_parent();
            }
            element.rename("span");
        }
        // In Markdown, a link after `!` is a picture, and `!Send` would lose its negation.
        "a" if element
            .prev_sibling()
            .is_some_and(|it| it.is_text() && it.text().ends_with('!')) =>
        {
            element.rename("span")
        }
        // An empty link is only an icon that a style sheet supplies.
        "a" if element.first_child().is_none() => element.remove_from_parent(),
        "a" if contents.block => {
            let link = element.tree.new_element("a");
            link.set_attr("href", &element.attr_or("href", ""));
            link.set_text("link");
            element.append_child(&link);
            element.rename("div");
        }
        "b" | "strong" | "i" | "em" | "code" | "tt" if contents.block => element.rename("div"),
        // No script runs here, so `noscript` content applies. The other elements would be lost, or
        // set in bold around their headings.
        "noscript" | "summary" | "frameset" | "noframes" => element.rename("div"),
        "frame" => element.rename("iframe"),
        "msqrt" => {
            element.prepend_child(&element.tree.new_text("√("));
            element.append_child(&element.tree.new_text(")"));
        }
        _ => {}
    }
    keep_apart(element, name, role);
    contents.main |= is_main || name == "article" && contents.heading;
    contents
}

/// The text to use for a formula, a labelled icon or a filled field. Their text nodes alone would
/// not show it.
fn text_in_place_of(element: &NodeRef, name: &str) -> Option<String> {
    let kind = || element.attr_or("type", "text");
    match name {
        "script" if kind().starts_with("math/tex") => Some(format!("${}$", element.text().trim())),
        "math" => {
            let source = || {
                let found = Selection::from(*element)
                    .select_single("annotation[encoding='application/x-tex']");
                found.exists().then(|| found.text())
            };
            Some(format!("${}$", element.attr("alttext").or_else(source)?.trim()))
        }
        "svg" if !is_never_read(element, name) => {
            Some(format!(" {} ", element.attr("aria-label")?))
        }
        "input" if matches!(&*kind(), "text" | "number" | "url" | "email" | "date") => {
            Some(format!(" {} ", element.attr("value")?))
        }
        _ => None,
    }
}

fn has_style(element: &NodeRef, rule: &str) -> bool {
    element.attr("style").is_some_and(|style| style.replace(' ', "").contains(rule))
}

/// Adds separators between elements that a browser separates by layout alone. Otherwise, 12 and 34
/// would read as 1234.
fn keep_apart(element: &NodeRef, name: &str, role: &str) {
    let end_with = |it: &NodeRef, text: &str| it.insert_after(&it.tree.new_text(text));
    if matches!(role, "cell" | "gridcell" | "columnheader" | "rowheader")
        && matches!(name, "span" | "div")
    {
        element.rename("span");
        end_with(element, " | ");
    } else if matches!(name, "button" | "label") {
        end_with(element, " ");
    } else if name == "span" && has_style(element, "display:block") {
        element.rename("div");
    }
    if has_style(element, "display:flex") || has_style(element, "display:grid") {
        element.element_children().iter().for_each(|child| end_with(child, " "));
    }
}

fn is_never_read(element: &NodeRef, name: &str) -> bool {
    match name {
        "script" | "style" => true,
        "template" => !element.has_attr("shadowrootmode"),
        // Small elements with `aria-hidden` are icons, line numbers and second copies of formulas.
        // Larger ones are kept, as they are often a closed tab or the page behind a dialog.
        "span" | "i" | "svg" => element.attr("aria-hidden").is_some_and(|value| &*value == "true"),
        _ => false,
    }
}

fn is_around_the_content(
    name: &str,
    role: &str,
    place: ElementContext,
    contents: Contents,
) -> bool {
    match (name, role) {
        ("nav" | "search", _) | (_, "navigation" | "search" | "menu" | "menubar") => true,
        // Many pages have their title in their header.
        (_, "banner") => !contents.title,
        ("header", _) => place.is_the_sites && !contents.title,
        (_, "contentinfo") => true,
        ("footer", _) => place.is_the_sites,
        _ => false,
    }
}

/// Leaves only the text and the language of a block of code. Returns whether it has several lines.
fn make_plain_code(block: &NodeRef) -> bool {
    let mut text = String::new();
    add_code(block, &mut text);
    let code = block.tree.new_element("code");
    let classes =
        block.first_element_child().into_iter().chain([*block]).filter_map(|it| it.class());
    let language = |classes: &str| {
        let name = classes
            .split_whitespace()
            .find_map(|class| class.strip_prefix("language-").or(class.strip_prefix("lang-")));
        name.map(|name| format!("language-{name}"))
    };
    if let Some(class) = classes.into_iter().find_map(|it| language(&it)) {
        code.set_attr("class", &class);
    }
    let has_several_lines = text.trim().contains('\n');
    code.set_text(text.trim_end());
    block.remove_children();
    block.remove_all_attrs();
    block.rename("pre");
    block.append_child(&code);
    has_several_lines
}

fn add_code(parent: &NodeRef, text: &mut String) {
    let end_line = |text: &mut String| {
        text.extend((!text.is_empty() && !text.ends_with('\n')).then_some('\n'))
    };
    let mut follows_a_line = false;
    for child in parent.children() {
        let Some(name) = child.node_name() else {
            child.query(|node| {
                if let NodeData::Text { contents } = &node.data {
                    // Skip the newline if the previous element already ended the line.
                    let own =
                        contents.strip_prefix('\n').filter(|_| follows_a_line).unwrap_or(contents);
                    text.extend(own.chars().map(|it| if it == '\u{a0}' { ' ' } else { it }));
                }
            });
            follows_a_line = false;
            continue;
        };
        follows_a_line = matches!(&*name, "div" | "p" | "li" | "tr" | "pre")
            || has_style(&child, "display:block");
        match &*name {
            "br" => text.push('\n'),
            // Doxygen puts its tooltips (`ttc`) among the lines of code.
            name if is_never_read(&child, name) || name == "button" || child.has_class("ttc") => {}
            _ if follows_a_line => {
                end_line(text);
                let start = text.len();
                add_code(&child, text);
                text.extend((text.len() == start || !text.ends_with('\n')).then_some('\n'));
            }
            _ => add_code(&child, text),
        }
    }
}

/// Puts a table's cells one under another, with a rule between its rows.
fn make_blocks_of_cells(table: &NodeRef) {
    let parts = table.element_children();
    let rows =
        parts.iter().filter(|part| !part.has_name("caption")).flat_map(NodeRef::element_children);
    for (index, row) in rows.filter(|row| row.has_name("tr")).enumerate() {
        row.element_children().iter().chain([&row]).for_each(|it| it.rename("div"));
        if index > 0 {
            row.insert_before(&table.tree.new_element("hr"));
        }
    }
    parts.iter().chain([table]).for_each(|it| it.rename("div"));
}
