//! Prints the tables of `docs/congestion.md`. The clock is virtual, so every machine agrees.

use ebbtide_proto::Version;
use ebbtide_proto::congestion::Algorithm::{self, Bbr, Cubic, NewReno};
use ebbtide_sim::{Experiment, jain_index};

const ALGORITHMS: [Algorithm; 3] = [Cubic, NewReno, Bbr];
/// Each figure is the range over these runs.
const RUNS: [(u64, Version); 3] = [(1, Version::V1), (2, Version::V2), (3, Version::Reverso)];

fn main() {
    println!("| Path | CUBIC | NewReno | BBR |\n|---|---|---|---|");
    let paths: [(_, fn(_) -> _); 3] = [
        ("1 Gbit/s, 100 ms, 4–5 s", Experiment::long_fat_path),
        (
            "100 Mbit/s, 50 ms, 1% loss, 0–20 s",
            Experiment::random_loss,
        ),
        (
            "100 Mbit/s, 50 ms, 5% delayed by 10 ms, 0–20 s",
            Experiment::reordering,
        ),
    ];
    for (name, experiment) in paths {
        let cells = ALGORITHMS.map(|algorithm| first_share(&experiment(algorithm)));
        println!("| {name} | {} |", cells.join(" | "));
    }

    println!("\n| Second flow starts | Span | CUBIC | NewReno | BBR |\n|---|---|---|---|---|");
    for (start, span) in [(0, 0..30), (1, 1..31), (1, 31..61), (5, 5..35), (5, 35..65)] {
        let cells = ALGORITHMS.map(|algorithm| {
            let flows = [(algorithm, 0), (algorithm, start * 1000)];
            range(&Experiment::shared(&flows, span.clone()), 3, jain_index)
        });
        let (from, to) = (span.start, span.end);
        println!("| {start} s | {from}–{to} s | {} |", cells.join(" | "));
    }

    println!("\n| First flow | BBR's share against CUBIC, 10–60 s |\n|---|---|");
    for (name, bbr, cubic) in [("BBR, by 1 s", 0, 1000), ("CUBIC, by 1 s", 1000, 0)] {
        let experiment = Experiment::shared(&[(Bbr, bbr), (Cubic, cubic)], 10..60);
        println!("| {name} | {} |", first_share(&experiment));
    }
}

fn first_share(experiment: &Experiment) -> String {
    range(experiment, 0, |shares| 100.0 * shares[0]) + "%"
}

fn range(experiment: &Experiment, digits: usize, figure: impl Fn(&[f64]) -> f64) -> String {
    let mut figures = RUNS.map(|(seed, version)| figure(&experiment.run(seed, version)));
    figures.sort_by(f64::total_cmp);
    let [low, .., high] = figures.map(|figure| format!("{figure:.digits$}"));
    if low == high {
        low
    } else {
        format!("{low}–{high}")
    }
}
