//! Validates decoded field sections, and turns them into `http` types.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, Version,
    header,
    uri::{self, Authority, PathAndQuery, Scheme},
};

use super::{Protocol, asks_for_capsules, check_capsule_head, is_connection_specific, is_token};
use crate::{error::Violation, qpack::Field};

pub(crate) fn request(
    fields: Vec<Field>,
    extended_connect: bool,
) -> Result<Request<()>, Violation> {
    let names = [":method", ":scheme", ":authority", ":path", ":protocol"];
    let ([method, scheme, authority, path, protocol], headers) = split(fields, names)?;
    let method = method
        .and_then(|method| Method::from_bytes(&method).ok())
        .ok_or(Violation::malformed("missing or invalid :method"))?;
    if !headers
        .get_all(header::TE)
        .iter()
        .all(|te| te.as_bytes().eq_ignore_ascii_case(b"trailers"))
    {
        return Err(Violation::malformed("TE other than trailers"));
    }

    let mut request = Request::new(());
    *request.uri_mut() = if method == Method::CONNECT && protocol.is_none() {
        if scheme.is_some() || path.is_some() {
            return Err(Violation::malformed("CONNECT with :scheme or :path"));
        }
        connect_target(authority)?
    } else {
        target(
            &method,
            scheme,
            agreed_authority(authority, &headers)?,
            path,
        )?
    };
    if let Some(protocol) = protocol {
        if method != Method::CONNECT || !extended_connect {
            return Err(Violation::malformed(":protocol where it is not allowed"));
        }
        let protocol = str::from_utf8(&protocol)
            .ok()
            .and_then(|token| token.parse::<Protocol>().ok());
        request
            .extensions_mut()
            .insert(protocol.ok_or(Violation::malformed("invalid :protocol"))?);
    }
    if asks_for_capsules(request.extensions().get(), &headers) {
        check_capsule_head(None, &headers)?;
    }
    *request.method_mut() = method;
    *request.version_mut() = Version::HTTP_3;
    *request.headers_mut() = headers;
    Ok(request)
}

pub(crate) fn response(fields: Vec<Field>) -> Result<Response<()>, Violation> {
    let ([status], headers) = split(fields, [":status"])?;
    let mut response = Response::new(());
    *response.status_mut() = status
        .and_then(|status| StatusCode::from_bytes(&status).ok())
        .filter(|&status| status != StatusCode::SWITCHING_PROTOCOLS)
        .ok_or(Violation::malformed("missing or invalid :status"))?;
    *response.version_mut() = Version::HTTP_3;
    *response.headers_mut() = without_te(headers)?;
    Ok(response)
}

pub(crate) fn trailers(fields: Vec<Field>) -> Result<HeaderMap, Violation> {
    without_te(split(fields, [])?.1)
}

/// Separates the values of the pseudo-header fields in `names` from the regular fields.
fn split<const N: usize>(
    fields: Vec<Field>,
    names: [&str; N],
) -> Result<([Option<Bytes>; N], HeaderMap), Violation> {
    let mut pseudo = [const { None }; N];
    let mut fields = fields.into_iter().peekable();
    while let Some(field) = fields.next_if(|field| field.name.starts_with(b":")) {
        let position = names.iter().position(|name| name.as_bytes() == field.name);
        let slot =
            &mut pseudo[position.ok_or(Violation::malformed("unknown pseudo-header field"))?];
        if slot.replace(field.value).is_some() {
            return Err(Violation::malformed("repeated pseudo-header field"));
        }
    }

    let too_many = |_| Violation::malformed("too many fields");
    let mut headers = HeaderMap::try_with_capacity(fields.len()).map_err(too_many)?;
    for field in fields {
        let name = Some(&field.name)
            .filter(|name| is_token(name))
            .and_then(|name| HeaderName::from_lowercase(name).ok())
            .ok_or(Violation::malformed("invalid or misplaced field name"))?;
        if is_connection_specific(&name) {
            return Err(Violation::malformed("connection-specific field"));
        }
        let mut value = Some(field.value)
            .filter(|value| value.trim_ascii().len() == value.len())
            .and_then(|value| HeaderValue::from_maybe_shared(value).ok())
            .ok_or(INVALID_VALUE)?;
        value.set_sensitive(field.sensitive);
        headers.try_append(name, value).map_err(too_many)?;
    }
    join_cookies(&mut headers)?;
    Ok((pseudo, headers))
}

