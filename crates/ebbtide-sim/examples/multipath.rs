//! Prints the simulator's tables in `docs/multipath.md`, and writes its chart to the file that the
//! first argument names. The clock is virtual, so every machine agrees.

use std::fmt::Write;
use std::time::Duration;

use ebbtide_proto::Side;
use ebbtide_proto::scheduler::Policy;
use ebbtide_sim::{Outage, Transfer, Trial};

const MB: u64 = 1_000_000;
const SEEDS: u64 = 100;
const SIZES: [(u64, &str); 7] = [
    (10_000, "10 kB"),
    (30_000, "30 kB"),
    (100_000, "100 kB"),
    (300_000, "300 kB"),
    (MB, "1 MB"),
    (3 * MB, "3 MB"),
    (10 * MB, "10 MB"),
];

/// The least, the median and the greatest.
type Spread = [f64; 3];

fn main() -> std::io::Result<()> {
    let speed_ups = |trial: fn(u64) -> Trial| {
        SIZES.map(|(bytes, _)| spread((0..SEEDS).map(|seed| trial(seed).speed_up(bytes))))
    };
    let series = [
        ("Equal paths", "#1f6fb2", speed_ups(Trial::equal)),
        ("Unequal paths", "#c8551b", speed_ups(Trial::unequal)),
    ];
    println!("| Speed-up | {} |", SIZES.map(|size| size.1).join(" | "));
    println!("|---|{}", "--:|".repeat(SIZES.len()));
    for (name, _, spreads) in &series {
        for (figure, at) in [("median", 1), ("worst", 0)] {
            let cells = spreads.map(|spread| format!("{:.2}", spread[at]));
            println!("| {name}, {figure} | {} |", cells.join(" | "));
        }
    }
    print_failures();
    print_copies();
    let file = std::env::args_os().nth(1);
    file.map_or(Ok(()), |file| std::fs::write(file, chart(&series)))
}

fn print_failures() {
    println!(
        "\n| Scheduler | Speed-up | Longest stall, median | Worst | Sent twice |\n|---|--:|--:|--:|--:|"
    );
    for &policy in Policy::ALL {
        let trial = |seed| Trial {
            policy,
            ..Trial::reference(seed, 2)
        };
        let runs = Vec::from_iter((0..15).map(|seed| {
            let outage = Outage::One(0, Duration::from_millis(1500 + 37 * seed));
            trial(seed).stalls(15 * MB, outage)
        }));
        let [_, median, worst] = spread(runs.iter().map(|run| run.longest.as_secs_f64() * 1e3));
        let [_, resent, _] = spread(runs.iter().map(|run| 100.0 * run.resent));
        let speed_up = trial(0).speed_up(30 * MB);
        println!("| `{policy}` | {speed_up:.2} | {median:.0} ms | {worst:.0} ms | {resent:.1}% |");
    }
    let rotation = Outage::Rotating(Duration::from_secs(5));
    let run = Trial::reference(0, 4).stalls(60 * MB, rotation);
    println!(
        "\nIn rotation: {:.1?}, longest stall {:.0?}",
        run.total, run.longest
    );
}

fn print_copies() {
    println!("\n| Uncopied | Median | Worst |\n|---|--:|--:|");
    let kinds: [(_, fn(_) -> _); 3] = [
        ("25 Mbit/s, 20 ms", |seed| Trial::reference(seed, 2)),
        ("Equal paths", Trial::equal),
        ("Unequal paths", Trial::unequal),
    ];
    for (name, trial) in kinds {
        // The even seeds are those in VReverso.
        let [worst, median, _] = spread((0..SEEDS).step_by(2).map(|seed| {
            let (mut sim, pair) = trial(seed).connect();
            Transfer::new(pair, Side::Server, &[10 * MB]).run(&mut sim);
            let copied = sim.end(pair, Side::Client).stats().bytes_copied;
            100.0 - 100.0 * copied as f64 / (10 * MB) as f64
        }));
        println!("| {name} | {median:.0}% | {worst:.0}% |");
    }
}

fn spread(figures: impl Iterator<Item = f64>) -> Spread {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    [0, figures.len() / 2, figures.len() - 1].map(|at| figures[at])
}

/// A line through the medians of each series, on a band from its least to its greatest.
fn chart(series: &[(&str, &str, [Spread; SIZES.len()])]) -> String {
    const TITLE: &str = "Speed-up of two paths over the better one alone: median and range";
    let x = |at: usize| 60.0 + 205.0 * (SIZES[at].0 as f64 / 1e4).log10();
    let y = |speed_up: f64| 320.0 - 160.0 * (speed_up - 0.5);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 360" width="720" font-family="sans-serif" font-size="13" fill="#222">
<title>{TITLE}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="26" font-size="15" font-weight="bold">{TITLE}</text>
"##
    );
    let mut add = |element: String| writeln!(svg, "{element}").expect("a string takes anything");
    for speed_up in [0.5, 1.0, 1.5, 2.0] {
        let y = y(speed_up);
        add(format!(r##"<path d="M60 {y}H675" stroke="#ccc"/>"##));
        add(format!(
            r#"<text x="52" y="{y}" dy="4" text-anchor="end">{speed_up:.1}×</text>"#
        ));
    }
    for (at, (_, label)) in SIZES.iter().enumerate() {
        add(format!(
            r#"<text x="{:.0}" y="342" text-anchor="middle">{label}</text>"#,
            x(at)
        ));
    }
    for (row, (name, colour, spreads)) in series.iter().enumerate() {
        let line = |figure: usize| {
            let point = move |at: usize| format!("{:.0},{:.0} ", x(at), y(spreads[at][figure]));
            (0..SIZES.len()).map(point)
        };
        let (band, median): (String, String) =
            (line(0).chain(line(2).rev()).collect(), line(1).collect());
        add(format!(
            r#"<polygon points="{band}" fill="{colour}" opacity="0.15"/>"#
        ));
        add(format!(
            r#"<polyline points="{median}" fill="none" stroke="{colour}" stroke-width="2.5"/>"#
        ));
        add(format!(
            r#"<text x="70" y="{}" fill="{colour}" font-weight="bold">{name}</text>"#,
            104 + 18 * row
        ));
    }
    svg + "</svg>\n"
}
