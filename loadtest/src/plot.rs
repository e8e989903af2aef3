//! Line plots as SVG.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

const SIZE: (u32, u32) = (880, 320);
/// The Okabe-Ito palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

#[derive(Debug, Clone, Copy)]
pub enum Scale {
    /// Starts at zero.
    Linear,
    Log,
    /// This is for quantiles from 0 to 1: p90, p99 and p99.9 are evenly spaced.
    Percentile,
}

#[derive(Debug, Clone)]
pub struct Plot {
    x: (String, Scale),
    y: (String, Scale),
    lines: Vec<(String, Vec<(f64, f64)>)>,
}

impl Plot {
    /// Takes each axis as its label and scale.
    pub fn new(x: (&str, Scale), y: (&str, Scale)) -> Self {
        Self { x: (x.0.into(), x.1), y: (y.0.into(), y.1), lines: Vec::new() }
    }

    /// Adds a line, less the points that its scales cannot show, such as zero on a log scale.
    pub fn line(&mut self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> &mut Self {
        let shown =
            |&(x, y): &(f64, f64)| (self.x.1.position(x) + self.y.1.position(y)).is_finite();
        let points: Vec<_> = points.into_iter().filter(shown).collect();
        if !points.is_empty() {
            self.lines.push((crate::table::printable(name), points));
        }
        self
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn to_svg(&self) -> anyhow::Result<String> {
        let mut svg = String::new();
        self.draw(&SVGBackend::with_string(&mut svg, SIZE).into_drawing_area())?;
        Ok(svg)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, plotters::coord::Shift>) -> anyhow::Result<()> {
        area.fill(&WHITE)?;
        // The legend gets a column of its own, where it cannot hide data.
        let (canvas, legend) = area.split_horizontally(SIZE.0 - 170);
        let points = || self.lines.iter().flat_map(|(_, points)| points);
        let x = Axis::around(self.x.1, points().map(|point| point.0), 1.0);
        let y = Axis::around(self.y.1, points().map(|point| point.1), 1.1);
        let mut chart = ChartBuilder::on(&canvas)
            .margin(14)
            .margin_right(24)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(x, y)?;
        let font = ("sans-serif", 15).into_font();
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(font.clone())
            .x_desc(&self.x.0)
            .y_desc(&self.y.0)
            .x_label_formatter(&|value| self.x.1.label(*value))
            .y_label_formatter(&|value| self.y.1.label(*value))
            .draw()?;
        for (row, ((name, points), colour)) in
            (1..).zip(self.lines.iter().zip(COLOURS.iter().cycle()))
        {
            let style = colour.stroke_width(2);
            chart.draw_series(LineSeries::new(points.iter().copied(), style))?;
            if let [only] = points[..] {
                chart.draw_series([Circle::new(only, 3, colour.filled())])?;
            }
            legend.draw(&PathElement::new([(0, row * 20), (18, row * 20)], style))?;
            legend.draw(&Text::new(name.as_str(), (24, row * 20 - 5), font.clone()))?;
        }
        Ok(area.present()?)
    }
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Log => value.log10(),
            Self::Percentile => -(1.0 - value).log10(),
        }
    }

    fn label(self, value: f64) -> String {
        let short = |value: f64| (value * 1e6).round() / 1e6;
        match self {
            Self::Percentile => format!("p{}", short(value * 100.0)),
            Self::Linear | Self::Log => short(value).to_string(),
        }
    }
}

/// One coordinate type for all scales, so that a plot can choose them at run time.
struct Axis {
    scale: Scale,
    range: Range<f64>,
}

impl Axis {
    fn around(scale: Scale, values: impl Iterator<Item = f64> + Clone, headroom: f64) -> Self {
        let low = values.clone().reduce(f64::min).unwrap_or(1.0);
        let high = values.reduce(f64::max).unwrap_or(0.0);
        let range = match scale {
            Scale::Linear => 0.0..if high > 0.0 { high * headroom } else { 1.0 },
            Scale::Log => low / 1.6..high.max(low) * 1.6,
            Scale::Percentile => 0.0..high.max(0.9),
        };
        Self { scale, range }
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let [value, low, high] =
            [*value, self.range.start, self.range.end].map(|v| self.scale.position(v));
        from + ((value - low) / (high - low) * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let mut ticks: Vec<f64> = match self.scale {
            Scale::Linear => return RangedCoordf64::from(self.range()).key_points(hint),
            Scale::Log => {
                let wide = self.range.end / self.range.start > 1e4;
                let steps: &[f64] = if wide { &[1.0] } else { &[1.0, 2.0, 5.0] };
                (-6..10)
                    .flat_map(|power| steps.iter().map(move |s| s * 10f64.powi(power)))
                    .collect()
            }
            Scale::Percentile => {
                (0..9).map(|nines| 1.0 - 0.1f64.powi(nines)).chain([0.5]).collect()
            }
        };
        ticks.retain(|tick| (self.range.start..=self.range.end + 1e-12).contains(tick));
        ticks
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_stay_text_and_ticks_follow_the_scale() {
        let mut plot = Plot::new(("<x>", Scale::Percentile), ("ms", Scale::Log));
        let svg = plot.line("<script>&", [(0.0, 1.0), (0.999, 300.0)]).to_svg().unwrap();
        assert!(!svg.contains("<script>") && !svg.contains("<x>"));
        for text in ["&lt;script&gt;&amp;", "p50", "p99.9", "200"] {
            assert!(svg.lines().any(|line| line == text), "{text} is missing");
        }
    }

    #[test]
    fn data_with_no_spread_still_draws() {
        let mut plot = Plot::new(("s", Scale::Linear), ("ms", Scale::Log));
        assert!(plot.line("unplottable", [(1.0, 0.0), (f64::NAN, 1.0)]).is_empty());
        assert!(plot.to_svg().unwrap().contains("</svg>"));
        assert!(plot.line("one", [(0.0, 5.0)]).to_svg().unwrap().contains("<circle"));
    }
}
