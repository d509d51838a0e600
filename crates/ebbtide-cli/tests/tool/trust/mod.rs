//! Published plugins, with a real repository and real validators.

mod audit;
mod flow;
mod mock;
mod rebuild;
mod refusals;
mod services;
mod stored;
mod tokens;

use serde_json::Value;

use crate::support::{Home, Server};

/// Epochs pass quickly, and no root grows old however slowly a test runs.
const TIMES: &str = "epoch_seconds = 1\nmax_root_age_seconds = 3600";
const GRANT: &str = "grant = ['read-payloads', 'inject-payloads']";

/// A repository or a validator.
struct Service {
    server: Server,
    key: String,
}

impl Service {
    /// Keeps its state in `folder`, and signs with the key in the file `key`.
    fn start(home: &Home, role: &str, folder: &str, key: &str) -> Self {
        let line = format!("plugin {role} {folder} --signing-key {key}");
        let key = keygen(home, key);
        let server = home.server(&mut home.command(&line));
        Self { server, key }
    }

    fn repository(home: &Home) -> Self {
        Self::start(home, "repository", "repository", "repository.key")
    }

    /// Follows `repository`, by the policy `FOLDER.toml`.
    fn validator(home: &Home, folder: &str, key: &str, repository: &Self) -> Self {
        policy(home, folder, "", repository, &[]);
        Self::start(
            home,
            &format!("validator --plugin-policy {folder}.toml"),
            folder,
            key,
        )
    }

    fn entry(&self) -> String {
        format!(
            "{{ key = '{}', url = 'https://{}' }}",
            self.key, self.server.address
        )
    }
}

fn keygen(home: &Home, file: &str) -> String {
    let made = home.ok(&format!("plugin keygen {file}"));
    made["key"].as_str().unwrap().into()
}

/// Writes `NAME.toml`, whose cache is `NAME.cache` and whose validators are a, b and so on.
fn policy(home: &Home, name: &str, settings: &str, repository: &Service, validators: &[&Service]) {
    let mut text = format!("{TIMES}\n{settings}\ncache = '{name}.cache'\n");
    text += &format!("repository = {}\n", repository.entry());
    for (validator, name) in validators.iter().zip('a'..) {
        text += &format!("validators.{name} = {}\n", validator.entry());
    }
    // A validator may be reading it.
    home.write("policy.new", text);
    std::fs::rename(home.path("policy.new"), home.path(format!("{name}.toml"))).unwrap();
}

/// Publishes with the key `DEVELOPER.key` and the policy `DEVELOPER.toml`, and waits for its validators.
fn publish(home: &Home, developer: &str, plugin: &str, name: &str) -> Value {
    keygen(home, &format!("{developer}.key"));
    home.ok(&publishing(developer, plugin, name))
}

fn publishing(developer: &str, plugin: &str, name: &str) -> String {
    format!(
        "plugin publish {plugin} --name {name} --signing-key {developer}.key \
         --plugin-policy {developer}.toml --wait 170"
    )
}
