//! Bar charts, in SVG.

use crate::stack::{Kind, Stack};
use crate::summary::Median;

const WIDTH: usize = 720;
const ROW: usize = 26;
const TITLE_HEIGHT: usize = 44;
/// Where the bars start, and how long the longest is.
const LEFT: f64 = 190.0;
const LONGEST: f64 = 460.0;

/// One bar for each median, with a whisker for its interval.
pub fn bars(title: &str, rows: &[(Stack, Median)]) -> String {
    let height = TITLE_HEIGHT + rows.len() * ROW + 12;
    let largest = rows.iter().map(|(_, row)| row.high).fold(0.0, f64::max);
    let digits = usize::from(largest < 100.0);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="26" font-size="15" font-weight="bold">{title}</text>
"##
    );
    for (index, (stack, median)) in rows.iter().enumerate() {
        let top = TITLE_HEIGHT + index * ROW;
        let (middle, baseline, label_end) = (top + 9, top + 14, LEFT - 8.0);
        let x = |value: f64| LEFT + LONGEST * value / largest;
        let (value, low, high) = (median.value, x(median.low), x(median.high));
        let (len, value_start) = (x(value) - LEFT, high + 6.0);
        let colour = match stack.kind() {
            Kind::Ebbtide => "#1a7fb8",
            Kind::Rival => "#e09a3e",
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
    svg + "</svg>\n"
}
