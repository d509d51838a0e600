//! Lists the field lines of `http` messages.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header, request};

use super::{Protocol, is_connection_specific};
use crate::{
    error::{Error, ErrorKind},
    qpack::FieldRef,
};

/// The `:path` of a request to `uri`.
pub(crate) fn path(uri: &Uri) -> Cow<'_, str> {
    match uri.path_and_query().map_or("", |path| path.as_str()) {
        path if path.starts_with('/') || path == "*" => path.into(),
        query => format!("/{query}").into(),
    }
}

pub(crate) fn request<'a>(
    head: &'a request::Parts,
    path: &'a str,
) -> Result<Vec<FieldRef<'a>>, Error> {
    let invalid = |reason| Error::new(ErrorKind::InvalidMessage, reason);
    let protocol = head.extensions.get::<Protocol>();
    let authority = head
        .uri
        .authority()
        .ok_or_else(|| invalid("the request's URI has no host"))?;
    let without_userinfo = authority.as_str().rsplit('@').next().unwrap_or_default();

    let mut fields = Vec::with_capacity(5 + head.headers.len());
    fields.push(FieldRef::new(":method", head.method.as_str()));
    if head.method == Method::CONNECT && protocol.is_none() {
        if authority.port().is_none() {
            return Err(invalid("CONNECT needs a host and a port"));
        }
        fields.push(FieldRef::new(":authority", without_userinfo));
    } else {
        let scheme = head
            .uri
            .scheme_str()
            .ok_or_else(|| invalid("the request's URI has no scheme"))?;
        let authority = match head.headers.get(header::HOST) {
            Some(host) => host
                .to_str()
                .map_err(|_| invalid("the Host field is not ASCII"))?,
            None => without_userinfo,
        };
        fields.push(FieldRef::new(":scheme", scheme));
        fields.push(FieldRef::new(":authority", authority));
        fields.push(FieldRef::new(":path", path));
    }
    if let Some(protocol) = protocol {
        if head.method != Method::CONNECT {
            return Err(invalid("only a CONNECT request can have a protocol"));
        }
        fields.push(FieldRef::new(":protocol", protocol.as_str()));
    }

    fields.extend(regular(&head.headers).filter(|field| field.name != b"host"));
    if lists(&head.headers, header::TE, "trailers") {
        fields.push(FieldRef::new("te", "trailers"));
    }
    Ok(fields)
}

pub(crate) fn response<'a>(status: &'a StatusCode, headers: &'a HeaderMap) -> Vec<FieldRef<'a>> {
    let mut fields = Vec::with_capacity(1 + headers.len());
    fields.push(FieldRef::new(":status", status.as_str()));
    fields.extend(regular(headers));
    fields
}

pub(crate) fn trailers(trailers: &HeaderMap) -> Vec<FieldRef<'_>> {
    regular(trailers).collect()
}

/// The fields that HTTP/3 can carry. Services written for HTTP/1.1 may set others.
fn regular(headers: &HeaderMap) -> impl Iterator<Item = FieldRef<'_>> {
    let has_options = headers.contains_key(header::CONNECTION);
    headers
        .iter()
        .filter(|(name, _)| !is_connection_specific(name) && *name != header::TE)
        .filter(move |(name, _)| {
            !(has_options && lists(headers, header::CONNECTION, name.as_str()))
        })
        .map(|(name, value)| FieldRef {
            name: name.as_str().as_bytes(),
            value: value.as_bytes().trim_ascii(),
            sensitive: is_sensitive(name, value),
        })
}

fn lists(headers: &HeaderMap, name: HeaderName, member: &str) -> bool {
    (headers.get_all(name).iter())
        .flat_map(|value| value.as_bytes().split(|&b| b == b','))
        .any(|item| item.trim_ascii().eq_ignore_ascii_case(member.as_bytes()))
}

/// Whether the size of later messages could confirm a guess at the value (RFC 9204 section 7.1).
fn is_sensitive(name: &HeaderName, value: &HeaderValue) -> bool {
    const GUESSABLE_COOKIE_LEN: usize = 32;
    match name.as_str() {
        "authorization" | "proxy-authorization" => true,
        "cookie" | "set-cookie" if value.len() < GUESSABLE_COOKIE_LEN => true,
        _ => value.is_sensitive(),
    }
}
