//! Resizes a window of a picture.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions};

use super::Interpolation;
use super::picture::{Canvas, Picture, Pixels, Size, room};

/// A rectangle in a picture, in pixels. Its edges may lie between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Window {
    pub left: f64,
    pub top: f64,
    pub width: f64,
    pub height: f64,
}

impl Window {
    pub fn whole(size: Size) -> Self {
        Self { left: 0.0, top: 0.0, width: size.width as f64, height: size.height as f64 }
    }
}

#[derive(Default)]
pub(super) struct Resizer {
    inner: fast_image_resize::Resizer,
    out: Canvas,
    plane: Canvas,
    /// What deep pixels are held within, as bytes are within theirs. A filter overshoots at an edge.
    pub bounds: Option<[f32; 2]>,
}

impl Resizer {
    /// Resizes across and then down, as Pillow does. Bytes are rounded and clipped between the two,
    /// so the faster order of [`resize`](Self::resize) can differ by a dozen levels at an edge, which
    /// is enough to change a pretrained model's answer in a close call.
    pub fn resize_like_pillow<'a>(
        [first, second]: &'a mut [Self; 2],
        picture: Picture<'a>,
        window: Window,
        size: Size,
        interpolation: Interpolation,
    ) -> Picture<'a> {
        let (picture, window) = rows_in_reach(picture, window, size.height);
        let narrowed = Size::new(picture.size.height, size.width);
        let across =
            Window { left: window.left, width: window.width, ..Window::whole(picture.size) };
        let down = Window { top: window.top, height: window.height, ..Window::whole(narrowed) };
        second.resize(
            first.resize(picture, across, narrowed, interpolation),
            down,
            size,
            interpolation,
        )
    }

    /// A whole picture that already has the size comes back untouched.
    pub fn resize<'a>(
        &'a mut self,
        picture: Picture<'a>,
        window: Window,
        size: Size,
        interpolation: Interpolation,
    ) -> Picture<'a> {
        if picture.size == size && window == Window::whole(size) {
            return picture;
        }
        let Picture { size: from, channels, pixels, was_float } = picture;
        let options = options(from, window, interpolation);
        let mut job = Job { resizer: &mut self.inner, from, to: size, options };
        let len = size.area() * channels;
        let pixels = match pixels {
            Pixels::Bytes(bytes) => {
                let out = room(&mut self.out.bytes, len);
                match channels {
                    3 => job.run::<U8x3, _>(bytes, out),
                    _ => job.run_by_plane::<U8, _>(bytes, channels, &mut self.plane.bytes, out),
                }
                Pixels::Bytes(out)
            }
            Pixels::Deep(floats) | Pixels::Floats(floats) => {
                let out = room(&mut self.out.floats, len);
                job.run_by_plane::<F32, _>(floats, channels, &mut self.plane.floats, out);
                if matches!(pixels, Pixels::Deep(_)) {
                    if let Some([low, high]) = self.bounds {
                        out.iter_mut().for_each(|value| *value = value.max(low).min(high));
                    }
                    Pixels::Deep(out)
                } else {
                    Pixels::Floats(out)
                }
            }
        };
        Picture { size, channels, pixels, was_float }
    }
}

/// Cuts off the rows that no filter reads in making `rows` rows of `window`.
fn rows_in_reach(picture: Picture<'_>, window: Window, rows: usize) -> (Picture<'_>, Window) {
    /// Lanczos reaches furthest, and one more covers rounding.
    const REACH: f64 = 4.0;
    let margin = REACH * (window.height / rows as f64).max(1.0);
    let first = (window.top - margin).max(0.0) as usize;
    let end = ((window.top + window.height + margin).ceil() as usize).min(picture.size.height);
    let row = picture.size.width * picture.channels;
    let pixels = match picture.pixels {
        Pixels::Bytes(bytes) => Pixels::Bytes(&bytes[first * row..end * row]),
        Pixels::Deep(values) => Pixels::Deep(&values[first * row..end * row]),
        Pixels::Floats(floats) => Pixels::Floats(&floats[first * row..end * row]),
    };
    let size = Size::new(end - first, picture.size.width);
    (Picture { size, pixels, ..picture }, Window { top: window.top - first as f64, ..window })
}

