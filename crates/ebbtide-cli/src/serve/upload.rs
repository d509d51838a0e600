//! PUT: atomic for every client, and resumable for one that names its upload.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::conditions::{self, Verdict};
use super::site::{Place, Refusal, Response, Site, empty};
use crate::files::{Hasher, Partial, Replace, Source, Target, Version, Writer, blocking, folder};
use crate::limits;
use crate::protocol::{self, Body, ContentRange, Digest, Timestamp, field, parse_number};

const EXISTS: Refusal = Refusal::new(StatusCode::PRECONDITION_FAILED, "the file already exists");
const IN_THE_WAY: Refusal = Refusal::new(
    StatusCode::CONFLICT,
    "a folder, link or file of another kind is in the way",
);
const BROKEN_OFF: Refusal = Refusal::new(StatusCode::BAD_REQUEST, "the upload was broken off");
const DISPLACED: Refusal =
    Refusal::new(StatusCode::CONFLICT, "another upload is writing that file");

/// The uploads under way. A new upload of a file displaces the old one, which most often belongs
/// to a client that died and is now back.
#[derive(Default)]
pub(super) struct Uploads(Mutex<HashMap<PathBuf, CancellationToken>>);

/// How many bytes of the upload that `headers` name are already here.
pub(super) async fn offset(place: &Place, headers: &HeaderMap) -> u64 {
    let target = Target {
        root: place.root.clone(),
        path: place.path.clone(),
    };
    let held = blocking(move || target.progress()).await;
    held.filter(|(held, _)| Some(held) == source(headers, held.size).as_ref())
        .map_or(0, |(_, length)| length)
}

fn source(headers: &HeaderMap, size: u64) -> Option<Source> {
    Some(Source::new(
        "upload",
        field(headers, &protocol::UPLOAD)?,
        size,
    ))
}

impl Uploads {
    pub(super) async fn receive(
        &self,
        site: &Arc<Site>,
        place: Place,
        headers: &HeaderMap,
        mut body: Body,
    ) -> Result<Response, Refusal> {
        let plan = Arc::new(Plan::new(place.clone(), headers)?);
        if place.is_folder {
            if next_frame(&mut body)
                .await?
                .is_some_and(|frame| frame.data_ref().is_some_and(|data| !data.is_empty()))
            {
                let reason = "a path that ends in / makes a folder, and takes no content";
                return Err(Refusal::new(StatusCode::BAD_REQUEST, reason));
            }
            return blocking(move || make_folder(&place, &plan)).await;
        }
        let (owner, checked) = (site.clone(), plan.clone());
        blocking(move || checked.prepare(&owner)).await?;

        let claim = self.claim(&place.path);
        let arrival = async {
            let partial = plan.open().await?;
            let verdict = plan.fill(&partial, body).await?;
            Ok::<_, Refusal>((partial, verdict))
        };
        let (partial, intact) = claim
            .token
            .run_until_cancelled(arrival)
            .await
            .ok_or(DISPLACED)??;
        if !intact {
            blocking(move || partial.discard()).await;
            let reason = "the content does not match its digest";
            return Err(Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, reason));
        }
        let owner = site.clone();
        blocking(move || plan.commit(&owner, partial)).await
    }

    fn claim<'a>(&'a self, path: &'a Path) -> Claim<'a> {
        let token = CancellationToken::new();
        if let Some(earlier) = self.lock().insert(path.to_owned(), token.clone()) {
            earlier.cancel();
        }
        Claim {
            uploads: self,
            path,
            token,
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<PathBuf, CancellationToken>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Claim<'a> {
    uploads: &'a Uploads,
    path: &'a Path,
    token: CancellationToken,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        // Once displaced, the entry is the successor's.
        if !self.token.is_cancelled() {
            self.uploads.lock().remove(self.path);
        }
    }
}

/// What the head of a PUT asks for.
struct Plan {
    target: Target,
    headers: HeaderMap,
    offset: u64,
    size: Option<u64>,
    source: Option<Source>,
    modified: Option<Timestamp>,
}

