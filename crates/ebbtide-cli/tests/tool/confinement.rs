//! Nothing leaves its folder, the server's own files stay its own, and names stay text.

use std::fs;

use serde_json::{Value, json};

use crate::support::wire::{Client, Mock, response};
use crate::support::{Home, assert_has, snapshot};

#[test]
fn no_request_reads_or_writes_outside_the_folder() {
    let home = Home::new();
    home.write("outside/secret", "secret");
    home.write("www/sub/file", "");
    home.link("www/relative", "../outside");
    home.link("www/absolute", home.path("outside"));
    home.link("www/direct", "../outside/secret");
    home.link("www/dangling", "../outside/new");
    let before = snapshot(&home.path("outside"));
    let server = home.serve_uploads();
    let client = Client::new(&home, &server).with_token(&home, "token");

    let absolute = home
        .path("outside")
        .display()
        .to_string()
        .replace('/', "%2F");
    let folders = [
        "/..",
        "/sub/../..",
        "/%2e%2e",
        "/.%2E",
        "/sub%2f..%2f..",
        "/sub/%00/../..",
    ]
    .map(|up| format!("{up}/outside"));
    let folders = folders.into_iter().chain([
        "/relative".into(),
        "/absolute".into(),
        format!("/{absolute}"),
    ]);
    let targets = folders
        .flat_map(|folder| ["/", "/secret", "/new", "/new/"].map(|end| format!("{folder}{end}")));
    for target in targets.chain(["/direct".into(), "/dangling".into()]) {
        assert_eq!(client.get(&target, &[]).status(), 404, "{target}");
        let content = if target.ends_with('/') {
            &b""[..]
        } else {
            b"x"
        };
        assert!(
            (404..=409).contains(&client.put(&target, &[], content).status()),
            "{target}"
        );
    }
    for target in ["/../outside/secret", "/relative/secret", "/direct"] {
        home.fails(
            "not_found",
            &format!("get {} --token-file token", server.at(target)),
        );
    }
    assert!(snapshot(&home.path("outside")) == before);
    assert!(!client.get("/", &[]).text().contains("direct"));
    assert_eq!(client.get("//sub", &[]).field("location"), Some("/sub/"));
}

#[test]
fn keys_tokens_and_partial_uploads_are_never_served_listed_or_replaced() {
    let home = Home::new();
    home.ok("cert --cert www/cert.pem --key www/key.pem");
    home.ok("token www/tokens");
    home.write("www/.big.ebbtide-part", "partial");
    home.write("www/.big.ebbtide-state", "{}");
    fs::hard_link(home.path("www/key.pem"), home.path("www/twin")).unwrap();
    home.link("www/index.html", "tokens");
    home.link("www/peek", ".big.ebbtide-part");
    let server =
        home.serve("--upload --cert www/cert.pem --key www/key.pem --token-file www/tokens");
    let client = Client::trusting(&home, "www/cert.pem", &server).with_token(&home, "www/tokens");
    // As an editor saves it: under a new inode.
    home.write("www/next", home.read("www/tokens"));
    fs::rename(home.path("www/next"), home.path("www/tokens")).unwrap();

    let before = snapshot(&home.path("www"));
    for name in [
        "key.pem",
        "k%65y.pem",
        "tokens",
        "twin",
        "index.html",
        "peek",
        ".big.ebbtide-part",
        ".big.ebbtide-state",
    ] {
        assert_eq!(client.get(&format!("/{name}"), &[]).status(), 404, "{name}");
        assert!(
            (403..=409).contains(&client.put(&format!("/{name}"), &[], b"x").status()),
            "{name}"
        );
    }
    assert_eq!(client.put("/cert.pem", &[], b"x").status(), 403);
    assert_has(&client.get("/", &[]).text(), "0 folders, 1 file,");
    home.ok(&format!(
        "get -r {} -o copy --token-file www/tokens",
        server.at("/")
    ));
    assert_eq!(home.names("copy"), ["cert.pem"]);
    assert!(snapshot(&home.path("www")) == before);
}

#[test]
fn a_key_or_token_file_that_is_moved_aside_stays_hidden() {
    let home = Home::new();
    home.ok("cert --key www/key.pem");
    home.ok("token www/tokens");
    let server = home.serve("--upload --cert cert.pem --key www/key.pem --token-file www/tokens");
    let client = Client::trusting(&home, "cert.pem", &server).with_token(&home, "www/tokens");
    // The server goes on using this key, and these tokens are still good.
    fs::rename(home.path("www/key.pem"), home.path("www/key.old")).unwrap();
    fs::hard_link(home.path("www/tokens"), home.path("www/tokens~")).unwrap();
    home.write("www/next", home.read("www/tokens"));
    fs::rename(home.path("www/next"), home.path("www/tokens")).unwrap();

    for target in ["/key.old", "/tokens~"] {
        assert_eq!(client.get(target, &[]).status(), 404, "{target}");
        assert_eq!(client.put(target, &[], b"x").status(), 403, "{target}");
    }
    assert_has(&client.get("/", &[]).text(), "0 folders, 0 files,");
}

