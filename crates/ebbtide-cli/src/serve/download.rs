//! GET and HEAD.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use http::request::Parts;
use http::{Method, StatusCode, header};
use tokio::sync::Semaphore;

use super::conditions::{self, Selection, Verdict};
use super::listing::Format;
use super::site::{Place, Refusal, Response, Site, empty, set};
use crate::files::{FileBody, Hasher, Version, blocking, folder};
use crate::limits;
use crate::protocol::{self, ContentRange, Digest};

const INDEX: &str = "index.html";

enum Found {
    File {
        file: Arc<File>,
        version: Version,
        media_type: String,
    },
    Listing(Response),
    Redirect(Response),
}

pub(super) async fn respond(
    site: &Arc<Site>,
    place: Place,
    head: &Parts,
) -> Result<Response, Refusal> {
    let (format, is_folder) = (Format::wanted(&head.headers), place.is_folder);
    let owner = site.clone();
    let mut response = match blocking(move || find(&owner, &place, format)).await? {
        Found::File {
            file,
            version,
            media_type,
        } => send(site, head, file, version, &media_type).await?,
        Found::Listing(listing) => send_listing(head, listing)?,
        Found::Redirect(response) => response,
    };
    if is_folder {
        set(&mut response, header::VARY, "accept");
    }
    Ok(response)
}

fn find(site: &Site, place: &Place, format: Format) -> Result<Found, Refusal> {
    let open = |path: &Path| {
        // Asked twice, since a renewal may replace the key between the asking and the opening.
        let hidden = site.secrets.hidden();
        let (file, version) = folder::open_file(&place.root, path)?;
        match hidden.contains(&version.id) || site.secrets.hidden().contains(&version.id) {
            true => Err(io::Error::from(io::ErrorKind::NotFound)),
            false => Ok(Found::File {
                file,
                version,
                media_type: media_type(path),
            }),
        }
    };
    if !place.is_folder {
        return match open(&place.path) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
                Ok(Found::Redirect(redirect_to_folder(&place.path)))
            }
            found => Ok(found?),
        };
    }
    if format == Format::Html
        && let Ok(index) = open(&place.path.join(INDEX))
    {
        return Ok(index);
    }
    let contents = folder::list(&place.root, &place.path, &site.secrets.hidden())?;
    Ok(Found::Listing(site.listings.render(
        &place.path,
        contents.entries,
        format,
    )?))
}

/// The location is rebuilt from the names, since `//host` in a request must not become a redirect
/// to that host.
fn redirect_to_folder(path: &Path) -> Response {
    let segments: String = path
        .iter()
        .map(|name| protocol::encode_segment(name) + "/")
        .collect();
    let mut response = empty(StatusCode::MOVED_PERMANENTLY);
    set(&mut response, header::LOCATION, format_args!("/{segments}"));
    // The name may be a file's tomorrow, and browsers would remember this for ever.
    set(&mut response, header::CACHE_CONTROL, "no-cache");
    response
}

fn media_type(path: &Path) -> String {
    match mime_guess::from_path(path).first_raw() {
        Some(text) if text.starts_with("text/") => format!("{text}; charset=utf-8"),
        other => other.unwrap_or("application/octet-stream").to_owned(),
    }
}

fn send_listing(head: &Parts, listing: Response) -> Result<Response, Refusal> {
    match conditions::evaluate_folder(&head.headers, true) {
        Verdict::Proceed => Ok(listing),
        Verdict::Known => {
            let mut response = empty(StatusCode::NOT_MODIFIED);
            set(&mut response, header::CACHE_CONTROL, "no-cache");
            Ok(response)
        }
        Verdict::Failed => Err(Refusal::CHANGED),
    }
}

/// It must not lie in the future (RFC 9110, section 8.8.2.1).
fn last_modified(version: &Version) -> String {
    let now = SystemTime::now();
    match version
        .modified
        .to_system_time()
        .is_some_and(|time| time > now)
    {
        true => httpdate::fmt_http_date(now),
        false => version.modified.to_http_date(),
    }
}

