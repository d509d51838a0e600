//! One file's way down: resumed where possible, begun again when its source has changed, and
//! checked against the server's digest if it was put together from pieces.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use super::Url;
use super::batch::{Setbacks, Status};
use super::fault::Fault;
use super::progress::Meter;
use super::reply::Reply;
use super::session::Session;
use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::{Hasher, Partial, Replace, Source, Target, Writer, blocking};
use crate::protocol::{self, ContentRange, Digest, Timestamp, field};

#[derive(Clone)]
pub(super) enum Sink {
    File(Target, Replace),
    /// Stdout, a pipe or a device: what has been written cannot be taken back.
    Stream(Arc<File>),
}

pub(super) struct Download<'a> {
    pub(super) url: &'a Url,
    pub(super) sink: Sink,
    /// The sink's name in messages.
    pub(super) shown: &'a Path,
    pub(super) meter: &'a Meter,
    /// The user named no file or stream, so a folder's listing is not what they are after.
    pub(super) expects_file: bool,
}

/// What outlasts one attempt.
#[derive(Default)]
struct History {
    setbacks: Setbacks,
    /// What a stream has been given, if the server named it in a way that allows resuming.
    streamed: Option<Source>,
    /// The partial file is of no use, whatever its state says.
    start_over: bool,
}

/// The part of the file that a response carries.
struct Piece {
    offset: u64,
    size: Option<u64>,
    source: Option<Source>,
}