const INVALID_VALUE: Violation = Violation::malformed("invalid field value");

/// Undoes the splitting that helps compression (RFC 9114 section 4.2.1).
fn join_cookies(headers: &mut HeaderMap) -> Result<(), Violation> {
    let crumbs = headers.get_all(header::COOKIE);
    if crumbs.iter().nth(1).is_none() {
        return Ok(());
    }
    let joined = crumbs
        .iter()
        .map(HeaderValue::as_bytes)
        .collect::<Vec<_>>()
        .join(&b"; "[..]);
    let mut joined = HeaderValue::try_from(joined).map_err(|_| INVALID_VALUE)?;
    joined.set_sensitive(crumbs.iter().any(HeaderValue::is_sensitive));
    if let Ok(header::Entry::Occupied(mut entry)) = headers.try_entry(header::COOKIE) {
        entry.insert(joined);
        return Ok(());
    }
    Err(Violation::malformed("too many fields"))
}

fn without_te(headers: HeaderMap) -> Result<HeaderMap, Violation> {
    match headers.contains_key(header::TE) {
        true => Err(Violation::malformed(
            "TE outside a request's header section",
        )),
        false => Ok(headers),
    }
}

fn agreed_authority(
    mut authority: Option<Bytes>,
    headers: &HeaderMap,
) -> Result<Option<Bytes>, Violation> {
    for host in headers.get_all(header::HOST) {
        let host = host.as_bytes();
        if authority.get_or_insert_with(|| Bytes::copy_from_slice(host)) != host {
            return Err(Violation::malformed("Host disagrees with :authority"));
        }
    }
    Ok(authority)
}

fn target(
    method: &Method,
    scheme: Option<Bytes>,
    authority: Option<Bytes>,
    path: Option<Bytes>,
) -> Result<Uri, Violation> {
    let scheme = scheme
        .filter(|scheme| scheme.first().is_some_and(u8::is_ascii_alphabetic))
        .and_then(|scheme| Scheme::try_from(&scheme[..]).ok())
        .ok_or(Violation::malformed("missing or invalid :scheme"))?;
    // The parser would drop a fragment silently.
    let path = path
        .filter(|path| path.starts_with(b"/") || path == "*" && method == Method::OPTIONS)
        .filter(|path| !path.contains(&b'#'))
        .and_then(|path| PathAndQuery::from_maybe_shared(path).ok())
        .ok_or(Violation::malformed("missing or invalid :path"))?;
    if authority.is_none() && scheme != Scheme::HTTPS && scheme != Scheme::HTTP {
        return Ok(path.into());
    }
    let mut parts = uri::Parts::default();
    parts.scheme = Some(scheme);
    parts.authority = Some(parse_authority(authority)?);
    parts.path_and_query = Some(path);
    Uri::from_parts(parts).map_err(|_| Violation::malformed("invalid request target"))
}

fn connect_target(authority: Option<Bytes>) -> Result<Uri, Violation> {
    let authority = parse_authority(authority)?;
    match authority.port() {
        Some(_) => Ok(authority.into()),
        None => Err(Violation::malformed("CONNECT without a port")),
    }
}

fn parse_authority(authority: Option<Bytes>) -> Result<Authority, Violation> {
    authority
        .filter(|authority| !authority.contains(&b'@'))
        .and_then(|authority| Authority::from_maybe_shared(authority).ok())
        .filter(|authority| !authority.host().is_empty())
        .ok_or(Violation::malformed("missing or invalid :authority"))
}
