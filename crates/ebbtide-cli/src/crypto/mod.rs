//! The `crypto` command: what ciphers, key exchanges and signatures cost on this machine.
//!
//! It repeats the study of Kempf et al., "A Quantum of QUIC", over loopback.

mod chart;
mod estimate;
mod flights;
mod goodput;
mod handshake;
mod rig;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::args::BackendChoice;
use crate::console;
use crate::error::{Error, Result};
use crate::files::{self, Replace};
use crate::signals::Stop;
use crate::tls::algorithms::{Algorithm, Choice, Family, simplify};
use crate::units::parse_seconds;

#[derive(Args)]
pub(crate) struct CryptoArgs {
    /// The tables to measure, separated by commas [default: all]
    #[arg(long, value_name = "TABLES", value_enum, value_delimiter = ',')]
    only: Vec<Part>,
    /// Measure only algorithms with one of these in their names, separated by commas
    #[arg(long = "match", value_name = "TEXT", value_delimiter = ',')]
    patterns: Vec<String>,
    /// How often to measure each row; a slow handshake stops at three
    #[arg(long, value_name = "N", default_value_t = 15)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// How long each transfer is timed
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "0.1")]
    time: Duration,
    /// The library that encrypts packets and records
    #[arg(long, value_name = "NAME", value_enum, default_value_t)]
    crypto_backend: BackendChoice,
    /// Also draw the tables into this file; with -, print the drawing instead
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Replace an existing file
    #[arg(short, long, requires = "svg")]
    force: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Ciphers,
    Mtus,
    KeyExchanges,
    Signatures,
}

/// Scripts rely on the JSON names.
#[derive(Serialize)]
struct Study {
    ok: bool,
    ciphers: Vec<goodput::Row>,
    mtus: Vec<goodput::Row>,
    key_exchanges: Vec<handshake::Row>,
    signatures: Vec<handshake::Row>,
    /// The algorithms that were asked for and that this build lacks, by the feature that adds them.
    missing: Missing,
}

type Missing = BTreeMap<&'static str, Vec<&'static str>>;

pub(crate) async fn run(args: CryptoArgs) -> Result<()> {
    if args.time.is_zero() {
        return Err(Error::usage(
            "--time 0 would measure nothing; give a longer time",
        ));
    }
    let replace = Replace::if_forced(args.force);
    let file = args.svg.as_deref().filter(|path| path.as_os_str() != "-");
    match file {
        Some(path) => files::check_vacant(path, replace)?,
        None if args.svg.is_some() && console::wants_json() => {
            return Err(Error::usage(
                "--svg - and --json both need stdout; name a file for --svg",
            ));
        }
        None => {}
    }
    let mut stop = Stop::listen()?;
    let study = tokio::select! {
        study = measure(&args) => study?,
        () = stop.requested() => return Err(Error::interrupted()),
    };
    let (tables, notes) = (table::of(&study), table::notes(&study.missing));
    if tables.is_empty() && notes.is_empty() {
        return Err(Error::usage(
            "no algorithm in those tables has such a name; change or drop --match",
        ));
    }
    if args.svg.is_none() {
        return console::result(&table::text(&tables, &notes), &study);
    }
    let drawing = chart::draw(&tables, &notes);
    let Some(path) = file else {
        return console::result(drawing.trim_end(), &study);
    };
    // The figures come first, so that a file that cannot be written does not lose them.
    console::result(&table::text(&tables, &notes), &study)?;
    files::write_whole(path, drawing.as_bytes(), 0o644, replace)
        .map_err(|error| Error::file("write", path, &error))
}

async fn measure(args: &CryptoArgs) -> Result<Study> {
    if cfg!(debug_assertions) {
        console::warn("this is a debug build, whose figures mean little; build with --release");
    }
    console::note("measuring over loopback, with one thread at each end");
    let mut missing = Missing::new();
    let ciphers = args.select(Part::Ciphers, &mut missing);
    let at_each_mtu = args.select(Part::Mtus, &mut missing);
    let groups = args.select(Part::KeyExchanges, &mut missing);
    let kinds = args.select(Part::Signatures, &mut missing);
    let [ciphers, mtus] = goodput::measure(args, &ciphers, &at_each_mtu).await?;
    Ok(Study {
        ok: true,
        ciphers,
        mtus,
        key_exchanges: handshake::key_exchanges(args, &groups).await?,
        signatures: handshake::signatures(args, &kinds).await?,
        missing,
    })
}

/// An algorithm to measure, and its security category.
type Subject<T> = (Choice<T>, u8);

impl CryptoArgs {
    /// The algorithms of one table that were asked for. Those that this build lacks go to `missing`.
    fn select<T: Family>(&self, part: Part, missing: &mut Missing) -> Vec<Subject<T>> {
        let mut chosen = Vec::new();
        for Algorithm { name, level, built } in T::all() {
            let matches = |pattern: &String| simplify(name).contains(&simplify(pattern));
            let is_wanted = (self.only.is_empty() || self.only.contains(&part))
                && (self.patterns.is_empty() || self.patterns.iter().any(matches))
                && (part != Part::Mtus || goodput::AT_EACH_MTU.contains(&name));
            match built {
                _ if !is_wanted => {}
                Ok(value) => chosen.push((Choice { name, value }, level)),
                Err(feature) => {
                    let names = missing.entry(feature).or_default();
                    if !names.contains(&name) {
                        names.push(name);
                    }
                }
            }
        }
        chosen
    }
}
