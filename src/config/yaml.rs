//! YAML as a tree that remembers where each part was written.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span, StrInput, StructureStyle};

const MAX_DEPTH: usize = 64;
/// The size limit of the tree with aliases expanded, so that a few lines cannot exhaust memory.
const MAX_WEIGHT: usize = 16 << 20;
/// The overhead charged for each node, besides its text.
const NODE_WEIGHT: usize = 64;

#[derive(Clone)]
pub(super) struct Node {
    pub line: usize,
    /// Its byte range in the source. For a block collection, only the start is meaningful.
    pub span: Range<usize>,
    /// Whether it is a collection in brackets or braces.
    pub flow: bool,
    pub content: Content,
}

#[derive(Clone)]
pub(super) enum Content {
    Scalar(Value),
    List(Vec<Node>),
    /// Merged entries come first, so a later entry beats an earlier one.
    Map(Vec<Entry>),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub key: String,
    pub line: usize,
    pub key_span: Range<usize>,
    /// Whether it came from a `<<` merge key.
    pub merged: bool,
    pub value: Node,
}

/// A line number, and what is wrong on that line.
pub(super) type Fault = (usize, String);

impl Node {
    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_value).collect(),
            Content::Map(entries) => {
                entries.iter().map(|entry| (entry.key.clone(), entry.value.to_value())).collect()
            }
        }
    }
}

/// The file's one document, unless it is empty.
pub(super) fn parse(text: &str) -> Result<Option<Node>, Fault> {
    let parser = Parser::new_from_str(text);
    let mut builder = Builder { text, parser, anchors: HashMap::new(), weight: 0, deepest: 0 };
    let mut root = None;
    while let Some((event, span)) = builder.next()? {
        let node = builder.node(event, span, 0)?;
        match node.content {
            Content::Scalar(Value::Null) => {}
            _ if root.is_none() => root = Some(node),
            _ => {
                let why = "a second YAML document starts here; remove the `---` before it";
                return Err((node.line, why.into()));
            }
        }
    }
    Ok(root)
}

struct Anchored {
    node: Node,
    weight: usize,
    height: usize,
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    weight: usize,
    deepest: usize,
}

impl<'a> Builder<'a> {
    /// The next event that starts a node or ends a collection.
    fn next(&mut self) -> Result<Option<(Event<'a>, Span)>, Fault> {
        for item in self.parser.by_ref() {
            let (event, span) = item.map_err(|why| {
                let line = why.marker().line();
                let unclear = || (line, format!("it is not valid YAML: {}", why.info()));
                pasting_fault(self.text, line).unwrap_or_else(unclear)
            })?;
            if event.is_node() || ends(&event) {
                return Ok(Some((event, span)));
            }
        }
        Ok(None)
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node, Fault> {
        let (line, anchor, weight_before) = (span.start.line(), event.anchor_id(), self.weight);
        let deepest_before = std::mem::take(&mut self.deepest);
        let text_length = event.scalar().map_or(0, |(text, _)| text.len());
        self.charge(line, NODE_WEIGHT + text_length, depth)?;
        let mut range = span.byte_range().unwrap_or_default();
        let (content, flow) = match event {
            Event::Scalar(value, style, _, tag) => {
                let plain = style == ScalarStyle::Plain;
                let text = !plain || tag.is_some_and(|tag| tag.core_suffix() == Some("str"));
                (Content::Scalar(if text { value.as_ref().into() } else { typed(&value) }), false)
            }
            Event::SequenceStart(style, ..) => (
                Content::List(self.children(depth, &mut range)?),
                matches!(style, StructureStyle::Flow),
            ),
            Event::MappingStart(style, ..) => (
                Content::Map(entries(self.children(depth, &mut range)?)?),
                matches!(style, StructureStyle::Flow),
            ),
            alias => (self.alias(alias.alias_id(), line, depth)?, false),
        };
        let node = Node { line, span: range, flow, content };
        if let Some(id) = anchor {
            let (weight, height) = (self.weight - weight_before, self.deepest - depth);
            self.anchors.insert(id, Anchored { node: node.clone(), weight, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn alias(&mut self, id: Option<usize>, line: usize, depth: usize) -> Result<Content, Fault> {
        let Some(anchored) = id.and_then(|id| self.anchors.get(&id)) else {
            return Err((line, "this alias refers to a value that holds it".into()));
        };
        let (content, weight) = (anchored.node.content.clone(), anchored.weight);
        self.charge(line, weight, depth + anchored.height)?;
        Ok(content)
    }

    fn children(&mut self, depth: usize, range: &mut Range<usize>) -> Result<Vec<Node>, Fault> {
        let mut children = Vec::new();
        while let Some((event, span)) = self.next()? {
            if ends(&event) {
                range.end = span.start.byte_offset().map_or(range.end, |bracket| bracket + 1);
                break;
            }
            children.push(self.node(event, span, depth + 1)?);
        }
        Ok(children)
    }

    fn charge(&mut self, line: usize, weight: usize, depth: usize) -> Result<(), Fault> {
        self.weight += weight;
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH {
            return Err((line, format!("values are nested over {MAX_DEPTH} deep")));
        }
        if self.weight > MAX_WEIGHT {
            return Err((line, "with its aliases written out, the file is too large".into()));
        }
        Ok(())
    }
}

/// Detects copy-and-paste damage, such as a Markdown fence, at or just before `line`, where the
/// parser failed. The parser's own message would not identify it.
fn pasting_fault(text: &str, line: usize) -> Option<Fault> {
    let text = text.replace("\r\n", "\n");
    let near = (1..).zip(text.split(['\n', '\r'])).skip(line.saturating_sub(2)).take(2);
    near.filter(|(_, content)| !content.trim_start().starts_with('#')).find_map(
        |(line, content)| {
            let why = if content.starts_with("```") {
                "remove the ``` lines of the Markdown fence"
            } else if content.contains(":\u{a0}")
                || content.trim_start_matches(' ').starts_with('\u{a0}')
            {
                "this line has a no-break space; type a plain space in its place"
            } else {
                return None;
            };
            Some((line, format!("it is not valid YAML: {why}")))
        },
    )
}

fn ends(event: &Event) -> bool {
    matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. })
}

/// Converts a plain scalar to a number or a boolean only if that loses nothing. `010`, `1.10` and
/// `no` stay strings, and are later parsed as the setting's own type.
fn typed(text: &str) -> Value {
    if matches!(text, "" | "~" | "null" | "Null" | "NULL") {
        return Value::Null;
    }
    match serde_json::from_str(text) {
        Ok(Value::Bool(flag)) => flag.into(),
        Ok(Value::Number(number)) if number.to_string() == text => number.into(),
        _ => text.into(),
    }
}

fn entries(children: Vec<Node>) -> Result<Vec<Entry>, Fault> {
    let (mut merged, mut own) = (Vec::new(), Vec::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        let name = match key.to_value() {
            Value::String(name) => name,
            other => other.to_string(),
        };
        if name != "<<" {
            own.push(Entry { key: name, line: key.line, key_span: key.span, merged: false, value });
            continue;
        }
        let sources = if let Content::List(maps) = value.content { maps } else { vec![value] };
        for source in sources.into_iter().rev() {
            let Content::Map(entries) = source.content else {
                return Err((key.line, "`<<` takes a map, or a list of maps".into()));
            };
            merged.extend(entries.into_iter().map(|entry| Entry { merged: true, ..entry }));
        }
    }
    merged.append(&mut own);
    Ok(merged)
}
