//! Typing any character. One that the layout lacks is put on a spare key.
//!
//! A program looks a key up only when it gets to the event. So a spare key keeps its character until
//! that program has caught up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use x11rb::connection::Connection;
use x11rb::protocol::Event;
use x11rb::protocol::xproto::{
    AtomEnum, ChangeWindowAttributesAux, ClientMessageEvent, ConnectionExt, EventMask, KeyButMask,
    PropMode, Window,
};
use x11rb::wrapper::ConnectionExt as _;

use super::display::Display;

const SHIFT: u32 = 0xffe1;
const CAPS_LOCK: u32 = 0xffe5;
/// The root window has this list, since a spare key that is in use looks like any other.
const SPARES: &str = "_SIMMER_SPARE_KEYS";
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// A program that cannot be asked whether it has caught up is given this long.
const GUESS: Duration = Duration::from_millis(200);

pub struct Keyboard<'a> {
    display: &'a Display,
    /// Each key, with what it gives plain and shifted.
    keys: Vec<(u8, [u32; 2])>,
    spares: Vec<u8>,
    /// The spares for which no event is on its way.
    free: Vec<u8>,
}

fn keysym(character: char) -> u32 {
    match character {
        '\n' | '\r' => 0xff0d,
        '\t' => 0xff09,
        ' '..='\u{ff}' => character.into(),
        _ => 0x0100_0000 + u32::from(character),
    }
}

impl<'a> Keyboard<'a> {
    pub fn read(display: &'a Display) -> Result<Self> {
        let Display { x, root } = display;
        // Some toolkits take the lowest code for none.
        let (first, last) = (x.setup().min_keycode + 1, x.setup().max_keycode);
        let map = x.get_keyboard_mapping(first, last - first + 1)?.reply()?;
        let rows = (first..=last).zip(map.keysyms.chunks(map.keysyms_per_keycode.max(1).into()));
        let is_empty = |(code, row): (u8, &[u32])| row.iter().all(|it| *it == 0).then_some(code);
        let (free, name): (Vec<_>, _) =
            (rows.clone().filter_map(is_empty).collect(), display.atom(SPARES)?);
        let mut spares =
            x.get_property(false, *root, name, AtomEnum::CARDINAL, 0, 64)?.reply()?.value;
        if spares.is_empty() {
            x.change_property8(PropMode::REPLACE, *root, name, AtomEnum::CARDINAL, &free)?;
            spares.clone_from(&free);
        }
        let keys = rows.map(|(code, row)| (code, [row[0], row.get(1).copied().unwrap_or(0)]));
        Ok(Self { display, keys: keys.collect(), spares, free })
    }

    pub fn write(&mut self, text: &str) -> Result<()> {
        let Display { x, root } = self.display;
        let is_locked = x.query_pointer(*root)?.reply()?.mask.contains(KeyButMask::LOCK);
        let (toggle, text) = (is_locked.then_some(CAPS_LOCK), text.replace("\r\n", "\n"));
        let keysyms: Vec<_> =
            toggle.into_iter().chain(text.chars().map(keysym)).chain(toggle).collect();
        let mut rest = &keysyms[..];
        while !rest.is_empty() {
            let (now, later) = rest.split_at(self.assign(rest)?);
            now.iter().try_for_each(|keysym| self.chord(&[*keysym]))?;
            rest = later;
        }
        Ok(())
    }

    /// Finds keys for as many as it can at once, and gives that number. Xlib misses a change to the
    /// layout that comes while it is reading an earlier one, so none is made between key presses.
    fn assign(&mut self, keysyms: &[u32]) -> Result<usize> {
        for (count, keysym) in keysyms.iter().enumerate() {
            if count > 0 && self.free.is_empty() && self.find(*keysym).is_none() {
                return Ok(count);
            }
            self.key_for(*keysym)?;
        }
        Ok(keysyms.len())
    }

    pub fn chord(&mut self, keysyms: &[u32]) -> Result<()> {
        self.hold(keysyms, || Ok(()))
    }

    pub fn hold(&mut self, keysyms: &[u32], meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut codes = Vec::new();
        for keysym in keysyms {
            let (code, is_shifted) = self.key_for(*keysym)?;
            if is_shifted && !keysyms.contains(&SHIFT) {
                codes.push(self.key_for(SHIFT)?.0);
            }
            codes.push(code);
        }
        codes.iter().try_for_each(|code| self.display.key(*code, true))?;
        meanwhile().and(codes.iter().rev().try_for_each(|code| self.display.key(*code, false)))
    }

    /// Also returns whether it needs Shift.
    fn find(&self, keysym: u32) -> Option<(u8, bool)> {
        let at = |level: usize| {
            Some((self.keys.iter().find(|(_, row)| row[level] == keysym)?.0, level == 1))
        };
        at(0).or_else(|| at(1))
    }

    fn key_for(&mut self, keysym: u32) -> Result<(u8, bool)> {
        if let Some(found) = self.find(keysym) {
            self.free.retain(|code| *code != found.0);
            return Ok(found);
        }
        if self.free.is_empty() {
            self.await_focused()?;
            self.free.clone_from(&self.spares);
        }
        let code = self.free.pop().context("the keyboard has no spare key")?;
        self.display.x.change_keyboard_mapping(1, code, 2, &[keysym; 2])?;
        self.keys.iter_mut().filter(|key| key.0 == code).for_each(|key| key.1 = [keysym; 2]);
        Ok((code, false))
    }

    /// A window answers a ping once it has handled the events before it.
    fn await_focused(&self) -> Result<()> {
        let Display { x, root } = self.display;
        let (protocols, ping) =
            (self.display.atom("WM_PROTOCOLS")?, self.display.atom("_NET_WM_PING")?);
        let Some(window) = self.focused_with(protocols, ping) else {
            sleep(GUESS);
            return Ok(());
        };
        let answers = ChangeWindowAttributesAux::new().event_mask(EventMask::SUBSTRUCTURE_NOTIFY);
        x.change_window_attributes(*root, &answers)?;
        let question = ClientMessageEvent::new(32, window, protocols, [ping, 0, window, 0, 0]);
        x.send_event(false, window, EventMask::NO_EVENT, question)?;
        x.flush()?;
        let asked = Instant::now();
        while asked.elapsed() < ANSWER_WITHIN {
            match x.poll_for_event()? {
                Some(Event::ClientMessage(answer)) if answer.data.as_data32()[0] == ping => break,
                Some(_) => {}
                None => sleep(Duration::from_millis(1)),
            }
        }
        Ok(())
    }

    fn focused_with(&self, property: u32, protocol: u32) -> Option<Window> {
        let x = &self.display.x;
        let mut window = x.get_input_focus().ok()?.reply().ok()?.focus;
        // Past the root, the requests fail.
        loop {
            let listed = x
                .get_property(false, window, property, AtomEnum::ATOM, 0, 64)
                .ok()?
                .reply()
                .ok()?;
            if listed.value32().into_iter().flatten().any(|it| it == protocol) {
                return Some(window);
            }
            window = x.query_tree(window).ok()?.reply().ok()?.parent;
        }
    }
}
