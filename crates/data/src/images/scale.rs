//! Which values stand for black and white in pixels that are not bytes.

use super::Preprocessing;
use crate::error::{Cause, fail};

/// What a float TIFF's 1.0 is read as, so that it is on the scale of 16-bit files.
pub(super) const FLOAT_WHITE: f32 = u16::MAX as f32;
const USUAL_RANGES: [[f32; 2]; 3] = [[0.0, 1.0], [-1.0, 1.0], [0.0, 255.0]];
/// Normalised pixels rarely lie further above their mean than this many deviations.
const FURTHEST_NORMALISED: f32 = 16.0;
/// Measurements that are not pixels may lie this many times their known range beyond it.
const FURTHEST_OUTLIER: f32 = 8.0;

/// The extremes of no values at all.
pub(super) const NO_VALUES: [f32; 2] = [f32::INFINITY, f32::NEG_INFINITY];

pub(super) fn extremes(values: &[f32]) -> [f32; 2] {
    values.iter().fold(NO_VALUES, |so_far, &value| union(so_far, [value; 2]))
}

pub(super) fn union(a: [f32; 2], b: [f32; 2]) -> [f32; 2] {
    [a[0].min(b[0]), a[1].max(b[1])]
}

/// Black and white for deep pixels with these extremes. Files do not say how many of their 16 bits
/// are in use. The steps are far apart, so that dim images are not taken for shallower ones.
pub(super) fn range_of_depth([low, high]: [f32; 2]) -> [f32; 2] {
    let white = match high {
        _ if high <= 255.0 => 255.0,
        _ if high <= 4095.0 => 4095.0,
        // Highlights in a float TIFF may be brighter than white.
        _ if high <= 16.0 * FLOAT_WHITE => FLOAT_WHITE,
        _ => high.max(255.0 * FLOAT_WHITE),
    };
    let black =
        if low < 0.0 { -((low.abs().ceil() as u64).next_power_of_two() as f32) } else { 0.0 };
    [black, white]
}

/// Black and white for the deep `values` of one picture, whose extremes are `own`. `known` is the range of
/// the deep images that a model was trained on, which may have been stored in the other type of number.
pub(super) fn range_of_picture(
    values: &[f32],
    own: [f32; 2],
    was_float: bool,
    known: Option<[f32; 2]>,
) -> [f32; 2] {
    let as_floats = |range: [f32; 2]| range.map(|it| it * FLOAT_WHITE);
    let as_integers = |range: [f32; 2]| range.map(|it| it / FLOAT_WHITE);
    let counts_levels = || {
        own[1] > FLOAT_WHITE
            && values.iter().all(|it| (it / FLOAT_WHITE - (it / FLOAT_WHITE).round()).abs() < 1e-3)
    };
    match (was_float, known) {
        (false, Some(range)) if range[1] == 255.0 * FLOAT_WHITE && own[1] <= 255.0 => {
            as_integers(range)
        }
        (true, Some(range)) if range[1] < FLOAT_WHITE && counts_levels() => as_floats(range),
        (true, Some([black, white])) if white < FLOAT_WHITE => as_floats([black / white, 1.0]),
        (_, Some(range)) => range,
        (false, None) => range_of_depth(own),
        (true, None) if counts_levels() => as_floats(range_of_depth(as_integers(own))),
        (true, None) => range_of_depth([own[0], own[1].max(FLOAT_WHITE)]),
    }
}

/// The range that floats with these extremes were scaled to, if it is a common one.
pub(super) fn usual_range([low, high]: [f32; 2]) -> Option<[f32; 2]> {
    USUAL_RANGES.into_iter().find(|&[from, to]| from <= low && high <= to && high > to / 8.0)
}

/// Whether these extremes are the ends of a range, to a hundredth of it.
fn fills([low, high]: [f32; 2], [from, to]: [f32; 2]) -> bool {
    (low - from).abs().max((high - to).abs()) <= (to - from) / 100.0
}

impl Preprocessing {
    /// What black and white become.
    fn normalised_range(&self) -> [f32; 2] {
        let ends = self.mean.iter().zip(&self.std).map(|(m, s)| [(0.0 - m) / s, (1.0 - m) / s]);
        ends.fold(NO_VALUES, union)
    }