impl Download<'_> {
    pub(super) async fn run(&self, session: &Session) -> Result<Status> {
        let mut history = History::default();
        session
            .persist(async || self.attempt(session, &mut history).await)
            .await
    }

    async fn attempt(&self, session: &Session, history: &mut History) -> Result<Status, Fault> {
        let held = self.held(history).await;
        if held
            .as_ref()
            .is_some_and(|(source, length)| *length == source.size)
        {
            return Ok(Status::Resumed);
        }
        let mut headers = HeaderMap::new();
        if let Some((source, offset)) = &held
            && let Ok(validator) = HeaderValue::try_from(&source.validator)
        {
            headers.insert(
                header::RANGE,
                protocol::value(format_args!("bytes={offset}-")),
            );
            headers.insert(header::IF_RANGE, validator);
        }
        let mut reply = session.fetch(Method::GET, self.url, headers).await?;
        let piece = match (reply.status.as_u16(), held) {
            (200 | 203 | 204, _) if is_part(&reply) => None,
            (200 | 203 | 204, held) => Some(self.whole(&reply, held.is_some())?),
            (206 | 416, Some((source, offset))) => rest(&reply, source, offset),
            _ => return Err(reply.refusal().await),
        };
        let Some(piece) = piece else {
            history.start_over = true;
            return Err(self.unusable("brings another part of the file than was asked for"));
        };
        self.check_codings(&reply)?;
        history
            .setbacks
            .check(self.url, piece.offset, self.meter.moved())?;
        self.meter.restart(piece.size, piece.offset);
        match &self.sink {
            Sink::File(target, replace) => {
                let partial = self.open(target, &piece).await?;
                if !self.fill(session, &mut reply, &piece, &partial).await? {
                    blocking(move || partial.discard()).await;
                    let fault = self.unusable("does not match the server's digest");
                    console::warn(format_args!(
                        "{} failed its check; starting over",
                        self.shown.display()
                    ));
                    return Err(fault);
                }
                let (modified, replace) = (Timestamp::from_headers(&reply.headers), *replace);
                let committed = blocking(move || partial.commit(modified, replace));
                session
                    .progress
                    .excused(committed)
                    .await
                    .map_err(|error| self.cannot_write(&error))?;
            }
            Sink::Stream(_) if piece.offset != self.meter.moved() => {
                let message = format!(
                    "{} changed or cannot be resumed, so the output is cut short; discard it and run this again",
                    self.url
                );
                return Err(Error::new(Kind::Changed, message).into());
            }
            Sink::Stream(file) => {
                history.streamed = piece.source.clone();
                let mut writer = Writer::new(file.clone());
                let copied = self.copy(session, &mut reply, &piece, &mut writer).await;
                self.flush(session, writer).await?;
                copied?;
            }
        }
        Ok(if piece.offset > 0 {
            Status::Resumed
        } else {
            Status::Downloaded
        })
    }

    /// What need not be fetched again, and its length.
    async fn held(&self, history: &mut History) -> Option<(Source, u64)> {
        let held = match &self.sink {
            _ if std::mem::take(&mut history.start_over) => None,
            Sink::Stream(_) => history
                .streamed
                .clone()
                .map(|source| (source, self.meter.moved())),
            Sink::File(target, _) => {
                let target = target.clone();
                let (source, length) = blocking(move || target.progress()).await?;
                // Asking for the last byte again lets even a complete file be checked and finished.
                let length = length.min(source.size.saturating_sub(1));
                source
                    .is_from(&self.url.to_string())
                    .then_some((source, length))
            }
        };
        held.filter(|(_, length)| *length > 0)
    }

    fn whole(&self, reply: &Reply, wanted_rest: bool) -> Result<Piece> {
        if self.expects_file && reply.url == self.url.as_folder() {
            let message = format!(
                "{} is a folder; add -r, or save its page with -o FILE",
                self.url
            );
            return Err(Error::new(Kind::Http, message));
        }
        if wanted_rest && matches!(self.sink, Sink::File(..)) {
            console::note(format_args!(
                "{} has changed or cannot be resumed; starting over",
                self.url
            ));
        }
        let size = reply.length();
        let source = validator(&reply.headers)
            .zip(size)
            .map(|(validator, size)| Source::new(&self.url.to_string(), validator, size));
        Ok(Piece {
            offset: 0,
            size,
            source,
        })
    }

    fn check_codings(&self, reply: &Reply) -> Result<()> {
        if protocol::is_coded(&reply.headers, &header::TRANSFER_ENCODING) {
            return Err(self
                .unusable("has a transfer coding that was not asked for")
                .into_error());
        }
        // Some servers label an archive so, and then these are the bytes that the user wants.
        if protocol::is_coded(&reply.headers, &header::CONTENT_ENCODING) {
            console::warn(format_args!(
                "{} has a Content-Encoding, such as gzip, which is not undone",
                self.url
            ));
        }
        Ok(())
    }

    async fn open(&self, target: &Target, piece: &Piece) -> Result<Partial, Fault> {
        let (target, source, offset) = (target.clone(), piece.source.clone(), piece.offset);
        let opened = blocking(move || Partial::open(&target, source.as_ref(), offset)).await;
        opened
            .map_err(|error| self.cannot_write(&error))?
            .ok_or_else(|| self.unusable("lost its partial file"))
    }

    /// Completes the partial file, and says whether it matches the server's digest if there is one.
    async fn fill(
        &self,
        session: &Session,
        reply: &mut Reply,
        piece: &Piece,
        partial: &Partial,
    ) -> Result<bool, Fault> {
        let cannot_check = |error| Fault::from(Error::file("check", self.shown, &error));
        let volunteered = Digest::from_headers(&reply.headers);
        let expected = async {
            match (volunteered, &piece.source) {
                (None, Some(source)) if piece.offset > 0 => self.ask_digest(session, source).await,
                _ => Ok(volunteered),
            }
        };
        let held = async {
            Hasher::new(partial.file())
                .advance(piece.offset)
                .await
                .map_err(cannot_check)
        };
        let mut writer = Writer::new(partial.file());
        let copied = async {
            let size = self.copy(session, reply, piece, &mut writer).await?;
            Ok((size, session.progress.excuse()))
        };
        // Both ends hash while the rest arrives, so that checking adds little to the wait.
        let outcome = tokio::try_join!(copied, held, expected);
        self.flush(session, writer).await?;
        match outcome? {
            ((size, _excuse), hasher, Some(expected)) => {
                Ok(hasher.finish(size).await.map_err(cannot_check)? == expected)
            }
            _ => Ok(true),
        }
    }

    /// A request of its own, since the server would hold the content back while it hashes.
    async fn ask_digest(
        &self,
        session: &Session,
        source: &Source,
    ) -> Result<Option<Digest>, Fault> {
        let wish = (
            protocol::WANT_REPR_DIGEST,
            HeaderValue::from_static("sha-256=10"),
        );
        let reply = tokio::select! {
            reply = session.fetch(Method::HEAD, self.url, HeaderMap::from_iter([wish])) => reply?,
            fault = session.overdue(self.url, source.size) => return Err(fault),
        };
        if reply.status == StatusCode::SERVICE_UNAVAILABLE {
            return Err(reply.refusal().await);
        }
        let digest = Digest::from_headers(&reply.headers).filter(|_| reply.status.is_success());
        if digest.is_none() {
            console::note(format_args!(
                "{} has no digest to check the resumed file against",
                self.url
            ));
        } else if !is_of(&reply.headers, source) {
            return Err(self.unusable("changed while it was being resumed"));
        }
        Ok(digest)
    }

    /// Hands the body to `writer`, and returns the size of the whole file.
    async fn copy(
        &self,
        session: &Session,
        reply: &mut Reply,
        piece: &Piece,
        writer: &mut Writer,
    ) -> Result<u64, Fault> {
        let mut position = piece.offset;
        while let Some(chunk) = reply.chunk().await? {
            position += chunk.len() as u64;
            if piece.size.is_some_and(|size| position > size) {
                return Err(self.unusable("is longer than announced"));
            }
            self.meter.advance(chunk.len());
            session
                .progress
                .excused(writer.write(chunk))
                .await
                .map_err(|error| self.cannot_write(&error))?;
        }
        match piece.size.is_none_or(|size| position == size) {
            true => Ok(position),
            false => Err(self.unusable("is shorter than announced")),
        }
    }

    /// Due after a failure too, so that the next attempt starts from all that has arrived.
    async fn flush(&self, session: &Session, mut writer: Writer) -> Result<()> {
        session
            .progress
            .excused(writer.flush())
            .await
            .map_err(|error| self.cannot_write(&error))
    }

    fn cannot_write(&self, error: &io::Error) -> Error {
        Error::file("write", self.shown, error)
    }

    fn unusable(&self, what: &str) -> Fault {
        let message = format!("the download of {} {what}; check the server", self.url);
        Fault::Broken(Error::new(Kind::Protocol, message))
    }
}

