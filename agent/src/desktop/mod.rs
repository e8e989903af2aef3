//! Driving the sandbox's X display. This runs in a child, since the server may be slow or stuck.

mod display;
mod keyboard;
mod picture;

use std::fs::File;
use std::io::{self, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::FlockOperation;
use simmer_protocol::desktop::{Action, Capture, Outcome, Report, Task};

use self::display::Display;
use self::keyboard::Keyboard;
use self::picture::Picture;

const LOOK_EVERY: Duration = Duration::from_millis(15);
/// A screen that never rests is captured this long after it might have.
const MOST_RESTLESS: Duration = Duration::from_secs(2);

pub fn run(task: &Task, name: Option<&String>) -> io::Result<()> {
    let (outcome, image) = match Display::open(name.map_or(":0", String::as_str)) {
        Ok(display) => perform(&display, task).map_err(io::Error::other)?,
        Err(error) => (Outcome::NoDisplay(format!("{error:#}")), Vec::new()),
    };
    let mut output = File::from(rustix::stdio::stdout().try_clone_to_owned()?);
    output.write_all(&[serde_json::to_vec(&outcome)?, vec![b'\n'], image].concat())
}

fn perform(display: &Display, Task { actions, capture }: &Task) -> Result<(Outcome, Vec<u8>)> {
    let (mut report, mut began) = (Report::default(), Instant::now());
    let mut lap = || std::mem::replace(&mut began, Instant::now()).elapsed().as_millis() as u64;
    // Batches must not mix. Any user can lock this folder, and the lock goes with the process.
    let turn = File::open("/dev")?;
    if !actions.is_empty() {
        rustix::fs::flock(&turn, FlockOperation::LockExclusive)?;
    }
    report.phases_ms[0] = lap();
    let screen @ (width, height) = display.size()?;
    let is_outside = |it: &Action| matches!(it, Action::Pointer { to: Some((x, y)), .. } if *x >= width || *y >= height);
    if let Some(index) = actions.iter().position(is_outside) {
        return Ok((Outcome::OffScreen { index, screen }, Vec::new()));
    }
    let before =
        capture.filter(|it| it.until_change).map(|_| Picture::take(display)).transpose()?;
    let act = |action| act(display, action).map(|()| report.executed += 1);
    report.action_error = actions.iter().try_for_each(act).err().map(|error| format!("{error:#}"));
    report.phases_ms[1] = lap();
    let Some(capture) = capture else { return Ok((Outcome::Done(report), Vec::new())) };
    let picture = settled(display, capture, before.as_ref());
    report.phases_ms[2] = lap();
    let encode = |picture: Picture| {
        (report.size, report.changed) = (picture.size, before.is_some_and(|it| it != picture));
        picture.encode(capture.is_jpeg)
    };
    let image = picture.and_then(encode);
    report.capture_error = image.as_ref().err().map(|error| format!("{error:#}"));
    report.phases_ms[3] = lap();
    Ok((Outcome::Done(report), image.unwrap_or_default()))
}

fn act(display: &Display, action: &Action) -> Result<()> {
    match action {
        Action::Pointer { to, button, presses, held } => holding(display, held, || {
            to.iter().try_for_each(|point| display.move_to(*point))?;
            presses.iter().try_for_each(|is_down| display.button(*button, *is_down))
        })?,
        Action::Scroll { dx, dy, held } => holding(display, held, || scroll(display, *dx, *dy))?,
        Action::Chord(keysyms) => Keyboard::read(display)?.chord(keysyms)?,
        Action::Text(text) => Keyboard::read(display)?.write(text)?,
        Action::Resize(size) => display.resize(*size)?,
    }
    display.catch_up()
}

fn holding(display: &Display, keysyms: &[u32], act: impl FnOnce() -> Result<()>) -> Result<()> {
    if keysyms.is_empty() {
        return act();
    }
    Keyboard::read(display)?.hold(keysyms, || act().and_then(|()| display.await_buttons_up()))
}

fn scroll(display: &Display, dx: i32, dy: i32) -> Result<()> {
    // The wheel is four buttons: up, down, left and right.
    for (notches, first) in [(dy, 4), (dx, 6)] {
        for is_down in [true, false].repeat(notches.unsigned_abs() as usize) {
            display.button(first + u8::from(notches > 0), is_down)?;
        }
    }
    Ok(())
}

fn settled(display: &Display, capture: &Capture, before: Option<&Picture>) -> Result<Picture> {
    let [settle, quiet] = [capture.settle_ms, capture.quiet_ms].map(Duration::from_millis);
    let began = Instant::now();
    sleep(if before.is_some() { Duration::ZERO } else { settle });
    let mut picture = Picture::take(display)?;
    while before == Some(&picture) && began.elapsed() < settle {
        sleep(LOOK_EVERY);
        picture = Picture::take(display)?;
    }
    let (mut still_since, deadline) = (Instant::now(), Instant::now() + quiet + MOST_RESTLESS);
    while still_since.elapsed() < quiet && Instant::now() < deadline {
        sleep(LOOK_EVERY);
        let next = Picture::take(display)?;
        if next != picture {
            (picture, still_since) = (next, Instant::now());
        }
    }
    Ok(picture)
}