impl Plan {
    fn new(place: Place, headers: &HeaderMap) -> Result<Self, Refusal> {
        // Either would be stored as if it were the file.
        if protocol::is_coded(headers, &header::CONTENT_ENCODING) {
            let reason = "an upload takes no Content-Encoding";
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, reason));
        }
        if protocol::is_coded(headers, &header::TRANSFER_ENCODING) {
            let reason = "an upload takes no transfer coding but chunked";
            return Err(Refusal::new(StatusCode::NOT_IMPLEMENTED, reason));
        }
        let (offset, size) = match ContentRange::from_headers(headers) {
            Some(range) if range.end == range.size && headers.contains_key(protocol::UPLOAD) => {
                (range.start, Some(range.size))
            }
            // RFC 9110, section 14.5: a part must never be taken for the whole.
            _ if headers.contains_key(header::CONTENT_RANGE) => {
                let reason = "a range must continue a named upload to its end";
                return Err(Refusal::new(StatusCode::BAD_REQUEST, reason));
            }
            _ => (
                0,
                field(headers, &header::CONTENT_LENGTH).and_then(parse_number),
            ),
        };
        let mut headers = headers.clone();
        // RFC 9110, section 13.1.3: it applies to reads alone.
        headers.remove(header::IF_MODIFIED_SINCE);
        Ok(Self {
            target: Target {
                root: place.root,
                path: place.path,
            },
            offset,
            size,
            source: size.and_then(|size| source(&headers, size)),
            modified: Timestamp::from_headers(&headers),
            headers,
        })
    }

    /// Makes the folders above the file, and refuses early what could not be committed.
    fn prepare(&self, site: &Site) -> Result<(), Refusal> {
        if let Some(parent) = self.target.path.parent()
            && self.target.open_folder().is_err()
        {
            permit(conditions::evaluate(&self.headers, None))?;
            self.target.root.create_dir_all(parent).map_err(obstacle)?;
        }
        self.check(site).map(drop)
    }

    /// Whether a file is there, which this upload may replace.
    fn check(&self, site: &Site) -> Result<bool, Refusal> {
        let (parent, name) = self.target.open_folder()?;
        if site.secrets.occupy(&parent, name)? {
            return Err(Refusal::new(StatusCode::FORBIDDEN, "that name is reserved"));
        }
        let existing = match parent.symlink_metadata(name) {
            Ok(found) if found.is_file() => Some(Version::of_entry(&found)),
            Ok(_) => return Err(IN_THE_WAY),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        permit(conditions::evaluate(&self.headers, existing.as_ref()))?;
        Ok(existing.is_some())
    }

    /// Waits for a displaced upload to let go of the partial file.
    async fn open(self: &Arc<Self>) -> Result<Partial, Refusal> {
        let deadline = Instant::now() + limits::TAKEOVER_TIMEOUT;
        loop {
            let plan = self.clone();
            match blocking(move || Partial::open(&plan.target, plan.source.as_ref(), plan.offset))
                .await
            {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    let reason = "a newer version of this server has begun to receive that file";
                    return Err(Refusal::new(StatusCode::CONFLICT, reason));
                }
                opened => {
                    let reason = "the server does not hold the start of that upload";
                    return opened?.ok_or(Refusal::new(StatusCode::RANGE_NOT_SATISFIABLE, reason));
                }
            }
            if Instant::now() > deadline {
                return Err(DISPLACED);
            }
            sleep(limits::MIN_BACKOFF).await;
        }
    }

    /// Receives the rest of the file, and says whether the whole matches the client's digest.
    async fn fill(&self, partial: &Partial, body: Body) -> Result<bool, Refusal> {
        let held = async { Ok(Hasher::new(partial.file()).advance(self.offset).await?) };
        let ((size, trailers), hasher) = tokio::try_join!(self.store(partial, body), held)?;
        match Digest::from_headers(&trailers).or(Digest::from_headers(&self.headers)) {
            Some(expected) => Ok(hasher.finish(size).await? == expected),
            None if self.offset == 0 => Ok(true),
            None => Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                "a resumed upload needs a Repr-Digest",
            )),
        }
    }

    /// Returns the file's size and the trailers.
    async fn store(&self, partial: &Partial, mut body: Body) -> Result<(u64, HeaderMap), Refusal> {
        let mut writer = Writer::new(partial.file());
        let (mut position, mut trailers) = (self.offset, HeaderMap::new());
        while let Some(frame) = next_frame(&mut body).await? {
            match frame.into_data() {
                Ok(chunk) => {
                    position += chunk.len() as u64;
                    if self.size.is_some_and(|size| position > size) {
                        return Err(Refusal::new(
                            StatusCode::BAD_REQUEST,
                            "the upload is too long",
                        ));
                    }
                    writer.write(chunk).await?;
                }
                Err(frame) => trailers = frame.into_trailers().unwrap_or_default(),
            }
        }
        writer.flush().await?;
        match self.size.is_none_or(|size| position == size) {
            true => Ok((position, trailers)),
            false => Err(BROKEN_OFF),
        }
    }

    fn commit(&self, site: &Site, partial: Partial) -> Result<Response, Refusal> {
        // Much may have happened during a long upload.
        let replacing = self.check(site)?;
        match partial.commit(self.modified, Replace::if_forced(replacing)) {
            Ok(()) => Ok(empty(if replacing {
                StatusCode::NO_CONTENT
            } else {
                StatusCode::CREATED
            })),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(EXISTS),
            Err(error) => Err(error.into()),
        }
    }
}

