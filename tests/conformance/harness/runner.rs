//! Running the suite. Unlike libtest, this reports a test that found it could not run as skipped.

use std::cell::RefCell;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, panic, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

/// Makes a function a test. Write it as `#[apply(case)]`.
macro_rules! case {
    ($(#[$meta:meta])* async fn $name:ident() $body:block) => {
        case!($(#[$meta])* fn $name() {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let test: std::pin::Pin<Box<dyn Future<Output = ()>>> = Box::pin(async $body);
            runtime.enable_all().build().unwrap().block_on(test);
        });
    };
    ($(#[$meta:meta])* fn $name:ident() $body:block) => {
        fn $name() $body
        inventory::submit!($crate::harness::runner::Case {
            path: concat!(module_path!(), "::", stringify!($name)),
            attributes: &[$(stringify!($meta)),*],
            run: $name,
        });
    };
}

/// Adds a line to the test's output, which is shown if the test fails or with `--nocapture`.
macro_rules! note {
    ($($arguments:tt)*) => { $crate::harness::runner::note(format!($($arguments)*)) };
}

pub struct Case {
    pub path: &'static str,
    pub attributes: &'static [&'static str],
    pub run: fn(),
}

inventory::collect!(Case);

static CAPTURES: AtomicBool = AtomicBool::new(true);

thread_local! {
    static OUTPUT: RefCell<String> = RefCell::default();
    static SKIPPED: RefCell<Option<String>> = RefCell::default();
}

pub fn note(line: String) {
    match CAPTURES.load(Relaxed) {
        true => OUTPUT.with_borrow_mut(|output| *output += &format!("{line}\n")),
        false => println!("{line}"),
    }
}

/// Says that the current test cannot run here. It is then not counted as passed.
pub fn skip(reason: &str) {
    SKIPPED.set(Some(format!("SKIPPED: {reason}")));
}

/// Says that the current test leaves a part out here, and runs the rest.
pub fn skip_part(what: &str) {
    eprintln!("SKIPPED A PART OF {}: {what}", thread::current().name().unwrap_or("a test"));
}

/// Runs a part of the current test on a thread of its own, and keeps its output and its panic.
pub fn on_own_thread(part: impl FnOnce() + Send) {
    let name = thread::current().name().unwrap_or_default().to_owned();
    let work =
        || (panic::catch_unwind(panic::AssertUnwindSafe(part)), OUTPUT.take(), SKIPPED.take());
    let (outcome, notes, skipped) = thread::scope(|scope| {
        let thread = thread::Builder::new().name(name).spawn_scoped(scope, work);
        thread.unwrap().join().expect("a panic is caught")
    });
    OUTPUT.with_borrow_mut(|output| *output += &notes);
    SKIPPED.with_borrow_mut(|own| *own = own.take().or(skipped));
    outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
}

fn run(name: &str, test: fn()) -> Result<Completion, Failed> {
    let outcome = move || match (panic::catch_unwind(test), SKIPPED.take()) {
        (Err(_), _) => Err(OUTPUT.take().into()),
        (Ok(()), Some(reason)) => Ok(Completion::ignored_with(reason)),
        (Ok(()), None) => Ok(Completion::Completed),
    };
    thread::Builder::new().name(name.into()).spawn(outcome)?.join().expect("a panic is caught")
}

pub fn main() -> ExitCode {
    // The library takes one filter, and the rig gives many.
    let (mut options, mut filters) = (Vec::<String>::new(), Vec::new());
    for word in env::args() {
        let is_value =
            |last: &String| ["--test-threads", "--skip", "--format", "--color"].contains(&&**last);
        let is_option = word.starts_with('-') || options.last().is_none_or(is_value);
        if is_option { options.push(word) } else { filters.push(word) }
    }
    let arguments = Arguments::from_iter(options);
    CAPTURES.store(!arguments.nocapture, Relaxed);
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        OUTPUT.with_borrow_mut(|output| *output += &format!("{panic}\n"));
        report(panic);
    }));
    let mut trials = Vec::new();
    for case in inventory::iter::<Case> {
        let name = case.path.trim_start_matches("conformance::");
        let matches =
            |filter: &String| if arguments.exact { name == filter } else { name.contains(filter) };
        if filters.is_empty() || filters.iter().any(matches) {
            let is_ignored = case.attributes.iter().any(|it| it.starts_with("ignore"));
            trials.push(
                Trial::ignorable_test(name, || run(name, case.run)).with_ignored_flag(is_ignored),
            );
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&arguments, trials).exit_code()
}
