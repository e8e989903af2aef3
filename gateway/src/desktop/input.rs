//! Input as requests give it. The aliases are Superserve's spellings.

use serde::Deserialize;
use simmer_protocol::desktop::{self, Capture, Task};
use utoipa::ToSchema;

use super::keys::keysym;
use crate::error::{ApiError, Result, require};

const MAX_ACTIONS: usize = 256;
const MAX_TEXT: usize = 64 << 10;
const MAX_NOTCHES: u32 = 1000;
const MAX_WAIT_MS: u64 = 2000;
const CHANGE_WITHIN_MS: u64 = 1000;

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Button {
    #[default]
    #[serde(alias = "POINTER_BUTTON_LEFT", alias = "POINTER_BUTTON_UNSPECIFIED")]
    Left = 1,
    #[serde(alias = "POINTER_BUTTON_MIDDLE")]
    Middle,
    #[serde(alias = "POINTER_BUTTON_RIGHT")]
    Right,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Gesture {
    #[default]
    #[serde(alias = "POINTER_ACTION_MOVE")]
    Move,
    #[serde(alias = "POINTER_ACTION_CLICK")]
    Click,
    #[serde(alias = "POINTER_ACTION_DOUBLE_CLICK")]
    DoubleClick,
    TripleClick,
    #[serde(alias = "POINTER_ACTION_DOWN")]
    Down,
    #[serde(alias = "POINTER_ACTION_UP")]
    Up,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"x": 200, "y": 120, "action": "click"}))]
pub struct Pointer {
    /// Pixels from the left edge. Without `x` and `y`, the pointer stays where it is.
    pub x: Option<u16>,
    /// Pixels from the top edge.
    pub y: Option<u16>,
    /// The default is `left`.
    pub button: Option<Button>,
    /// What it does there. The default is `move`.
    pub action: Option<Gesture>,
    /// Up to 8 keys to hold meanwhile, such as `ctrl` and `shift`. The default is none.
    pub modifiers: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"key": "ctrl+l"}))]
pub struct Keys {
    /// Text to type, in any script. A call may have 64 KiB of it.
    pub text: Option<String>,
    /// In place of `text`: a character or an X keysym such as `Return`, after any others with `+`.
    pub key: Option<String>,
    /// Keys to hold meanwhile, such as `ctrl`, `alt`, `shift` and `super`. There may be 8 keys in all.
    pub modifiers: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"dy": 3}))]
pub struct Scroll {
    /// Notches to the right, from -1,000 to 1,000. The default is 0.
    pub dx: Option<i32>,
    /// Notches down, from -1,000 to 1,000. The default is 0.
    pub dy: Option<i32>,
    /// Up to 8 keys to hold meanwhile, such as `ctrl` and `shift`. The default is none.
    pub modifiers: Option<Vec<String>>,
}

/// It has one of `pointer`, `key` and `scroll`, which take what the routes of those names do.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = DesktopAction)]
pub enum Action {
    /// Moves or clicks the pointer.
    Pointer(Pointer),
    /// Types text, or presses keys.
    Key(Keys),
    /// Turns the wheel.
    Scroll(Scroll),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"actions": [{"key": {"text": "ls"}}, {"key": {"key": "Return"}}]}))]
pub struct Batch {
    /// Up to 256. All are checked before any is done, and no other call's input comes between them.
    pub actions: Vec<Action>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"width": 1024, "height": 768}))]
pub struct ScreenSize {
    /// 320 to 8,192 pixels, and a multiple of 8.
    width: u16,
    /// 200 to 8,192 pixels.
    height: u16,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ImageFormat)]
pub enum Format {
    #[default]
    #[serde(alias = "FRAME_FORMAT_PNG", alias = "FRAME_FORMAT_UNSPECIFIED")]
    Png,
    #[serde(alias = "FRAME_FORMAT_JPEG")]
    Jpeg,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"actions": [{"key": {"key": "Return"}}], "wait_for_change": true}))]
pub struct Step {
    /// Up to 256, as in a batch. The default is none.
    #[serde(default)]
    pub actions: Vec<Action>,
    /// How long to wait before the screenshot, up to 2,000. The default is 0.
    #[serde(alias = "settleMs")]
    pub settle_ms: Option<u64>,
    /// Whether to wait only until the screen changes. A `settle_ms` of 0 then means 1,000. The default is false.
    #[serde(alias = "waitForChange")]
    pub wait_for_change: Option<bool>,
    /// How long the screen must then have been still, up to 2,000. The default is 0.
    #[serde(alias = "quietMs")]
    pub quiet_ms: Option<u64>,
    /// The default is `png`.
    pub format: Option<Format>,
}