/// Some servers answer a range with 200, whose content would then pass for the whole file.
fn is_part(reply: &Reply) -> bool {
    ContentRange::from_headers(&reply.headers)
        .is_some_and(|range| range.end - range.start < range.size)
}

/// The reply as the continuation of `source` at `offset`, if that is exactly what it is.
fn rest(reply: &Reply, source: Source, offset: u64) -> Option<Piece> {
    let range = ContentRange::from_headers(&reply.headers)?;
    (range.start == offset && range.size == source.size && is_of(&reply.headers, &source))
        .then_some(Piece {
            offset,
            size: Some(source.size),
            source: Some(source),
        })
}

/// False if the fields name another version, as they do when a server ignores `If-Range`.
fn is_of(headers: &HeaderMap, source: &Source) -> bool {
    let named = field(headers, &header::ETAG).or(field(headers, &header::LAST_MODIFIED));
    named.is_none_or(|validator| validator == source.validator)
}

/// A validator that is strong enough for `If-Range` (RFC 9110, sections 13.1.5 and 8.8.2.2).
fn validator(headers: &HeaderMap) -> Option<&str> {
    if let Some(tag) = field(headers, &header::ETAG) {
        return (!tag.starts_with("W/")).then_some(tag);
    }
    let seconds = |name| Some(Timestamp::from_http_date(field(headers, name)?)?.seconds());
    let settled = seconds(&header::LAST_MODIFIED)? < seconds(&header::DATE)?;
    field(headers, &header::LAST_MODIFIED).filter(|_| settled)
}
