//! The page's charts, as SVG. They hold only numbers and our own words.

use crate::report::Report;
use crate::samples::Sides;

const WIDTH: f64 = 720.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 36.0;
/// The height under the axis, for its numbers and its name.
const FOOT: f64 = 44.0;

const NATIVE: &str = "#0969da";
const VM: &str = "#d1570d";
const INK: &str = "#57606a";
const GRID: &str = "#e4e8ec";

/// llama-server's default batch size for a prompt, in tokens.
const BATCH: f64 = 512.0;

/// A chart of speed against the tokens that one pass over the weights yields, both on logarithmic axes.
pub fn roofline(report: &Report) -> String {
    let (conditions, speeds, bandwidth) = (&report.conditions, &report.speeds, &report.bandwidth);
    let work = &conditions.workload;
    let streams = f64::from(work.clients.min(conditions.parallel.unwrap_or(u16::MAX)));
    let per_pass = |part| match part {
        "decode" => streams,
        _ => f64::from(work.prompt_tokens).min(BATCH),
    };
    let counted = bandwidth.bytes_per_token.map(|bytes| bytes * streams);
    let bytes = counted.or(conditions.model_bytes.map(|bytes| bytes as f64));
    let passes_per_s = bytes.map(|bytes| bandwidth.probe.bytes_per_s / bytes);
    let passes_per_s = passes_per_s.filter(|rate| rate.is_normal());
    let ceiling = speeds
        .prompt
        .as_ref()
        .map(|p| p.vm_tok_s.max(p.native_tok_s.unwrap_or(0.0)));

    let heights = speeds
        .parts()
        .flat_map(|(_, speed)| [speed.native_tok_s, Some(speed.vm_tok_s)])
        .chain([passes_per_s.map(|rate| rate * streams)]);
    let (low, high) = extent(heights.flatten());
    let (low, high) = (low / 2.5, high * 2.5);
    let (left, right) = (0.5, 2.0 * BATCH);
    let mut chart = Chart::new(380.0, f64::ln, [left, right], [low, high]);
    let decades = (-3..9).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power)));
    chart.grid((0..=5).map(|power| 4_f64.powi(power)), decades);
    chart.frame(
        "Tokens a second",
        "tokens for each pass over the weights",
        report.subject(),
    );

    if let Some(rate) = passes_per_s {
        let [from, to] = [left.max(low / rate), right.min(high / rate)].map(|x| (x, x * rate));
        chart.line(from, to, INK, "none");
        let mut label = format!("memory: {:.1} GB/s", bandwidth.probe.bytes_per_s / 1e9);
        if counted.is_none() {
            label += ", by the model's size";
        }
        let (x, y) = chart.at(to);
        chart.text((x + 6.0, y + 14.0), "start", &label);
    }
    if let Some(ceiling) = ceiling {
        let ridge = passes_per_s.map_or(left, |rate| (ceiling / rate).clamp(left, right));
        chart.line((ridge, ceiling), (right, ceiling), INK, "5 4");
        let (x, y) = chart.at((right, ceiling));
        chart.text((x, y - 14.0), "end", "arithmetic: the faster prompt");
    }
    for (part, speed) in speeds.parts() {
        let (x, mut lowest) = (per_pass(part), speed.vm_tok_s);
        if let Some(native) = speed.native_tok_s {
            chart.sample(x, native, Chart::native);
            lowest = lowest.min(native);
        }
        chart.sample(x, speed.vm_tok_s, Chart::vm);
        let (x, y) = chart.at((x, lowest));
        chart.text((x, y + 22.0), "middle", part);
    }
    chart.finish()
}

/// A chart of each round's samples, on an axis from zero, so that noise looks no larger than it is.
pub fn samples(label: &str, subject: &str, values: &Sides<Vec<f64>>) -> String {
    let (_, high) = extent(values.native.iter().chain(&values.vm).copied());
    let rounds = values.vm.len();
    let mut chart = Chart::new(230.0, |x| x, [0.5, rounds as f64 + 0.5], [0.0, high * 1.15]);
    let decade = 10_f64.powf((high / 5.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|step| step * decade);
    let step = steps
        .into_iter()
        .find(|step| high / step <= 5.0)
        .unwrap_or(10.0 * decade);
    let numbered = (1..=rounds)
        .step_by(rounds.div_ceil(20))
        .map(|round| round as f64);
    chart.grid(numbered, (0..=6).map(|index| f64::from(index) * step));
    chart.frame(label, "round", subject);
    for (round, &value) in (1..).zip(&values.native) {
        chart.sample(round.into(), value, Chart::native);
    }
    for (round, &value) in (1..).zip(&values.vm) {
        chart.sample(round.into(), value, Chart::vm);
    }
    chart.finish()
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(low, high), value| {
        (low.min(value), high.max(value))
    })
}

