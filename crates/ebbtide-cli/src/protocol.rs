//! What `serve`, `get` and `put` say to each other, beyond plain HTTP. `docs/tool.md` describes it
//! for other implementers.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::*;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

/// A file's modification time to the nanosecond, where `Last-Modified` has only seconds.
pub(crate) const MODIFIED: HeaderName = HeaderName::from_static("ebbtide-modified");
/// Names one version of the file being uploaded, so that only that version is resumed.
pub(crate) const UPLOAD: HeaderName = HeaderName::from_static("ebbtide-upload");
/// How many bytes of that version the server already holds.
pub(crate) const OFFSET: HeaderName = HeaderName::from_static("ebbtide-offset");
/// RFC 9530, section 3.
pub(crate) const REPR_DIGEST: HeaderName = HeaderName::from_static("repr-digest");
/// RFC 9530, section 4.
pub(crate) const WANT_REPR_DIGEST: HeaderName = HeaderName::from_static("want-repr-digest");

pub(crate) const LISTING_VERSION: u32 = 1;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// A message body on any carrier.
pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

pub(crate) fn boxed<B>(body: B) -> Body
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    body.map_err(Into::into).boxed_unsync()
}

pub(crate) fn full(content: impl Into<Bytes>) -> Body {
    boxed(Full::new(content.into()))
}

/// A field's value, if it is there and is ASCII.
pub(crate) fn field<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// A field value from text that this program made out of visible ASCII.
pub(crate) fn value(text: impl Display) -> HeaderValue {
    HeaderValue::try_from(text.to_string()).expect("the text is visible ASCII")
}

/// Reads digits alone; `u64::from_str` would also take a sign.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

/// A file name as one segment of a URL's path.
pub(crate) fn encode_segment(name: &OsStr) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b'~');
    percent_encode(name.as_bytes(), RESERVED).to_string()
}

pub(crate) fn decode_segment(segment: &str) -> OsString {
    OsString::from_vec(percent_decode_str(segment).collect())
}

/// The `version` of a JSON object, whatever else that version holds.
pub(crate) fn version_of(json: &[u8]) -> Option<u32> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    serde_json::from_slice(json)
        .ok()
        .map(|head: Head| head.version)
}

/// A folder's contents, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) version: u32,
    pub(crate) entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    name: String,
    /// The exact name, percent-encoded, when it is not UTF-8 and `name` only resembles it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encoded_name: Option<String>,
    #[serde(rename = "type")]
    pub(crate) kind: EntryKind,
    pub(crate) size: u64,
    pub(crate) modified: Timestamp,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) link: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EntryKind {
    Folder,
    File,
}

impl Entry {
    pub(crate) fn new(name: &OsStr, kind: EntryKind, size: u64, modified: Timestamp) -> Self {
        Self {
            name: name.to_string_lossy().into_owned(),
            encoded_name: name.to_str().is_none().then(|| encode_segment(name)),
            kind,
            size,
            modified,
            link: false,
        }
    }

    /// Whether size and time say that this is an unchanged copy of the file `original`.
    pub(crate) fn is_copy_of(&self, original: &Self) -> bool {
        self.kind == original.kind
            && self.size == original.size
            && self.modified.is_copy_of(original.modified)
    }

    /// The name as the peer gave it, not yet checked.
    pub(crate) fn name(&self) -> OsString {
        match &self.encoded_name {
            Some(encoded) => decode_segment(encoded),
            None => self.name.clone().into(),
        }
    }
}

/// Nanoseconds since 1970, written as decimal seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Timestamp(i128);

const NANOS: i128 = 1_000_000_000;

impl Timestamp {
    pub(crate) fn new(seconds: i64, nanos: i64) -> Self {
        Self(i128::from(seconds) * NANOS + i128::from(nanos))
    }

    /// The most exact modification time that a message gives.
    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        field(headers, &MODIFIED)
            .and_then(|text| text.parse().ok())
            .or_else(|| Self::from_http_date(field(headers, &header::LAST_MODIFIED)?))
    }

    pub(crate) fn from_http_date(text: &str) -> Option<Self> {
        let since = httpdate::parse_http_date(text)
            .ok()?
            .duration_since(UNIX_EPOCH)
            .ok()?;
        Some(Self(i128::from(since.as_secs()) * NANOS))
    }

    /// Times outside the years that an HTTP date can hold become the nearest that it can.
    pub(crate) fn to_http_date(self) -> String {
        const END_OF_9999: i128 = 253_402_300_799;
        let seconds = self.seconds().clamp(0, END_OF_9999) as u64;
        httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(seconds))
    }

    pub(crate) fn seconds(self) -> i128 {
        self.0.div_euclid(NANOS)
    }

    pub(crate) fn to_system_time(self) -> Option<SystemTime> {
        let nanos = self.0.unsigned_abs();
        let seconds = u64::try_from(nanos / NANOS as u128).ok()?;
        let distance = Duration::new(seconds, (nanos % NANOS as u128) as u32);
        match self.0 < 0 {
            true => UNIX_EPOCH.checked_sub(distance),
            false => UNIX_EPOCH.checked_add(distance),
        }
    }

    /// Whether this is `original` as some file system would store it: exactly, or cut to the tick
    /// of NTFS, NFS, exFAT, HFS+ or FAT.
    pub(crate) fn is_copy_of(self, original: Self) -> bool {
        [1, 100, 1000, NANOS / 100, NANOS, 2 * NANOS]
            .iter()
            .any(|tick| self.0 == original.0 - original.0.rem_euclid(*tick))
    }
}

