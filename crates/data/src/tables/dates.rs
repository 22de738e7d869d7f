//! Dates and times in the spellings that people save, as seconds since 1970 in UTC.

use jiff::Timestamp;
use jiff::civil::{Date, date};

pub(super) const DAY: f64 = 86_400.0;
const MONTHS: &str =
    "january february march april may june july august september october november december";
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";
const FILLERS: [&str; 6] = ["st", "nd", "rd", "th", "of", "at"];
const SEPARATORS: [char; 8] = ['-', '/', '.', ' ', ',', '年', '月', '日'];
const LONGEST: usize = 64;
/// The years of a date that has no day or no separators, and so could well be something else.
const LIKELY_YEARS: std::ops::RangeInclusive<i16> = 1800..=2199;

/// What a cell means if days come first, and if months do. Most spellings mean the same in both.
pub(super) type Readings = [Option<f64>; 2];

/// A time alone, or a duration, is one on the first day of 1970. All go to the nearest millisecond.
pub(super) fn parse(cell: &str) -> Option<Readings> {
    if cell.len() > LONGEST || !cell.bytes().any(|it| it.is_ascii_digit()) {
        return None;
    }
    let (days, seconds) = match (cell.find(':'), cell.split_once('T')) {
        (Some(colon), _) => {
            let start = cell[..colon].trim_end_matches(|it: char| it.is_ascii_digit()).len();
            let day = cell[..start].trim_end_matches(['T', ' ', ',', '_']);
            let (seconds, hours) = clock(&cell[start..])?;
            let count = day.trim_end_matches(['+', ' ', 's']).strip_suffix(" day");
            match count.map_or(day.is_empty().then_some(0), |it| it.parse::<i32>().ok()) {
                Some(count) => ([Some(count.into()); 2], seconds),
                None if hours <= 24 => (calendar(day)?, seconds),
                None => return None,
            }
        }
        (None, Some((day, time))) if day.len() == 8 && time.len() >= 6 && time.is_ascii() => {
            let time = format!("{}:{}:{}", &time[..2], &time[2..4], &time[4..]);
            ([Some(compact(whole(day)?.into())? / DAY); 2], clock(&time)?.0)
        }
        (None, _) => (calendar(cell)?, 0.0),
    };
    Some(days.map(|it| it.map(|days: f64| ((days * DAY + seconds) * 1e3).round() / 1e3)))
}

/// The date that a number such as 20190323 spells.
pub(super) fn compact(number: f64) -> Option<f64> {
    let digits = Some(number as u32).filter(|&it| f64::from(it) == number && it < 100_000_000)?;
    let year = Some(digits / 10_000).filter(|&it| LIKELY_YEARS.contains(&(it as i16)))?;
    Some(days(year, digits / 100 % 100, digits % 100)? * DAY)
}

/// Text that [`parse`] reads as these seconds since 1970. It is empty for NaN.
pub(super) fn moment_text(seconds: f64) -> String {
    match Timestamp::from_millisecond((seconds * 1e3).round() as i64) {
        _ if seconds.is_nan() => String::new(),
        Ok(moment) => moment.to_string().trim_end_matches("T00:00:00Z").into(),
        // Databases write the last day of 9999 for "never".
        Err(_) => if seconds > 0.0 { "9999-12-31" } else { "0001-01-01" }.into(),
    }
}

/// The same for a duration or a time of day.
pub(super) fn duration_text(millis: i64) -> String {
    let (days, millis) = (millis.div_euclid(86_400_000), millis.rem_euclid(86_400_000));
    let days = if days == 0 { String::new() } else { format!("{days} days ") };
    let (hour, minute, second) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
    let text = format!("{days}{hour:02}:{minute:02}:{second:02}.{:03}", millis % 1000);
    text.trim_end_matches(".000").into()
}

fn whole(digits: &str) -> Option<u32> {
    digits.bytes().all(|it| it.is_ascii_digit()).then(|| digits.parse().ok())?
}