async fn next_frame(body: &mut Body) -> Result<Option<http_body::Frame<bytes::Bytes>>, Refusal> {
    let silent = Refusal::new(StatusCode::REQUEST_TIMEOUT, "the upload fell silent");
    let frame = timeout(limits::UPLOAD_IDLE_TIMEOUT, body.frame())
        .await
        .map_err(|_| silent)?;
    frame.transpose().map_err(|_| BROKEN_OFF)
}

fn make_folder(place: &Place, plan: &Plan) -> Result<Response, Refusal> {
    let existed = place.root.is_dir(folder::or_dot(&place.path));
    permit(conditions::evaluate_folder(&plan.headers, existed))?;
    place.root.create_dir_all(&place.path).map_err(obstacle)?;
    if let Some(time) = plan.modified {
        folder::set_modified(&place.root, &place.path, time)?;
    }
    Ok(empty(if existed {
        StatusCode::NO_CONTENT
    } else {
        StatusCode::CREATED
    }))
}

fn permit(verdict: Verdict) -> Result<(), Refusal> {
    match verdict {
        Verdict::Proceed => Ok(()),
        Verdict::Known => Err(EXISTS),
        Verdict::Failed => Err(Refusal::CHANGED),
    }
}

fn obstacle(error: io::Error) -> Refusal {
    match error.kind() {
        io::ErrorKind::AlreadyExists | io::ErrorKind::NotADirectory => IN_THE_WAY,
        _ => error.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_upload_is_given_up_after_two_minutes() {
        let start = Instant::now();
        let refusal = next_frame(&mut crate::testing::silence())
            .await
            .err()
            .unwrap();
        assert_eq!(
            refusal.into_response().status(),
            StatusCode::REQUEST_TIMEOUT
        );
        assert_eq!(start.elapsed().as_secs(), 120);
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_waits_only_so_long_for_another_to_let_go() {
        let folder = tempfile::tempdir().unwrap();
        let root = cap_std::fs::Dir::open_ambient_dir(folder.path(), cap_std::ambient_authority());
        let place = Place {
            root: root.unwrap().into(),
            path: "file".into(),
            is_folder: false,
        };
        let plan = Arc::new(Plan::new(place, &HeaderMap::new()).ok().unwrap());
        let (_first, start) = (plan.open().await.ok().unwrap(), Instant::now());
        let refusal = plan.open().await.err().unwrap();
        assert_eq!(refusal.into_response().status(), StatusCode::CONFLICT);
        assert_eq!(start.elapsed().as_secs(), 10);
    }
}
