//! The command line of the trust system.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueHint};
use ebbtide_plugin::trust::{Name, PublicKey};

use crate::args::parse_listen;
use crate::units::parse_seconds;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make the signing key of a developer, a validator or a repository, and print its public key
    Keygen {
        /// The key file; if it exists, its public key is printed
        file: PathBuf,
    },
    /// Keep published plugins, validators' roots and reports in an append-only log
    Repository(RepositoryArgs),
    /// Check a repository's plugins, and sign a tree of those that pass each epoch
    Validator(ValidatorArgs),
    /// Sign a plugin and send it to the repository
    Publish(PublishArgs),
    /// Fetch a published plugin with its proofs, check them, and put it in the cache
    Fetch(FetchArgs),
    /// Look for spurious bindings and for services that tell two stories, or check evidence
    Audit(AuditArgs),
}

#[derive(Args)]
pub(crate) struct ServiceArgs {
    /// The folder for this service's state; made if it is missing
    #[arg(value_hint = ValueHint::DirPath)]
    pub(super) dir: PathBuf,
    /// The key from `plugin keygen` [default: key.pem in DIR, made if it is missing]
    #[arg(long, value_name = "FILE")]
    pub(super) signing_key: Option<PathBuf>,
    /// Where to listen; port 0 picks one; repeatable [default: 127.0.0.1:4433]
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_listen)]
    pub(super) listen: Vec<SocketAddr>,
    /// Tokens, one per line, of which every request needs one; a policy names a client's
    #[arg(long, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,
    /// Listen beyond loopback although nobody needs a token
    #[arg(long)]
    pub(super) public: bool,
}

#[derive(Args)]
pub(crate) struct RepositoryArgs {
    #[command(flatten)]
    pub(super) service: ServiceArgs,
    /// Take roots and verdicts only from this public key; repeatable, and needed with --public
    #[arg(long, value_name = "KEY", required_if_eq("public", "true"))]
    pub(super) validator: Vec<PublicKey>,
    /// Take plugins only from this public key; repeatable [default: from anyone]
    #[arg(long, value_name = "KEY")]
    pub(super) developer: Vec<PublicKey>,
}

#[derive(Args)]
pub(crate) struct ValidatorArgs {
    #[command(flatten)]
    pub(super) service: ServiceArgs,
    /// Names the repository, the validators to cross-check and the epoch's length; read again
    /// as it runs
    #[arg(long, value_name = "FILE")]
    pub(super) plugin_policy: PathBuf,
    /// Rebuild plugins from their source with the Rust toolchain in this folder. This runs
    /// strangers' builds, confined by bubblewrap
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(super) rebuild: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct PublishArgs {
    /// A shipped plugin, or a plugin's file
    #[arg(value_name = "NAME|FILE")]
    pub(super) plugin: String,
    /// The name to publish under; its first publisher owns it [default: the manifest's]
    #[arg(long)]
    pub(super) name: Option<Name>,
    /// The developer's key, from `plugin keygen`
    #[arg(long, value_name = "FILE")]
    pub(super) signing_key: PathBuf,
    /// Also publish this crate's *.rs, *.toml and Cargo.lock files, for validators to rebuild
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(super) source: Option<PathBuf>,
    /// Wait up to this long for the policy's validators to pass it and put it in their trees
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub(super) wait: Option<Duration>,
    /// Names the repository
    #[arg(long, value_name = "FILE")]
    pub(super) plugin_policy: PathBuf,
}

#[derive(Args)]
pub(crate) struct FetchArgs {
    /// The name that it was published under
    pub(super) name: Name,
    /// Also write the plugin to this file, for --plugin
    #[arg(short, long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
    /// Replace an existing file
    #[arg(short, long)]
    pub(super) force: bool,
    /// Names the validators, and which of them must vouch for it
    #[arg(long, value_name = "FILE")]
    pub(super) plugin_policy: PathBuf,
}

#[derive(Args)]
pub(crate) struct AuditArgs {
    /// Plugins to look up at each validator [default: those that --signing-key owns]
    #[arg(value_name = "NAME")]
    pub(super) names: Vec<Name>,
    /// The developer's key, with which to disown code that they never released
    #[arg(long, value_name = "FILE")]
    pub(super) signing_key: Option<PathBuf>,
    /// Only check this file of evidence, offline; with a policy, heed it from now on
    #[arg(long, value_name = "FILE", conflicts_with_all = ["names", "signing_key"])]
    pub(super) evidence: Option<PathBuf>,
    /// Names the repository and the validators
    #[arg(long, value_name = "FILE", required_unless_present = "evidence")]
    pub(super) plugin_policy: Option<PathBuf>,
}

/// Flags of every command that makes connections.
#[derive(Args, Clone, Default)]
#[command(about = None, long_about = None, next_help_heading = "Plugin exchange options")]
pub(crate) struct ExchangeArgs {
    /// Use this published plugin, and send it to a peer that lacks it; repeatable
    #[arg(long, value_name = "NAME", requires = "plugin_policy")]
    pub(super) offer_plugin: Vec<Name>,
    /// Which validators must vouch for a published plugin; without it, none is taken from a peer
    #[arg(long, value_name = "FILE")]
    pub(crate) plugin_policy: Option<PathBuf>,
}
