//! A folder's listing: a page for people, or JSON for `get -r` and `put -r`.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use http::{HeaderMap, StatusCode, header};

use super::site::{Response, content, set};
use crate::protocol::{self, Entry, EntryKind, LISTING_VERSION, Listing};
use crate::{console, units};

const STYLE: &str = include_str!("listing.css");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Html,
    Json,
}

impl Format {
    /// JSON goes only to those who name it and like it better than HTML.
    pub(super) fn wanted(headers: &HeaderMap) -> Self {
        let weight = |media_type: &str| {
            protocol::members(headers, &header::ACCEPT).find_map(|member| {
                let mut parts = member.split(';').map(str::trim);
                parts
                    .next()
                    .filter(|named| named.eq_ignore_ascii_case(media_type))?;
                Some(
                    parts
                        .find_map(|part| part.strip_prefix("q=")?.parse().ok())
                        .unwrap_or(1.0),
                )
            })
        };
        match weight("application/json").unwrap_or(0.0f32) > weight("text/html").unwrap_or(0.0) {
            true => Self::Json,
            false => Self::Html,
        }
    }
}

pub(super) fn render(path: &Path, entries: Vec<Entry>, format: Format) -> io::Result<Response> {
    let mut response = match format {
        Format::Html => content(
            StatusCode::OK,
            "text/html; charset=utf-8",
            page(path, &entries).into(),
        ),
        Format::Json => {
            let json = serde_json::to_vec(&Listing {
                version: LISTING_VERSION,
                entries,
            })?;
            content(StatusCode::OK, "application/json", json)
        }
    };
    set(&mut response, header::CACHE_CONTROL, "no-cache");
    set(
        &mut response,
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'unsafe-inline'",
    );
    Ok(response)
}

fn page(path: &Path, entries: &[Entry]) -> String {
    let depth = path.iter().count();
    let up = |steps: usize| format!("./{}", "../".repeat(steps));
    let mut title = String::from("/");
    let mut trail = format!(r#"<a href="{}">Files</a> / "#, up(depth));
    for (index, name) in path.iter().enumerate() {
        title += &format!("{}/", text(name));
        trail += &format!(
            r#"<a href="{}">{}</a> / "#,
            up(depth - 1 - index),
            text(name)
        );
    }
    let rows: String = entries.iter().map(row).collect();
    let folders = entries
        .iter()
        .filter(|entry| entry.kind == EntryKind::Folder)
        .count();
    let bytes = entries
        .iter()
        .fold(0u64, |sum, entry| sum.saturating_add(entry.size));
    let summary = format!(
        "{}, {}, {}",
        units::count(folders, "folder"),
        units::count(entries.len() - folders, "file"),
        units::size(bytes)
    );
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Index of {title}</title>
<style>
{STYLE}</style>
<h1>{trail}</h1>
<table>
<thead><tr><th>Name</th><th>Size</th><th>Modified (UTC)</th></tr></thead>
<tbody>
{rows}</tbody>
</table>
<p>{summary}</p>
</html>
"#
    )
}

fn row(entry: &Entry) -> String {
    let name = entry.name();
    let (slash, size) = match entry.kind {
        EntryKind::Folder => ("/", String::new()),
        EntryKind::File => ("", units::size(entry.size)),
    };
    let date = entry.modified.to_http_date();
    let to_the_minute = &date["Thu, ".len()..date.len() - ":00 GMT".len()];
    format!(
        "<tr><td><a href=\"{}{slash}\">{}{slash}</a></td><td>{size}</td><td>{to_the_minute}</td></tr>\n",
        protocol::encode_segment(&name),
        text(&name),
    )
}

/// A name as text, whatever markup or controls it holds.
fn text(name: &OsStr) -> String {
    console::escape(&name.to_string_lossy())
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}
