//! Charts, in SVG.

use crate::stack::{Kind, Stack};
use crate::summary::Median;

const WIDTH: f64 = 720.0;
const TITLE_HEIGHT: f64 = 48.0;

/// One bar for each median, with a whisker for its interval.
pub fn bars(title: &str, rows: &[(Stack, Median)]) -> String {
    const ROW: f64 = 26.0;
    const LEFT: f64 = 170.0;
    const LONGEST: f64 = 490.0;
    let largest = rows.iter().map(|(_, row)| row.high).fold(0.0, f64::max);
    let digits = usize::from(largest < 100.0) + usize::from(largest < 10.0);
    let mut svg = String::new();
    for (index, (stack, median)) in rows.iter().enumerate() {
        let top = TITLE_HEIGHT + index as f64 * ROW;
        let (middle, baseline, label_end) = (top + 9.0, top + 14.0, LEFT - 8.0);
        let x = |value: f64| LEFT + LONGEST * value / largest;
        let (value, low, high) = (median.value, x(median.low), x(median.high));
        let (len, value_start) = (x(value) - LEFT, high + 6.0);
        let colour = match stack.kind() {
            Kind::Ebbtide => colour(Stack::Reverso),
            Kind::Rival => colour(Stack::Quiche),
            Kind::Yardstick => "#b5b5b5",
        };
        svg += &format!(
            r##"<text x="{label_end}" y="{baseline}" text-anchor="end">{stack}</text>
<rect x="{LEFT}" y="{top}" width="{len:.1}" height="18" fill="{colour}"/>
<path d="M{low:.1} {middle}H{high:.1}" stroke="#222"/>
<text x="{value_start:.1}" y="{baseline}">{value:.digits$}</text>
"##
        );
    }
    page(title, TITLE_HEIGHT + rows.len() as f64 * ROW + 10.0, &svg)
}

/// One line for each stack, through its value at each of `steps`, which are evenly spaced.
pub fn lines(title: &str, axis: &str, steps: &[String], rows: &[(Stack, Vec<f64>)]) -> String {
    const LEFT: f64 = 56.0;
    const RIGHT: f64 = 510.0;
    const BOTTOM: f64 = 310.0;
    let values = rows.iter().flat_map(|(_, values)| values);
    let largest = values.copied().fold(1.0, f64::max);
    let grid = grid_step(largest);
    let rules = (largest / grid).ceil();
    let x = |step: usize| LEFT + (RIGHT - LEFT) * step as f64 / (steps.len() - 1) as f64;
    let y = |value: f64| BOTTOM - (BOTTOM - TITLE_HEIGHT) * value / (rules * grid);

    let mut svg = String::new();
    for value in (0..=rules as u32).map(|rule| f64::from(rule) * grid) {
        svg += &format!(
            "<path d=\"M{LEFT} {:.1}H{RIGHT}\" stroke=\"#ddd\"/>\n",
            y(value)
        );
        svg += &text(LEFT - 8.0, y(value) + 4.0, "end", value);
    }
    for (step, label) in steps.iter().enumerate() {
        svg += &text(x(step), BOTTOM + 20.0, "middle", label);
    }
    svg += &text(LEFT.midpoint(RIGHT), BOTTOM + 42.0, "middle", axis);
    for (index, (stack, values)) in rows.iter().enumerate() {
        let point = |(step, value): (usize, &f64)| format!(" {:.1},{:.1}", x(step), y(*value));
        let points: String = values.iter().enumerate().map(point).collect();
        let (key_x, key_y) = (RIGHT + 22.0, TITLE_HEIGHT + 10.0 + 22.0 * index as f64);
        svg += &format!(
            "<path d=\"M{points} M{key_x} {key_y}h20\" fill=\"none\" stroke=\"{}\" stroke-width=\"2.5\"/>\n",
            colour(*stack)
        );
        svg += &text(key_x + 26.0, key_y + 4.0, "start", stack);
    }
    page(title, BOTTOM + 56.0, &svg)
}

/// For each row, the share of its ratios that are at most each value.
#[cfg(feature = "plugins")]
pub fn distributions(title: &str, axis: &str, rows: &[(&str, Vec<f64>)]) -> String {
    const LEFT: f64 = 56.0;
    const RIGHT: f64 = 540.0;
    const BOTTOM: f64 = 310.0;
    let tenths = || rows.iter().flat_map(|row| &row.1).map(|ratio| 10.0 * ratio);
    let first = tenths().fold(10.0, f64::min).floor();
    let last = tenths().fold(10.0, f64::max).ceil();
    let x = |tenths: f64| LEFT + (RIGHT - LEFT) * (tenths - first) / (last - first);
    let y = |share: f64| BOTTOM - (BOTTOM - TITLE_HEIGHT) * share;
    let stroke = |path: String, colour: &str, width: f64| {
        format!("<path d=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\"/>\n")
    };

    let mut svg = stroke(
        format!("M{:.1} {TITLE_HEIGHT}V{BOTTOM}", x(10.0)),
        "#777",
        1.0,
    );
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        svg += &stroke(format!("M{LEFT} {:.1}H{RIGHT}", y(share)), "#ddd", 1.0);
        svg += &text(LEFT - 8.0, y(share) + 4.0, "end", share);
    }
    for tick in (first as u32..=last as u32).map(f64::from) {
        svg += &text(x(tick), BOTTOM + 20.0, "middle", tick / 10.0);
    }
    svg += &text(LEFT.midpoint(RIGHT), BOTTOM + 42.0, "middle", axis);
    let colours = [Stack::Reverso, Stack::Quiche].map(colour);
    for (index, ((label, ratios), colour)) in rows.iter().zip(colours).enumerate() {
        let mut sorted = ratios.clone();
        sorted.sort_by(f64::total_cmp);
        let steps = sorted.iter().zip(1..).map(|(ratio, rank)| {
            let share = f64::from(rank) / sorted.len() as f64;
            format!("H{:.1}V{:.1}", x(10.0 * ratio), y(share))
        });
        let (steps, key_y) = (steps.collect::<String>(), 58.0 + 22.0 * index as f64);
        svg += &stroke(
            format!("M{LEFT} {BOTTOM}{steps}M562 {key_y}h20"),
            colour,
            2.5,
        );
        svg += &text(588.0, key_y + 4.0, "start", label);
    }
    page(title, BOTTOM + 56.0, &svg)
}

/// A round number that divides `largest` into at most six parts.
fn grid_step(largest: f64) -> f64 {
    let power = 10f64.powf((largest / 6.0).log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
    (steps.find(|step| largest / step <= 6.0)).unwrap_or(10.0 * power)
}

/// From a palette that colour-blind readers can tell apart.
fn colour(stack: Stack) -> &'static str {
    match stack {
        Stack::Reverso => "#0072b2",
        Stack::V1 => "#56b4e9",
        Stack::Quiche => "#e69f00",
        Stack::Quiceh => "#d55e00",
        Stack::Quinn => "#009e73",
        Stack::QuinnRing => "#cc79a7",
        Stack::BareAwsLc => "#777",
        _ => "#b5b5b5",
    }
}

fn text(x: f64, y: f64, anchor: &str, content: impl std::fmt::Display) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{content}</text>\n")
}

/// White behind, so that it reads on a dark page too.
fn page(title: &str, height: f64, content: &str) -> String {
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="26" font-size="15" font-weight="bold">{title}</text>
{content}</svg>
"##
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grids_fall_on_round_numbers() {
        assert_eq!(
            [100.0, 2900.0, 3100.0].map(grid_step),
            [20.0, 500.0, 1000.0]
        );
    }
}
