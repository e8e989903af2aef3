//! The tool for a desktop, whose actions have the names that computer-use models know.

use base64::prelude::*;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::tools::open;
use crate::call::Call;
use crate::desktop::input::{Action, Button, Gesture, Keys, Pointer, Scroll, Step};
use crate::desktop::{Done, perform};
use crate::error::{ApiError, Result};

/// A model should see what its input led to, and not the middle of an animation.
const QUIET_MS: u64 = 200;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Kind {
    Screenshot,
    MouseMove,
    LeftClick,
    RightClick,
    MiddleClick,
    DoubleClick,
    TripleClick,
    LeftMouseDown,
    LeftMouseUp,
    LeftClickDrag,
    Type,
    Key,
    Scroll,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Computer {
    action: Kind,
    /// `[x, y]` in pixels from the top left. By default the pointer stays where it is.
    coordinate: Option<[u16; 2]>,
    /// Where `left_click_drag` starts.
    start_coordinate: Option<[u16; 2]>,
    /// For `type`, the text. For `key`, a name such as `Return` or `ctrl+l`. For a click or a scroll, keys to
    /// hold meanwhile, such as `shift`.
    text: Option<String>,
    /// `up`, `down` (the default), `left` or `right`.
    scroll_direction: Option<String>,
    /// Notches of the wheel, 3 by default.
    scroll_amount: Option<u16>,
}

impl Computer {
    fn actions(self) -> Result<Vec<Action>> {
        let held = self.text.clone().filter(|text| !text.is_empty());
        let held = || held.as_ref().map(|keys| keys.split('+').map(String::from).collect());
        let pointer = |at: Option<[u16; 2]>, button, gesture| {
            let (x, y) = at.map(|[x, y]| (x, y)).unzip();
            Action::Pointer(Pointer {
                x,
                y,
                button: Some(button),
                action: Some(gesture),
                modifiers: held(),
            })
        };
        let left = |gesture| pointer(self.coordinate, Button::Left, gesture);
        let keys = |text, key| Action::Key(Keys { text, key, modifiers: None });
        Ok(match self.action {
            Kind::Screenshot => Vec::new(),
            Kind::MouseMove => vec![left(Gesture::Move)],
            Kind::LeftClick => vec![left(Gesture::Click)],
            Kind::RightClick => vec![pointer(self.coordinate, Button::Right, Gesture::Click)],
            Kind::MiddleClick => vec![pointer(self.coordinate, Button::Middle, Gesture::Click)],
            Kind::DoubleClick => vec![left(Gesture::DoubleClick)],
            Kind::TripleClick => vec![left(Gesture::TripleClick)],
            Kind::LeftMouseDown => vec![left(Gesture::Down)],
            Kind::LeftMouseUp => vec![left(Gesture::Up)],
            Kind::LeftClickDrag => {
                vec![pointer(self.start_coordinate, Button::Left, Gesture::Down), left(Gesture::Up)]
            }
            Kind::Type => vec![keys(self.text, None)],
            Kind::Key => vec![keys(None, self.text)],
            Kind::Scroll => {
                let notches = i32::from(self.scroll_amount.unwrap_or(3));
                let (dx, dy) = match self.scroll_direction.as_deref() {
                    Some("up") => (0, -notches),
                    Some("down") | None => (0, notches),
                    Some("left") => (-notches, 0),
                    Some("right") => (notches, 0),
                    Some(_) => {
                        return Err(ApiError::bad_request(
                            "scroll_direction must be up, down, left or right",
                        ));
                    }
                };
                vec![
                    left(Gesture::Move),
                    Action::Scroll(Scroll { dx: Some(dx), dy: Some(dy), modifiers: held() }),
                ]
            }
        })
    }
}

pub async fn run(call: &Call, request: Computer) -> Result<CallToolResult> {
    let actions = request.actions()?;
    let (wait_for_change, quiet_ms) = (!actions.is_empty()).then_some((true, QUIET_MS)).unzip();
    let task = Step { actions, wait_for_change, quiet_ms, ..Step::default() }.task()?;
    let Done { report, image } = perform(open(call).await?, task).await?.whole()?;
    let size = ContentBlock::text(format!("The screen is {}x{}.", report.size.0, report.size.1));
    Ok(CallToolResult::success(vec![
        size,
        ContentBlock::image(BASE64_STANDARD.encode(image), "image/png"),
    ]))
}
