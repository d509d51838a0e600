//! The command line. Scripts rely on every name here.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum, ValueHint};
use ebbtide::scheduler::Policy;
use ebbtide::{Cipher, CryptoBackend};

use crate::client::{PathSpec, Url};
use crate::crypto::CryptoArgs;
use crate::error::Error;
use crate::forward::ForwardArgs;
use crate::serve::OperationsArgs;
use crate::tls::Pin;
use crate::tls::algorithms::{Choice, Group, KeyKind};
use crate::tunnel::Target;
use crate::units::{parse_seconds, parse_size};
use crate::vpn::VpnArgs;

/// Move files, forward ports and run a VPN over QUIC or TCPLS, and measure goodput
#[derive(Parser)]
#[command(name = "ebbtide", version, propagate_version = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) output: OutputArgs,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Serve a folder over HTTP/3, and on the same TCP port over TCPLS, HTTP/2 and 1.1
    Serve(ServeArgs),
    /// Download files or folders, resuming where an earlier run stopped
    Get(GetArgs),
    /// Upload a file or a folder's contents, resuming where an earlier run stopped
    Put(PutArgs),
    /// Measure goodput; with no address, compare the transports on loopback
    Perf(PerfArgs),
    /// Forward local TCP and UDP ports through a `serve` that allows their targets
    Forward(ForwardArgs),
    /// Run or join an IP tunnel on a TUN device
    Vpn(VpnArgs),
    /// Measure what ciphers, key exchanges and signatures cost on this machine
    Crypto(CryptoArgs),
    /// Make a self-signed certificate and its key, and print the pin
    Cert(CertArgs),
    /// Append a random token to a file that only its owner can read, and print it
    Token {
        /// The token file; made if it is missing
        file: PathBuf,
    },
    /// List, write, publish, validate and audit protocol plugins
    #[cfg(feature = "plugins")]
    #[command(subcommand)]
    Plugin(crate::plugin::Command),
    /// Print a shell's completion script
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

#[derive(Args, Default)]
pub(crate) struct ServeArgs {
    /// The folder to serve; without one, no files are served
    #[arg(value_hint = ValueHint::DirPath)]
    pub(crate) dir: Option<PathBuf>,
    /// Accept uploads (PUT); needs --token-file or --client-ca
    #[arg(long, requires = "dir")]
    pub(crate) upload: bool,
    /// Let `forward` reach this target, by TCP and UDP; repeatable; needs --token-file or --client-ca
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) allow: Vec<Target>,
    /// Accept 0-RTT requests; uploads still wait for the handshake
    #[arg(long)]
    pub(crate) early_data: bool,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    #[command(flatten)]
    pub(crate) common: CommonArgs,
}

#[derive(Args)]
pub(crate) struct GetArgs {
    /// What to download, such as https://example.com:4433/file
    #[arg(required = true, value_name = "URL", value_hint = ValueHint::Url)]
    pub(crate) urls: Vec<Url>,
    /// The file or folder to write, or - for stdout [default: the URL's last segment]
    #[arg(short, long, value_name = "PATH")]
    pub(crate) output: Option<PathBuf>,
    /// Download a folder, skipping files whose size and time match
    #[arg(short, long)]
    pub(crate) recursive: bool,
    /// Replace existing files
    #[arg(short, long)]
    pub(crate) force: bool,
    #[command(flatten)]
    pub(crate) client: ClientArgs,
    #[command(flatten)]
    pub(crate) common: CommonArgs,
}

#[derive(Args)]
pub(crate) struct PutArgs {
    /// The file to upload, or with -r the folder
    pub(crate) path: PathBuf,
    /// Where to put it; after a final /, a file keeps its name
    #[arg(value_hint = ValueHint::Url)]
    pub(crate) url: Url,
    /// Upload a folder's contents, skipping files whose size and time match
    #[arg(short, long)]
    pub(crate) recursive: bool,
    /// Replace existing files
    #[arg(short, long)]
    pub(crate) force: bool,
    #[command(flatten)]
    pub(crate) client: ClientArgs,
    #[command(flatten)]
    pub(crate) common: CommonArgs,
}

