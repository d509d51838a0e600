//! The services' folders, a cache and a policy, as the first release stored them.

use ebbtide_plugin::internal::{Cache, Document, Evidence};

use super::*;
use crate::stored::restored;
use crate::support::{assert_has, snapshot};

const CODE: &str = "23690888c637a72397b94c0d1d555863d96d0d11bed04ae185d62f6b7b33df59";

fn start_services(home: &Home) -> (Service, Service) {
    let repository = Service::start(home, "repository", "repository", "repository/key.pem");
    let validator = Service::validator(home, "validator", "validator/key.pem", &repository);
    policy(home, "peer", "require = 'a'", &repository, &[&validator]);
    (repository, validator)
}

fn make_newer(home: &Home, file: &str) {
    home.write(
        file,
        home.text(file).replace(r#""version":1"#, r#""version":2"#),
    );
}

#[test]
fn the_services_carry_on_from_their_journals() {
    let home = restored();
    let journals = ["repository/journal.jsonl", "validator/journal.jsonl"];
    let before = journals.map(|journal| home.text(journal));
    let (repository, validator) = start_services(&home);
    policy(&home, "alice", "require = 'a'", &repository, &[&validator]);
    // This waits for a new epoch, whose tree must still hold the old release.
    publish(&home, "alice", "monitor", "alice.later");
    let fetched = home.ok("plugin fetch alice.paths --plugin-policy alice.toml");
    assert_eq!(fetched["sha256"], CODE);
    let audit = home.ok("plugin audit --signing-key alice.key --plugin-policy alice.toml");
    assert_eq!(audit["plugins"].as_array().unwrap().len(), 3);
    for (journal, before) in journals.iter().zip(before) {
        assert!(home.text(journal).starts_with(&before));
    }
}

#[test]
fn a_cache_keeps_its_plugin_roots_link_and_evidence() {
    let home = restored();
    let policy: ebbtide_plugin::trust::TrustPolicy = home.text("policy.toml").parse().unwrap();
    let cache = Cache::open(home.path("peer.cache")).unwrap();
    let package = cache.package(&"alice.paths".parse().unwrap()).unwrap();
    assert_eq!(package.unwrap().binding().code.to_string(), CODE);
    for validator in policy.validators().values() {
        assert!(!cache.roots(validator.key).unwrap().is_empty());
    }
    assert!(
        cache
            .link(policy.repository().unwrap().key)
            .unwrap()
            .is_some()
    );

    let mut kinds = Vec::new();
    for folder in ["peer.cache/denials", "peer.cache/evidence"] {
        for file in home
            .names(folder)
            .iter()
            .map(|name| format!("{folder}/{name}"))
        {
            let checked = home.ok(&format!(
                "plugin audit --evidence {file} --plugin-policy policy.toml"
            ));
            assert_eq!(checked["heeded"], true);
            kinds.push(checked["kind"].as_str().unwrap().to_owned());
            // Evidence is found by its file's name.
            let evidence = Evidence::from_json(&home.read(&file)).unwrap();
            assert_eq!(cache.keep(&evidence).unwrap(), home.path(&file));
        }
    }
    kinds.sort();
    kinds.dedup();
    assert_eq!(kinds, ["equivocation", "fork", "spurious"]);

    // An offer is verified and compiled from the cache alone.
    home.write(
        "offline.toml",
        home.text("policy.toml").replace("url =", "# url ="),
    );
    home.serve("--offer-plugin alice.paths --plugin-policy offline.toml");
}

#[test]
fn files_of_a_later_version_are_refused_and_kept() {
    let home = restored();
    let services = start_services(&home);
    make_newer(&home, "peer.cache/plugins/alice.paths.json");
    let before = snapshot(&home.path("peer.cache/plugins"));
    // The stored roots may be stale by now.
    policy(&home, "alice", "", &services.0, &[&services.1]);
    publish(&home, "alice", "monitor", "alice.later");
    let fetch = "plugin fetch alice.paths --plugin-policy peer.toml";
    assert_has(&home.fails("io", fetch), "format version 2");
    assert_eq!(snapshot(&home.path("peer.cache/plugins")), before);

    drop(services);
    for (folder, flags) in [
        ("repository", ""),
        ("validator", "--plugin-policy validator.toml"),
    ] {
        let journal = format!("{folder}/journal.jsonl");
        make_newer(&home, &journal);
        let before = home.read(&journal);
        let line = format!("plugin {folder} {folder} {flags} --listen 127.0.0.1:0");
        assert_has(
            &home.fails("trust", &line),
            "version 2, and this build reads version 1; upgrade",
        );
        assert!(home.read(&journal) == before);
    }
    home.write("peer.toml", "version = 2\nunknown = true");
    assert_has(&home.fails("credentials", fetch), "it has version 2");
}