#[test]
fn serving_writes_nothing_into_the_folder_and_hides_a_key_kept_there() {
    let home = Home::new();
    home.write("www/file", "");
    drop(home.serve(""));
    assert_eq!(home.names("www"), ["file"]);

    let made = home.run("cert --cert both.pem --key both.pem");
    assert_eq!(made.stderr, "wrote both.pem\n");
    for (flags, trusted) in [
        ("", "home/data/ebbtide/identity.pem"),
        ("--cert both.pem", "both.pem"),
    ] {
        let server = home.server(&mut home.command(&format!("serve . {flags}")));
        let client = Client::trusting(&home, trusted, &server);
        assert_eq!(client.get("/www/file", &[]).status(), 200);
        assert_eq!(client.get(&format!("/{trusted}"), &[]).status(), 404);
    }
}

fn listing(entries: Value) -> Vec<u8> {
    response(
        200,
        &["Content-Type: application/json"],
        json!({ "version": 1, "entries": entries }).to_string(),
    )
}

fn entry(name: &str, kind: &str) -> Value {
    json!({ "name": name, "type": kind, "size": 4, "modified": "1" })
}

#[test]
fn no_listing_makes_get_write_outside_its_target() {
    let home = Home::new();
    home.write("outside/secret", "secret");
    let absolute = home.path("outside/new").display().to_string();
    let names = [
        "..",
        ".",
        "",
        "../outside/new",
        &absolute,
        "a/b",
        "nul\0",
        ".a.ebbtide-part",
        &"long".repeat(1000),
    ];
    let mut entries: Vec<_> = names
        .iter()
        .flat_map(|name| [entry(name, "file"), entry(name, "folder")])
        .collect();
    entries.push(entry("harmless", "file"));
    entries.last_mut().unwrap()["encoded_name"] = "%2E%2E%2Foutside%2Fnew".into();
    let count = entries.len();
    let mock = Mock::new(&home, move |request| match request.target() {
        "/links/" => listing(json!([entry("door", "folder"), entry("window", "file")])),
        "/links/door/" => listing(json!([entry("new", "file")])),
        other => match other.trim_matches('/').parse::<usize>() {
            Ok(index) => listing(json!([entries[index]])),
            Err(_) => response(200, &[], "evil"),
        },
    });
    let before = snapshot(&home.path("outside"));
    let urls: String = (1..count)
        .map(|index| format!(" {}/{index}/", mock.address))
        .collect();
    let report = home
        .run(&format!(
            "get -r {}{urls} -o target --force --json",
            mock.at("/0/")
        ))
        .json();
    let failures = report["files"].as_array().unwrap();
    assert_eq!(failures.len(), count);
    failures
        .iter()
        .for_each(|file| assert_has(file["error"]["message"].as_str().unwrap(), "unsafe name"));
    assert!(home.names("target").is_empty());

    home.link("target/door", "../outside");
    home.link("target/window", "../outside/secret");
    assert_has(
        &home.fails(
            "io",
            &format!("get -r {} -o target --force", mock.at("/links/")),
        ),
        "door",
    );
    assert!(snapshot(&home.path("outside")) == before);
    assert_eq!(home.text("target/window"), "evil");
}

#[test]
fn names_stay_text_in_pages_and_on_terminals() {
    let home = Home::new();
    let name = "<img src=x onerror=\"alert('&')\">\x1b]0;title\x07\u{9b}2J\u{202e}\r\n";
    home.write(format!("www/{name}/{name}"), "content");
    let server = home.serve("");
    let client = Client::new(&home, &server);
    let top = client.get("/", &[]).text();
    let href = top
        .split("<td><a href=\"")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap();
    for page in [&top, &client.get(&format!("/{href}"), &[]).text()] {
        assert_has(
            page,
            "&lt;img src=x onerror=&quot;alert(&#39;&amp;&#39;)&quot;&gt;\\u{1b}",
        );
        assert!(!page.contains("<img"));
    }

    let mock = Mock::new(&home, move |_| {
        response(500, &["Content-Type: text/plain"], name)
    });
    for target in [server.at("/ -r -o copy"), mock.at("/file")] {
        let outcome = home.run(&format!("get {target} -v --json"));
        assert_has(&outcome.stderr, "\\u{1b}]0;title");
        let printed = outcome.stderr + str::from_utf8(&outcome.stdout).unwrap();
        assert!(
            !printed.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}', '\r']),
            "{printed:?}"
        );
    }
    assert_eq!(home.text(&format!("copy/{name}/{name}")), "content");
}