fn days(year: u32, month: u32, day: u32) -> Option<f64> {
    let day =
        Date::new(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?).ok()?;
    Some(day.duration_since(date(1970, 1, 1)).as_secs() as f64 / DAY)
}

/// The seconds of a time such as `8:21:09.5 PM +01:00` since midnight in UTC, and its hours as written.
fn clock(text: &str) -> Option<(f64, u32)> {
    let end =
        text.find(|it: char| !it.is_ascii_digit() && !":.,".contains(it)).unwrap_or(text.len());
    let mut parts = text[..end].split(':');
    let written = parts.next().filter(|it| it.len() <= 3).and_then(whole)?;
    let minutes = parts.next().filter(|it| it.len() == 2).and_then(whole).filter(|&it| it < 60)?;
    let seconds = match parts.next() {
        None => 0.0,
        Some(it) => it.parse().or_else(|_| it.replace(',', ".").parse::<f64>()).ok()?,
    };
    if parts.next().is_some() || seconds >= 61.0 {
        return None;
    }
    let (mut hours, mut zone) = (written, text[end..].trim_start());
    for (word, added) in [("am", 0), ("pm", 12), ("a.m.", 0), ("p.m.", 12)] {
        if zone.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word)) && written <= 12 {
            (hours, zone) = (written % 12 + added, zone[word.len()..].trim_start());
        }
    }
    Some((f64::from(hours * 3600 + minutes * 60) + seconds - offset(zone)?, written))
}

/// A zone's seconds ahead of UTC. One that has only letters counts as UTC, since `IST` and many others name several.
fn offset(zone: &str) -> Option<f64> {
    let number = zone.trim_start_matches(|it: char| it.is_ascii_uppercase());
    let Some(digits) = number.strip_prefix(['+', '-']) else {
        return (number.is_empty() && zone.len() <= 4).then_some(0.0);
    };
    let halves =
        digits.split_once(':').or(digits.split_at_checked(2).filter(|_| digits.len() == 4));
    let (hours, minutes) = halves.unwrap_or((digits, "0"));
    let (hours, minutes) =
        (whole(hours).filter(|&it| it <= 14)?, whole(minutes).filter(|&it| it < 60)?);
    let seconds = f64::from(hours * 3600 + minutes * 60);
    Some(if number.starts_with('-') { -seconds } else { seconds })
}

#[derive(Clone, Copy)]
enum Part {
    /// With the number of its digits.
    Number(u32, usize),
    Month(u32),
}

/// The place of the name that `word` spells or shortens.
fn place_among(names: &str, word: &str) -> Option<usize> {
    let starts =
        |name: &str| name.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
    names.split(' ').position(|name| word.len() >= 3 && starts(name))
}

