//! The study's tables as one SVG drawing. All of its text is our own, and needs no escaping.

use super::table::Table;

const WIDTH: f64 = 760.0;
const ROW: f64 = 20.0;
const BARS_START: f64 = 200.0;
const LONGEST_BAR: f64 = 490.0;
/// The characters of a note that fit on a line.
const NOTE_WIDTH: usize = 110;

pub(super) fn draw(tables: &[Table], notes: &[String]) -> String {
    let (mut body, mut y) = (String::new(), 0.0);
    for table in tables {
        body += &panel(table, &mut y);
    }
    y += ROW / 2.0;
    for line in notes.iter().flat_map(|note| wrap(note)) {
        y += ROW;
        body += &format!("<text x=\"12\" y=\"{y}\">{line}</text>\n");
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" viewBox=\"0 0 {WIDTH} {}\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n\
         <title>What cryptography costs</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n",
        y + ROW
    )
}

/// A bar for each median, with a whisker for its interval. Moves `y` past them.
fn panel(table: &Table, y: &mut f64) -> String {
    let values = || table.lines.iter().map(|line| line.value);
    let floor = values().map(|it| it.low).fold(f64::MAX, f64::min) / 2.0;
    let scale = |value: f64| match table.is_logarithmic {
        true => (value / floor).ln(),
        false => value,
    };
    let longest = scale(values().map(|it| it.high).fold(0.0, f64::max));
    let length = |value| LONGEST_BAR * scale(value) / longest;

    *y += 1.5 * ROW;
    let mut svg = format!(
        "<text x=\"12\" y=\"{y}\" font-size=\"14\" font-weight=\"bold\">{}</text>\n\
         <text x=\"12\" y=\"{}\" fill=\"#666\">{}</text>\n",
        table.title,
        *y + 16.0,
        table.measure
    );
    *y += ROW;
    for line in &table.lines {
        *y += ROW;
        let (label, median) = (&line.label, line.value.median);
        let [low, high] = [line.value.low, line.value.high].map(|it| BARS_START + length(it));
        svg += &format!(
            "<g transform=\"translate(0 {y})\"><text x=\"{}\" text-anchor=\"end\">{label}</text>\
             <rect x=\"{BARS_START}\" y=\"-11\" width=\"{:.1}\" height=\"14\" fill=\"#56b4e9\"/>\
             <path d=\"M{low:.1} -4H{high:.1}\" stroke=\"#222\"/>\
             <text x=\"{:.1}\">{median:.2}</text></g>\n",
            BARS_START - 8.0,
            length(median),
            high + 6.0,
        );
    }
    svg
}

fn wrap(note: &str) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in note.split_inclusive(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() <= NOTE_WIDTH => *line += word,
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}
