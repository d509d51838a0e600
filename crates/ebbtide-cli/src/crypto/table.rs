//! The study's tables, and their form as text.

use super::estimate::Estimate;
use super::goodput::{self, Shares};
use super::handshake::{self, Sizes};
use super::{Missing, Study};

pub(super) struct Table {
    pub(super) title: &'static str,
    /// What the lines' values are.
    pub(super) measure: &'static str,
    /// Whether those span orders of magnitude.
    pub(super) is_logarithmic: bool,
    columns: Vec<&'static str>,
    pub(super) lines: Vec<Line>,
}

pub(super) struct Line {
    pub(super) label: String,
    pub(super) value: Estimate,
    cells: Vec<String>,
}

/// Those that have any rows.
pub(super) fn of(study: &Study) -> Vec<Table> {
    let mut tables = vec![
        transfers("Ciphers, at an MTU of 1500", &study.ciphers, false),
        transfers("MTUs", &study.mtus, true),
        handshakes(
            "Key exchanges, with an ECDSA P-256 certificate",
            &["client share", "server share"],
            &study.key_exchanges,
        ),
        handshakes(
            "Signatures, with X25519",
            &["key", "signature", "certificate"],
            &study.signatures,
        ),
    ];
    tables.retain(|table| !table.lines.is_empty());
    tables
}

pub(super) fn notes(missing: &Missing) -> Vec<String> {
    let note = |(feature, names): (_, &Vec<&str>)| {
        let names = names.join(", ");
        format!("Not in this build; --features {feature} adds: {names}")
    };
    missing.iter().map(note).collect()
}

fn transfers(title: &'static str, rows: &[goodput::Row], names_mtu: bool) -> Table {
    let line = |row: &goodput::Row| {
        let (rate, ratio) = (row.bits_per_second, row.relative);
        let mut cells = vec![
            format!("{:.2}", rate.median / 1e9),
            format!("{:.2} ({:.2}-{:.2})", ratio.median, ratio.low, ratio.high),
        ];
        cells.extend([row.client, row.server].into_iter().flat_map(percentages));
        let mut label = format!("{} {}", row.transport.name(), row.cipher);
        if names_mtu {
            label += &format!(" {}", row.mtu);
        }
        let value = Estimate {
            median: rate.median / 1e9,
            low: rate.low / 1e9,
            high: rate.high / 1e9,
            ..rate
        };
        Line {
            label,
            value,
            cells,
        }
    };
    Table {
        title,
        measure: "goodput in Gbit/s",
        is_logarithmic: false,
        columns: vec![
            "Gbit/s",
            "over aes128",
            "client PP",
            "client HP",
            "server PP",
            "server HP",
        ],
        lines: rows.iter().map(line).collect(),
    }
}

fn percentages(shares: Shares) -> [String; 2] {
    [Some(shares.packet_protection), shares.header_protection]
        .map(|share| share.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share)))
}

fn handshakes(title: &'static str, sizes: &[&'static str], rows: &[handshake::Row]) -> Table {
    let line = |row: &handshake::Row| {
        let flights = row.flights;
        let mut cells = vec![
            row.level.to_string(),
            format!("{:.2}", row.quic_first_byte_ms.median),
            format!("{:.2}", row.tcpls_first_byte_ms.median),
            format!("{}/{}", flights.client_datagrams, flights.server_datagrams),
            flights.round_trips.to_string(),
            row.padded_round_trips.to_string(),
        ];
        let sizes = match row.sizes {
            Sizes::KeyExchange {
                client_share_bytes,
                server_share_bytes,
            } => vec![client_share_bytes, server_share_bytes],
            Sizes::Signature {
                public_key_bytes,
                signature_bytes,
                certificate_bytes,
            } => vec![public_key_bytes, signature_bytes, certificate_bytes],
        };
        cells.extend(sizes.iter().map(usize::to_string));
        Line {
            label: row.name.to_owned(),
            value: row.quic_first_byte_ms,
            cells,
        }
    };
    let columns = [
        "level",
        "QUIC ms",
        "TCPLS ms",
        "packets",
        "round trips",
        "padded",
    ];
    Table {
        title,
        measure: "milliseconds to the first byte over QUIC, on a logarithmic scale",
        is_logarithmic: true,
        columns: [&columns, sizes].concat(),
        lines: rows.iter().map(line).collect(),
    }
}

const TRANSFER_KEY: &str = "PP and HP: the share of CPU time in packet and in header protection. \
    In brackets: 95% intervals.";
const HANDSHAKE_KEY: &str = "ms: from connecting to the first byte of a response. packets: the \
    client's/the server's, in QUIC's handshake.\npadded: its round trips with --pad-hello. Sizes \
    are in bytes.";

pub(super) fn text(tables: &[Table], notes: &[String]) -> String {
    let mut parts: Vec<String> = tables.iter().map(Table::text).collect();
    let mut keys: Vec<&str> = (tables.iter())
        .map(|table| match table.is_logarithmic {
            true => HANDSHAKE_KEY,
            false => TRANSFER_KEY,
        })
        .collect();
    keys.dedup();
    parts.extend([keys.join("\n"), notes.join("\n")]);
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

impl Table {
    fn text(&self) -> String {
        let label_width = self.lines.iter().map(|line| line.label.len()).max();
        let label_width = label_width.unwrap_or_default();
        let width = |at: usize| {
            let cells = self.lines.iter().map(|line| line.cells[at].len());
            cells.fold(self.columns[at].len(), usize::max)
        };
        let row = |label: &str, cells: Vec<&str>| {
            let cells = cells.iter().enumerate();
            cells.fold(format!("\n{label:<label_width$}"), |row, (at, cell)| {
                format!("{row}  {cell:>0$}", width(at))
            })
        };
        let mut text = self.title.to_owned() + &row("", self.columns.clone());
        for line in &self.lines {
            text += &row(&line.label, line.cells.iter().map(String::as_str).collect());
        }
        text
    }
}
