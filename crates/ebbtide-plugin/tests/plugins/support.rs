use std::sync::{Arc, LazyLock};

use ebbtide_plugin::{Host, LoadError, Permission, Plugin, Policy, shipped};
use ebbtide_proto::{Side, TransportConfig, Version};
use ebbtide_sim::{Conditions, Pair, Sim};

pub(crate) const VERSIONS: [Version; 2] = [Version::V1, Version::Reverso];
pub(crate) const SIDES: [Side; 2] = [Side::Client, Side::Server];

/// One for all tests, so that each module is compiled once.
pub(crate) static HOST: LazyLock<Host> = LazyLock::new(|| Host::new().unwrap());

pub(crate) fn try_load(file: &[u8]) -> Result<Plugin, LoadError> {
    let mut policy = Policy::default();
    policy
        .grant(Permission::ReadPayloads)
        .grant(Permission::InjectPayloads);
    HOST.load(file, &policy)
}

/// A shipped plugin, as `fec protect=all code=xor`.
pub(crate) fn plugin(spec: &str) -> Plugin {
    let mut words = spec.split_whitespace();
    let mut plugin = try_load(shipped::get(words.next().unwrap()).unwrap()).unwrap();
    for (key, value) in words.map(|word| word.split_once('=').unwrap()) {
        plugin.set(key, value).unwrap();
    }
    plugin
}

/// A plugin file made of hooks and their code, which has the imports, `$argument` and `$count` at
/// hand. A hook is written `operation anchor [parameter]`, and `manifest` holds any further keys.
pub(crate) fn assemble(name: &str, manifest: &str, hooks: &[(&str, &str)]) -> Vec<u8> {
    assemble_with_pages(1, name, manifest, hooks)
}

pub(crate) fn assemble_with_pages(
    pages: u32,
    name: &str,
    manifest: &str,
    hooks: &[(&str, &str)],
) -> Vec<u8> {
    let (mut entries, mut functions) = (String::new(), String::new());
    for (at, (hook, code)) in hooks.iter().enumerate() {
        let words: Vec<_> = hook.split(' ').collect();
        let parameter = words.get(2).map(|id| format!(", parameter = {id}"));
        entries += &format!(
            "{{ operation = '{}', anchor = '{}', export = 'h{at}'{} }},",
            words[0],
            words[1],
            parameter.unwrap_or_default()
        );
        functions += &format!("(func $h{at} (export \"h{at}\") (result i64) {code})");
    }
    let imports = [
        ("arguments", "(param i32 i32)"),
        ("input", "(param i32 i32 i32) (result i32)"),
        ("output", "(param i32 i32)"),
        ("get", "(param i32 i64) (result i64)"),
        ("set", "(param i32 i64 i64)"),
        ("reserve_frame", "(param i64 i32)"),
        ("message", "(param i32 i32)"),
        ("call", "(param i32 i32 i32 i32) (result i64)"),
        ("reply", "(param i32 i32) (result i32)"),
        ("inject", "(param i64 i64 i32 i32)"),
        ("gf_mul_add", "(param i32 i32 i32 i32)"),
    ];
    let used = imports
        .iter()
        .filter(|(name, _)| *name == "arguments" || functions.contains(&format!("(call ${name} ")));
    let import = |(name, kind): &(&str, &str)| {
        format!("(import \"ebbtide_1\" \"{name}\" (func ${name} {kind}))")
    };
    let imports: String = used.map(import).collect();
    wat::parse_str(format!(
        r#"(module {imports}
            (memory (export "memory") {pages})
            (global $count (mut i64) (i64.const 0))
            (func $argument (param i32) (result i64)
                (call $arguments (i32.const 4096) (i32.const 16))
                (i64.load offset=4096 (i32.shl (local.get 0) (i32.const 3))))
            {functions}
            (@custom "ebbtide-manifest" "abi = 1\nname = '{name}'\nhooks = [{entries}]\n{manifest}"))"#,
        manifest = manifest.replace('\n', "\\n")
    ))
    .unwrap()
}

pub(crate) fn written(name: &str, manifest: &str, hooks: &[(&str, &str)]) -> Plugin {
    try_load(&assemble(name, manifest, hooks)).unwrap()
}

pub(crate) fn config(plugins: &[&Plugin]) -> Arc<TransportConfig> {
    let mut config = TransportConfig::default();
    for plugin in plugins {
        config.extension(plugin.definition()).unwrap();
    }
    config.into()
}

/// Gives later connections these plugins.
pub(crate) fn equip(sim: &mut Sim, client: &[&Plugin], server: &[&Plugin]) {
    sim.client_config.transport_config(config(client));
    sim.server_config.transport_config(config(server));
}

/// A settled connection with `plugins` at both ends.
pub(crate) fn connect(seed: u64, version: Version, plugins: &[&Plugin]) -> (Sim, Pair) {
    let mut sim = Sim::new(seed, Conditions::default());
    sim.client_config.versions(&[version]);
    equip(&mut sim, plugins, plugins);
    let pair = sim.connect();
    sim.run_for(std::time::Duration::from_secs(2));
    (sim, pair)
}

/// The result and output of an external operation.
pub(crate) fn call(
    sim: &mut Sim,
    (pair, side): (Pair, Side),
    name: &str,
    input: &[u8],
) -> (u64, Vec<u8>) {
    let now = sim.now;
    let end = sim.end(pair, side);
    end.call_extension(now, name, input).unwrap()
}

pub(crate) fn messages(sim: &mut Sim, (pair, side): (Pair, Side), name: &str) -> Vec<Vec<u8>> {
    let end = sim.end(pair, side);
    std::iter::from_fn(|| Some(end.read_extension_message(name)?.to_vec())).collect()
}

/// From now on, drops the server's large datagrams with these ordinals, counted from 0.
pub(crate) fn drop_large(sim: &mut Sim, ordinals: &'static [usize]) {
    let mut seen = 0;
    sim.down.tap(move |datagram| {
        let is_large = datagram.data.len() > 300;
        seen += usize::from(is_large);
        !(is_large && ordinals.contains(&(seen - 1)))
    });
}
