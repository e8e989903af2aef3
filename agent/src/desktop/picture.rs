//! What the screen shows.

use anyhow::{Result, ensure};
use simmer_protocol::desktop::Point;
use x11rb::protocol::xproto::{ConnectionExt, ImageFormat};

use super::display::Display;

const JPEG_QUALITY: u8 = 80;

#[derive(PartialEq)]
pub struct Picture {
    pub size: Point,
    /// Each pixel is blue, green, red and a spare byte.
    pixels: Vec<u8>,
}

impl Picture {
    pub fn take(display: &Display) -> Result<Self> {
        let size @ (width, height) = display.size()?;
        let image = display
            .x
            .get_image(ImageFormat::Z_PIXMAP, display.root, 0, 0, width, height, !0)?
            .reply()?;
        ensure!(image.depth == 24, "the screen has a depth of {}, and not 24", image.depth);
        Ok(Self { size, pixels: image.data })
    }

    pub fn encode(self, is_jpeg: bool) -> Result<Vec<u8>> {
        let (Self { size: (width, height), mut pixels }, mut file) = (self, Vec::new());
        if is_jpeg {
            let encoder = jpeg_encoder::Encoder::new(&mut file, JPEG_QUALITY);
            encoder.encode(&pixels, width, height, jpeg_encoder::ColorType::Bgra)?;
            return Ok(file);
        }
        let count = pixels.len() / 4;
        for at in 0..count {
            let rgb = [pixels[4 * at + 2], pixels[4 * at + 1], pixels[4 * at]];
            pixels[3 * at..3 * at + 3].copy_from_slice(&rgb);
        }
        let mut encoder = png::Encoder::new(&mut file, width.into(), height.into());
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fastest);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&pixels[..3 * count])?;
        writer.finish()?;
        Ok(file)
    }
}
