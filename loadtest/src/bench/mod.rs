//! `simmer loadtest bench`: gateways of its own, measured beside peers and against targets.

mod args;
mod bucket;
mod builds;
mod findings;
mod folder;
mod gateway;
mod host;
mod internet;
mod pace;
mod peers;
mod postgres;
mod processes;
mod registry;
mod report;
mod sections;
mod series;
mod service;
mod settings;
mod site;
mod tenant;
mod workload;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::ensure;

pub use self::args::BenchArgs;
use self::findings::Findings;
use self::report::Report;
use self::site::Bench;

pub async fn run(args: &BenchArgs, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    args.validate()?;
    let mut report = Report::new(args)?;
    crate::print(out, &report.markdown)?;
    eprintln!("importing {}", args.rootfs.display());
    let mut bench = Bench::prepare(args.clone()).await?;

    for section in args.sections() {
        let (name, start) = (args::name(&section), Instant::now());
        eprintln!("measuring {name}");
        let mut findings = Findings::default();
        let result = section.run(&mut bench, &mut findings).await;
        findings.error = result.err().map(|error| format!("{error:#}"));
        findings.close();
        crate::print(out, &report.add(section, findings)?)?;
        if bench.pace.check().is_err() {
            return Ok(ExitCode::from(crate::INTERRUPTED));
        }
        eprintln!("{name} took {} s", start.elapsed().as_secs());
    }
    eprintln!("targets missed: {}; results are in {}", report.missed(), args.out.display());
    ensure!(report.is_complete(), "a section ended early");
    Ok(crate::exit_code(report.missed() == 0))
}
