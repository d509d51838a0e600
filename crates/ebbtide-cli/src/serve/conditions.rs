//! Conditional requests and ranges (RFC 9110, sections 13 and 14).

use std::ops::Range;

use http::{HeaderMap, HeaderName, header};

use crate::files::Version;
use crate::protocol::{Timestamp, field, members};

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Proceed,
    /// The client has this version: 304 to a read, and 412 to a write.
    Known,
    Failed,
}

/// Evaluates the preconditions in the order of section 13.2.2, against the file if there is one.
pub(super) fn evaluate(headers: &HeaderMap, current: Option<&Version>) -> Verdict {
    let newer_than = |name: &HeaderName| {
        let date = Timestamp::from_http_date(field(headers, name)?)?;
        Some(current?.modified.seconds() > date.seconds())
    };
    let names_current = |name: &HeaderName, weak_prefix: &str| {
        headers.contains_key(name).then(|| {
            current.map(Version::tag).is_some_and(|tag| {
                members(headers, name)
                    .any(|listed| listed == "*" || listed.trim_start_matches(weak_prefix) == tag)
            })
        })
    };
    let expected = names_current(&header::IF_MATCH, "")
        .or_else(|| newer_than(&header::IF_UNMODIFIED_SINCE).map(|newer| !newer));
    let known = names_current(&header::IF_NONE_MATCH, "W/")
        .or_else(|| newer_than(&header::IF_MODIFIED_SINCE).map(|newer| !newer));
    conclude(expected, known)
}

/// The same for a folder. It has no validators, so only `*` names it and dates are ignored.
pub(super) fn evaluate_folder(headers: &HeaderMap, exists: bool) -> Verdict {
    let names_it = |name: HeaderName| {
        (headers.contains_key(&name))
            .then(|| exists && members(headers, &name).any(|listed| listed == "*"))
    };
    conclude(names_it(header::IF_MATCH), names_it(header::IF_NONE_MATCH))
}

fn conclude(expected: Option<bool>, known: Option<bool>) -> Verdict {
    match (expected, known) {
        (Some(false), _) => Verdict::Failed,
        (_, Some(true)) => Verdict::Known,
        _ => Verdict::Proceed,
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Selection {
    Whole,
    Part(Range<u64>),
    Unsatisfiable,
}

pub(super) fn select(headers: &HeaderMap, current: &Version) -> Selection {
    let same_version = !headers.contains_key(header::IF_RANGE)
        || field(headers, &header::IF_RANGE).is_some_and(|validator| {
            validator == current.tag() || validator == current.modified.to_http_date()
        });
    let range = field(headers, &header::RANGE).filter(|_| same_version);
    range
        .and_then(|range| parse_range(range, current.size))
        .unwrap_or(Selection::Whole)
}

/// A field that is malformed or asks for several ranges is ignored, as section 14.2 allows.
fn parse_range(text: &str, size: u64) -> Option<Selection> {
    // A number too large to hold is beyond the end of any file.
    let number = |digits: &str| {
        (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| digits.parse().unwrap_or(u64::MAX))
    };
    let (_, range) = text
        .split_once('=')
        .filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    let range = match range.trim().split_once('-')? {
        ("", _) if size == 0 => return None,
        ("", suffix) => size.saturating_sub(number(suffix)?)..size,
        (first, "") => number(first)?..size,
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(size))?
        }
    };
    Some(if range.is_empty() {
        Selection::Unsatisfiable
    } else {
        Selection::Part(range)
    })
}

#[cfg(test)]
mod tests {
    use super::Selection::*;
    use super::*;

    #[test]
    fn ranges() {
        for (text, size, expected) in [
            ("bytes=0-0", 10, Some(Part(0..1))),
            ("bytes=3-", 10, Some(Part(3..10))),
            ("Bytes=3-99999999999999999999999", 10, Some(Part(3..10))),
            ("bytes=-4", 10, Some(Part(6..10))),
            ("bytes=-40", 10, Some(Part(0..10))),
            ("bytes=10-", 10, Some(Unsatisfiable)),
            ("bytes=-0", 10, Some(Unsatisfiable)),
            ("bytes=0-", 0, Some(Unsatisfiable)),
            ("bytes=-1", 0, None),
            ("bytes=5-4", 10, None),
            ("bytes=0-1,4-5", 10, None),
            ("bytes=+1-2", 10, None),
            ("bytes=-", 10, None),
            ("lines=1-2", 10, None),
        ] {
            assert_eq!(parse_range(text, size), expected, "{text} of {size}");
        }
    }
}
