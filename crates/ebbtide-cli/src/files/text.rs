//! Small text files, however an editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Kind, Result};
use crate::limits;

/// Reads a file of certificates, keys or tokens.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| {
            file.take(limits::CREDENTIAL_FILE_BYTES + 1)
                .read_to_end(&mut content)
        })
        .map_err(|error| Error {
            kind: Kind::Credentials,
            ..Error::file("read", path, &error)
        })?;
    if content.len() as u64 > limits::CREDENTIAL_FILE_BYTES {
        let message = format!(
            "{} is too large to hold credentials; check the path",
            path.display()
        );
        return Err(Error::new(Kind::Credentials, message));
    }
    Ok(content)
}

pub(crate) fn decode(content: &[u8]) -> String {
    Encoding::of(content).decode(content)
}

/// Windows PowerShell and Notepad write UTF-16.
#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
}

impl Encoding {
    pub(crate) fn of(content: &[u8]) -> Self {
        match content {
            [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => Self::Utf16Le,
            [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => Self::Utf16Be,
            _ => Self::Utf8,
        }
    }

    /// The text, with `\n` ending each line, and without the byte-order marks that also end up in
    /// the middle when files are joined.
    pub(crate) fn decode(self, content: &[u8]) -> String {
        let utf16 = |unit: fn([u8; 2]) -> u16| {
            let units: Vec<u16> = content.as_chunks().0.iter().copied().map(unit).collect();
            String::from_utf16_lossy(&units)
        };
        let text = match self {
            Self::Utf8 => String::from_utf8_lossy(content).into_owned(),
            Self::Utf16Le => utf16(u16::from_le_bytes),
            Self::Utf16Be => utf16(u16::from_be_bytes),
        };
        text.replace('\u{feff}', "")
            .replace("\r\n", "\n")
            .replace('\r', "\n")
    }

    pub(crate) fn encode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Utf8 => text.into(),
            Self::Utf16Le => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            Self::Utf16Be => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        }
    }
}
