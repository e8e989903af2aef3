//! Judging, on the template `host`, beside the same toolchains with no gateway.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::{Value, json};

use crate::bench::findings::{Bound, Findings};
use crate::bench::folder::succeed;
use crate::bench::gateway::Gateway;
use crate::bench::peers::{Peer, Peers};
use crate::bench::series::{Series, plan, steady};
use crate::bench::settings::Settings;
use crate::bench::{Bench, host};
use crate::outcome::Answer;
use crate::program::{Language, Program};
use crate::scenario::judging::expect_verdict;
use crate::schedule::Load;
use crate::table::Table;

const CASES: u64 = 300;
const PYTHON_SUM: &str = "import sys\nprint(int(sys.argv[1]) + int(sys.argv[2]))";
const CPP_SUM: &str = "#include <bits/stdc++.h>\nint main(int, char **v) { std::cout << atoi(v[1]) + atoi(v[2]) << '\\n'; }";
/// Each has a name, a language and code. Those that work do so until their own clock says, so that noise cancels out.
const MEASURED: [(&str, &str, &str); 4] = [
    ("Python, nothing", "python", "pass"),
    (
        "Python, 200 ms more and 100 MiB",
        "python",
        "import time\nend = time.process_time() + 0.2\nheld = b'x' * (100 << 20)\nwhile time.process_time() < end: pass",
    ),
    ("C++, nothing", "cpp", "#include <iostream>\nint main() {}"),
    (
        "C++, 200 ms and 100 MiB",
        "cpp",
        "#include <ctime>\n#include <vector>\nstd::vector<char> held(100 << 20, 1);\nint main() { while (clock() < 200000) {} }",
    ),
];
/// Alone, it takes a third of its limit.
const NEAR_ITS_LIMIT: &str = "import time\nend = time.process_time() + 0.05\nwhile time.process_time() < end: pass\nprint(1)";

fn median(mut all: Vec<f64>) -> f64 {
    all.sort_by(f64::total_cmp);
    all[all.len() / 2]
}

fn submission(language: &str, code: &str, cases: Value) -> Value {
    json!({"template": "host", "language": language, "code": code, "cases": cases})
}

fn sums(language: &str, code: &str, count: u64) -> Value {
    let case = |n: u64| json!({"args": [n.to_string(), "7"], "stdin": format!("{n}\n"), "expected": (n + 7).to_string()});
    submission(language, code, (0..count).map(case).collect())
}

struct Trial<'a> {
    bench: &'a Bench,
    gateway: Gateway,
    peers: Peers,
}

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let gateway = bench.gateway(Settings { pools_host: true, ..Settings::pool(0) }).await?;
    let trial =
        Trial { bench, gateway, peers: Peers { rootfs: "/".into(), ..bench.peers.clone() } };
    trial.rates(found).await?;
    trial.cache(found).await?;
    trial.figures(found).await?;
    trial.verdicts(found).await
}