fn options(source: Size, window: Window, interpolation: Interpolation) -> ResizeOptions {
    let algorithm = match interpolation {
        Interpolation::Nearest => ResizeAlg::Nearest,
        Interpolation::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Interpolation::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Interpolation::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
    };
    // Rounding can carry an edge a hair past the picture, which the resizer refuses.
    let inside = |start: f64, len: f64, side: usize| match side as f64 {
        side if start + len > side => (side - start).next_down(),
        _ => len,
    };
    let Window { left, top, width, height } = window;
    let (width, height) = (inside(left, width, source.width), inside(top, height, source.height));
    ResizeOptions::new().resize_alg(algorithm).crop(left, top, width, height)
}

struct Job<'a> {
    resizer: &'a mut fast_image_resize::Resizer,
    from: Size,
    to: Size,
    options: ResizeOptions,
}

impl Job<'_> {
    fn run<P: PixelTrait, T: bytemuck::Pod>(&mut self, source: &[T], out: &mut [T]) {
        let (from, to) = (self.from, self.to);
        let (source, out) = (bytemuck::cast_slice(source), bytemuck::cast_slice_mut(out));
        let source = TypedImageRef::<P>::from_buffer(from.width as u32, from.height as u32, source);
        let out = TypedImage::<P>::from_buffer(to.width as u32, to.height as u32, out);
        let (source, mut out) = (source.expect("sized by its reader"), out.expect("sized above"));
        self.resizer.resize_typed(&source, &mut out, &self.options).expect("the window is inside");
    }

    /// Resizes any number of channels, one at a time.
    fn run_by_plane<P: PixelTrait, T: bytemuck::Pod + Default>(
        &mut self,
        source: &[T],
        channels: usize,
        scratch: &mut Vec<T>,
        out: &mut [T],
    ) {
        if channels == 1 {
            return self.run::<P, T>(source, out);
        }
        let scratch = room(scratch, self.from.area() + self.to.area());
        let (plane, resized) = scratch.split_at_mut(self.from.area());
        for channel in 0..channels {
            plane.iter_mut().zip(source.chunks_exact(channels)).for_each(|(v, p)| *v = p[channel]);
            self.run::<P, T>(plane, resized);
            out.chunks_exact_mut(channels).zip(&*resized).for_each(|(p, v)| p[channel] = *v);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_of(picture: Picture<'_>) -> Vec<u8> {
        let Pixels::Bytes(bytes) = picture.pixels else { panic!("bytes became floats") };
        bytes.into()
    }

    #[test]
    fn rows_out_of_reach_cost_nothing_and_change_nothing() {
        use Interpolation::{Bicubic, Bilinear, Lanczos, Nearest};
        let noise: Vec<_> =
            (0..20_000u32).map(|i| (i.pow(2).wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        let tall = Picture {
            size: Size::new(1000, 20),
            channels: 1,
            pixels: Pixels::Bytes(&noise),
            was_float: false,
        };
        for interpolation in [Nearest, Bilinear, Bicubic, Lanczos] {
            for (side, top) in [(3, 490.3), (7, 0.0), (47, 979.9), (47, 311.7)] {
                let (size, narrowed) = (Size::square(side), Size::new(1000, side));
                let [mut first, mut second] = <[Resizer; 2]>::default();
                let all_rows =
                    first.resize(tall, Window::whole(tall.size), narrowed, interpolation);
                let down = Window { top, height: 20.0, ..Window::whole(narrowed) };
                let expected = bytes_of(second.resize(all_rows, down, size, interpolation));

                let (mut resizers, window) = (Default::default(), Window { width: 20.0, ..down });
                let ours =
                    Resizer::resize_like_pillow(&mut resizers, tall, window, size, interpolation);
                assert_eq!(bytes_of(ours), expected, "{interpolation:?} to {side} from {top}");
                assert!(resizers[0].out.bytes.len() < 80 * side);
            }
        }
    }
}
