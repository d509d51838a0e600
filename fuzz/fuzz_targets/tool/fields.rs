//! The text that a client or a server sends.

use ebbtide_fuzz::Input;
use http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::client::Url;
use crate::conditions::{self, Selection};
use crate::files::Version;
use crate::protocol::{self, ContentRange, Digest, Entry, Listing, Timestamp};
use crate::target::Target;

const NAMES: [HeaderName; 10] = [
    header::RANGE,
    header::CONTENT_RANGE,
    header::IF_MATCH,
    header::IF_NONE_MATCH,
    header::IF_MODIFIED_SINCE,
    header::IF_UNMODIFIED_SINCE,
    header::LAST_MODIFIED,
    protocol::MODIFIED,
    protocol::REPR_DIGEST,
    protocol::WANT_REPR_DIGEST,
];

/// A range lies within its file, and what is read from a field is written back to the same effect.
pub(crate) fn field(input: &mut Input<'_>) -> Option<()> {
    let (size, value) = (input.number(), HeaderValue::from_bytes(input.rest()).ok()?);
    let under = |names: &[HeaderName], value: HeaderValue| {
        HeaderMap::from_iter(names.iter().map(|name| (name.clone(), value.clone())))
    };
    _ = value.to_str().map(crate::token::from_authorization);
    let (headers, modified) = (under(&NAMES, value), Timestamp::new(1 << 30, 5));
    let file = Version { size, modified };
    conditions::evaluate(&headers, Some(&file));
    if let Selection::Part(range) = conditions::select(&headers, &file) {
        assert!(range.start < range.end && range.end <= size);
    }
    if let Some(range) = ContentRange::from_headers(&headers) {
        let again = ContentRange::from_headers(&under(&NAMES, protocol::value(range)));
        assert_eq!(again, Some(range));
    }
    if let Some(digest) = Digest::from_headers(&headers) {
        let again = Digest::from_headers(&under(&NAMES, protocol::value(digest)));
        assert_eq!(again, Some(digest));
    }
    Digest::is_wanted(&headers);
    let time = Timestamp::from_headers(&headers)?;
    assert_eq!(time.to_string().parse(), Ok(time));
    assert!(Timestamp::from_http_date(&time.to_http_date()).is_some());
    _ = (time.to_system_time(), modified.is_copy_of(time));
    Some(())
}

/// A URL, and where it redirects to, read back the same and can be requested.
pub(crate) fn url(input: &mut Input<'_>) -> Option<()> {
    let base: Url = str::from_utf8(input.bytes()).ok()?.parse().ok()?;
    for url in [Some(base.clone()), base.join(input.rest()).ok()]
        .iter()
        .flatten()
    {
        assert_eq!(url.to_string().parse().as_ref(), Ok(url));
        let uri = url.to_uri().expect("it was accepted");
        assert_eq!(uri.host()?.trim_matches(['[', ']']), url.origin.host);
        if let Some(name) = url.name() {
            assert_eq!(url.child(&name).name(), Some(name));
        }
    }
    Some(())
}

/// A forwarded port's target has one spelling, by which `--allow` compares it.
pub(crate) fn target(input: &mut Input<'_>) -> Option<()> {
    let text = str::from_utf8(input.rest()).ok()?;
    let target = text.parse().ok().or_else(|| Target::from_udp_path(text))?;
    assert_eq!(target.to_string().parse().as_ref(), Ok(&target));
    assert_eq!(Target::from_udp_path(&target.udp_path()), Some(target));
    Some(())
}

/// The entries of a listing survive being listed again, and their names a URL. One passes for a copy
/// of another only if it is as large, and under two seconds older.
pub(crate) fn listing(input: &mut Input<'_>) -> Option<()> {
    let Listing { entries, .. } = serde_json::from_slice(input.rest()).ok()?;
    let facts = |entry: &Entry| (entry.name(), entry.kind, entry.size, entry.modified);
    for entry in &entries {
        let name = entry.name();
        assert_eq!(
            protocol::decode_segment(&protocol::encode_segment(&name)),
            name
        );
        let listed = Entry::new(&name, entry.kind, entry.size, entry.modified);
        let again = serde_json::from_slice(&serde_json::to_vec(&listed).unwrap());
        assert!(facts(&again.expect("we wrote it")) == facts(entry));
        for original in entries.iter().filter(|original| entry.is_copy_of(original)) {
            let lag = original.modified.seconds() - entry.modified.seconds();
            assert!((entry.kind, entry.size) == (original.kind, original.size));
            assert!((0..2).contains(&lag));
        }
    }
    Some(())
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "\x03\x09bytes=1-5",
        "\x03\x09bytes 1-5/9",
        "\x03\x09W/\"tag\", *",
        "\x03\x09Sun, 06 Nov 1994 08:49:37 GMT",
        "\x03\x09-1700000000.25",
        "\x03\x09md5=:a:, sha-256=:47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=:",
        "\x03\x09Basic dXNlcjp0b2tlbg==",
        "\x04\x1chttps://a.example:8/b c/?d#e../f%20g",
        "\x04\x07[::1]/a//[::2]:443/b?c",
        "\x05[::ffff:10.0.0.1]:22",
        "\x05/.well-known/masque/udp/fd00%3A%3A1/53/",
        "\x06{\"version\":1,\"entries\":[{\"name\":\"a\",\"encoded_name\":\"%ff\",\
         \"type\":\"file\",\"size\":1,\"modified\":\"1.5\"},\
         {\"name\":\"b\",\"type\":\"file\",\"size\":1,\"modified\":\"0\"},\
         {\"name\":\"c\",\"type\":\"file\",\"size\":1,\"modified\":\"2\"},\
         {\"name\":\"d\",\"type\":\"file\",\"size\":2,\"modified\":\"2\"}]}",
    ];
    seeds.map(Vec::from).into()
}