#[derive(Args)]
pub(crate) struct PerfArgs {
    /// A server that speaks the perf protocol
    #[arg(value_name = "HOST:PORT")]
    pub(crate) address: Option<Url>,
    /// Run the server
    #[arg(long, conflicts_with_all = ["address", "down", "up", "streams", "time", "ClientArgs"])]
    pub(crate) serve: bool,
    /// Bytes to download over all streams, such as 500, 10k, 2MB or 2GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) down: Option<u64>,
    /// Bytes to upload over all streams
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) up: Option<u64>,
    /// Streams to share the bytes among
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) streams: u32,
    /// Stop after this long [default: without a size, download for a few seconds]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub(crate) time: Option<Duration>,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    #[command(flatten)]
    pub(crate) client: ClientArgs,
    #[command(flatten)]
    pub(crate) common: CommonArgs,
}

#[derive(Args)]
pub(crate) struct CertArgs {
    /// The kind of key
    #[arg(long, value_name = "NAME", default_value = "ecdsa-p256")]
    #[arg(value_parser = Choice::<KeyKind>::parser())]
    pub(crate) algorithm: Choice<KeyKind>,
    /// A host name or address to certify; repeatable [default: localhost, 127.0.0.1 and ::1]
    #[arg(long, value_name = "HOST")]
    pub(crate) name: Vec<String>,
    /// Where to write the certificate
    #[arg(long, value_name = "FILE", default_value = "cert.pem")]
    pub(crate) cert: PathBuf,
    /// Where to write the key; may be the certificate's file
    #[arg(long, value_name = "FILE", default_value = "key.pem")]
    pub(crate) key: PathBuf,
    /// Replace existing files
    #[arg(short, long)]
    pub(crate) force: bool,
}

#[derive(Args, PartialEq, Default)]
#[command(next_help_heading = "Server options")]
pub(crate) struct ServerArgs {
    /// Where to listen; port 0 picks one. If repeated, clients are told of each address [default: 127.0.0.1:4433]
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_listen)]
    pub(crate) listen: Vec<SocketAddr>,
    /// Require a client certificate that one of these certificates is, or has signed
    #[arg(long, value_name = "FILE")]
    pub(crate) client_ca: Option<PathBuf>,
    /// Listen beyond loopback although nobody needs credentials
    #[arg(long)]
    pub(crate) public: bool,
    /// Also serve clients that ask for --transport psp
    #[arg(long)]
    pub(crate) psp: bool,
    /// The UDP port for PSP; its specification says 1000. Further threads take the next ports [default: a free one]
    #[arg(long, value_name = "PORT", requires = "psp")]
    pub(crate) psp_port: Option<u16>,
    #[command(flatten)]
    pub(crate) operations: OperationsArgs,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Client options")]
pub(crate) struct ClientArgs {
    /// Trust the server with this public key, as it printed at start-up; repeatable
    #[arg(long, conflicts_with_all = ["cacert", "insecure"])]
    pub(crate) pin: Vec<Pin>,
    /// Trust these certificates in place of the system's roots
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    pub(crate) cacert: Option<PathBuf>,
    /// Trust any server, so that anyone on the path can read and alter the transfer
    #[arg(long)]
    pub(crate) insecure: bool,
    /// The transport to use, or else fail
    #[arg(long, value_name = "NAME", value_enum, default_value_t)]
    pub(crate) transport: TransportChoice,
    /// An interface or local address to use, with the server's address there if that differs;
    /// repeat it to use several paths at once
    #[arg(value_name = "INTERFACE|LOCAL_IP[,REMOTE_IP:PORT][,backup]")]
    #[arg(long = "path")]
    pub(crate) paths: Vec<PathSpec>,
    /// Give up after this long without a connection or progress; 0 never does [default: 10 s to
    /// connect, 10 minutes once under way]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub(crate) timeout: Option<Duration>,
    /// Pad QUIC's first flight, so that a large certificate needs no extra round trip; 4800 suits
    /// ML-DSA-65
    #[arg(long, value_name = "BYTES", value_parser = parse_padding)]
    pub(crate) pad_hello: Option<u16>,
    /// Over TCPLS, ask the server to use the eBPF congestion controller in this object file
    #[arg(long, value_name = "FILE")]
    pub(crate) offer_ebpf: Option<PathBuf>,
}

