//! A folder's listing: a page for people, or JSON for `get -r` and `put -r`.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::site::{Refusal, Response, content, set};
use crate::protocol::{self, Entry, EntryKind, LISTING_VERSION, Listing};
use crate::{console, limits, units};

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

/// Makes listings, within a budget for those that their clients have yet to read.
pub(super) struct Listings {
    unread: Arc<Semaphore>,
}

impl Default for Listings {
    fn default() -> Self {
        Self {
            unread: Arc::new(Semaphore::new(limits::UNREAD_LISTING_BYTES)),
        }
    }
}

impl Listings {
    pub(super) fn render(
        &self,
        path: &Path,
        entries: Vec<Entry>,
        format: Format,
    ) -> Result<Response, Refusal> {
        let (media_type, text) = match format {
            Format::Html => ("text/html; charset=utf-8", page(path, &entries).into()),
            Format::Json => {
                let listing = Listing {
                    version: LISTING_VERSION,
                    entries,
                };
                (
                    "application/json",
                    serde_json::to_vec(&listing).map_err(io::Error::from)?,
                )
            }
        };
        let mut response = content(StatusCode::OK, media_type, self.charge(text)?);
        set(&mut response, header::CACHE_CONTROL, "no-cache");
        set(
            &mut response,
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'",
        );
        Ok(response)
    }

    fn charge(&self, text: Vec<u8>) -> Result<Bytes, Refusal> {
        if text.len() <= limits::LEAN_READ_CHUNK {
            return Ok(text.into());
        }
        let cost = text.capacity().min(limits::UNREAD_LISTING_BYTES) as u32;
        match self.unread.clone().try_acquire_many_owned(cost) {
            Ok(_share) => Ok(Bytes::from_owner(Unread { text, _share })),
            Err(_) => Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is too busy",
            )),
        }
    }
}

/// Gives its share of the budget back when the carrier drops its last slice.
struct Unread {
    text: Vec<u8>,
    _share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Timestamp;

    #[test]
    fn unread_listings_hold_up_only_large_ones_and_only_until_they_are_dropped() {
        let listings = Listings {
            unread: Arc::new(Semaphore::new(1 << 20)),
        };
        let list = |files: usize| {
            let entry = |_| Entry::new("file".as_ref(), EntryKind::File, 0, Timestamp::new(0, 0));
            let entries = (0..files).map(entry).collect();
            listings.render(Path::new(""), entries, Format::Json).ok()
        };
        let unread: Vec<_> = (0..100).map_while(|_| list(1000)).collect();
        assert!((4..20).contains(&unread.len()), "{}", unread.len());
        assert!(list(10).is_some());
        drop(unread);
        assert!(list(1000).is_some());
    }
}
