use http::{Request, Version};

use super::*;
use crate::qpack::Field;

/// Parses `name=value` pairs separated by `|`.
fn fields(text: &str) -> Vec<Field> {
    (text.split('|').filter_map(|line| line.split_once('=')))
        .map(|(name, value)| Field::new(name.to_owned().into(), value.to_owned().into()))
        .collect()
}

fn sent(request: http::request::Builder) -> Result<String, Error> {
    let (head, ()) = request.body(()).unwrap().into_parts();
    let path = outgoing::path(&head.uri);
    let lines: Vec<_> = (outgoing::request(&head, &path)?.iter())
        .map(|field| {
            format!(
                "{}={}{}",
                field.name.escape_ascii(),
                field.value.escape_ascii(),
                if field.sensitive { "!" } else { "" }
            )
        })
        .collect();
    Ok(lines.join("|"))
}

const GET: &str = ":method=GET|:scheme=https|:authority=a.example|:path=/";

#[test]
fn every_form_of_request_target_is_accepted() {
    for (text, uri) in [
        (GET, "https://a.example/"),
        (
            ":path=/a%20b?c|:scheme=https|:method=GET|host=[::1]:8",
            "https://[::1]:8/a%20b?c",
        ),
        (":method=GET|:scheme=file|:path=/a", "/a"),
        (":method=CONNECT|:authority=a:22", "a:22"),
        (
            ":method=CONNECT|:protocol=websocket|:scheme=https|:authority=a|:path=/b",
            "https://a/b",
        ),
    ] {
        let request = incoming::request(fields(text), true).unwrap();
        assert_eq!(request.uri().to_string(), uri);
        assert_eq!(request.version(), Version::HTTP_3);
    }
    let options = fields(":method=OPTIONS|:scheme=https|:authority=a|:path=*");
    assert_eq!(incoming::request(options, false).unwrap().uri().path(), "*");
}

#[test]
fn malformed_requests_are_refused() {
    let whole = [
        "",
        ":scheme=https|:authority=a|:path=/",
        ":method=G T|:scheme=https|:authority=a|:path=/",
        ":method=GET|:authority=a|:path=/",
        ":method=GET|:scheme=|:authority=a|:path=/",
        ":method=GET|:scheme=https|:path=/",
        ":method=GET|:scheme=https|:authority=|:path=/",
        ":method=GET|:scheme=https|:authority=user@a|:path=/",
        ":method=GET|:scheme=https|:authority=a/b|:path=/",
        ":method=GET|:scheme=https|:authority=a",
        ":method=GET|:scheme=https|:authority=a|:path=",
        ":method=GET|:scheme=https|:authority=a|:path=a",
        ":method=GET|:scheme=https|:authority=a|:path=*",
        ":method=GET|:scheme=https|:authority=a|:path=/a b",
        ":method=GET|:scheme=https|:authority=a|:path=/a#b",
        ":method=GET|:scheme=https|:authority=a|x=y|:path=/",
        ":method=CONNECT",
        ":method=CONNECT|:authority=a",
        ":method=CONNECT|:authority=a:22|:path=/",
        ":method=CONNECT|:protocol=websocket|:authority=a:22",
        ":method=CONNECT|:protocol=a b|:scheme=https|:authority=a|:path=/",
    ];
    let added = [
        ":method=GET",
        ":status=200",
        ":other=1",
        ":protocol=websocket",
        "host=b.example",
        "Upper=a",
        "=a",
        "a b=c",
        "a\"=b",
        "a=b\r\nc: d",
        "a=\0",
        "a= b",
        "a=b\t",
        "connection=close",
        "keep-alive=1",
        "proxy-connection=a",
        "transfer-encoding=chunked",
        "upgrade=a",
        "te=gzip",
    ];
    for text in whole
        .map(String::from)
        .into_iter()
        .chain(added.map(|line| format!("{GET}|{line}")))
    {
        assert!(incoming::request(fields(&text), true).is_err(), "{text:?}");
    }
    let extended = fields(":method=CONNECT|:protocol=websocket|:scheme=https|:authority=a|:path=/");
    assert!(incoming::request(extended, false).is_err());
}

#[test]
fn malformed_responses_and_trailers_are_refused() {
    assert_eq!(
        incoming::response(fields(":status=404|a=b"))
            .unwrap()
            .status(),
        404
    );
    for text in [
        "",
        ":status=20",
        ":status=2000",
        ":status=101",
        ":status=200|:path=/",
        ":status=200|te=trailers",
    ] {
        assert!(incoming::response(fields(text)).is_err(), "{text:?}");
    }
    assert_eq!(incoming::trailers(fields("a=b")).unwrap()["a"], "b");
    assert!(incoming::trailers(fields(":status=200")).is_err());
}

#[test]
fn more_fields_than_a_header_map_holds_are_refused() {
    let many: Vec<_> = (0..40_000).map(|n| format!("x{n}=")).collect();
    assert!(incoming::trailers(fields(&many.join("|"))).is_err());
}

#[test]
fn cookies_are_joined() {
    let request =
        incoming::request(fields(&format!("{GET}|cookie=a=1|x=y|cookie=b=2")), false).unwrap();
    assert!(request.headers().get_all("cookie").iter().eq(["a=1; b=2"]));
}

#[test]
fn content_length_is_digits_that_agree() {
    let length = |text| content_length(&incoming::trailers(fields(text)).unwrap());
    assert_eq!(length(""), Ok(None));
    assert_eq!(length("content-length=12|content-length=12"), Ok(Some(12)));
    for text in [
        "content-length=",
        "content-length=+1",
        "content-length=18446744073709551616",
        "content-length=1|content-length=2",
    ] {
        assert!(length(text).is_err(), "{text}");
    }
}

#[test]
fn requests_are_sent_in_the_form_that_http_3_allows() {
    let request = Request::get("https://user:password@a.example")
        .header("connection", "close, X-Hop")
        .header("x-hop", "1")
        .header("transfer-encoding", "chunked")
        .header("te", "gzip, trailers")
        .header("authorization", " secret ");
    assert_eq!(
        sent(request).unwrap(),
        format!("{GET}|authorization=secret!|te=trailers")
    );
    assert_eq!(
        sent(Request::get("https://[::1]?q").header("host", "a.example")).unwrap(),
        format!("{GET}?q")
    );
    assert_eq!(
        sent(Request::connect("a:22")).unwrap(),
        ":method=CONNECT|:authority=a:22"
    );

    for request in [
        Request::get("/relative"),
        Request::get("a:443"),
        Request::connect("a"),
        Request::get("https://a/").extension(Protocol::WEBSOCKET),
    ] {
        assert_eq!(sent(request).unwrap_err().kind(), ErrorKind::InvalidMessage);
    }
}