/// Flags that servers and clients share.
#[derive(Args, Clone, Default)]
#[command(about = None, long_about = None, next_help_heading = "Connection options")]
pub(crate) struct CommonArgs {
    /// This end's certificate and chain [default: a server keeps a self-signed one]
    #[arg(long, value_name = "FILE")]
    pub(crate) cert: Option<PathBuf>,
    /// The certificate's private key, unless it is in the same file
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(crate) key: Option<PathBuf>,
    /// Tokens, one per line: a server accepts any of them, and a client sends the first
    #[arg(long, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
    /// The cipher that a client insists on, or that a server picks whenever it is offered
    #[arg(long, value_name = "NAME", value_parser = Choice::<Cipher>::parser().map(|it| it.value))]
    pub(crate) cipher: Option<Cipher>,
    /// The only key exchanges to use, separated by commas [default: all, X25519MLKEM768 first]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    #[arg(value_parser = Choice::<Group>::parser().map(|it| it.value))]
    pub(crate) kx: Vec<Group>,
    /// The library that encrypts packets and records
    #[arg(long, value_name = "NAME", value_enum, default_value_t)]
    pub(crate) crypto_backend: BackendChoice,
    /// The congestion controller for what this end sends
    #[arg(long, value_name = "NAME", value_enum, default_value_t)]
    pub(crate) cc: CongestionChoice,
    /// How this end shares what it sends among paths; the server's choice rules downloads
    #[arg(long, value_name = "NAME", value_parser = scheduler_parser(), default_value_t)]
    pub(crate) scheduler: Policy,
    /// The largest UDP payload that path MTU discovery may reach
    #[arg(long, value_name = "BYTES", value_parser = parse_udp_payload)]
    pub(crate) max_udp_payload: Option<u16>,
    /// Threads for network work. A server gives each its own clients; a connection uses one [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub(crate) threads: Option<u16>,
    /// Inside PSP, show observers stream IDs and offsets to save a copy, if the peer asks too
    #[arg(long)]
    pub(crate) psp_clear_header: bool,
    /// Extend QUIC connections with a plugin; repeatable. See `ebbtide plugin list`
    #[cfg(feature = "plugins")]
    #[arg(long, value_name = "NAME|FILE[:KEY=VALUE,...]")]
    pub(crate) plugin: Vec<crate::plugin::Spec>,
    /// Write a qlog trace of each connection into this folder [default: $QLOGDIR]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(crate) qlog: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) tcpls: TcplsArgs,
    #[cfg(feature = "plugins")]
    #[command(flatten)]
    pub(crate) exchange: crate::trust::ExchangeArgs,
}

#[derive(Args, Clone, Default)]
#[command(about = None, long_about = None, next_help_heading = "TCPLS options")]
pub(crate) struct TcplsArgs {
    /// The silence after which a TCP connection is replaced, from 0.1 [default: 1 with several
    /// paths, else 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_user_timeout)]
    pub(crate) user_timeout: Option<Duration>,
    /// The most that a record from this end holds, from 1200 [default: 16384]
    #[arg(long, value_name = "BYTES", value_parser = parse_record_size)]
    pub(crate) record_size: Option<usize>,
    /// Let a lost TCP connection end the session, and keep no data for sending again
    #[arg(long)]
    pub(crate) no_failover: bool,
    /// Use TCP Fast Open where the system allows it
    #[arg(long)]
    pub(crate) fast_open: bool,
    /// Let the peer load the eBPF congestion controller with this SHA-256 into the kernel; repeatable
    #[arg(long, value_name = "HASH", value_parser = parse_program_hash)]
    pub(crate) trust_ebpf: Vec<[u8; 32]>,
}

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Output options")]
pub(crate) struct OutputArgs {
    /// Print one JSON object on stdout
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Say more: each request and file, and if repeated the library's log
    #[arg(short, long, global = true, action = ArgAction::Count, conflicts_with = "quiet")]
    pub(crate) verbose: u8,
    /// Print only results and errors
    #[arg(short, long, global = true)]
    pub(crate) quiet: bool,
    /// How to write the lines on stderr
    #[arg(long, global = true, value_name = "NAME", value_enum, default_value_t)]
    pub(crate) log_format: LogFormat,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    /// For people
    #[default]
    Text,
    /// One object a line, with its time, level, message and fields
    Json,
}