async fn send(
    site: &Site,
    head: &Parts,
    file: Arc<File>,
    version: Version,
    media_type: &str,
) -> Result<Response, Refusal> {
    let mut response = empty(StatusCode::OK);
    set(&mut response, header::ETAG, version.tag());
    match conditions::evaluate(&head.headers, Some(&version)) {
        Verdict::Proceed => {}
        Verdict::Known => {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            return Ok(response);
        }
        Verdict::Failed => return Err(Refusal::CHANGED),
    }
    let size = version.size;
    let range = match conditions::select(&head.headers, &version) {
        Selection::Part(range) if head.method == Method::GET => {
            *response.status_mut() = StatusCode::PARTIAL_CONTENT;
            let described = ContentRange {
                start: range.start,
                end: range.end,
                size,
            };
            set(&mut response, header::CONTENT_RANGE, described);
            range
        }
        Selection::Unsatisfiable if head.method == Method::GET => {
            let reason = "the range lies beyond the end of the file";
            let mut response =
                Refusal::new(StatusCode::RANGE_NOT_SATISFIABLE, reason).into_response();
            set(
                &mut response,
                header::CONTENT_RANGE,
                format_args!("bytes */{size}"),
            );
            return Ok(response);
        }
        _ => 0..size,
    };
    if Digest::is_wanted(&head.headers) {
        set(
            &mut response,
            protocol::REPR_DIGEST,
            site.digests.of(&file, version).await?,
        );
    }
    set(&mut response, header::CONTENT_TYPE, media_type);
    set(
        &mut response,
        header::CONTENT_LENGTH,
        range.end - range.start,
    );
    set(&mut response, header::ACCEPT_RANGES, "bytes");
    set(
        &mut response,
        header::LAST_MODIFIED,
        last_modified(&version),
    );
    set(&mut response, protocol::MODIFIED, version.modified);
    *response.body_mut() = protocol::boxed(FileBody::new(file, version, range));
    Ok(response)
}

/// Digests of whole files, computed only when asked for.
pub(super) struct Digests {
    known: Mutex<HashMap<Version, Digest>>,
    turns: Semaphore,
}

impl Default for Digests {
    fn default() -> Self {
        Self {
            known: Mutex::default(),
            turns: Semaphore::new(limits::CONCURRENT_DIGESTS),
        }
    }
}

impl Digests {
    async fn of(&self, file: &Arc<File>, version: Version) -> Result<Digest, Refusal> {
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(digest) = known().get(&version) {
            return Ok(*digest);
        }
        let _turn = self.turns.acquire().await;
        let digest = Hasher::new(file.clone()).finish(version.size).await;
        version
            .confirm(file)
            .map_err(|_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the file is changing"))?;
        let (digest, mut known) = (digest?, known());
        if known.len() == limits::CACHED_DIGESTS {
            known.clear();
        }
        known.insert(version, digest);
        Ok(digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn few_files_are_hashed_at_once_and_few_digests_are_kept() {
        use futures_util::FutureExt;

        let (digests, file) = (Digests::default(), Arc::new(tempfile::tempfile().unwrap()));
        let version = Version::of(&file.metadata().unwrap());
        let others = digests
            .turns
            .try_acquire_many(limits::CONCURRENT_DIGESTS as u32)
            .unwrap();
        let mut waiting = std::pin::pin!(digests.of(&file, version));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(others);
        let digest = waiting.await.ok().unwrap();

        let known = || digests.known.lock().unwrap();
        known().clear();
        for size in 1..=limits::CACHED_DIGESTS as u64 {
            let mut other = version;
            other.size = size;
            known().insert(other, digest);
        }
        assert!(digests.of(&file, version).await.is_ok());
        assert_eq!(known().len(), 1);
    }
}