/// The days since 1970 of a date without a time.
fn calendar(text: &str) -> Option<Readings> {
    use Part::{Month, Number};
    let (mut parts, mut count, mut rest) = ([Month(0); 3], 0, text);
    while let Some(first) = rest.chars().next() {
        let is_alike =
            |it: char| it.is_ascii_alphanumeric() && it.is_ascii_digit() == first.is_ascii_digit();
        let (word, after) = rest.split_at(rest.find(|it| !is_alike(it)).unwrap_or(rest.len()));
        let is_filler = || FILLERS.iter().any(|it| it.eq_ignore_ascii_case(word));
        rest = if word.is_empty() { rest.strip_prefix(SEPARATORS)? } else { after };
        let part = match whole(word) {
            Some(number) => Number(number, word.len()),
            None if word.is_empty() || is_filler() || place_among(WEEKDAYS, word).is_some() => {
                continue;
            }
            None => Month(place_among(MONTHS, word)? as u32 + 1),
        };
        *parts.get_mut(count)? = part;
        count += 1;
    }
    // As in POSIX, two digits are a year from 1969 to 2068.
    let full = |year, digits| if digits == 4 { year } else { 1969 + (year + 31) % 100 };
    let likely =
        |year: u32, month| days(year, month, 1).filter(|_| LIKELY_YEARS.contains(&(year as i16)));
    let has = |separators: &[char]| text.contains(separators);
    let only = match parts[..count] {
        [Number(..), Number(..), Number(..)] if !has(&['-', '/', '.', '年']) => None,
        [Number(year, 4), Number(month, 1..=2) | Month(month), Number(day, 1..=2)] => {
            days(year, month, day)
        }
        [Number(first, 1..=2), Number(second, 1..=2), Number(year, digits @ (2 | 4))] => {
            let year = full(year, digits);
            let readings = [days(year, second, first), days(year, first, second)];
            return readings.iter().any(Option::is_some).then_some(readings);
        }
        [Number(day, 1..=2), Month(month), Number(year, digits @ (2 | 4))]
        | [Month(month), Number(day, 1..=2), Number(year, digits @ (2 | 4))] => {
            days(full(year, digits), month, day)
        }
        [Number(year, 4), Month(month)] | [Month(month), Number(year, 4)] => likely(year, month),
        [Number(year, 4), Number(month, 1..=2)] | [Number(month, 1..=2), Number(year, 4)]
            if has(&['-', '/', '年']) =>
        {
            likely(year, month)
        }
        // Excel shows a month so.
        [Month(month), Number(year, 2)] if has(&['-']) => days(full(year, 2), month, 1),
        _ => None,
    };
    only.map(|days| [Some(days); 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 23 March 2019 and 20:21:09 on that day, as Python's `datetime` gives them.
    const MIDNIGHT: f64 = 1_553_299_200.0;
    const EVENING: f64 = 1_553_372_469.0;

    #[test]
    fn every_spelling_of_a_moment_gives_its_seconds() {
        let days = "2019-03-23|2019/3/23|2019.03.23|23 Mar 2019|23-MAR-19|23mar2019|March 23rd, 2019|\
                    Saturday, 23 March 2019|2019年3月23日|20190323T000000|2019-03-23 12:00 AM";
        let evenings = "2019-03-23 20:21:09|2019-03-23T20:21:09.0004Z|2019-03-23T21:21:09+01:00|\
                        2019-03-23 15:51:09 -0430|Sat, 23 Mar 2019 20:21:09 GMT|20190323T202109Z|\
                        Mar 23, 2019 at 8:21:09 pm|2019-03-23T20:21:09,0";
        for (cells, seconds) in [
            (days, MIDNIGHT),
            (evenings, EVENING),
            ("2019-03|Mar 2019|Mar-19|3/2019", MIDNIGHT - 22.0 * DAY),
            ("20:21:09|8:21:09 PM|0 days 20:21:09", EVENING - MIDNIGHT),
            ("1969-12-31 23:00|31 Dec 69 23:00|-1 days +23:00:00", -3600.0),
            ("25:30|1 day, 1:30:00", 91_800.0),
        ] {
            for cell in cells.split('|').map(String::from).chain([moment_text(seconds)]) {
                assert_eq!(parse(&cell), Some([Some(seconds); 2]), "{cell}");
            }
        }
        assert_eq!(parse(&duration_text(-1500)), Some([Some(-1.5); 2]));
        assert_eq!([20_190_323.0, 20_190_229.0].map(compact), [Some(MIDNIGHT), None]);
    }

    #[test]
    fn days_and_months_are_read_both_ways_and_other_cells_not_at_all() {
        assert_eq!(parse("23.03.2019"), Some([Some(MIDNIGHT), None]));
        assert_eq!(parse("3/23/19 20:21:09"), Some([None, Some(EVENING)]));
        let april_3 = MIDNIGHT + 11.0 * DAY;
        assert_eq!(parse("03/04/2019"), Some([Some(april_3), Some(april_3 - 30.0 * DAY)]));
        for cell in "May|2019|10-20|1.2.3|1 2 2019|2019-20|2019-02-30|13/13/2019|1:2|P0017|5 May|12:61|ééééT123456".split('|') {
            assert_eq!(parse(cell), None, "{cell}");
        }
    }
}
