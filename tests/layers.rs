//! The rules of the source's layout that the compiler does not check. Needs no root.

use std::fs;
use std::path::Path;

/// A module may import only from later lines.
const LAYERS: [&[&str]; 9] = [
    &["cli"],
    &["doctor", "drill"],
    &["daemon"],
    &["watch", "cluster"],
    &["standby", "cni", "report"],
    &["kernel", "channel"],
    &["rules", "config"],
    &["wire", "guard", "owners"],
    &["model"],
];
/// Attributes of code that is not in the product, and may import from anywhere.
const TEST_ONLY: [&str; 2] = ["#[cfg(test)]", "#[cfg(any(test, fuzzing))]"];

/// One file of the product.
struct Source {
    /// Its module's path, such as `["guard", "plan"]`.
    module: Vec<String>,
    /// Its words and punctuation, less comments, literals and test code.
    tokens: Vec<String>,
}

impl Source {
    fn new(module: &[&str], text: &str) -> Self {
        let mut tokens = tokenize(text);
        for attribute in TEST_ONLY.map(tokenize) {
            while let Some(start) = find(&tokens, &attribute) {
                tokens.drain(start..start + item_length(&tokens[start..]));
            }
        }
        Self { module: module.iter().map(|&name| name.into()).collect(), tokens }
    }

    /// The names that its paths take from the crate's root.
    fn imports(&self) -> Vec<&str> {
        let mut imports = Vec::new();
        // For each open brace, whether it is an inline module's.
        let mut braces = Vec::new();
        for (at, token) in self.tokens.iter().enumerate() {
            match token.as_str() {
                "{" => braces.push(at >= 2 && self.tokens[at - 2] == "mod"),
                "}" => drop(braces.pop()),
                "crate" | "super" if at == 0 || self.tokens[at - 1] != "::" => {
                    let inline = braces.iter().filter(|&&is_module| is_module).count();
                    follow(&self.tokens[at..], self.module.len() + inline, &mut imports);
                }
                _ => {}
            }
        }
        imports.dedup();
        imports
    }

    fn forbidden_imports(&self) -> Vec<&str> {
        let own = self.module[0].as_str();
        let own_layer = layer(own).unwrap_or_else(|| panic!("add `{own}` to LAYERS"));
        let mut imports = self.imports();
        imports.retain(|&name| name != own && layer(name).is_none_or(|it| it <= own_layer));
        imports
    }

    fn names_a_backend(&self) -> bool {
        // A variant, a group or a glob, but not a function.
        self.tokens
            .windows(3)
            .any(|path| path[..2] == ["Backend", "::"] && !path[2].starts_with(char::is_lowercase))
    }
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// Follows a path from a module `depth` below the root, and notes what it takes from the root.
fn follow<'a>(path: &'a [String], depth: usize, imports: &mut Vec<&'a str>) {
    match path {
        [first, colons, rest @ ..] if first == "crate" && colons == "::" => {
            follow(rest, 0, imports)
        }
        [first, colons, rest @ ..] if first == "super" && colons == "::" => {
            follow(rest, depth.saturating_sub(1), imports);
        }
        [first, rest @ ..] if first == "{" => {
            let mut rest = rest;
            while rest[0] != "}" {
                follow(rest, depth, imports);
                rest = &rest[entry_length(rest)..];
            }
        }
        // As in `pub(crate)`.
        [first, ..] if first == "crate" || first == "super" => {}
        [name, ..] if depth == 0 => imports.push(name),
        _ => {}
    }
}

/// The length of a group's first entry, with its comma.
fn entry_length(tokens: &[String]) -> usize {
    let mut depth = 0;
    for (at, token) in tokens.iter().enumerate() {
        match token.as_str() {
            "," if depth == 0 => return at + 1,
            "}" if depth == 0 => return at,
            "{" => depth += 1,
            "}" => depth -= 1,
            _ => {}
        }
    }
    tokens.len()
}

/// The length of the first item, with its attributes.
fn item_length(tokens: &[String]) -> usize {
    let mut depth = 0;
    for (at, token) in tokens.iter().enumerate() {
        match token.as_str() {
            ";" if depth == 0 => return at + 1,
            "}" if depth == 1 => return at + 1,
            // A field or a variant ends with its parent.
            "}" if depth == 0 => return at,
            "{" | "[" | "(" => depth += 1,
            "}" | "]" | ")" => depth -= 1,
            _ => {}
        }
    }
    tokens.len()
}

fn find(tokens: &[String], wanted: &[String]) -> Option<usize> {
    tokens.windows(wanted.len()).position(|window| window == wanted)
}

fn tokenize(mut text: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        if let Some(length) = comment_or_literal(text) {
            text = &text[length..];
            continue;
        }
        let word = text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len());
        let length = if text.starts_with("::") { 2 } else { word.max(first.len_utf8()) };
        if !first.is_whitespace() {
            tokens.push(text[..length].into());
        }
        text = &text[length..];
    }
    tokens
}

