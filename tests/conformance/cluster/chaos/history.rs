//! One tenant's appends, and what they allow. Append number N writes the line N and reads the file.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use humantime::format_rfc3339_millis as shown;

use crate::cluster::support::time;
use crate::harness::Reply;

pub struct Append {
    sent: SystemTime,
    ended: SystemTime,
    /// The whole file, if the append was acknowledged. If not, it may or may not have happened.
    file: Option<Vec<usize>>,
    recovered_from: Option<SystemTime>,
    summary: String,
}

impl Append {
    pub fn new(sent: SystemTime, reply: Option<Reply>) -> Self {
        let (ended, summary) = (SystemTime::now(), "no reply".into());
        let mut append = Self { sent, ended, file: None, recovered_from: None, summary };
        let Some(reply) = reply else { return append };
        assert!(matches!(reply.status, 200 | 409 | 502 | 503), "at {}: {reply}", shown(ended));
        let body = reply.json();
        if reply.status == 200 {
            assert_eq!(body["exit_code"], 0, "at {}: {reply}", shown(ended));
            let lines = body["stdout"].as_str().unwrap().lines().map(str::parse);
            let file: Result<_, _> = lines.collect();
            append.file = Some(file.unwrap_or_else(|_| panic!("a damaged file: {reply}")));
            append.recovered_from = time(&body["activation"]["recovered_from"]);
        }
        let detail = if reply.status == 200 { &body["activation"] } else { &body["error"] };
        let host = reply.headers.get("x-simmer-host");
        append.summary = format!("{} from {host:?}: {detail}", reply.status);
        append
    }
}

/// A recovery that the audit log has.
pub struct Report {
    pub at: SystemTime,
    pub from: SystemTime,
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "recovered at {} from {}", shown(self.at), shown(self.from))
    }
}

#[derive(Default)]
pub struct History(Vec<Append>);

impl History {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, append: Append) {
        self.0.push(append);
    }

    pub fn acknowledged(&self) -> usize {
        self.0.iter().filter(|append| append.file.is_some()).count()
    }

    pub fn has_acknowledged_from(&self, line: usize) -> bool {
        self.0.iter().skip(line).any(|append| append.file.is_some())
    }

    fn excerpt(&self, first: usize, last: usize) -> String {
        let appends = self.0.iter().enumerate().take(last + 1).skip(first);
        let show = |(line, it): (usize, &Append)| {
            format!("{line}: {} to {}: {}\n", shown(it.sent), shown(it.ended), it.summary)
        };
        appends.map(show).collect()
    }

    /// Compares each reading of the file with the last. Returns how many acknowledged lines were
    /// lost, all of them with notice and within the bound.
    pub fn judge(&self, reports: &[Report], max_loss: Duration) -> Result<usize, String> {
        let (mut earlier, mut gone, mut total) = (BTreeSet::new(), BTreeSet::new(), 0);
        let mut last = 0;
        for (line, append) in self.0.iter().enumerate() {
            let Some(file) = &append.file else { continue };
            let require = |holds: bool, fault: &str| match holds {
                true => Ok(()),
                false => Err(format!("{fault}, in {file:?}\n{}", self.excerpt(last, line))),
            };
            let present = BTreeSet::from_iter(file.iter().copied());
            require(present.len() == file.len(), "a line is there twice")?;
            require(present.last() == Some(&line), "the newest line is not the one just written")?;
            require(present.is_disjoint(&gone), "a line that was lost is back")?;
            let was_acknowledged = |line: &usize| self.0[*line].file.is_some();
            require(file.iter().filter(|it| was_acknowledged(it)).is_sorted(), "out of order")?;

            let missing: Vec<usize> = earlier.difference(&present).copied().collect();
            let lost: Vec<usize> = missing.iter().copied().filter(was_acknowledged).collect();
            if let (Some(oldest), Some(newest)) = (lost.first(), lost.last()) {
                let (oldest, newest) = (&self.0[*oldest], &self.0[*newest]);
                let reports = reports.iter().filter(|report| report.at >= self.0[last].sent);
                let reports = reports.filter(|report| report.at <= append.ended);
                let from = reports.map(|report| report.from).chain(append.recovered_from).min();
                require(from.is_some(), &format!("{lost:?} were lost with no report"))?;
                let fault = format!("{lost:?} were lost, the first from {}", shown(oldest.ended));
                require(from <= Some(oldest.ended), &format!("{fault}: before the reported time"))?;
                let is_bounded = newest.sent <= oldest.ended + max_loss;
                require(is_bounded, &format!("{fault}: more than {max_loss:?} of them"))?;
            }
            total += lost.len();
            gone.extend(missing);
            (earlier, last) = (present, line);
        }
        Ok(total)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{}", self.excerpt(self.len().saturating_sub(12), self.len()))
    }
}

/// A checker that passed everything would make the chaos test pass too.
#[apply(case)]
fn the_judge_finds_each_kind_of_fault() {
    let second = |count: usize| SystemTime::UNIX_EPOCH + Duration::from_secs(count as u64);
    // Append N takes place at second N. A recovery comes just before the last.
    let judge = |files: &[&[usize]], from: Option<usize>, max_loss: u64| {
        let append = |(line, file): (usize, &&[usize])| Append {
            sent: second(line),
            ended: second(line),
            file: Some(file.to_vec()),
            recovered_from: None,
            summary: String::new(),
        };
        let history = History(files.iter().enumerate().map(append).collect());
        let report = from.map(|from| Report { at: second(files.len() - 2), from: second(from) });
        history.judge(report.as_slice(), Duration::from_secs(max_loss))
    };
    let lossy: &[&[usize]] = &[&[0], &[0, 1], &[0, 1, 2], &[0, 3]];
    assert_eq!(judge(lossy, Some(1), 1), Ok(2));
    for (verdict, fault) in [
        (judge(lossy, None, 1), "no report"),
        (judge(lossy, Some(2), 1), "before the reported time"),
        (judge(lossy, Some(1), 0), "more than"),
        (judge(&[&[0], &[0, 1, 1]], None, 1), "twice"),
        (judge(&[&[0], &[0]], None, 1), "just written"),
        (judge(&[&[0], &[1, 0]], None, 1), "out of order"),
        (judge(&[&[0], &[1], &[0, 1, 2]], Some(0), 1), "is back"),
    ] {
        assert!(verdict.as_ref().is_err_and(|why| why.contains(fault)), "{fault}: {verdict:?}");
    }
}
