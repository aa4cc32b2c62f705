//! Line charts as SVG. They have no background, and their colours show on both light and dark pages.

use std::fmt::{self, Formatter};

use super::figure::figure;

const LEFT: f64 = 64.0;
const RIGHT: f64 = 540.0;
const TOP: f64 = 68.0;
const BOTTOM: f64 = 348.0;
const GREY: &str = "#78818c";
const COLOURS: [&str; 3] = ["#1f86e0", "#d9622b", "#a066d3"];
/// With these, lines differ by more than their colour.
const DASHES: [&str; 3] = ["none", "none", "6 5"];
const LABEL_HEIGHT: f64 = 34.0;

/// A line chart. Its texts are the program's own, and need no escaping.
pub(super) struct LineChart {
    pub(super) title: &'static str,
    pub(super) subtitle: String,
    pub(super) x_axis: &'static str,
    pub(super) unit: &'static str,
    pub(super) is_logarithmic: bool,
    pub(super) lines: Vec<ChartLine>,
}

pub(super) struct ChartLine {
    pub(super) name: &'static str,
    pub(super) points: Vec<(f64, f64)>,
}

/// One axis of a chart. Its first and last ticks are its ends.
struct ChartAxis {
    ticks: Vec<f64>,
    is_logarithmic: bool,
    ends: (f64, f64),
}

impl ChartAxis {
    fn new(values: impl Iterator<Item = f64>, is_logarithmic: bool, ends: (f64, f64)) -> Self {
        let range = values.fold(None, |range, value| {
            let (least, most) = range.unwrap_or((value, value));
            Some((value.min(least), value.max(most)))
        });
        let (least, most) = range.unwrap_or((1.0, 1.0));
        let ticks = if is_logarithmic {
            let first = least.log10().floor() as i32;
            let last = (most.log10().ceil() as i32).max(first + 1);
            (first..=last).map(|power| 10_f64.powi(power)).collect()
        } else {
            let most = most.max(1e-3);
            let unit = 10_f64.powf((most / 5.0).log10().floor());
            let step = [1.0, 2.0, 5.0].map(|times| times * unit).into_iter().find(|step| most / step <= 6.0);
            let step = step.unwrap_or(10.0 * unit);
            (0..=(most / step).ceil() as u32).map(|count| f64::from(count) * step).collect()
        };
        Self { ticks, is_logarithmic, ends }
    }

    fn place(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.log10() } else { value };
        let first = scale(self.ticks[0]);
        let last = scale(self.ticks[self.ticks.len() - 1]);
        self.ends.0 + (self.ends.1 - self.ends.0) * (scale(value) - first) / (last - first)
    }
}

impl LineChart {
    fn points(&self, line: &ChartLine) -> Vec<(f64, f64)> {
        let can_show = |value: f64| value.is_finite() && (value > 0.0 || !self.is_logarithmic);
        line.points.iter().copied().filter(|&(x, y)| can_show(x) && can_show(y)).collect()
    }

    fn frame(&self, f: &mut Formatter, x_axis: &ChartAxis, y_axis: &ChartAxis) -> fmt::Result {
        let Self { title, subtitle, unit, .. } = self;
        writeln!(
            f,
            r#"<title>{title}</title><text x="12" y="26" font-size="18" font-weight="bold">{title} ({unit})</text>"#
        )?;
        writeln!(f, r#"<text x="12" y="46">{subtitle}</text>"#)?;
        for &tick in &y_axis.ticks {
            let y = y_axis.place(tick);
            let label = figure(Some(tick));
            writeln!(f, r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{GREY}" stroke-opacity=".3"/>"#)?;
            writeln!(f, r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#, LEFT - 10.0, y + 4.0)?;
        }
        for &tick in &x_axis.ticks {
            let x = x_axis.place(tick);
            let label = figure(Some(tick));
            writeln!(f, r#"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="{GREY}" stroke-opacity=".15"/>"#)?;
            writeln!(f, r#"<text x="{x:.1}" y="{}" text-anchor="middle">{label}</text>"#, BOTTOM + 20.0)?;
        }
        writeln!(
            f,
            r#"<text x="{}" y="{}" text-anchor="middle">{}</text>"#,
            (LEFT + RIGHT) / 2.0,
            BOTTOM + 42.0,
            self.x_axis
        )
    }
}

impl fmt::Display for LineChart {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let all: Vec<_> = self.lines.iter().flat_map(|line| self.points(line)).collect();
        let x_axis = ChartAxis::new(all.iter().map(|point| point.0), self.is_logarithmic, (LEFT, RIGHT));
        let y_axis = ChartAxis::new(all.iter().map(|point| point.1), self.is_logarithmic, (BOTTOM, TOP));
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="404" viewBox="0 0 720 404" role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{GREY}">"#
        )?;
        self.frame(f, &x_axis, &y_axis)?;
        let mut labels = Vec::new();
        for ((line, colour), dashes) in self.lines.iter().zip(COLOURS).zip(DASHES) {
            let points = self.points(line);
            let places: Vec<_> = points.iter().map(|&(x, y)| (x_axis.place(x), y_axis.place(y))).collect();
            let path = Vec::from_iter(places.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ");
            writeln!(
                f,
                r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5" stroke-linejoin="round" stroke-dasharray="{dashes}"/>"#
            )?;
            for (x, y) in places.iter().filter(|_| self.is_logarithmic) {
                writeln!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#)?;
            }
            labels.extend(points.last().map(|&last| (y_axis.place(last.1), last, line.name, colour)));
        }
        // Each line is named beside its last height, or as near as the others allow.
        labels.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut free = TOP;
        let x = RIGHT + 16.0;
        for (left, (height, (at, value), name, colour)) in (0..labels.len() as u32).rev().zip(labels) {
            let y = height.min(BOTTOM - LABEL_HEIGHT * f64::from(left)).max(free);
            let at = if self.is_logarithmic { format!(" at {}", figure(Some(at))) } else { String::new() };
            writeln!(f, r#"<text x="{x}" y="{y:.1}" fill="{colour}" font-weight="bold">{name}</text>"#)?;
            writeln!(f, r#"<text x="{x}" y="{:.1}">{} {}{at}</text>"#, y + 15.0, figure(Some(value)), self.unit)?;
            free = y + LABEL_HEIGHT;
        }
        writeln!(f, "</svg>")
    }
}

#[test]
fn any_points_give_finite_coordinates_and_a_decade_is_a_fixed_length() {
    let draw = |is_logarithmic, points: &[_]| {
        let lines = vec![ChartLine { name: "Eyrie", points: points.into() }];
        LineChart { title: "T", subtitle: String::new(), x_axis: "Slots", unit: "s", is_logarithmic, lines }.to_string()
    };
    for points in [&[][..], &[(0.0, 0.0)], &[(10.0, 1.0)], &[(5.0, f64::NAN), (6.0, -1.0)]] {
        for svg in [draw(true, points), draw(false, points)] {
            assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
        }
    }
    assert!(draw(true, &[(1.0, 0.1), (10.0, 1.0), (100.0, 10.0)]).contains("64.0,348.0 302.0,208.0 540.0,68.0"));
}