/// The length of the comment, string or character that `text` starts with.
fn comment_or_literal(text: &str) -> Option<usize> {
    if text.starts_with("//") {
        return text.find('\n').or(Some(text.len()));
    }
    if text.starts_with("/*") {
        return Some(text.find("*/")? + 2);
    }
    if let Some(raw) = text.strip_prefix("br").or(text.strip_prefix('r')) {
        let body = raw.trim_start_matches('#').strip_prefix('"')?;
        let end = format!("\"{}", &raw[..raw.len() - body.len() - 1]);
        return Some(text.len() - body.len() + body.find(&end)? + end.len());
    }
    let quote = text.chars().next().filter(|first| ['"', '\''].contains(first))?;
    let is_lifetime =
        quote == '\'' && !text.starts_with("'\\") && text.chars().nth(2) != Some('\'');
    if is_lifetime {
        return None;
    }
    let mut chars = text.char_indices().skip(1);
    loop {
        match chars.next()? {
            (_, '\\') => drop(chars.next()),
            (at, last) if last == quote => return Some(at + 1),
            _ => {}
        }
    }
}

fn read(module: &[&str]) -> Source {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let stem = if module.is_empty() { src.join("lib") } else { src.join(module.join("/")) };
    let file =
        if stem.join("mod.rs").exists() { stem.join("mod.rs") } else { stem.with_extension("rs") };
    Source::new(
        module,
        &fs::read_to_string(&file).unwrap_or_else(|error| panic!("{file:?}: {error}")),
    )
}

/// The files below a module, found as the compiler finds them, and so without the tests' files.
fn descendants(parent: &Source) -> Vec<Source> {
    let mut sources = Vec::new();
    for words in parent.tokens.windows(3).filter(|words| words[0] == "mod" && words[2] == ";") {
        let module: Vec<_> = parent.module.iter().chain([&words[1]]).map(String::as_str).collect();
        let child = read(&module);
        sources.extend(descendants(&child));
        sources.push(child);
    }
    sources
}

#[test]
fn modules_import_only_from_lower_layers() {
    let sources = descendants(&read(&[]));
    for &module in LAYERS.concat().iter() {
        assert!(sources.iter().any(|source| source.module == [module]), "no module `{module}`");
    }
    let mut faults = Vec::new();
    for source in &sources {
        for name in source.forbidden_imports() {
            faults.push(format!("{} imports {name}", source.module.join("::")));
        }
    }
    assert!(faults.is_empty(), "upward or sideways imports:\n{}", faults.join("\n"));
}

#[test]
fn the_guard_and_the_model_forbid_unsafe_code() {
    let attribute = tokenize("#![forbid(unsafe_code)]");
    for module in ["guard", "model"] {
        assert!(find(&read(&[module]).tokens, &attribute).is_some(), "{module} allows unsafe code");
    }
}

#[test]
fn the_guard_names_no_backend() {
    let mut sources = descendants(&read(&["guard"]));
    sources.push(read(&["guard"]));
    sources.retain(Source::names_a_backend);
    let modules: Vec<_> = sources.iter().map(|source| source.module.join("::")).collect();
    assert!(modules.is_empty(), "a variant of `Backend` is named in {modules:?}");
}

#[test]
fn every_form_of_import_is_seen() {
    let samples: [(&str, &[&str]); 14] = [
        ("use crate::model::Key; use crate::rules::ir; use super::ir;", &[]),
        ("use crate::daemon::run;", &["daemon"]),
        ("fn f() { crate::config::load(); }", &["config"]),
        ("use crate::{model::{cli, Key}, watch, kernel::{a, b},};", &["watch", "kernel"]),
        ("use super::super::cli::Args;", &["cli"]),
        ("use super::{ir, super::{model, drill}};", &["drill"]),
        ("mod inner { use super::super::cni; use super::super::super::cli; }", &["cli"]),
        ("use crate::*;", &["*"]),
        (r##"fn f<'a>() { g(r#"" crate::cni"#, '"', "\"", '\''); crate::cli::f() }"##, &["cli"]),
        ("pub(crate) fn f() {} pub(super) fn g() {}", &[]),
        ("// crate::cli\n/// [`crate::cli`]\nconst A: &str = \"crate::cli\";", &[]),
        ("#[cfg(test)] mod tests { use crate::cli; const A: char = '}'; use crate::cni; }", &[]),
        ("#[cfg(test)] mod tests; use crate::cli;", &["cli"]),
        (
            "#[cfg(any(test, fuzzing))] fn f(_: [u8; 1]) { crate::cli::f() } use crate::cni;",
            &["cni"],
        ),
    ];
    for (text, forbidden) in samples {
        assert_eq!(Source::new(&["rules", "view"], text).forbidden_imports(), forbidden, "{text}");
    }
}

#[test]
fn a_backends_variant_is_seen_outside_tests() {
    for (text, is_named) in [
        ("const A: Backend = Backend::Ipvs;", true),
        ("use Backend::*;", true),
        ("fn f(backend: Backend) { Backend::label(backend); }", false),
        ("#[cfg(test)] mod tests { const A: Backend = Backend::Ipvs; }", false),
    ] {
        assert_eq!(Source::new(&["guard"], text).names_a_backend(), is_named, "{text}");
    }
}