impl OutputArgs {
    /// What a command line that could not be parsed seems to ask for.
    pub(crate) fn guess() -> Self {
        let json = std::env::args_os()
            .take_while(|arg| arg != "--")
            .any(|arg| arg == "--json");
        Self {
            json,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum TransportChoice {
    /// VReverso, else standard QUIC, else TCPLS, else HTTP/2 or 1.1
    #[default]
    Auto,
    /// QUIC VReverso
    Reverso,
    /// QUIC version 1
    V1,
    /// QUIC version 2
    V2,
    /// The same streams over TCP and TLS
    Tcpls,
    /// QUIC inside PSP, without forward secrecy for up to two days
    Psp,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum BackendChoice {
    #[default]
    Auto,
    AwsLc,
    Ring,
}

impl From<BackendChoice> for CryptoBackend {
    fn from(choice: BackendChoice) -> Self {
        match choice {
            BackendChoice::Auto => Self::Auto,
            BackendChoice::AwsLc => Self::AwsLc,
            BackendChoice::Ring => Self::Ring,
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum CongestionChoice {
    #[default]
    Cubic,
    Bbr,
    Reno,
}

/// The name by which the command line knows `value`.
pub(crate) fn name_of(value: impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

pub(crate) fn parse_listen(text: &str) -> Result<SocketAddr, &'static str> {
    let address = match text.strip_prefix("localhost:") {
        Some(port) => format!("127.0.0.1:{port}").parse(),
        None => text.parse(),
    };
    address.map_err(|_| "expected an address and a port, such as 0.0.0.0:4433 or [::1]:4433")
}

fn scheduler_parser() -> impl TypedValueParser<Value = Policy> {
    PossibleValuesParser::new(Policy::ALL.iter().map(|it| it.name()))
        .try_map(|name| name.parse::<Policy>())
}

fn parse_udp_payload(text: &str) -> Result<u16, &'static str> {
    // RFC 9000, section 18.2.
    u16::try_from(parse_size(text)?)
        .ok()
        .filter(|bytes| (1200..=65527).contains(bytes))
        .ok_or("QUIC allows 1200 to 65527 bytes")
}

fn parse_padding(text: &str) -> Result<u16, &'static str> {
    let size = Some(parse_size(text)?).filter(|bytes| *bytes <= 12_000);
    Ok(size.ok_or("a first flight has at most 12000 bytes")? as u16)
}

fn parse_user_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = Some(parse_seconds(text)?).filter(|timeout| timeout.as_millis() >= 100);
    timeout.ok_or("the least is 0.1 seconds")
}

fn parse_program_hash(text: &str) -> Result<[u8; 32], &'static str> {
    let mut hash = [0; 32];
    hex::decode_to_slice(text.strip_prefix("sha256:").unwrap_or(text), &mut hash)
        .map_err(|_| "expected 64 hex digits, as sha256sum prints them")?;
    let can_load = cfg!(all(feature = "ebpf", target_os = "linux"));
    can_load
        .then_some(hash)
        .ok_or("this needs Linux, and a build with --features ebpf")
}

fn parse_record_size(text: &str) -> Result<usize, &'static str> {
    let size = Some(parse_size(text)?).filter(|bytes| (1200..=16384).contains(bytes));
    Ok(size.ok_or("TCPLS allows 1200 to 16384 bytes")? as usize)
}

pub(crate) fn asks_for_help(error: &clap::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::DisplayHelp
            | ErrorKind::DisplayVersion
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    )
}

/// Folds clap's paragraphs into the one line that every failure gets.
pub(crate) fn usage_error(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let parts: Vec<String> = text
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        // A mistyped flag is far likelier than a value that starts with a dash.
        .filter(|part| !part.starts_with("tip: to pass"))
        .collect();
    let cause = parts.join("; ");
    Error::usage(format!(
        "{}; see --help",
        cause.trim_start_matches("error: ")
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definition_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
