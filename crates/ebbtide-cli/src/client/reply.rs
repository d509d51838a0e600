//! A response, and what to tell the user when it is a refusal.

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::Url;
use super::fault::Fault;
use crate::error::{Error, Kind};
use crate::limits;
use crate::protocol::{Body, field, parse_number};

pub(super) struct Reply {
    /// Where it came from, after any redirects.
    pub(super) url: Url,
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    body: Body,
}

impl Reply {
    pub(super) fn new(url: Url, response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            url,
            status: head.status,
            headers: head.headers,
            body,
        }
    }

    pub(super) fn length(&self) -> Option<u64> {
        field(&self.headers, &header::CONTENT_LENGTH).and_then(parse_number)
    }

    pub(super) fn has_media_type(&self, media_type: &str) -> bool {
        field(&self.headers, &header::CONTENT_TYPE)
            .is_some_and(|given| given.starts_with(media_type))
    }

    /// The next bytes of the body, as the carrier holds them.
    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        while let Some(frame) = self.body.frame().await {
            let frame = frame.map_err(|error| Fault::of_request(&self.url.origin, &*error))?;
            if let Ok(chunk) = frame.into_data()
                && !chunk.is_empty()
            {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    pub(super) async fn refusal(mut self) -> Fault {
        let (kind, remedy) = match self.status.as_u16() {
            401 => (
                Kind::Unauthorized,
                "give --token-file a token that the server accepts",
            ),
            403 => (
                Kind::Unauthorized,
                "check your credentials and the server's permissions",
            ),
            404 | 410 => (Kind::NotFound, "check the URL"),
            405 | 501 => (Kind::Http, "to accept files, the server needs --upload"),
            409 if self.url.is_folder() => (Kind::Http, "use another name for the folder"),
            409 => (
                Kind::Http,
                "use another name, or end the URL in / to upload into a folder",
            ),
            412 => (Kind::Exists, "add --force to replace it"),
            507 => (
                Kind::DiskFull,
                "free some space on the server and run this again",
            ),
            500.. => (Kind::Http, "check the server's log, or try again later"),
            _ => (Kind::Http, "check the URL"),
        };
        let reason = self
            .reason()
            .await
            .map(|reason| format!(" ({reason})"))
            .unwrap_or_default();
        let status = format!(
            "{} {}",
            self.status.as_str(),
            self.status.canonical_reason().unwrap_or_default()
        );
        let message = format!("{}: {}{reason}; {remedy}", self.url, status.trim_end());
        match self.status.as_u16() {
            408 | 425 | 502..=504 => Fault::Broken(Error::new(kind, message)),
            _ => Fault::Final(Error::new(kind, message)),
        }
    }

    /// The first line of a plain-text explanation, if one comes promptly.
    async fn reason(&mut self) -> Option<String> {
        if !self.has_media_type("text/plain") {
            return None;
        }
        let chunk = timeout(limits::CLOSE_TIMEOUT, self.chunk())
            .await
            .ok()?
            .ok()??;
        let text = String::from_utf8_lossy(&chunk[..chunk.len().min(limits::REASON_BYTES)]);
        text.trim().lines().next().map(str::to_owned)
    }
}
