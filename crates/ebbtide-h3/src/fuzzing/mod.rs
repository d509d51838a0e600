//! Checks of private parsers, for the targets in `fuzz/`. Each panics if its property fails.

mod qpack;

use bytes::Bytes;
use http::{HeaderMap, Request, header};

pub use self::qpack::{Decoders, Link};
use crate::{
    Priority, Protocol,
    frame::{Deframer, take_varint},
    message::{content_length, incoming, outgoing},
    priority::Signal,
    qpack::{Field, FieldRef},
    settings::Settings,
};

/// A field's name, its value, and whether it is sensitive.
pub type Line<'a> = (&'a [u8], &'a [u8], bool);

/// The whole frames or capsules in `chunks`, but for those of odd type, which are skipped; and
/// whether the end is within one.
pub fn deframe<'a>(chunks: impl Iterator<Item = &'a [u8]>) -> (Vec<(u64, Vec<u8>)>, bool) {
    let (mut deframer, mut current, mut frames) = (Deframer::default(), None, Vec::new());
    for chunk in chunks {
        deframer.push(Bytes::copy_from_slice(chunk));
        while let Some(header) = current.take().or_else(|| deframer.header()) {
            if header.kind % 2 == 1 {
                continue;
            }
            let Some(payload) = deframer.payload() else {
                current = Some(header);
                break;
            };
            frames.push((header.kind, payload.to_vec()));
        }
    }
    (frames, deframer.in_frame())
}

/// Settings that are accepted are whole pairs, and each has its own value.
pub fn settings(mut payload: &[u8]) {
    let Ok(settings) = Settings::decode(payload) else {
        return;
    };
    while let Some(id) = take_varint(&mut payload) {
        let value = take_varint(&mut payload).expect("a value");
        let taken = match id {
            0x01 => settings.qpack_max_table_capacity,
            0x06 => settings.max_field_section_size.expect("it was sent"),
            0x07 => settings.qpack_blocked_streams,
            0x08 => settings.extended_connect.into(),
            0x33 => settings.datagrams.into(),
            _ => value,
        };
        assert!(taken == value && !matches!(id, 0 | 2..=5));
    }
    assert!(payload.is_empty());
}

/// A priority is in range, and reads back the same.
pub fn priority(value: &[u8]) {
    let read = |value: &[u8]| Some(Signal::parse(value)?.over(Priority::default()));
    if let Some(priority) = read(value) {
        assert!(priority.urgency() <= 7);
        assert_eq!(read(priority.to_string().as_bytes()), Some(priority));
    }
}

/// A field section that is accepted could not split an HTTP/1.1 message, and means the same after
/// a proxy has passed it on.
pub fn section(lines: &[Line<'_>]) {
    let fields = owned(&borrowed(lines));
    let is_clean = || {
        let mut texts = lines.iter().flat_map(|line| [line.0, line.1]);
        texts.all(|text| !text.iter().any(|byte| b"\0\r\n".contains(byte)))
    };
    if let Ok(request) = incoming::request(fields.clone(), true) {
        assert!(is_clean());
        pass_on(request);
    }
    if let Ok(response) = incoming::response(fields.clone()) {
        assert!(is_clean());
        let (status, headers) = (response.status(), response.headers());
        let again = incoming::response(owned(&outgoing::response(&status, headers)));
        let again = again.expect("we wrote it");
        assert_eq!(again.status(), status);
        assert_same(again.headers(), headers);
    }
    if let Ok(trailers) = incoming::trailers(fields) {
        assert!(is_clean());
        let again = incoming::trailers(owned(&outgoing::trailers(&trailers)));
        assert_same(&again.expect("we wrote them"), &trailers);
    }
}

fn pass_on(request: Request<()>) {
    let (head, ()) = request.into_parts();
    if head.uri.authority().is_none() {
        return;
    }
    let path = outgoing::path(&head.uri);
    let fields = outgoing::request(&head, &path).expect("it was accepted");
    let again = incoming::request(owned(&fields), true).expect("we wrote it");
    assert_eq!((again.method(), again.uri()), (&head.method, &head.uri));
    assert_eq!(again.extensions().get::<Protocol>(), head.extensions.get());
    assert_same(again.headers(), &head.headers);
}

fn assert_same(again: &HeaderMap, first: &HeaderMap) {
    for name in first.keys().chain(again.keys()) {
        let values = |map: &HeaderMap| {
            let values = map.get_all(name).iter();
            Vec::from_iter(values.map(|value| value.as_bytes().trim_ascii().to_vec()))
        };
        // These two are written anew.
        if name != header::HOST && name != header::TE {
            assert_eq!(values(again), values(first), "{name}");
        }
    }
    if let Ok(Some(length)) = content_length(first) {
        for value in first.get_all(header::CONTENT_LENGTH) {
            let digits = value.to_str().expect("digits").trim_start_matches('0');
            assert_eq!(digits, length.to_string().trim_start_matches('0'));
        }
    }
}

fn borrowed<'a>(lines: &[Line<'a>]) -> Vec<FieldRef<'a>> {
    let field = |&(name, value, sensitive): &Line<'a>| FieldRef {
        name,
        value,
        sensitive,
    };
    lines.iter().map(field).collect()
}

fn owned(fields: &[FieldRef<'_>]) -> Vec<Field> {
    let field = |field: &FieldRef<'_>| Field {
        name: Bytes::copy_from_slice(field.name),
        value: Bytes::copy_from_slice(field.value),
        sensitive: field.sensitive,
    };
    fields.iter().map(field).collect()
}