    /// Black and white for floats with these extremes, if they are plainly pixels that have yet to
    /// be normalised. Other floats are the model's input as they are.
    pub(super) fn range_of_floats(&self, [low, high]: [f32; 2]) -> Option<[f32; 2]> {
        let [from, to] = self.normalised_range();
        if self.is_version_1() {
            None
        } else if self.trained_on_floats {
            // Only a forgotten or a surplus division by 255 is beyond doubt.
            let is_near = |white: f32| (to / white - 1.0).abs() < 1e-3;
            usual_range([low, high]).filter(|&range| {
                (range == [0.0, 255.0] && is_near(1.0)) || (range == [0.0, 1.0] && is_near(255.0))
            })
        } else if from >= 0.0 {
            // Without a mean to subtract, normalised floats look like any others.
            None
        } else if 0.0 <= low && high <= 1.0 {
            Some([0.0, 1.0])
        } else {
            let range = self.deep_range.unwrap_or_else(|| range_of_depth([0.0, high]));
            (range[0] <= low && high > to.min(FURTHEST_NORMALISED) + 1.0).then_some(range)
        }
    }

    /// Says what becomes of floats with these extremes, unless they are on the model's scale.
    pub(super) fn note_on_floats(&self, [low, high]: [f32; 2]) -> Option<String> {
        let floats = format!("its floats, from {low:.2} to {high:.2}");
        if let Some([black, white]) = self.range_of_floats([low, high]) {
            return Some(format!(
                "{floats}, are taken for pixels from {black} to {white}, and brought to the \
                 model's scale"
            ));
        }
        let [from, to] = self.normalised_range();
        self.is_off([low, high]).then(|| {
            format!(
                "{floats}, are taken for input that you have normalised, though the model knows \
                 {from:.2} to {to:.2}; if they are not, give it integers from 0 to 255"
            )
        })
    }

    /// Whether floats with these extremes look unlike the model's input.
    fn is_off(&self, [low, high]: [f32; 2]) -> bool {
        let [from, to] = self.normalised_range();
        let slack = (to - from) / 4.0;
        match usual_range([low, high]) {
            Some([least, most]) => (least - from).abs().max((most - to).abs()) > slack,
            None => (from - low).max(high - to) > 2.0 * slack,
        }
    }

    /// Refuses floats that would reach the model on another scale than it knows, as its answers
    /// would be nonsense. Those that could be dim images or outliers pass. So do all for a run of
    /// version 1, which may have been fine-tuned on any scale without recording it.
    pub(super) fn check_floats(&self, [low, high]: [f32; 2]) -> Result<(), Cause> {
        let given = [low, high];
        if self.is_version_1() || self.range_of_floats(given).is_some() {
            return Ok(());
        }
        let [from, to] = self.normalised_range();
        let is_of_pixels =
            !self.trained_on_floats || USUAL_RANGES.into_iter().any(|it| fills([from, to], it));
        let margin = (to - from) * if is_of_pixels { 1.0 } else { FURTHEST_OUTLIER };
        // Where black is 0 in both, a narrower range may be a darker image.
        let is_other = |range: [f32; 2]| {
            let differs =
                if self.trained_on_floats { self.is_off(given) } else { !fills([from, to], range) };
            fills(given, range) && differs && (range[0] < 0.0 || from < 0.0)
        };
        if (from - low).max(high - to) > margin || USUAL_RANGES.into_iter().any(is_other) {
            fail!(
                "its floats are from {low:.2} to {high:.2}, but the model knows {from:.2} to \
                 {to:.2}; scale them as its training images were, or give it integers from 0 to \
                 255, which it scales itself"
            );
        }
        Ok(())
    }

    /// Says what becomes of deep images, if the model was trained on none.
    pub(super) fn note_on_depth(&self) -> Option<String> {
        let note = "it has images of more than 8 bits, and the model was trained on none, so each \
                    is taken to have 8, 12 or 16 bits: the fewest that hold its brightest pixel";
        (self.deep_range.is_none() && !self.is_version_1()).then(|| note.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_as_bright_in_a_file_of_floats_as_in_one_of_integers() {
        let brightness = |level: f32, was_float, white: Option<f32>| {
            let value = if was_float { level * FLOAT_WHITE } else { level };
            value / range_of_picture(&[value], [value; 2], was_float, white.map(|it| [0.0, it]))[1]
        };
        for white in [None, Some(255.0), Some(255.0 * FLOAT_WHITE)] {
            for was_float in [false, true] {
                assert!(
                    (brightness(12.0, was_float, white) - 12.0 / 255.0).abs() < 1e-6,
                    "{white:?}"
                );
            }
        }
        for white in [None, Some(4095.0), Some(FLOAT_WHITE)] {
            assert!((brightness(0.05, true, white) - 0.05).abs() < 1e-6, "{white:?}");
        }
    }
}