fn keysyms<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Result<Vec<u32>> {
    require(names.clone().count() <= 8, "at most 8 keys can be held at once")?;
    let unknown = |name| ApiError::bad_request(format!("there is no key {name:?}"));
    names.map(|name| keysym(name).ok_or_else(|| unknown(name))).collect()
}

impl Pointer {
    fn checked(self) -> Result<desktop::Action> {
        require(self.x.is_some() == self.y.is_some(), "give both x and y, or neither")?;
        let presses = match self.action.unwrap_or_default() {
            Gesture::Move => Vec::new(),
            Gesture::Down => vec![true],
            Gesture::Up => vec![false],
            Gesture::Click => vec![true, false],
            Gesture::DoubleClick => [true, false].repeat(2),
            Gesture::TripleClick => [true, false].repeat(3),
        };
        let button = self.button.unwrap_or_default() as u8;
        let held = keysyms(self.modifiers.iter().flatten().map(String::as_str))?;
        Ok(desktop::Action::Pointer { to: self.x.zip(self.y), button, presses, held })
    }
}

impl Keys {
    fn checked(self) -> Result<desktop::Action> {
        match (self.text, self.key, self.modifiers.unwrap_or_default()) {
            (Some(text), None, held) if held.is_empty() => {
                let is_typed = |it: char| !it.is_control() || "\n\r\t".contains(it);
                require(
                    text.chars().all(is_typed),
                    "text has a control character: send that as a key",
                )?;
                Ok(desktop::Action::Text(text))
            }
            (None, Some(key), held) => {
                // A final plus is the key of that name.
                let (before, last) = match key.strip_suffix('+') {
                    Some(before) => (before, "+"),
                    None => key.rsplit_once('+').unwrap_or(("", &key)),
                };
                let names = held
                    .iter()
                    .map(String::as_str)
                    .chain(before.split_terminator('+'))
                    .chain([last]);
                keysyms(names).map(desktop::Action::Chord)
            }
            _ => Err(ApiError::bad_request("give either text, or a key with any modifiers")),
        }
    }
}

impl Scroll {
    fn checked(self) -> Result<desktop::Action> {
        let (dx, dy) = (self.dx.unwrap_or(0), self.dy.unwrap_or(0));
        require(
            dx.unsigned_abs().max(dy.unsigned_abs()) <= MAX_NOTCHES,
            "dx and dy must be -1000 to 1000",
        )?;
        let held = keysyms(self.modifiers.iter().flatten().map(String::as_str))?;
        Ok(desktop::Action::Scroll { dx, dy, held })
    }
}

impl Batch {
    pub fn task(self) -> Result<Task> {
        let (mut actions, mut typed) = (Vec::new(), 0);
        for (index, action) in self.actions.into_iter().enumerate() {
            let checked = match action {
                _ if index == MAX_ACTIONS => {
                    Err(ApiError::bad_request("a call may have 256 actions"))
                }
                Action::Pointer(pointer) => pointer.checked(),
                Action::Scroll(scroll) => scroll.checked(),
                Action::Key(keys) => {
                    typed += keys.text.as_ref().map_or(0, String::len);
                    require(typed <= MAX_TEXT, "a call may type 64 KiB")
                        .and_then(|()| keys.checked())
                }
            };
            actions.push(
                checked.map_err(|why| ApiError::bad_request(format!("actions[{index}]: {why}")))?,
            );
        }
        Ok(Task { actions, capture: None })
    }
}

impl ScreenSize {
    pub fn task(self) -> Result<Task> {
        let Self { width, height } = self;
        require(
            (320..=8192).contains(&width) && width % 8 == 0,
            "width must be 320 to 8192, and a multiple of 8",
        )?;
        require((200..=8192).contains(&height), "height must be 200 to 8192")?;
        Ok(Task { actions: vec![desktop::Action::Resize((width, height))], capture: None })
    }
}

impl Step {
    pub fn task(self) -> Result<Task> {
        let (settle_ms, quiet_ms) = (self.settle_ms.unwrap_or(0), self.quiet_ms.unwrap_or(0));
        require(
            settle_ms.max(quiet_ms) <= MAX_WAIT_MS,
            "settle_ms and quiet_ms must be at most 2000",
        )?;
        let until_change = self.wait_for_change == Some(true);
        let settle_ms = if until_change && settle_ms == 0 { CHANGE_WITHIN_MS } else { settle_ms };
        let capture = Capture {
            is_jpeg: self.format == Some(Format::Jpeg),
            settle_ms,
            until_change,
            quiet_ms,
        };
        Ok(Task { capture: Some(capture), ..Batch { actions: self.actions }.task()? })
    }
}
