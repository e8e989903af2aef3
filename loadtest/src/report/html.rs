//! The report as one web page that loads nothing else.

use super::Report;
use crate::plot::{Plot, Scale};
use crate::table::{Table, escape_html};

const HEAD: &str = include_str!("head.html");
const PERCENTILE: (&str, Scale) = ("percentile", Scale::Percentile);
const MILLISECONDS: (&str, Scale) = ("milliseconds", Scale::Log);
const SECONDS: (&str, Scale) = ("seconds from the start", Scale::Linear);

impl Report {
    pub fn to_html(&self) -> anyhow::Result<String> {
        let mut page = format!("{HEAD}<h1>Simmer load test</h1>\n");
        let class =
            if self.violations.is_empty() && !self.interrupted { "passed" } else { "failed" };
        for line in self.verdict() {
            page += &format!("<p class=\"{class}\">{}</p>\n", escape_html(&line));
        }
        page += "<dl>\n";
        let origin = [("Started", self.started_at.clone()), ("Version", self.version.clone())];
        for (name, value) in self.facts().into_iter().chain(origin) {
            page += &format!("<dt>{name}</dt><dd>{}</dd>\n", escape_html(&value));
        }
        page += "</dl>\n";
        page.extend(self.tables().iter().map(Table::to_html));
        for example in self.error_examples() {
            page += &format!("<p><samp>{}</samp></p>\n", escape_html(&example));
        }
        for (title, plot) in self.plots().iter().filter(|(_, plot)| !plot.is_empty()) {
            page += &format!("<h2>{title}</h2>\n{}\n", plot.to_svg()?);
        }
        if self.pools.is_empty() {
            page += "<p>No pool depth was recorded. It takes a warm pool and an admin key.</p>\n";
        }
        Ok(page + "</html>\n")
    }

    fn plots(&self) -> [(&'static str, Plot); 6] {
        let run = &self.measurement;

        let mut latency = Plot::new(PERCENTILE, MILLISECONDS);
        let mut activation = Plot::new(PERCENTILE, MILLISECONDS);
        for (source, times) in &run.latency_by_source {
            latency.line(source, times.curve.iter().copied());
        }
        // With one source, the overall curve would only hide it.
        if let Some(all) = run.latency.as_ref().filter(|_| run.latency_by_source.len() != 1) {
            latency.line("all", all.curve.iter().copied());
        }
        for (source, times) in &run.activation_by_source {
            activation.line(source, times.curve.iter().copied());
        }

        let intervals = || run.timeline.iter();
        let mut timeline = Plot::new(SECONDS, MILLISECONDS);
        timeline
            .line("p50", intervals().filter_map(|i| Some((i.at_s, i.p50_ms?))))
            .line("p99", intervals().filter_map(|i| Some((i.at_s, i.p99_ms?))));
        let mut rates = Plot::new(SECONDS, ("requests per second", Scale::Linear));
        rates
            .line("ok", intervals().map(|i| (i.at_s, i.ok_per_s)))
            .line("failed", intervals().map(|i| (i.at_s, i.errors_per_s)));

        let mut depth = Plot::new(SECONDS, ("sandboxes", Scale::Linear));
        for (template, samples) in &self.pools {
            depth
                .line(
                    &format!("{template} ready"),
                    samples.iter().map(|s| (s.at_s, s.ready as f64)),
                )
                .line(
                    &format!("{template} target"),
                    samples.iter().map(|s| (s.at_s, s.target as f64)),
                );
        }

        let mut trials: Vec<_> = self.search.iter().flat_map(|search| &search.trials).collect();
        trials.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        let mut search = Plot::new(("requests per second", Scale::Linear), MILLISECONDS);
        search
            .line("p50", trials.iter().filter_map(|trial| Some((trial.rate, trial.p50_ms?))))
            .line("p99", trials.iter().filter_map(|trial| Some((trial.rate, trial.p99_ms?))));

        [
            ("Latency by percentile", latency),
            ("Activation time by percentile", activation),
            ("Latency over time", timeline),
            ("Requests over time", rates),
            ("Pool depth", depth),
            ("Latency by offered rate", search),
        ]
    }
}
