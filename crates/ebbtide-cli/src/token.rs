//! Bearer tokens: their files, and checking one.

use std::fs::{OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use aws_lc_rs::digest::{Digest, SHA256, digest};
use base64::prelude::*;
use http::HeaderValue;
use serde_json::json;
use subtle::{Choice, ConstantTimeEq};

use crate::error::{Error, Kind, Result};
use crate::files::text::{self, Encoding};
use crate::{console, limits};

/// The `token` command.
pub(crate) fn run(path: &Path) -> Result<()> {
    let token = random()?;
    if path.is_file() {
        // A slip of the hand must not append to, say, a key.
        read(path)?;
    }
    append(path, &token).map_err(|error| Error::file("write", path, &error))?;
    console::note(format_args!("added a token to {}", path.display()));
    console::result(
        &token,
        &json!({ "ok": true, "path": path.to_string_lossy(), "token": token }),
    )
}

/// A secret that fits in a header field.
pub(crate) fn random() -> Result<String> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret)
        .map_err(|_| Error::new(Kind::Io, "the system gives no random numbers; try again"))?;
    Ok(hex::encode(secret))
}

fn append(path: &Path, token: &str) -> io::Result<()> {
    let mut file = OpenOptions::new()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    file.set_permissions(Permissions::from_mode(0o600))?;
    let mut existing = Vec::new();
    file.read_to_end(&mut existing)?;
    let encoding = Encoding::of(&existing);
    let text = encoding.decode(&existing);
    let separator = if text.is_empty() || text.ends_with('\n') {
        ""
    } else {
        "\n"
    };
    let written = file.write_all(&encoding.encode(&format!("{separator}{token}\n")));
    if written.is_err() {
        // The first few characters of a token would be a token that anyone can guess.
        file.set_len(existing.len() as u64)?;
    }
    written.and_then(|()| file.sync_all())
}

/// The token that a client presents.
pub(crate) struct Token(String);

impl Token {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        Ok(Self(read_some(path)?.swap_remove(0)))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(crate) fn authorization(&self) -> HeaderValue {
        let mut value = crate::protocol::value(format_args!("Bearer {}", self.0));
        value.set_sensitive(true);
        value
    }
}

/// The tokens that a server accepts. They are kept and compared as digests, so that the time taken
/// tells nothing of their length either.
#[derive(Default)]
pub(crate) struct Tokens(Vec<Digest>);

impl Tokens {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        Ok(Self(
            read_some(path)?
                .iter()
                .map(|token| digest(&SHA256, token.as_bytes()))
                .collect(),
        ))
    }

    pub(crate) fn contains(&self, token: &[u8]) -> bool {
        let offered = digest(&SHA256, token);
        let found = self
            .0
            .iter()
            .map(|known| known.as_ref().ct_eq(offered.as_ref()));
        found.fold(Choice::from(0), |any, this| any | this).into()
    }
}

/// The token in an `Authorization` field: a bearer's, or the password that a browser asked for.
pub(crate) fn from_authorization(field: &str) -> Option<Vec<u8>> {
    let (scheme, credentials) = field.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.trim().into());
    }
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let mut pair = BASE64_STANDARD.decode(credentials.trim()).ok()?;
    let colon = pair.iter().position(|byte| *byte == b':')?;
    Some(pair.split_off(colon + 1))
}

fn read_some(path: &Path) -> Result<Vec<String>> {
    let tokens = read(path)?;
    if tokens.is_empty() {
        let path = path.display();
        let message = format!("{path} holds no token; add one with `ebbtide token {path}`");
        return Err(Error::new(Kind::Credentials, message));
    }
    Ok(tokens)
}

fn read(path: &Path) -> Result<Vec<String>> {
    parse(&text::decode(&text::read(path)?)).map_err(|line| {
        let message = format!(
            "line {line} of {} is not a token; write one per line, without spaces or quotes, in \
             ASCII, and start comments with #",
            path.display()
        );
        Error::new(Kind::Credentials, message)
    })
}

/// Fails with the number of the first line that is neither blank, a comment nor a token.
pub(crate) fn parse(text: &str) -> Result<Vec<String>, usize> {
    let is_token = |word: &str| {
        word.len() <= limits::TOKEN_BYTES
            && word
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && !b"\"'".contains(&byte))
    };
    let mut tokens = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let mut words = line
            .split_whitespace()
            .take_while(|word| !word.starts_with('#'));
        match (words.next(), words.next()) {
            (None, _) => {}
            (Some(word), None) if is_token(word) => tokens.push(word.to_owned()),
            _ => return Err(index + 1),
        }
    }
    Ok(tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_lines_and_comments_are_no_tokens() {
        assert_eq!(
            parse("# staff\n\n  one \ntwo # laptop\n"),
            Ok(vec!["one".into(), "two".into()])
        );
        assert_eq!(parse("one\nBearer two\n"), Err(2));
        assert_eq!(parse("\"one\""), Err(1));
    }

    #[test]
    fn both_schemes_carry_a_token() {
        assert_eq!(from_authorization("bearer abc"), Some(b"abc".to_vec()));
        let basic = format!("Basic {}", BASE64_STANDARD.encode("anyone:a:bc"));
        assert_eq!(from_authorization(&basic), Some(b"a:bc".to_vec()));
        assert_eq!(from_authorization("Digest abc"), None);
    }

    #[test]
    fn a_token_is_short_enough_for_any_server() {
        assert!(parse(&"a".repeat(4096)).is_ok());
        assert_eq!(parse(&"a".repeat(4097)), Err(1));
    }
}
