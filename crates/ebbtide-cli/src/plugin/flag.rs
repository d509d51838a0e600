//! `--plugin NAME|FILE[:KEY=VALUE,...]`.

use std::str::FromStr;
use std::sync::{Once, OnceLock};

use ebbtide::{Carrier, Connection, TransportConfig};
use ebbtide_plugin::{Permission, Plugin, Policy, shipped};

use super::export::Export;
use super::{host, read, unusable};
use crate::console;
use crate::error::{Error, Result};

/// The plugins that were asked for.
static NAMES: OnceLock<Vec<String>> = OnceLock::new();

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Spec {
    source: String,
    settings: Vec<(String, String)>,
}

impl FromStr for Spec {
    type Err = String;

    /// Paths and values may hold colons too, so the settings begin at the first `:KEY=`.
    fn from_str(text: &str) -> Result<Self, String> {
        let starts_with_key = |rest: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            rest.trim_start_matches(is_plain).starts_with('=')
        };
        let mut colons = text.match_indices(':').map(|(at, _)| at);
        let (source, list) = match colons.find(|at| starts_with_key(&text[at + 1..])) {
            Some(at) => (&text[..at], Some(&text[at + 1..])),
            None => (text, None),
        };
        let setting = |pair: &str| match pair.split_once('=') {
            Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
            None => Err(format!("write the setting \"{pair}\" as KEY=VALUE")),
        };
        let pairs = list.into_iter().flat_map(|list| list.split(','));
        Ok(Self {
            source: source.into(),
            settings: pairs.map(setting).collect::<Result<_, _>>()?,
        })
    }
}

impl Spec {
    /// Unless it names a plugin that is built in.
    pub(crate) fn file(&self) -> Option<std::path::PathBuf> {
        shipped::get(&self.source)
            .is_none()
            .then(|| self.source.clone().into())
    }

    fn load(&self) -> Result<Plugin> {
        let Self { source, settings } = self;
        let wrong = |what: String| {
            Error::usage(format!(
                "--plugin {source}: {what}; see `ebbtide plugin inspect {source}`"
            ))
        };
        let mut policy = Policy::default();
        if shipped::get(source).is_some() {
            // It is the tool's own code, and the user has named it.
            policy
                .grant(Permission::ReadPayloads)
                .grant(Permission::InjectPayloads);
        }
        for (_, name) in settings.iter().filter(|(key, _)| key == "grant") {
            let unknown = || wrong(format!("there is no permission \"{name}\""));
            policy.grant(Permission::from_name(name).ok_or_else(unknown)?);
        }
        let loaded = host()?.load(&read(source)?, &policy);
        let mut plugin = loaded.map_err(|error| unusable(source, &error))?;

        let mut export = Export::new(&plugin);
        for (key, value) in settings {
            match &**key {
                "grant" => {}
                "file" => export.add_file(value.as_ref())?,
                "udp" => export.add_collector(value)?,
                _ => _ = (plugin.set(key, value)).map_err(|error| wrong(error.to_string()))?,
            }
        }
        plugin.on_message(move |connection, message| export.send(connection, message));
        Ok(plugin)
    }
}

/// Compiles the plugins, and gives them to each QUIC connection.
pub(crate) fn install(specs: &[Spec], config: &mut TransportConfig) -> Result<()> {
    let mut names = Vec::new();
    for spec in specs {
        let plugin = spec.load()?;
        config.extension(plugin.definition()).map_err(|error| {
            Error::usage(format!("--plugin {}: {error}; drop one", spec.source))
        })?;
        names.push(plugin.name().to_owned());
    }
    NAMES.get_or_init(|| names);
    Ok(())
}

/// Tells a client's user of the plugins that its connection goes without.
pub(crate) fn note_inactive(connection: &Connection) {
    static SAID: Once = Once::new();
    if connection.carrier() != Carrier::Quic {
        return note_tcp();
    }
    if connection.is_handshaking() {
        return;
    }
    let (mut names, active) = (requested().to_vec(), connection.extensions());
    names.retain(|name| !active.contains(name));
    if !names.is_empty() {
        SAID.call_once(|| {
            console::warn(format_args!(
                "going on without {}: a plugin that changes the wire needs --plugin at both ends, \
                 and one that reads payloads does not run over PSP",
                names.join(", ")
            ));
        });
    }
}

/// A connection over TCP has begun.
pub(crate) fn note_tcp() {
    static SAID: Once = Once::new();
    if !requested().is_empty() {
        let names = requested().join(", ");
        SAID.call_once(|| console::warn(format_args!("plugins are inactive over TCP: {names}")));
    }
}

fn requested() -> &'static [String] {
    NAMES.get().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colons_in_paths_and_values_are_no_separators() {
        let spec: Spec = "a:b/m.wasm:udp=[::1]:9,file=c:d=e".parse().unwrap();
        assert_eq!(spec.source, "a:b/m.wasm");
        let settings = [("udp", "[::1]:9"), ("file", "c:d=e")];
        assert_eq!(spec.settings, settings.map(|(k, v)| (k.into(), v.into())));
        assert!("fec:code=xor,all".parse::<Spec>().is_err());
    }
}