impl Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.0 < 0 { "-" } else { "" };
        write!(
            f,
            "{sign}{}.{:09}",
            self.0.abs() / NANOS,
            self.0.abs() % NANOS
        )
    }
}

impl FromStr for Timestamp {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (sign, text) = text.strip_prefix('-').map_or((1, text), |text| (-1, text));
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, "0"));
        let nanos = parse_number(&format!("{fraction:0<9}")).filter(|_| fraction.len() <= 9);
        match (parse_number(seconds), nanos) {
            (Some(seconds), Some(nanos)) => Ok(Self(
                sign * (i128::from(seconds) * NANOS + i128::from(nanos)),
            )),
            _ => Err("expected seconds since 1970, with up to nine decimals"),
        }
    }
}

impl TryFrom<String> for Timestamp {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        time.to_string()
    }
}

/// Bytes `start..end` of a file of `size` bytes (RFC 9110, section 14.4).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ContentRange {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) size: u64,
}

impl ContentRange {
    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let text = field(headers, &header::CONTENT_RANGE)?.strip_prefix("bytes ")?;
        let (range, size) = text.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let (start, last, size) = (
            parse_number(first)?,
            parse_number(last)?,
            parse_number(size)?,
        );
        (start <= last && last < size).then(|| Self {
            start,
            end: last + 1,
            size,
        })
    }
}

impl Display for ContentRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bytes {}-{}/{}", self.start, self.end - 1, self.size)
    }
}

/// The SHA-256 of a whole file, written as a `Repr-Digest` value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Digest(pub(crate) [u8; 32]);

impl Digest {
    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let encoded = sha256_member(headers, &REPR_DIGEST)?
            .strip_prefix(':')?
            .strip_suffix(':')?;
        Some(Self(BASE64_STANDARD.decode(encoded).ok()?.try_into().ok()?))
    }

    pub(crate) fn is_wanted(headers: &HeaderMap) -> bool {
        sha256_member(headers, &WANT_REPR_DIGEST).is_some_and(|weight| weight != "0")
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha-256=:{}:", BASE64_STANDARD.encode(self.0))
    }
}

/// The members of a comma-separated field, over all of its lines.
pub(crate) fn members<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers
        .get_all(name)
        .into_iter()
        .filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

/// Whether `Content-Encoding` or `Transfer-Encoding` names a coding that no carrier undoes.
pub(crate) fn is_coded(headers: &HeaderMap, name: &HeaderName) -> bool {
    let is_plain = |coding: &str| {
        ["", "identity", "chunked"]
            .iter()
            .any(|plain| coding.eq_ignore_ascii_case(plain))
    };
    !members(headers, name).all(is_plain)
}

fn sha256_member<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    members(headers, name).find_map(|member| member.strip_prefix("sha-256=")?.split(';').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_round_trip_on_both_sides_of_1970() {
        for (time, text) in [
            (Timestamp::new(1_700_000_000, 5), "1700000000.000000005"),
            (Timestamp::new(-2, 750_000_000), "-1.250000000"),
        ] {
            assert_eq!(time.to_string(), text);
            assert_eq!(text.parse(), Ok(time));
        }
        assert_eq!("7.5".parse(), Ok(Timestamp::new(7, 500_000_000)));
        for text in ["", "+1", "1.-5", "1.0000000001", "1e9"] {
            assert!(text.parse::<Timestamp>().is_err(), "{text}");
        }
        assert_eq!(
            Timestamp::new(-5, 0).to_http_date(),
            "Thu, 01 Jan 1970 00:00:00 GMT"
        );
        assert_eq!(
            Timestamp::new(i64::MAX, 0).to_http_date(),
            "Fri, 31 Dec 9999 23:59:59 GMT"
        );
    }

    #[test]
    fn a_coarser_clock_still_matches_but_a_later_edit_does_not() {
        let original = Timestamp::new(101, 123_456_789);
        assert!(Timestamp::new(101, 123_456_700).is_copy_of(original));
        assert!(Timestamp::new(100, 0).is_copy_of(original));
        assert!(!Timestamp::new(101, 123_456_788).is_copy_of(original));
        assert!(!Timestamp::new(102, 0).is_copy_of(original));
    }

    #[test]
    fn a_digest_is_found_among_other_algorithms() {
        let digest = Digest([7; 32]);
        let line = value(format_args!("sha-512=:AAAA:, {digest};note=1"));
        assert_eq!(
            Digest::from_headers(&HeaderMap::from_iter([(REPR_DIGEST, line)])),
            Some(digest)
        );
    }
}
