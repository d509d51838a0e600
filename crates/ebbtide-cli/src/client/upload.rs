//! One file's way up: resumed from what the server holds, and done only when the server says so.

use std::fs::File;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cap_std::fs::Dir;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body::Frame;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Url;
use super::batch::{Setbacks, Status};
use super::fault::Fault;
use super::progress::Meter;
use super::reply::Reply;
use super::session::Session;
use crate::error::{Error, Kind, Result};
use crate::files::{FileBody, Hasher, Replace, Version, blocking, folder};
use crate::protocol::{self, ContentRange, Digest, Timestamp, field, parse_number};
use crate::tuning;

pub(super) struct Upload<'a> {
    pub(super) root: &'a Arc<Dir>,
    pub(super) path: &'a Path,
    /// The file's name in messages.
    pub(super) shown: &'a Path,
    pub(super) url: &'a Url,
    pub(super) replace: Replace,
    pub(super) meter: &'a Arc<Meter>,
}

/// What outlasts one attempt.
#[derive(Default)]
struct History {
    setbacks: Setbacks,
    /// An earlier attempt may have succeeded without its answer arriving.
    sent_before: bool,
    /// HTTP/1.1 has no room for them beside a length, and many proxies drop them.
    loses_trailers: bool,
}

impl Upload<'_> {
    pub(super) async fn run(&self, session: &Session) -> Result<Status> {
        let mut history = History::default();
        session
            .persist(async || self.attempt(session, &mut history).await)
            .await
    }

    async fn attempt(&self, session: &Session, history: &mut History) -> Result<Status, Fault> {
        let (root, path) = (self.root.clone(), self.path.to_owned());
        let opened = blocking(move || folder::open_file(&root, &path)).await;
        let (file, version) = opened.map_err(|error| Error::file("read", self.shown, &error))?;

        let mut offset = 0;
        if version.size > tuning::UNRESUMED_BYTES || history.sent_before {
            let name = (protocol::UPLOAD, protocol::value(version.tag()));
            let reply = session
                .fetch(Method::HEAD, self.url, HeaderMap::from_iter([name]))
                .await?;
            let may_be_ours = history.sent_before && self.replace == Replace::Never;
            if may_be_ours && reply.url == *self.url && is_copy(&reply, &version) {
                return Ok(Status::Uploaded);
            }
            offset = self.offset(reply, &version).await?;
        }
        history
            .setbacks
            .check(self.shown.display(), offset, self.meter.moved())?;
        let sent_before = std::mem::replace(&mut history.sent_before, true);
        let reply = self
            .send(session, &file, version, offset, history)
            .await
            .map_err(|fault| match version.confirm(&file) {
                Ok(()) => fault,
                Err(_) => Fault::Broken(Error::new(
                    Kind::Changed,
                    format!(
                        "{} keeps changing; run this again once it is at rest",
                        self.shown.display()
                    ),
                )),
            })?;
        match reply.status.as_u16() {
            200..=299 if offset > 0 => Ok(Status::Resumed),
            200..=299 => Ok(Status::Uploaded),
            // The server has lost or discarded the start, or has meanwhile finished the last try.
            416 | 422 => Err(Fault::Broken(reply.refusal().await.into_error())),
            400 if offset > 0 && !history.loses_trailers => {
                history.loses_trailers = true;
                Err(Fault::Broken(reply.refusal().await.into_error()))
            }
            412 if sent_before => Err(Fault::Broken(reply.refusal().await.into_error())),
            _ => Err(reply.refusal().await),
        }
    }

    /// Where to go on from, by the server's answer about this upload.
    async fn offset(&self, reply: Reply, version: &Version) -> Result<u64, Fault> {
        if reply.status == StatusCode::UNAUTHORIZED {
            return Err(reply.refusal().await);
        }
        if reply.status.is_success() && reply.url == *self.url && self.replace == Replace::Never {
            let message = format!("{} already exists; add --force to replace it", self.url);
            return Err(Error::new(Kind::Exists, message).into());
        }
        let held = field(&reply.headers, &protocol::OFFSET)
            .and_then(parse_number)
            .unwrap_or(0);
        // A range cannot be empty, so the last byte is sent again if need be.
        Ok(held.min(version.size.saturating_sub(1)))
    }

    async fn send(
        &self,
        session: &Session,
        file: &Arc<File>,
        version: Version,
        offset: u64,
        history: &History,
    ) -> Result<Reply, Fault> {
        let size = version.size;
        let mut headers = HeaderMap::from_iter([
            (header::CONTENT_LENGTH, (size - offset).into()),
            (protocol::UPLOAD, protocol::value(version.tag())),
            (protocol::MODIFIED, protocol::value(version.modified)),
        ]);
        if self.replace == Replace::Never {
            headers.insert(header::IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        let mut digest = None;
        if offset > 0 {
            headers.insert(
                header::CONTENT_RANGE,
                protocol::value(ContentRange {
                    start: offset,
                    end: size,
                    size,
                }),
            );
            let hashing = Hasher::new(file.clone()).finish(size);
            if history.loses_trailers {
                let hashed = session.progress.excused(hashing).await;
                let hashed = hashed.map_err(|error| Error::file("read", self.shown, &error))?;
                headers.insert(protocol::REPR_DIGEST, protocol::value(hashed));
            } else {
                // A trailer, so that hashing the whole file runs beside sending the rest of it.
                headers.insert(header::TRAILER, protocol::REPR_DIGEST.into());
                digest = Some(AbortOnDropHandle::new(tokio::spawn(hashing)));
            }
        }
        self.meter.restart(Some(size), offset);
        let sent = CancellationToken::new();
        let content = FileBody::new(file.clone(), version, offset..size);
        let body = UploadBody {
            content,
            digest,
            meter: self.meter.clone(),
            sent: sent.clone(),
        };
        let unconfirmed = async {
            sent.cancelled().await;
            session
                .progress
                .excused(session.overdue(self.url, size))
                .await
        };
        tokio::select! {
            reply = session.put(self.url, headers, protocol::boxed(body)) => reply,
            fault = unconfirmed => Err(fault),
        }
    }
}

fn is_copy(reply: &Reply, version: &Version) -> bool {
    reply.status.is_success()
        && reply.length() == Some(version.size)
        && Timestamp::from_headers(&reply.headers)
            .is_some_and(|time| time.is_copy_of(version.modified))
}

/// The file's bytes, and then for a resumed upload its digest.
struct UploadBody {
    content: FileBody,
    digest: Option<AbortOnDropHandle<io::Result<Digest>>>,
    meter: Arc<Meter>,
    /// Fires once the carrier has taken the last byte.
    sent: CancellationToken,
}

impl http_body::Body for UploadBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(frame) = ready!(Pin::new(&mut self.content).poll_frame(cx)?) {
            self.meter.advance(frame.data_ref().map_or(0, Bytes::len));
            if self.content.is_end_stream() {
                self.sent.cancel();
            }
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(hashing) = &mut self.digest else {
            return Poll::Ready(None);
        };
        let digest = ready!(Pin::new(hashing).poll(cx));
        self.digest = None;
        let trailer = (
            protocol::REPR_DIGEST,
            protocol::value(digest.map_err(io::Error::from)??),
        );
        Poll::Ready(Some(Ok(Frame::trailers(HeaderMap::from_iter([trailer])))))
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream() && self.digest.is_none()
    }
}