type Point = (f64, f64);

struct Chart {
    height: f64,
    scale: fn(f64) -> f64,
    x: [f64; 2],
    y: [f64; 2],
    body: String,
}

impl Chart {
    fn new(height: f64, scale: fn(f64) -> f64, x: [f64; 2], y: [f64; 2]) -> Self {
        Self {
            height,
            scale,
            x,
            y,
            body: String::new(),
        }
    }

    /// Converts a point from values to pixels.
    fn at(&self, (x, y): Point) -> Point {
        let along = |value, ends: [f64; 2]| {
            let [low, high] = ends.map(self.scale);
            ((self.scale)(value) - low) / (high - low)
        };
        let bottom = self.height - FOOT;
        (
            LEFT + along(x, self.x) * (RIGHT - LEFT),
            bottom - along(y, self.y) * (bottom - TOP),
        )
    }

    fn grid(&mut self, xs: impl Iterator<Item = f64>, ys: impl Iterator<Item = f64>) {
        let ([left, right], [low, high]) = (self.x, self.y);
        let number = |value: f64| ((value * 1e6).round() / 1e6).to_string();
        for x in xs {
            self.line((x, low), (x, high), GRID, "none");
            let (across, down) = self.at((x, low));
            self.text((across, down + 16.0), "middle", &number(x));
        }
        for y in ys.filter(|y| (low..=high).contains(y)) {
            self.line((left, y), (right, y), GRID, "none");
            let (across, down) = self.at((left, y));
            self.text((across - 8.0, down + 4.0), "end", &number(y));
        }
    }

    /// Draws the title, the name of the horizontal axis, and the legend.
    fn frame(&mut self, title: &str, axis: &str, subject: &str) {
        self.body += &format!("<title>{title}</title>\n");
        self.text((LEFT, 20.0), "start", title);
        self.text((LEFT.midpoint(RIGHT), self.height - 10.0), "middle", axis);
        self.native((RIGHT - 150.0, 16.0), "native");
        self.text((RIGHT - 138.0, 20.0), "start", "Native");
        self.vm((RIGHT - 70.0, 16.0), subject);
        self.text((RIGHT - 60.0, 20.0), "start", subject);
    }

    /// Draws a line between values. All else is placed in pixels.
    fn line(&mut self, from: Point, to: Point, colour: &str, dashes: &str) {
        let ((x1, y1), (x2, y2)) = (self.at(from), self.at(to));
        self.body += &format!(
            "<path d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\" stroke=\"{colour}\" stroke-dasharray=\"{dashes}\"/>\n"
        );
    }

    fn text(&mut self, (x, y): Point, anchor: &str, text: &str) {
        self.body +=
            &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>\n");
    }

    /// Draws a value with one side's `marker`, and with the value as its tooltip.
    fn sample(&mut self, x: f64, value: f64, marker: fn(&mut Self, Point, &str)) {
        marker(self, self.at((x, value)), &format!("{value:.2}"));
    }

    /// Draws a ring, in which the other side's dot still shows when the two values are equal.
    fn native(&mut self, at: Point, tip: &str) {
        let look = format!("r=\"7\" fill=\"#fff\" stroke=\"{NATIVE}\" stroke-width=\"2\"");
        self.circle(at, &look, tip);
    }

    fn vm(&mut self, at: Point, tip: &str) {
        self.circle(at, &format!("r=\"4\" fill=\"{VM}\""), tip);
    }

    fn circle(&mut self, (x, y): Point, look: &str, tip: &str) {
        self.body +=
            &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" {look}><title>{tip}</title></circle>\n");
    }

    fn finish(self) -> String {
        let Self { height, body, .. } = self;
        format!(
            "<svg role=\"img\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
             font-family=\"sans-serif\" font-size=\"12\" fill=\"{INK}\">\n{body}</svg>\n"
        )
    }
}
