//! Priorities (RFC 9218).

use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};
use sfv::{BareItemFromInput, KeyRef, visitor};

/// How soon a client wants a response, relative to the others on its connection.
///
/// Send it in the [`HEADER`](Self::HEADER) field of a request, or change it later with
/// [`Body::set_priority`](crate::Body::set_priority). The same field on a response overrides it.
///
/// ```
/// use ebbtide_h3::{Priority, http::Request};
///
/// let priority = Priority::new(5).with_incremental(true);
/// let request = Request::get("https://example.org/photo.jpg").header(Priority::HEADER, priority);
/// assert_eq!(request.body(())?.headers()["priority"], "u=5, i");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Priority {
    urgency: u8,
    incremental: bool,
}

impl Priority {
    /// The name of the `Priority` header field.
    pub const HEADER: HeaderName = HeaderName::from_static("priority");

    /// What a response gets when nobody has said: it takes turns, so that a long download cannot
    /// starve a client that knows nothing of priorities.
    pub(crate) const UNSIGNALLED: Self = Self::new(DEFAULT_URGENCY).with_incremental(true);

    /// Urgency runs from 0, sent first, to 7; a larger one is taken as 7.
    pub const fn new(urgency: u8) -> Self {
        let urgency = if urgency > LEAST_URGENT {
            LEAST_URGENT
        } else {
            urgency
        };
        Self {
            urgency,
            incremental: false,
        }
    }

    /// Incremental responses of one urgency take turns. The others, as by default, are sent one
    /// after another.
    #[must_use]
    pub const fn with_incremental(self, incremental: bool) -> Self {
        Self {
            incremental,
            ..self
        }
    }

    /// From 0, sent first, to 7.
    pub const fn urgency(self) -> u8 {
        self.urgency
    }

    /// Whether the response is useful piece by piece.
    pub const fn incremental(self) -> bool {
        self.incremental
    }

    /// The transport's priority, where higher goes first and the default is 0.
    pub(crate) fn rank(self) -> i32 {
        i32::from(DEFAULT_URGENCY) - i32::from(self.urgency)
    }
}

impl Default for Priority {
    /// Urgency 3, not incremental.
    fn default() -> Self {
        Self::new(DEFAULT_URGENCY)
    }
}

impl fmt::Display for Priority {
    /// The field value, such as `u=5, i`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "u={}{}",
            self.urgency,
            if self.incremental { ", i" } else { "" }
        )
    }
}

impl From<Priority> for HeaderValue {
    fn from(priority: Priority) -> Self {
        Self::try_from(priority.to_string()).expect("the text is ASCII")
    }
}

const DEFAULT_URGENCY: u8 = 3;
const LEAST_URGENT: u8 = 7;

/// The parameters that a field value states. Those of the wrong type or range are left out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signal {
    urgency: Option<u8>,
    incremental: Option<bool>,
}

impl Signal {
    pub(crate) fn parse(value: &[u8]) -> Option<Self> {
        sfv::Parser::new(value)
            .parse_dictionary_with_visitor(Self::default())
            .ok()
    }

    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        static NAME: HeaderName = Priority::HEADER;
        let lines: Vec<_> = headers
            .get_all(&NAME)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        match lines[..] {
            [] => None,
            [line] => Self::parse(line),
            _ => Self::parse(&lines.join(&b',')),
        }
    }

    pub(crate) fn over(self, base: Priority) -> Priority {
        Priority {
            urgency: self.urgency.unwrap_or(base.urgency),
            incremental: self.incremental.unwrap_or(base.incremental),
        }
    }

    fn set(&mut self, key: &KeyRef, value: Option<BareItemFromInput<'_>>) {
        match key.as_str() {
            "u" => {
                self.urgency = value
                    .and_then(|value| u8::try_from(i64::from(value.as_integer()?)).ok())
                    .filter(|&urgency| urgency <= LEAST_URGENT);
            }
            "i" => self.incremental = value.and_then(|value| value.as_boolean()),
            _ => {}
        }
    }
}

impl<'de> visitor::DictionaryVisitor<'de> for Signal {
    type Out = Self;

    fn entry(&mut self, key: &'de KeyRef) -> impl visitor::EntryVisitor<'de> {
        Member { signal: self, key }
    }

    fn finish(self) -> Self {
        self
    }
}

struct Member<'a, 'de> {
    signal: &'a mut Signal,
    key: &'de KeyRef,
}

impl<'de> visitor::EntryVisitor<'de> for Member<'_, 'de> {
    fn item(self) -> impl visitor::ItemVisitor<'de> {
        move |value: BareItemFromInput<'de>| {
            self.signal.set(self.key, Some(value));
            visitor::Ignored
        }
    }

    fn inner_list(self) -> impl visitor::InnerListVisitor<'de> {
        self.signal.set(self.key, None);
        visitor::Ignored
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn field_values_are_read_as_structured_dictionaries() {
        for (value, expected) in [
            ("", Some((3, false))),
            ("u=0", Some((0, false))),
            ("u=5, i", Some((5, true))),
            ("i=?0,u=7;x=1", Some((7, false))),
            ("u=1, u=2", Some((2, false))),
            ("u=8, i=1", Some((3, false))),
            ("u=1, u=(2)", Some((3, false))),
            ("x=\", u=0\", i", Some((3, true))),
            ("u=1,", None),
            ("U=1", None),
        ] {
            let priority =
                Signal::parse(value.as_bytes()).map(|signal| signal.over(Priority::default()));
            assert_eq!(
                priority.map(|p| (p.urgency(), p.incremental())),
                expected,
                "{value}"
            );
        }
    }

    #[test]
    fn a_response_changes_only_what_it_states() {
        let headers = HeaderMap::from_iter([(Priority::HEADER, Priority::new(1).into())]);
        let merged = Signal::from_headers(&headers)
            .unwrap()
            .over(Priority::new(5).with_incremental(true));
        assert_eq!(merged, Priority::new(1).with_incremental(true));
    }
}
