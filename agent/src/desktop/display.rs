//! A connection to an X server: its pointer, its keys and its size.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use simmer_protocol::desktop::Point;
use x11rb::connection::Connection;
use x11rb::protocol::randr::{ConnectionExt as _, ModeInfo, Rotation};
use x11rb::protocol::xproto::{self, Atom, ConnectionExt as _, KeyButMask, Window};
use x11rb::protocol::{Event, xtest};
use x11rb::reexports::x11rb_protocol::parse_display::parse_display;
use x11rb::rust_connection::{DefaultStream, RustConnection};
use x11rb::{CURRENT_TIME, NONE};

pub struct Display {
    pub x: RustConnection,
    pub root: Window,
}

impl Display {
    pub fn open(name: &str) -> Result<Self> {
        // A server may have only its abstract socket, which the library does not try.
        let by_abstract_socket = || {
            let path = format!("/tmp/.X11-unix/X{}", parse_display(Some(name))?.display);
            let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(path)?)?;
            anyhow::Ok(RustConnection::connect_to_stream(
                DefaultStream::from_unix_stream(socket)?.0,
                0,
            )?)
        };
        let x =
            RustConnection::connect(Some(name)).map(|(x, _)| x).or_else(|_| by_abstract_socket());
        let x = x.ok().with_context(|| format!("no X server answers on the display {name:?}"))?;
        Ok(Self { root: x.setup().roots.first().context("it has no screen")?.root, x })
    }

    pub fn atom(&self, name: &str) -> Result<Atom> {
        Ok(self.x.intern_atom(false, name.as_bytes())?.reply()?.atom)
    }

    pub fn size(&self) -> Result<Point> {
        let geometry = self.x.get_geometry(self.root)?.reply()?;
        Ok((geometry.width, geometry.height))
    }

    fn fake(&self, kind: u8, detail: u8, (x, y): Point) -> Result<()> {
        xtest::fake_input(&self.x, kind, detail, CURRENT_TIME, self.root, x as i16, y as i16, 0)?;
        Ok(())
    }

    pub fn move_to(&self, point: Point) -> Result<()> {
        self.fake(xproto::MOTION_NOTIFY_EVENT, 0, point)
    }

    pub fn button(&self, button: u8, is_down: bool) -> Result<()> {
        let kind = if is_down { xproto::BUTTON_PRESS_EVENT } else { xproto::BUTTON_RELEASE_EVENT };
        self.fake(kind, button, (0, 0))
    }

    pub fn key(&self, keycode: u8, is_down: bool) -> Result<()> {
        let kind = if is_down { xproto::KEY_PRESS_EVENT } else { xproto::KEY_RELEASE_EVENT };
        self.fake(kind, keycode, (0, 0))
    }

    /// Waits for the server to have done all that was asked. Fails if it refused any of that.
    pub fn catch_up(&self) -> Result<()> {
        self.x.get_input_focus()?.reply()?;
        while let Some(event) = self.x.poll_for_event()? {
            if let Event::Error(error) = event {
                anyhow::bail!("the X server refused it: {:?}", error.error_kind);
            }
        }
        Ok(())
    }

    /// A window manager holds the pointer's events back while it looks at a click, and keys overtake them.
    pub fn await_buttons_up(&self) -> Result<()> {
        use KeyButMask as Mask;
        let any = Mask::BUTTON1 | Mask::BUTTON2 | Mask::BUTTON3 | Mask::BUTTON4 | Mask::BUTTON5;
        let began = Instant::now();
        // One may have been left down on purpose.
        while self.x.query_pointer(self.root)?.reply()?.mask.intersects(any)
            && began.elapsed() < Duration::from_millis(500)
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn resize(&self, (width, height): Point) -> Result<()> {
        let (x, root) = (&self.x, self.root);
        let range = x.randr_get_screen_size_range(root)?.reply()?;
        let (widest, tallest) = (range.max_width, range.max_height);
        ensure!(
            width <= widest && height <= tallest,
            "this X server goes up to {widest}x{tallest}"
        );
        let known = x.randr_get_screen_resources_current(root)?.reply()?;
        let (crtc, output) =
            known.crtcs.first().zip(known.outputs.first()).context("it has no output")?;
        let mode = match known.modes.iter().find(|it| (it.width, it.height) == (width, height)) {
            Some(mode) => mode.id,
            None => {
                let (name, htotal, vtotal) = (format!("{width}x{height}"), width, height);
                let (name_len, dot_clock) =
                    (name.len() as u16, 60 * u32::from(width) * u32::from(height));
                let mode = ModeInfo {
                    width,
                    height,
                    htotal,
                    vtotal,
                    dot_clock,
                    name_len,
                    ..Default::default()
                };
                x.randr_create_mode(root, mode, name.as_bytes())?.reply()?.mode
            }
        };
        x.randr_add_output_mode(*output, mode)?.check()?;
        let show = |mode, outputs: &[u32]| {
            let (at, upright) = (known.config_timestamp, Rotation::ROTATE0);
            anyhow::Ok(
                x.randr_set_crtc_config(*crtc, CURRENT_TIME, at, 0, 0, mode, upright, outputs)?
                    .reply()?,
            )
        };
        // No program may see the moment at which there is no output.
        x.grab_server()?;
        show(NONE, &[])?;
        let [mm_wide, mm_tall] = [width, height].map(|pixels| u32::from(pixels) * 254 / 960);
        x.randr_set_screen_size(root, width, height, mm_wide, mm_tall)?.check()?;
        show(mode, &[*output])?;
        x.ungrab_server()?;
        Ok(())
    }
}