impl Trial<'_> {
    /// Gives a file that runs `code` with no gateway.
    fn prepare(&self, language: &str, code: &str) -> anyhow::Result<PathBuf> {
        let program = self.peers.scratch.join(format!("program-{:x}", rand::random::<u64>()));
        let source = program.with_extension(language);
        fs::write(&source, code)?;
        if language == "python" {
            return Ok(source);
        }
        let compiler = if language == "c" { "gcc" } else { "g++" };
        succeed(Command::new(compiler).args(["-O2", "-pthread", "-o"]).args([&program, &source]))
            .map(|()| program)
    }

    async fn seconds(&self, body: &Value) -> anyhow::Result<f64> {
        let start = Instant::now();
        expect_verdict(&self.gateway.client, body, "accepted").await?;
        Ok(start.elapsed().as_secs_f64())
    }

    async fn rates(&self, found: &mut Findings) -> anyhow::Result<()> {
        let (binary, all) =
            (self.prepare("cpp", CPP_SUM)?.to_string_lossy().into_owned(), 4 * host::cores());
        let mut table = Table::new(["Cases a second", "Simmer", "the other"]);
        for (name, language, peer, clients, lead) in [
            ("C++, beside one bubblewrap after another", Language::Cpp, Peer::Bubblewrap, 1, 2.0),
            ("C++, beside as many bubblewraps at once", Language::Cpp, Peer::Bubblewrap, all, 2.0),
            // This is last, since the pool goes on starting Pythons for a while after it.
            (
                "Python, beside one python3 after another",
                Language::Python,
                Peer::Unsandboxed,
                1,
                4.0,
            ),
        ] {
            let body = sums(
                language.name(),
                if language == Language::Cpp { CPP_SUM } else { PYTHON_SUM },
                CASES,
            );
            let (mut ours, mut theirs, mut series) = (Vec::new(), Vec::new(), Series::default());
            self.seconds(&body).await?;
            for _ in 0..self.bench.args.size(5, 1) {
                self.gateway.settle(&self.bench.pace).await?;
                let start = Instant::now();
                self.seconds(&body).await?;
                self.gateway.refilled(&self.bench.pace).await?;
                ours.push(CASES as f64 / start.elapsed().as_secs_f64());
                self.gateway.settle(&self.bench.pace).await?;
                let binary = binary.clone();
                let job = move |n: u64, _| {
                    let argv = match language {
                        Language::Cpp => [binary.clone(), n.to_string(), "7".into()],
                        _ => ["python3".into(), "-c".into(), format!("print({n} + 7)")],
                    };
                    (n < CASES).then(|| {
                        (
                            argv,
                            Program {
                                language,
                                code: String::new(),
                                expected: format!("{}\n", n + 7),
                            },
                        )
                    })
                };
                theirs.push(
                    CASES as f64
                        / self.peers.run_each(peer, clients, job, &mut series).await?.as_secs_f64(),
                );
            }
            found.keep(name, &series.finish());
            let (ours, theirs) = (median(ours), median(theirs));
            table.row([
                name.into(),
                found.figure(format!("{name}: ours"), ours),
                found.figure(format!("{name}: theirs"), theirs),
            ]);
            found.target(name, Some(ours / theirs), Bound::AtLeast(lead), "×");
        }
        found.note(format!(
            "One submission of {CASES} cases, in alternating rounds. The pool's refill counts."
        ));
        found.table(&table);
        Ok(())
    }

    async fn cache(&self, found: &mut Findings) -> anyhow::Result<()> {
        let (mut firsts, mut seconds) = (Vec::new(), Vec::new());
        for round in 0..self.bench.args.size(5, 1) {
            let body = sums("cpp", &format!("{CPP_SUM} // {round}"), 10);
            firsts.push(self.seconds(&body).await? * 1e3);
            seconds.push(self.seconds(&body).await? * 1e3);
        }
        let (first, again) = (median(firsts), median(seconds));
        let shown = [("first", first), ("again", again)]
            .map(|(name, ms)| found.figure(format!("C++ submission, {name}, ms"), ms));
        found.note(format!(
            "A C++ submission of 10 cases took {} ms, and {} ms the next time.",
            shown[0], shown[1]
        ));
        found.target(
            "The same C++ submission again",
            Some(100.0 * again / first),
            Bound::Below(5.0),
            "%",
        );
        Ok(())
    }

    async fn figures(&self, found: &mut Findings) -> anyhow::Result<()> {
        let meter = self.prepare("c", include_str!("judging_meter.c"))?;
        let outside = |language: &str, program: &PathBuf| -> anyhow::Result<[f64; 2]> {
            let output = Command::new(&meter)
                .args((language == "python").then_some("/usr/bin/python3"))
                .arg(program)
                .output()?;
            let text = String::from_utf8(output.stdout)?;
            let (us, kib) =
                text.trim().split_once(' ').context("a program failed outside the sandbox")?;
            Ok([us.parse::<f64>()? / 1e3, kib.parse::<f64>()? / 1024.0])
        };
        let (mut table, mut bare_python) =
            (Table::new(["", "CPU ms", "outside", "peak MiB", "outside"]), None);
        for (name, language, code) in MEASURED {
            let (program, body, mut rounds) = (
                self.prepare(language, code)?,
                submission(language, code, json!([{}])),
                Vec::new(),
            );
            for _ in 0..self.bench.args.size(11, 3) {
                self.gateway.settle(&self.bench.pace).await?;
                let usage = &expect_verdict(&self.gateway.client, &body, "accepted").await?["cases"]
                    [0]["usage"];
                let number = |field: &str| usage[field].as_f64().context("a case has no usage");
                let [cpu, memory] = outside(language, &program)?;
                rounds.push([number("cpu_ms")?, cpu, number("peak_memory_kib")? / 1024.0, memory]);
            }
            let [cpu, mut their_cpu, memory, their_memory] =
                [0, 1, 2, 3].map(|at| median(rounds.iter().map(|it| it[at]).collect()));
            if language == "python" {
                their_cpu -= *bare_python.get_or_insert(their_cpu);
            }
            let cells = [
                ("CPU", cpu),
                ("CPU outside", their_cpu),
                ("peak", memory),
                ("peak outside", their_memory),
            ];
            table.row(
                std::iter::once(name.to_owned()).chain(
                    cells.map(|(what, value)| found.figure(format!("{name}: {what}"), value)),
                ),
            );
            for (what, ours, theirs, least, unit) in [
                ("CPU time", cpu, their_cpu, 5.0, " ms"),
                ("peak memory", memory, their_memory, 2.0, " MiB"),
            ] {
                found.target(
                    format!("{name}: {what} is off by"),
                    Some((ours - theirs).abs()),
                    Bound::AtMost(f64::max(least, theirs * 0.05)),
                    unit,
                );
            }
        }
        found.note("Outside is what `wait4` counts. For Python's CPU time that is less the interpreter's start, which a waiting one is not charged.");
        found.table(&table);
        Ok(())
    }

    async fn verdicts(&self, found: &mut Findings) -> anyhow::Result<()> {
        let mut body = submission("python", NEAR_ITS_LIMIT, json!([{"expected": "1"}]));
        body["timeout_s"] = 0.15.into();
        let mut sleeper = body.clone();
        sleeper["code"] = "import time\ntime.sleep(0.45)".into();
        let (client, bodies) =
            (self.gateway.client.clone(), Arc::new([(body, "accepted"), (sleeper, "time_limit")]));
        let judge = move |serial: u64| {
            let (client, bodies) = (client.clone(), bodies.clone());
            async move {
                let (body, verdict) = &bodies[usize::from(serial % 10 == 9)];
                expect_verdict(&client, body, verdict).await.map(|_| Answer::default())
            }
        };
        let (mut calm, mut flood, time) =
            (Series::default(), Series::default(), Duration::from_secs(self.bench.args.size(4, 1)));
        calm.drive(
            &self.bench.pace,
            plan(Load::Closed { clients: 4 * host::cores() }, time, u64::MAX),
            judge.clone(),
        )
        .await?;
        let calm = calm.finish();
        flood
            .drive(&self.bench.pace, plan(steady(5.0 * calm.goodput()), time, u64::MAX), judge)
            .await?;
        let flood = flood.finish();
        let rate = found.figure("sustained submissions a second", calm.goodput());
        found.note(format!(
            "{} submissions came at 5 times the sustained {rate} a second. Nine in ten need a third of their time limit, and one sleeps past it.",
            flood.requests
        ));
        found.keep("verdicts at the sustained load", &calm);
        found.keep("verdicts at 5 times that", &flood);
        found.target(
            "Verdicts that changed under load",
            Some(flood.failed() as f64),
            Bound::AtMost(0.0),
            "",
        );
        Ok(())
    }
}
